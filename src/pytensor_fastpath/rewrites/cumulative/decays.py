"""Matrices that decay exponentially with the time from a column to a row, as operands."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable, equal_computations

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import (
    along,
    scalar_op_of,
    shape_of,
    squeezed,
    unshuffled,
    varying_axes,
)
from pytensor_fastpath.rewrites.analysis.comparisons import Comparison, comparisons_of, opposite
from pytensor_fastpath.rewrites.analysis.headroom import with_headroom
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use
from pytensor_fastpath.rewrites.analysis.terms import Summand, is_matrix
from pytensor_fastpath.rewrites.cumulative.chains import (
    Chains,
    compared_chains,
    is_small,
    planned_chains,
    previous,
)
from pytensor_fastpath.rewrites.cumulative.gap_analysis import find_gaps, find_histories
from pytensor_fastpath.rewrites.cumulative.ops import LinearRecurrence
from pytensor_fastpath.rewrites.framework.factors import factorise
from pytensor_fastpath.rewrites.framework.remarks import Declined

Curve = Callable[[Variable], Variable]  # maps an elapsed time to the share of a sum that remains


@dataclass(frozen=True)
class Elapsed:
    """The times that pass along the chains."""

    offsets: Variable  # to each row, from the last place of its prefix
    gaps: Variable  # to each place, from the place before it


@dataclass(frozen=True)
class Decay(Operand):
    """Chains whose sums decay. In a rate's gradient, an elapsed time also weights each entry."""

    chains: Chains
    decays: Variable  # the share of the sum that remains over each gap
    remaining: Variable  # the share that remains over each row's offset
    weight: Elapsed | None

    @property
    def summary(self) -> str:
        return "decays exponentially with time, so it is applied as a recurrence"

    @property
    def stored_bytes(self) -> int | None:
        return self.chains.stored_bytes

    def times(self, x: Variable, axis: int) -> Variable:
        return with_headroom(lambda y: self._times(y, axis), x)

    def _times(self, x: Variable, axis: int) -> Variable:
        chains, recurrence = replace(self.chains, decays=self.decays), LinearRecurrence(axis)

        def along_axis(vector: Variable) -> Variable:
            return along(vector.astype(x.dtype), axis, x.ndim)

        sums = recurrence(chains.at_places(x, axis), chains.decays)
        result = chains.at_rows(sums, axis)
        if self.weight is not None:
            carried = previous(sums, axis) * along_axis(chains.decays * self.weight.gaps)
            aged = chains.at_rows(recurrence(carried, chains.decays), axis)
            result = aged + along_axis(self.weight.offsets) * result
        return along_axis(self.remaining) * result

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        shape = shape_of(x)
        columns = pt.zeros((*shape[:axis], self.chains.width, *shape[axis + 1 :]), x.dtype)
        product = self._times(columns, axis)
        return with_headroom(lambda y: pt.grad(None, columns, known_grads={product: y}), x)

    def occupied(self, axis: int) -> Variable:
        rows = self.chains.targets >= 0
        return self.chains.transposed_times(rows.astype("int64"), 0) > 0 if axis else rows


def _as_curve(x: Variable) -> tuple[Variable, Curve] | None:
    """The matrix of times in `base ** times` or `exp(rate * times)`, and that function."""
    op = scalar_op_of(x)
    if not isinstance(op, ps.Exp | ps.Pow) or x.dtype not in FLOATS:
        return None
    *bases, exponent = x.owner.inputs
    factors = factorise(exponent)
    varying = [factor for factor in factors if varying_axes(factor)]
    if any(map(varying_axes, bases)) or len(varying) != 1 or varying[0] not in factors.above:
        return None
    rate = factors.without(varying[0]).map(squeezed)
    if bases and rate:
        return None  # a negative base has a power only for some exponents

    def curve(times: Variable) -> Variable:
        return x.owner.op(*map(squeezed, bases), rate.times(times.astype(x.dtype)))

    return (varying[0], curve) if is_matrix(varying[0]) else None


def _transposed_inside(x: Variable) -> Variable:
    """Rewrites f(a).T to f(a.T), and folds a transposed constant."""
    source, axes = unshuffled(x)
    if source is x or source.ndim != 2 or axes != (1, 0):
        return x
    if isinstance(source, Constant):
        return pt.constant(source.data.T)
    if scalar_op_of(source) is None:
        return x
    return source.owner.op(*(_transposed_inside(y.T) for y in source.owner.inputs))


