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

Curve = Callable[[Variable], Variable]  # from a time to what is left after it


@dataclass(frozen=True)
class Elapsed:
    """The time from a chain's last place to each row, and to each place from the one before."""

    offsets: Variable
    gaps: Variable


@dataclass(frozen=True)
class Decay(Operand):
    """Along chains whose sums decay. In the gradient of a rate, each entry has a `weight` too."""

    chains: Chains
    decays: Variable  # of the sum, from the place before to each place
    remaining: Variable  # of the sum, by the time of each row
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
        chains, run = replace(self.chains, decays=self.decays), LinearRecurrence(axis)

        def spread(vector: Variable) -> Variable:
            return along(vector.astype(x.dtype), axis, x.ndim)

        sums = run(chains.at_places(x, axis), chains.decays)
        result = chains.at_rows(sums, axis)
        if self.weight is not None:
            carried = previous(sums, axis) * spread(chains.decays * self.weight.gaps)
            aged = chains.at_rows(run(carried, chains.decays), axis)
            result = aged + spread(self.weight.offsets) * result
        return spread(self.remaining) * result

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
    """f(a).T as f(a.T), and a transposed constant as a constant."""
    source, axes = unshuffled(x)
    if source is x or source.ndim != 2 or axes != (1, 0):
        return x
    if isinstance(source, Constant):
        return pt.constant(source.data.T)
    if scalar_op_of(source) is None:
        return x
    return source.owner.op(*(_transposed_inside(y.T) for y in source.owner.inputs))


def _constant_times(
    times: Constant, rest: Summand
) -> tuple[Chains, Elapsed, Elapsed | None] | None:
    if rest.factors.below or not all(isinstance(x, Constant) for x in rest.variables):
        return None
    masks = [x.data != 0 for x in (*rest.factors, *rest.where)] + [x.data == 0 for x in rest.unless]
    mask = reduce(np.logical_and, masks)
    weights = [x.data for x in rest.factors if not (x.data[mask] == 1).all()]
    if len(weights) > 1 or (plan := find_histories(mask, times.data)) is None:
        return None
    found = [find_gaps(values, plan) for values in (times.data, *weights)]
    if not all(found):
        return None
    elapsed = [Elapsed(*map(pt.constant, x)) for x in filter(None, found)]
    return planned_chains(plan, mask.shape[1]), elapsed[0], elapsed[1] if weights else None


def _is_order_of(comparison: Comparison, rows: Variable, columns: Variable) -> bool:
    sides = [comparison.rows, comparison.columns]
    return comparison.is_order and equal_computations(sides, [rows, columns])


def _compared_times(
    times: Variable, rest: Summand
) -> tuple[Chains, Elapsed, Elapsed | None] | Declined | None:
    """`a[:, None] - b`, where a mask compares those two."""
    if not isinstance(scalar_op_of(times), ps.Sub) or rest.factors.below:
        return None
    sides = list(map(varying_axes, times.owner.inputs))
    if sorted(sides) != [(0,), (1,)] or times.dtype not in (*FLOATS, "int64"):
        return None
    sign = 1 if sides[0] == (0,) else -1
    a, b = map(squeezed, times.owner.inputs[::sign])
    masks = [x for x in rest.factors if not equal_computations([x], [times])]
    parts = [comparisons_of(x) for x in (*masks, *rest.where)]
    parts += [opposite(comparisons_of(x) or []) for x in rest.unless]
    comparisons = _distinct([comparison for part in parts for comparison in part or ()])
    if len(rest.factors) > len(masks) + 1:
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
    return chains, elapsed, elapsed if len(masks) < len(rest.factors) else None


def _distinct(comparisons: list[Comparison]) -> list[Comparison]:
    """A gradient may apply its mask twice."""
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
    rest = replace(term, factors=term.factors.without(factor))
    is_constant = isinstance(times, Constant)
    found = _constant_times(times, rest) if is_constant else _compared_times(times, rest)
    if not isinstance(found, tuple):
        return found
    chains, elapsed, weight = found
    decays = pt.switch(chains.decays, curve(elapsed.gaps), 0)
    return Decay(chains, decays, curve(elapsed.offsets), weight)
