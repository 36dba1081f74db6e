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
    size: int  # the length to which the result is cut or padded; -1 lists all pairs
    max_pairs: int


def first_matches(a: Array, b: Array) -> None:
    right = flat(b)
    design = table_design(right, a.size)
    table = chained_table(right, design, np.empty(b.size, np.uint32))
    rows = result(0, a.size)
    columns = result(1, b.size)
    look_up(flat(a), table, right, design, rows)
    look_up(right, table, right, design, columns)


def _allocate_pairs(total: Any) -> Any:
    if total > JoinParams.max_pairs:
        raise MemoryError(TOO_MANY_PAIRS)
    rows, columns = result(0, total), result(1, total)
    return (rows, columns) if JoinParams.size < 0 else (clear(rows), clear(columns))


def _pairs_by_comparing(a: Array, b: Array, a2: Array, b2: Array) -> None:
    total = np.int64(max(JoinParams.size, 0))
    for i in range(a.size if JoinParams.size < 0 else 0):
        for j in simd_range(b.size):
            total += np.int64(holds(a[i], b[j], a2[i], b2[j]))
    rows, columns = _allocate_pairs(total)
    count = np.int64(0)
    for i in range(a.size):
        key = a[i]
        second_key = a2[i]
        for j in range(b.size):
            if holds(key, b[j], second_key, b2[j]) and count < total:
                rows[count] = i
                columns[count] = j
                count += 1


def _pairs_by_table(a: Array, b: Array) -> None:
    design = table_design(b, a.size)
    next_equal = np.zeros(b.size, np.uint32)
    firsts = np.empty(a.size, np.int64)
    look_up(a, chained_table(b, design, next_equal), b, design, firsts)
    total = np.int64(max(JoinParams.size, 0))
    if JoinParams.size < 0:
        remaining = np.zeros(b.size + 1, np.uint32)  # at j + 1: how often b[j] occurs in b[j:]
        for j in range(b.size, 0, -1):
            remaining[j] = remaining[next_equal[j - 1]] + np.uint32(1)
        for i in range(a.size):
            total += np.int64(remaining[firsts[i] + 1])
    rows, columns = _allocate_pairs(total)
    count = np.int64(0)
    for i in range(a.size):
        match = firsts[i]
        while match >= 0 and count < total:
            rows[count] = i
            columns[count] = match
            count += 1
            match = np.int64(next_equal[match]) - 1


def _pairs(a: Array, b: Array, a2: Array, b2: Array) -> None:
    if a2.size != a.size or b2.size != b.size:
        raise ValueError(MISMATCH)
    if is_cheaper_by_pairs(a.size, b.size, 1):
        _pairs_by_comparing(a, b, a2, b2)
    elif JoinParams.two_keys:
        left = np.empty(a.size, np.int64)
        right = np.empty(b.size, np.int64)
        number_combinations(a, b, a2, b2, left, right)
        _pairs_by_table(left, right)
    else:
        _pairs_by_table(a, b)


def equal_pairs(a: Array, b: Array, a2: Any = None, b2: Any = None) -> None:
    left, right = flat(a), flat(b)
    _pairs(left, right, left if a2 is None else flat(a2), right if b2 is None else flat(b2))
