"""Functions that are a few of the IR's own operations, with NumPy's meaning."""

from math import inf

from pytensor_fastpath.loopir.expressions import (
    Expr,
    Op,
    apply,
    as_expr,
    cast,
    differs,
    equal,
    select,
)
from pytensor_fastpath.loopir.maths.floats import except_where, foreign, named

_LARGEST_UNROLLED_POWER = 16
_SQUARINGS = 12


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
        return _whole_power(apply(Op.SQRT, x), int(2 * p))
    return _whole_power(x, int(p))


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


def _whole_power(x: Expr, p: int) -> Expr:
    if p < 0:
        return _whole_power(1 / x, -p)
    if p == 1:
        return x
    half = _whole_power(x, p // 2)
    return half * half * x if p % 2 else half * half


def _falls_short(rest: Expr, divisor: Expr) -> Expr:
    return differs(rest, 0) & ((rest < 0) ^ (divisor < 0))


def remainder(a: Expr, b: Expr) -> Expr:
    """Of integers, b must be positive, as it must for `floor_divide`."""
    rest = apply(Op.REMAINDER, a, b)
    return select(_falls_short(rest, b), rest + b, rest)


def floor_divide(a: Expr, b: Expr) -> Expr:
    return select(_falls_short(apply(Op.REMAINDER, a, b), b), a / b - 1, a / b)
