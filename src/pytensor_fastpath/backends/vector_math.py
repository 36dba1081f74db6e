"""`exp`, `log`, `sin` and their relatives for vectors, in the kernel language.

docs/kernels.md gives their accuracy. None depends on `fused` being a single rounding.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.backends.language import Constants, inlined
from pytensor_fastpath.backends.vectors import (
    Mask,
    Vector,
    any_lane,
    fused,
    lanewise_cos,
    lanewise_sin,
    magnitude,
    select,
    shift_from_exponent,
    shift_to_exponent,
)

INFINITY, NOT_A_NUMBER = float("inf"), float("nan")
LOG2_E, SQRT_2, PI = 1.4426950408889634, 1.4142135623730951, 3.141592653589793


class Given(Constants):
    dtype: Any
    unit: float  # 2 ** (bits of the mantissa): the least number with no fractional bits
    bias: float  # of the exponent
    # log(2) in two parts. The first is so short that its product with any exponent is exact.
    ln2_high: float
    ln2_low: float
    underflow: float  # exp is zero below this,
    overflow: float  # and infinite at this
    ordinary: float  # up to this size, exp is a normal number
    tiny: float  # a little above the subnormal numbers
    # pi / 2 in four parts. The first three have exact products with a count of quarter turns,
    quarter_1: float
    quarter_2: float
    quarter_3: float
    quarter_4: float
    split: float  # once that is cut into a multiple of this and a rest.
    reducible: float  # larger angles go to the C library


_FORMATS = {
    "float64": {
        "unit": 2.0**52,
        "bias": 1023.0,
        "ln2_high": 0.6931471803691238,
        "ln2_low": 1.9082149292705877e-10,
        "underflow": -746.0,
        "overflow": 710.0,
        "ordinary": 700.0,
        "tiny": 1e-300,
        "quarter_1": 1.570796251296997,
        "quarter_2": 7.549789415861596e-08,
        "quarter_3": 5.390302529957765e-15,
        "quarter_4": 3.2820035428735005e-22,
        "split": 2.0**24,
        "reducible": 2.0**40,
    },
    "float32": {
        "unit": 2.0**23,
        "bias": 127.0,
        "ln2_high": 0.693359375,
        "ln2_low": -2.1219444005469057e-4,
        "underflow": -104.0,
        "overflow": 89.0,
        "ordinary": 86.0,
        "tiny": 1e-36,
        "quarter_1": 1.5703125,
        "quarter_2": 0.00048351287841796875,
        "quarter_3": 3.1385570764541626e-07,
        "quarter_4": 6.077100506506192e-11,
        "split": 2.0**11,
        "reducible": 2.0**16,
    },
}


def constants(dtype: str) -> dict[str, Any]:
    return {"dtype": np.dtype(dtype), **_FORMATS[dtype]}


@inlined
def _nearest_whole(x: Vector, scale: float) -> Vector:
    return fused(x, scale, 1.5 * Given.unit) - 1.5 * Given.unit


@inlined
def _power_of_two(whole: Vector) -> Vector:
    return shift_to_exponent(whole + (Given.unit + Given.bias))


@inlined
def _expm1_of_rest(x: Vector, whole: Vector) -> Vector:
    """exp(r) - 1, for r = x - whole * log(2), which is at most log(2) / 2 in size."""
    r = fused(whole, -Given.ln2_low, fused(whole, -Given.ln2_high, x))
    # A tree of terms (Estrin's scheme) shortens the chain of dependent steps.
    square = r * r
    fourth = square * square
    if Given.dtype == np.float64:
        # (exp(r) - 1 - r) / r**2, interpolated at the ten Chebyshev nodes of that range.
        head = fused(r, 0.008333333333330063, 0.041666666666624136)
        head = fused(head, square, fused(r, 0.16666666666666669, 0.5000000000000001))
        rest = fused(r, 2.7557268464831627e-06, 2.4801521302241082e-05)
        rest = fused(rest, square, fused(r, 0.00019841269863050506, 0.001388888891720967))
        rest = fused(fused(r, 2.510038319586702e-08, 2.7620085455018414e-07), fourth, rest)
    else:
        head = fused(fused(r, 1.0 / 120.0, 1.0 / 24.0), square, fused(r, 1.0 / 6.0, 0.5))
        rest = fused(r, 1.0 / 5040.0, 1.0 / 720.0)
    return fused(fused(rest, fourth, head), square, r)


@inlined
def _exp_of_any(x: Vector) -> Vector:
    vanishes = x < Given.underflow  # set aside: an underflowing product is slow on some machines
    bounded = select(vanishes, 0.0, select(x > Given.overflow, Given.overflow, x))
    whole = _nearest_whole(bounded, LOG2_E)
    # In two factors, as one could reach neither the subnormal numbers nor the largest.
    half = _nearest_whole(whole, 0.5)
    scaled = (_expm1_of_rest(bounded, whole) + 1.0) * _power_of_two(half)
    return select(vanishes, 0.0, scaled * _power_of_two(whole - half))


@inlined
def vector_exp(x: Vector) -> Vector:
    if any_lane(magnitude(x) > Given.ordinary):
        return _exp_of_any(x)
    whole = _nearest_whole(x, LOG2_E)
    scale = _power_of_two(whole)
    return fused(_expm1_of_rest(x, whole), scale, scale)


@inlined
def vector_tanh(x: Vector) -> Vector:
    doubled = 2.0 * select(magnitude(x) > 20.0, 20.0, magnitude(x))
    whole = _nearest_whole(doubled, LOG2_E)
    scale = _power_of_two(whole)
    expm1 = fused(_expm1_of_rest(doubled, whole), scale, scale - 1.0)
    size = expm1 / (expm1 + 2.0)
    return select(x > 0.0, size, select(x < 0.0, -size, x))


@inlined
def vector_log(x: Vector) -> Vector:
    is_tiny = x < Given.tiny
    normal = x * select(is_tiny, 2.0 * Given.unit * 1024.0, 1.0)
    whole = shift_from_exponent(normal * SQRT_2) - (Given.unit + Given.bias)
    f = fused(normal * _power_of_two(2.0 - whole), 0.25, -1.0)
    whole = whole - select(is_tiny, 63.0 if Given.dtype == np.float64 else 34.0, 0.0)
    # log(1 + f) = 2 atanh(s), with the leading terms taken exactly from f.
    s = f / (f + 2.0)
    z = s * s
    series = fused(z, 2.0 / 11.0, 2.0 / 9.0)
    if Given.dtype == np.float64:
        tail = fused(fused(z, 2.0 / 21.0, 2.0 / 19.0), z, 2.0 / 17.0)
        tail = fused(fused(tail, z, 2.0 / 15.0), z, 2.0 / 13.0)
        series = fused(tail, z * z, series)
    series = z * fused(fused(fused(series, z, 2.0 / 7.0), z, 2.0 / 5.0), z, 2.0 / 3.0)
    half_square = 0.5 * f * f
    small = fused(s, half_square + series, whole * Given.ln2_low) - half_square
    result = fused(whole, Given.ln2_high, f + small)
    special = select(x == 0.0, -INFINITY, select(x < 0.0, NOT_A_NUMBER, x))
    return select((x > 0.0) & (x < INFINITY), result, special)


@inlined
def vector_log1p(x: Vector) -> Vector:
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    return select(x == 0.0, x, vector_log(rounded) + select(lost == lost, lost, 0.0))


@inlined
def vector_maximum(a: Vector, b: Vector) -> Vector:
    return select((a > b) | (a != a), a, b)


@inlined
def vector_minimum(a: Vector, b: Vector) -> Vector:
    return select((a < b) | (a != a), a, b)


@inlined
def vector_softplus(x: Vector) -> Vector:
    return select(x > 0.0, x, 0.0) + vector_log1p(vector_exp(-magnitude(x)))


@inlined
def vector_sigmoid(x: Vector) -> Vector:
    small = vector_exp(-magnitude(x))  # exp(-x) would overflow while the result is still above 0
    return select(x < 0.0, small, 1.0) / (1.0 + small)


@inlined
def _past_quarter_turns(x: Vector, whole: Vector) -> Vector:
    """x - whole * pi / 2"""
    high = _nearest_whole(whole, 1.0 / Given.split) * Given.split
    low = whole - high
    r = fused(low, -Given.quarter_1, fused(high, -Given.quarter_1, x))
    r = fused(low, -Given.quarter_2, fused(high, -Given.quarter_2, r))
    r = fused(low, -Given.quarter_3, fused(high, -Given.quarter_3, r))
    return fused(whole, -Given.quarter_4, r)


@inlined
def _is_irreducible(x: Vector) -> Mask:
    """Where x is huge, or so near a multiple of pi / 2 that pi's last part decides the digits."""
    whole = _nearest_whole(x, 2.0 / PI)
    is_near = magnitude(_past_quarter_turns(x, whole)) < magnitude(whole) * (16.0 * Given.quarter_4)
    return is_near | (magnitude(x) > Given.reducible)


