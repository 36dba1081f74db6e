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
    steps: list[Step]  # in topological order

    @property
    def reductions(self) -> list[Step]:
        return [step for step in self.steps if step.reduction]

    @property
    def data(self) -> DataSet:
        return union(self.steps)

    def gains_from(self, length: int) -> bool:
        """Whether `length` rows pay. A step that is read elsewhere still runs for every row."""
        saved = sum(step.work for step in unneeded(self.steps, self.reductions, self.fgraph))
        added = sum(step.work for step in self.steps)
        return costs.SAVING * padded_length(length) * added <= self.rows.length * saved

    def replaced(
        self, table_of: Callable[[Data], Array], weights: Array, message: str
    ) -> tuple[Variable, Fired]:
        """Replaces the reductions by weighted ones over the rows that `table_of` gives."""
        row_numbers, weights = padded(weights)
        built = rebuilt(self.steps, lambda data: table_of(data)[row_numbers], weights)
        replacements = {step.node.outputs[0]: built[step][0] for step in self.reductions}
        return fired_with(replacements, self.rows, self.data, len(weights), message)


def fired_with(
    replacements: dict[Variable, Variable], rows: Rows, data: DataSet, length: int, message: str
) -> tuple[Variable, Fired]:
    """The outcome for `replacements`, which are in the graph's order and have `length` rows."""
    # Later variables go first: a new sum reads the old parameter check until that is replaced.
    old = list(reversed(replacements))
    constants = [item.constant for item in rows.members(data)]
    size = sum(x.data.nbytes for x in constants)
    # Named constants are shown first, since observations bear the name of their variable.
    shown = sorted(constants, key=lambda x: (x.name is None, x.ndim))[:3]
    outputs = [replacements[x] for x in old]
    return old[0], Fired(outputs, message, shown, size, size * length // rows.length, old)


class _RegionCache:
    version: int | None = None
    regions: list[RowRegion]


def regions(context: Context) -> Iterator[RowRegion]:
    """Yields each region that is still in the graph when its turn comes."""
    cache = context.state(_RegionCache)
    if cache.version != context.version:
        cache.version, cache.regions = context.version, list(_regions(context.fgraph))
    for region in cache.regions:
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
                needed = set(rows.needed_by([step]))
                shared = {other for other in needed if other.data}
                joined = needed.union(*(other for other in components if other & shared))
                components = [*(other for other in components if not other & shared), joined]
        for component in components:
            yield RowRegion(fgraph, rows, [step for step in rows.steps if step in component])
