"""Binary search, in NumPy's order: NaN comes last."""

from typing import Any

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    result,
    simd_range,
)

# This many searches advance in lockstep, so that their loads overlap.
_KEYS = 64


class SearchParams(KernelParams):
    is_left: bool


def _is_less(a: Any, b: Any) -> Any:
    return (a < b) | ((b != b) & (a == a))


def _precedes(entry: Any, key: Any) -> Any:
    return _is_less(entry, key) if SearchParams.is_left else not _is_less(key, entry)


def search_sorted(table: Array, keys: Array) -> None:
    out = clear(result(0, keys.size))
    for start in range(0, keys.size, _KEYS):
        candidates = table.size + 1  # the places from `out[i]` on
        while candidates > 1:
            half = candidates // 2
            for i in simd_range(start, min(start + _KEYS, keys.size)):
                out[i] += half * _precedes(table[out[i] + half - 1], keys[i])
            candidates -= half
