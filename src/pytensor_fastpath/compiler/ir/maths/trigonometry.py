"""Vector forms of `sin` and `cos`, which share all but their last steps."""

from math import factorial, pi

from pytensor_fastpath.compiler.ir.expressions import Expr, equal, muladd, select
from pytensor_fastpath.compiler.ir.maths.floats import (
    except_where,
    foreign,
    nearest_whole,
    polynomial,
)

# pi / 2 in four parts. The first three have exact products with a count of quarter turns,
_QUARTER = {
    "float64": (
        *(1.570796251296997, 7.549789415861596e-08),
        *(5.390302529957765e-15, 3.2820035428735005e-22),
    ),
    "float32": (1.5703125, 0.00048351287841796875, 3.1385570764541626e-07, 6.077100506506192e-11),
}
# once that count is split into a multiple of `_SPLIT` and a remainder.
_SPLIT = {"float64": 2.0**24, "float32": 2.0**11}
# Larger angles go to the C library.
_REDUCIBLE = {"float64": 2.0**40, "float32": 2.0**16}
_DEGREE = {"float64": 17, "float32": 10}


def _past_quarter_turns(x: Expr, whole: Expr) -> Expr:
    """x - whole * pi / 2"""
    *exact, last = _QUARTER[x.dtype]
    high = nearest_whole(whole, 1 / _SPLIT[x.dtype]) * _SPLIT[x.dtype]
    for part in exact:
        x = muladd(whole - high, -part, muladd(high, -part, x))
    return muladd(whole, -last, x)


def _taylor(square: Expr, first: int) -> Expr:
    degrees = range(first, _DEGREE[square.dtype] + 1, 2)
    return polynomial(square, [(-1) ** (n // 2) / factorial(n) for n in degrees])


def _sine(x: Expr, ahead: int, routine: str) -> Expr:
    """sin(x + ahead * pi / 2)"""
    whole = nearest_whole(x, 2 / pi)
    r = _past_quarter_turns(x, whole)
    sine = muladd(_taylor(r * r, 3), r * (r * r), r)
    cosine = muladd(muladd(_taylor(r * r, 4), r * r, -0.5), r * r, 1)
    turns = whole + ahead if ahead else whole
    quadrant = muladd(nearest_whole(turns, 0.25), -4, turns)  # from -2 to 2
    usual = select(equal(abs(quadrant), 1), cosine * quadrant, sine * (1 - abs(quadrant)))
    # So near a multiple of pi / 2, the last part of pi would decide the digits.
    is_near = abs(r) < abs(whole) * (16 * _QUARTER[x.dtype][-1])
    return except_where(is_near | (abs(x) > _REDUCIBLE[x.dtype]), foreign(routine, x), usual)


def sin(x: Expr) -> Expr:
    return select(equal(x, 0), x, _sine(x, 0, "sin"))


def cos(x: Expr) -> Expr:
    return _sine(x, 1, "cos")
