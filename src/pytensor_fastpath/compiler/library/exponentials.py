"""Matrix exponentials and their Fréchet derivatives, by scaling and squaring a Taylor polynomial.

The work arrays have the axes (part, row, column, lane). Each lane holds another matrix of the
stack; large matrices have one lane, and go to BLAS. Part 0 is the matrix, and part 1, if there is
one, its derivative in a given direction.

A matrix near the identity would lose its digits to that identity. So each 1 on the diagonal is
kept apart, until its entry has decayed to a half. Needless squarings then do no harm, and the
slow rates of a stiff system stay accurate beside the fast ones.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.library.lanes import add_lane_product, gather
from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    check_signals,
    clear,
    primitive,
    result,
    rolled,
    simd_range,
    vector_lanes,
)
from pytensor_fastpath.compiler.subset.lapack import PLAIN, gemm

# The polynomial is one of degree 4 in the fourth power, whose coefficients hold the lower powers.
_POWERS = 4
_DEGREE = _POWERS**2
# Up to these norms, the terms beyond the degrees 8, 12 and 16 are below the rounding error.
_NORMS = 0.05, 0.3, 0.78
# An entry that only a higher power of a small matrix reaches is near underflow.
_HIGHEST_POWER = 128
# Small powers save at most this many squarings: a larger matrix would cancel in its polynomial.
_MOST_SPARED = 5
# From this many rows, a product is worth a check for Ctrl-C.
_LONG_PRODUCT = 2**8


class ExponentialParams(KernelParams):
    rows: int | None  # of matrices that run in lanes, or None for BLAS


def _add_product(a: Array, b: Array, out: Array) -> None:
    """Adds `a @ b` to `out`, and with two parts its derivative by the product rule."""
    parts, n, _, _ = a.shape
    for term in range(rolled(2 * parts - 1)):
        left, right = term // 2, term % 2
        if ExponentialParams.rows:
            add_lane_product(a[left], b[right], out[left + right])
        else:
            gemm(PLAIN, PLAIN, n, n, n, 1.0, b[right], n, a[left], n, 1.0, out[left + right], n)
    if n >= _LONG_PRODUCT:
        check_signals()


def _norms(x: Array, norms: Array) -> Array:
    """The largest sum of magnitudes in a row of part 0, for each lane."""
    _, n, _, lanes = x.shape
    clear(norms)
    for i in range(rolled(n)):
        for lane in simd_range(lanes):
            total = x.dtype(0)
            for j in simd_range(n):
                total += abs(x[0, i, j, lane])
            norms[lane] = max(norms[lane], total)
    return norms


def _rescale(x: Array, factors: Array) -> None:
    entries = x.reshape((x.size // factors.size, factors.size))
    for e in range(rolled(entries.shape[0])):
        for lane in simd_range(factors.size):
            entries[e, lane] *= factors[lane]


def _fewest_squarings(x: Array) -> Any:
    """In a long chain of states, a tiny chance must not become 0 for want of a high power."""
    n, entries = x.shape[1], x[0].reshape(x[0].size)
    if n - 1 <= _DEGREE:
        return 0
    zeros = 0
    for e in simd_range(entries.size):
        zeros += entries[e] == 0
    fewest = 0
    while 4 * zeros > entries.size and _DEGREE << fewest < min(n - 1, _HIGHEST_POWER):
        fewest += 1
    return fewest


def _scale_down(x: Array, scales: Array, fewest: Any) -> Any:
    """Halves each matrix until its norm is small, and returns the most halvings of any lane.

    A matrix with an entry that is not finite gets the scale NaN, which needs no squaring.
    """
    norms = _norms(x, np.empty(scales.size, x.dtype))
    halvings = fewest
    for lane in simd_range(scales.size):
        scales[lane] = (1 + 0 * norms[lane]) / x.dtype(1 << fewest)
    while True:
        large = 0
        for lane in simd_range(scales.size):
            is_large = norms[lane] * scales[lane] > _NORMS[-1]
            large += is_large
            scales[lane] = scales[lane] / 2 if is_large else scales[lane]
        if large == 0:
            break
        halvings += 1
    _rescale(x, scales)
    return halvings


def _is_within(norm: Any, third: Any, fourth: Any) -> Any:
    """Whether powers with these norms bound the series' tail as a matrix of that norm would."""
    return third <= norm * norm * norm and fourth <= norm * norm * norm * norm


