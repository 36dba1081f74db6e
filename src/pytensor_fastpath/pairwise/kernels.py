"""The hand-written parts of the loops that `generate` makes, in the kernel language."""

from typing import Any

import numpy as np

from pytensor_fastpath.backends.language import Array, address, flat, inlined, simd_range
from pytensor_fastpath.backends.vector_math import Given
from pytensor_fastpath.backends.vectors import MAX_LANES, Vector, lane_count, store

# A tile is this many rows of a block of columns. Its rows share each load of a column's features.
ROWS = 8
# The most columns in a block. All tiles then stay in the first-level cache,
WIDEST = 256
# and a block is narrower if its features would take more than this of the second level.
PANEL_BYTES = 2**18
# Sums of this many terms are made in the formula's precision, and then added to the rest.
CHUNK = 128
# A pair's terms for this many features are added to a result at once.
LINE = 512


def block_width(features: int, least: int, most: int) -> int:
    itemsize = 8 if Given.dtype == np.float64 else 4
    fitting = PANEL_BYTES // (itemsize * max(features, 1))
    return min(max(fitting - fitting % MAX_LANES, least), most)


def workspace(size: int) -> Array:
    """Zeros that start at a cache line."""
    memory = np.zeros(size + MAX_LANES, Given.dtype)
    start = (64 - address(memory) % 64) % 64 // memory.itemsize
    return memory[start : start + size]


def filled(size: int, value: float) -> Array:
    out = np.empty(size, np.float64)
    for n in range(size):
        out[n] = value
    return out


def count_from(first: int, count: int, block: Array) -> None:
    for j in simd_range(count):
        block[j] = first + j


@inlined
def copy(source: Array, start: int, count: int, target: Array, place: int) -> None:
    for n in simd_range(count):
        target[np.uint64(place + n)] = source[np.uint64(start + n)]


@inlined
def add_to(target: Array, place: int, source: Array, start: int, count: int) -> None:
    for n in simd_range(count):
        target[np.uint64(place + n)] += source[np.uint64(start + n)]


def pack_features(points: Array, first: int, count: int, panel: Array, pitch: int) -> None:
    """Transpose a block of points, a few at a time, so that a vector holds one feature of many."""
    for start in range(0, count, MAX_LANES):
        for k in range(points.shape[1]):
            for j in range(start, min(start + MAX_LANES, count)):
                panel[np.uint64(k * pitch + j)] = points[np.uint64(first + j), np.uint64(k)]


def read_tile(
    matrix: Array, i: int, rows: int, first: int, count: int, tile: Array, pitch: int
) -> None:
    if matrix.flags.c_contiguous:
        entries = flat(matrix)
        for r in range(rows):
            copy(entries, (i + r) * matrix.shape[1] + first, count, tile, r * pitch)
    else:
        for j in range(count):
            for r in range(rows):
                tile[np.uint64(r * pitch + j)] = matrix[np.uint64(i + r), np.uint64(first + j)]


def write_tile(
    out: Array, i: int, rows: int, first: int, count: int, tile: Array, pitch: int
) -> None:
    entries = flat(out)
    for r in range(rows):
        copy(tile, r * pitch, count, entries, (i + r) * out.shape[1] + first)


def mirror_tile(
    out: Array, i: int, rows: int, first: int, count: int, tile: Array, pitch: int
) -> None:
    for j in range(count):
        for r in range(rows):
            out[np.uint64(first + j), np.uint64(i + r)] = tile[np.uint64(r * pitch + j)]


def run_offsets(runs: Array) -> Array:
    offsets = np.zeros(runs.shape[0] + 1, np.int64)
    for i in range(runs.shape[0]):
        offsets[i + 1] = offsets[i] + runs[i, 1] - runs[i, 0]
    return offsets


def read_runs(
    packed: Array, runs: Array, offsets: Array,
    i: int, rows: int, first: int, count: int, tile: Array, pitch: int,
) -> None:  # fmt: skip
    for r in range(rows):
        start = max(runs[i + r, 0], first)
        length = min(runs[i + r, 1], first + count) - start
        copy(
            packed, offsets[i + r] + start - runs[i + r, 0], length, tile, r * pitch + start - first
        )


def write_runs(
    packed: Array, runs: Array, offsets: Array,
    i: int, rows: int, first: int, count: int, tile: Array, pitch: int,
) -> None:  # fmt: skip
    for r in range(rows):
        start = max(runs[i + r, 0], first)
        length = min(runs[i + r, 1], first + count) - start
        copy(
            tile, r * pitch + start - first, length, packed, offsets[i + r] + start - runs[i + r, 0]
        )


def add_columns(
    out: Array, features: int, first: int, count: int, panel: Array, pitch: int
) -> None:
    """Add a block's sums by column, which lie transposed, to the result, and start them anew."""
    for k in range(features):
        for j in range(count):
            out[np.uint64((first + j) * features + k)] += panel[np.uint64(k * pitch + j)]
        for j in simd_range(pitch):
            panel[np.uint64(k * pitch + j)] = 0


@inlined
def extreme_lane(v: Vector, best: float, sign: float, spare: Array) -> Any:
    """The greatest of `best` and the lanes, or with a negative sign the least. NaN wins."""
    store(spare, 0, v)
    for lane in range(lane_count(spare)):
        value = np.float64(spare[lane])
        best = value if sign * value > sign * best or value != value else best
    return best
