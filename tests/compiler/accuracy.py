"""The error of each vector function against mpmath: `python -m tests.compiler.accuracy`.

That command checks many float64, and float32 against float64. The tests check a sample.
"""

import argparse

import mpmath
import numpy as np

from pytensor_fastpath.compiler.ir.expressions import constant
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.schedule import arrays
from tests.compiler.common import computed, maths

# The exact function, and the most ulp that docs/internals/compiler.md allows.
FUNCTIONS = {
    "exp": (mpmath.exp, 2),
    "expm1": (mpmath.expm1, 3),
    "log": (mpmath.log, 2),
    "log1p": (mpmath.log1p, 2),
    "log1mexp": (
        lambda x: mpmath.log(-mpmath.expm1(x)) if x > -1 else mpmath.log1p(-mpmath.exp(x)),
        3,
    ),
    "softplus": (lambda x: x if x > 1000 else mpmath.log1p(mpmath.exp(x)), 3),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), 3),
    "tanh": (mpmath.tanh, 3),
    "sin": (mpmath.sin, 3),
    "cos": (mpmath.cos, 3),
    "erf": (mpmath.erf, 4),
    "erfc": (mpmath.erfc, 8),
    "erfcx": (lambda x: mpmath.erfc(x) * mpmath.exp(x * x), 8),
    "lgamma": (lambda x: mpmath.log(abs(mpmath.gamma(x))), 8),
    "digamma": (mpmath.digamma, 8),
}
# These have roots that are no floats. Their errors are in ulp of 1 where they are below 1.
WITH_ROOTS = ("lgamma", "digamma")
POWER_ULP = 1.7
HALVES_ULP = 1.5  # of a constant exponent that is a multiple of 1/2


def by_numpy(name, points):
    """It decides the special values, and in float64 is exact enough for float32."""
    with np.errstate(all="ignore"):
        if name == "sigmoid":  # SciPy's flushes subnormal results
            return np.exp(-np.logaddexp(-points.astype("float64"), 0))
        return table.FUNCTIONS[name].meaning(points.astype("float64"))


def special_points(dtype):
    limits = np.finfo(dtype)
    sizes = np.array([0, 1, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal])
    return np.r_[sizes, -sizes].astype(dtype)


def hard_points(dtype, count, rng):
    """Of every magnitude; where exp overflows and underflows; near 1; near multiples of pi / 2."""
    limits = np.finfo(dtype)
    low, high = np.log(float(limits.smallest_subnormal)), np.log(float(limits.max))
    exponents = np.r_[rng.uniform(low, high - 0.01, count), rng.normal(size=count) * 3]
    turns = np.r_[1:40, 33433, np.geomspace(40, 2**42, count).round()]
    near_one = 1 + rng.normal(size=count) * np.geomspace(1e-16, 0.5, count)
    moderate = rng.uniform(0, 30, count)
    edges = [high, low, high + 1, low - 1, 52516.434, 6381956970095103 * 2.0**-13]
    sizes = np.r_[exponents, np.exp(exponents), turns * np.pi / 2, near_one, moderate, edges]
    return np.r_[sizes, -sizes].astype(dtype)


def by_mpmath(name, points):
    """The exact values, as the sums of two float64."""
    high, low = by_numpy(name, points), np.zeros(len(points))
    with mpmath.workprec(130):
        # SciPy's erfc and gammaln give up on subnormal numbers.
        is_regular = (np.isfinite(high) & (high != 0)) | (name in ("erfc", "lgamma"))
        for n in np.flatnonzero(is_regular & np.isfinite(points) & (points != 0)):
            if abs(points[n]) < 1e4 or name in ("log", "log1p", "sin", "cos"):
                exact = FUNCTIONS[name][0](mpmath.mpf(float(points[n])))
                high[n] = float(exact)
                low[n] = float(exact - high[n])
    return high, low


def ulp(got, high, low=0.0, least=0):
    """Infinite where a NaN or an infinity differs."""
    with np.errstate(all="ignore"):
        rounded = high.astype(got.dtype)
        spacing = np.spacing(np.maximum(np.nextafter(abs(rounded), 0), got.dtype.type(least)))
        errors = np.nan_to_num(abs((got - high) - low) / spacing, nan=np.inf, posinf=np.inf)
    is_same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(is_same & ~np.isfinite(rounded), 0, errors)


