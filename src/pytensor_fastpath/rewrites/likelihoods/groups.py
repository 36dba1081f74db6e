"""Finds identical rows in tables of data. Knows no graphs."""

from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np

from pytensor_fastpath.blocks import Array, row_blocks
from pytensor_fastpath.rewrites.likelihoods import costs

_LEAST_PADDED = 32
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class RowGroups(NamedTuple):
    """Rows by their values, in the order in which those first appear."""

    labels: Array  # of each row
    first: Array  # row of each group
    counts: Array

    def agree_on(self, table: Array) -> bool:
        bits = _bits(table)
        return all(
            np.array_equal(bits[self.first[self.labels[rows]]], bits[rows])
            for rows in row_blocks(*table.shape)
        )

    def sorted_rows(self) -> Array:
        """A stable `argsort` of the labels, as a counting sort."""
        order = np.empty(len(self.labels), np.min_scalar_type(len(self.labels)))
        free = self.counts.cumsum() - self.counts  # each group's next place
        for rows in row_blocks(len(order)):
            within = self.labels[rows].argsort(kind="stable")
            labels = self.labels[rows][within]
            ranks = np.arange(len(labels)) - labels.searchsorted(labels)
            order[free[labels] + ranks] = rows.start + within
            np.add.at(free, labels, 1)
        return order


def identical_rows(tables: Sequence[Array], length: int) -> RowGroups | None:
    """Equal bit for bit, so that -0.0 is not 0.0 and NaN is NaN. None if too few are to gain by."""
    if not tables:
        return RowGroups(np.broadcast_to(np.uint8(0), length), np.array([0]), np.array([length]))
    # Were a third of the rows repeats, this sample would hold about twenty.
    sample = np.random.default_rng(0).choice(length, min(8 * isqrt(length), length), replace=False)
    if len(_distinct(_hashes(tables, sample))) == len(sample):
        return None
    blocks = list(row_blocks(length, -(-sum(table.shape[1] for table in tables) // 16)))
    hashes = _distinct(np.concatenate([_distinct(_hashes(tables, rows)) for rows in blocks]))
    if costs.SAVING * len(hashes) > length:
        return None
    unseen = len(hashes)
    numbers = np.full(len(hashes), unseen, np.min_scalar_type(unseen))  # the label for each hash
    groups = RowGroups(np.empty(length, numbers.dtype), *np.zeros((2, len(hashes)), "int64"))
    seen = 0
    for rows in blocks:
        own, first, inverse, counts = np.unique(
            _hashes(tables, rows), return_index=True, return_inverse=True, return_counts=True
        )
        places = hashes.searchsorted(own)
        new = np.sort(first[numbers[places] == unseen])
        numbers[places[inverse[new]]] = np.arange(seen, seen + len(new))
        groups.first[seen : seen + len(new)] = rows.start + new
        groups.counts[numbers[places]] += counts
        groups.labels[rows] = numbers[places][inverse]
        seen += len(new)
    return groups if all(map(groups.agree_on, tables)) else None


def _distinct(hashes: Array) -> Array:
    """As `np.unique`, but it sorts in place."""
    hashes.sort()
    return hashes[np.r_[True, hashes[1:] != hashes[:-1]]]


def _bits(table: Array) -> Array:
    return table.view(f"u{table.itemsize}")


def _hashes(tables: Sequence[Array], rows: slice | Array) -> Array:
    hashes = np.zeros(len(tables[0][rows]), "uint64")
    for table in tables:
        for column in _bits(table[rows]).T:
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
