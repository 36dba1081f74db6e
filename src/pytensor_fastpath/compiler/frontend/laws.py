"""The table of distributions, and those of single numbers in terms of NumPy's routines.

For a seed, most draws are those of PyTensor's Numba backend. A kernel raises for an impossible
parameter where the backend that it stands in for does.
"""

from collections.abc import Callable
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from pytensor_fastpath.compiler.frontend import array_laws
from pytensor_fastpath.compiler.frontend.sampler import Sampler, probability
from pytensor_fastpath.compiler.frontend.vector_laws import all_of, log, square_root
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.tensors import (
    Value,
    add,
    compare,
    div,
    elementwise,
    mul,
    neg,
    select,
    sub,
)

_LARGEST_RATE = 9.2e18  # of a Poisson count that fits 64 bits
_LARGEST_URN = 10**9 - 1  # NumPy's limit for each colour of a hypergeometric draw
_FARTHEST_TAIL = 1e150  # in standard deviations. Its square does not overflow.
# Where a log-density changes by less than this, it is flat to within the rounding of its inverse.
_FLAT = 1e-8


def _beta(draw: Sampler, a: Value, b: Value) -> Value:
    """NumPy's loop never ends for a negative parameter."""
    return draw("beta", *(select(compare("le", x, 0), np.nan, x) for x in (a, b)))


def _clipped_beta(draw: Sampler, a: Value, b: Value) -> Value:
    return elementwise("clip", _beta(draw, a, b), np.nextafter(0, 1), np.nextafter(1, 0))


def _uniform(draw: Sampler, low: Value, high: Value) -> Value:
    is_finite = compare("lt", elementwise("abs", width := sub(high, low)), inf)
    width = v.require(
        width, v.by_backend(is_finite, True), OverflowError, "high - low is not finite"
    )
    is_ordered = v.by_backend(_has_no_minus_sign(width), True)
    return draw("uniform", low, v.require(width, is_ordered, ValueError, "high - low < 0"))


def _binomial(draw: Sampler, n: Value, p: Value) -> Value:
    return draw("binomial", probability(p), elementwise("maximum", v.cast(n, "int64"), 0))


def _integers(draw: Sampler, low: Value, high: Value) -> Value:
    """Stock's Numba code lets equal bounds pass, and gives that number."""
    low, high = v.cast(low, "int64"), v.cast(high, "int64")
    is_ordered = v.by_backend(compare("lt", low, high), compare("le", low, high))
    low = v.require(low, is_ordered, ValueError, "low >= high")
    return draw.integers(low, sub(sub(high, low), v.cast(compare("lt", low, high), "int64")))


def _negative_binomial(draw: Sampler, n: Value, p: Value) -> Value:
    """The draw is a Poisson count with a gamma rate. NumPy raises if that rate may overflow."""
    rate = mul(div(sub(1, p), p), add(n, mul(10, elementwise("sqrt", n))))
    fits = elementwise("not", compare("lt", _LARGEST_RATE, rate))
    n = v.require(n, v.by_backend(fits, True), ValueError, "n too large or p too small")
    return draw("negative_binomial", n, p)


def _located(routine: str, fold: str = "cast") -> Callable[..., Value]:
    def law(draw: Sampler, *parameters: Value) -> Value:
        *shapes, location, scale = parameters
        return add(location, mul(scale, elementwise(fold, draw(routine, *shapes))))

    return law


def _bernoulli(draw: Sampler, p: Value) -> Value:
    return elementwise("not", compare("lt", p, draw("standard_uniform")))


def _inverse_gamma(draw: Sampler, shape: Value, scale: Value) -> Value:
    return div(1, draw("gamma", shape, div(1, scale)))


def _pareto(draw: Sampler, shape: Value, scale: Value) -> Value:
    return mul(elementwise("pow", sub(1, draw("standard_uniform")), div(-1, shape)), scale)


def _triangular(draw: Sampler, left: Value, mode: Value, right: Value) -> Value:
    is_unordered = elementwise("or", compare("lt", mode, left), compare("lt", right, mode))
    is_ordered = v.by_backend(elementwise("not", is_unordered), True)
    holds = all_of(is_ordered, compare("neq", left, right))
    left = v.require(left, holds, ValueError, "left, mode and right are not in order")
    return draw("triangular", left, mode, right)


def _hypergeometric(draw: Sampler, *counts: Value) -> Value:
    good, bad, taken = counts = tuple(v.cast(x, "int64") for x in counts)
    holds = all_of(
        compare("le", 0, elementwise("minimum", *counts)),
        compare("le", elementwise("maximum", good, bad), _LARGEST_URN),
        compare("le", taken, add(good, bad)),
    )
    drawn = draw("hypergeometric", *(select(holds, x, 0) for x in counts))
    message = "a parameter of the hypergeometric distribution is out of range"
    return v.require(drawn, holds, ValueError, message)


