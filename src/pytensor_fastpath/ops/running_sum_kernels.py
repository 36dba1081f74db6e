"""Running sums, in the kernel language (docs/internals/compiler.md)."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.axis_kernels import FoldParams
from pytensor_fastpath.compiler.subset.language import (
    Array,
    fold,
    result,
    simd_range,
)

# From this length, a vector is summed four entries at a time. Shorter ones round as in stock.
LONG = 64
# In a sum down the columns, rows shorter than this are added four at a time.
SHORT = 16


class SumParams(FoldParams):
    reverse: bool


def position(step: int, n: int) -> Any:
    return n - 1 - step if SumParams.reverse else step


def _along_rows(x: Array, out: Array) -> None:
    n = x.shape[1]
    blocked = n - n % 4 if n >= LONG else 0
    for row in range(x.shape[0]):
        total = SumParams.accumulator(0)
        # Only one addition in four depends on `total`, so the CPU overlaps the others.
        for step in range(0, blocked, 4):
            a = SumParams.accumulator(x[row, position(step, n)])
            b = a + SumParams.accumulator(x[row, position(step + 1, n)])
            c = b + SumParams.accumulator(x[row, position(step + 2, n)])
            d = c + SumParams.accumulator(x[row, position(step + 3, n)])
            out[row, position(step, n)] = total + a
            out[row, position(step + 1, n)] = total + b
            out[row, position(step + 2, n)] = total + c
            total += d
            out[row, position(step + 3, n)] = total
        for step in range(blocked, n):
            total += SumParams.accumulator(x[row, position(step, n)])
            out[row, position(step, n)] = total


def _add_rows(x: Array, out: Array, totals: Array, step: int, count: int) -> None:
    n = x.shape[0]
    for c in simd_range(out.shape[1]):
        total = totals[c]
        for offset in range(count):
            i = position(step + offset, n)
            total += SumParams.accumulator(x[i, c])
            out[i, c] = total
        totals[c] = total


def _down_columns(x: Array, out: Array, totals: Array) -> None:
    n = x.shape[0]
    for c in range(totals.size):
        totals[c] = 0
    # A short row would stall on loading the totals just stored, so four rows share one load.
    blocked = n - n % 4 if totals.size < SHORT else 0
    for step in range(0, blocked, 4):
        _add_rows(x, out, totals, step, 4)
    for step in range(blocked, n):
        _add_rows(x, out, totals, step, 1)


def _sum_along_middle(x: Array, out: Array) -> None:
    if SumParams.inner == 1:
        _along_rows(x[:, :, 0], out[:, :, 0])
    else:
        totals = np.empty(out.shape[2], SumParams.accumulator)
        for o in range(x.shape[0]):
            _down_columns(x[o], out[o], totals)


def running_sum(x: Array) -> None:
    out = result(0, x.shape)
    if x.ndim == 2 and not x.is_contiguous:
        if SumParams.axis == 1:
            _along_rows(x, out)
        else:
            _down_columns(x, out, np.empty(x.shape[1], SumParams.accumulator))
    else:
        axis, inner = SumParams.axis, SumParams.inner
        _sum_along_middle(fold(x, axis, inner), fold(out, axis, inner))
