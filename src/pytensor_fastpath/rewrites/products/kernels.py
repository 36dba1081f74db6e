"""The loop of a sparse product, in the kernel language (docs/internals/compiler.md)."""

from typing import Any

from pytensor_fastpath.compiler.subset.language import (
    Array,
    check_signals,
    flat,
    fold,
    simd_range,
)
from pytensor_fastpath.ops.labels.kernels import (
    MISMATCH,
    LabelParams,
    folded_result,
    narrow,
    weighted,
    zeros_for,
)

# A product with a wide matrix looks for Ctrl-C after this many rows.
SIGNAL_ROWS = 64


def sparse_dot(x: Array, starts: Array, columns: Array, size: Array, weights: Any = None) -> None:
    if x.shape[LabelParams.axis] != size.item():
        raise ValueError(MISMATCH)
    source = fold(x, LabelParams.axis, LabelParams.inner)
    n = starts.size - 1
    inner = source.shape[2]
    bounds = flat(starts)
    labels = flat(columns)
    factors = flat(weights) if LabelParams.weighted else None
    out = folded_result(x, n)
    totals = zeros_for(out)
    for o in range(source.shape[0]):
        check_signals()
        vector = flat(source[o])
        for i in range(n):
            if LabelParams.inner == 1:
                total = LabelParams.accumulator(0)
                for entry in simd_range(bounds[i], bounds[i + 1]):
                    total += weighted(
                        LabelParams.accumulator(vector[labels[entry]]), factors, entry
                    )
                totals[o, i, 0] = total
            else:
                if i % SIGNAL_ROWS == SIGNAL_ROWS - 1:
                    check_signals()
                for entry in range(bounds[i], bounds[i + 1]):
                    j = labels[entry]
                    for c in simd_range(inner):
                        value = LabelParams.accumulator(source[o, j, c])
                        totals[o, i, c] += weighted(value, factors, entry)
    narrow(totals, out)
