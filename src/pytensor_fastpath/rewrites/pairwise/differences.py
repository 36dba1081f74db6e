"""Recovers two sets of points from the rounded differences between them, with NumPy alone.

The origin is lost, and a shifted point needs more digits than a float has. So each is returned as a
sum of two, for which `(high[:, None] - high') + (low[:, None] - low')` rounds just once.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
# A bound on the relaxation below, which takes under ten rounds for points drawn at random.
_MAX_ROUNDS = 50
_CORNER = (slice(8), slice(8))


class Points(NamedTuple):
    row_highs: Array
    column_highs: Array
    row_lows: Array
    column_lows: Array

    def differences(self) -> Array:
        highs = self.row_highs[:, None] - self.column_highs
        return highs + (self.row_lows[:, None] - self.column_lows)


def find_points(array: Array, factor: float = 1) -> tuple[Points, str | None] | None:
    """The points, if the array is bitwise `factor` times `x[:, None] - y` or its "abs" or "sqr"."""
    if array.dtype != "float64":
        return None
    candidates: dict[str | None, tuple[Callable[[Array], Iterator[Array]], Any]] = {
        None: (lambda layer: iter([layer]), np.positive),
        "abs": (_with_signs, np.abs),
        "sqr": (lambda layer: _with_signs(np.sqrt(layer)), np.square),
    }
    with np.errstate(all="ignore"):
        for name, (guesses, function) in candidates.items():
            # Most other arrays fail in a corner, which costs nothing to try.
            if _by_feature(array[_CORNER] / factor, guesses, function) and (
                points := _by_feature(array / factor, guesses, function)
            ):
                return points, name
    return None


def _by_feature(
    array: Array, guesses: Callable[[Array], Iterator[Array]], function: Any
) -> Points | None:
    per_feature = []
    for layer in map(np.ascontiguousarray, np.moveaxis(array, 2, 0)):
        points = next(filter(None, map(_on_a_line, guesses(layer))), None)
        if points is None or not np.array_equal(function(points.differences()), layer):
            return None
        per_feature.append(points)
    return Points(*(np.stack(part, -1) for part in zip(*per_feature, strict=True)))


def _with_signs(distances: Array) -> Iterator[Array]:
    """Two guesses at the differences. Each point is placed by its distances from two others."""

    def placed(origin: Any, radii: Array, other: Any, to_other: Array) -> Array:
        sides = origin + np.stack([-radii, radii])
        return abs(abs(sides - other) - to_other).argmin(0).choose(sides)

    last_row, first_column = np.unravel_index(distances.argmax(), distances.shape)
    radii = distances[:, first_column]
    near = radii.argmin()
    for place in (radii[near], -radii[near]):
        columns = placed(radii[last_row], distances[last_row], place, distances[near])
        rows = placed(0, radii, columns.max(), distances[:, columns.argmax()])
        yield np.copysign(distances, rows[:, None] - columns)


def _on_a_line(matrix: Array) -> Points | None:
    """Each entry bounds a difference of the low parts, which Bellman and Ford's method solves."""
    step = np.spacing(4 * abs(matrix).max())
    rows, columns = (np.rint(x / step) * step for x in (matrix[:, 0], matrix[0, 0] - matrix[0]))
    rest = matrix - (rows[:, None] - columns)
    if not abs(rest).max() <= 4 * step:
        return None
    # In these units all that follows is exact. A tie rounds to an even entry, never to an odd one.
    unit = max(step * 2.0**-45, np.finfo("float64").smallest_subnormal)
    rest, is_odd = rest / unit, matrix.view("int64") & 1
    most = rest + np.floor((np.nextafter(matrix, np.inf) - matrix) / unit / 2) - is_odd
    least = rest - np.floor((matrix - np.nextafter(matrix, -np.inf)) / unit / 2) + is_odd
    column_lows = np.zeros(len(columns))
    for _ in range(_MAX_ROUNDS):
        row_lows = (column_lows + most).min(1)
        limits = (row_lows[:, None] - least).min(0)
        if (column_lows <= limits).all():
            return Points(rows, columns, row_lows * unit, column_lows * unit)
        column_lows = np.minimum(column_lows, limits)
    return None
