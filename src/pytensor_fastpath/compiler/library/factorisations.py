"""Factors and solves by LAPACK and BLAS, of stacks of matrices with any strides. None is empty.

LAPACK stores by columns, so it sees the transpose of a matrix that is stored by rows.
As in stock, all entries of a matrix are NaN where LAPACK reports a failure.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.products import for_blas, pitch
from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    result,
    simd_range,
    with_unit_stride,
)
from pytensor_fastpath.compiler.subset.lapack import (
    LEFT,
    LOWER,
    NON_UNIT,
    PLAIN,
    RIGHT,
    TRANSPOSED,
    UNIT,
    UPPER,
    getrf,
    getri,
    potrf,
    sysv,
    trsm,
    trsv,
)

# LAPACK's workspace, for each row.
_WORK = 64


class MatrixParams(KernelParams):
    kind: str  # what the matrix of a solve holds: a "triangle", or the factors "cholesky" or "lu"
    is_lower: bool
    has_unit_diagonal: bool
    is_by_columns: bool  # each right-hand side is a row of `b`, and each solution one of the result
    is_inverse: bool  # of the matrix, in place of its factors; or of the permutation
    may_be_singular: bool  # the LU factors of a singular matrix are kept, and are not NaN


def _copy(source: Array, target: Array) -> None:
    if source.strides[0] == 1:
        for i in simd_range(target.size):
            target[i] = with_unit_stride(source)[i]
    else:
        for i in range(target.size):
            target[i] = source[i]


def copy_transposed(source: Array, target: Array) -> None:
    for i in range(target.shape[0]):
        _copy(source[:, i], target[i])


def copy_triangle(source: Array, is_lower: bool, target: Array) -> None:
    """Copies one triangle of a matrix, and fills the other triangle with zeros."""
    for i in range(target.shape[0]):
        start, stop = (0, i + 1) if is_lower else (i, target.shape[0])
        _copy(source[i, start:stop], clear(target[i])[start:stop])


def _transpose(x: Array) -> None:
    for i in range(x.shape[0]):
        for j in range(i):
            x[i, j], x[j, i] = x[j, i], x[i, j]


def fill_with_nan(x: Array) -> None:
    for i in range(x.size):
        x.reshape(x.size)[i] = np.nan


def cholesky_in_place(triangle: Array, is_lower: bool) -> None:
    """Overwrites a triangle of a contiguous matrix with its factor. The upper one is faster."""
    n = triangle.shape[0]
    if potrf(UPPER if is_lower else LOWER, n, triangle, n) != 0:
        fill_with_nan(triangle)


def cholesky(a: Array) -> None:
    out = result(0, a.shape)
    for m in range(a.shape[0]):
        copy_triangle(a[m], MatrixParams.is_lower, out[m])
        cholesky_in_place(out[m], MatrixParams.is_lower)


def lu(a: Array) -> None:
    """The transposed factors or the inverse, the pivots, and whether the matrix is singular."""
    count, n, _ = a.shape
    out, pivots, is_singular = result(0, a.shape), result(1, (count, n)), result(2, count)
    for m in range(count):
        copy_transposed(a[m], out[m])
        is_singular[m] = getrf(n, n, out[m], n, pivots[m]) != 0
        if is_singular[m] and not MatrixParams.may_be_singular:
            fill_with_nan(out[m])
        elif MatrixParams.is_inverse:
            getri(n, out[m], n, pivots[m], np.empty(_WORK * n, a.dtype), _WORK * n)
            _transpose(out[m])
        for i in range(n):
            pivots[m, i] -= 1


def permutation(pivots: Array) -> None:
    """Where each row ends up, or its inverse: the same swaps in the two orders."""
    count, n = pivots.shape
    out = result(0, pivots.shape)
    for m in range(count):
        for i in range(n):
            out[m, i] = i
        for step in range(n):
            i = step if MatrixParams.is_inverse else n - 1 - step
            out[m, i], out[m, pivots[m, i]] = out[m, pivots[m, i]], out[m, i]


def _substitute(a: Array, is_transposed: Any, is_lower: bool, is_unit: bool, x: Array) -> None:
    """Solves in place with a triangle of `a`, or of its transpose. Both are stored by rows."""
    n = a.shape[0]
    half = LOWER if is_lower == is_transposed else UPPER
    diagonal = UNIT if is_unit else NON_UNIT
    form = PLAIN if is_transposed == MatrixParams.is_by_columns else TRANSPOSED
    if MatrixParams.is_by_columns and x.shape[0] == 1:
        trsv(half, form, diagonal, n, a, pitch(a), x, 1)
    else:
        side = LEFT if MatrixParams.is_by_columns else RIGHT
        trsm(side, half, form, diagonal, x.shape[1], x.shape[0], 1.0, a, pitch(a), x, x.shape[1])


def _has_failed(a: Array) -> Any:
    """A factorisation that failed has left NaN, which not every BLAS would multiply by a zero."""
    if MatrixParams.kind != "triangle":
        return a[0, 0] != a[0, 0]
    zeros = 0
    for i in range(0 if MatrixParams.has_unit_diagonal else a.shape[0]):
        zeros += a[i, i] == 0
    return zeros > 0


def solve(a: Array, b: Array, order: Any = None) -> None:
    """With LU factors, `order[m, 0]` holds the row that each of their rows came from."""
    out = result(0, b.shape)
    for m in range(b.shape[0]):
        x = out[m]
        if _has_failed(a[m]):
            fill_with_nan(x)
            continue
        for i in range(x.shape[0]):
            if MatrixParams.kind == "lu" and MatrixParams.is_by_columns:
                for j in range(x.shape[1]):
                    x[i, j] = b[m, i, order[m, 0, j]]
            else:
                _copy(b[m, order[m, 0, i] if MatrixParams.kind == "lu" else i], x[i])
        rows, is_transposed = for_blas(a[m])
        _substitute(rows, is_transposed, MatrixParams.is_lower, MatrixParams.has_unit_diagonal, x)
        if MatrixParams.kind != "triangle":
            _substitute(rows, is_transposed != (MatrixParams.kind == "cholesky"), False, False, x)


def solve_symmetric(a: Array, b: Array) -> None:
    """By columns, from one triangle of `a`."""
    count, k, n = b.shape
    out, factors = result(0, b.shape), np.empty((n, n), a.dtype)
    pivots, work = np.empty(n, np.int32), np.empty(_WORK * n, a.dtype)
    for m in range(count):
        copy_triangle(a[m].T, not MatrixParams.is_lower, factors)
        copy_transposed(b[m].T, out[m])
        half = LOWER if MatrixParams.is_lower else UPPER
        if sysv(half, n, k, factors, n, pivots, out[m], n, work, work.size) != 0:
            fill_with_nan(out[m])
