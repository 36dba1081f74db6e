"""Masks whose rows are prefixes of chains, which are sorted lists of columns, as operands.

Examples are risk sets within strata or with delayed entry, and leave-one-out sums within groups.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pytensor_fastpath.blocks import Array
from pytensor_fastpath.dtypes import NUMBERS
from pytensor_fastpath.graphs.patterns import shape_of, static_bytes
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.ops.relations.ops import SortIntoChains
from pytensor_fastpath.rewrites.analysis import costs as linear_costs
from pytensor_fastpath.rewrites.analysis.comparisons import Comparison, comparisons_of
from pytensor_fastpath.rewrites.analysis.operand import Operand, Scaled, Use
from pytensor_fastpath.rewrites.cumulative import costs
from pytensor_fastpath.rewrites.cumulative.analysis import find_scales, has_few_values
from pytensor_fastpath.rewrites.cumulative.chain_analysis import ChainPlan, find_chains
from pytensor_fastpath.rewrites.cumulative.ops import LinearRecurrence
from pytensor_fastpath.rewrites.framework.factors import Factors
from pytensor_fastpath.rewrites.framework.remarks import Declined

TOO_FEW = Declined("there are too few rows or columns for running sums to be faster")
_TWO_ORDERS = Declined(
    "a mask of two orders, as for delayed entry, is analysed only if its times are constant",
    "make the times plain arrays. If they are a pm.Data, sampling fixes them",
)


@dataclass(frozen=True)
class Chains(Operand):
    """The chains, concatenated. Row i adds up their running sums at the places targets[i]."""

    sources: Variable  # the column at each place
    decays: Variable  # multiplies the running sum as it enters each place; zero starts a chain
    targets: Variable  # -1 adds nothing
    width: Variable | int

    @property
    def summary(self) -> str:
        return "holds risk sets, groups or windows, so running sums are taken within each"

    @property
    def stored_bytes(self) -> int | None:
        sizes = list(map(static_bytes, (self.sources, self.decays, self.targets)))
        return None if None in sizes else sum(filter(None, sizes))

    def at_places(self, x: Variable, axis: int = 0) -> Variable:
        return Gather(axis)(x, self.sources, self.width)

    def at_rows(self, sums: Variable, axis: int = 0) -> Variable:
        return Gather(axis)(sums, self.targets, shape_of(self.sources)[0])

    def from_rows(self, x: Variable, axis: int) -> Variable:
        return ScatterAdd(axis)(x, self.targets, shape_of(self.sources)[0])

    def from_places(self, sums: Variable, axis: int) -> Variable:
        return ScatterAdd(axis)(sums, self.sources, self.width)

    def times(self, x: Variable, axis: int) -> Variable:
        return self.at_rows(LinearRecurrence(axis)(self.at_places(x, axis), self.decays), axis)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        sums = LinearRecurrence(axis, reverse=True)(self.from_rows(x, axis), self.decays)
        return self.from_places(sums, axis)


def previous(x: Variable, axis: int = 0) -> Variable:
    """Shifts `x` one step forwards along an axis, and repeats its first entry."""
    parts = [x[(slice(None),) * axis + (slice(stop),)] for stop in (1, -1)]
    return pt.specify_shape(pt.concatenate(parts, axis), x.type.shape)


def planned_chains(plan: ChainPlan, width: int) -> Chains:
    targets = plan.targets[:, 0] if plan.targets.shape[1] == 1 else plan.targets
    return Chains(
        pt.constant(plan.sources), pt.constant(plan.continues), pt.constant(targets), width
    )


def is_small(matrix: Variable) -> bool:
    """Whether a matrix is known to have too few rows or columns to repay sorting them."""
    lengths = [n for n in matrix.type.shape if n != 1]
    return any(n is not None and n < costs.MIN_SIDE for n in lengths) or (
        None not in lengths and prod(lengths) < costs.MIN_PAIRS
    )


def _common_keys(comparison: Comparison) -> tuple[Variable, Variable] | None:
    a, b = comparison.keys
    dtype = ps.upcast(a.dtype, b.dtype, "int8")
    if dtype not in NUMBERS or "uint64" in (a.dtype, b.dtype):
        return None
    return a.astype(dtype), b.astype(dtype)


def compared_chains(comparisons: list[Comparison]) -> Chains | Declined | None:
    """The chains for at most one equality, and at most one order or inequality of integers."""
    if sum(comparison.is_order for comparison in comparisons) == 2:
        return _TWO_ORDERS
    main, *strata = sorted(comparisons, key=lambda comparison: comparison.name == "eq")
    pairs = list(map(_common_keys, (main, *strata)))
    if None in pairs or len(strata) > 1 or any(other.name != "eq" for other in strata):
        return None
    keys = [side for pair in filter(None, pairs) for side in pair]
    width = shape_of(keys[1])[0]
    if main.name != "neq":
        sources, continues, targets = SortIntoChains(main.name)(*keys)
        return Chains(sources, continues, targets, width)
    if not main.is_whole:
        return None  # a NaN differs from everything, but is neither greater nor less
    below, above = (SortIntoChains(name)(*keys) for name in ("gt", "lt"))
    targets = pt.stack([below[2], pt.switch(above[2] < 0, -1, above[2] + width)], axis=1)
    sources, continues = (pt.concatenate([below[n], above[n]]) for n in (0, 1))
    return Chains(sources, continues, targets, width)


def as_compared_chains(matrix: Variable, use: Use) -> Operand | Declined | None:
    comparisons = comparisons_of(matrix) or []
    names = [comparison.name for comparison in comparisons]
    if set(names) <= {"eq"} or (len(names) == 1 and names != ["neq"]):
        return None  # a join, or a single running sum
    chains = compared_chains(comparisons)
    return TOO_FEW if chains and is_small(matrix) else chains


def allows_scales(use: Use, *scales: Array | None) -> bool:
    return all(x is None for x in scales) or not (use.binary_only or use.skips_zeros)


def with_scales(mask: Operand, *scales: Array | None) -> Operand:
    """The mask, with its rows and its columns scaled as `find_scales` has found."""
    factors = [Factors(() if x is None else (pt.constant(x),)) for x in scales]
    return Scaled(mask, *factors) if any(factors) else mask


def _scaled_chains(values: Array) -> tuple[ChainPlan, Array | None, Array | None, int] | None:
    mask = values != 0
    if (scales := find_scales(values, mask)) is None or (plan := find_chains(mask)) is None:
        return None
    return plan, *scales, int(mask.sum())


def as_constant_chains(matrix: Variable, use: Use) -> Operand | Declined | None:
    if not isinstance(matrix, Constant) or is_small(matrix):
        return None
    values = matrix.data.squeeze()
    prices = linear_costs.prices(use.context.backend, use.vectors)
    sample = values[:: -(-len(values) // 32)]
    estimated_nonzeros = np.count_nonzero(sample) / len(sample) * len(values)
    if estimated_nonzeros < 3 * sum(values.shape) or not has_few_values(values):
        return None  # a sparse product is as fast, or the matrix is not a mask
    # A gradient's transposed matrix is the same memory, and so shares the analysis.
    for transposed in (False, True) if values.flags.c_contiguous else (True, False):
        oriented = values.T if transposed else values
        if (analysis := use.context.analysed(_scaled_chains, oriented)) is None:
            continue
        plan, *scales, nonzeros = analysis
        if not allows_scales(use, *scales):
            return None
        cost = prices.entry * plan.size + 3 * prices.node
        if cost < min(values.size, prices.entry * nonzeros + prices.node):
            chains = with_scales(planned_chains(plan, oriented.shape[1]), *scales)
            return chains.T if transposed else chains
    return None
