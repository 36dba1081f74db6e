"""Functions that are a few of the IR's own operations, with NumPy's meaning."""

from collections.abc import Callable
from math import inf
from operator import mul
from typing import TypeVar

from pytensor_fastpath.compiler.ir.expressions import (
    Expr,
    Op,
    apply,
    as_expr,
    cast,
    differs,
    equal,
    muladd,
    select,
)
from pytensor_fastpath.compiler.ir.maths.floats import except_where, foreign, named

_LARGEST_UNROLLED_POWER = 32
# These exponents take two roundings at most. Others must carry their rounding errors along.
_SHORT_POWERS = (-1, -0.5, 0.5, 1, 1.5, 2, 3)
_SQUARINGS = 12

T = TypeVar("T")
Compensated = tuple[Expr, Expr | None]  # a float and its rounding error


def sign(x: Expr) -> Expr:
    zero_or_nan = abs(x) if x.is_float else x
    return select(x > 0, as_expr(1, x.dtype), select(x < 0, -1, zero_or_nan))


def round_away(x: Expr) -> Expr:
    whole = apply(Op.TRUNC, x)
    return select(abs(x - whole) >= 0.5, whole + sign(x), whole)


def power(x: Expr, y: Expr) -> Expr:
    """Small whole exponents, and halves, are products and roots."""
    if (p := y.value) is None or not 0 < abs(p) <= _LARGEST_UNROLLED_POWER or 2 * p % 1:
        return named("general_pow", x, y)
    if p % 1:
        # A fractional power takes -0 as 0 and -inf as inf, unlike a root.
        x = select(equal(x, 0) | equal(x, -inf), abs(x), x)
    if p in _SHORT_POWERS:
        return _plain_power(x, p)
    # The base moves towards 1, so that the errors do not underflow where the result does not.
    is_small = abs(x) < 1
    x *= select(is_small, as_expr(4, x.dtype), 0.25)
    plain = _plain_power(x, p)
    precise, _ = _unrolled(x, p, lambda value, error: (value, error), _compensated_product)
    # At zeros and infinities the errors are NaN, or spoil the sign.
    result = apply(Op.COPYSIGN, select(abs(precise) > 0, precise, plain), plain)
    return result * select(is_small, as_expr(0.25**p, x.dtype), 4.0**p)


def _plain_power(x: Expr, p: float) -> Expr:
    return _unrolled(x, p, lambda value, _: value, mul)


def _unrolled(
    x: Expr, p: float, number: Callable[[Expr, Expr | None], T], times: Callable[[T, T], T]
) -> T:
    """No factor lies further from 1 than the result, so none leaves the range before it does."""

    def raised(base: T, n: int) -> T:
        if n == 1:
            return base
        half = raised(base, n // 2)
        return times(times(half, half), base) if n % 2 else times(half, half)

    if p > 0:
        root = number(apply(Op.SQRT, x), None)
        if p < 1:
            return root
        whole = raised(number(x, None), int(p))
        return times(whole, root) if p % 1 else whole
    if p % 1 == 0:
        inverse = 1 / x
        return raised(number(inverse, inverse * apply(Op.FMA, -x, inverse, 1)), int(-p))
    # One Newton step gives the rounding error of 1 / sqrt(x).
    inverse = 1 / apply(Op.SQRT, x)
    rounded = x * inverse
    lost = apply(Op.FMA, x, inverse, -rounded)
    residual = muladd(-lost, inverse, apply(Op.FMA, -rounded, inverse, 1))
    return raised(number(inverse, 0.5 * inverse * residual), int(-2 * p))


def _compensated_product(left: Compensated, right: Compensated) -> Compensated:
    (a, a_error), (b, b_error) = left, right
    if a_error is None:  # then neither has one
        return a * b, apply(Op.FMA, a, b, -(a * b))
    carried = a_error * b if b_error is None else muladd(a, b_error, a_error * b)
    product = apply(Op.FMA, a, b, carried)
    return product, apply(Op.FMA, a, b, -product) + carried


def power_by_squaring(x: Expr, y: Expr) -> Expr:
    """For exponents of an integer dtype, as on stock's Numba backend. The error grows with y."""
    is_large = abs(y) >= 2**_SQUARINGS
    bits, square, product = cast(select(is_large, 0, abs(y)), "int32"), x, as_expr(1, x.dtype)
    for n in range(_SQUARINGS):
        product, square = (
            select(differs(bits & 2**n, 0), product * square, product),
            square * square,
        )
    return except_where(is_large, foreign("pow", x, y), except_where(y < 0, 1 / product, product))


def _falls_short(rest: Expr, divisor: Expr) -> Expr:
    return differs(rest, 0) & ((rest < 0) ^ (divisor < 0))


def remainder(a: Expr, b: Expr) -> Expr:
    """Python's `a % b`. An integer `b` must not be 0 or -1, as for `floor_divide`."""
    rest = apply(Op.REMAINDER, a, b)
    return select(_falls_short(rest, b), rest + b, rest)


def floor_divide(a: Expr, b: Expr) -> Expr:
    return select(_falls_short(apply(Op.REMAINDER, a, b), b), a / b - 1, a / b)
