"""Vector forms of `exp`, `log`, `pow` and their relatives."""

from math import e as euler
from math import inf, log2, nan, sqrt

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    Expr,
    Op,
    apply,
    as_expr,
    bitcast,
    equal,
    muladd,
    select,
)
from pytensor_fastpath.compiler.ir.maths.floats import (
    FORMATS,
    except_where,
    foreign,
    named,
    nearest_whole,
    polynomial,
    power_of_two,
)

# (exp(r) - 1 - r) / r**2. For float64 it is interpolated at ten Chebyshev nodes.
_EXPM1 = {
    "float64": (
        *(0.5000000000000001, 0.16666666666666669, 0.041666666666624136, 0.008333333333330063),
        *(0.001388888891720967, 0.00019841269863050506, 2.4801521302241082e-05),
        *(2.7557268464831627e-06, 2.7620085455018414e-07, 2.510038319586702e-08),
    ),
    "float32": (1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040),
}
# (2 atanh(s) / s - 2) / s**2, in powers of s**2.
_ATANH = {
    "float64": (
        *(0.666666666666667, 0.39999999999899505, 0.28571428625975487, 0.2222221113479508),
        *(0.18182889125261723, 0.15331721600556042, 0.14616449685043406),
    ),
    "float32": (2 / 3, 2 / 5, 2 / 7, 2 / 9, 2 / 11),
}
# The error of `power` grows with its exponent, so larger ones go to the C library.
_LARGEST_EXPONENT = 12


def _expm1_of_rest(x: Expr, whole: Expr, correction: Expr | None = None) -> Expr:
    """exp(r) - 1, for r = x - whole * log(2), which is at most log(2) / 2 in size."""
    high, low = FORMATS[x.dtype].ln2
    r = muladd(whole, -high, x)
    r = muladd(whole, -low, r) if correction is None else r + muladd(whole, -low, correction)
    return muladd(polynomial(r, _EXPM1[x.dtype]), r * r, r)


def _exp_in_parts(x: Expr, correction: Expr | None = None) -> tuple[Expr, Expr]:
    """`rest` and `scale`, for exp(x) = (1 + rest) * scale."""
    whole = nearest_whole(x, log2(euler))
    return _expm1_of_rest(x, whole, correction), power_of_two(whole)


def _is_extreme(x: Expr) -> Expr:
    return abs(x) > FORMATS[x.dtype].ordinary


def exp_of_any(x: Expr) -> Expr:
    form = FORMATS[x.dtype]
    vanishes = x < form.underflow  # set aside: an underflowing product is slow on some machines
    bounded = select(vanishes, 0, select(x > form.overflow, form.overflow, x))
    whole = nearest_whole(bounded, log2(euler))
    # 2**whole is split in two factors, as one cannot be subnormal or reach the largest floats.
    half = nearest_whole(whole, 0.5)
    scaled = (_expm1_of_rest(bounded, whole) + 1) * power_of_two(half)
    return select(vanishes, 0, scaled * power_of_two(whole - half))


def exp(x: Expr) -> Expr:
    rest, scale = _exp_in_parts(x)
    return except_where(_is_extreme(x), named("exp_of_any", x), muladd(rest, scale, scale))


def expm1(x: Expr) -> Expr:
    rest, scale = _exp_in_parts(x)
    usual = select(equal(x, 0), x, muladd(rest, scale, scale - 1))
    return except_where(_is_extreme(x), named("exp_of_any", x) - 1, usual)


def tanh(x: Expr) -> Expr:
    rest, scale = _exp_in_parts(2 * select(abs(x) > 20, 20, abs(x)))
    grown = muladd(rest, scale, scale - 1)
    return apply(Op.COPYSIGN, grown / (grown + 2), x)


def _log_in_parts(x: Expr) -> tuple[Expr, Expr]:
    """`whole` and `f`, for a normal x = (1 + f) * 2**whole, with 1 + f between 0.71 and 1.41."""
    form = FORMATS[x.dtype]
    unit = 2**form.mantissa
    least, one, units = (int(np.array(n, x.dtype).view(form.bits)) for n in (sqrt(0.5), 1, unit))
    moved = bitcast(x, form.bits) + (one - least)
    whole = bitcast((moved >> form.mantissa) | units, x.dtype) - (unit + form.bias)
    return whole, bitcast((moved & (unit - 1)) + least, x.dtype) - 1


