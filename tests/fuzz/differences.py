"""Checks a gradient by finite differences, since stock's may be wrong too."""

from collections import Counter

import numpy as np

from tests.fuzz.oracle import disagreeing

ENTRIES = 8  # of one gradient, as each takes calls of its own
# Two estimates differ by their errors, both from the curvature and from rounding.
STEPS = (1e-5, 1.7e-5, 0.6e-5, 0.23e-5)


def _slope(function, point, place, step):
    """The central difference, and how far one rounding of the function's value moves it."""
    n, entry = place
    step *= max(1, abs(point[n].flat[entry]))
    sides = []
    for shift in (step, -step):
        moved = point[n].copy("K")
        moved.flat[entry] += shift
        sides.append(float(function(*point[:n], moved, *point[n + 1 :])))
    return (sides[0] - sides[1]) / (2 * step), np.spacing(abs(sides[0])) / step


def _estimates(function, point, place):
    """The first is the slope to compare with, and all are about as right as it."""
    slope, rounding = _slope(function, point, place, STEPS[0])
    yield from ([np.array(slope + shift)] for shift in (0, rounding, 0))
    for step in STEPS[1:]:
        yield [np.array(_slope(function, point, place, step)[0])]


def slope_difference(function, point, gradients, rng):
    """Why a few random entries of the gradients are not the function's slopes. None if they are."""
    point = [np.asarray(x) for x in point]
    sizes = np.array([x.size for x in point])
    arrays = rng.choice(np.flatnonzero(sizes), ENTRIES) if sizes.any() else []
    for n, count in Counter(arrays).items():
        for entry in rng.permutation(sizes[n])[:count]:
            got = np.array(np.asarray(gradients[n]).flat[entry])
            [slope] = next(estimates := _estimates(function, point, (n, entry)))
            if np.isfinite(slope) and disagreeing([got], [slope], estimates)[0]:
                return f"gradient {n}[{entry}] is {got}, but the slope is {slope}"
    return None
