"""Checks a gradient by finite differences, since stock's may be wrong too."""

import numpy as np


def slope_error(function, point, gradients, rng):
    """The relative error of the slope along a random direction, at the step that suits best.

    A long step may cross a kink, and a short one is lost in rounding.
    """
    errors = []
    for step in (1e-6, 1e-4, 1e-8):
        ways = [rng.normal(size=np.shape(x)) for x in point]
        before, after = (
            function(*(np.asarray(x + h * way) for x, way in zip(point, ways, strict=True)))
            for h in (-step, step)
        )
        terms = np.concatenate([np.ravel(g * way) for g, way in zip(gradients, ways, strict=True)])
        error = abs((after - before) / (2 * step) - terms.sum()) / (1 + np.linalg.norm(terms))
        errors.append(np.nan_to_num(error, nan=np.inf))
        if error < 1e-6:
            break
    return min(errors)