def _log_beyond_square(whole: Expr, f: Expr) -> Expr:
    """What is left of the logarithm after the high part of whole * log(2), and f - f**2 / 2."""
    s = f / (f + 2)
    series = muladd(s * s, polynomial(s * s, _ATANH[f.dtype]), 0.5 * f * f)
    return muladd(s, series, whole * FORMATS[f.dtype].ln2[1])


def _log_of_parts(whole: Expr, f: Expr) -> Expr:
    small = _log_beyond_square(whole, f) - 0.5 * f * f
    return muladd(whole, FORMATS[f.dtype].ln2[0], f + small)


def _is_ordinary(x: Expr) -> Expr:
    tiny = FORMATS[x.dtype].tiny
    return (x > tiny) & (x < 1 / tiny)


def log_of_any(x: Expr) -> Expr:
    is_tiny, lift = x < FORMATS[x.dtype].tiny, FORMATS[x.dtype].mantissa + 2
    whole, f = _log_in_parts(select(is_tiny, x * 2.0**lift, x))
    finite = _log_of_parts(select(is_tiny, whole - lift, whole), f)
    return select((x > 0) & (x < inf), finite, select(equal(x, 0), -inf, select(x < 0, nan, x)))


def log(x: Expr) -> Expr:
    return except_where(~_is_ordinary(x), named("log_of_any", x), _log_of_parts(*_log_in_parts(x)))


def log1p(x: Expr) -> Expr:
    whole, _ = _log_in_parts(x + 1)
    scale = power_of_two(-whole)
    usual = select(equal(x, 0), x, _log_of_parts(whole, muladd(x, scale, scale - 1)))
    return except_where(~_is_ordinary(x + 1), named("log_of_any", x + 1), usual)


def log1p_of_fraction(x: Expr) -> Expr:
    """log1p(x), for x between 0 and 1."""
    is_large = x > sqrt(2) - 1
    whole = select(is_large, as_expr(1, x.dtype), 0)
    return _log_of_parts(whole, select(is_large, muladd(x, 0.5, -0.5), x))


def log1mexp(x: Expr) -> Expr:
    rest, scale = _exp_in_parts(x)
    whole, f = _log_in_parts(-muladd(rest, scale, scale - 1))
    usual = _log_of_parts(whole, select(equal(whole, 0), -muladd(rest, scale, scale), f))
    rare = select(x < -1, -named("exp_of_any", x), named("log_of_any", -x))
    return except_where(_is_extreme(x) | ~_is_ordinary(-x), rare, usual)


# In these forms, softplus(x), sigmoid(x) and sigmoid(-x) share one exp and one division.
def softplus(x: Expr) -> Expr:
    return select(x > 0, x, 0) + named("log1p_of_fraction", named("exp", -abs(x)))


def sigmoid(x: Expr) -> Expr:
    small = named("exp", -abs(x))
    large = 1 / (1 + small)
    return select(x < 0, small * large, large)


def power(x: Expr, y: Expr) -> Expr:
    """exp(y * log(x)), with the logarithm and the product held in two floats each."""
    whole, f = _log_in_parts(x)
    half_square, turns = 0.5 * f * f, whole * FORMATS[x.dtype].ln2[0]
    leading = f - half_square
    rough = turns + leading
    lost = ((f - leading) - half_square) - apply(Op.FMA, 0.5 * f, f, -half_square)
    rest = _log_beyond_square(whole, f) + (lost + ((turns - rough) + leading))
    high = rough + rest
    product = y * high
    grown, scale = _exp_in_parts(
        product, muladd(y, (rough - high) + rest, apply(Op.FMA, y, high, -product))
    )
    is_exact = equal(x, apply(Op.RINT, x)) & equal(y, apply(Op.RINT, y))  # as 10 ** 2 must be
    is_rare = ~(_is_ordinary(x) & (abs(y) <= _LARGEST_EXPONENT)) | _is_extreme(product) | is_exact
    return except_where(is_rare, foreign("pow", x, y), muladd(grown, scale, scale))
