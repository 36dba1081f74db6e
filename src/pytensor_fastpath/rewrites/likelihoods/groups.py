"""Finds identical rows in tables of data. NumPy alone."""

from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple

import numpy as np

from pytensor_fastpath.blocks import Array, row_blocks
from pytensor_fastpath.rewrites.likelihoods import costs

_LEAST_PADDED = 32
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class RowGroups(NamedTuple):
    """Groups of identical rows, numbered in the order of their first appearance."""

    labels: Array  # each row's group
    first: Array  # each group's first row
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
        next_places = self.counts.cumsum() - self.counts
        for rows in row_blocks(len(order)):
            block_order = self.labels[rows].argsort(kind="stable")
            labels = self.labels[rows][block_order]
            ranks = np.arange(len(labels)) - labels.searchsorted(labels)
            order[next_places[labels] + ranks] = rows.start + block_order
            np.add.at(next_places, labels, 1)
        return order


def identical_rows(tables: Sequence[Array], length: int) -> RowGroups | None:
    """Compares bits, so -0.0 differs from 0.0 and NaN equals NaN. None if too few rows repeat."""
    if not tables:
        return RowGroups(np.broadcast_to(np.uint8(0), length), np.array([0]), np.array([length]))
    # If a third of the rows were repeats, this sample would hold about twenty repeats.
    sample = np.random.default_rng(0).choice(length, min(8 * isqrt(length), length), replace=False)
    if len(_distinct(_hashes(tables, sample))) == len(sample):
        return None
    blocks = list(row_blocks(length, -(-sum(table.shape[1] for table in tables) // 16)))
    hashes = _distinct(np.concatenate([_distinct(_hashes(tables, rows)) for rows in blocks]))
    if costs.SAVING * len(hashes) > length:
        return None
    unseen = len(hashes)
    label_of_hash = np.full(len(hashes), unseen, np.min_scalar_type(unseen))
    groups = RowGroups(np.empty(length, label_of_hash.dtype), *np.zeros((2, len(hashes)), "int64"))
    seen = 0
    for rows in blocks:
        block_hashes, first, inverse, counts = np.unique(
            _hashes(tables, rows), return_index=True, return_inverse=True, return_counts=True
        )
        places = hashes.searchsorted(block_hashes)
        new_rows = np.sort(first[label_of_hash[places] == unseen])
        label_of_hash[places[inverse[new_rows]]] = np.arange(seen, seen + len(new_rows))
        groups.first[seen : seen + len(new_rows)] = rows.start + new_rows
        groups.counts[label_of_hash[places]] += counts
        groups.labels[rows] = label_of_hash[places][inverse]
        seen += len(new_rows)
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
    """Rounds a length up, so that a refit on similar data finds its code in the cache."""
    step = max(_LEAST_PADDED, 1 << max(length.bit_length() - 4, 0))
    return -(-length // step) * step


def padded(weights: Array) -> tuple[Array, Array]:
    """Repeats row numbers up to `padded_length`, and splits each weight among the copies.

    No weight is zero, as that would turn an infinite term into NaN.
    """
    rows = np.arange(padded_length(len(weights))) % len(weights)
    return rows, (weights / np.bincount(rows))[rows]
