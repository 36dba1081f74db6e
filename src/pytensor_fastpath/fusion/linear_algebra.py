"""Thin matrix products, and factors of small matrices, as array operations."""

from typing import Any

from pytensor.graph.basic import Apply
from pytensor.tensor.blas import BatchedDot, Dot22, Dot22Scalar, Gemm, Gemv
from pytensor.tensor.math import Dot

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.fusion import limits, small_matrices
from pytensor_fastpath.fusion import values as v
from pytensor_fastpath.fusion.dispatch import batches_as_declared, translates
from pytensor_fastpath.fusion.values import Value, elementwise, need


@translates(Dot, Dot22, BatchedDot, is_batched=True)
def _dot(node: Apply, op: Any, a: Value, b: Value) -> Value:
    need(
        (dtype := node.outputs[0].dtype) in FLOATS and min(a.ndim, b.ndim) >= 2,
        "it multiplies integers",
    )
    batches_as_declared(node, a, b)
    need(not isinstance(op, BatchedDot) or a.shape[0] == b.shape[0])
    need(
        limits.beats_blas(a.shape[-2], a.shape[-1], b.shape[-1]), "it holds a large matrix product"
    )
    return v.product(v.cast(a, dtype), v.cast(b, dtype))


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
    need(y.shape == product.shape or b.ndim == 2)
    kept = _scaled(v.broadcast(y, product.shape), beta)
    if beta.known is not None:
        return elementwise("add", kept, product) if beta.known else product
    return elementwise("add", elementwise("select", v.compare("eq", beta, 0), 0, kept), product)


@translates(*compat.GER)
def _rank_one_update(node: Apply, op: Any, a: Value, alpha: Value, x: Value, y: Value) -> Value:
    need(a.shape == (*x.shape, *y.shape))
    return elementwise("add", a, elementwise("mul", v.reshape(_scaled(x, alpha), (x.size, 1)), y))


def _small_square(a: Value, node: Apply) -> Value:
    need(a.shape[-1] == a.shape[-2] <= limits.LARGEST_FACTOR, "it holds a large matrix")
    return v.cast(a, node.outputs[0].dtype)


@translates(*compat.NAN_CHOLESKY, is_batched=True)
def _cholesky(node: Apply, op: Any, a: Value) -> Value:
    return small_matrices.cholesky(_small_square(a, node), op.lower)


@translates(*compat.NAN_SOLVE_TRIANGULAR, is_batched=True)
def _solve_triangular(node: Apply, op: Any, a: Value, b: Value) -> Value:
    batches_as_declared(node, a, b)
    a = _small_square(a, node)
    columns = v.cast(v.reshape(b, (*b.shape, 1)) if op.b_ndim == 1 else b, a.dtype)
    x = small_matrices.solve_triangular(a, columns, op.lower, op.unit_diagonal)
    return v.reshape(x, x.shape[:-1]) if op.b_ndim == 1 else x
