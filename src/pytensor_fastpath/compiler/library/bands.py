"""Tridiagonal and banded solves by LAPACK, of stacks with any strides. None is empty.

A tridiagonal matrix is three rows: its diagonals from the lowest up, each padded at its end. Its
factors add a fourth diagonal. Each right-hand side is a row of `b`, and each solution one of the
result.
"""

import numpy as np

from pytensor_fastpath.compiler.library.factorisations import copy_transposed, fill_with_nan
from pytensor_fastpath.compiler.subset.language import Array, KernelParams, clear, result
from pytensor_fastpath.compiler.subset.lapack import (
    PLAIN,
    TRANSPOSED,
    gbsv,
    gesv,
    gtsv,
    gttrf,
    gttrs,
)


class BandParams(KernelParams):
    is_transposed: bool


def factor_tridiagonal(diagonals: Array) -> None:
    """The factors, and the pivots, which count from 1."""
    count, _, n = diagonals.shape
    factors, pivots = clear(result(0, (count, 4, n))), result(1, (count, n))
    for m in range(count):
        copy_transposed(diagonals[m].T, factors[m, :3])
        gttrf(n, factors[m, 0], factors[m, 1], factors[m, 2], factors[m, 3], pivots[m])


def solve_factored_tridiagonal(factors: Array, b: Array, pivots: Array) -> None:
    count, k, n = b.shape
    out, swaps = result(0, b.shape), np.empty(n, np.int32)
    form = TRANSPOSED if BandParams.is_transposed else PLAIN
    for m in range(count):
        for i in range(n):  # LAPACK trusts a pivot to name its own row or the next
            swaps[i] = i + 1 if pivots[m, 0, i] == i + 1 else min(i + 2, n)
        copy_transposed(b[m].T, out[m])
        rows = np.ascontiguousarray(factors[m])
        gttrs(form, n, k, rows[0], rows[1], rows[2], rows[3], swaps, out[m], n)


def solve_tridiagonal(diagonals: Array, b: Array) -> None:
    count, k, n = b.shape
    out, rows = result(0, b.shape), np.empty((3, n), b.dtype)
    for m in range(count):
        copy_transposed(diagonals[m].T, rows)
        copy_transposed(b[m].T, out[m])
        if gtsv(n, k, rows[0], rows[1], rows[2], out[m], n) != 0:
            fill_with_nan(out[m])


def _width_below(a: Array) -> int:
    """How many diagonals below the main one reach to the last entry that is not zero."""
    width = 0
    for i in range(a.shape[0]):
        for j in range(i - width):
            if a[i, j] != 0:
                width = i - j
                break
    return width


def _solve_band(a: Array, x: Array) -> int:
    """A band so wide that its storage would exceed the matrix is solved as a dense one."""
    k, n = x.shape
    below, above, pivots = _width_below(a), _width_below(a.T), np.empty(n, np.int32)
    height = min(2 * below + above + 1, n)
    columns = np.empty((n, height), a.dtype)
    if height == n:
        copy_transposed(a, columns)
        return gesv(n, k, columns, n, pivots, x, n)
    clear(columns)
    for j in range(n):
        for i in range(max(j - above, 0), min(j + below + 1, n)):
            columns[j, below + above + i - j] = a[i, j]
    return gbsv(n, below, above, k, columns, height, pivots, x, n)


def solve_banded(a: Array, b: Array) -> None:
    """`a` is dense, and its zeros give the band."""
    out = result(0, b.shape)
    for m in range(b.shape[0]):
        copy_transposed(b[m].T, out[m])
        if _solve_band(a[m], out[m]) != 0:
            fill_with_nan(out[m])
