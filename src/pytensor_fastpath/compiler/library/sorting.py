"""Sorting, for kernels."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    c_call,
    check_signals,
    result,
    simd_range,
)

# Rows of at least this length are worth a check for Ctrl-C each.
_LONG_ROW = 2**8


class SortParams(KernelParams):
    routine: str  # NumPy's, which puts NaN last


def _finish_row(status: Any, length: Any) -> None:
    if np.int32(status) < 0:
        raise MemoryError("There is no memory left for a sort")
    if length >= _LONG_ROW:
        check_signals()


def sort_rows(x: Array) -> None:
    out = result(0, x.shape)
    for m in range(x.shape[0]):
        for i in simd_range(x.shape[1]):
            out[m, i] = x[m, i]
    for m in range(x.shape[0]):
        _finish_row(c_call(SortParams.routine, out[m].address, x.shape[1], 0), x.shape[1])


def argsort_rows(x: Array) -> None:
    keys = np.ascontiguousarray(x)
    count, n = x.shape
    out = result(0, x.shape)
    for m in range(count):
        for i in simd_range(n):
            out[m, i] = i
    for m in range(count):
        _finish_row(c_call(SortParams.routine, keys[m].address, out[m].address, n, 0), n)


def _merge_runs(source: Array, width: int, target: Array) -> None:
    """Merges each two neighbouring runs, without a branch that depends on the keys."""
    for start in range(0, source.size, 2 * width):
        middle = min(start + width, source.size)
        stop = min(middle + width, source.size)
        left = start
        right = middle
        while left < middle and right < stop:
            a, b = source[left], source[right]
            target[left + right - middle] = b if b < a else a
            right += b < a
            left += a <= b
        for n in range(left, middle):
            target[n + right - middle] = source[n]
        for n in range(right, stop):
            target[n] = source[n]


def sort_in_place(x: Array) -> None:
    """Merge-sorts a contiguous vector that holds no NaN."""
    spare = np.empty(x.size, x.dtype)
    width = 1
    while width < x.size:
        _merge_runs(x, width, spare)
        _merge_runs(spare, 2 * width, x)
        width *= 4
