"""Gauss's hypergeometric series and its derivatives, in float64. Each term takes one division."""

from functools import cache

from pytensor_fastpath.compiler.ir.expressions import (
    Expr,
    constant,
    differs,
    maximum,
    minimum,
    select,
    variable,
)
from pytensor_fastpath.compiler.ir.iterations import Iteration
from pytensor_fastpath.compiler.ir.maths.floats import except_where, foreign

# Beyond these arguments the series is slow or cancels, and SciPy transforms it.
_LEAST_ARGUMENT, _LARGEST_ARGUMENT, _MOST_TERMS = -0.5, 0.9, 1000
# A sum that is this many times smaller than its terms has lost too many digits.
_MOST_CANCELLATION = 64
# Stock's series for the derivatives ends after this many terms, once they are this small.
_LEAST_TERMS, _NEGLIGIBLE = 10, 1e-14


def _variables(names: str) -> list[Expr]:
    return [variable(name, "float64") for name in names.split()]


@cache
def _series() -> Iteration:
    total, sizes, term, k, a, b, c, z = numbers = _variables("total sizes term k a b c z")
    below = (c + k) * (k + 1)
    next_term = term * ((a + k) * (b + k) * z / below)
    # Both (a + k) / (c + k) and (b + k) / (k + 1) move towards 1, which bounds all later ratios.
    shrinks = abs(z) * maximum(a + k, c + k) * maximum(b + k, k + 1) <= 0.95 * below
    has_ended = shrinks & (abs(next_term) <= 2.0**-56 * sizes)
    updates = [total + next_term, sizes + abs(next_term), next_term, k + 1]
    goes_on = ~has_ended & (k < _MOST_TERMS)
    return Iteration([variable("goes_on", "bool"), *numbers], [goes_on, *updates])


def hyp2f1(a: Expr, b: Expr, c: Expr, z: Expr) -> Expr:
    """The power series, for positive parameters. SciPy takes all unusual cases."""
    is_usual = (a > 0) & (b > 0) & (c > 0) & (z >= _LEAST_ARGUMENT) & (z <= _LARGEST_ARGUMENT)
    one, zero = constant(1, "float64"), constant(0, "float64")
    operands = is_usual, one, one, one, zero, maximum(a, b), minimum(a, b), c, z
    _, total, sizes, _, terms = (final(*operands) for final in _series().results)
    is_accurate = (terms < _MOST_TERMS) & (sizes / abs(total) <= _MOST_CANCELLATION)
    is_rare = ~(is_usual & is_accurate)
    # SciPy is called for every lane, and returns at once for an argument of zero.
    return except_where(is_rare, foreign("scipy.hyp2f1", a, b, c, select(is_rare, z, 0)), total)


@cache
def derivatives(parameters: str) -> Iteration:
    """The series for the derivatives by some of "abc". It ends where stock's does.

    The state is: whether to go on, each derivative, each one's latest term, the latest term of the
    function itself, and the number of terms. The invariants are a, b, c, z and the most terms.
    """
    totals, slopes = _variables(" ".join(parameters)), _variables(" ".join(parameters))
    term, k, a, b, c, z, most = numbers = _variables("term k a b c z most")
    inverse = 1 / ((c + k) * (k + 1))
    ratio = (a + k) * (b + k) * inverse * z
    ratio_slopes = {
        "a": (b + k) * inverse * z,
        "b": (a + k) * inverse * z,
        "c": -ratio * (k + 1) * inverse,
    }
    next_slopes = [
        ratio * slope + ratio_slopes[name] * term
        for name, slope in zip(parameters, slopes, strict=True)
    ]
    has_more = differs((a + k) * (b + k), 0)
    next_totals = [select(has_more, x + y, x) for x, y in zip(totals, next_slopes, strict=True)]
    matters = k < _LEAST_TERMS
    for slope in next_slopes:
        matters |= abs(slope) > _NEGLIGIBLE
    updates = [has_more & matters & (k + 1 < most), *next_totals, *next_slopes, term * ratio, k + 1]
    return Iteration([variable("goes_on", "bool"), *totals, *slopes, *numbers], updates)
