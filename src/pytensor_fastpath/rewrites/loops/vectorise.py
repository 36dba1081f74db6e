"""Turns the graph of one step into that of many."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.traversal import toposort
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor.basic import (
    Alloc,
    AllocDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import (
    along,
    declared_shape,
    op_name,
    op_of,
    shape_of,
)
from pytensor_fastpath.rewrites.analysis.spellings import is_dot
from pytensor_fastpath.rewrites.loops.body import NotVectorisable
from pytensor_fastpath.rewrites.loops.indexing import Selection, has_only_labels

_SHAPED = (Alloc, Reshape, SpecifyShape, Split)  # their inputs after the first give shapes
_INDEXED = (Subtensor, *compat.INDEX_WRITES, *compat.INDEX_READS)
_FIXED_SHAPE = (Blockwise, Join, MakeVector, AllocDiag, *_SHAPED, *_INDEXED, *compat.FUSIBLE_GRAPHS)
# Vectorised, these take no length as a value, which JAX would trace.
_TRACEABLE = (Elemwise, DimShuffle, CAReduce, CumOp, SpecifyShape, CheckAndRaise, Subtensor)


class StepBatch:
    """The values of a step's variables in all steps. Those that vary gain a first axis."""

    def __init__(self, sequences: dict[Variable, Variable], count: Variable) -> None:
        self.count = count
        self.varying = dict(sequences)
        self.fixed: dict[Variable, Variable] = {}  # shapes, and values computed from them
        self.needs_lengths: str | None = None  # an Op that JAX may not run on unknown lengths
        self.copied: list[Variable] = []  # lookups that a single step would only view

    def add(self, outputs: Sequence[Variable]) -> None:
        for node in toposort(outputs, blockers=list(self.varying)):
            if any(x in self.varying for x in node.inputs):
                self._vectorise(node)
            elif any(x in self.fixed for x in node.inputs):
                new = node.clone_with_new_inputs([self.value(x) for x in node.inputs], strict=False)
                self.fixed.update(zip(node.outputs, new.outputs, strict=True))

    def value(self, x: Variable) -> Variable:
        return self.varying[x] if x in self.varying else self.fixed.get(x, x)

    def stacked(self, x: Variable) -> Variable:
        value = self.value(x)
        return value if x in self.varying else pt.alloc(value, self.count, *value.shape)

    def _vectorise(self, node: Apply) -> None:
        op, inputs = node.op, [self.value(x) for x in node.inputs]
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
            self.needs_lengths = op_name(op)
        for old, new in zip(node.outputs, outputs, strict=False):
            static = (None, *declared_shape(old))
            lost = any(
                n is not None and m is None for n, m in zip(static, new.type.shape, strict=True)
            )
            self.varying[old] = pt.specify_shape(new, static) if lost else new

    def _check(self, node: Apply) -> None:
        op = node.op
        if isinstance(op, compat.IfElse):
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
        source, writes = node.inputs[0], isinstance(node.op, compat.INDEX_WRITES)
        index_inputs = node.inputs[2:] if writes else node.inputs[1:]
        if any(x in self.varying for x in index_inputs) and has_only_labels(node):
            if not writes and source not in self.varying:
                rows = Selection(node, inputs[0], self.value, self.varying).read()
                if isinstance(node.op, Subtensor):
                    self.copied.append(rows)
                return rows
            if any(bound is not None for bound in bounds):  # stock's batch fails on Numba
                self.needs_lengths = op_name(node.op)
                selection = Selection(node, self.stacked(source), self.value, self.varying)
                return selection.write(self.stacked(node.inputs[1])) if writes else selection.read()
        return _by_stock(node, inputs)[0]


def _unbatchable(op: Any) -> NotVectorisable:
    return NotVectorisable(f"{op_name(op)} cannot run on all steps at once")


def _reshaped(node: Apply, x: Variable, shape: Variable) -> Variable:
    """Reshapes each step. A length of -1 is worked out first, as with no steps it is ambiguous."""
    static = node.outputs[0].type.shape
    rest = pt.prod(x.shape[1:]) // pt.maximum(abs(pt.prod(shape)), 1)
    lengths = [
        pt.switch(pt.eq(shape[d], -1), rest, shape[d]) if n is None else n
        for d, n in enumerate(static)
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
    is_safe = isinstance(op, _FIXED_SHAPE) or getattr(op, "gufunc_signature", None)
    if isinstance(op_of(outputs[0]), Blockwise) and not is_safe:
        raise _unbatchable(op)
    return outputs
