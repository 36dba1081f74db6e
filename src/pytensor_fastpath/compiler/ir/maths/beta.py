"""A vector form of the regularised incomplete beta function, in float64."""

from functools import cache

from pytensor_fastpath.compiler.ir.expressions import Expr, constant, select, variable
from pytensor_fastpath.compiler.ir.iterations import Iteration
from pytensor_fastpath.compiler.ir.maths.floats import except_where, foreign, named

# Beyond these parameters, the logarithms in the leading factor or the complement lose digits.
_LEAST, _LARGEST_SUM = 0.25, 200
_MOST_TERMS = 300


@cache
def _continued_fraction() -> Iteration:
    """DiDonato and Morris's fraction, by Lentz's method. `gap` is (mean - x) * (a + b)."""
    names = ("value", "m", "c", "d", "a", "b", "x", "gap")
    value, m, c, d, a, b, x, gap = numbers = [variable(name, "float64") for name in names]
    inverse = 1 / (a + 2 * m - 1)
    shared = m * (b - m) * x * inverse
    numerator = (a + m - 1) * (a + b + m - 1) * x * inverse * shared
    denominator = m + shared + (a + m) * (gap + 1 + m * (2 - x)) / (a + 2 * m + 1)
    next_c, next_d = denominator + numerator / c, 1 / (denominator + numerator * d)
    ratio = next_c * next_d
    goes_on = (abs(ratio - 1) > 2.0**-51) & (m < _MOST_TERMS)
    updates = [goes_on, value * ratio, m + 1, next_c, next_d]
    return Iteration([variable("goes_on", "bool"), *numbers], updates)


def betainc(a: Expr, b: Expr, x: Expr) -> Expr:
    """Above the mean, this computes 1 - betainc(b, a, 1 - x). SciPy takes all unusual cases."""
    is_usual = (a >= _LEAST) & (b >= _LEAST) & (a + b <= _LARGEST_SUM) & (x > 0) & (x < 1)
    gap = a * (1 - x) - b * x
    is_mirrored = gap < 0
    p, q, y = (select(is_mirrored, *pair) for pair in ((b, a), (a, b), (1 - x, x)))
    first, zero = p * (abs(gap) + 1) / (p + 1), constant(0, "float64")
    operands = is_usual, first, zero + 1, first, zero, p, q, y, abs(gap)
    _, fraction, terms, *_ = (final(*operands) for final in _continued_fraction().results)
    log_beta = named("lgamma", a) + named("lgamma", b) - named("lgamma", a + b)
    tail = named("exp", a * named("log", x) + b * named("log1p", -x) - log_beta) / fraction
    is_rare = ~is_usual | (terms >= _MOST_TERMS)
    return except_where(
        is_rare, foreign("scipy.betainc", a, b, x), select(is_mirrored, 1 - tail, tail)
    )
