"""Turns the graph of one step into that of many, and sums that over the steps."""

from collections.abc import Sequence
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.traversal import toposort
from pytensor.ifelse import IfElse
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, Split, TensorFromScalar
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor, Subtensor
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS, wide_dtype
from pytensor_fastpath.linear.spellings import is_dot
from pytensor_fastpath.loops.steps import NotVectorisable
from pytensor_fastpath.patterns import along, op_of, scalar_op_of, shape_of, varying_axes
from pytensor_fastpath.products.ops import WrapLabels

_SHAPED = (Alloc, Reshape, SpecifyShape, Split)  # by their inputs after the first
_INDEXED = (Subtensor, IncSubtensor, AdvancedIncSubtensor, *compat.INDEX_READS)
# Vectorised, these take no length as a value, which JAX would trace.
_TRACEABLE = (Elemwise, DimShuffle, CAReduce, CumOp, SpecifyShape, CheckAndRaise, Subtensor)


class Batch:
    """The values of a step's variables in all steps. Those that vary gain a first axis."""

    def __init__(self, sequences: dict[Variable, Variable], count: Variable) -> None:
        self.count = count
        self.varying = dict(sequences)
        self.fixed: dict[Variable, Variable] = {}  # shapes of those that vary, and what they give
        self.built: list[Variable] = []  # what `total` needs for every step
        self.needs_lengths: str | None = None  # an Op that JAX may not run on unknown lengths

    def add(self, outputs: Sequence[Variable]) -> None:
        for node in toposort(outputs, blockers=list(self.varying)):
            if any(x in self.varying for x in node.inputs):
                self._vectorise(node)
            elif any(x in self.fixed for x in node.inputs):
                new = node.clone_with_new_inputs(
                    [self._value(x) for x in node.inputs], strict=False
                )
                self.fixed.update(zip(node.outputs, new.outputs, strict=True))

    def _value(self, x: Variable) -> Variable:
        return self.varying[x] if x in self.varying else self.fixed.get(x, x)

    def stacked(self, x: Variable) -> Variable:
        value = self._value(x)
        return value if x in self.varying else pt.alloc(value, self.count, *value.shape)

    def _vectorise(self, node: Apply) -> None:
        op, inputs = node.op, [self._value(x) for x in node.inputs]
        if isinstance(op, Shape | Shape_i):
            lengths = [pt.as_tensor(n).astype("int64") for n in shape_of(inputs[0])[1:]]
            self.fixed[node.outputs[0]] = (
                lengths[op.i] if isinstance(op, Shape_i) else pt.as_tensor(lengths, dtype="int64")
            )
            return
        self._check(node)
        if isinstance(op, ScalarFromTensor | TensorFromScalar):
            outputs = inputs
        elif isinstance(op, CheckAndRaise):
            outputs = self._checked(node, inputs)
        elif isinstance(op, _INDEXED):
            outputs = [self._indexed(node, inputs)]
        elif isinstance(op, Reshape):
            outputs = [_reshaped(node, *inputs)]
        else:
            outputs = _by_stock(node, inputs)
        if not (isinstance(op, _TRACEABLE) or is_dot(node) or outputs is inputs):
            self.needs_lengths = _name(op)
        for old, new in zip(node.outputs, outputs, strict=False):
            known = (None, *getattr(old.type, "shape", ()))
            lost = any(
                n is not None and m is None for n, m in zip(known, new.type.shape, strict=True)
            )
            self.varying[old] = pt.specify_shape(new, known) if lost else new

    def _check(self, node: Apply) -> None:
        op = node.op
        if isinstance(op, IfElse):
            raise NotVectorisable("a branch that is not taken must not run")
        if isinstance(op, _SHAPED) and any(x in self.varying for x in node.inputs[1:]):
            raise NotVectorisable("a shape differs from step to step")
        plain = all(isinstance(x.type, DenseTensorType) for x in node.outputs)
        batches = not isinstance(getattr(op, "core_op", op), compat.UNBATCHABLE)
        if not (plain or isinstance(op, ScalarFromTensor)) or not batches:
            raise _unbatchable(op)

    def _checked(self, node: Apply, inputs: list[Variable]) -> list[Variable]:
        value = self.stacked(node.inputs[0])
        conditions = list(zip(node.inputs[1:], inputs[1:], strict=True))
        checked = node.op(
            value, *(pt.all(x) if old in self.varying else x for old, x in conditions)
        )
        by_step = [x for old, x in conditions if old in self.varying]
        if not by_step or type(node.op) in (CheckAndRaise, Assert):
            return [checked]
        # PyMC makes its checks return -inf, which must not reach the steps that pass.
        passes = pt.all([pt.neq(x, 0) for x in by_step], axis=0)
        shared = [x for old, x in conditions if old not in self.varying]
        passed = node.op(value, *shared) if shared else value
        return [pt.switch(along(passes, 0, value.ndim), passed, checked)]

    def _indexed(self, node: Apply, inputs: list[Variable]) -> Variable:
        index = compat.indices_of(node)
        bounds = [b for s in index if isinstance(s, slice) for b in (s.start, s.stop, s.step)]
        masks = [x for x in index if getattr(x, "dtype", None) == "bool"]
        if any(isinstance(x, Variable) and x in self.varying for x in bounds + masks):
            raise NotVectorisable("a shape differs from step to step")
        source, first = node.inputs[0], index[0] if index else None
        only_first = [x for x in node.inputs if x in self.varying] == [first]
        if isinstance(node.op, Subtensor) and only_first and first is not source:
            # Plain indexing checks its bounds, and Numba's fused indexing does not.
            rest = compat.indices_of(node.op.make_node(inputs[0], first, *inputs[2:]))[1:]
            labels = WrapLabels(clamps=True)(self.varying[first], inputs[0].shape[0])
            return inputs[0][(slice(None), *rest)][labels] if rest else inputs[0][labels]
        return _by_stock(node, inputs)[0]

    def total(self, x: Variable) -> Variable:
        """The sum of `x` over the steps, in 64 bits."""
        wide = wide_dtype(x.dtype)
        if x not in self.varying:
            value = self._value(x).astype(wide)
            return pt.switch(pt.eq(self.count, 0), 0, value * self.count.astype(wide)).astype(wide)
        return self._total(self.varying[x], wide)

    def _total(self, x: Variable, wide: str) -> Variable:
        op, inputs = op_of(x), x.owner.inputs if x.owner else []
        if x.dtype in FLOATS and x.type.shape[0] != 1 and x.ndim > 1:
            if isinstance(op, DimShuffle) and op.new_order[0] == 0:
                order = [axis if axis == "x" else axis - 1 for axis in op.new_order[1:]]
                return self._total(inputs[0], wide).dimshuffle(order)
            if isinstance(scalar_op_of(x), ps.Add) and all(
                y.type.shape[0] != 1 and y.dtype == x.dtype for y in inputs
            ):
                return pt.add(*(self._total(y, wide) for y in inputs))
            if (product := _as_one_product(x)) is not None:
                self.built += inputs
                return product.astype(wide)
        self.built.append(x)
        return x.sum(0).astype(wide)


