"""Sorts the rows of a sum by a factor, so that a vector of rows reads and adds to one level."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle

from pytensor_fastpath import compat
from pytensor_fastpath.blocks import Array, row_blocks
from pytensor_fastpath.compiler.ir.lengths import SHORT
from pytensor_fastpath.compiler.ir.storage import RUN, is_in_runs
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd, WrapLabels
from pytensor_fastpath.rewrites.framework.remarks import Fired
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, graph_rule
from pytensor_fastpath.rewrites.likelihoods import costs
from pytensor_fastpath.rewrites.likelihoods.regions import RowRegion, fired_with, regions
from pytensor_fastpath.rewrites.likelihoods.rows import (
    Data,
    DataSet,
    Step,
    rebuilt,
    union,
    unneeded,
)


class _Factor(NamedTuple):
    codes: Array  # a small number for each row, equal where the labels are
    counts: Array  # the rows that have each code

    @property
    def padding(self) -> Array:
        return -self.counts % RUN

    def decides(self, other: "_Factor") -> bool:
        """Whether each level lies within one of the other's, as pupils do within schools."""
        table = np.empty(len(self.counts), other.codes.dtype)
        table[self.codes] = other.codes
        return other is self or np.array_equal(table[self.codes], other.codes)


@graph_rule("likelihoods", Stage.CANONICAL)
def sort_rows(context: Context) -> Iterator[tuple[Variable, Fired]]:
    """sum(f(a[group], data)) -> the same over rows that are sorted by group, in whole vectors"""
    if not context.is_native or not context.runs("fuse_loops"):
        return
    for region in regions(context):
        if (factor := _best_factor(region)) is not None:
            yield _sorted(region, factor)


def _is_fixed(x: Step | Data) -> bool:
    """Whether the compiler sees these labels' values."""
    if isinstance(x, Data):
        return True
    is_view = isinstance(x.node.op, WrapLabels | DimShuffle)
    return is_view and 0 in x.operands and _is_fixed(x.operands[0])


def _lookups(region: RowRegion) -> Counter[DataSet]:
    """How many entries a row gathers or scatters, by the data that indexes them."""
    entries: Counter[DataSet] = Counter()
    for step in region.steps:
        if isinstance(step.node.op, Gather | ScatterAdd):
            labels = [step.operands[1]]
        elif isinstance(step.node.op, compat.INDEX_READS) and 0 not in step.operands:
            labels = list(step.operands.values())
        elif isinstance(step.node.op, compat.INDEX_WRITES) and step.reduction:
            labels = [x for place, x in step.operands.items() if place > 1]
        else:
            continue
        # A wider row of a table fills vectors by itself.
        if labels and all(map(_is_fixed, labels)) and step.width <= SHORT:
            entries[union(labels)] += step.width
    return entries


def _factor(labels: list[Data], length: int) -> _Factor | None:
    """None unless the data is integer vectors, with fewer combinations than there are rows."""
    if any(x.table.shape[1] != 1 or not np.can_cast(x.table.dtype, "int64") for x in labels):
        return None
    ranges = [(int(x.table.min()), int(x.table.max())) for x in labels]
    if (size := prod(high - low + 1 for low, high in ranges)) > length:
        return None
    codes = np.zeros(length, "int64")
    for x, (low, high) in zip(labels, ranges, strict=True):
        codes *= high - low + 1
        codes += x.table[:, 0].astype("int64", copy=False)
        codes -= low
    return _Factor(codes.astype(np.min_scalar_type(size)), np.bincount(codes))


def _best_factor(region: RowRegion) -> _Factor | None:
    """The factor whose look-ups save the most beyond the work on its padding, if any does."""
    length, lookups = region.rows.length, _lookups(region)
    if length * lookups.total() < costs.MIN_SORTED_LOOKUPS:
        return None
    if any(step.node.outputs[0].dtype == "float32" for step in region.steps):
        return None
    members = region.rows.members
    factors = {data: x for data in lookups if (x := _factor(members(data), length))}

    def saving(data: DataSet) -> float:
        is_large = len(factors[data].counts) * lookups[data] > costs.CACHED_ENTRIES
        return lookups[data] * costs.LOOKUP * (2 if is_large else 1)

    # A step that is read elsewhere, as by an output for each row, still runs in the given order.
    leaving = unneeded(region.steps, region.reductions, region.fgraph)
    work = sum(step.work for step in region.steps)
    repeated = work - sum(step.work for step in leaving)
    in_runs = [data for data in factors if all(is_in_runs(x.table) for x in members(data))]

    def gain(factor: _Factor) -> float:
        saved = sum(saving(data) for data, other in factors.items() if factor.decides(other))
        added = work * factor.padding.sum() / length + repeated + costs.of_function(None)
        return saved - sum(map(saving, in_runs)) - added

    gains = [(gain(factor), factor) for factor in factors.values()]
    most, best = max(gains, key=lambda pair: pair[0], default=(0, None))
    return best if most > costs.MIN_SORTED_SHARE * work else None


def _padded_order(factor: _Factor) -> tuple[Array, Array]:
    """Row numbers by level, and their weights. A level's last row is repeated to fill its run.

    The copies weigh 1/2, 1/4 and so on, which is exact. A zero would make an infinite term NaN.
    """
    order = factor.codes.argsort(kind="stable")
    padding = factor.padding
    ends, padding = factor.counts.cumsum()[padding > 0], padding[padding > 0]
    order = np.insert(order, ends.repeat(padding), order[ends - 1].repeat(padding))
    weights, firsts = np.ones(len(order)), ends - 1 + padding.cumsum() - padding
    for copy in range(RUN):
        has_it = padding >= copy
        weights[firsts[has_it] + copy] = 0.5 ** np.minimum(copy + 1, padding[has_it])
    return order, weights


def _by_columns(table: Array, order: Array) -> Array:
    """`table[order]` in the layout that the loops read, so that they need no further copy."""
    taken = np.empty((len(order), table.shape[1]), table.dtype, order="F")
    for rows in row_blocks(*taken.shape):
        # `take` is quicker, but would first copy a table that is not contiguous.
        taken[rows] = table.take(order[rows], 0) if table.flags.c_contiguous else table[order[rows]]
    return taken


def _sorted(region: RowRegion, factor: _Factor) -> tuple[Variable, Fired]:
    order, weights = _padded_order(factor)
    tables: dict[Any, Array] = {}

    def table_of(data: Data) -> Array:
        """A matrix and its transpose share one copy."""
        table = data.table
        key = table.ctypes.data, table.shape, table.strides, table.dtype
        if key not in tables:
            tables[key] = _by_columns(table, order)
        return tables[key]

    built = rebuilt(region.steps, table_of, weights, keeps_data=True)
    replacements = {step.node.outputs[0]: built[step][0] for step in region.reductions}
    message = (
        f"the {region.rows.length:,} rows are sorted into {np.count_nonzero(factor.counts):,} "
        f"groups, whose parameters are read once for {RUN} rows"
    )
    return fired_with(replacements, region.rows, region.data, region.rows.length, message)
