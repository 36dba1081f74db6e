"""A vector form of Hurwitz's zeta function, from which the derivatives of digamma follow."""

from math import factorial, inf, nan

from pytensor_fastpath.compiler.ir.expressions import Expr, Op, apply, constant, equal, select
from pytensor_fastpath.compiler.ir.maths.arithmetic import power
from pytensor_fastpath.compiler.ir.maths.floats import except_where, foreign, named, polynomial

_SUMMED_TERMS = 9
# The Bernoulli numbers B2, B4 and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)


def zeta_of_positive(s: Expr, x: Expr) -> Expr:
    """The sum of (x + k) ** -s over all k from 0. Euler and Maclaurin's formula gives its tail."""
    inverse, rising, coefficients = 1 / (x + _SUMMED_TERMS), s, []
    for n, number in enumerate(_BERNOULLI, 1):
        coefficients.append(rising * (number / factorial(2 * n)))
        rising *= (s + (2 * n - 1)) * (s + 2 * n)
    corrections = inverse * (0.5 + inverse * polynomial(inverse * inverse, coefficients))
    scale = power(inverse, s - 1)
    total = select(equal(scale, 0), 0, scale * (1 / (s - 1) + corrections))
    for k in reversed(range(_SUMMED_TERMS)):
        total += power(1 / (x + k), s)
    return total


def zeta(s: Expr, x: Expr) -> Expr:
    """For a negative x, the terms with a negative base are the difference of two such sums."""
    above, below = x - apply(Op.FLOOR, x), apply(Op.CEIL, x) - x
    sums = [named("zeta_of_positive", s, start) for start in (above, below, 1 - x)]
    reflected = sums[0] + foreign("pow", constant(-1, x.dtype), s) * (sums[1] - sums[2])
    is_pole = equal(apply(Op.FLOOR, x), x)
    result = except_where(x <= 0, select(is_pole, inf, reflected), zeta_of_positive(s, x))
    return select(s > 1, result, select(equal(s, 1), constant(inf, x.dtype), nan))


def trigamma(x: Expr) -> Expr:
    return zeta(constant(2, x.dtype), x)
