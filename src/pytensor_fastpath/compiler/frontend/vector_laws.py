"""The common laws as formulas, which draw a long array in vector lanes.

The generator gives a key for each array of uniforms, whose entries are a hash of that key and
their index. An entry that a formula does not serve is marked as negative, and NumPy's routine then
draws it. That keeps the law, since a mark depends only on the parameters or on a rejection.
"""

from collections.abc import Callable
from functools import partial
from math import inf, pi, prod
from typing import Any

from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.lengths import Shape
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
from pytensor_fastpath.compiler.library import draws
from pytensor_fastpath.compiler.runtime.programs import specialise

exp, log, log1p, square_root, all_of = (
    partial(elementwise, name) for name in ("exp", "log", "log1p", "sqrt", "and")
)

# Inversion takes a step for each count. Up to this many, it beats NumPy's rejection methods.
_MOST_STEPS = 128.0


def as_vectors(shape: Shape, *arrays: Value) -> list[Value]:
    """The arrays, spread to a shape and flattened, for a kernel's arguments."""
    count = prod(shape)
    return [
        v.broadcast(v.reshape(x, ()), [count])
        if x.size == 1
        else v.reshape(v.broadcast(x, shape), [count])
        for x in arrays
    ]


class Uniforms:
    """Independent arrays of one shape. `seeds` has two uniform numbers for each."""

    SEEDS = 8  # enough for the four arrays of a gamma variate

    def __init__(self, seeds: Value, shape: Shape) -> None:
        self._keys, self.shape, self._used = v.cast(mul(seeds, 2.0**63), "int64"), shape, 0

    def __call__(self) -> Value:
        """Odd multiples of 2**-53, so neither 0 nor 1."""
        key = (v.take(self._keys, slice(n, n + 1)) for n in (self._used, self._used + 1))
        self._used += 2
        index = v.reshape(v.arange(prod(self.shape)), self.shape)
        return elementwise("random_uniform", index, *key, dtype="float64")


def _standard_normal(uniforms: Uniforms) -> Value:
    """Box and Muller's method."""
    return mul(square_root(mul(log(uniforms()), -2)), elementwise("cos", mul(uniforms(), pi)))


def _normal(uniforms: Uniforms, mean: Value, scale: Value) -> Value:
    return add(mean, mul(scale, _standard_normal(uniforms)))


def _gamma(uniforms: Uniforms, shape: Value, scale: Any = 1) -> Value:
    """One try of Marsaglia and Tsang's method, which rejects under 5%."""
    is_small = compare("lt", shape, 1)
    d = sub(select(is_small, add(shape, 1), shape), 1 / 3)
    z = _standard_normal(uniforms)
    root = add(1, div(z, square_root(mul(d, 9))))
    cube = mul(root, root, root)
    log_ratio = add(mul(z, z, 0.5), mul(d, add(sub(1, cube), log(cube))))
    is_accepted = all_of(compare("lt", 0, shape), compare("lt", log(uniforms()), log_ratio))
    shrinking = select(is_small, exp(div(log(uniforms()), shape)), 1)
    return select(is_accepted, mul(mul(d, cube, shrinking), scale), -1)


def _count(uniforms: Uniforms, log_of_zero: Value, first: Value, rise: Value) -> Value:
    """Inverts a law whose chance of k + 1 is that of k times (first + k * rise) / (k + 1)."""
    spread = div(1, sub(1, rise))  # the variance over the mean, and the scale of a long tail
    mean = mul(first, spread)
    reach = add(mean, mul(4, add(square_root(mul(mean, spread)), spread)))
    is_short = all_of(
        compare("le", 0, first), compare("lt", rise, 1), compare("le", reach, _MOST_STEPS)
    )
    operands = uniforms(), select(is_short, exp(log_of_zero), inf), first, rise
    results = [((prod(uniforms.shape),), "int64")]
    [counts] = v.call(specialise(draws.inverted), as_vectors(uniforms.shape, *operands), results)
    return v.reshape(counts, uniforms.shape)


def _poisson(uniforms: Uniforms, rate: Value) -> Value:
    return _count(uniforms, neg(rate), rate, v.constant(0.0))


def _negative_binomial(uniforms: Uniforms, n: Value, p: Value) -> Value:
    return _count(
        uniforms, mul(n, log(p)), select(compare("lt", 0, n), mul(n, sub(1, p)), -1), sub(1, p)
    )


def _binomial(uniforms: Uniforms, p: Value, trials: Value) -> Value:
    """Counts the rarer outcome."""
    n, rare = v.cast(trials, "float64"), elementwise("minimum", p, sub(1, p))
    odds = div(rare, sub(1, rare))
    log_of_zero = mul(n, log1p(neg(rare)))
    count = _count(uniforms, log_of_zero, mul(n, odds), neg(odds))
    is_drawn = all_of(compare("le", 0, count), compare("le", count, trials))
    return select(is_drawn, select(compare("lt", 0.5, p), sub(trials, count), count), -1)


# These stand in for NumPy's routines of the same names.
EXACT: dict[str, Callable[..., Value]] = {
    "standard_uniform": lambda uniforms: uniforms(),
    "uniform": lambda uniforms, low, width: add(low, mul(width, uniforms())),
    "standard_normal": _standard_normal,
    "normal": _normal,
    "lognormal": lambda *arguments: exp(_normal(*arguments)),
    "exponential": lambda uniforms, scale: mul(scale, neg(log(uniforms()))),
}
# These may mark entries.
PARTIAL: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("gamma", "standard_gamma"), _gamma),
    "poisson": _poisson,
    "negative_binomial": _negative_binomial,
    "binomial": _binomial,
}
