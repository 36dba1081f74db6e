"""The loop of a sparse product, in the kernel language (docs/internals/compiler.md)."""

from typing import Any

from pytensor_fastpath.compiler.subset.language import (
    Array,
    check_signals,
    flat,
    fold,
    simd_range,
)
from pytensor_fastpath.ops.axis_kernels import (
    MISMATCH,
    FoldParams,
    folded_result,
    narrow,
    zeros_for,
)

# A product with a wide matrix looks for Ctrl-C after this many rows.
SIGNAL_ROWS = 64


class SparseParams(FoldParams):
    weighted: bool  # otherwise every entry is 1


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