def _discrete_uniform(draw: Sampler, lower: Value, upper: Value) -> Value:
    lower, upper = v.cast(lower, "int64"), v.cast(upper, "int64")
    lower = v.require(lower, compare("le", lower, upper), ValueError, "lower > upper")
    return draw.integers(lower, sub(upper, lower))


def _beta_binomial(draw: Sampler, n: Value, a: Value, b: Value) -> Value:
    p = _beta(draw, a, b)
    return _binomial(draw, n, v.require(p, CHECKS["n"](p), ValueError, "a or b is not finite"))


def _log_normal_cdf(x: Value) -> Value:
    scaled = elementwise("erfcx", mul(elementwise("abs", x), sqrt(0.5)))
    log_tail = sub(log(mul(scaled, 0.5)), mul(x, x, 0.5))
    return select(compare("lt", x, 0), log_tail, elementwise("log1mexp", log_tail))


def _truncated_normal(draw: Sampler, mu: Value, sigma: Value, lower: Value, upper: Value) -> Value:
    """Inverts the distribution function in logs, on the left side, where they are precise."""
    a, b = (div(sub(bound, mu), sigma) for bound in (lower, upper))
    uniform = v.require(draw("standard_uniform"), compare("lt", a, b), ValueError, "lower >= upper")
    is_mirrored = compare("lt", neg(a), b)
    far, near, share = (
        select(is_mirrored, mirrored, plain)
        for mirrored, plain in ((neg(b), a), (neg(a), b), (sub(1, uniform), uniform))
    )
    log_far, log_near = (
        _log_normal_cdf(elementwise("clip", x, -_FARTHEST_TAIL, _FARTHEST_TAIL))
        for x in (far, near)
    )
    ratio = elementwise("exp", sub(log_far, log_near))
    log_cdf = add(log_near, log(add(share, mul(sub(1, share), ratio))))
    z = elementwise("ndtri_exp", elementwise("minimum", log_cdf, 0))
    drawn = add(mu, mul(sigma, select(is_mirrored, neg(z), z)))
    width = sub(upper, lower)
    is_flat = compare("lt", mul(div(width, sigma), sub(1, far)), _FLAT)
    drawn = select(is_flat, add(lower, mul(uniform, width)), drawn)
    return elementwise("clip", drawn, lower, upper)


def _truncated_exponential(draw: Sampler, bound: Value, location: Value, scale: Value) -> Value:
    mass = mul(draw("standard_uniform"), elementwise("expm1", neg(bound)))
    return sub(location, mul(scale, elementwise("log1p", mass)))


def _generalised_gamma(draw: Sampler, alpha: Value, power: Value, scale: Value) -> Value:
    shape = div(alpha, power)
    shape = v.require(shape, CHECKS["S"](shape), ValueError, "alpha / p <= 0")
    return mul(scale, elementwise("pow", draw("standard_gamma", shape), div(1, power)))


def _skew_normal(draw: Sampler, mu: Value, sigma: Value, alpha: Value) -> Value:
    first, second = draw("standard_normal"), draw("standard_normal")
    square = mul(alpha, alpha)
    sine = div(elementwise("sign", alpha), square_root(add(1, div(1, square))))
    mixed = add(mul(sine, first), div(second, square_root(add(1, square))))
    return add(mu, mul(sigma, select(compare("lt", first, 0), neg(mixed), mixed)))


def _skew_t(draw: Sampler, a: Value, b: Value, mu: Value, sigma: Value) -> Value:
    share = _beta(draw, a, b)
    z = mul(sub(share, 0.5), square_root(div(add(a, b), mul(share, sub(1, share)))))
    return add(mu, mul(sigma, z))


def _rice(draw: Sampler, b: Value, sigma: Value) -> Value:
    x, y = (add(mul(b, sqrt(0.5)), draw("standard_normal")) for _ in range(2))
    return mul(sigma, square_root(add(mul(x, x), mul(y, y))))


def _moyal(draw: Sampler, mu: Value, sigma: Value) -> Value:
    return sub(mu, mul(sigma, log(draw("gamma", 0.5, 2))))


def _shifted_wald(draw: Sampler, mu: Value, lam: Value, shift: Value) -> Value:
    return add(draw("wald", mu, lam), shift)


def _is_whole(x: Value) -> Value:
    return all_of(compare("eq", elementwise("floor", x), x), _between(-(2.0**63), 2.0**63)(x))


def _has_no_minus_sign(x: Value) -> Value:
    """NumPy refuses -0.0 too, whose reciprocal shows its sign."""
    return elementwise("not", compare("lt", elementwise("minimum", x, div(1, x)), 0))


def _between(least: float, most: float) -> Callable[[Value], Value]:
    return lambda x: all_of(compare("le", least, x), compare("le", x, most))