def _economise(powers: Array, scales: Array, halvings: Any, fewest: Any) -> tuple[Any, Any]:
    """The squarings and the steps of Horner's scheme that one matrix needs, by its powers."""
    factor = np.empty(1, powers.dtype)
    third, fourth = _norms(powers[2], factor)[0], _norms(powers[3], factor)[0]
    spared = 0
    growth = 1.0
    while spared < min(halvings - fewest, _MOST_SPARED):
        if not _is_within(_NORMS[-1] / (2 * growth), third, fourth):
            break
        spared += 1
        growth *= 2
    scales[0], factor[0] = scales[0] * growth, 1
    for k in range(_POWERS if spared else 0):
        factor[0] *= growth
        _rescale(powers[k], factor)
    steps = _POWERS
    for k in range(len(_NORMS) - 1):
        steps -= (
            halvings == 0 and powers.shape[2] - 1 > _DEGREE and _is_within(_NORMS[k], third, fourth)
        )
    return halvings - spared, steps


def _polynomial(powers: Array, coefficients: Array, steps: Any, totals: Array) -> None:
    """Writes the Taylor polynomial, less the identity, to `totals[0]`, by Horner's scheme."""
    size = totals[0].size
    terms, sums = powers.reshape((_POWERS, size)), totals.reshape((2, size))
    for step in range(rolled(steps)):
        remaining = steps - 1 - step
        new, weights = remaining % 2, coefficients[remaining * _POWERS + 1 :]
        for e in simd_range(size):
            total = weights[_POWERS - 1] * terms[_POWERS - 1, e]
            for k in range(_POWERS - 2, -1, -1):
                total += weights[k] * terms[k, e]
            sums[new, e] = total
        if step > 0:
            _add_product(powers[_POWERS - 1], totals[1 - new], totals[new])


def _square(x: Array, ones: Array, scales: Array, squared: Array) -> None:
    """Squares `x + diag(ones)` in each lane whose scale is below 1, and doubles that scale."""
    parts, n, _, lanes = x.shape
    _add_product(x, x, clear(squared))
    for row in range(rolled(parts * n)):
        part, i = row // n, row % n
        for j in range(n):
            for lane in simd_range(lanes):
                old = x[part, i, j, lane]
                new = squared[part, i, j, lane] + (ones[i, lane] + ones[j, lane]) * old
                x[part, i, j, lane] = new if scales[lane] < 1 else old
    for lane in simd_range(lanes):
        scales[lane] *= 2
    _release_ones(x, ones, -0.5)


def _release_ones(x: Array, ones: Array, below: float) -> None:
    """Moves a 1 from `ones` into `x`, wherever the entry of the diagonal is below a bound."""
    for i in range(rolled(x.shape[1])):
        for lane in simd_range(x.shape[3]):
            moved = ones[i, lane] if x[0, i, i, lane] < below else 0
            x[0, i, i, lane] += moved
            ones[i, lane] -= moved


@primitive
def _exp(tracer: Any, x: Any) -> Any:
    return table.call("exp", x)


def _is_solved_as_diagonal(a: Array, out: Array) -> Any:
    """As SciPy does, spares a diagonal matrix all products."""
    n = a.shape[0]
    for i in range(n):
        for j in range(n):
            if i != j and a[i, j] != 0:
                return False
    clear(out)
    for i in range(n):
        out[i * (n + 1)] = _exp(a[i, i])
    return True


def exponential(a: Array, directions: Any = None) -> None:
    """Each row of the result holds an exponential, and then its derivative in a direction."""
    count, n = a.shape[0], ExponentialParams.rows if ExponentialParams.rows else a.shape[1]
    parts = 1 if directions is None else 2
    lanes = vector_lanes(a.dtype) if ExponentialParams.rows else 1
    out = result(0, (count, parts * n * n))
    powers = np.empty((_POWERS, parts, n, n, lanes), a.dtype)
    totals = np.empty((2, parts, n, n, lanes), a.dtype)
    ones, scales = np.empty((n, lanes), a.dtype), np.empty(lanes, a.dtype)
    coefficients = np.empty(_DEGREE + 1, a.dtype)
    for k in range(coefficients.size):
        coefficients[k] = 1.0 if k == 0 else coefficients[k - 1] / k
    for first in range(0, count, lanes):
        if lanes == 1 and parts == 1 and _is_solved_as_diagonal(a[first], out[first]):
            continue
        gather(a, first, powers[0, 0])
        if directions is not None:
            gather(directions, first, powers[0, 1])
        fewest = _fewest_squarings(powers[0])
        halvings = _scale_down(powers[0], scales, fewest)
        for k in range(1, rolled(_POWERS)):
            _add_product(powers[k - 1], powers[0], clear(powers[k]))
        squarings, steps = (
            (halvings, _POWERS) if lanes > 1 else _economise(powers, scales, halvings, fewest)
        )
        _polynomial(powers, coefficients, steps, totals)
        for e in simd_range(ones.size):
            ones.reshape(ones.size)[e] = 1
        for _ in range(squarings):
            _square(totals[0], ones, scales, totals[1])
        _release_ones(totals[0], ones, np.inf)
        entries = totals[0].reshape((out.shape[1], lanes))
        for lane in range(min(lanes, count - first)):
            for e in simd_range(out.shape[1]):
                out[first + lane, e] = entries[e, lane]
