"""The loops of the relation Ops, in the kernel language (docs/internals/compiler.md).

Row i takes column j if a[i] and b[j] compare so, and c[i] == d[j]. Without a second pair of keys,
c and d repeat a and b. A level is an integer that stands in for a key, or -1 if it matches none.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.axis_kernels import FoldParams, folded_result
from pytensor_fastpath.compiler.library.sorting import sort_in_place
from pytensor_fastpath.compiler.subset.language import (
    Array,
    clear,
    flat,
    fold,
    result,
    simd_range,
)
from pytensor_fastpath.ops.relations.hashing import label_matches, number_combinations

MISMATCH = "Shape mismatch in a product with a comparison: the operands' lengths differ"

# This many keys of the longer side, and their values, stay in the first-level cache.
BLOCK = 512


class RelationParams(FoldParams):
    comparison: str
    two_keys: bool
    counts: bool  # every value is 1, and there is no x
    price: int  # of labelling a key, in comparisons


def holds(a: Any, b: Any, c: Any, d: Any) -> Any:
    if RelationParams.two_keys:
        return (a == b) & (c == d)
    elif RelationParams.comparison == "eq":
        return a == b
    elif RelationParams.comparison in ("ge", "le"):
        return a >= b if RelationParams.comparison == "ge" else a <= b
    else:
        return a > b if RelationParams.comparison == "gt" else a < b


def is_cheaper_by_pairs(n: int, m: int, vectors: int) -> Any:
    return np.float64(n) * m * vectors <= np.float64(RelationParams.price) * (n + m)


def _value(x: Any, place: Any) -> Any:
    return RelationParams.accumulator(1 if RelationParams.counts else x[place])


def _add_columns(
    x: Any, a: Array, b: Array, c: Array, d: Array, first: int, j: int, width: int, totals: Array
) -> None:
    """`width` is a literal, so the columns are unrolled and share a load and a store."""
    for i in simd_range(min(BLOCK, a.size - first)):
        row = first + i
        total = totals[i]
        for step in range(width):
            column = j + step
            value = _value(x, column)
            total += (
                value
                if holds(a[row], b[column], c[row], d[column])
                else RelationParams.accumulator(0)
            )
        totals[i] = total


def _compare_along_rows(x: Any, a: Array, b: Array, c: Array, d: Array, out: Array) -> None:
    totals = np.empty(min(BLOCK, a.size), RelationParams.accumulator)
    blocked = b.size - b.size % 4
    for first in range(0, a.size, BLOCK):
        count = min(BLOCK, a.size - first)
        for i in simd_range(count):
            totals[i] = 0
        for j in range(0, blocked, 4):
            _add_columns(x, a, b, c, d, first, j, 4, totals)
        for j in range(blocked, b.size):
            _add_columns(x, a, b, c, d, first, j, 1, totals)
        for i in simd_range(count):
            out[first + i] = totals[i]


def _compare_along_columns(x: Any, a: Array, b: Array, c: Array, d: Array, out: Array) -> None:
    totals = np.zeros(a.size, RelationParams.accumulator)
    for first in range(0, b.size, 2 * BLOCK):
        count = min(2 * BLOCK, b.size - first)
        for i in range(a.size):
            key = a[i]
            second = c[i]
            total = RelationParams.accumulator(0)
            for step in simd_range(count):
                j = first + step
                value = _value(x, j)
                total += value if holds(key, b[j], second, d[j]) else RelationParams.accumulator(0)
            totals[i] += total
    for i in range(a.size):
        out[i] = totals[i]


def _rank(ordered: Array, key: Any, counts_ties: bool) -> int:
    """How many of the ordered keys are less than `key`. The search takes no branch."""
    low = 0
    size = ordered.size
    while size > 0:
        half = size >> 1
        middle = ordered[low + half]
        passed = (middle < key) | (counts_ties & (middle == key))
        low += (size - half) * passed
        size = half
    return low


def _rank_all(keys: Array, ordered: Array, counts_ties: bool, shift: Any, out: Array) -> None:
    for n in range(keys.size):
        out[n] = _rank(ordered, keys[n], counts_ties) - shift if keys[n] == keys[n] else -1


def _label_by_order(greater: Array, lesser: Array, above: Array, below: Array) -> None:
    """Fills in levels with above[i] >= below[j] just where the keys compare so. NaN gets -1."""
    strict = RelationParams.comparison in ("gt", "lt")
    sorts_lesser = lesser.size <= greater.size
    shorter = lesser if sorts_lesser else greater
    numbers = np.empty(shorter.size, shorter.dtype)
    count = np.int64(0)
    for n in range(shorter.size):
        numbers[count] = shorter[n]
        count += np.int64(shorter[n] == shorter[n])
    ordered = numbers[0:count]
    sort_in_place(ordered)
    _rank_all(greater, ordered, sorts_lesser and not strict, np.int64(sorts_lesser), above)
    _rank_all(lesser, ordered, strict and not sorts_lesser, np.int64(0), below)


def _label_in_order(a: Array, b: Array, rows: Array, columns: Array) -> None:
    if RelationParams.comparison in ("ge", "gt"):
        _label_by_order(a, b, rows, columns)
    else:
        _label_by_order(b, a, columns, rows)


def _label(a: Array, b: Array, c: Array, d: Array, rows: Array, columns: Array) -> None:
    if RelationParams.two_keys:
        left = np.empty(a.size, np.int64)
        right = np.empty(b.size, np.int64)
        number_combinations(a, b, c, d, left, right)
        label_matches(left, right, rows, columns)
    elif RelationParams.comparison == "eq":
        label_matches(a, b, rows, columns)
    else:
        _label_in_order(a, b, rows, columns)


def _sum_by_level(x: Any, rows: Array, columns: Array, inner: int, out: Array) -> None:
    """Sums x by column level, and reads each row's total. The first total is for the level -1."""
    size = (min(rows.size, columns.size) + 2) * inner
    totals = np.zeros(size, RelationParams.accumulator)
    for j in range(columns.size):
        for c in simd_range(inner):
            totals[(columns[j] + 1) * inner + c] += _value(x, j * inner + c)
    for c in range(inner):
        totals[c] = 0
    if RelationParams.comparison in ("ge", "gt"):
        for n in range(inner, size):
            totals[n] += totals[n - inner]
    elif RelationParams.comparison != "eq":
        for n in range(size - inner - 1, inner - 1, -1):
            totals[n] += totals[n + inner]
    for i in range(rows.size):
        for c in simd_range(inner):
            out[i * inner + c] = totals[(rows[i] + 1) * inner + c]