# A letter for each check of a parameter. NaN passes the first four, and fails the others.
CHECKS: dict[str, Callable[[Value], Value]] = {
    "0": _has_no_minus_sign,
    "+": lambda x: elementwise("not", compare("le", x, 0)),
    "d": lambda x: elementwise("not", compare("lt", x, 0)),
    "z": lambda x: compare("neq", x, 0),
    "n": _between(-inf, inf),  # any number
    "s": _between(0, inf),  # a scale
    "S": lambda x: compare("lt", 0, x),  # a shape
    "p": _between(0, 1),  # a probability
    "P": lambda x: all_of(compare("lt", 0, x), compare("le", x, 1)),
    "f": lambda x: compare("lt", elementwise("abs", x), inf),  # a finite number
    "w": _is_whole,
    "c": lambda x: all_of(_is_whole(x), compare("le", 0, x)),  # a count
    "r": _between(0, _LARGEST_RATE),  # the rate of a Poisson count
}


class Law(NamedTuple):
    checks_on_c: str  # a letter of `CHECKS` for each parameter, or "." for none
    checks_on_numba: str = ""  # where stock's Numba code raises, or never returns
    draw: Callable[..., Value] | None = None  # by default, NumPy's routine of the Op's own name
    keeps_dtypes: bool = False  # else all parameters become float64


def _in_python(checks: str, draw: Callable[..., Value], keeps_dtypes: bool = False) -> Law:
    """A law that stock draws in Python on both backends, and so checks alike."""
    return Law(checks, checks, draw, keeps_dtypes)


# The distributions that kernels can draw from, by the name of the Op's class.
_OF_PYTENSOR = {
    **dict.fromkeys(("NormalRV", "LogNormalRV", "LogisticRV", "LaplaceRV"), Law(".0")),
    **dict.fromkeys(("ExponentialRV", "WeibullRV"), Law("0")),
    "BernoulliRV": Law("p", draw=_bernoulli),
    "BetaRV": Law("++", "++", _beta),
    "BetaBinomialRV": _in_python("cSS", _beta_binomial),
    "BinomialRV": Law("0p", draw=_binomial),
    "CategoricalRV": Law(".", draw=array_laws.categorical),
    "CauchyRV": Law(".s", draw=_located("standard_cauchy")),
    "ChoiceWithoutReplacement": Law("", draw=array_laws.choice, keeps_dtypes=True),
    "DirichletRV": Law("d", draw=array_laws.dirichlet),
    "GammaRV": Law("00"),
    "GenGammaRV": _in_python(".zs", _generalised_gamma),
    "GeometricRV": Law("P", "z"),
    "GumbelRV": Law(".s"),
    "HalfCauchyRV": Law(".s", ".s", _located("standard_cauchy", "abs")),
    "HalfNormalRV": Law(".s", draw=_located("standard_normal", "abs")),
    "HyperGeometricRV": _in_python("www", _hypergeometric),
    "IntegersRV": Law("..", draw=_integers, keeps_dtypes=True),
    "InvGammaRV": Law("00", "zz", _inverse_gamma),
    "MultinomialRV": Law("dp", draw=array_laws.multinomial),
    "NegBinomialRV": Law("SP", "nz", _negative_binomial),
    "ParetoRV": Law("Ss", "z", _pareto),
    "PermutationRV": Law("", draw=array_laws.permutation, keeps_dtypes=True),
    "PoissonRV": Law("r"),
    "StudentTRV": Law("S.s", "z", _located("standard_t")),
    "TriangularRV": Law("...", draw=_triangular),
    "TruncExponentialRV": _in_python("S.s", _truncated_exponential),
    "UniformRV": Law("..", draw=_uniform),
    "VonMisesRV": Law(".0"),
    "WaldRV": Law("++", "zz"),
}
_OF_PYMC = {
    "BetaClippedRV": Law("SS", "++", _clipped_beta),
    "DiscreteUniformRV": _in_python("ww", _discrete_uniform, keeps_dtypes=True),
    "InterpolatedRV": _in_python("", array_laws.interpolated),
    "MatrixNormalRV": _in_python("", array_laws.matrix_normal),
    "MinibatchIndexRV": _OF_PYTENSOR["IntegersRV"],
    "MoyalRV": _in_python(".s", _moyal),
    "RiceRV": _in_python("ss", _rice),
    "SkewNormalRV": _in_python(".sf", _skew_normal),
    "SkewStudentTRV": _in_python("SS.s", _skew_t),
    "StickBreakingWeightsRV": _in_python("+", array_laws.stick_breaking, keeps_dtypes=True),
    "TruncatedNormalRV": _in_python(".s", _truncated_normal),
    "WaldRV": _in_python("++", _shifted_wald),
}
LAWS = {"pytensor": _OF_PYTENSOR, "pymc": _OF_PYMC}


def law_of(op_class: type) -> Law | None:
    package = op_class.__module__.partition(".")[0]
    return LAWS.get(package, {}).get(op_class.__name__)
