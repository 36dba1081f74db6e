"""The error of each vector function against mpmath: `python -m tests.backends.accuracy`.

That command checks every float32, against float64, and many float64. The tests check a sample.
"""

import argparse

import mpmath
import numpy as np
import pytensor.tensor as pt

from tests.helpers import compiled, our_ops

# The exact function, and the most ulp that docs/kernels.md allows.
FUNCTIONS = {
    "exp": (mpmath.exp, 2),
    "log": (mpmath.log, 2),
    "log1p": (mpmath.log1p, 2),
    "sin": (mpmath.sin, 2),
    "cos": (mpmath.cos, 2),
    "softplus": (lambda x: x if x > 1000 else mpmath.log1p(mpmath.exp(x)), 3),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), 3),
    "tanh": (mpmath.tanh, 4),
}
# The same in NumPy, which decides the special values, and in float64 is exact enough for float32.
IN_NUMPY = {
    **{name: getattr(np, name, None) for name in FUNCTIONS},
    "softplus": lambda x: np.logaddexp(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(-x, 0)),
}


def vector_functions(dtype, backend):
    """A function from points to the kernels' values, by name."""
    a, b = pt.vector(dtype=dtype), pt.vector(dtype=dtype)
    fn = compiled([a, b], [getattr(pt, name)(a[:, None] * b) for name in FUNCTIONS], backend)
    assert our_ops(fn) == {"PairMap"}
    return lambda x: {n: y[0] for n, y in zip(FUNCTIONS, fn(np.ones(1, dtype), x), strict=True)}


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
    edges = [high, low, high + 1, low - 1, 52516.434, 6381956970095103 * 2.0**-13]
    sizes = np.r_[exponents, np.exp(exponents), turns * np.pi / 2, near_one, edges]
    return np.r_[sizes, -sizes].astype(dtype)


def by_mpmath(name, points):
    """The exact values, as the sums of two float64."""
    with np.errstate(all="ignore"), mpmath.workprec(130):
        high, low = IN_NUMPY[name](points.astype("float64")), np.zeros(len(points))
        for n in np.flatnonzero(np.isfinite(high) & np.isfinite(points) & (high != 0)):
            if abs(points[n]) < 1e4 or name in ("log", "log1p", "sin", "cos"):
                exact = FUNCTIONS[name][0](mpmath.mpf(float(points[n])))
                high[n] = float(exact)
                low[n] = float(exact - high[n])
    return high, low


def ulp(got, high, low=0.0):
    """Infinite where a NaN or an infinity differs."""
    with np.errstate(all="ignore"):
        rounded = high.astype(got.dtype)
        spacing = np.spacing(np.nextafter(abs(rounded), 0))
        errors = np.nan_to_num(abs((got - high) - low) / spacing, nan=np.inf, posinf=np.inf)
    is_same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    return np.where(is_same & ~np.isfinite(rounded), 0, errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="c", choices=("c", "numba"))
    parser.add_argument("--stride", type=int, default=1, help="take only every n-th float32")
    arguments = parser.parse_args()
    points = hard_points("float64", 10_000, np.random.default_rng(0))
    results = vector_functions("float64", arguments.backend)(points)
    double = {name: ulp(got, *by_mpmath(name, points)).max() for name, got in results.items()}
    single, evaluate = dict.fromkeys(FUNCTIONS, 0.0), vector_functions("float32", arguments.backend)
    for start in range(0, 2**32, 2**22):
        points = np.arange(start, start + 2**22, arguments.stride).astype("uint32").view("float32")
        with np.errstate(all="ignore"):
            for name, got in evaluate(points).items():
                errors = ulp(got, IN_NUMPY[name](points.astype("float64")))
                single[name] = max(single[name], errors.max())
    for name, (_, allowed) in FUNCTIONS.items():
        print(f"{name:10} float64 {double[name]:.2f}  float32 {single[name]:.2f}  of {allowed}")
    return any(max(double[name], single[name]) > FUNCTIONS[name][1] for name in FUNCTIONS)


if __name__ == "__main__":
    raise SystemExit(main())
