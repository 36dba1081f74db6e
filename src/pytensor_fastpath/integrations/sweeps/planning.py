"""Chooses how to sweep a model's entries, and compiles that."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, explicit_graph_inputs
from pytensor.tensor.random.type import RandomType

from pytensor_fastpath.graphs.patterns import substitute
from pytensor_fastpath.integrations.sweeps.colours import Coloured
from pytensor_fastpath.integrations.sweeps.dependence import Array, Dependence
from pytensor_fastpath.integrations.sweeps.known import Known, Unknown, is_stock
from pytensor_fastpath.integrations.sweeps.terms import assuming, checks_resolved, split
from pytensor_fastpath.integrations.sweeps.turns import InTurn

# With fewer entries, a colour's calls from Python cost more than their turns in the native loop.
_FEWEST_PER_COLOUR = 8
# With fewer entries, a chain of PyMC's default length does not repay that loop's compile.
_FEWEST_IN_TURN = 24


class Density(NamedTuple):
    """A model's log-density as it was when a step method was made."""

    logp: Variable
    swept: list[Variable]
    others: list[Variable]
    check_bounds: bool
    may_stray: bool  # whether proposals may leave the support
    mode: Any


class SweepPlan(NamedTuple):
    # Given all proposals and uniform numbers, it finds each entry's log ratio at that entry's turn.
    sweep: Coloured | InTurn
    known: Known


def plan(density: Density, point: Mapping[str, Array]) -> SweepPlan:
    """Raises `Unknown` for a model that is left to PyMC's own loop."""
    if any(isinstance(x.type, RandomType) for x in ancestors([density.logp])):
        raise Unknown
    values = [point[x.name] for x in density.swept]
    ends = np.cumsum([x.size for x in values]).tolist()
    q = pt.tensor("entries", dtype=np.result_type(*values).name, shape=(ends[-1],))
    others = [pt.tensor(x.name, dtype=x.dtype, shape=point[x.name].shape) for x in density.others]
    parts = [
        q[end - value.size : end].reshape(value.shape).astype(x.dtype)
        for x, value, end in zip(density.swept, values, ends, strict=True)
    ]
    replacements = zip([*density.swept, *density.others], [*parts, *others], strict=True)
    [logp] = substitute([density.logp], {x: x.type.filter_variable(y) for x, y in replacements})
    if any(hasattr(x.type, "dims") for x in ancestors([logp])):
        logp = rewrite_graph(clone_replace(logp), include=["lower_xtensor"], clone=False)
    if not {q, *others}.issuperset(explicit_graph_inputs([logp])):
        raise Unknown  # the terms of a stray input would pass for constants
    if not density.check_bounds:
        [logp] = checks_resolved([logp], False)
    dependence = Dependence(q, known := Known({}))

    def compile(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Any:
        function = sys.modules["pymc.pytensorf"].compile(
            [q, *inputs, *others],
            checks_resolved(outputs, True),
            # Stock would compute every turn's mask ahead, in memory for all pairs of entries.
            mode=density.mode.excluding("scan_push_out_seq"),
            on_unused_input="ignore",
        )
        function.trust_input = True
        return function

    def coloured(terms: Sequence[Variable], most: int) -> Coloured:
        return Coloured(assuming(terms, dependence, density.may_stray), dependence, most, compile)

    def is_own(term: Variable) -> bool:
        alone = assuming([term], dependence, density.may_stray)
        return all(map(dependence.is_entrywise, [*alone.terms, *alone.assumptions]))

    terms = split(logp, dependence)
    with suppress(Unknown):
        return SweepPlan(coloured(terms, max(dependence.count // _FEWEST_PER_COLOUR, 1)), known)
    if dependence.count < _FEWEST_IN_TURN:
        raise Unknown
    own = list(filter(is_own, terms))
    shared = checks_resolved([x for x in terms if x not in own], True)
    for x in filter(dependence.reaches, ancestors(shared)):
        known.shape(x)  # a loop is native only if no length in it depends on the entries
        if x.owner and not is_stock(x.owner.op):
            raise Unknown  # a user's Op would take as long in our loop as in PyMC's
    return SweepPlan(InTurn(q, shared, coloured(own, 1), dependence, compile), known)
