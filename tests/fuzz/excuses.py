"""The rows of `docs/guarantees.md` in which stock is not finite and the plugin may be.

Each takes the masks of the entries that are wrong so far, and returns those that stay wrong. None
asks which rules fired, and none excuses an entry that is finite in stock.
"""

import numpy as np

from tests.fuzz.arithmetic import Saturating, StrongZeros
from tests.fuzz.oracle import disagreeing


def _any(masks):
    return any(x.any() for x in masks)


def range_of_floats(got, expected, reference, wrong):
    """A `log` may cancel an `exp` that leaves the range in stock, as in a censored upper tail.

    So stock must be finite once nothing leaves the range, which a failed check does not become.
    The right number lies between that result and stock's infinity.
    """
    if not _any(mask & ~np.isfinite(b) for mask, b in zip(wrong, expected, strict=True)):
        return wrong
    bounds = reference.rerun(Saturating())
    is_apart = disagreeing(got, bounds)
    still = []
    for a, b, bound, apart, mask in zip(got, expected, bounds, is_apart, wrong, strict=True):
        is_beyond = np.isinf(b) & (~apart | (np.sign(b) * (a - bound) > 0))
        still.append(mask & ~(np.isfinite(bound) & ~np.isnan(a) & (is_beyond | np.isnan(b))))
    return still


def structural_zeros(got, expected, reference, wrong):
    """A NaN that comes from a zero times an infinity, or from 0/0, may be what a zero gives."""
    mended = [mask & np.isnan(b) for mask, b in zip(wrong, expected, strict=True)]
    if not _any(mended):
        return wrong
    samples = reference.samples(StrongZeros)
    still = disagreeing(got, next(samples), samples, mended)
    return [mask & ~a | b for mask, a, b in zip(wrong, mended, still, strict=True)]


EXCUSES = (structural_zeros, range_of_floats)
