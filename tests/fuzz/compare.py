"""Runs a case with the plugin off and on, and judges the difference."""

import signal
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.framework.passes import RulePass
from tests.fuzz.excuses import EXCUSES
from tests.fuzz.graphs import FAMILIES, build
from tests.fuzz.oracle import Reference, difference
from tests.helpers import compiled, literal

# Processor time, as machines get busy. Stock takes a few seconds on nearly all these graphs.
SECONDS = 60


def _give_up(*_):
    raise TimeoutError("the rewrites or the call did not end")


class Outcome(NamedTuple):
    results: list | Exception
    reference: Reference | None = None

    @property
    def is_finite(self):
        return self.reference and all(np.isfinite(x).all() for x in self.results)


def outcome(compile_function, case):
    arrays = list(case.values.values())
    signal.signal(signal.SIGPROF, _give_up)
    before, start = [np.copy(x) for x in arrays], time.process_time()
    try:
        # It repeats, as a rewrite or a finaliser may swallow the error.
        signal.setitimer(signal.ITIMER_PROF, SECONDS, 1)
        reference = Reference(compile_function(list(case.values), case.outputs), arrays)
        results = reference.results
    except Exception as error:
        # A rewrite that was interrupted may leave its graph broken, and then raise another error.
        is_late = time.process_time() - start >= SECONDS
        return Outcome(TimeoutError("it did not end") if is_late else error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    np.testing.assert_equal(arrays, before, "an input was changed")
    return Outcome(results, reference)


def _difference_from_stock(case, got, backend, written):
    """Stock's Python linker spares most cases the seconds that its compilers take."""
    interpreted = outcome(compiled, case)
    reason = difference(got, *interpreted, EXCUSES)
    is_endless = isinstance(interpreted.results, TimeoutError)  # in stock's own rewrites
    if backend == "python" or (not reason and (interpreted.reference or is_endless)):
        return reason, interpreted
    stock = outcome(partial(compiled, backend=backend), case)
    expected = stock.results
    if backend == "jax" and isinstance(got, list) and stock.reference:
        # There stock leaves a float32 sum in float64. The declared dtype is right too.
        sides = zip(got, expected, case.outputs, strict=True)
        expected = [b.astype(x.dtype) if a.dtype == x.dtype else b for a, b, x in sides]
    return difference(got, expected, interpreted.reference or written.reference, EXCUSES), stock


def case_fault(case, backend):
    """The graph as written is the quick reference. Where it differs or is unstable, stock is."""
    got = outcome(partial(compiled, backend=backend), case).results
    with fastpath.disabled():
        written = outcome(literal, case)
        is_reliable = not case.is_extreme and (written.is_finite or not written.reference)
        if is_reliable and not difference(got, *written):
            return None
        reason, stock = _difference_from_stock(case, got, backend, written)
        # Stock's own rewrites may fail, or turn a NaN or an infinity as written into the other.
        if reason and not stock.is_finite and not difference(got, *written, EXCUSES):
            return None
    return None if _is_empty_softmax(case, got, stock.results) else reason


def _is_empty_softmax(case, got, expected):
    """Before PyTensor 3.4, stock raises for a softmax along an empty axis."""
    has_raised = isinstance(expected, ValueError) and "zero-size array" in str(expected)
    is_empty = isinstance(got, list) and any(x.size == 0 for x in got)
    return has_raised and is_empty and "softmax" in case.story


@contextmanager
def counting_rules():
    """In how many replacements each rule took part."""
    counts, replace = Counter(), RulePass._replace

    def counted(self, node, context, rule, fired):
        counts[rule.name] += (done := replace(self, node, context, rule, fired))
        return done

    with patch.object(RulePass, "_replace", counted):
        yield counts


def fault(seed, counts, backend="python", families=FAMILIES):
    if (case := build(seed, families, static=True if backend == "jax" else None)) is None:
        counts["refused by stock"] += 1
        return None
    with counting_rules() as rules:
        reason = case_fault(case, backend)
    counts.update(["compared", *(+rules)])
    return reason and f"{case}: {reason}"
