"""SciPy's splines of one variable, which PyMC's `Interpolated` wraps in an Op."""

from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.extra_ops import SearchsortedOp

from pytensor_fastpath.compiler.frontend.dispatch import translates, translation_of
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_supported
from pytensor_fastpath.compiler.ir.tensors import (
    Value,
    add,
    compare,
    div,
    elementwise,
    mul,
    select,
    sub,
)

# SciPy's codes for what a spline gives beyond its ends. With 0, its outer pieces go on.
_ZERO, _RAISE, _CONSTANT = 1, 2, 3


def interval_of(x: Value, bounds: Value, side: str) -> Value:
    """`np.searchsorted(bounds, x, side)`"""
    search: Any = translation_of(op := SearchsortedOp(side=side))
    return search(None, op, bounds, x)


@translates("pymc.distributions.dist_math.SplineWrapper")
def _spline(node: Apply, op: Any, x: Value) -> Value:
    """By de Boor's algorithm, whose weighted means cannot take a density below zero."""
    spline, x = op.spline, v.cast(x, "float64")
    is_known = type(spline).__module__.startswith("scipy.") and hasattr(spline, "get_coeffs")
    require_supported(is_known and hasattr(spline, "ext"), "it holds another kind of spline")
    ends, coefficients = spline.get_knots(), spline.get_coeffs()
    degree, (first, last) = len(coefficients) - len(ends) + 1, map(float, ends[[0, -1]])
    knots = np.pad(ends, degree, mode="edge")
    is_outside = elementwise("or", compare("lt", x, first), compare("lt", last, x))
    if spline.ext == _CONSTANT:
        x = elementwise("clip", x, first, last)
    piece = interval_of(x, v.constant(ends[1:-1]), "right")

    def entry(table: Any, offset: int) -> Value:
        return v.gather(v.constant(table[offset : offset + len(ends) - 1]), [piece])

    means = [entry(coefficients, n) for n in range(degree + 1)]
    for level in range(1, degree + 1):
        for n in range(degree, level - 1, -1):
            low, high = entry(knots, n), entry(knots, n + 1 + degree - level)
            weights = (div(part, sub(high, low)) for part in (sub(high, x), sub(x, low)))
            means[n] = add(*map(mul, weights, means[n - 1 : n + 1]))
    value = select(is_outside, 0, means[-1]) if spline.ext == _ZERO else means[-1]
    if spline.ext == _RAISE:
        is_inside = elementwise("not", is_outside)
        value = v.require(value, is_inside, ValueError, "Found x value not in the domain")
    return v.cast(value, node.outputs[0].dtype)
