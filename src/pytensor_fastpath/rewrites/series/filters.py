"""The Cholesky factor of a sum of polynomials times exponentials, applied in linear time.

Given the points so far, a term's mean at a distance r is (f[0] + f[1] r + ...) exp(-rate r). Those
coefficients are the filter's state. Beside them it carries their covariance, which is the part of
the prior's that the points explain. So a step subtracts just what a dense factorisation does.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable

from pytensor_fastpath.rewrites.series.recurrences import ScalarStep, recurrence, scalars

_TINY, _HUGE = np.float64(1e-300), np.float64(1e50)


class KernelTerm(NamedTuple):
    """polynomial(r) * exp(-rate * r) at r = scale * lag, with the constant coefficient first.

    The scale keeps the powers of a length scale out of the coefficients, where they would overflow.
    """

    coefficients: Sequence[Variable]
    rate: Variable
    scale: Variable
    # With this, the term is what a floor under the distance takes off a kernel's peak. It falls
    # as 1 / r, and the filter holds it exactly between neighbours and between equal times.
    sharpness: Variable | None = None

    def at(self, lags: Variable) -> tuple[Variable, Variable]:
        """r and the decay. Where the decay is zero so is r, since its powers may be infinite."""
        decay = pt.exp(-self.rate * (r := self.scale * lags))
        r = pt.where(pt.eq(decay, 0), 0, r)
        if self.sharpness is None:
            return r, decay
        share = 1 / (pt.sqrt(1 + (x := self.sharpness * r) ** 2) + x)  # of the floor, left at r
        return r, decay * share * (1 + self.rate / (2 * self.sharpness) * (1 - share))


def dense_covariance(times: Variable, noise: Variable, terms: Sequence[KernelTerm]) -> Variable:
    lags, total = abs(times[:, None] - times), pt.eye(times.shape[0], dtype="float64") * noise
    for term in terms:
        *lower, polynomial = term.coefficients
        r, decay = term.at(lags)
        for coefficient in reversed(lower):
            polynomial = polynomial * r + coefficient
        total += polynomial * decay
    return total


def floor_error(
    times: Variable, noise: Variable, terms: Sequence[KernelTerm], solves: bool
) -> Variable:
    """An estimate of the filter's relative error from the terms that have a sharpness.

    The steps from a point to the two on its sides have a correlation, which the filter leaves out.
    The sides are its neighbours, and also the points a power of two away, for which the noise is
    averaged. Each stride k thus samples every k-th point, which finds clusters and repeated times.
    """
    numbers = pt.ones_like(times, dtype="int64").cumsum()  # JAX has no `arange` of an open length
    strides = pt.stack([pt.ones_like(numbers), 2 * (numbers & -numbers)])
    before = abs(times - times[pt.maximum(numbers - 1 - strides, 0)])
    after = abs(times - times[pt.minimum(numbers + strides, times.shape[0]) - 1])
    correlations = pt.zeros((), "float64")
    for term in terms:
        if term.sharpness is not None:
            # Lags are in units of the floor here, and the limits keep 0 / 0 and inf / inf away.
            both, typical = (
                pt.minimum(term.sharpness * term.scale * x, _HUGE)
                for x in (before + after, pt.sqrt(before) * pt.sqrt(after))
            )
            depth = abs(term.coefficients[0])
            variance = 2 * (abs(noise) * (1 / strides.astype("float64")) + depth * typical) + _TINY
            falloff = (1 + both + typical**2) * (1 + both)
            correlations += depth * typical**2 / (falloff * variance)
    # A product adds up many errors, while a solve shows the largest ones.
    if solves:
        return pt.sqrt((correlations**2).sum() / times.shape[0])
    return correlations.sum() / times.shape[0]


@cache
def _step(sizes: tuple[int, ...], solves: bool) -> ScalarStep:
    count, starts = sum(sizes), [0, *accumulate(sizes)][:-1]
    pairs = [(i, j) for i in range(count) for j in range(i + 1)]
    means, triangle = scalars(count), scalars(len(pairs))
    [noise, operand], prior = scalars(2), scalars(count)
    gaps, decays = scalars(len(sizes)), scalars(len(sizes))
    decay = [x for x, size in zip(decays, sizes, strict=True) for _ in range(size)]

    def shifted(coefficients: Sequence[Variable]) -> list[Variable]:
        """Each term's polynomial about the next point, by Horner's scheme."""
        x = list(coefficients)
        for start, size, gap in zip(starts, sizes, gaps, strict=True):
            for first in range(start, start + size - 1):
                for k in reversed(range(first, start + size - 1)):
                    x[k] = x[k] + gap * x[k + 1]
        return x

    def rows(entries: Sequence[Variable]) -> list[list[Variable]]:
        at = dict(zip(pairs, entries, strict=True))
        return [[at[max(i, j), min(i, j)] for j in range(count)] for i in range(count)]

    def observed(x: Sequence[Variable]) -> Variable:
        return ps.add(*(x[k] for k in starts)) if len(starts) > 1 else x[0]

    moved = [shifted(column) for column in zip(*map(shifted, rows(triangle)), strict=True)]
    explained = [moved[i][j] * (decay[i] * decay[j]) for i, j in pairs]
    expected = [x * factor for x, factor in zip(shifted(means), decay, strict=True)]
    unexplained = [x - observed(row) for x, row in zip(prior, rows(explained), strict=True)]
    variance = observed(unexplained) + noise
    precision = ps.reciprocal(variance)
    gains = [x * precision for x in unexplained]
    surprise = operand - observed(expected) if solves else operand * ps.sqrt(variance)
    state = [
        *(x + gain * surprise for x, gain in zip(expected, gains, strict=True)),
        *(x + unexplained[i] * gains[j] for x, (i, j) in zip(explained, pairs, strict=True)),
    ]
    return ScalarStep(
        [means + triangle, *([x] for x in (*gaps, *decays, noise, operand, *prior))],
        [state, [variance], [surprise if solves else observed(expected) + surprise]],
    )


def filtered(
    times: Variable, noise: Variable, terms: Sequence[KernelTerm], operand: Variable, solves: bool
) -> list[Variable]:
    """The factor's diagonal, and its solve or product with a vector or matrix.

    The times must be in ascending or descending order.
    """
    lags = abs(times - pt.concatenate([times[:1], times[:-1]]))
    gaps, decays = zip(*(term.at(lags) for term in terms), strict=True)
    # The gradient squares a variance, so the filter works in a unit in which that is near one.
    least_noise = abs(
        (noise if noise.type.shape[0] else pt.concatenate([noise, [1 / _TINY]])).min()
    )
    unit = sum((abs(term.coefficients[0]) for term in terms), least_noise)
    per_unit, size, per_size = map(disconnected_grad, (1 / unit, pt.sqrt(unit), unit**-0.5))
    prior = [x * per_unit for term in terms for x in term.coefficients]
    scaled = operand * per_size if solves else operand
    arguments = [*gaps, *decays, noise * per_unit, scaled, *prior]
    padded = (pt.shape_padright(x, operand.ndim - x.ndim) for x in arguments)
    step = _step(tuple(len(term.coefficients) for term in terms), solves)
    variances, results = (x[:, 0] for x in recurrence(step, *(x[:, None] for x in padded)))
    roots = pt.sqrt(variances)
    diagonal = size * (roots if roots.ndim == 1 else roots[:, 0])
    return [diagonal, results / roots if solves else results * size]