def _constant_times(
    times: Constant, others: Summand
) -> tuple[Chains, Elapsed, Elapsed | None] | None:
    if others.factors.below or not all(isinstance(x, Constant) for x in others.variables):
        return None
    masks = [x.data != 0 for x in (*others.factors, *others.where)]
    masks += [x.data == 0 for x in others.unless]
    mask = reduce(np.logical_and, masks)
    weights = [x.data for x in others.factors if not (x.data[mask] == 1).all()]
    if len(weights) > 1 or (plan := find_histories(mask, times.data)) is None:
        return None
    offsets_and_gaps = [find_gaps(values, plan) for values in (times.data, *weights)]
    if not all(offsets_and_gaps):
        return None
    elapsed = [Elapsed(*map(pt.constant, x)) for x in filter(None, offsets_and_gaps)]
    return planned_chains(plan, mask.shape[1]), elapsed[0], elapsed[1] if weights else None


def _is_order_of(comparison: Comparison, rows: Variable, columns: Variable) -> bool:
    sides = [comparison.rows, comparison.columns]
    return comparison.is_order and equal_computations(sides, [rows, columns])


def _compared_times(
    times: Variable, others: Summand
) -> tuple[Chains, Elapsed, Elapsed | None] | Declined | None:
    """The chains and times of `a[:, None] - b`, under a mask that compares `a` with `b`."""
    if not isinstance(scalar_op_of(times), ps.Sub) or others.factors.below:
        return None
    sides = list(map(varying_axes, times.owner.inputs))
    if sorted(sides) != [(0,), (1,)] or times.dtype not in (*FLOATS, "int64"):
        return None
    sign = 1 if sides[0] == (0,) else -1
    a, b = map(squeezed, times.owner.inputs[::sign])
    masks = [x for x in others.factors if not equal_computations([x], [times])]
    parts = [comparisons_of(x) for x in (*masks, *others.where)]
    parts += [opposite(comparisons_of(x) or []) for x in others.unless]
    comparisons = _distinct([comparison for part in parts for comparison in part or ()])
    if len(others.factors) > len(masks) + 1:
        return None
    if not all(parts) or not any(_is_order_of(comparison, a, b) for comparison in comparisons):
        return Declined(
            "the matrix decays with time, but its mask does not show which times come first",
            "mask it by a comparison of the times, as in where(t[:, None] > t, ..., 0)",
        )
    if not isinstance(chains := compared_chains(comparisons), Chains):
        return None
    a, b = a.astype(times.dtype), b.astype(times.dtype)
    places = chains.at_places(b)
    steps = chains.decays & pt.neq(places, previous(places)) & ~pt.isnan(places)
    gaps = pt.switch(steps, places - previous(places), 0)
    offsets = pt.switch(chains.targets < 0, 0, a - chains.at_rows(places))
    elapsed = Elapsed(sign * offsets, sign * gaps)
    return chains, elapsed, elapsed if len(masks) < len(others.factors) else None


def _distinct(comparisons: list[Comparison]) -> list[Comparison]:
    """Drops repeated comparisons, since a gradient may apply its mask twice."""
    kept: list[Comparison] = []
    for new in comparisons:
        sides = [new.rows, new.columns]
        if not any(
            (old.name, old.by_gap) == (new.name, new.by_gap)
            and equal_computations([old.rows, old.columns], sides)
            for old in kept
        ):
            kept.append(new)
    return kept


def as_decay(term: Summand, matrix: Variable, use: Use) -> Operand | Declined | None:
    if is_small(matrix):
        return None
    term = term.map(_transposed_inside)
    curves = [(x, parts) for x in term.factors.above if (parts := _as_curve(x))]
    if len(curves) != 1 or len(term.variables) == 1:
        return None
    [(factor, (times, curve))] = curves
    others = replace(term, factors=term.factors.without(factor))
    is_constant = isinstance(times, Constant)
    history = _constant_times(times, others) if is_constant else _compared_times(times, others)
    if not isinstance(history, tuple):
        return history
    chains, elapsed, weight = history
    decays = pt.switch(chains.decays, curve(elapsed.gaps), 0)
    return Decay(chains, decays, curve(elapsed.offsets), weight)
