"""Keeps the CPU busy in a long loop with a long step, which leaves it no room to run ahead.

Software pipelining computes the first part of a step during the step before. Prefetches ask for
the memory of later steps.
"""

from collections.abc import Sequence

from pytensor_fastpath.compiler.ir.expressions import Expr, Op, address
from pytensor_fastpath.compiler.ir.lengths import least
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.statements import Prefetch
from pytensor_fastpath.compiler.ir.traversal import step_of, substituted, walk
from pytensor_fastpath.compiler.schedule.formula import length

# A pipelined loop takes one more step, which must be a small share of its steps.
_LEAST_PIPELINED = 512
# Each part of a step must cost this many vector instructions, or there is nothing to overlap.
_LEAST_PART = 20
# More values than this would pass from step to step through memory.
_MOST_CARRIED = 6
# Shorter arrays are in a near cache already.
_LEAST_PREFETCHED = 2**14
_BYTES_AHEAD = 2048


def _along(values: Sequence[Expr], inner: Expr) -> list[Expr]:
    reached = walk(values, lambda x: x.op is Op.LOAD or not x.varies_with(inner))
    return [x for x in reached if x.varies_with(inner)]


def _is_streamed(x: Expr, inner: Expr) -> bool:
    return x.op is Op.LOAD and step_of(x.args[0], inner) == 1


def _is_slow(x: Expr, inner: Expr) -> bool:
    is_division = x.op is Op.DIV and x.is_float
    return (x.op is Op.CALL or is_division) and x.varies_with(inner)


def computed_ahead(values: Sequence[Expr], inner: Expr) -> list[Expr]:
    """What the rest of a step reads of its first part, which ends with the first slow operations.

    Only a step with a maths function is long enough to gain.
    """
    if least(length(inner)) < _LEAST_PIPELINED:
        return []
    operations = _along(values, inner)
    if not any(x.op is Op.CALL for x in operations):
        return []
    late: set[Expr] = set()
    for x in operations:
        if any(arg in late or _is_slow(arg, inner) for arg in x.args):
            late.add(x)
    early = set(_along([x for x in operations if _is_slow(x, inner) and x not in late], inner))
    ahead = sum(map(table.cost, early))
    if min(ahead, sum(map(table.cost, operations)) - ahead) < _LEAST_PART:
        return []

    def is_carried(x: Expr) -> bool:
        is_read_again = _is_streamed(x.args[0] if x.op is Op.CAST else x, inner)
        return x in early and x.is_float and not is_read_again

    carried = list(filter(is_carried, walk(values, lambda x: x.op is Op.LOAD or is_carried(x))))
    offsets = [x.args[0] for x in operations if x.op is Op.LOAD]
    is_indexed = not set(carried).isdisjoint(walk(offsets))
    return [] if is_indexed or len(carried) > _MOST_CARRIED else carried


def prefetches(values: Sequence[Expr], inner: Expr, first: Expr) -> list[Prefetch]:
    """One for each array of floats that the step reads in order, from the entry `first`."""
    if least(length(inner)) < _LEAST_PREFETCHED:
        return []
    loads = [x for x in _along(values, inner) if _is_streamed(x, inner) and x.is_float]
    offsets = substituted([x.args[0] for x in loads], {inner: first})
    places = (address(x.payload[0], at) for x, at in zip(loads, offsets, strict=True))
    return [Prefetch(place, _BYTES_AHEAD) for place in places]
