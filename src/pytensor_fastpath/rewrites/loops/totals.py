"""Sums a step's value over the steps, without building it for each where that can be avoided."""

from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS, wide_dtype
from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of, varying_axes
from pytensor_fastpath.graphs.walks import Walk, each, walked
from pytensor_fastpath.rewrites.analysis.spellings import is_dot
from pytensor_fastpath.rewrites.loops.indexing import Selection, has_only_labels
from pytensor_fastpath.rewrites.loops.vectorise import StepBatch

_LINEAR_IN_FIRST = (DimShuffle, Sum, Reshape, SpecifyShape, Subtensor, *compat.INDEX_READS)


class Totals:
    """Sums over the steps. The gradient of `u[g]` writes a little into zeros as large as `u`. Such
    writes, and all that is linear in them, are done once for all steps."""

    def __init__(self, batch: StepBatch) -> None:
        self.batch = batch
        self.built: list[Variable] = []  # the arrays with a row for each step that the sums need
        self._known: dict[Any, Variable] = {}
        self._by_rows: dict[Any, Variable] = {}
        self.written: set[Variable] = set()
        for x in batch.varying:  # operands come first
            terms = self._linear_in(x) if x.owner else []
            if terms and (
                isinstance(x.owner.op, compat.INDEX_WRITES) or self.written.intersection(terms)
            ):
                self.written.add(x)

    def of(self, x: Variable) -> Variable:
        """The sum of `x` over the steps, in 64 bits."""
        return walked(self._total, x, known=self._known)

    def _total(self, x: Variable) -> Walk[Variable]:
        batch, wide = self.batch, wide_dtype(x.dtype)
        if x not in batch.varying:
            total = self._or_zeros(batch.value(x).astype(wide) * batch.count.astype(wide))
        elif x in self.written:
            terms = self._linear_in(x)
            if _writes_by_step(x.owner, batch):
                total = self._scattered(x.owner, (yield (terms[0],)))
            else:
                totals = dict(zip(terms, (yield from each(terms)), strict=True))
                total = self._applied_once(x.owner, totals)
        else:
            total = walked(self._over_rows, batch.varying[x], wide, known=self._by_rows)
        return total.astype(wide)

    def _or_zeros(self, total: Variable) -> Variable:
        """The total, or zero if there are no steps, even if each would be infinite."""
        return pt.switch(pt.eq(self.batch.count, 0), 0, total)

    def _linear_in(self, out: Variable) -> list[Variable]:
        """The operands that `out` is linear in, if its others are the same in every step."""
        node, inputs = out.owner, out.owner.inputs
        varying, scalar_op = [x for x in inputs if x in self.batch.varying], scalar_op_of(out)
        if isinstance(node.op, compat.INDEX_WRITES):
            is_fixed = not any(x in varying for x in inputs[2:])
            terms = inputs[:2] if is_fixed or _only_adds(node) else []
        elif isinstance(scalar_op, ps.Add | ps.Sub | ps.Neg | ps.Cast | ps.Identity):
            terms = inputs
        elif isinstance(scalar_op, ps.Mul) or is_dot(node):
            terms = varying if len(varying) == 1 else []
        elif isinstance(scalar_op, ps.TrueDiv) or isinstance(node.op, _LINEAR_IN_FIRST):
            terms = varying if varying == inputs[:1] else []
        else:
            return []
        return terms if all(x.dtype in FLOATS for x in (out, *terms)) else []

    def _applied_once(self, node: Apply, totals: dict[Variable, Variable]) -> Variable:
        inputs = [totals[x] if x in totals else self.batch.value(x) for x in node.inputs]
        if isinstance(scalar_op_of(node.outputs[0]), ps.Cast):
            return inputs[0]
        is_sum = isinstance(node.op, Sum)  # whose Op has a dtype of its own
        return self._or_zeros(inputs[0].sum(node.op.axis) if is_sum else node.op(*inputs))

    def _scattered(self, node: Apply, start: Variable) -> Variable:
        batch = self.batch
        amounts = batch.stacked(node.inputs[1])
        labels = {x: batch.varying[x] for x in node.inputs[2:] if x in batch.varying}
        self.built += [amounts, *labels.values()]
        if compat.SCATTER_NEEDS_TWO_LABELS and amounts.type.shape[0] is None:
            amounts = pt.concatenate([amounts, pt.zeros_like(amounts[:1])])
            labels = {x: pt.concatenate([rows, rows[:1]]) for x, rows in labels.items()}
        selection = Selection(node, start, lambda x: labels.get(x, batch.value(x)), labels)
        return selection.write(amounts.astype(start.dtype))

    def _over_rows(self, x: Variable, wide: str) -> Walk[Variable]:
        op, inputs = op_of(x), x.owner.inputs if x.owner else []
        if x.dtype in FLOATS and x.type.shape[0] != 1 and x.ndim > 1:
            if isinstance(op, DimShuffle) and op.new_order[0] == 0:
                order = [axis if axis == "x" else axis - 1 for axis in op.new_order[1:]]
                return (yield inputs[0], wide).dimshuffle(order)
            if isinstance(scalar_op_of(x), ps.Add) and all(
                y.type.shape[0] != 1 and y.dtype == x.dtype for y in inputs
            ):
                return pt.add(*(yield from each(inputs, wide)))
            if (product := _as_one_product(x)) is not None:
                self.built += inputs
                return product.astype(wide)
        self.built.append(x)
        return x.sum(0).astype(wide)


def _writes_by_step(node: Apply, batch: StepBatch) -> bool:
    is_write = isinstance(node.op, compat.INDEX_WRITES)
    return is_write and any(x in batch.varying for x in node.inputs[2:])


def _only_adds(write: Apply) -> bool:
    overwrites = write.op.set_instead_of_inc or getattr(write.op, "ignore_duplicates", False)
    return has_only_labels(write) and not overwrites


def _as_one_product(x: Variable) -> Variable | None:
    """The sum over the steps of their outer products, as one matrix product."""
    if x.owner is None or not (is_dot(x.owner) or isinstance(scalar_op_of(x), ps.Mul)):
        return None
    factors = x.owner.inputs
    a, b, *more = (factors[0], factors[0]) if len(factors) == 1 else factors
    if more or a.dtype != b.dtype or 1 in (a.type.shape[0], b.type.shape[0]):
        return None
    if is_dot(x.owner) and x.ndim == 3 and a.type.shape[2] == b.type.shape[1] == 1:
        return pt.dot(a.squeeze(2).T, b.squeeze(1))
    spans = [[axis for axis in varying_axes(y) if axis] for y in (a, b)]
    if is_dot(x.owner) or set(spans[0]) & set(spans[1]) or max(map(len, spans)) != 1:
        return None
    left, right = (
        y.dimshuffle(0, axes[0] if axes else "x") for y, axes in zip((a, b), spans, strict=True)
    )
    places = {axes[0]: side for side, axes in enumerate(spans) if axes}
    return pt.dot(left.T, right).dimshuffle([places.get(axis, "x") for axis in range(1, x.ndim)])
