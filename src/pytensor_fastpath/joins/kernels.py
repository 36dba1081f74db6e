"""The loops of the join Ops, in the kernel language (docs/kernels.md).

Keys of a modest range address a table directly, and any others are hashed into it. A slot holds
the position of a key on the right, plus one, or zero if it is empty.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.backends.language import Array, Constants, flat, simd_range

TOO_MANY_KEYS = "A join takes fewer than 2**32 - 1 keys on a side"
TOO_MANY_PAIRS = "The equal pairs would not fit in memory; pass `size` for the first ones only"

MAX_KEYS = 2**32 - 2
# A direct table may have this many slots for each key. Clearing more takes longer than hashing.
SLOTS_A_KEY = 8
# The golden ratio's fraction in 64 bits, as a signed number.
SCRAMBLE = -0x61C8864680B583EB


class Given(Constants):
    floats: bool
    size: int  # of a padded result, or -1
    max_pairs: int


def _as_words(keys: Array) -> Array:
    """Integers that are equal where the keys are, NaN aside."""
    source = flat(keys)
    if Given.floats:
        copy = np.empty(source.size, np.float64)
        for n in simd_range(source.size):
            copy[n] = 0.0 if source[n] == 0 else source[n]  # -0.0 has other bits
        return copy.view(np.int64)
    else:
        return source.view(np.int64)


def _design(right: Array, others: int) -> Array:
    """The number of slots; a direct table's least key; and for hashing, a shift other than 0."""
    if right.size > MAX_KEYS:
        raise ValueError(TOO_MANY_KEYS)
    design = np.zeros(3, np.int64)
    low = right[0] if right.size else np.int64(0)
    high = low
    for n in simd_range(right.size):
        low = min(low, right[n])
        high = max(high, right[n])
    if np.uint64(high) - np.uint64(low) < np.uint64(SLOTS_A_KEY * (right.size + others + 1)):
        design[0] = high - low + 1
        design[1] = low
    else:
        design[0] = 2
        design[2] = 63
        while design[0] < 3 * right.size:
            design[0] *= 2
            design[2] -= 1
    return design


def _slot(key: Any, table: Array, right: Array, low: int, shift: int) -> Any:
    """Where the key is, or would go. The table has one spare slot at its end, always empty."""
    spare = np.uint64(table.size - 1)
    if shift == 0:
        return min(np.uint64(key) - np.uint64(low), spare)
    word = np.uint64(key)
    word = (word ^ (word >> np.uint64(32))) * np.uint64(SCRAMBLE)
    slot = ((word ^ (word >> np.uint64(29))) * np.uint64(SCRAMBLE)) >> np.uint64(shift)
    while table[slot] != 0 and right[np.uint64(table[slot] - 1)] != key:
        slot = (slot + np.uint64(1)) & (spare - np.uint64(1))
    return slot


def _chained(b: Array, right: Array, design: Array, following: Array) -> Array:
    """The table of each key's first position. `following` gets each position's next equal one."""
    table = np.zeros(design[0] + 1, np.uint32)
    low = design[1]
    shift = design[2]
    for j in range(right.size - 1, -1, -1):
        if not Given.floats or b[j] == b[j]:
            slot = _slot(right[j], table, right, low, shift)
            following[j] = table[slot]
            table[slot] = j + 1
    return table


def _looked_up(keys: Array, table: Array, right: Array, design: Array) -> Array:
    out = np.empty(keys.size, np.int64)
    low = design[1]
    shift = design[2]
    for n in range(keys.size):
        out[n] = np.int64(table[_slot(keys[n], table, right, low, shift)]) - 1
    return out


def first_matches(a: Array, b: Array) -> Any:
    right = _as_words(b)
    design = _design(right, a.size)
    table = _chained(b, right, design, np.empty(b.size, np.uint32))
    return _looked_up(_as_words(a), table, right, design), _looked_up(right, table, right, design)


def equal_pairs(a: Array, b: Array) -> Any:
    right = _as_words(b)
    design = _design(right, a.size)
    following = np.zeros(b.size, np.uint32)
    firsts = _looked_up(_as_words(a), _chained(b, right, design, following), right, design)
    total = np.int64(Given.size)
    if Given.size < 0:
        remaining = np.zeros(b.size + 1, np.uint32)  # by position plus one: equal keys from there
        for j in range(b.size, 0, -1):
            remaining[j] = remaining[following[j - 1]] + np.uint32(1)
        total = np.int64(0)
        for i in range(a.size):
            total += np.int64(remaining[np.uint64(firsts[i] + 1)])
    if total > Given.max_pairs:
        raise MemoryError(TOO_MANY_PAIRS)
    out = np.empty((2, total), np.int64)
    count = np.int64(0)
    for i in range(a.size):
        match = firsts[i]
        while match >= 0 and count < total:
            out[0, count] = i
            out[1, count] = match
            count += 1
            match = np.int64(following[np.uint64(match)]) - 1
    for padding in range(count, total):
        out[0, padding] = 0
        out[1, padding] = 0
    return out[0], out[1]
