"""Random variables in the tensor IR. A generator is the address of its state.

For a seed, the draws are those of PyTensor's Numba backend. A kernel raises for an impossible
parameter where the backend that it stands in for does.
"""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_at_most, require_supported, same
from pytensor_fastpath.compiler.ir.integers import static_ints
from pytensor_fastpath.compiler.ir.lengths import Shape
from pytensor_fastpath.compiler.ir.tensors import Value, compare, elementwise
from pytensor_fastpath.compiler.library import draws
from pytensor_fastpath.compiler.runtime.programs import specialise

_COUNTS = ("poisson", "geometric", "negative_binomial", "binomial", "bounded_uint64")
_LARGEST_RATE = 9.2e18  # of a Poisson count that fits 64 bits
_TINY_WEIGHT = 1e-290

add, sub, mul, div = (partial(elementwise, name) for name in ("add", "sub", "mul", "div"))


class Sampler:
    """Draws arrays of one shape, one after the other."""

    def __init__(self, generator: Value, shape: Shape) -> None:
        self.generator, self.shape = generator, shape

    def __call__(self, routine: str, *parameters: Any) -> Value:
        address, count = draws.routine_address(routine), prod(self.shape)
        require_supported(address, "NumPy does not export its distributions")
        padded = [
            x if isinstance(x, Value) else v.constant(float(x)) for x in (*parameters, 0, 0, 0)
        ]
        vectors = [
            v.broadcast(v.reshape(x, ()), [count])
            if x.size == 1
            else v.reshape(v.broadcast(x, self.shape), [count])
            for x in padded[:3]
        ]
        variant = routine if routine in ("binomial", "bounded_uint64") else ""
        args = self.generator, v.constant(address, "int64"), *vectors
        results = [((), "int64"), ((count,), "int64" if routine in _COUNTS else "float64")]
        self.generator, drawn = v.call(specialise(draws.draw, routine=variant), args, results)
        return v.reshape(drawn, self.shape)


def _beta(draw: Sampler, a: Value, b: Value) -> Value:
    """A kernel raises only at its end, and NumPy's loop never ends for a negative parameter."""
    return draw("beta", *(elementwise("select", compare("le", x, 0), np.nan, x) for x in (a, b)))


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
    chance = elementwise("select", compare("lt", 0, p), elementwise("minimum", p, 1), 0)
    return draw("binomial", chance, elementwise("maximum", v.cast(n, "int64"), 0))


def _integers(draw: Sampler, low: Value, high: Value) -> Value:
    """Stock's Numba code lets equal bounds pass, and gives that number."""
    is_ordered = v.by_backend(compare("lt", low, high), compare("le", low, high))
    low = v.require(low, is_ordered, ValueError, "low >= high")
    return draw(
        "bounded_uint64", low, sub(sub(high, low), v.cast(compare("lt", low, high), "int64"))
    )


def _categorical(draw: Sampler, p: Value) -> Value:
    """The last category takes what `p` leaves of 1, where stock would give one past it."""
    is_below = compare(
        "lt", v.running("add", p, p.ndim - 1), v.reshape(draw("standard_uniform"), (*draw.shape, 1))
    )
    passed = v.reshape(v.reduce("add", v.cast(is_below, "int64"), [len(draw.shape)]), draw.shape)
    return elementwise("minimum", passed, v.constant(p.shape[-1] - 1, "int64"))


def _dirichlet(draw: Sampler, alpha: Value) -> Value:
    """A gamma variate that is under a tiny bound is that bound times exp(-exponential / alpha).

    So a row that underflows is drawn again in logs. A gamma of shape 0 takes no random numbers.
    """
    weights = draw("standard_gamma", alpha)
    last = [weights.ndim - 1]
    if v.is_empty(weights):
        return weights
    underflows = compare("lt", v.reduce("maximum", weights, last), _TINY_WEIGHT)
    logs = div(draw("standard_gamma", v.cast(underflows, "float64")), elementwise("neg", alpha))
    redrawn = elementwise("exp", sub(logs, v.reduce("maximum", logs, last)))
    weights = elementwise("select", underflows, redrawn, weights)
    shares = div(weights, v.reduce("add", weights, last))
    return elementwise("select", compare("eq", alpha, 0), 0, shares)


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


def _has_no_minus_sign(x: Value) -> Value:
    """NumPy refuses -0.0 too, whose reciprocal shows its sign."""
    return elementwise("not", compare("lt", elementwise("minimum", x, div(1, x)), 0))


def _between(least: float, most: float) -> Callable[[Value], Value]:
    return lambda x: elementwise("and", compare("le", least, x), compare("le", x, most))


