"""Divides once where the terms of many sums share a divisor, as a row's gradients do."""

from collections import Counter
from collections.abc import Sequence

from pytensor_fastpath.compiler.ir.expressions import Expr, Op, constant, select
from pytensor_fastpath.compiler.ir.traversal import rebuilt, walk

_LEAST_SHARED = 3
# These operations keep an extra rounding error small. A comparison or a floor could jump.
_CONTINUOUS = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SELECT, Op.DIV)


def _by_reciprocal(x: Expr, divisor: Expr) -> Expr:
    """The reciprocal of a subnormal number would overflow, so that is scaled up first."""
    scale = select(abs(divisor) < 2.0**-1000, constant(2.0**100, "float64"), 1)
    return x * (1 / (divisor * scale)) * scale


def with_shared_reciprocals(terms: Sequence[Expr]) -> list[Expr]:
    reached = walk(terms, lambda x: x.op not in _CONTINUOUS)
    parts = [x for x in reached if x.op in _CONTINUOUS and x.dtype == "float64"]
    uses = Counter(x.args[1] for x in parts if x.op is Op.DIV)
    new: dict[Expr, Expr] = {}
    for x in parts:
        args = [new.get(arg, arg) for arg in x.args]
        if x.op is Op.DIV and uses[x.args[1]] >= _LEAST_SHARED:
            new[x] = _by_reciprocal(*args)
        elif any(arg in new for arg in x.args):
            new[x] = rebuilt(x, args)
    return [new.get(x, x) for x in terms]
