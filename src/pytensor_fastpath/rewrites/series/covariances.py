"""Finds a covariance that is diagonal noise plus polynomials of the lag times its exponentials."""

import math
from collections import defaultdict
from functools import reduce
from operator import truediv
from typing import Any, NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath.graphs.patterns import (
    op_of,
    scalar_op_of,
    scalar_value,
    shape_of,
    unshuffled,
)
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.framework.values import is_data
from pytensor_fastpath.rewrites.series.filters import KernelTerm
from pytensor_fastpath.rewrites.series.formulas import (
    Floored,
    Formulas,
    Lag,
    LagDecay,
    NotASeries,
    OnDiagonal,
    Quantity,
)
from pytensor_fastpath.rewrites.series.ops import Layout, SeriesCovariance, flattened
from pytensor_fastpath.rewrites.series.polynomials import (
    ONE,
    Polynomial,
    Product,
    added,
    divided,
    multiplied,
    split,
)

# A floor is expanded to first order, which is exact to rounding up to this rate**2 * floor.
_LARGEST_FLOOR = 1e-11
_OTHER_FORM = "its kernel is not a sum of polynomials of the distance times its exponentials"


class Series(NamedTuple):
    times: Variable
    noise: Variable
    layout: Layout
    numbers: list[Variable]


def as_series(matrix: Variable, context: Context) -> Series:
    """Raises `NotASeries` if the matrix is of another kind."""
    if isinstance(op := op_of(source := unshuffled(matrix)[0]), SeriesCovariance):
        times, noise, *numbers = source.owner.inputs
        return Series(times, noise, op.layout, numbers)
    formulas = Formulas(context)
    variances: Polynomial = {}
    by_decay: dict[Product, Polynomial] = defaultdict(dict)
    for product, weight in formulas.of(matrix).items():
        diagonal, rest = split(product, OnDiagonal)
        if diagonal and not split(rest, Quantity)[1]:
            variances = added(variances, {rest: weight})
        else:
            decays, rest = split(product, LagDecay)
            by_decay[decays][rest] = weight
    if (times := formulas.times) is None:
        raise NotASeries
    if not context.walked(is_data, times):
        raise NotASeries("its times are not data")
    whole = times.owner.inputs[0] if isinstance(scalar_op_of(times), ps.Cast) else times
    if whole.dtype == "int64":
        times = (whole - whole[:1].sum()).astype("float64")  # nanoseconds do not fit in a float
    times = pt.specify_shape(times, matrix.type.shape[-1:])
    terms = [term for group in by_decay.items() for term in _terms(formulas, *group)]
    noise = formulas.built(variances)
    noise = pt.full(shape_of(times), noise) if noise.ndim == 0 else noise
    read = {x for x, _ in formulas.known}
    for length in (*shape_of(times), *(n for n in formulas.lengths if _measured(n) not in read)):
        noise = pt.specify_shape(noise, [scalar_value(length) or length])
    return Series(times, noise, *flattened(terms))


def _measured(length: Variable) -> Variable | None:
    """The matrix, if this is the length of one of its sides."""
    shape = length.owner.inputs[0] if isinstance(op_of(length), Subtensor) else length
    if isinstance(op_of(shape), Shape | Shape_i) and (x := shape.owner.inputs[0]).ndim == 2:
        return x if 1 not in x.type.shape else None
    return None


def _terms(formulas: Formulas, decays: Any, polynomial: Polynomial) -> list[KernelTerm]:
    distances = {decay.distance for decay, _ in decays}
    if len(distances) > 1:
        raise NotASeries("its kernel is a product of kernels")
    distance = next(iter(distances), None)
    rate = added(*({decay.rate[0]: n * decay.rate[1]} for decay, n in _in_order(decays)))
    # The coefficients by their powers of the lag and of the floored distance.
    entries: dict[tuple[int, int], Polynomial] = defaultdict(dict)
    for product, weight in polynomial.items():
        factors, rest = split(product, Quantity)
        powers: dict[Any, int] = dict(rest)
        key = powers.pop(Lag(), 0), powers.pop(distance, 0)
        is_scaled = any(getattr(name, "role", None) is not None for name, _ in factors)
        if powers or is_scaled or (distance is None and key != (0, 0)):
            raise NotASeries(_OTHER_FORM)
        entries[key][factors] = weight
    if isinstance(distance, Floored):
        return _floored_terms(formulas, distance, rate, entries)
    return [_plain_term(formulas, {power: x for (power, _), x in entries.items()}, rate)]


def _in_order(decays: Any) -> list[Any]:
    """The order of a set changes from run to run, and with it the graph and its cached code."""
    return sorted(decays, key=lambda pair: sorted((x.number, n) for x, n in pair[0].rate[0]))


def _built(formulas: Formulas, coefficients: dict[int, Polynomial]) -> list[Variable]:
    return [formulas.built(coefficients.get(k, {})) for k in range(max(coefficients) + 1)]


def _plain_term(
    formulas: Formulas, coefficients: dict[int, Polynomial], rate: Polynomial
) -> KernelTerm:
    """Its scale is its rate, if the coefficients hold the rate's powers, which then cancel."""
    speed = formulas.built(rate)
    scaled = {k: divided(x, rate, k) for k, x in coefficients.items()}
    if all(x is not None for x in scaled.values()):
        return KernelTerm(_built(formulas, scaled), formulas.built({ONE: 1.0}), speed)  # type: ignore[arg-type]
    scale = pt.maximum(abs(speed), 1)
    numbers = [
        reduce(truediv, [scale] * k, x) for k, x in enumerate(_built(formulas, coefficients))
    ]
    return KernelTerm(numbers, speed / scale, scale)


def _floored_terms(
    formulas: Formulas, distance: Floored, rate: Polynomial, entries: dict[Any, Polynomial]
) -> list[KernelTerm]:
    """For a smooth f and the scaled lag r, f(sqrt(r**2 + floor)) is f(r) + floor * f'(r) / 2r."""
    floor, scale = distance.floor, formulas.built(dict([distance.scale]))
    if set(rate) != {ONE} or not (0 < (speed := rate[ONE]) <= math.sqrt(_LARGEST_FLOOR / floor)):
        raise NotASeries("its distance has a floor that is not negligible")
    coefficients: dict[int, Polynomial] = defaultdict(dict)
    for (lags, n), entry in entries.items():
        if (x := divided(entry, dict([distance.scale]), lags)) is None:
            raise NotASeries(_OTHER_FORM)
        for power, weight in ((n, 1), (n - 1, -speed * floor / 2), (n - 2, n * floor / 2)):
            if weight and power >= 0:
                change = multiplied(x, {ONE: weight})
                coefficients[lags + power] = added(coefficients[lags + power], change)
    term = KernelTerm(_built(formulas, coefficients), formulas.built(rate), scale)
    if set(entries) == {(0, 0)}:
        depth = multiplied(entries[0, 0], {ONE: math.expm1(-speed * math.sqrt(floor))})
        sharpness = formulas.built({ONE: 1 / math.sqrt(floor)})
        return [term, KernelTerm([formulas.built(depth)], term.rate, scale, sharpness)]
    # What was left out above, in 1 / r, cancels if the kernel has no slope at its peak.
    height = entries.get((0, 0), {})
    slope = added(entries.get((0, 1), {}), multiplied(height, {ONE: -speed}))
    largest = max(map(abs, height.values()), default=0)
    if (1, 0) in entries or any(abs(weight) > 1e-10 * largest for weight in slope.values()):
        raise NotASeries(_OTHER_FORM)
    return [term]
