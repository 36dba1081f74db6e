"""Constant matrices with few distinct entries, as operands."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import along
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.rewrites.analysis import costs as linear_costs
from pytensor_fastpath.rewrites.analysis.operand import Dense, Operand, Use
from pytensor_fastpath.rewrites.framework.remarks import Declined
from pytensor_fastpath.rewrites.products.analysis import Array, Layers, Plan, analyse, usual_values
from pytensor_fastpath.rewrites.products.ops import SparseDot


@dataclass(frozen=True)
class Planned(Operand):
    plan: Plan

    @property
    def summary(self) -> str:
        plan = self.plan
        parts = [
            _summarise(plan.units, "dummy-coded factor"),
            _summarise(plan.weighted, "slope or spline weight"),
            _counted(plan.dense_columns.size, "dense column"),
            "" if plan.offsets is None else "column offsets, as from centring",
        ]
        contents = " + ".join(filter(None, parts)) or "nothing but zeros"
        return f"holds {contents}, so its zeros are skipped"

    @property
    def stored_bytes(self) -> int:
        return self.plan.nbytes

    def times(self, x: Variable, axis: int) -> Variable:
        if self.plan.offsets is None:
            return self._times(x, axis)
        # inf * offset + inf * (entry - offset) could give NaN. An infinity in a column with an
        # offset makes every row infinite, so multiply by the signs, and then by infinity.
        has_offset = along(pt.constant(self.plan.offsets != 0), axis, x.ndim)
        is_infinite = (pt.isinf(x) & has_offset).any(axis, keepdims=True)
        signs = pt.switch(abs(x) < np.inf, pt.zeros((), x.dtype), pt.sign(x))
        result = self._times(pt.switch(is_infinite, signs, x), axis)
        return result * pt.switch(is_infinite, np.array(np.inf, x.dtype), pt.ones((), x.dtype))

    def _times(self, x: Variable, axis: int) -> Variable:
        plan = self.plan
        terms = [self._sparse_times(part, x, axis) for part in self._sparse_parts()]
        if plan.dense.size:
            picked = Gather(axis)(x, _labels(plan.dense_columns, plan.shape[1]), plan.shape[1])
            terms.append(Dense(_dense_block(plan.dense, x)).times(picked, axis))
        if plan.offsets is not None:
            terms.append((x * _vector(plan.offsets, x, axis)).sum(axis, x.dtype, keepdims=True))
        return pt.add(*terms) if len(terms) > 1 else terms[0]

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        plan = self.plan
        if plan.offsets is None:
            return self._entries_transposed_times(x, axis)
        shrink = self._shrink_factor(0, x)  # the entries and the offsets may cancel
        entries = self._entries_transposed_times(x * shrink, axis)
        # This sum is a dot product, since stock would move the factor back out of a `Sum`.
        total = Dense(_dense_block(np.full((1, plan.shape[0]), shrink), x)).times(x, axis)
        sums = entries + total * _vector(plan.offsets, x, axis)
        return pt.switch(pt.isinf(entries), entries * _vector(plan.signs, x, axis), sums) / shrink

    def _entries_transposed_times(self, x: Variable, axis: int) -> Variable:
        plan = self.plan
        terms = [self._sparse_transposed_times(part, x, axis) for part in self._sparse_parts()]
        if plan.dense.size:
            sums = Dense(_dense_block(plan.dense.T, x)).times(x, axis)
            columns = _labels(plan.dense_columns, plan.shape[1])
            terms.append(ScatterAdd(axis)(sums, columns, plan.shape[1]))
        return pt.add(*terms) if len(terms) > 1 else terms[0]

    def _shrink_factor(self, scale: float, x: Variable) -> Array:
        """A power of two that keeps a sum finite whenever `scale` times that sum is finite."""
        least = np.clip(scale, 1 / self.plan.shape[0], 1)
        return np.array(2 ** np.floor(np.log2(least)), x.dtype)

    def _sparse_parts(self) -> list[Any]:
        n, k = self.plan.shape
        parts = [part for part in (self.plan.units, self.plan.weighted) if part is not None]
        if parts or self.plan.dense.size:
            return parts
        # Some term must give the result its shape and check the operand's length.
        return [Layers(np.full((n, 1), k, np.min_scalar_type(k)), None)]

    def _sparse_times(self, part: Any, x: Variable, axis: int) -> Variable:
        if part is self.plan.units and self.plan.scales is not None:
            x = x * _vector(self.plan.scales, x, axis)
        if isinstance(part, Layers):
            return Gather(axis)(x, *self._structure(part, x))
        return SparseDot(axis).apply(part, x)

    def _sparse_transposed_times(self, part: Any, x: Variable, axis: int) -> Variable:
        def sums(y: Variable) -> Variable:
            if isinstance(part, Layers):
                return ScatterAdd(axis)(y, *self._structure(part, y))
            return SparseDot(axis).apply(part.T, y)

        if part is not self.plan.units or (scales := self.plan.scales) is None:
            return sums(x)
        shrink = self._shrink_factor(float(abs(scales).min()), x)
        return sums(x * shrink) * _vector(scales / shrink, x, axis)

    def _structure(self, layers: Layers, x: Variable) -> list[Any]:
        weights = [] if layers.weights is None else [pt.constant(layers.weights.astype(x.dtype))]
        return [pt.constant(layers.labels), self.plan.shape[1], *weights]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count > 1)}" if count else ""


def _summarise(part: Any, noun: str) -> str:
    if isinstance(part, Layers):
        return _counted(part.labels.shape[1], noun)
    return "" if part is None else _counted(part.nnz, "scattered value")


def _labels(columns: Array, width: int) -> Variable:
    """The columns as labels, with the shape and dtype that `Layers` gives its labels."""
    return pt.constant(columns.astype(np.min_scalar_type(width))[:, None])


def _vector(values: Array, x: Variable, axis: int) -> Variable:
    return along(pt.constant(values.astype(x.dtype)), axis, x.ndim)


def _dense_block(values: Array, x: Variable) -> Variable:
    block = pt.constant(values.astype(x.dtype, copy=False))
    block.tag.fastpath_analysed = True
    return block


def as_sparse_constant(matrix: Variable, use: Use) -> Operand | Declined | None:
    if not isinstance(matrix, Constant) or getattr(matrix.tag, "fastpath_analysed", False):
        return None
    values = matrix.data.squeeze()
    if values.size == 0 or values.dtype.kind not in "biuf":
        return None
    # Try the tall orientation first: a design matrix is tall, with few entries in each row.
    tall_first = (False, True) if values.shape[0] >= values.shape[1] else (True, False)
    declined = None
    for transposed in tall_first:
        plan = _plan(values.T if transposed else values, use)
        if plan is None or (use.binary_only and not plan.is_binary):
            continue
        if _is_faster(plan, use):
            return Planned(plan).T if transposed else Planned(plan)
        declined = declined or _refusal(values.T if transposed else values, plan, use)
    return declined


def _plan(values: Array, use: Use) -> Plan | None:
    tiny = values.size < linear_costs.TINY_MATRIX
    entries_only = use.binary_only or use.skips_zeros or use.dtype not in FLOATS or tiny
    return use.context.analysed(analyse, values, entries_only)


def _is_pure(labels: Array, width: int) -> bool:
    return bool(labels.shape[1] == 1 and labels.max() < width)


def _is_faster(plan: Plan, use: Use) -> bool:
    size = plan.shape[0] * plan.shape[1]
    if use.dtype not in FLOATS:
        return True  # stock has no BLAS for integers, and on Numba rounds them through floats
    if size < linear_costs.TINY_MATRIX:
        # Stock would index by a pure one-hot matrix, but loses the length check as it does.
        labels = plan.units.labels if isinstance(plan.units, Layers) else None
        return labels is not None and plan.is_binary and _is_pure(labels, plan.shape[1])
    return plan.cost(linear_costs.prices(use.context.backend, use.vectors)) < size


def _refusal(values: Array, plan: Plan, use: Use) -> Declined:
    shifted = analyse(values - usual_values(values), False) if plan.offsets_refused else None
    if shifted is not None and _is_faster(shifted, use):
        return Declined(
            "columns are constant but for a few entries, and splitting that constant off would "
            "lose digits",
            "subtract each column's most common value, and let an intercept absorb it",
        )
    return Declined("the matrix is too small or too full for a sparse product to be faster")
