"""Finds identical rows in tables of data. Knows no graphs."""

from collections.abc import Sequence
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]

_LEAST_PADDED = 32
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class Groups(NamedTuple):
    """Rows by their values, in the order in which those first appear."""

    labels: Array  # of each row
    first: Array  # row of each group
    counts: Array

    def agree_on(self, table: Array) -> bool:
        bits = _bits(table)
        return np.array_equal(bits[self.first][self.labels], bits)


def identical_rows(tables: Sequence[Array], length: int) -> Groups | None:
    """Equal bit for bit, so that -0.0 is not 0.0 and NaN is NaN. None if hardly any are."""
    # Were a third of the rows repeats, this sample would hold about twenty.
    sample = np.random.default_rng(0).choice(length, min(8 * isqrt(length), length), replace=False)
    if len(np.unique(_hashes([table[sample] for table in tables], len(sample)))) == len(sample):
        return None
    _, first, labels = np.unique(_hashes(tables, length), return_index=True, return_inverse=True)
    order = first.argsort()
    labels = order.argsort()[labels]
    groups = Groups(labels, first[order], np.bincount(labels))
    return groups if all(map(groups.agree_on, tables)) else None


def _bits(table: Array) -> Array:
    return table.view(f"u{table.itemsize}")


def _hashes(tables: Sequence[Array], length: int) -> Array:
    hashes = np.zeros(length, "uint64")
    for table in tables:
        for column in _bits(table).T:
            hashes ^= column
            for _ in range(2):  # floats differ in their high bits, labels in their low ones
                hashes ^= hashes >> np.uint64(32)
                hashes *= _ODD
    return hashes


def padded_length(length: int) -> int:
    """Rounded up, so that a refit on similar data finds its compiled code in the cache."""
    step = max(_LEAST_PADDED, 1 << max(length.bit_length() - 4, 0))
    return -(-length // step) * step


def padded(weights: Array) -> tuple[Array, Array]:
    """Row numbers up to `padded_length`, and their weights: a row and its copies share its own.

    No weight is zero, as that would turn an infinite term into NaN.
    """
    rows = np.arange(padded_length(len(weights))) % len(weights)
    return rows, (weights / np.bincount(rows))[rows]
