"""Cholesky factors and their pullbacks, with references in SciPy.

The Ops work on `upper`, the factor's transpose, and read only a covariance's lower triangle. They
have no gradients, since they enter a graph at compile time, after it has been differentiated.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from scipy import linalg

from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.graphs.patterns import scalar_value
from pytensor_fastpath.link.graph_op import GraphOp
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.gaussian import costs, kernels

Shapes = Sequence[Sequence[Variable]]


class _PlainOp(NativeOp):
    __props__: tuple[str, ...] = ()


def upper_factor(matrix: Any) -> Any:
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
    symmetric = _solved(upper, _solved(upper, inner + np.tril(inner, -1).T, True).T, True)
    return (np.triu(symmetric + symmetric.T) - np.diag(symmetric.diagonal())) / 2


class Factorise(_PlainOp):
    """Factorises a matrix, or `values[labels]` for symmetric labels that are in range.

    The result, `upper`, is all NaN unless the matrix is positive definite.
    """

    def make_node(self, source: Variable, *labels: Variable) -> Apply:
        inputs = [source, *labels]
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=inputs[-1].type.shape)])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [shapes[-1]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = upper_factor(inputs[0][tuple(inputs[1:])])

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.factorise, is_labelled=len(node.inputs) == 2)


class FactoriseToeplitz(_PlainOp):
    """From a Toeplitz matrix's first column, gives `upper` and the reflection coefficients."""

    def make_node(self, column: Variable) -> Apply:
        upper = pt.tensor(dtype="float64", shape=column.type.shape * 2)
        return Apply(self, [column], [upper, column.type()])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [(*shapes[0], *shapes[0]), shapes[0]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = upper = upper_factor(linalg.toeplitz(inputs[0]))
        unit_vector = np.eye(len(upper), 1)[:, 0]
        outputs[1][0] = unit_vector - _solved(upper, unit_vector, False) * upper.diagonal()

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.factorise_toeplitz)


class TriangularSolve(GraphOp):
    """Solves the factor's system, or its transpose's, for each row. Only older pickles hold it."""

    __props__ = ("is_transposed",)

    def __init__(self, is_transposed: bool) -> None:
        self.is_transposed = is_transposed

    def make_node(self, upper: Variable, rows: Variable) -> Apply:
        return Apply(self, [upper, rows], [rows.type()])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [shapes[1]]

    def subgraph_of(self, node: Apply) -> Subgraph:
        upper, rows = (x.type() for x in node.inputs)
        matrix, is_lower = (upper, False) if self.is_transposed else (upper.T, True)
        columns = pt.linalg.solve_triangular(matrix, rows.T, lower=is_lower, check_finite=False)
        return Subgraph.between([upper, rows], [columns.T])


class FactorPullback(_PlainOp):
    """The transposed gradient of a covariance, which like stock's lies in one triangle.

    Inputs: upper, diagonal, left, right and, optionally, dense. The cotangent of `upper` is
    `diag(diagonal) + right.T @ left + dense`.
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


class ToeplitzPullback(_PlainOp):
    """The first column's gradient, from both results of `FactoriseToeplitz` and a cotangent."""

    def make_node(self, upper: Variable, reflections: Variable, *cotangent: Variable) -> Apply:
        return Apply(self, [upper, reflections, *cotangent], [reflections.type()])

    def output_shapes(self, node: Apply, shapes: Shapes) -> list[Any]:
        return [shapes[1]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        gradient = _pulled_back(inputs[0], *inputs[2:])
        outputs[0][0] = np.array([gradient.trace(lag) for lag in range(len(gradient))])

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.toeplitz_pullback, has_dense=len(node.inputs) == 6)


class SumByLabel(_PlainOp):
    """Sums a triangle by label. Inputs: an upper triangular matrix, its labels, their count."""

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
