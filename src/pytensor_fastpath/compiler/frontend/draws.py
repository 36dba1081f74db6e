"""Random variables in the tensor IR. A generator is the address of its state.

For a seed, the draws are those of PyTensor's Numba backend. Its C backend raises for a parameter
that is out of range, and so do the kernels for it.
"""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_at_most, require_supported, same
from pytensor_fastpath.compiler.ir.integers import static_ints
from pytensor_fastpath.compiler.ir.lengths import Shape
from pytensor_fastpath.compiler.ir.tensors import Value, compare, elementwise
from pytensor_fastpath.compiler.library import draws
from pytensor_fastpath.compiler.programs import specialise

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
        given = [
            x if isinstance(x, Value) else v.constant(float(x)) for x in (*parameters, 0, 0, 0)
        ]
        vectors = [
            v.broadcast(v.reshape(x, ()), [count])
            if x.size == 1
            else v.reshape(v.broadcast(x, self.shape), [count])
            for x in given[:3]
        ]
        own = routine if routine in ("binomial", "bounded_uint64") else ""
        args = self.generator, v.constant(address, "int64"), *vectors
        results = [((), "int64"), ((count,), "int64" if routine in _COUNTS else "float64")]
        self.generator, drawn = v.call(specialise(draws.draw, routine=own), args, results)
        return v.reshape(drawn, self.shape)


def _beta(draw: Sampler, a: Value, b: Value) -> Value:
    """NumPy's loop would never end for a negative parameter."""
    return draw("beta", *(elementwise("select", compare("lt", x, 0), np.nan, x) for x in (a, b)))


def _clipped_beta(draw: Sampler, a: Value, b: Value) -> Value:
    return elementwise("clip", _beta(draw, a, b), np.nextafter(0, 1), np.nextafter(1, 0))


def _binomial(draw: Sampler, n: Value, p: Value) -> Value:
    chance = elementwise("select", compare("lt", 0, p), elementwise("minimum", p, 1), 0)
    return draw("binomial", chance, elementwise("maximum", v.cast(n, "int64"), 0))


def _integers(draw: Sampler, low: Value, high: Value) -> Value:
    checked = v.require(low, compare("lt", low, high), ValueError, "low >= high")
    return draw("bounded_uint64", checked, sub(sub(high, low), 1))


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
    return div(weights, v.reduce("add", weights, last))


def _negative_binomial(draw: Sampler, n: Value, p: Value) -> Value:
    """It is a Poisson count whose rate is a gamma variate, which must fit as NumPy requires."""
    rate = mul(div(sub(1, p), p), add(n, mul(10, elementwise("sqrt", n))))
    fits = elementwise("not", compare("lt", _LARGEST_RATE, rate))
    n = v.require(n, fits, ValueError, "n too large or p too small", is_waived_on_numba=True)
    return draw("negative_binomial", n, p)


def _located(routine: str, fold: str = "cast") -> Callable[..., Value]:
    def law(draw: Sampler, *parameters: Value) -> Value:
        *own, location, scale = parameters
        return add(location, mul(scale, elementwise(fold, draw(routine, *own))))

    return law


# By the name of the Op's class: what its parameters must be, and how it is drawn, unless by NumPy's
# routine of the Op's own name. A parameter is anything (.), not negative (0), positive (+), a
# probability (p) or a Poisson rate (r).
LAWS: dict[str, tuple[str, Callable[..., Value] | None]] = {
    **dict.fromkeys(("NormalRV", "LogNormalRV", "LogisticRV", "LaplaceRV"), (".0", None)),
    **dict.fromkeys(("GumbelRV", "VonMisesRV"), (".0", None)),
    **dict.fromkeys(("ExponentialRV", "WeibullRV"), ("0", None)),
    **{"GammaRV": ("00", None), "WaldRV": ("++", None), "PoissonRV": ("r", None)},
    **{"GeometricRV": ("p", None), "NegBinomialRV": ("+p", _negative_binomial)},
    **{"BetaRV": ("++", _beta), "BetaClippedRV": ("++", _clipped_beta)},
    **{"BinomialRV": ("0p", _binomial), "IntegersRV": ("..", _integers)},
    **{"CategoricalRV": (".", _categorical), "DirichletRV": ("0", _dirichlet)},
    "UniformRV": ("..", lambda draw, low, high: draw("uniform", low, sub(high, low))),
    "HalfNormalRV": (".0", _located("standard_normal", "abs")),
    "CauchyRV": (".0", _located("standard_cauchy")),
    "HalfCauchyRV": (".0", _located("standard_cauchy", "abs")),
    "StudentTRV": ("+.0", _located("standard_t")),
    "InvGammaRV": ("+0", lambda draw, shape, scale: div(1, draw("gamma", shape, div(1, scale)))),
    "BernoulliRV": (
        "p",
        lambda draw, p: elementwise("not", compare("lt", p, draw("standard_uniform"))),
    ),
    "ParetoRV": (
        "+0",
        lambda draw, b, scale: mul(
            elementwise("pow", sub(1, draw("standard_uniform")), div(-1, b)), scale
        ),
    ),
}


def _holds(kind: str, x: Value) -> Value:
    if kind in "0+":  # as in NumPy, NaN passes
        return elementwise("not", compare("lt" if kind == "0" else "le", x, 0))
    most = {"p": 1, "r": _LARGEST_RATE}.get(kind, inf)
    return elementwise("and", compare("le", 0, x), compare("le", x, most))


def translate(node: Apply, generator: Value, size: Value | None, *args: Value) -> list[Value]:
    op, name = node.op, type(node.op).__name__
    module = "pymc." if name == "BetaClippedRV" else "pytensor."
    require_supported(name in LAWS and type(op).__module__.startswith(module), f"it holds {name}")
    (kinds, law), rank = LAWS[name], op.batch_ndim(node)
    wide = "int64" if name == "IntegersRV" else "float64"
    given = [
        v.with_axes(v.cast(x, wide), rank + n) for x, n in zip(args, op.ndims_params, strict=True)
    ]
    if size is None:
        shape = v.common_shape(*(x.shape[:rank] for x in given))
    else:
        same(size.size, rank)
        shape = tuple(static_ints(v.reshape(size, [rank])))
    for n, x in enumerate(given):
        for length, own in zip(shape, x.shape, strict=False):
            require_at_most(0, length)
            same(own, 1 if own == 1 else length)
        if kinds[n] != ".":
            message = f"a parameter of the {op.name} distribution is out of range"
            given[n] = v.require(
                x, _holds(kinds[n], x), ValueError, message, is_waived_on_numba=True
            )
    draw = Sampler(generator, (*shape, *given[0].shape[rank : rank + op.ndim_supp]))
    drawn = law(draw, *given) if law else draw(op.name, *given)
    return [draw.generator, v.cast(drawn, node.outputs[1].dtype)]


def origin(generator: Value) -> Value:
    """The generator that this is a later state of."""
    while generator.name in ("output", "last"):
        first, second = generator.args
        generator = first.args[0] if generator.name == "output" else second.args[1]
    return generator
