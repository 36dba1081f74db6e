"""The distributions whose parameters or draws are arrays."""

from math import inf, prod

from pytensor_fastpath.compiler.frontend.linear_algebra import matrix_product
from pytensor_fastpath.compiler.frontend.sampler import Sampler, address_of, probability
from pytensor_fastpath.compiler.frontend.splines import interval_of
from pytensor_fastpath.compiler.frontend.stacks import swapped
from pytensor_fastpath.compiler.frontend.vector_laws import all_of
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_at_most, require_supported, same
from pytensor_fastpath.compiler.ir.integers import static_int, static_ints
from pytensor_fastpath.compiler.ir.lengths import LONG, Length, Shape
from pytensor_fastpath.compiler.ir.tensors import (
    Value,
    add,
    compare,
    div,
    elementwise,
    mul,
    select,
    sub,
)
from pytensor_fastpath.compiler.library import draws
from pytensor_fastpath.compiler.runtime.programs import specialise

_TINY_WEIGHT = 1e-290
# NumPy lets the weights of a choice miss a sum of 1 by this much, for each dtype.
_CHOICE_TOLERANCES = {"float32": 2**-11.5, "float64": 2**-26}


def _total(x: Value) -> Value:
    return v.reduce("add", x, [x.ndim - 1])


def _is_shared(x: Value) -> bool:
    """Whether the whole batch has one vector of this parameter."""
    return all(n == 1 for n in x.shape[:-1])


def _length(x: Value) -> Length:
    require_supported(x.size == 1, "a size differs within its batch")
    require_at_most(0, length := static_int(x))
    return length


def categorical(draw: Sampler, p: Value) -> Value:
    """The last category takes what `p` leaves of 1, where stock would give one past it."""
    bounds, uniform = v.running("add", p, p.ndim - 1), draw("standard_uniform")
    if _is_shared(p) and p.shape[-1] >= LONG and uniform.size >= LONG:
        passed = interval_of(uniform, v.reshape(bounds, p.shape[-1:]), "left")
    else:
        is_below = compare("lt", bounds, v.reshape(uniform, (*draw.batch, 1)))
        passed = v.reshape(_total(v.cast(is_below, "int64")), draw.batch)
    return elementwise("minimum", passed, v.constant(p.shape[-1] - 1, "int64"))


def dirichlet(draw: Sampler, alpha: Value) -> Value:
    """A gamma variate that is under a tiny bound is that bound times exp(-exponential / alpha).

    So a row that underflows is drawn again in logs. A gamma of shape 0 takes no random numbers.
    """
    core, last = alpha.shape[-1:], [alpha.ndim - 1]
    weights = draw("standard_gamma", alpha, core=core)
    if v.is_empty(weights):
        return weights
    underflows = compare("lt", v.reduce("maximum", weights, last), _TINY_WEIGHT)
    exponentials = draw("standard_gamma", v.cast(underflows, "float64"), core=core)
    logs = div(exponentials, v.neg(alpha))
    redrawn = elementwise("exp", sub(logs, v.reduce("maximum", logs, last)))
    weights = select(underflows, redrawn, weights)
    return select(compare("eq", alpha, 0), 0, div(weights, _total(weights)))


def multinomial(draw: Sampler, n: Value, p: Value) -> Value:
    require_at_most(1, categories := p.shape[-1])
    fits = compare("le", _total(v.take_along(p, -1, 0, categories - 1)), 1 + 1e-12)
    p = v.require(p, v.by_backend(fits, True), ValueError, "sum(pvals[:-1]) > 1.0")
    rows = draw.members(probability(p))
    args = address_of("standard_uniform_fill"), draw.members(v.cast(n, "int64")), rows
    counts = draw.call(specialise(draws.multinomial), "multinomial", args, rows.shape, "int64")
    return v.reshape(counts, (*draw.batch, categories))


def stick_breaking(draw: Sampler, alpha: Value, breaks: Value) -> Value:
    alpha = v.reshape(v.cast(alpha, "float64"), (*alpha.shape, 1))
    alpha = select(compare("le", alpha, 0), 1, alpha)
    shares = draw("beta", 1, alpha, core=(_length(breaks),))
    ones = v.broadcast(v.constant(1.0), (*draw.batch, 1))
    left = v.running("mul", sub(1, shares), shares.ndim - 1)
    return mul(v.join([ones, left], -1), v.join([shares, ones], -1))


