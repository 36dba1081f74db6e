"""The rows of `docs/guarantees.md` in which stock is not finite and the plugin may be.

Each takes the masks of the entries that are wrong so far, and returns those that stay wrong. None
asks which rules fired: it reruns stock with an arithmetic that has no such trouble.
"""

import numpy as np

from tests.fuzz.arithmetic import Saturating, StrongZeros
from tests.fuzz.oracle import disagreeing


def range_of_floats(got, expected, reference, wrong):
    """A `log` may cancel an `exp` that leaves the range in stock, as in a censored upper tail.

    So stock must be finite once nothing leaves the range, which a failed check does not become.
    The right number lies between that result and stock's infinity.
    """
    if not any((mask & ~np.isfinite(b)).any() for mask, b in zip(wrong, expected, strict=True)):
        return wrong
    bounds = reference.rerun(Saturating())
    is_apart = disagreeing(got, bounds)
    still = []
    for a, b, bound, apart, mask in zip(got, expected, bounds, is_apart, wrong, strict=True):
        is_beyond = np.isinf(b) & (~apart | (np.sign(b) * (a - bound) > 0))
        still.append(mask & ~(np.isfinite(bound) & ~np.isnan(a) & (is_beyond | np.isnan(b))))
    return still


def structural_zeros(got, expected, reference, wrong):
    """A zero times an infinity or a NaN, and 0/0, may be zero. What follows must be right."""
    samples = reference.samples(StrongZeros)
    return disagreeing(got, next(samples), samples, wrong)


EXCUSES = (structural_zeros, range_of_floats)