def _with_keys(kernel: Any, a: Array, b: Array, c: Any, d: Any, first: Any, second: Array) -> None:
    """Calls `kernel` on four contiguous vectors of keys, followed by `first` and `second`."""
    rows, columns = flat(a), flat(b)
    if RelationParams.two_keys:
        if c.size != a.size or d.size != b.size:
            raise ValueError(MISMATCH)
        kernel(rows, columns, flat(c), flat(d), first, second)
    else:
        kernel(rows, columns, rows, columns, first, second)


def _multiply(a: Array, b: Array, c: Array, d: Array, x: Any, out: Array) -> None:
    by_pairs = out.shape[2] == 1 and is_cheaper_by_pairs(a.size, b.size, out.shape[0])
    rows = np.empty(0 if by_pairs else a.size, np.int64)
    columns = np.empty(0 if by_pairs else b.size, np.int64)
    if not by_pairs:
        _label(a, b, c, d, rows, columns)
    for o in range(out.shape[0]):
        values = None if RelationParams.counts else flat(x[o])
        if not by_pairs:
            _sum_by_level(values, rows, columns, out.shape[2], flat(out[o]))
        elif a.size >= b.size:
            _compare_along_rows(values, a, b, c, d, flat(out[o]))
        else:
            _compare_along_columns(values, a, b, c, d, flat(out[o]))


def relation_product(x: Array, a: Array, b: Array, c: Any = None, d: Any = None) -> None:
    if x.shape[RelationParams.axis] != b.size:
        raise ValueError(MISMATCH)
    source = fold(x, RelationParams.axis, RelationParams.inner)
    _with_keys(_multiply, a, b, c, d, source, folded_result(x, a.size))


def relation_count(a: Array, b: Array, c: Any = None, d: Any = None) -> None:
    _with_keys(_multiply, a, b, c, d, None, result(0, a.size).reshape((1, a.size, 1)))


def _sort_by(labels: Array, size: int, order: Array, out: Array) -> None:
    """Writes `order` to `out`, sorted by labels from -1 up to `size`: a stable counting sort."""
    ends = np.zeros(size + 3, np.int64)
    for j in range(labels.size):
        ends[labels[j] + 2] += 1
    for label in range(size + 2):
        ends[label + 1] += ends[label]
    for place in range(order.size):
        slot = labels[np.uint64(order[place])] + 1
        out[ends[slot]] = order[place]
        ends[slot] += 1


def _ascending(levels: Array, strata: Array, size: int) -> None:
    """Renumbers levels so that a row takes all up to its level. Level -1 gets the stratum -1."""
    for n in range(levels.size):
        strata[n] = -1 if levels[n] < 0 else strata[n]
        if RelationParams.comparison in ("le", "lt"):
            levels[n] = size - levels[n]
        levels[n] = 0 if strata[n] < 0 else levels[n]


def _chains(a: Array, b: Array, c: Array, d: Array, sources: Array, continues: Array) -> None:
    size = min(a.size, b.size)
    rows = clear(result(2, a.size))
    columns = np.zeros(b.size, np.int64)
    row_strata = np.zeros(a.size, np.int64)
    strata = np.zeros(b.size, np.int64)
    if RelationParams.comparison == "eq":
        _label(a, b, c, d, row_strata, strata)
    else:
        if RelationParams.two_keys:
            label_matches(c, d, row_strata, strata)
        _label_in_order(a, b, rows, columns)
    _ascending(rows, row_strata, size)
    _ascending(columns, strata, size)
    codes = np.empty(b.size, np.int64)
    for j in range(b.size):
        sources[j] = j
    _sort_by(columns, size, sources, codes)
    _sort_by(strata, size, codes, sources)
    for place in range(b.size):
        source = sources[place]
        codes[place] = strata[source] * (size + 1) + columns[source]
        continues[place] = place > 0 and strata[sources[place - 1]] == strata[source]
    for i in range(a.size):
        first = row_strata[i] * (size + 1)
        last = _rank(codes, first + rows[i], True) - 1
        rows[i] = last if first >= 0 and last >= 0 and codes[last] >= first else -1


def sort_into_chains(a: Array, b: Array, c: Any = None, d: Any = None) -> None:
    _with_keys(_chains, a, b, c, d, result(0, b.size), result(1, b.size))
