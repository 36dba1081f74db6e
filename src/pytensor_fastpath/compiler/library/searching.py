"""Searches, in NumPy's order: NaN comes last."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    c_call,
    clear,
    result,
    simd_range,
)

# This many searches advance in lockstep, so that their loads overlap.
_KEYS = 64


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


def search_sorted(table: Array, keys: Array) -> None:
    out = clear(result(0, keys.size))
    for start in range(0, keys.size, _KEYS):
        candidates = table.size + 1  # the places from `out[i]` on
        while candidates > 1:
            half = candidates // 2
            for i in simd_range(start, min(start + _KEYS, keys.size)):
                out[i] += half * _precedes(table[out[i] + half - 1], keys[i])
            candidates -= half
