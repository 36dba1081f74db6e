"""The loops of gather and scatter-add, in the kernel language (docs/internals/compiler.md).

Each sees `x` as (outer, length, inner). With `inner` at 1 it runs a loop over vectors, and
otherwise one that adds whole rows.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    flat,
    fold,
    result,
    simd_range,
    with_length,
)

MISMATCH = "Shape mismatch in a matrix product: the operand's length differs from the matrix's"
BAD_LABEL = "An index or label is out of bounds for its axis"
NEGATIVE_SIZE = "The number of categories is negative"

# Neighbours often share a label. In separate copies, their additions need not wait for each other.
LANES = 4


class LabelParams(KernelParams):
    axis: int
    inner: int  # 0 if not known at compile time
    layers: int  # labels a row
    weighted: bool
    dtype: Any
    accumulator: Any  # float32 sums are taken in float64


def wrap_labels(labels: Array, size: Array) -> None:
    k = np.int64(size.item())
    source = flat(labels)
    out = flat(result(0, labels.shape))
    invalid = np.int64(0)
    for i in simd_range(source.size):
        label = np.int64(source[i])
        wrapped = label + k if source[i] < 0 else label
        invalid |= np.int64((wrapped < 0) | (wrapped >= k))
        out[i] = wrapped
    if invalid:
        raise IndexError(BAD_LABEL)


def _slot(label: Any, k: int) -> Any:
    """The label, or `k` if it is out of range. As unsigned, a negative one is too large."""
    return np.int64(min(np.uint64(np.int64(label)), np.uint64(k)))


def weighted(value: Any, weights: Any, entry: int) -> Any:
    return value * weights[entry] if LabelParams.weighted else value


def folded_result(x: Array, length: Any) -> Array:
    """The result, which has this length along the axis and is else like `x`, folded at the axis."""
    out = result(0, with_length(x.shape, LabelParams.axis, length))
    return fold(out, LabelParams.axis, LabelParams.inner)


def zeros_for(out: Array) -> Array:
    """Where to accumulate the sums that `narrow` then leaves in `out`."""
    is_wide = LabelParams.accumulator == LabelParams.dtype
    return clear(out) if is_wide else np.zeros(out.shape, LabelParams.accumulator)


def narrow(totals: Array, out: Array) -> None:
    if LabelParams.accumulator != LabelParams.dtype:
        for i in simd_range(out.size):
            flat(out)[i] = flat(totals)[i]


def _gather_vectors(x: Array, labels: Array, weights: Any, out: Array) -> None:
    k = x.shape[1]
    padded = np.zeros(k + 1, LabelParams.dtype)  # the zero at the end spares a branch a label
    for o in range(x.shape[0]):
        for j in simd_range(k):
            padded[j] = x[o, j, 0]
        row = flat(out[o])
        for i in range(row.size):
            first = i * LabelParams.layers
            total = LabelParams.dtype(weighted(padded[_slot(labels[first], k)], weights, first))
            for layer in range(1, LabelParams.layers):
                value = padded[_slot(labels[first + layer], k)]
                total = LabelParams.dtype(total + weighted(value, weights, first + layer))
            row[i] = total


def _gather_rows(x: Array, labels: Array, weights: Any, out: Array) -> None:
    k = x.shape[1]
    inner = x.shape[2]
    for o in range(x.shape[0]):
        for i in range(out.shape[1]):
            first = i * LabelParams.layers
            j = _slot(labels[first], k)
            if j < k:
                for c in simd_range(inner):
                    out[o, i, c] = weighted(x[o, j, c], weights, first)
            else:
                for c in simd_range(inner):
                    out[o, i, c] = 0
            for layer in range(1, LabelParams.layers):
                j = _slot(labels[first + layer], k)
                if j < k:
                    for c in simd_range(inner):
                        out[o, i, c] += weighted(x[o, j, c], weights, first + layer)


def gather(x: Array, labels: Array, size: Array, weights: Any = None) -> None:
    if x.shape[LabelParams.axis] != size.item():
        raise ValueError(MISMATCH)
    source = fold(x, LabelParams.axis, LabelParams.inner)
    n = labels.shape[0]
    factors = flat(weights) if LabelParams.weighted else None
    out = folded_result(x, n)
    if LabelParams.inner == 1 and source.shape[1] <= n:
        _gather_vectors(source, flat(labels), factors, out)
    else:
        _gather_rows(source, flat(labels), factors, out)


def _scatter_one(x: Array, labels: Array, weights: Any, i: int, totals: Array) -> None:
    value = LabelParams.accumulator(x[i])
    for layer in range(LabelParams.layers):
        entry = i * LabelParams.layers + layer
        totals[_slot(labels[entry], totals.size - 1)] += weighted(value, weights, entry)


def _scatter_vectors(x: Array, labels: Array, weights: Any, out: Array) -> None:
    n = x.shape[1]
    k = out.shape[1]
    lanes = np.empty((LANES, k + 1), LabelParams.accumulator)  # the last slot takes invalid labels
    for o in range(x.shape[0]):
        for lane in range(LANES):
            for j in simd_range(k + 1):
                lanes[lane, j] = 0
        row = flat(x[o])
        for block in range(n // LANES):
            for lane in range(LANES):
                _scatter_one(row, labels, weights, block * LANES + lane, lanes[lane])
        for i in range(n - n % LANES, n):
            _scatter_one(row, labels, weights, i, lanes[0])
        for lane in range(LANES):
            for j in simd_range(k):
                out[o, j, 0] += lanes[lane, j]


def _scatter_rows(x: Array, labels: Array, weights: Any, out: Array) -> None:
    k = out.shape[1]
    inner = x.shape[2]
    for o in range(x.shape[0]):
        for i in range(x.shape[1]):
            for layer in range(LabelParams.layers):
                entry = i * LabelParams.layers + layer
                j = _slot(labels[entry], k)
                if j < k:
                    for c in simd_range(inner):
                        out[o, j, c] += weighted(
                            LabelParams.accumulator(x[o, i, c]), weights, entry
                        )


def scatter_add(x: Array, labels: Array, size: Array, weights: Any = None) -> None:
    k = np.int64(size.item())
    if x.shape[LabelParams.axis] != labels.shape[0]:
        raise ValueError(MISMATCH)
    if k < 0:
        raise ValueError(NEGATIVE_SIZE)
    source = fold(x, LabelParams.axis, LabelParams.inner)
    factors = flat(weights) if LabelParams.weighted else None
    out = folded_result(x, k)
    totals = zeros_for(out)
    if LabelParams.inner == 1 and LANES * k <= source.shape[1]:
        _scatter_vectors(source, flat(labels), factors, totals)
    else:
        _scatter_rows(source, flat(labels), factors, totals)
    narrow(totals, out)