# A letter for each check of a parameter. NaN passes the first four, and fails the others.
_CHECKS: dict[str, Callable[[Value], Value]] = {
    "0": _has_no_minus_sign,
    "+": lambda x: elementwise("not", compare("le", x, 0)),
    "d": lambda x: elementwise("not", compare("lt", x, 0)),
    "z": lambda x: compare("neq", x, 0),
    "n": _between(-inf, inf),  # any number
    "s": _between(0, inf),  # a scale
    "S": lambda x: compare("lt", 0, x),  # a shape
    "p": _between(0, 1),  # a probability
    "P": lambda x: elementwise("and", compare("lt", 0, x), compare("le", x, 1)),
    "r": _between(0, _LARGEST_RATE),  # the rate of a Poisson count
}


class Law(NamedTuple):
    checks_on_c: str  # a letter of `_CHECKS` for each parameter, or "." for none
    checks_on_numba: str = ""  # where stock's Numba code raises, or never returns
    draw: Callable[..., Value] | None = None  # by default, NumPy's routine of the Op's own name


# The distributions that kernels can draw from, by the name of the Op's class.
LAWS = {
    **dict.fromkeys(("NormalRV", "LogNormalRV", "LogisticRV", "LaplaceRV"), Law(".0")),
    **dict.fromkeys(("ExponentialRV", "WeibullRV"), Law("0")),
    "BernoulliRV": Law("p", draw=_bernoulli),
    "BetaRV": Law("++", "++", _beta),
    "BetaClippedRV": Law("SS", "++", _clipped_beta),
    "BinomialRV": Law("0p", draw=_binomial),
    "CategoricalRV": Law(".", draw=_categorical),
    "CauchyRV": Law(".s", draw=_located("standard_cauchy")),
    "DirichletRV": Law("d", draw=_dirichlet),
    "GammaRV": Law("00"),
    "GeometricRV": Law("P", "z"),
    "GumbelRV": Law(".s"),
    "HalfCauchyRV": Law(".s", ".s", _located("standard_cauchy", "abs")),
    "HalfNormalRV": Law(".s", draw=_located("standard_normal", "abs")),
    "IntegersRV": Law("..", draw=_integers),
    "InvGammaRV": Law("00", "zz", _inverse_gamma),
    "NegBinomialRV": Law("SP", "nz", _negative_binomial),
    "ParetoRV": Law("Ss", "z", _pareto),
    "PoissonRV": Law("r"),
    "StudentTRV": Law("S.s", "z", _located("standard_t")),
    "UniformRV": Law("..", draw=_uniform),
    "VonMisesRV": Law(".0"),
    "WaldRV": Law("++", "zz"),
}


def translate(node: Apply, generator: Value, size: Value | None, *args: Value) -> list[Value]:
    op, name = node.op, type(node.op).__name__
    module = "pymc." if name == "BetaClippedRV" else "pytensor."
    require_supported(name in LAWS and type(op).__module__.startswith(module), f"it holds {name}")
    law, rank = LAWS[name], op.batch_ndim(node)
    wide = "int64" if name == "IntegersRV" else "float64"
    params = [
        v.with_axes(v.cast(x, wide), rank + n) for x, n in zip(args, op.ndims_params, strict=True)
    ]
    if size is None:
        shape = v.common_shape(*(x.shape[:rank] for x in params))
    else:
        same(size.size, rank)
        shape = tuple(static_ints(v.reshape(size, [rank])))
    for n, x in enumerate(params):
        for length, param_length in zip(shape, x.shape, strict=False):
            require_at_most(0, length)
            same(param_length, 1 if param_length == 1 else length)
        message = f"a parameter of the {op.name} distribution is out of range"
        letters = (checks[n : n + 1] for checks in (law.checks_on_c, law.checks_on_numba))
        holds = [_CHECKS[letter](x) if letter in _CHECKS else True for letter in letters]
        params[n] = v.require(x, v.by_backend(*holds), ValueError, message)
    draw = Sampler(generator, (*shape, *params[0].shape[rank : rank + op.ndim_supp]))
    drawn = law.draw(draw, *params) if law.draw else draw(op.name, *params)
    return [draw.generator, v.cast(drawn, node.outputs[1].dtype)]


def origin(generator: Value) -> Value:
    """Follows a generator back through draws and loops, to its first state."""
    while isinstance(generator.op, o.CallResult | o.LastState):
        first, second = generator.args
        generator = first.args[0] if isinstance(generator.op, o.CallResult) else second.args[1]
    return generator
