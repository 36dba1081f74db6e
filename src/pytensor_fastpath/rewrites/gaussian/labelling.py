"""Labels a triangle's entries, alike wherever some constant matrices all agree. NumPy alone."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pytensor_fastpath.blocks import Array


class Labelling(NamedTuple):
    labels: Array  # symmetric, and numbered in the order of the lower triangle's columns
    first: Array  # each label's first place in `triangle`
    is_toeplitz: bool  # if so, entry (i, j) has the label abs(i - j)


def triangle(n: int) -> tuple[Array, Array]:
    """The rows and columns of the lower triangle, column by column."""
    columns, rows = np.triu_indices(n)
    return rows, columns


def labelled(keys: Iterable[Array], n: int, tolerant: bool, limit: float) -> Labelling | None:
    """Each key has a value for each place in `triangle(n)`. None if it takes over `limit` labels.

    If `tolerant`, distances agree if they differ only by the rounding of a grid's points.
    """
    rows, columns = triangle(n)
    lags = rows - columns
    entry_labels = np.zeros(len(rows), "int64")
    for key in keys:
        if tolerant and _is_function_of_lag(key, lags, n):
            levels, by_lag = _levels(key[:n], n, tolerant)
            codes = by_lag[lags]
        else:
            levels, codes = _levels(key, n, tolerant)
        values, entry_labels = np.unique(entry_labels * levels + codes, return_inverse=True)
        if len(values) > max(limit, n):
            return None
    if is_toeplitz := bool((entry_labels == entry_labels[lags]).all()):
        entry_labels, first = lags, np.arange(n)
    else:
        first = np.unique(entry_labels, return_index=True)[1]
        entry_labels, first = np.argsort(np.argsort(first))[entry_labels], np.sort(first)
    labels = np.empty((n, n), "uint16" if len(first) <= 2**16 else "uint32")
    labels[rows, columns] = labels[columns, rows] = entry_labels
    return Labelling(labels, first, is_toeplitz)


def _is_function_of_lag(key: Array, lags: Array, n: int) -> bool:
    """Whether each diagonal is constant, but for the rounding of the points of an even grid.

    Rounding moves a distance by n ulps of the grid's step. So it moves a smooth function of the
    distance, such as a periodic kernel's sine, by n ulps of its change from one lag to the next.
    """
    if key.dtype != "float64" or not np.isfinite(key).all():
        return False
    column = key[:n]
    before, after = np.r_[column[0], column[:-1]], np.r_[column[1:], column[-1]]
    # A large step may be a jump, so the entry's size bounds the slack too, except at a root.
    is_root = np.sign(before) * np.sign(after) < 0
    sizes = np.maximum(abs(column), is_root * np.minimum(abs(before), abs(after)))
    eps = np.finfo("float64").eps
    with np.errstate(over="ignore"):
        steps = np.maximum(abs(column - before), abs(after - column))
        slack = 8 * n * eps * np.minimum(steps, sizes) + 4 * eps * abs(column)
        return bool((abs(key - column[lags]) <= slack[lags]).all())


def _levels(key: Array, n: int, tolerant: bool) -> tuple[int, Array]:
    """The number of distinct values in `key`, and the rank of each entry among them."""
    values, codes = np.unique(key, return_inverse=True)
    if not tolerant or key.dtype != "float64" or not np.isfinite(values).all():
        return len(values), codes
    # A rounded point moves a distance by an ulp of the grid's extent: up to n ulps of its own.
    sizes = abs(values)
    slack = np.finfo("float64").eps * np.minimum(8 * n * sizes, 16 * sizes.max())
    with np.errstate(over="ignore"):
        starts = np.r_[True, np.diff(values) > slack[1:]]
    groups = starts.cumsum() - 1
    # Close values may form a chain that is wider than the slack. Its values are not merged.
    too_wide = np.bincount(groups, values - values[starts][groups] > slack) > 0
    groups = (starts | too_wide[groups]).cumsum() - 1
    return groups[-1] + 1, groups[codes]
