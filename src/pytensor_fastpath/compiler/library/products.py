"""Matrix products by BLAS, of operands with any strides."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.vectors import copy_vector
from pytensor_fastpath.compiler.subset.language import (
    Array,
    check_signals,
    clear,
    flat,
    result,
    simd_range,
)
from pytensor_fastpath.compiler.subset.lapack import (
    LARGEST_INTEGER,
    PLAIN,
    TRANSPOSED,
    gemm,
    gemv,
)

# A row of a product that takes this many terms is worth a check for Ctrl-C.
_LONG_ROW_OF_WORK = 2**20


def _is_by_rows(x: Array) -> Any:
    rows, columns = x.shape
    has_pitch = (x.strides[0] >= columns) & (x.strides[0] <= LARGEST_INTEGER)
    return ((x.strides[1] == 1) | (columns == 1)) & (has_pitch | (rows == 1))


def for_blas(x: Array) -> Any:
    """`x` or `x.T`, stored by rows, and whether it is transposed. A copy keeps the memory order."""
    down, across = abs(x.strides[0]), abs(x.strides[1])
    is_transposed = not _is_by_rows(x) and (_is_by_rows(x.T) or (down > 0 and down < across))
    rows = x.T if is_transposed else x
    return (rows if _is_by_rows(rows) else np.ascontiguousarray(rows)), is_transposed


def pitch(x: Array) -> Any:
    return max(x.strides[0], x.shape[1]) if x.shape[0] > 1 else x.shape[1]


def times_vector(matrix: Array, vector: Array, out: Array) -> None:
    a, is_transposed = for_blas(matrix)
    form = PLAIN if is_transposed else TRANSPOSED
    # Some libraries multiply what `out` held by zero, which keeps a NaN.
    gemv(form, a.shape[1], a.shape[0], 1.0, a, pitch(a), flat(vector), 1, 1.0, clear(out), 1)


def matmul_into(left: Array, right: Array, out: Array) -> None:
    """Writes `left @ right` to `out`, which must be contiguous."""
    m, k = left.shape
    n = right.shape[1]
    if m * n * k == 0:
        clear(out)
    elif n == 1 or m == 1:
        times_vector(left if n == 1 else right.T, right[:, 0] if n == 1 else left[0], out)
    else:
        a, is_a_transposed = for_blas(left)
        b, is_b_transposed = for_blas(right)
        first = TRANSPOSED if is_b_transposed else PLAIN
        second = TRANSPOSED if is_a_transposed else PLAIN
        gemm(first, second, n, m, k, 1.0, b, pitch(b), a, pitch(a), 0.0, out, n)


def _direction(stride: Any, is_worthwhile: Any) -> Any:
    return -1 if stride < 0 and is_worthwhile else 1


def _reverse(x: Array) -> None:
    """Reverses the rows of `x` in place."""
    for i in range(x.shape[0] // 2):
        for j in range(x.shape[1]):
            x[i, j], x[x.shape[0] - 1 - i, j] = x[x.shape[0] - 1 - i, j], x[i, j]


def stacked_product(a: Array, b: Array) -> None:
    """The product of two stacks of matrices whose lengths fit.

    BLAS runs on forward views, so that a flip costs a pass over the smaller array that it touches.
    """
    count, m, k = a.shape
    n = b.shape[2]
    out = result(0, (count, m, n))
    rows = _direction(a.strides[1], k >= n)
    columns = _direction(b.strides[2], k >= m)
    inner = _direction(a.strides[2] if m >= n else b.strides[1], True)
    for i in range(count):
        matmul_into(a[i, ::rows, ::inner], b[i, ::inner, ::columns], out[i])
        if rows < 0:
            _reverse(out[i])
        if columns < 0:
            for row in range(m):
                _reverse(out[i, row].reshape((n, 1)))


def add_multiple(factor: Any, x: Array, total: Array) -> None:
    for j in simd_range(total.size):
        total[j] += factor * x[j]


def _largest_magnitude(x: Array) -> Any:
    largest = 0.0
    for i in simd_range(x.size):
        largest = max(largest, abs(np.float64(x[i])))
    return largest


def _product_in(dtype: Any, a: Array, b: Array, out: Array) -> None:
    left, right = np.empty(a.shape, dtype), np.empty(b.shape, dtype)
    product = np.empty(out.shape, dtype)
    copy_vector(flat(a), flat(left))
    copy_vector(flat(b), flat(right))
    matmul_into(left, right, product)
    copy_vector(flat(product), flat(out))


def integer_product(a: Array, b: Array) -> None:
    """The product of two stacks of int64 matrices, by BLAS if floats hold every sum exactly."""
    out = result(0, (a.shape[0], a.shape[1], b.shape[2]))
    for s in range(a.shape[0]):
        left, right = np.ascontiguousarray(a[s]), np.ascontiguousarray(b[s])
        bound = _largest_magnitude(flat(left)) * _largest_magnitude(flat(right)) * a.shape[2]
        if bound < 2.0**24:
            _product_in(np.float32, left, right, out[s])
        elif bound < 2.0**53:
            _product_in(np.float64, left, right, out[s])
        else:
            clear(out[s])
            for i in range(a.shape[1]):
                for k in range(a.shape[2]):
                    add_multiple(left[i, k], right[k], out[s, i])
                if b.shape[1] * b.shape[2] > _LONG_ROW_OF_WORK:
                    check_signals()
