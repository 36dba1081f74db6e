"""Products of a sparse matrix with a dense array, along one of its axes."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.axis_kernels import (
    MISMATCH,
    FoldParams,
    folded_result,
    narrow,
    zeros_for,
)
from pytensor_fastpath.compiler.subset.language import (
    Array,
    check_signals,
    flat,
    fold,
    simd_range,
)

# A product with a wide matrix looks for Ctrl-C after this many rows.
SIGNAL_ROWS = 64
_MALFORMED = "A sparse matrix holds an index that is out of range"


class SparseParams(FoldParams):
    weighted: bool  # otherwise every entry is 1
    by_columns: bool


def _term(value: Any, weights: Any, entry: int) -> Any:
    wide = SparseParams.accumulator(value)
    return wide * weights[entry] if SparseParams.weighted else wide


def sparse_dot(x: Array, starts: Array, columns: Array, size: Array, weights: Any = None) -> None:
    if x.shape[SparseParams.axis] != size.item():
        raise ValueError(MISMATCH)
    source = fold(x, SparseParams.axis, SparseParams.inner)
    n = starts.size - 1
    inner = source.shape[2]
    row_starts = flat(starts)
    labels = flat(columns)
    factors = flat(weights) if SparseParams.weighted else None
    out = folded_result(x, n)
    totals = zeros_for(out)
    for o in range(source.shape[0]):
        check_signals()
        vector = flat(source[o])
        for i in range(n):
            if SparseParams.inner == 1:
                total = SparseParams.accumulator(0)
                for entry in simd_range(row_starts[i], row_starts[i + 1]):
                    total += _term(vector[labels[entry]], factors, entry)
                totals[o, i, 0] = total
            else:
                if i % SIGNAL_ROWS == SIGNAL_ROWS - 1:
                    check_signals()
                for entry in range(row_starts[i], row_starts[i + 1]):
                    j = labels[entry]
                    for c in simd_range(inner):
                        totals[o, i, c] += _term(source[o, j, c], factors, entry)
    narrow(totals, out)


def _by_columns(x: Array, starts: Array, rows: Array, size: Array, weights: Array) -> None:
    if x.shape[SparseParams.axis] != starts.size - 1:
        raise ValueError(MISMATCH)
    source = fold(x, SparseParams.axis, SparseParams.inner)
    out = folded_result(x, size.item())
    totals = zeros_for(out)
    for o in range(source.shape[0]):
        check_signals()
        for j in range(starts.size - 1):
            for entry in range(starts[j], starts[j + 1]):
                for c in simd_range(source.shape[2]):
                    totals[o, rows[entry], c] += _term(source[o, j, c], weights, entry)
    narrow(totals, out)


def checked_sparse_dot(x: Array, offsets: Array, indices: Array, size: Array, data: Array) -> None:
    starts, labels, weights, n = flat(offsets), flat(indices), flat(data), size.item()
    if n < 0 or starts.size == 0 or starts[0] < 0:
        raise ValueError(_MALFORMED)
    end = starts[starts.size - 1]
    faults = np.int32(end > min(labels.size, weights.size))
    for i in simd_range(starts.size - 1):
        faults |= np.int32(starts[i] > starts[i + 1])
    for entry in simd_range(min(end, labels.size)):
        faults |= np.int32(np.uint32(labels[entry]) >= np.uint32(n))
    if faults:
        raise ValueError(_MALFORMED)
    if SparseParams.by_columns:
        _by_columns(x, starts, labels, size, weights)
    else:
        sparse_dot(x, starts, labels, size, weights)
