"""Sparse and boolean products: types, gradients and NumPy references."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from scipy import sparse

from pytensor_fastpath.compiler.library.axis_kernels import MISMATCH
from pytensor_fastpath.compiler.library.sparse import checked_sparse_dot, sparse_dot
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd, sparse_product
from pytensor_fastpath.ops.linear_map import LinearMap
from pytensor_fastpath.rewrites.products import costs, mask_kernels
from pytensor_fastpath.rewrites.products.selection_kernels import dots_with_columns, sum_of_columns


class SparseDot(LinearMap):
    """A constant CSR matrix times x.

    Inputs: x, the rows' starts, the entries' columns, the width and, unless all are 1, the entries'
    values. The kernel trusts the indices, so they come from `apply`, which takes them from SciPy.
    """

    def apply(self, matrix: Any, x: Variable) -> Variable:
        matrix = sparse.csr_array(matrix)
        starts = matrix.indptr.astype("uint32" if matrix.nnz < 2**32 else "uint64")
        columns = matrix.indices.astype(np.min_scalar_type(matrix.shape[1]))
        weights = [] if (matrix.data == 1).all() else [matrix.data.astype(x.dtype)]
        return self(x, *map(pt.constant, (starts, columns, np.int64(matrix.shape[1]), *weights)))

    @staticmethod
    def matrix(starts: Any, columns: Any, size: Any, weights: Any = None) -> Any:
        values = np.ones(len(columns), "int8") if weights is None else weights
        return sparse.csr_array((values, columns, starts), (len(starts) - 1, int(size)))

    def make_node(self, x: Variable, *structure: Variable) -> Apply:
        return self._node([x, *structure], structure[0].type.shape[0] - 1)

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        return node.outputs[0].type.shape[self.axis]

    def transposed(self, x: Variable, *structure: Variable) -> Variable:
        return self.apply(self.matrix(*(part.data for part in structure)).T, x)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = sparse_product(self.matrix(*inputs[1:]), inputs[0], self.axis)

    def decompose(self, x: Variable, *structure: Variable) -> list[Variable]:
        matrix = self.matrix(*(part.data for part in structure)).tocoo()
        terms = Gather(self.axis)(x, matrix.col, matrix.shape[1], pt.constant(matrix.data))
        return [ScatterAdd(self.axis)(terms, matrix.row, matrix.shape[0])]

    def source(self, node: Apply) -> KernelSource:
        return self._specialise(sparse_dot, node, weighted=len(node.inputs) == 5)


class VariableSparseDot(LinearMap):
    """As `SparseDot`, for a matrix that may change. It is made after the last gradient.

    The kernel checks the indices. With `by_columns` they are a CSC matrix's, whose height follows.
    """

    __props__ = ("axis", "by_columns")

    def __init__(self, axis: int, by_columns: bool) -> None:
        super().__init__(axis)
        self.by_columns = by_columns

    def make_node(self, *inputs: Variable) -> Apply:
        return self._node(inputs, None)

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        return node.inputs[3] if self.by_columns else shapes[1][0] - 1

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        matrix = SparseDot.matrix(*inputs[1:])
        outputs[0][0] = sparse_product(
            matrix.T if self.by_columns else matrix, inputs[0], self.axis
        )

    def source(self, node: Apply) -> KernelSource:
        return self._specialise(checked_sparse_dot, node, weighted=True, by_columns=self.by_columns)


class MaskDot(LinearMap):
    """A boolean matrix times a float x along its last axis, without casting the matrix."""

    def make_node(self, x: Variable, mask: Variable) -> Apply:
        if self.axis != x.ndim - 1 or mask.ndim != 2 or mask.dtype != "bool":
            raise TypeError("MaskDot takes a boolean matrix, and works along the last axis")
        return self._node([x, mask], mask.type.shape[0])

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        return shapes[1][0]

    def transposed(self, x: Variable, *structure: Variable) -> Variable:
        return self(x, structure[0].T)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = sparse_product(sparse.csr_array(inputs[1]), inputs[0], self.axis)

    def source(self, node: Apply) -> KernelSource:
        vectors = _vectors(node.inputs[0])
        return KernelSource(
            ("MaskDot", vectors), lambda _, cpu: mask_kernels.mask_dot(*vectors, cpu)
        )


class SelectedDot(NativeOp):
    """`matrix @ x`, or with a selector `where(selector, x @ matrix, 0)`, for a finite matrix.

    Inputs: x, the matrix, its columns end to end, and any selector. The kernel reads
    the columns for which x or the selector is not zero. It is made after the last gradient.
    """

    __props__ = ()

    def make_node(self, x: Variable, matrix: Variable, *others: Variable) -> Apply:
        length = matrix.type.shape[1 if len(others) == 2 else 0]
        return Apply(self, [x, matrix, *others], [pt.tensor(dtype=x.dtype, shape=(length,))])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [node.outputs[0].type.shape]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, matrix, _, *selector = inputs
        if selector and selector[0].shape != matrix.shape[1:]:
            raise ValueError(MISMATCH)
        outputs[0][0] = np.where(selector[0], x @ matrix, 0) if selector else matrix @ x

    def source(self, node: Apply) -> KernelSource:
        kernel = dots_with_columns if len(node.inputs) == 4 else sum_of_columns
        return specialise(kernel, greatest_share=costs.SELECTED_SHARE)


def _vectors(x: Variable) -> tuple[str, int, int]:
    """The dtype and `ndim` of `x`, and how many of its vectors share one pass over the mask."""
    others = x.type.shape[:-1]
    count = 4 if None in others else prod(others)
    return x.dtype, x.ndim, count if count in (1, 2) else 4
