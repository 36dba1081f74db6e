"""A boolean matrix times a few vectors, in the kernel language (docs/kernels.md)."""

from typing import Any

import numpy as np

from pytensor_fastpath.backends.language import (
    Array,
    Constants,
    address,
    flat,
    fold,
    inlined,
    simd_range,
    sum_range,
    with_length,
    word_at,
)
from pytensor_fastpath.backends.vectors import (
    Mask,
    Vector,
    lane_count,
    lane_sum,
    load,
    nonzero_bytes,
    select,
    splat,
    store,
)
from pytensor_fastpath.primitives.labels.kernels import MISMATCH, narrowed

# Entries of a boolean row that are skipped at once if all are false.
CHUNK = 64
# Shorter boolean rows than this are read by column, in blocks.
NARROW, NARROW_BLOCK = 16, 1024
# The sums of this many rows are moved at once.
ROWS = 256


class Given(Constants):
    axis: int
    group: int  # of vectors that share a pass over the mask: 1, 2 or 4


def _aligned_zeros(size: int) -> Array:
    memory = np.zeros(size + 8, np.float64)
    start = (64 - address(memory) % 64) % 64 // 8
    return memory[start : start + size]


def _any_in_chunk(row: Array, start: int) -> bool:
    seen = np.uint64(0)
    for word in range(CHUNK // 8):
        seen |= word_at(row, start + 8 * word)
    return seen != 0


def _masked_sum(row: Array, x: Array, start: int, count: int) -> Any:
    total = np.float64(0)
    for step in sum_range(count):
        j = np.uint64(start + step)
        value = np.float64(x[j])
        total += value if row[j] else 0.0
    return total


def _masked_add(row: Array, value: Any, start: int, count: int, out: Array) -> None:
    for step in simd_range(count):
        j = np.uint64(start + step)
        out[j] += value if row[j] else 0.0


@inlined
def _kept(even: Mask, odd: Mask, x: Array, place: int) -> Vector:
    """Two vectors at a time, which halves the chain of additions."""
    return select(even, load(x, place), 0.0) + select(odd, load(x, place + lane_count(x)), 0.0)


def _sum_rows(flags: Array, k: int, rows: Any, x: Array, pitch: int, out: Array) -> None:
    """Each row is read once for all vectors. Past its end, they hold zeros."""
    lanes = lane_count(x)
    for i in range(rows):
        a = splat(np.float64(0))
        b = a
        c = a
        d = a
        for start in range(0, k, CHUNK):
            if _any_in_chunk(flags, i * k + start):
                for j in range(start, start + CHUNK, 2 * lanes):
                    even = nonzero_bytes(word_at(flags, i * k + j))
                    odd = nonzero_bytes(word_at(flags, i * k + j + lanes))
                    a = a + _kept(even, odd, x, j)
                    if Given.group > 1:
                        b = b + _kept(even, odd, x, pitch + j)
                    if Given.group > 2:
                        c = c + _kept(even, odd, x, 2 * pitch + j)
                        d = d + _kept(even, odd, x, 3 * pitch + j)
        out[0, i] = lane_sum(a)
        if Given.group > 1:
            out[1, i] = lane_sum(b)
        if Given.group > 2:
            out[2, i] = lane_sum(c)
            out[3, i] = lane_sum(d)


def _add_rows(flags: Array, k: int, rows: Any, x: Array, pitch: int, out: Array) -> None:
    """The transposed product. What a row adds past its end lands in the padding."""
    lanes = lane_count(out)
    for i in range(rows):
        for start in range(0, k, CHUNK):
            if _any_in_chunk(flags, i * k + start):
                for vector in range(Given.group):
                    value = splat(np.float64(x[vector, i]))
                    for j in range(start, start + CHUNK, lanes):
                        total = load(out, vector * pitch + j)
                        taken = nonzero_bytes(word_at(flags, i * k + j))
                        store(out, vector * pitch + j, select(taken, total + value, total))


def _mask_product(mask: Array, x: Array, out: Array, transposed: bool) -> None:
    """For a group of vectors. A row's last chunk runs on into the next row."""
    n = mask.shape[0]
    k = mask.shape[1]
    pitch = k + CHUNK - k % CHUNK
    padded = _aligned_zeros(Given.group * pitch)
    by_row = np.zeros((Given.group, ROWS), np.float64)
    for vector in range(0 if transposed else x.shape[0]):
        for j in simd_range(k):
            padded[np.uint64(vector * pitch + j)] = x[vector, j]
    entries = flat(mask)
    safe = max(n - 1 - (CHUNK + 8) // k, 0)  # the rows that have a chunk after them
    ending = np.zeros((n - safe) * k + CHUNK + 8, np.uint8)
    for j in simd_range((n - safe) * k):
        ending[j] = entries[np.uint64(safe * k + j)]
    first = np.int64(0)
    while first < n:
        rows = min(ROWS, (safe if first < safe else n) - first)
        flags = entries[first * k : entries.size] if first < safe else ending[0 : ending.size]
        if transposed:
            for vector in range(x.shape[0]):
                for i in simd_range(rows):
                    by_row[vector, i] = x[vector, np.uint64(first + i)]
            _add_rows(flags, k, rows, by_row, pitch, padded)
        else:
            _sum_rows(flags, k, rows, padded, pitch, by_row)
            for vector in range(x.shape[0]):
                for i in simd_range(rows):
                    out[vector, np.uint64(first + i)] = by_row[vector, i]
        first += rows
    for vector in range(x.shape[0] if transposed else 0):
        for j in simd_range(k):
            out[vector, j] = padded[np.uint64(vector * pitch + j)]


def _narrow_mask_product(mask: Array, x: Array, out: Array, transposed: bool) -> None:
    """Rows too short to fill a vector: work down the columns, a cached block at a time."""
    n = mask.shape[0]
    column = np.empty(min(n, NARROW_BLOCK), np.uint8)
    for first in range(0, n, NARROW_BLOCK):
        count = min(NARROW_BLOCK, n - first)
        for j in range(mask.shape[1]):
            for i in range(count):
                column[i] = mask[np.uint64(first + i), j]
            for vector in range(x.shape[0]):
                if transposed:
                    out[vector, j] += _masked_sum(
                        column, x[vector][first : first + count], 0, count
                    )
                else:
                    sums = out[vector][first : first + count]
                    _masked_add(column, np.float64(x[vector, j]), 0, count, sums)


def mask_dot(x: Array, mask: Array) -> Array:
    """Expects `axis` to be the last. Follows the mask's memory order, as pandas gives either."""
    if x.shape[Given.axis] != mask.shape[1]:
        raise ValueError(MISMATCH)
    folded = fold(x, Given.axis)
    vectors = folded.reshape((folded.shape[0], folded.shape[1]))
    out = np.zeros((vectors.shape[0], mask.shape[0]), np.float64)
    transposed = mask.flags.f_contiguous
    rows = (np.ascontiguousarray(mask.T) if transposed else np.ascontiguousarray(mask)).view(
        np.uint8
    )
    for first in range(0, out.shape[0], Given.group):
        stop = min(first + Given.group, out.shape[0])
        if rows.shape[1] < NARROW:
            _narrow_mask_product(rows, vectors[first:stop], out[first:stop], transposed)
        else:
            _mask_product(rows, vectors[first:stop], out[first:stop], transposed)
    return narrowed(out).reshape(with_length(x.shape, Given.axis, mask.shape[0]))
