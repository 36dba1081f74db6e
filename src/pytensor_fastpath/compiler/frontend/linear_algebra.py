"""Matrix products and block diagonals in the tensor IR."""

from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.blas import BatchedDot, Dot22, Dot22Scalar, Gemm, Gemv
from pytensor.tensor.math import Dot
from scipy import sparse

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import (
    batches_as_declared,
    translates,
)
from pytensor_fastpath.compiler.frontend.stacks import call_on_stacks, swapped
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    require_supported,
    same,
    same_shape,
)
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.library.blocked import blocked_product
from pytensor_fastpath.compiler.library.products import (
    integer_product,
    stacked_product,
)
from pytensor_fastpath.compiler.library.sparse import sparse_dot
from pytensor_fastpath.compiler.runtime.programs import specialise
from pytensor_fastpath.dtypes import FLOATS


@translates(Dot, Dot22, BatchedDot, is_batched=True)
def _dot(node: Apply, op: Any, a: Value, b: Value) -> Value:
    require_supported(min(a.ndim, b.ndim) >= 2, "it multiplies vectors")
    batches_as_declared(node, a, b)
    if isinstance(op, BatchedDot):
        same(a.shape[0], b.shape[0])
    if (dtype := node.outputs[0].dtype) in FLOATS:
        return matrix_product(v.cast(a, dtype), v.cast(b, dtype))
    # Narrower integers wrap to the same numbers, and a boolean product is a count that is not 0.
    return v.cast(_integer_product(v.cast(a, "int64"), v.cast(b, "int64")), dtype)


def _integer_product(a: Value, b: Value) -> Value:
    *_, rows, columns = v.product_shape(a, b)
    is_thin = 1 in (rows, columns) or costs.is_worth_fusing(rows, a.shape[-1], columns)
    if v.is_empty(a) or v.is_empty(b) or is_thin:
        return v.product(a, b)
    return call_on_stacks(specialise(integer_product), 2, [a, b], ((rows, columns), "int64"))[0]


def matrix_product(a: Value, b: Value) -> Value:
    *_, rows, columns = shape = v.product_shape(a, b)
    if v.is_empty(a) or v.is_empty(b) or costs.is_worth_fusing(rows, a.shape[-1], columns):
        return v.product(a, b)
    if _is_sparse(a, b):
        return _sparse_product(a.data, b)
    if _is_sparse(b, a):
        return swapped(_sparse_product(b.data.T, swapped(a)))
    if costs.fits_registers(lengths := (rows, a.shape[-1], columns)):
        source = specialise(blocked_product, lengths=lengths)
        return call_on_stacks(source, 2, [a, b], ((rows, columns), a.dtype))[0]
    if prod(b.shape[:-2]) == 1:  # one product of many rows
        a = v.reshape(a, (*b.shape[:-2], prod(a.shape[:-1]), a.shape[-1]))
    [product] = call_on_stacks(
        specialise(stacked_product), 2, [a, b], ((a.shape[-2], columns), a.dtype)
    )
    return v.reshape(product, shape)


def _is_sparse(x: Value, other: Value) -> bool:
    """Whether `x` is a constant of mostly zeros. Within a scan, no rewrite rule would see it."""
    is_matrix = x.data is not None and x.ndim == other.ndim == 2 and 1 not in other.shape
    return is_matrix and costs.is_worth_skipping_zeros(int(np.count_nonzero(x.data)), x.data.size)


def _sparse_product(constant: Any, x: Value) -> Value:
    matrix = sparse.csr_array(constant)
    parts = map(v.constant, (matrix.indptr, matrix.indices, matrix.shape[1], matrix.data))
    shape = matrix.shape[0], x.shape[1]
    dtypes = {"dtype": np.dtype(x.dtype), "accumulator": np.dtype("float64")}
    source = specialise(sparse_dot, axis=0, inner=0, weighted=True, **dtypes)
    return v.call(source, [x, *parts], [(shape, x.dtype)])[0]


def _scaled(x: Value, factor: Value) -> Value:
    return v.mul(x, v.cast(factor, x.dtype))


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
        return v.add(kept, product) if beta.data else product
    return v.add(v.select(v.compare("eq", beta, 0), 0, kept), product)


@translates(*compat.linalg_ops("BlockDiagonal"), is_batched=True)
def _block_diagonal(node: Apply, op: Any, *blocks: Value) -> Value:
    batches_as_declared(node, *blocks)
    batch = v.common_shape(*(x.shape[:-2] for x in blocks))
    size = (sum(x.shape[axis] for x in blocks) for axis in (-2, -1))
    whole, row, column = v.zeros((*batch, *size), node.outputs[0].dtype), 0, 0
    for x in blocks:
        place = v.Span(row, 1, x.shape[-2]), v.Span(column, 1, x.shape[-1])
        whole = v.patch(whole, [*[slice(None)] * len(batch), *place], v.cast(x, whole.dtype), None)
        row, column = row + x.shape[-2], column + x.shape[-1]
    return whole


@translates(*compat.GER)
def _rank_one_update(node: Apply, op: Any, a: Value, alpha: Value, x: Value, y: Value) -> Value:
    same_shape(a.shape, (*x.shape, *y.shape))
    return v.add(a, v.mul(v.reshape(_scaled(x, alpha), (x.size, 1)), y))
