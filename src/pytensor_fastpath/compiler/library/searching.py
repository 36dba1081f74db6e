"""Searches, in NumPy's order: NaN comes last."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    c_call,
    clear,
    flat,
    memory_at,
    result,
    simd_range,
)

# This many searches advance in lockstep, so that their loads overlap.
_KEYS = 64
_ONES, _LOW_BITS = 0x0101010101010101, 0x7F7F7F7F7F7F7F7F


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


def _running_counts(word: Any) -> Any:
    """For each byte of a word, how many up to it are not zero."""
    return (((((word & _LOW_BITS) + _LOW_BITS) | word) >> 7) & _ONES) * _ONES


def _entry(x: Any, place: Any) -> Any:
    return place if x is None else x[place]


def true_places(mask: Array, x: Any = None) -> None:
    """The places, or the entries of `x` there. It reads eight flags at a time, as one word."""
    if x is not None and x.size != mask.size:
        raise IndexError("boolean index did not match indexed array")
    flags = flat(mask)
    words, whole = memory_at(flags.address, np.uint64), flags.size // 8
    total = np.int64(0)
    for n in simd_range(whole):
        total += np.int64(_running_counts(words[n]) >> 56)
    for i in range(8 * whole, flags.size):
        total += flags[i]
    out = result(0, total)
    done = np.int64(0)
    for n in range(whole + 1 if total else 0):
        if n < whole and words[n] == 0:
            continue
        if n < whole and done + 8 <= total and words[n] == _ONES:
            for k in range(8):
                out[done + k] = _entry(x, 8 * n + k)
            done += 8
            continue
        if n < whole and done + 8 <= total:
            # No branch depends on a single flag: the next true one overwrites a false one's place.
            counts = _running_counts(words[n])
            for k in range(8):
                out[done + np.int64((counts << 8 >> 8 * k) & 255)] = _entry(x, 8 * n + k)
            done += np.int64(counts >> 56)
            continue
        for i in range(8 * n, min(8 * n + 8, flags.size)):
            if flags[i] and done < total:
                out[done] = _entry(x, i)
                done += 1


def repeated_entries(x: Array, counts: Array) -> None:
    """As in NumPy, a single count serves all entries."""
    if counts.size != x.size and counts.size != 1:
        raise ValueError("the counts of a repeat do not match the array's length")
    step = np.int64(counts.size != 1)
    total = np.int64(0)
    for i in range(x.size):
        if counts[i * step] < 0 or counts[i * step] > 2**62 - total:
            raise ValueError("the counts of a repeat are negative or too large")
        total += counts[i * step]
    out = result(0, total)
    done = np.int64(0)
    for i in range(x.size):
        entry, end = x[i], min(done + counts[i * step], total)
        if end <= done + 4 and done + 4 <= total:
            # A fixed number of stores saves a branch. Later entries overwrite the surplus.
            for k in range(4):
                out[done + k] = entry
        else:
            for k in simd_range(done, end):
                out[k] = entry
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
