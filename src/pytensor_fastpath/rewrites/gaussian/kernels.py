"""The kernels of `ops.py`.

`upper` is the transpose of a Cholesky factor, stored by rows. LAPACK reads by columns, and so
sees the lower factor. A name that starts with `d_` holds a cotangent.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.factorisations import cholesky_in_place, fill_with_nan
from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    flat,
    result,
    simd_range,
)
from pytensor_fastpath.compiler.subset.lapack import (
    LEFT,
    LOWER,
    PLAIN,
    RIGHT,
    TRANSPOSED,
    gemm,
    trmm,
    trsm,
)

NOT_SQUARE = "Input array is expected to be square"
MISMATCH = "The shapes of a Cholesky factor and its operand do not match"

# A covariance that decays below TINY times its least variance fills its factor with subnormal
# numbers, which are slow. Adding FLOOR times that variance to every entry keeps them out.
TINY, FLOOR = 2.0**-100, 2.0**-300


class FactorParams(KernelParams):
    is_labelled: bool
    has_dense: bool
    wide_blocks: int


def factorise(source: Array, labels: Any = None) -> None:
    n = labels.shape[0] if FactorParams.is_labelled else source.shape[0]
    if (labels.shape[1] if FactorParams.is_labelled else source.shape[1]) != n:
        raise ValueError(NOT_SQUARE)
    upper = result(0, (n, n))
    labels = np.ascontiguousarray(labels) if FactorParams.is_labelled else None
    min_var = np.inf
    for j in range(n):
        min_var = min(min_var, source[labels[j, j]] if FactorParams.is_labelled else source[j, j])
    tiny_entries = 0
    for j in range(n):
        clear(upper[j, :j])
        for i in simd_range(j, n):
            entry = source[labels[j, i]] if FactorParams.is_labelled else source[i, j]
            upper[j, i] = entry
            tiny_entries += (entry != 0.0) & (abs(entry) < TINY * min_var)
    if tiny_entries > 0 and min_var < np.inf:
        for j in range(n):
            for i in range(j, n):
                upper[j, i] += FLOOR * min_var
    if n > 0:
        cholesky_in_place(upper, False)


def _check_cotangent(n: int, diagonal: Array, left: Array, right: Array, dense: Any) -> None:
    fits = diagonal.shape[0] == n and left.shape[1] == n and right.shape[1] == n
    if FactorParams.has_dense:
        fits = fits and dense.shape[0] == n and dense.shape[1] == n
    if not fits:
        raise ValueError(MISMATCH)


def _subtract_product(form: int, lengths: Any, a: Array, b: Array, out: Array, n: int) -> None:
    """`out -= a @ b`, or `a.T @ b`, for blocks of matrices whose columns are `n` entries apart."""
    rows, columns, inner = lengths
    gemm(form, PLAIN, rows, columns, inner, -1.0, a, n, b, n, 1.0, out, n)


def pullback(upper: Array, diagonal: Array, left: Array, right: Array, dense: Any = None) -> None:
    """The blocked algorithm of Murray, "Differentiation of the Cholesky decomposition" (2016)."""
    n = upper.shape[0]
    _check_cotangent(n, diagonal, left, right, dense)
    out = clear(result(0, (n, n)))
    left = np.ascontiguousarray(left)
    for j in range(n):
        out[j, j] = diagonal[j]
        if FactorParams.has_dense:
            for i in simd_range(j, n):
                out[j, i] += dense[j, i]
        for r in range(left.shape[0]):
            weight = right[r, j]
            for i in simd_range(j, n):
                out[j, i] += weight * left[r, i]
    factor, gradient = flat(upper), flat(out)
    width = 16 if n < FactorParams.wide_blocks else 32
    for block in range((n + width - 1) // width - 1, -1, -1):
        j = block * width
        b = min(width, n - j)
        m = n - j - b
        corner = j * n + j
        below = corner + b
        trsm(RIGHT, LOWER, PLAIN, PLAIN, m, b, 1.0, factor[corner:], n, gradient[below:], n)
        _subtract_product(PLAIN, (m, j, b), gradient[below:], factor[j:], gradient[j + b :], n)
        _subtract_product(
            TRANSPOSED, (b, b, m), gradient[below:], factor[below:], gradient[corner:], n
        )
        trmm(LEFT, LOWER, TRANSPOSED, PLAIN, b, b, 1.0, factor[corner:], n, gradient[corner:], n)
        for p in range(j, j + b):
            for q in range(j, p):
                out[p, q] = out[q, p]
        trsm(LEFT, LOWER, TRANSPOSED, PLAIN, b, b, 1.0, factor[corner:], n, gradient[corner:], n)
        trsm(RIGHT, LOWER, PLAIN, PLAIN, b, b, 1.0, factor[corner:], n, gradient[corner:], n)
        # The errors of the solves cancel against a smooth kernel, but only over both triangles.
        for p in range(j, j + b):
            for q in range(j, p):
                mean = 0.5 * (out[p, q] + out[q, p])
                out[p, q] = mean
                out[q, p] = mean
        _subtract_product(TRANSPOSED, (b, j, n - j), gradient[corner:], factor[j:], gradient[j:], n)
        for p in range(j, j + b):
            out[p, p] *= 0.5
            for q in range(j, p):
                out[p, q] = 0.0


def sum_by_label(matrix: Array, labels: Array, size: Array) -> None:
    out = clear(result(0, size.item()))
    for j in range(labels.shape[0]):
        for i in range(j, labels.shape[0]):
            out[labels[j, i]] += matrix[j, i]


def factorise_toeplitz(column: Array) -> None:
    """Schur's algorithm, with the hyperbolic rotations in mixed form, which is backward stable.

    See Bojanczyk, Brent, de Hoog and Sweet, SIAM J. Matrix Anal. Appl. 16 (1995).
    """
    n = column.shape[0]
    upper = result(0, (n, n))
    reflections = result(1, n)
    generator = np.empty(n, np.float64)
    is_definite = column[0] > 0.0
    floor = 0.0
    for i in range(n):
        if column[i] != 0.0 and abs(column[i]) < TINY * column[0] and column[0] < np.inf:
            floor = FLOOR * column[0]
    root = np.sqrt(column[0])
    for i in range(n):
        generator[i] = (column[i] + floor) / root
        upper[0, i] = generator[i]
    upper[0, 0] = root
    reflections[0] = 0.0
    for j in range(1, n):
        rho = generator[j] / upper[j - 1, j - 1]
        reflections[j] = rho
        is_definite = is_definite and abs(rho) < 1.0
        cosine = np.sqrt((1.0 - rho) * (1.0 + rho))
        secant = 1.0 / cosine
        clear(upper[j, :j])
        upper[j, j] = upper[j - 1, j - 1] * cosine
        previous = upper[j - 1][j : n - 1]
        row = upper[j][j + 1 : n]
        tail = generator[j + 1 : n]
        for i in simd_range(n - j - 1):
            entry = (previous[i] - rho * tail[i]) * secant
            row[i] = entry
            tail[i] = cosine * tail[i] - rho * entry
    if not is_definite:
        fill_with_nan(upper)


def toeplitz_pullback(
    upper: Array, reflections: Array, diagonal: Array, left: Array, right: Array, dense: Any = None
) -> None:
    """Runs Schur's algorithm backwards. It rotates the generator back, so needs no history."""
    n = upper.shape[0]
    _check_cotangent(n, diagonal, left, right, dense)
    factor = np.ascontiguousarray(upper)
    left = np.ascontiguousarray(left)
    d_row = clear(result(0, n))  # by lag: the current row, from its diagonal on
    generator = np.zeros(n, np.float64)
    d_generator = np.zeros(n, np.float64)
    for j in range(n - 1, -1, -1):
        d_row[0] += diagonal[j]
        if FactorParams.has_dense:
            for i in simd_range(n - j):
                d_row[i] += dense[j, j + i]
        for r in range(left.shape[0]):
            weight = right[r, j]
            for i in simd_range(n - j):
                d_row[i] += weight * left[r, j + i]
        if j == 0:
            break
        rho = reflections[j]
        cosine = np.sqrt((1.0 - rho) * (1.0 + rho))
        secant = 1.0 / cosine
        row = factor[j][j:n]
        tail = generator[j:n]
        d_tail = d_generator[j:n]
        d_angle = _two_dot_products(d_row, tail, d_tail, row)
        for i in simd_range(n - j):
            d_previous = (d_row[i] - rho * d_tail[i]) * secant
            d_row[i] = d_previous
            d_tail[i] = cosine * d_tail[i] - rho * d_previous
            tail[i] = (tail[i] + rho * row[i]) * secant
        d_ratio = -d_angle * secant * secant / factor[j - 1, j - 1]
        d_tail[0] += d_ratio
        d_row[0] -= d_ratio * rho
    root = factor[0, 0]
    for i in range(1, n):
        d_row[i] = (d_row[i] + d_generator[i]) / root
        d_row[0] -= d_row[i] * factor[0, i]
    d_row[0] /= 2.0 * root


def _two_dot_products(a: Array, b: Array, c: Array, d: Array) -> float:
    total = 0.0
    for i in simd_range(d.shape[0]):
        total += a[i] * b[i] + c[i] * d[i]
    return total
