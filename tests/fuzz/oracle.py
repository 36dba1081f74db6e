"""The one comparison of all fuzzers: entry by entry, each against its own size and conditioning.

An entry agrees if it is within a few roundings of the reference's. Failing that, the reference runs
again with random rounding errors, and the entry may be off by a multiple of how far they move it.
"""

import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tests.fuzz.arithmetic import Jittered

RELATIVE = {8: 1e-12, 4: 4e-6, 2: 2e-3}  # of an entry's own size, by the bytes of its float
MARGIN = 32  # random errors partly cancel, and another order of operations rounds more often
RUNS = 12
# How often a comparison took more than the cheap test, by what settled it.
settled = Counter()


@dataclass
class Reference:
    """What one of stock's interpreted functions gives for some arguments."""

    function: object
    arguments: list

    @cached_property
    def results(self):
        return [np.array(x) for x in self.function(*self.arguments)]

    def rerun(self, arithmetic):
        return arithmetic.rerun(self.function, self.arguments)

    def samples(self, kind=Jittered):
        """The exact results, and then some that are as right as those. They come on demand."""
        arithmetic = kind()
        for _ in range(RUNS + 1):
            with suppress(np.linalg.LinAlgError):  # a singular matrix may not stand the jitter
                yield self.rerun(arithmetic)


def _is_close(got, expected, noise=0):
    is_same = (got == expected) | (got != got) & (expected != expected)
    if expected.dtype.kind not in "fc":
        return is_same
    limits = np.finfo(expected.dtype)
    tolerance = RELATIVE[limits.bits // 8] * abs(expected) + limits.tiny + MARGIN * noise
    return is_same | np.isfinite(expected) & np.isfinite(got) & (abs(got - expected) <= tolerance)


@np.errstate(all="ignore")
def disagreeing(got, expected, samples=(), among=None):
    """A mask for each output. The noise of an entry is its range over the samples."""
    wrong = [np.asarray(~_is_close(a, b)) for a, b in zip(got, expected, strict=True)]
    wrong = [a & b for a, b in zip(wrong, among, strict=True)] if among else wrong
    lowest, highest, samples = [np.nan] * len(got), [np.nan] * len(got), iter(samples)
    while any(x.any() for x in wrong) and (sample := next(samples, None)):
        for n, (a, b, x) in enumerate(zip(got, expected, sample, strict=True)):
            if not wrong[n].any() or x.shape != b.shape or b.dtype.kind not in "fc":
                continue
            finite = np.where(np.isfinite(x), x, np.nan).astype(np.result_type(x, float))
            lowest[n], highest[n] = np.fmin(lowest[n], finite), np.fmax(highest[n], finite)
            noise = np.nan_to_num(abs(highest[n] - lowest[n]))
            # At the edge of a domain, rounding decides whether the result is finite.
            middle = np.where(np.isfinite(b), b, finite)
            is_at_an_edge = np.isfinite(x) != np.isfinite(b)
            is_at_an_edge |= np.isnan(x) != np.isnan(b)
            is_right = _is_close(a, b, noise)
            is_right |= is_at_an_edge & _is_close(a, np.where(np.isfinite(x), middle, x), noise)
            wrong[n] = wrong[n] & ~is_right
    return wrong


def _brief(outcome):
    if not isinstance(outcome, Exception):
        return "a result"
    places = traceback.extract_tb(outcome.__traceback__)
    return f"{outcome!r:.120}" + "".join(f" in {place.name}" for place in places[-1:])


def _kind(error):
    """Stock reports a wrong length as either of these, depending on which Op meets it."""
    return ValueError if isinstance(error, ValueError | AssertionError) else type(error)


def difference(got, expected, reference=None, excuses=()):
    """Why the plugin's results or error are not allowed, given stock's. None if they are.

    Without a reference, which tells each entry's conditioning, only the cheap test is made.
    """
    if isinstance(got, Exception) or isinstance(expected, Exception):
        is_same = _kind(got) is _kind(expected)
        return None if is_same else f"on: {_brief(got)}; off: {_brief(expected)}"
    got, expected = ([np.asarray(x) for x in side] for side in (got, expected))
    for n, (a, b) in enumerate(zip(got, expected, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"output {n} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
    wrong = disagreeing(got, expected)
    for excuse in (conditioning, *excuses) if reference else ():
        if not (before := sum(x.sum() for x in wrong)):
            break
        with np.errstate(all="ignore"):
            wrong = excuse(got, expected, reference, wrong)
        settled[f"settled by {excuse.__name__}"] += int(sum(x.sum() for x in wrong) < before)
    for n, (a, b, mask) in enumerate(zip(got, expected, wrong, strict=True)):
        if mask.any():
            place = np.flatnonzero(mask)[0]
            return f"output {n}[{place}] is {a.flat[place]}, not {b.flat[place]}"
    return None


def conditioning(got, expected, reference, wrong):
    """The entries that are still wrong, as from each of the functions in `excuses.py`."""
    return disagreeing(got, expected, reference.samples(), wrong)