def errors(name, points, is_exact=True):
    points = abs(points) if name in WITH_ROOTS else points
    expected = by_mpmath(name, points) if is_exact else [by_numpy(name, points)]
    return ulp(maths(name, points), *expected, least=name in WITH_ROOTS)


def power_errors(dtype, count, rng):
    x = np.exp(rng.normal(size=count) * rng.choice([0.01, 1, 20], count)).astype(dtype)
    y = (rng.normal(size=count) * rng.choice([0.1, 3, 20], count)).astype(dtype)
    return ulp(maths("pow", x, y), *exact_powers(x, y))


def exact_powers(x, y):
    """As the sums of two float64. NumPy decides the special values."""
    x, y = np.broadcast_arrays(x.astype("float64"), y)
    with np.errstate(all="ignore"):
        high, low = np.power(x, y.copy()), np.zeros(len(x))
    with mpmath.workprec(130):
        for n in np.flatnonzero(np.isfinite(high) & (high != 0)):
            low[n] = float(mpmath.mpf(float(x[n])) ** float(y[n]) - float(high[n]))
    return high, low


def constant_powers(x, exponent):
    def power(base):
        return table.call("pow", base, constant(exponent, base.dtype))

    return computed(lambda base: [arrays.elementwise(power, x.dtype.name, base)], x)[0]


def bases(exponent, dtype, count, rng):
    """Whose powers are of every magnitude, and close to where they underflow and overflow."""
    limits = np.finfo(dtype)
    low, high = np.log2(float(limits.tiny)), limits.maxexp
    sizes = np.r_[rng.uniform(2 * low, 2 * high, count), low + rng.uniform(-3, 5, count)]
    with np.errstate(all="ignore"):
        edge = np.asarray(float(limits.max) ** np.float64(1 / exponent), dtype)
        near_overflow = edge + np.spacing(edge) * np.arange(-50, 50)
        x = np.r_[np.exp2(sizes / exponent), rng.uniform(0.25, 4, count), near_overflow]
        return np.r_[x, -x[::10], special_points(dtype)].astype(dtype)


def constant_power_errors(exponent, dtype, count, rng):
    x = bases(exponent, dtype, count, rng)
    got, (high, low) = constant_powers(x, exponent), exact_powers(x, exponent)
    # Within the bound, a result may round up from the largest float.
    is_rounded_up = np.isinf(got) & (abs(high) / (1 + 2**-24) < float(np.finfo(dtype).max))
    errors = ulp(np.where(is_rounded_up, np.nextafter(got, 0), got), high, low) + is_rounded_up
    return np.where((got == 0) & (np.signbit(got) != np.signbit(high)), np.inf, errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000, help="of float64 points of each kind")
    parser.add_argument("--stride", type=int, default=101, help="take every n-th float32")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    points, misses = hard_points("float64", arguments.count, rng), 0
    parts = np.array_split(np.arange(0, 2**32, arguments.stride, "uint32").view("float32"), 16)
    for name, (_, allowed) in {**FUNCTIONS, "pow": (None, POWER_ULP)}.items():
        if name == "pow":
            double, single = (power_errors(t, 50_000, rng).max() for t in ("float64", "float32"))
        else:
            double = errors(name, points).max()
            single = max(errors(name, part, is_exact=False).max() for part in parts)
        print(f"{name:10} float64 {double:.2f}  float32 {single:.2f}  of {allowed}", flush=True)
        misses += max(double, single) > allowed
    halves = [n / 2 for n in range(-66, 67) if n]
    double, single = (
        max(constant_power_errors(p, dtype, arguments.count // 5, rng).max() for p in halves)
        for dtype in ("float64", "float32")
    )
    print(f"x ** (n/2) float64 {double:.2f}  float32 {single:.2f}  of {HALVES_ULP}")
    return bool(misses) or max(double, single) > HALVES_ULP


if __name__ == "__main__":
    raise SystemExit(main())