def matrix_normal(draw: Sampler, mean: Value, row_root: Value, column_root: Value) -> Value:
    noise = draw("standard_normal", core=(row_root.shape[-2], column_root.shape[-2]))
    return add(mean, matrix_product(row_root, matrix_product(noise, swapped(column_root))))


def interpolated(draw: Sampler, points: Value, pdf: Value, cdf: Value) -> Value:
    """Inverts the distribution function, which is a parabola between each two points."""
    require_supported(all(map(_is_shared, (points, pdf, cdf))), "its points differ within a batch")
    require_at_most(2, count := points.shape[-1])
    points, pdf, cdf = (v.reshape(x, [count]) for x in (points, pdf, cdf))
    uniform = draw("standard_uniform")
    place = interval_of(uniform, v.take(cdf, slice(1, count - 1)), "right")
    start, height, passed = (v.gather(x, [place]) for x in (points, pdf, cdf))
    end, next_height = (v.gather(x, [add(place, 1)]) for x in (points, pdf))
    # In units of the interval's width, the area up to t is height * t + rise * t**2 / 2.
    width, rise = sub(end, start), sub(next_height, height)
    twice_area = div(mul(2, sub(uniform, passed)), width)
    square = elementwise("maximum", add(mul(height, height), mul(rise, twice_area)), 0)
    fraction = div(twice_area, add(height, elementwise("sqrt", square)))
    return elementwise("minimum", add(start, mul(width, probability(fraction))), end)


def _population(draw: Sampler, items: Value) -> Length:
    """A number n stands for the items 0 to n - 1."""
    return items.shape[len(draw.batch)] if items.ndim > len(draw.batch) else _length(items)


def _picked(draw: Sampler, items: Value, places: Value, core: Shape) -> Value:
    """The items at `places`, which has a row for each member of the batch."""
    rank, count = len(draw.batch), prod(core)
    if items.ndim == rank:
        return v.reshape(places, (*draw.batch, *core))
    members = [
        v.reshape(v.arange(n), [n if k == axis else 1 for k in range(rank + 1)])
        for axis, n in enumerate(items.shape[:rank])
    ]
    picked = v.gather(items, [*members, v.reshape(places, (*draw.batch, count))])
    return v.reshape(picked, (*draw.batch, *core, *items.shape[rank + 1 :]))


def _shuffled(draw: Sampler, population: Length, count: Length) -> Value:
    args = [v.constant(n, "int64") for n in (prod(draw.batch), population, count)]
    source = specialise(draws.shuffled)
    return draw.call(source, "interval", args, (prod(draw.batch), count), "int64")


def permutation(draw: Sampler, items: Value) -> Value:
    population = _population(draw, items)
    return _picked(draw, items, _shuffled(draw, population, population), (population,))


def choice(draw: Sampler, items: Value, *weights_and_size: Value) -> Value:
    *weights, size = weights_and_size
    require_supported(_is_shared(size), "a size differs within its batch")
    population, core = _population(draw, items), tuple(static_ints(size).flat)
    for length in core:
        require_at_most(0, length)
    require_at_most(count := prod(core), population)
    if not weights:
        return _picked(draw, items, _shuffled(draw, population, count), core)
    same(weights[0].shape[-1], population)
    p, tolerance = v.cast(weights[0], "float64"), _CHOICE_TOLERANCES.get(weights[0].dtype, 0)
    is_whole = compare("le", elementwise("abs", sub(_total(p), 1)), tolerance)
    is_law = v.by_backend(all_of(is_whole, compare("le", 0, p)), True)
    p = v.require(p, is_law, ValueError, "p is not a vector of probabilities")
    is_positive = all_of(compare("lt", 0, p), compare("lt", p, inf))
    has_enough = compare("le", v.constant(count, "int64"), _total(v.cast(is_positive, "int64")))
    p = v.require(select(is_positive, p, 0), has_enough, ValueError, "p has too few non-zeros")
    args, shape = (draw.members(p), v.constant(count, "int64")), (prod(draw.batch), count)
    places = draw.call(specialise(draws.weighted), "standard_uniform", args, shape, "int64")
    return _picked(draw, items, places, core)
