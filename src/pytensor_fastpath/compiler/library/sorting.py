"""Sorting, for kernels."""

import numpy as np

from pytensor_fastpath.compiler.subset.language import Array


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
