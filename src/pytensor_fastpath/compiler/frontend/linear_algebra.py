"""Matrix products, and factors of small matrices, in the tensor IR."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.blas import BatchedDot, Dot22, Dot22Scalar, Gemm, Gemv
from pytensor.tensor.math import Dot
from pytensor.tensor.sort import ArgSortOp

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs, small_matrices
from pytensor_fastpath.compiler.frontend.dispatch import (
    batches_as_declared,
    translates,
)
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    UNKNOWN,
    require_supported,
    same,
    same_shape,
)
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise
from pytensor_fastpath.compiler.library.products import stacked_product
from pytensor_fastpath.compiler.programs import specialise
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import core_op_of


@translates(Dot, Dot22, BatchedDot, is_batched=True)
def _dot(node: Apply, op: Any, a: Value, b: Value) -> Value:
    require_supported(
        (dtype := node.outputs[0].dtype) in FLOATS and min(a.ndim, b.ndim) >= 2,
        "it multiplies integers",
    )
    batches_as_declared(node, a, b)
    if isinstance(op, BatchedDot):
        same(a.shape[0], b.shape[0])
    return matrix_product(v.cast(a, dtype), v.cast(b, dtype))


def matrix_product(a: Value, b: Value) -> Value:
    *batch, rows, columns = shape = v.product_shape(a, b)
    if v.is_empty(a) or v.is_empty(b) or costs.beats_blas(rows, a.shape[-1], columns):
        return v.product(a, b)
    if prod(b.shape[:-2]) == 1:  # one product of many rows
        a, batch = v.reshape(a, (*b.shape[:-2], prod(a.shape[:-1]), a.shape[-1])), [1] * len(batch)
    count = prod(batch)
    stacks = [
        v.reshape(v.broadcast(x, (*batch, *x.shape[-2:])), (count, *x.shape[-2:])) for x in (a, b)
    ]
    [product] = v.call(
        specialise(stacked_product), stacks, [((count, a.shape[-2], columns), a.dtype)]
    )
    return v.reshape(product, shape)


def _scaled(x: Value, factor: Value) -> Value:
    return elementwise("mul", x, v.cast(factor, x.dtype))


@translates(Dot22Scalar)
def _scaled_dot(node: Apply, op: Any, a: Value, b: Value, alpha: Value) -> Value:
    return _scaled(_dot(node, op, a, b), alpha)


@translates(Gemm, Gemv)
def _updated(
    node: Apply, op: Any, y: Value, alpha: Value, a: Value, b: Value, beta: Value
) -> Value:
    """BLAS does not read `y` if `beta` is 0."""
    column = v.reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    product = _scaled(_dot(node, op, a, column), alpha)
    product = v.reshape(product, product.shape[: b.ndim])
    if b.ndim == 1:
        same_shape(y.shape, product.shape)
    else:  # only `Gemm` broadcasts, and both ways
        product = v.broadcast(product, v.common_shape(y.shape, product.shape))
    kept = _scaled(v.broadcast(y, product.shape), beta)
    if beta.data is not None:
        return elementwise("add", kept, product) if beta.data else product
    return elementwise("add", elementwise("select", v.compare("eq", beta, 0), 0, kept), product)


@translates(*compat.GER)
def _rank_one_update(node: Apply, op: Any, a: Value, alpha: Value, x: Value, y: Value) -> Value:
    same_shape(a.shape, (*x.shape, *y.shape))
    return elementwise("add", a, elementwise("mul", v.reshape(_scaled(x, alpha), (x.size, 1)), y))


def _small_square(a: Value, node: Apply, most: int) -> Value:
    require_supported(
        0 < same(*a.shape[-2:]) <= most and UNKNOWN is not a.shape[-1], "it holds a large matrix"
    )
    require_supported(node.outputs[0].dtype in FLOATS, "it factorises integers")
    return v.cast(a, node.outputs[0].dtype)


@translates(*compat.linalg_ops("Cholesky"), is_batched=True)
def _cholesky(node: Apply, op: Any, a: Value) -> Value:
    return small_matrices.cholesky(_small_square(a, node, costs.LARGEST_FACTOR), op.lower)


def _solved(
    node: Apply, op: Any, a: Value, b: Value, solve: Callable[[Value, Value], Value]
) -> Value:
    batches_as_declared(node, a, b)
    a = _small_square(a, node, costs.LARGEST_FACTOR)
    columns = v.cast(v.reshape(b, (*b.shape, 1)) if op.b_ndim == 1 else b, a.dtype)
    x = solve(a, columns)
    return v.reshape(x, x.shape[:-1]) if op.b_ndim == 1 else x


@translates(*compat.linalg_ops("SolveTriangular"), is_batched=True)
def _solve_triangular(node: Apply, op: Any, a: Value, b: Value) -> Value:
    options = {"is_lower": op.lower, "has_unit_diagonal": op.unit_diagonal}
    return _solved(node, op, a, b, partial(small_matrices.solve_triangular, **options))


@translates(*compat.linalg_ops("CholeskySolve"), is_batched=True)
def _cholesky_solve(node: Apply, op: Any, factor: Value, b: Value) -> Value:
    return _solved(node, op, factor, b, partial(small_matrices.cholesky_solve, is_lower=op.lower))


@translates(*compat.linalg_ops("Solve"), is_batched=True)
def _solve(node: Apply, op: Any, a: Value, b: Value) -> Value:
    def solve(a: Value, columns: Value) -> Value:
        if op.assume_a == "pos":
            factor = small_matrices.cholesky(a, op.lower)
            return small_matrices.cholesky_solve(factor, columns, op.lower)
        require_supported(op.assume_a == "gen", f"it solves a system of the kind {op.assume_a!r}")
        return small_matrices.solve(_small_square(a, node, costs.LARGEST_LU), columns)[0]

    return _solved(node, op, a, b, solve)


@translates(*compat.linalg_ops("MatrixInverse"), is_batched=True)
def _inverse(node: Apply, op: Any, a: Value) -> Value:
    a = _small_square(a, node, costs.LARGEST_LU)
    inverse, is_singular = small_matrices.solve(a, v.constant(np.eye(a.shape[-1]), a.dtype))
    failed = v.reshape(v.reduce("or", is_singular, range(is_singular.ndim)), ())
    return v.require(inverse, elementwise("not", failed), np.linalg.LinAlgError, "Singular matrix")


@translates(*compat.linalg_ops("Det", "SLogDet"), is_batched=True)
def _determinant(node: Apply, op: Any, a: Value) -> list[Value]:
    found = small_matrices.Elimination(_small_square(a, node, costs.LARGEST_LU))
    terms = found.signed_diagonal()

    def combined(name: str, parts: Sequence[Value], if_singular: float) -> Value:
        total = reduce(partial(elementwise, name), parts)
        return v.reshape(elementwise("select", found.is_singular, if_singular, total), a.shape[:-2])

    if len(node.outputs) == 1:
        return [combined("mul", terms, 0)]
    logs = [elementwise("log", elementwise("abs", x)) for x in terms]
    signs = [elementwise("sign", x) for x in terms]
    return [combined("mul", signs, 0), combined("add", logs, -np.inf)]


@translates(*compat.linalg_ops("LUFactor"), is_batched=True)
def _lu_factor(node: Apply, op: Any, a: Value) -> list[Value]:
    found = small_matrices.Elimination(_small_square(a, node, costs.LARGEST_LU))
    return [found.factors(), v.reshape(v.join(found.pivots, -1), a.shape[:-1])]


@translates(*compat.linalg_ops("PivotToPermutations"), is_batched=True)
def _permutation(node: Apply, op: Any, pivots: Value) -> Value:
    """Where each row ends up, or with `inverse` where it came from: the swaps in either order."""
    require_supported((size := pivots.shape[-1]) <= costs.LARGEST_LU, "it holds a large matrix")
    places = v.constant(np.arange(size))
    for k in range(size)[:: -1 if op.inverse else 1]:
        pivot = v.cast(v.take_along(pivots, -1, k, k + 1), "int64")
        others = elementwise("select", v.compare("eq", places, pivot), k, places)
        places = elementwise("select", v.compare("eq", places, k), pivot, others)
    return places


@translates(ArgSortOp, is_batched=True)
def _inverse_permutation(node: Apply, op: Any, x: Value, *axis: Value) -> Value:
    """Only of pivots, which have no ties."""
    is_pivots = isinstance(core_op_of(node.inputs[0]), compat.linalg_ops("PivotToPermutations"))
    require_supported(
        is_pivots and x.ndim == 1 and x.size <= costs.LARGEST_LU, "it holds ArgSortOp"
    )
    places = v.constant(np.arange(x.size))
    return v.scatter(
        v.zeros(x.shape, "int64"), [v.normalize_indices(x, x.size, "checked_always")], places, None
    )
