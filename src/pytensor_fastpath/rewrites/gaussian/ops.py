"""Cholesky factors, their solves and their pullbacks, with references in SciPy.

All work on `upper`, the factor's transpose, and read a covariance's lower triangle alone. They
enter a graph as it is compiled, after any gradient has been taken.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from scipy import linalg

from pytensor_fastpath.compiler.programs import KernelSource, specialise
from pytensor_fastpath.graphs.patterns import scalar_value
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.gaussian import costs, kernels

Shapes = Sequence[Sequence[Variable]]


class _PlainOp(NativeOp):
    __props__: tuple[str, ...] = ()


def _upper_factor(matrix: Any) -> Any:
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(kernels.NOT_SQUARE)
    lower, failure = linalg.lapack.dpotrf(matrix, lower=True) if matrix.size else (matrix.copy(), 0)
    return np.full(matrix.shape, np.nan) if failure else lower.T


def _solved(upper: Any, columns: Any, is_transposed: bool) -> Any:
    side = "N" if is_transposed else "T"
    return linalg.solve_triangular(upper, columns, side, check_finite=False)


def _pulled_back(upper: Any, diagonal: Any, left: Any, right: Any, dense: Any = 0) -> Any:
    if {len(diagonal), left.shape[1], right.shape[1], *np.shape(dense)} != {len(upper)}:
        raise ValueError(kernels.MISMATCH)
    inner = np.tril(upper @ np.triu(np.diag(diagonal) + right.T @ left + dense).T)
    whole = _solved(upper, _solved(upper, inner + np.tril(inner, -1).T, True).T, True)
    return (np.triu(whole + whole.T) - np.diag(whole.diagonal())) / 2


class Factorise(_PlainOp):
    """The `upper` of a matrix, or of `values[labels]` for symmetric labels that are in range.

    It is all NaN unless the matrix is positive definite.
    """

    def make_node(self, source: Variable, *labels: Variable) -> Apply:
        inputs = [source, *labels]
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=inputs[-1].type.shape)])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [shapes[-1]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = _upper_factor(inputs[0][tuple(inputs[1:])])

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.factorise, is_labelled=len(node.inputs) == 2)


class FactoriseToeplitz(NativeOp):
    """The same for a Toeplitz matrix, from its first column; and its reflection coefficients."""

    __props__ = ()

    def make_node(self, column: Variable) -> Apply:
        upper = pt.tensor(dtype="float64", shape=column.type.shape * 2)
        return Apply(self, [column], [upper, column.type()])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [(*shapes[0], *shapes[0]), shapes[0]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = upper = _upper_factor(linalg.toeplitz(inputs[0]))
        first = np.eye(len(upper), 1)[:, 0]
        outputs[1][0] = first - _solved(upper, first, False) * upper.diagonal()

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.factorise_toeplitz)


class TriangularSolve(_PlainOp):
    """Inputs: upper and rows. Solves the factor's system, or its transpose's, for each row."""

    __props__ = ("is_transposed",)

    def __init__(self, is_transposed: bool) -> None:
        self.is_transposed = is_transposed

    def make_node(self, upper: Variable, rows: Variable) -> Apply:
        return Apply(self, [upper, rows], [rows.type()])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [shapes[1]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = _solved(inputs[0], inputs[1].T, self.is_transposed).T

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.solve_rows, is_transposed=self.is_transposed)


class FactorPullback(_PlainOp):
    """The transposed gradient of a covariance, which like stock's lies in one triangle.

    Inputs: upper, and its cotangent `diag(diagonal) + right.T @ left + dense`, as the diagonal,
    left, right and, optionally, dense.
    """

    def make_node(self, upper: Variable, *cotangent: Variable) -> Apply:
        return Apply(self, [upper, *cotangent], [upper.type()])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [shapes[0]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = _pulled_back(*inputs)

    def source(self, node: Apply) -> KernelSource:
        has_dense = len(node.inputs) == 5
        return specialise(kernels.pullback, has_dense=has_dense, wide_blocks=costs.WIDE_BLOCKS)


class ToeplitzPullback(NativeOp):
    """The gradient of a first column. Inputs: both results of `FactoriseToeplitz`, and as above."""

    __props__ = ()

    def make_node(self, upper: Variable, reflections: Variable, *cotangent: Variable) -> Apply:
        return Apply(self, [upper, reflections, *cotangent], [reflections.type()])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [shapes[1]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        whole = _pulled_back(inputs[0], *inputs[2:])
        outputs[0][0] = np.array([whole.trace(lag) for lag in range(len(whole))])

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.toeplitz_pullback, has_dense=len(node.inputs) == 6)


class SumByLabel(NativeOp):
    """Inputs: an upper triangular matrix, labels of its shape, and a constant above all labels."""

    __props__ = ()

    def make_node(self, matrix: Variable, labels: Variable, size: Variable) -> Apply:
        out = pt.tensor(dtype="float64", shape=(scalar_value(size),))
        return Apply(self, [matrix, labels, size], [out])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [(node.inputs[2],)]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        matrix, labels, size = inputs
        outputs[0][0] = np.bincount(labels.ravel(), matrix.ravel(), int(size))

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.sum_by_label)