def _name(op: Any) -> str:
    return type(getattr(op, "core_op", op)).__name__


def _unbatchable(op: Any) -> NotVectorisable:
    return NotVectorisable(f"{_name(op)} cannot run on all steps at once")


def _reshaped(node: Apply, x: Variable, shape: Variable) -> Variable:
    """With no steps there is no telling what a length of -1 stands for, so work that out first."""
    known = node.outputs[0].type.shape
    rest = pt.prod(x.shape[1:]) // pt.maximum(abs(pt.prod(shape)), 1)
    lengths = [
        pt.switch(pt.eq(shape[d], -1), rest, shape[d]) if n is None else n
        for d, n in enumerate(known)
    ]
    return x.reshape([shape_of(x)[0], *lengths])


def _by_stock(node: Apply, inputs: list[Variable]) -> list[Variable]:
    op = node.op
    try:
        result = _vectorize_node(op, node, *inputs)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise _unbatchable(op) from error
    outputs = list(result.outputs if isinstance(result, Apply) else result)
    # Stock's last resort loops over any Op, even one whose result changes its shape.
    fixed_shape = (Blockwise, Join, MakeVector, *_SHAPED, *_INDEXED, *compat.FUSIBLE_GRAPHS)
    is_safe = isinstance(op, fixed_shape) or getattr(op, "gufunc_signature", None)
    if isinstance(op_of(outputs[0]), Blockwise) and not is_safe:
        raise _unbatchable(op)
    return outputs


def _as_one_product(x: Variable) -> Variable | None:
    """The sum over the steps of their outer products, as one matrix product."""
    if x.owner is None or not (is_dot(x.owner) or isinstance(scalar_op_of(x), ps.Mul)):
        return None
    a, b, *more = x.owner.inputs * (2 if len(x.owner.inputs) == 1 else 1)
    if more or a.dtype != b.dtype or 1 in (a.type.shape[0], b.type.shape[0]):
        return None
    if is_dot(x.owner) and x.ndim == 3 and a.type.shape[2] == b.type.shape[1] == 1:
        return pt.dot(a.squeeze(2).T, b.squeeze(1))
    own = [[axis for axis in varying_axes(y) if axis] for y in (a, b)]
    if is_dot(x.owner) or set(own[0]) & set(own[1]) or max(map(len, own)) != 1:
        return None
    left, right = (
        y.dimshuffle(0, axes[0] if axes else "x") for y, axes in zip((a, b), own, strict=True)
    )
    places = {axes[0]: side for side, axes in enumerate(own) if axes}
    return pt.dot(left.T, right).dimshuffle([places.get(axis, "x") for axis in range(1, x.ndim)])
