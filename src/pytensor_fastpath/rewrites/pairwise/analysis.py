"""Finds masks and gaps in constant arrays, with NumPy alone."""

from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

from pytensor_fastpath.rewrites.pairwise import costs

Array = np.ndarray[Any, Any]


def runs_of_index(index: list[Array], shape: tuple[int, ...]) -> Array | None:
    """Each row's range of columns, for an index like `triu_indices` that takes enough pairs."""
    if len(index) == 1 and index[0].dtype == bool and index[0].shape == shape:
        index = list(index[0].nonzero())
    if len(index) != 2 or any(x.ndim != 1 or x.dtype == bool or x.size < 2 for x in index):
        return None
    rows, columns = index
    if rows.size < costs.MIN_INDEXED_SHARE * shape[0] * shape[1]:
        return None
    if rows.shape != columns.shape or min(rows.min(), columns.min()) < 0:
        return None
    rows, columns = rows.astype("int64"), columns.astype("int64")
    if rows.max() >= shape[0] or columns.max() >= shape[1]:
        return None
    if not ((np.diff(rows) > 0) | ((np.diff(rows) == 0) & (np.diff(columns) == 1))).all():
        return None
    counts = np.bincount(rows, minlength=shape[0])
    starts = np.where(counts, columns[np.minimum(counts.cumsum() - counts, rows.size - 1)], 0)
    return np.c_[starts, starts + counts]


def two_values(matrix: Array) -> tuple[Any, Any] | None:
    """The least and the largest entry, if the matrix holds no other number."""
    if len(np.unique(matrix[[0, -1]])) > 2:
        return None
    low, high = matrix.min(), matrix.max()
    return (low, high) if ((matrix == low) | (matrix == high)).all() else None


def find_gaps(matrix: Array) -> tuple[Array, Array, bool] | None:
    """Vectors a and b for which the matrix is `a[:, None] - b` to the last bit, or its magnitude.

    The last result says whether it is the magnitude.
    """
    if matrix.dtype.kind != "f" or not np.isfinite(matrix[[0, -1]]).all():
        return None
    one_set = matrix.shape[0] == matrix.shape[1] and not matrix.diagonal().any()
    absolute = bool(one_set and (matrix[0] == matrix[:, 0]).all())
    with np.errstate(all="ignore"):
        if one_set and np.isfinite(matrix[:, 0]).all():
            # Only points on a line have these distances, and one end is farthest from any of them.
            origin = matrix[:, matrix[:, 0].argmax() if absolute else 0]
            if not _reproduces(matrix[:2], origin[:2], origin, absolute, 1e-5):
                return None
            candidates = [(points, points) for points in _points_on_a_line(matrix, origin)]
        else:
            candidates = [(matrix[:, 0], matrix[0, 0] - matrix[0])]
        for a, b in candidates:
            if _reproduces(matrix[-1:], a[-1:], b, absolute) and _reproduces(
                matrix, a, b, absolute
            ):
                return a, b, absolute
    return None


def _reproduces(matrix: Array, a: Array, b: Array, absolute: bool, slack: float = 0) -> bool:
    gaps = abs(a[:, None] - b) if absolute else a[:, None] - b
    return bool(abs(gaps - matrix).max() <= slack * abs(matrix).max())


def _points_on_a_line(matrix: Array, places: Array) -> list[Array]:
    """Guesses at the points, up to a shift.

    Neighbours' gaps are mostly exact, and so are their sums as fractions. A shift that puts zero
    near its true place, at either end or where the gaps have the finest digits, leaves them floats.
    """
    order = np.argsort(places, kind="stable")
    steps = abs(matrix[order[1:], order[:-1]])
    if not np.isfinite(steps).all():
        return []
    sums = list(accumulate(map(Fraction, steps.tolist()), initial=Fraction(0)))
    finest = max(range(len(steps)), key=lambda n: Fraction(float(steps[n])).denominator)
    guesses = []
    for zero in (sums[0], sums[-1], sums[finest]):
        farthest = max(sums[0] - zero, sums[-1] - zero, key=abs)
        shift = Fraction(float(matrix.dtype.type(farthest))) - farthest - zero
        points = np.empty(len(order), matrix.dtype)
        points[order] = [float(total + shift) for total in sums]
        guesses.append(points)
    return guesses
