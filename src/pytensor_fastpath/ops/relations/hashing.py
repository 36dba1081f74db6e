"""Finds equal keys through a table, in the kernel language (docs/internals/compiler.md).

Keys of a modest range address the table directly, and any others are hashed into it. A slot holds
the position of an indexed key, plus one, or zero if it is empty.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    key_bits,
    simd_range,
)

TOO_MANY_KEYS = "A join takes fewer than 2**32 - 1 keys on a side"

MAX_KEYS = 2**32 - 2
# A direct table may have this many slots for each key. Clearing more takes longer than hashing.
SLOTS_A_KEY = 8
# The golden ratio's fraction in 64 bits, as a signed number.
SCRAMBLE = -0x61C8864680B583EB


def table_design(indexed: Array, others: int) -> Array:
    """Returns [number of slots, least key, hash shift]. A shift of 0 means direct addressing."""
    if indexed.size > MAX_KEYS:
        raise ValueError(TOO_MANY_KEYS)
    design = np.zeros(3, np.int64)
    low = key_bits(indexed[0]) if indexed.size else np.int64(0)
    high = low
    for n in simd_range(indexed.size):
        low = min(low, key_bits(indexed[n]))
        high = max(high, key_bits(indexed[n]))
    if np.uint64(high) - np.uint64(low) < np.uint64(SLOTS_A_KEY * (indexed.size + others + 1)):
        design[0] = high - low + 1
        design[1] = low
    else:
        design[0] = 2
        design[2] = 63
        # Each collision is a mispredicted branch, so a table that serves many keys is roomier.
        while design[0] < max(3 * indexed.size, min(32 * indexed.size, others)):
            design[0] *= 2
            design[2] -= 1
    return design


def _slot(key: Any, table: Array, indexed: Array, low: int, shift: int) -> Any:
    """The key's slot, by linear probing. A key outside a direct table gets its empty last slot."""
    spare = np.uint64(table.size - 1)
    if shift == 0:
        return min(np.uint64(key) - np.uint64(low), spare)
    word = np.uint64(key)
    word = (word ^ (word >> np.uint64(32))) * np.uint64(SCRAMBLE)
    slot = ((word ^ (word >> np.uint64(29))) * np.uint64(SCRAMBLE)) >> np.uint64(shift)
    while table[slot] != 0 and key_bits(indexed[table[slot] - 1]) != key:
        slot = (slot + np.uint64(1)) & (spare - np.uint64(1))
    return slot


def chained_table(indexed: Array, design: Array, following: Array) -> Array:
    """The table of each key's first position. `following` chains the positions of equal keys."""
    table = np.zeros(design[0] + 1, np.uint32)
    low = design[1]
    shift = design[2]
    for j in range(indexed.size - 1, -1, -1):
        if indexed[j] == indexed[j]:
            slot = _slot(key_bits(indexed[j]), table, indexed, low, shift)
            following[j] = table[slot]
            table[slot] = j + 1
    return table


def look_up(keys: Array, table: Array, indexed: Array, design: Array, out: Array) -> None:
    """The first position of each key among the indexed ones, or -1."""
    low = design[1]
    shift = design[2]
    for n in range(keys.size):
        out[n] = np.int64(table[_slot(key_bits(keys[n]), table, indexed, low, shift)]) - 1


def label_matches(a: Array, b: Array, rows: Array, columns: Array) -> None:
    """Label each key by its first equal on the shorter side, or by -1."""
    indexed = a if a.size < b.size else b
    design = table_design(indexed, max(a.size, b.size))
    table = chained_table(indexed, design, np.empty(indexed.size, np.uint32))
    look_up(a, table, indexed, design, rows)
    look_up(b, table, indexed, design, columns)


def combined(first: Any, second: Any, size: Any, unmatched: int) -> Any:
    """Packs two labels below `size` into one key, or gives `unmatched` if either label is -1.

    Rows and columns pass different values of `unmatched`, so that those keys never match. This is
    plain arithmetic, so that it runs in kernels, on arrays and in graphs.
    """
    return unmatched + ((first >= 0) & (second >= 0)) * (first * size + second - unmatched)


def _combine(labels: Array, more: Array, size: int, unmatched: int) -> None:
    for n in simd_range(labels.size):
        labels[n] = combined(labels[n], more[n], size, unmatched)


def number_combinations(a: Array, b: Array, c: Array, d: Array, left: Array, right: Array) -> None:
    """Fills `left` and `right` with keys that are equal just where a == b and c == d."""
    more_left = np.empty(a.size, np.int64)
    more_right = np.empty(b.size, np.int64)
    label_matches(a, b, left, right)
    label_matches(c, d, more_left, more_right)
    _combine(left, more_left, min(a.size, b.size), -1)
    _combine(right, more_right, min(a.size, b.size), -2)
