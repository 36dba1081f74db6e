"""The kernels of `ops.py`.

`upper` is the transpose of a Cholesky factor, stored by rows. To LAPACK it is the factor itself.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.frontend.language import (
    Array,
    KernelParams,
    clear,
    flat,
    result,
    simd_range,
)
from pytensor_fastpath.compiler.frontend.lapack import (
    LEFT,
    LOWER,
    PLAIN,
    RIGHT,
    TRANSPOSED,
    gemm,
    potrf,
    trmm,
    trsm,
    trsv,
)

NOT_SQUARE = "Input array is expected to be square"
MISMATCH = "The shapes of a Cholesky factor and its operand do not match"

# A covariance that decays below FAINT times its least variance fills its factor with subnormal
# numbers, which are slow. Adding FLOOR times that variance to every entry keeps them out.
FAINT, FLOOR = 2.0**-100, 2.0**-300
NAN, INFINITY = float("nan"), float("inf")


class FactorParams(KernelParams):
    is_labelled: bool
    is_transposed: bool
    has_dense: bool
    wide_blocks: int


def factorise(source: Array, labels: Any = None) -> None:
    n = labels.shape[0] if FactorParams.is_labelled else source.shape[0]
    if (labels.shape[1] if FactorParams.is_labelled else source.shape[1]) != n:
        raise ValueError(NOT_SQUARE)
    upper = result(0, (n, n))
    labels = np.ascontiguousarray(labels) if FactorParams.is_labelled else None
    least = INFINITY
    for j in range(n):
        least = min(least, source[labels[j, j]] if FactorParams.is_labelled else source[j, j])
    faint = 0
    for j in range(n):
        clear(upper[j, :j])
        for i in simd_range(j, n):
            entry = source[labels[j, i]] if FactorParams.is_labelled else source[i, j]
            upper[j, i] = entry
            faint += (entry != 0.0) & (abs(entry) < FAINT * least)
    if faint > 0 and least < INFINITY:
        for j in range(n):
            for i in range(j, n):
                upper[j, i] += FLOOR * least
    if n > 0 and potrf(LOWER, n, upper, n) != 0:
        for j in range(n):
            for i in range(n):
                upper[j, i] = NAN


def solve_rows(upper: Array, rows: Array) -> None:
    count = rows.shape[0]
    n = upper.shape[0]
    if rows.shape[1] != n:
        raise ValueError(MISMATCH)
    out = result(0, (count, n))
    for r in range(count):
        for i in range(n):
            out[r, i] = rows[r, i]
    factor = np.ascontiguousarray(upper)
    side = TRANSPOSED if FactorParams.is_transposed else PLAIN
    if n > 0 and count == 1:
        trsv(LOWER, side, PLAIN, n, factor, n, out, 1)
    elif n > 0:
        trsm(LEFT, LOWER, side, PLAIN, n, count, 1.0, factor, n, out, n)


def pullback(upper: Array, diagonal: Array, left: Array, right: Array, dense: Any = None) -> None:
    """The blocked algorithm of Murray, "Differentiation of the Cholesky decomposition" (2016)."""
    n = upper.shape[0]
    fits = diagonal.shape[0] == n and left.shape[1] == n and right.shape[1] == n
    if FactorParams.has_dense:
        fits = fits and dense.shape[0] == n and dense.shape[1] == n
    if not fits:
        raise ValueError(MISMATCH)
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
    factor, entries = flat(upper), flat(out)
    width = 16 if n < FactorParams.wide_blocks else 32
    for block in range((n + width - 1) // width - 1, -1, -1):
        j = block * width
        b = min(width, n - j)
        m = n - j - b
        corner = j * n + j
        below = corner + b
        trsm(RIGHT, LOWER, PLAIN, PLAIN, m, b, 1.0, factor[corner:], n, entries[below:], n)
        gemm(
            PLAIN, PLAIN, m, j, b, -1.0, entries[below:], n, factor[j:], n, 1.0, entries[j + b :], n
        )
        gemm(
            TRANSPOSED,
            PLAIN,
            b,
            b,
            m,
            -1.0,
            entries[below:],
            n,
            factor[below:],
            n,
            1.0,
            entries[corner:],
            n,
        )
        trmm(LEFT, LOWER, TRANSPOSED, PLAIN, b, b, 1.0, factor[corner:], n, entries[corner:], n)
        for p in range(j, j + b):
            for q in range(j, p):
                out[p, q] = out[q, p]
        trsm(LEFT, LOWER, TRANSPOSED, PLAIN, b, b, 1.0, factor[corner:], n, entries[corner:], n)
        trsm(RIGHT, LOWER, PLAIN, PLAIN, b, b, 1.0, factor[corner:], n, entries[corner:], n)
        # The errors of the solves cancel against a smooth kernel, but only over both triangles.
        for p in range(j, j + b):
            for q in range(j, p):
                mean = 0.5 * (out[p, q] + out[q, p])
                out[p, q] = mean
                out[q, p] = mean
        gemm(
            TRANSPOSED,
            PLAIN,
            b,
            j,
            n - j,
            -1.0,
            entries[corner:],
            n,
            factor[j:],
            n,
            1.0,
            entries[j:],
            n,
        )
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
        if column[i] != 0.0 and abs(column[i]) < FAINT * column[0] and column[0] < INFINITY:
            floor = FLOOR * column[0]
    first = np.sqrt(column[0])
    for i in range(n):
        generator[i] = (column[i] + floor) / first
        upper[0, i] = generator[i]
    upper[0, 0] = first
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
        rest = generator[j + 1 : n]
        for i in simd_range(n - j - 1):
            entry = (previous[i] - rho * rest[i]) * secant
            row[i] = entry
            rest[i] = cosine * rest[i] - rho * entry
    if not is_definite:
        for j in range(n):
            for i in range(n):
                upper[j, i] = NAN


def toeplitz_pullback(
    upper: Array, reflections: Array, diagonal: Array, left: Array, right: Array, dense: Any = None
) -> None:
    """The steps above in reverse. The generator is rotated back, so no history of it is kept."""
    n = upper.shape[0]
    fits = diagonal.shape[0] == n and left.shape[1] == n and right.shape[1] == n
    if FactorParams.has_dense:
        fits = fits and dense.shape[0] == n and dense.shape[1] == n
    if not fits:
        raise ValueError(MISMATCH)
    factor = np.ascontiguousarray(upper)
    left = np.ascontiguousarray(left)
    by_lag = result(0, n)  # the cotangent of the current row, from its diagonal on
    generator = np.empty(n, np.float64)
    of_generator = np.empty(n, np.float64)
    for i in range(n):
        by_lag[i] = 0.0
        generator[i] = 0.0
        of_generator[i] = 0.0
    for j in range(n - 1, -1, -1):
        by_lag[0] += diagonal[j]
        if FactorParams.has_dense:
            for i in simd_range(n - j):
                by_lag[i] += dense[j, j + i]
        for r in range(left.shape[0]):
            weight = right[r, j]
            for i in simd_range(n - j):
                by_lag[i] += weight * left[r, j + i]
        if j == 0:
            break
        rho = reflections[j]
        cosine = np.sqrt((1.0 - rho) * (1.0 + rho))
        secant = 1.0 / cosine
        row = factor[j][j:n]
        rest = generator[j:n]
        of_rest = of_generator[j:n]
        of_angle = inner_products(by_lag, rest, of_rest, row)
        for i in simd_range(n - j):
            of_previous = (by_lag[i] - rho * of_rest[i]) * secant
            by_lag[i] = of_previous
            of_rest[i] = cosine * of_rest[i] - rho * of_previous
            rest[i] = (rest[i] + rho * row[i]) * secant
        of_ratio = -of_angle * secant * secant / factor[j - 1, j - 1]
        of_rest[0] += of_ratio
        by_lag[0] -= of_ratio * rho
    first = factor[0, 0]
    for i in range(1, n):
        by_lag[i] = (by_lag[i] + of_generator[i]) / first
        by_lag[0] -= by_lag[i] * factor[0, i]
    by_lag[0] /= 2.0 * first


def inner_products(a: Array, b: Array, c: Array, d: Array) -> float:
    total = 0.0
    for i in simd_range(d.shape[0]):
        total += a[i] * b[i] + c[i] * d[i]
    return total
