"""The loops of the join Ops, in the kernel language (docs/internals/compiler.md)."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    flat,
    result,
    simd_range,
)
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


def first_matches(a: Array, b: Array) -> None:
    right = flat(b)
    design = table_design(right, a.size)
    table = chained_table(right, design, np.empty(b.size, np.uint32))
    rows = result(0, a.size)
    columns = result(1, b.size)
    look_up(flat(a), table, right, design, rows)
    look_up(right, table, right, design, columns)


def _room_for(total: Any) -> Any:
    if total > JoinParams.max_pairs:
        raise MemoryError(TOO_MANY_PAIRS)
    rows, columns = result(0, total), result(1, total)
    return (rows, columns) if JoinParams.size < 0 else (clear(rows), clear(columns))


def _pairs_by_comparing(a: Array, b: Array, c: Array, d: Array) -> None:
    total = np.int64(max(JoinParams.size, 0))
    for i in range(a.size if JoinParams.size < 0 else 0):
        for j in simd_range(b.size):
            total += np.int64(holds(a[i], b[j], c[i], d[j]))
    rows, columns = _room_for(total)
    count = np.int64(0)
    for i in range(a.size):
        key = a[i]
        second = c[i]
        for j in range(b.size):
            if holds(key, b[j], second, d[j]) and count < total:
                rows[count] = i
                columns[count] = j
                count += 1


def _pairs_by_table(a: Array, b: Array) -> None:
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
            total += np.int64(remaining[firsts[i] + 1])
    rows, columns = _room_for(total)
    count = np.int64(0)
    for i in range(a.size):
        match = firsts[i]
        while match >= 0 and count < total:
            rows[count] = i
            columns[count] = match
            count += 1
            match = np.int64(following[match]) - 1


def _pairs(a: Array, b: Array, c: Array, d: Array) -> None:
    if c.size != a.size or d.size != b.size:
        raise ValueError(MISMATCH)
    if is_cheaper_by_pairs(a.size, b.size, 1):
        _pairs_by_comparing(a, b, c, d)
    elif JoinParams.two_keys:
        left = np.empty(a.size, np.int64)
        right = np.empty(b.size, np.int64)
        number_combinations(a, b, c, d, left, right)
        _pairs_by_table(left, right)
    else:
        _pairs_by_table(a, b)


def equal_pairs(a: Array, b: Array, c: Any = None, d: Any = None) -> None:
    left, right = flat(a), flat(b)
    _pairs(left, right, left if c is None else flat(c), right if d is None else flat(d))
