"""Searches, in NumPy's order: NaN comes last."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    c_call,
    clear,
    flat,
    result,
    simd_range,
)

# This many searches advance in lockstep, so that their loads overlap.
_KEYS = 64
# A mask is searched in blocks of this many entries, so that empty ones are skipped.
_BLOCK = 256


class SearchParams(KernelParams):
    is_left: bool
    routine: str  # NumPy's argmax


def _is_less(a: Any, b: Any) -> Any:
    return (a < b) | ((b != b) & (a == a))


def _precedes(entry: Any, key: Any) -> Any:
    return _is_less(entry, key) if SearchParams.is_left else not _is_less(key, entry)


def argmax_rows(x: Array) -> None:
    rows = np.ascontiguousarray(x)
    out = result(0, x.shape[0])
    for m in range(x.shape[0]):
        c_call(SearchParams.routine, rows[m].address, x.shape[1], out[m:].address, 0)


def true_places(mask: Array) -> None:
    flags = flat(mask)
    ends = np.empty(flags.size // _BLOCK + 1, np.int64)
    total = np.int64(0)
    for block in range(ends.size):
        count = np.int32(0)
        for i in simd_range(block * _BLOCK, min((block + 1) * _BLOCK, flags.size)):
            count += np.int32(flags[i])
        total += count
        ends[block] = total
    out = result(0, total)
    done = np.int64(0)
    for block in range(ends.size):
        place, end = block * _BLOCK, ends[block]
        while done < end and place < flags.size:  # no branch depends on a single flag
            out[done] = place
            done += flags[place]
            place += 1


def repeated_places(counts: Array) -> None:
    total = np.int64(0)
    for i in range(counts.size):
        if counts[i] < 0 or counts[i] > 2**62 - total:
            raise ValueError("the counts of a repeat are negative or too large")
        total += counts[i]
    out = result(0, total)
    done = np.int64(0)
    for i in range(counts.size):
        end = min(done + counts[i], total)
        # A fixed number of stores saves a branch. Later ones overwrite those beyond the end.
        for k in range(4):
            if done + k < total:
                out[done + k] = i
        for k in simd_range(done + 4, end):
            out[k] = i
        done = end


def search_sorted(table: Array, keys: Array) -> None:
    out = clear(result(0, keys.size))
    for start in range(0, keys.size, _KEYS):
        candidates = table.size + 1  # the places from `out[i]` on
        while candidates > 1:
            half = candidates // 2
            for i in simd_range(start, min(start + _KEYS, keys.size)):
                out[i] += half * _precedes(table[out[i] + half - 1], keys[i])
            candidates -= half