@inlined
def _sine_of_moderate(x: Vector, ahead: float) -> Vector:
    """sin(x + ahead * pi / 2). The compilers share all but the last lines between sin and cos."""
    whole = _nearest_whole(x, 2.0 / PI)
    r = _past_quarter_turns(x, whole)
    z = r * r
    fourth = z * z
    # The Taylor series, in pairs of terms.
    odd = fused(z, 1.0 / 362880.0, -1.0 / 5040.0)
    even = fused(z, -1.0 / 3628800.0, 1.0 / 40320.0)
    if Given.dtype == np.float64:
        tail = fused(z, 1.0 / 355687428096000.0, -1.0 / 1307674368000.0)
        tail = fused(tail, fourth, fused(z, 1.0 / 6227020800.0, -1.0 / 39916800.0))
        odd = fused(tail, fourth, odd)
        tail = fused(z, -1.0 / 87178291200.0, 1.0 / 479001600.0)
        even = fused(fused(fourth, 1.0 / 20922789888000.0, tail), fourth, even)
    sine = fused(fused(odd, fourth, fused(z, 1.0 / 120.0, -1.0 / 6.0)), r * z, r)
    even = fused(even, fourth, fused(z, -1.0 / 720.0, 1.0 / 24.0))
    cosine = fused(fused(even, z, -0.5), z, 1.0)
    quadrant = fused(_nearest_whole(whole + ahead, 0.25), -4.0, whole + ahead)  # from -2 to 2
    size = magnitude(quadrant)
    return select(size == 1.0, cosine * quadrant, sine * (1.0 - size))


@inlined
def vector_sin(x: Vector) -> Vector:
    result = select(x == 0.0, x, _sine_of_moderate(x, 0.0))
    is_hard = _is_irreducible(x)
    return select(is_hard, lanewise_sin(x), result) if any_lane(is_hard) else result


@inlined
def vector_cos(x: Vector) -> Vector:
    result = _sine_of_moderate(x, 1.0)
    is_hard = _is_irreducible(x)
    return select(is_hard, lanewise_cos(x), result) if any_lane(is_hard) else result
