"""Gather and scatter-add: types, gradients and NumPy references. See also `translation.py`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import vectorize_node_fallback
from scipy import sparse

from pytensor_fastpath.compiler.library.axis_kernels import MISMATCH
from pytensor_fastpath.dtypes import wide_dtype
from pytensor_fastpath.graphs.patterns import scalar_value, shape_of
from pytensor_fastpath.link.graph_op import TranslatedOp
from pytensor_fastpath.ops.linear_map import LinearMap

BAD_LABEL = "An index or label is out of bounds for its axis"
NEGATIVE_SIZE = "The number of categories is negative"


def sparse_product(matrix: Any, x: Any, axis: int) -> Any:
    """The `perform` of every product Op: a SciPy sparse matrix times `x` along `axis`."""
    if x.shape[axis] != matrix.shape[1]:
        raise ValueError(MISMATCH)
    wide = wide_dtype(x.dtype)
    moved = np.moveaxis(x, axis, 0)
    columns = moved.reshape(len(moved), int(np.prod(moved.shape[1:]))).astype(wide)
    product = (matrix.astype(wide) @ columns).reshape(matrix.shape[0], *moved.shape[1:])
    return np.moveaxis(product, 0, axis).astype(x.dtype, order="C")


class WrapLabels(TranslatedOp):
    """Labels as indexing reads them: a negative one counts from the end, a bad one raises.

    JAX and MLX cannot raise. With `clamps` they clamp a bad label, as their `x[i]` does. Without
    it they leave the label out of range, so that a scatter drops it, as their `x.at[i]` does.
    """

    __props__ = ("clamps",)

    def __init__(self, clamps: bool) -> None:
        self.clamps = clamps

    def make_node(self, labels: Variable, size: Variable | int) -> Apply:
        out = pt.tensor(dtype="int64", shape=labels.type.shape)
        return Apply(self, [labels, pt.as_tensor(size).astype("int64")], [out])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        labels, size = inputs[0], int(inputs[1])
        if labels.size and not -size <= int(labels.min()) <= int(labels.max()) < size:
            raise IndexError(BAD_LABEL)
        outputs[0][0] = np.asarray(labels.astype("int64") + size * (labels < 0))

    def decompose(self, labels: Variable, size: Variable) -> list[Variable]:
        wide = labels.astype("int64")
        wrapped = pt.switch(labels < 0, wide + size, wide)
        are_valid = ((wrapped >= 0) & (wrapped < size)).all()
        wrapped = CheckAndRaise(IndexError, BAD_LABEL)(wrapped, are_valid)
        return [pt.clip(wrapped, 0, size - 1) if self.clamps else wrapped]

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [DisconnectedType()(), DisconnectedType()()]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        return [DisconnectedType()()]


@_vectorize_node.register(WrapLabels)
def _vectorize_labels(op: WrapLabels, node: Apply, labels: Variable, size: Variable) -> Apply:
    if size.ndim:
        return vectorize_node_fallback(op, node, labels, size)
    return op.make_node(labels, size)


class _LabelMap(LinearMap, TranslatedOp):
    """Inputs: x, labels, size and, optionally, weights shaped like the labels.

    They encode a matrix of `size` columns, whose row i holds weights[i], or ones, in the columns
    labels[i]. A label outside range(size) stands for no entry.

    If `strict`, x holds floats, the labels are a vector from `WrapLabels`, and a label out of
    range is an error. On a backend that cannot raise, that label stands for a row of NaN.
    """

    __props__ = ("axis", "size", "strict")
    strict = False

    def __init__(self, axis: int, size: int | None = None, strict: bool = False) -> None:
        super().__init__(axis)
        self.size = size  # the size input if constant, since a `Blockwise` hides constants
        self.strict = strict

    def _static_rows(self, labels: Variable) -> int | None:
        raise NotImplementedError

    def make_node(self, x: Any, labels: Any, size: Any, *weights: Any) -> Apply:
        x, labels = pt.as_tensor(x), pt.as_tensor(labels)
        if labels.ndim == 0 or labels.type.shape[1:] in ((None,), (0,)) or labels.ndim > 2:
            raise TypeError("labels must be a vector, or a matrix of known width")
        if any(w.type.shape != labels.type.shape or None in w.type.shape for w in weights):
            raise TypeError("weights must have the labels' shape, known at compile time")
        size = pt.as_tensor(size).astype("int64")
        static_size = scalar_value(size) if self.size is None else self.size
        if static_size is not None and static_size < 0:
            raise ValueError(NEGATIVE_SIZE)
        op = self if static_size == self.size else type(self)(self.axis, static_size, self.strict)
        inputs = [x, labels, size, *(w.astype(x.dtype) for w in weights)]
        return op._node(inputs, op._static_rows(labels))

    def _leading(self, x: Variable, length: Variable) -> Variable:
        """x with the axis first, and its length checked."""
        return pt.specify_shape(pt.moveaxis(x, self.axis, 0), (length, *[None] * (x.ndim - 1)))

    @staticmethod
    def _slots(labels: Variable, size: Variable) -> Variable:
        """The labels as a matrix, with `size` for those out of range."""
        labels = pt.atleast_Nd(labels.astype("int64"), n=2, left=False)
        return pt.switch((labels >= 0) & (labels < size), labels, size)

    @staticmethod
    def _weighted(terms: Variable, weights: Sequence[Variable]) -> Variable:
        return terms * pt.atleast_Nd(weights[0], n=terms.ndim, left=False) if weights else terms

    @staticmethod
    def _matrix(labels: Any, size: Any, weights: Any = None) -> Any:
        if size < 0:
            raise ValueError(NEGATIVE_SIZE)
        valid = np.nonzero((labels >= 0) & (labels < size))
        values = np.ones(len(valid[0]), "int8") if weights is None else weights[valid]
        return sparse.csr_array((values, (valid[0], labels[valid])), (len(labels), int(size)))


class Gather(_LabelMap):
    """The labels' matrix times x: `x[labels]` along `axis`, summed over a row's labels."""

    def _static_rows(self, labels: Variable) -> int | None:
        return labels.type.shape[0]

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        return shapes[1][0]

    def transposed(self, x: Variable, *structure: Variable) -> Variable:
        return ScatterAdd(self.axis, self.size, self.strict)(x, *structure)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = sparse_product(self._matrix(*inputs[1:]), inputs[0], self.axis)

    def decompose(
        self, x: Variable, labels: Variable, size: Variable, *weights: Variable
    ) -> list[Variable]:
        size = size if self.size is None else self.size
        x = self._leading(x, size)
        spare = pt.full((1, *shape_of(x)[1:]), np.nan if self.strict else 0, x.dtype)
        terms = pt.concatenate([x, spare])[self._slots(labels, size)]
        return [pt.moveaxis(self._weighted(terms, weights).sum(1), 0, self.axis)]


class ScatterAdd(_LabelMap):
    """The transpose of `Gather`: sums of x by label along `axis`."""

    def _static_rows(self, labels: Variable) -> int | None:
        return self.size

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        return node.inputs[2]

    def transposed(self, x: Variable, *structure: Variable) -> Variable:
        return Gather(self.axis, self.size, self.strict)(x, *structure)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = sparse_product(self._matrix(*inputs[1:]).T, inputs[0], self.axis)

    def decompose(
        self, x: Variable, labels: Variable, size: Variable, *weights: Variable
    ) -> list[Variable]:
        size = size if self.size is None else self.size
        x, slots = self._leading(x, labels.shape[0]), self._slots(labels, size)
        zeros = pt.zeros((size + 1, *shape_of(x)[1:]), x.dtype)
        sums = zeros[slots].inc(self._weighted(x[:, None], weights))[:-1]
        if self.strict:
            sums = pt.switch(pt.eq(slots, size).any(), np.nan, sums)
        return [pt.moveaxis(sums, 0, self.axis)]
