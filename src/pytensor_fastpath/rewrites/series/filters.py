"""The Cholesky factor of a sum of polynomials times exponentials, applied in linear time.

Given the points so far, a term's mean after a lag d is (f[0] + f[1] d + ...) exp(-rate d). Those
coefficients are the filter's state. Beside them it carries their covariance, which is the part of
the prior's that the points explain. So a step subtracts just what a dense factorisation does.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pytensor_fastpath.rewrites.series.recurrences import ScalarStep, recurrence, scalars


class KernelTerm(NamedTuple):
    """polynomial(lag) * exp(-rate * lag), with the constant coefficient first."""

    coefficients: Sequence[Variable]
    rate: Variable
    # With this, the term is what a floor under the distance takes off a kernel's peak. It falls
    # as 1 / lag, and the filter holds it exactly between neighbours and between equal times.
    sharpness: Variable | None = None

    def decay(self, lags: Variable) -> Variable:
        decay = pt.exp(-self.rate * lags)
        if self.sharpness is None:
            return decay
        return decay / (pt.sqrt(1 + (x := self.sharpness * lags) ** 2) + x)


def dense_covariance(times: Variable, noise: Variable, terms: Sequence[KernelTerm]) -> Variable:
    lags, total = abs(times[:, None] - times), pt.eye(times.shape[0], dtype="float64") * noise
    for term in terms:
        *lower, polynomial = term.coefficients
        for coefficient in reversed(lower):
            polynomial = polynomial * lags + coefficient
        total += polynomial * term.decay(lags)
    return total


@cache
def _step(sizes: tuple[int, ...], solves: bool) -> ScalarStep:
    count, starts = sum(sizes), [0, *accumulate(sizes)][:-1]
    pairs = [(i, j) for i in range(count) for j in range(i + 1)]
    means, triangle = scalars(count), scalars(len(pairs))
    [gap, noise, operand], decays, prior = scalars(3), scalars(len(sizes)), scalars(count)
    decay = [x for x, size in zip(decays, sizes, strict=True) for _ in range(size)]

    def shifted(coefficients: Sequence[Variable]) -> list[Variable]:
        """Each term's polynomial about the next point, by Horner's scheme."""
        x = list(coefficients)
        for start, size in zip(starts, sizes, strict=True):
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
        [means + triangle, [gap], [noise], [operand], *([x] for x in (*decays, *prior))],
        [state, [variance], [surprise if solves else observed(expected) + surprise]],
    )


def filtered(
    times: Variable, noise: Variable, terms: Sequence[KernelTerm], operand: Variable, solves: bool
) -> list[Variable]:
    """The factor's diagonal, and its solve or product with a vector or matrix.

    The times must be in ascending or descending order.
    """
    gaps = abs(times - pt.concatenate([times[:1], times[:-1]]))
    prior = [x for term in terms for x in term.coefficients]
    arguments = [gaps, noise, operand, *(term.decay(gaps) for term in terms), *prior]
    padded = (pt.shape_padright(x, operand.ndim - x.ndim) for x in arguments)
    step = _step(tuple(len(term.coefficients) for term in terms), solves)
    variances, results = (x[:, 0] for x in recurrence(step, *(x[:, None] for x in padded)))
    roots = pt.sqrt(variances)
    return [roots if roots.ndim == 1 else roots[:, 0], results / roots if solves else results]
