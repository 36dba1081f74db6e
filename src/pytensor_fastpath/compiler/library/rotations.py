"""Eigenvalues and singular values of many small matrices, by Jacobi's rotations in vector lanes.

The work array has the axes (column, row, lane). Its first rows hold the matrix, and the others
begin as the identity, and so collect the rotations. Each rotation makes two columns orthogonal,
or zeroes an entry of a symmetric matrix.

A matrix is left to LAPACK if its entries are extreme, or if rounding decides its results: where
two values nearly coincide, or one is nearly zero.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.lanes import gather
from pytensor_fastpath.compiler.subset.language import (
    Array,
    clear,
    rolled,
    simd_range,
    vector_lanes,
)

# Each sweep doubles the digits once it has some, so few matrices need more than six.
_MOST_SWEEPS = 12


def _precision(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def _gram_entry(x: Array, p: Any, q: Any, lane: Any, is_symmetric: bool) -> Any:
    """An entry of the symmetric matrix that the rotations make diagonal."""
    if is_symmetric:
        return x[p, q, lane]
    total = x.dtype(0)
    for i in range(x.shape[1] - x.shape[0]):
        total += x[p, i, lane] * x[q, i, lane]
    return total


def _turn(a: Array, b: Array, lane: Any, cosine: Any, sine: Any) -> None:
    for i in range(a.shape[0]):
        first, second = a[i, lane], b[i, lane]
        a[i, lane], b[i, lane] = cosine * first - sine * second, sine * first + cosine * second


def _sweep(x: Array, is_symmetric: bool) -> Any:
    """Rotates each pair of columns that needs it, and returns how many did."""
    tolerance = _precision(x) * (1 if is_symmetric else 4)
    rotated = 0
    for q in range(1, rolled(x.shape[0])):
        for p in range(q):
            for lane in simd_range(x.shape[2]):
                low = _gram_entry(x, p, p, lane, is_symmetric)
                high = _gram_entry(x, q, q, lane, is_symmetric)
                across = _gram_entry(x, p, q, lane, is_symmetric)
                is_needed = across * across > tolerance * tolerance * abs(low * high)
                rotated += is_needed
                half_gap = (high - low) / 2
                radius = np.sqrt(half_gap * half_gap + across * across)
                slope = across / (half_gap + (radius if half_gap >= 0 else -radius))
                tangent = slope if is_needed else 0
                cosine = 1 / np.sqrt(1 + tangent * tangent)
                _turn(x[p], x[q], lane, cosine, tangent * cosine)
                if is_symmetric:
                    _turn(x[:, p], x[:, q], lane, cosine, tangent * cosine)
                    x[p, p, lane], x[q, q, lane] = low - tangent * across, high + tangent * across
                    x[p, q, lane], x[q, p, lane] = 0, 0
    return rotated


def _ranked(values: Array, ranks: Array) -> Any:
    """Counts how many are below each value, and says whether all can be trusted."""
    precision = _precision(values)
    largest = values.dtype(0)
    for k in range(rolled(values.size)):
        largest = max(largest, abs(values[k]))
    margin = largest * precision**0.5
    # Within this range, the fourth powers that `_sweep` takes neither overflow nor vanish.
    limit = float(np.finfo(values.dtype).max) ** 0.125
    is_trusted = (largest < limit) & (largest > 1 / limit)
    for k in range(rolled(values.size)):
        close = np.int64(abs(values[k]) <= margin)
        below = 0
        for other in range(values.size):
            close += abs(values[other] - values[k]) <= margin
            below += values[other] < values[k]
        ranks[k] = below
        is_trusted &= close == 1
    return is_trusted


def by_rotations(
    stack: Array,
    shape: tuple[int, int],
    is_symmetric: bool,
    values: Array,
    left: Any,
    right: Any,
    is_done: Array,
) -> None:
    """Each matrix of the stack is given by its columns, which are at least as long as its rows.

    Of a symmetric one, the entries `[i, j]` with `i >= j` are read. The values come in LAPACK's
    order, and each vector is a row of `left` or `right`, unless that is None.
    """
    (n, m), lanes = shape, vector_lanes(stack.dtype)
    x = np.empty((n, m + n, lanes), stack.dtype)
    unsorted, ranks = np.empty(n, stack.dtype), np.empty(n, np.int64)
    for first in range(0, stack.shape[0], lanes):
        gather(stack, first, clear(x)[:, :m])
        for i in range(rolled(n)):
            for j in range(i if is_symmetric else 0):
                for lane in simd_range(lanes):
                    x[j, i, lane] = x[i, j, lane]
            for lane in simd_range(lanes):
                x[i, m + i, lane] = 1
        sweeps = 0
        while sweeps < _MOST_SWEEPS and _sweep(x, is_symmetric) > 0:
            sweeps += 1
        for s in range(first, min(first + lanes, stack.shape[0]) if sweeps < _MOST_SWEEPS else 0):
            for k in range(rolled(n)):
                entry = _gram_entry(x, k, k, s - first, is_symmetric)
                unsorted[k] = entry if is_symmetric else np.sqrt(entry)
            is_done[s] = _ranked(unsorted, ranks)
            for k in range(n if is_done[s] else 0):
                place = ranks[k] if is_symmetric else n - 1 - ranks[k]
                values[s, place] = unsorted[k]
                for i in range(0 if left is None else m):
                    left[s, place, i] = x[k, i, s - first] / unsorted[k]
                for i in range(0 if right is None else n):
                    right[s, place, i] = x[k, m + i, s - first]
