"""Reductions over rows of constant data that share their steps, and so are replaced together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from pytensor_fastpath.blocks import Array
from pytensor_fastpath.rewrites.framework.remarks import Fired
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.likelihoods import costs
from pytensor_fastpath.rewrites.likelihoods.groups import padded, padded_length
from pytensor_fastpath.rewrites.likelihoods.rows import (
    Data,
    DataSet,
    Rows,
    Step,
    countable_reduction,
    has_long_constants,
    rebuilt,
    union,
    unneeded,
)


@dataclass
class RowRegion:
    fgraph: FunctionGraph
    rows: Rows
    steps: list[Step]  # operands first

    @property
    def reductions(self) -> list[Step]:
        return [step for step in self.steps if step.reduction]

    @property
    def data(self) -> DataSet:
        return union(self.steps)

    def gains_from(self, length: int) -> bool:
        """Steps that something else needs whole are still computed for every row."""
        saved = sum(step.work for step in unneeded(self.steps, self.reductions, self.fgraph))
        added = sum(step.work for step in self.steps)
        return costs.SAVING * padded_length(length) * added <= self.rows.length * saved

    def replaced(
        self, table_of: Callable[[Data], Array], weights: Array, message: str
    ) -> tuple[Variable, Fired]:
        """The reductions over other rows, with these weights."""
        picked, weights = padded(weights)
        built = rebuilt(self.steps, lambda data: table_of(data)[picked], weights)
        new = {step.node.outputs[0]: built[step][0] for step in self.reductions}
        return replacing(new, self.rows, self.data, len(weights), message)


def replacing(
    new: dict[Variable, Variable], rows: Rows, data: DataSet, length: int, message: str
) -> tuple[Variable, Fired]:
    """`new` is in the graph's order, and `length` is its number of rows."""
    # Last first: the new sum reads the old parameter check, until that is replaced in turn.
    old = list(reversed(new))
    constants = [item.constant for item in rows.members(data)]
    size = sum(x.data.nbytes for x in constants)
    # Observations bear the name of their variable.
    shown = sorted(constants, key=lambda x: (x.name is None, x.ndim))[:3]
    outputs = [new[x] for x in old]
    return old[0], Fired(outputs, message, shown, size, size * length // rows.length, old)


class _Found:
    version: int | None = None
    regions: list[RowRegion]


def regions(context: Context) -> Iterator[RowRegion]:
    """Those that are still in the graph when their turn comes."""
    found = context.state(_Found)
    if found.version != context.version:
        found.version, found.regions = context.version, list(_regions(context.fgraph))
    for region in found.regions:
        if all(step.node in context.fgraph.apply_nodes for step in region.steps):
            yield region


def _regions(fgraph: FunctionGraph) -> Iterator[RowRegion]:
    by_length: dict[int, Rows] = {}
    for node in fgraph.toposort() if has_long_constants(fgraph) else ():
        if reduction := countable_reduction(node):
            by_length.setdefault(reduction.length, Rows(reduction.length)).reducing(node, reduction)
    for rows in by_length.values():
        components: list[set[Step]] = []
        for step in rows.steps:
            if step.reduction and step.data:
                own = set(rows.needed_by([step]))
                shared = {other for other in own if other.data}
                joined = own.union(*(other for other in components if other & shared))
                components = [*(other for other in components if not other & shared), joined]
        for component in components:
            yield RowRegion(fgraph, rows, [step for step in rows.steps if step in component])
