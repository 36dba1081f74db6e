"""The loops of the join Ops, in the kernel language (docs/kernels.md)."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.frontend.language import Array, KernelParams, flat, sum_range
from pytensor_fastpath.ops.relations.hashing import (
    chained_table,
    look_up,
    number_combinations,
    table_design,
)
from pytensor_fastpath.ops.relations.kernels import MISMATCH, holds, is_cheaper_by_pairs

TOO_MANY_PAIRS = "The equal pairs would not fit in memory; pass `size` for the first ones only"


class JoinParams(KernelParams):
    two_keys: bool
    size: int  # of a padded result, or -1
    max_pairs: int


def first_matches(a: Array, b: Array) -> Any:
    right = flat(b)
    design = table_design(right, a.size)
    table = chained_table(right, design, np.empty(b.size, np.uint32))
    rows = np.empty(a.size, np.int64)
    columns = np.empty(b.size, np.int64)
    look_up(flat(a), table, right, design, rows)
    look_up(right, table, right, design, columns)
    return rows, columns


def _room_for(total: Any) -> Array:
    if total > JoinParams.max_pairs:
        raise MemoryError(TOO_MANY_PAIRS)
    if JoinParams.size < 0:
        return np.empty((2, total), np.int64)
    else:
        return np.zeros((2, total), np.int64)


def _pairs_by_comparing(a: Array, b: Array, c: Array, d: Array) -> Array:
    total = np.int64(max(JoinParams.size, 0))
    for i in range(a.size if JoinParams.size < 0 else 0):
        for j in sum_range(b.size):
            total += np.int64(holds(a[i], b[j], c[i], d[j]))
    out = _room_for(total)
    count = np.int64(0)
    for i in range(a.size):
        key = a[i]
        second = c[i]
        for j in range(b.size):
            if holds(key, b[j], second, d[j]) and count < total:
                out[0, np.uint64(count)] = i
                out[1, np.uint64(count)] = j
                count += 1
    return out


def _pairs_by_table(a: Array, b: Array) -> Array:
    design = table_design(b, a.size)
    following = np.zeros(b.size, np.uint32)
    firsts = np.empty(a.size, np.int64)
    look_up(a, chained_table(b, design, following), b, design, firsts)
    total = np.int64(max(JoinParams.size, 0))
    if JoinParams.size < 0:
        remaining = np.zeros(b.size + 1, np.uint32)  # by position plus one: equal keys from there
        for j in range(b.size, 0, -1):
            remaining[j] = remaining[following[j - 1]] + np.uint32(1)
        for i in range(a.size):
            total += np.int64(remaining[np.uint64(firsts[i] + 1)])
    out = _room_for(total)
    count = np.int64(0)
    for i in range(a.size):
        match = firsts[i]
        while match >= 0 and count < total:
            out[0, count] = i
            out[1, count] = match
            count += 1
            match = np.int64(following[np.uint64(match)]) - 1
    return out


def _pairs(a: Array, b: Array, c: Array, d: Array) -> Array:
    if c.size != a.size or d.size != b.size:
        raise ValueError(MISMATCH)
    if is_cheaper_by_pairs(a.size, b.size, 1):
        return _pairs_by_comparing(a, b, c, d)
    if JoinParams.two_keys:
        left = np.empty(a.size, np.int64)
        right = np.empty(b.size, np.int64)
        number_combinations(a, b, c, d, left, right)
        return _pairs_by_table(left, right)
    else:
        return _pairs_by_table(a, b)


def equal_pairs(a: Array, b: Array, c: Any = None, d: Any = None) -> Any:
    left = flat(a)
    right = flat(b)
    out = (
        _pairs(left, right, flat(c), flat(d))
        if JoinParams.two_keys
        else _pairs(left, right, left, right)
    )
    return out[0], out[1]
