"""Runs a case with the plugin off and on, and judges the difference."""

import logging
import signal
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from pytensor.graph.traversal import ancestors

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.framework.passes import RulePass
from tests.fuzz.extremes import less_stable
from tests.fuzz.graphs import FAMILIES, cases
from tests.helpers import compiled, literal

# Processor time, as machines get busy. Stock takes a few seconds on any of these graphs.
SECONDS = 120


def _give_up(*_):
    raise TimeoutError("the rewrites or the call did not end")


def outcome(compile_function, case):
    """The results, or the error."""
    arrays = list(case.values.values())
    signal.signal(signal.SIGPROF, _give_up)
    before = [np.copy(x) for x in arrays]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            logging.disable(logging.ERROR)
            # It repeats, as a rewrite or a finaliser may swallow the error.
            signal.setitimer(signal.ITIMER_PROF, SECONDS, 1)
            results = compile_function(list(case.values), case.outputs)(*arrays)
    except Exception as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        logging.disable(logging.NOTSET)
    np.testing.assert_equal(arrays, before, "an input was changed")
    return [np.array(x) for x in results]


def _brief(result):
    if not isinstance(result, Exception):
        return "a result"
    places = traceback.extract_tb(result.__traceback__)
    return f"{result!r:.120}" + "".join(f" in {place.name}" for place in places[-1:])


def _kind(error):
    """Stock reports a wrong length as either of these, depending on which Op meets it."""
    return ValueError if isinstance(error, ValueError | AssertionError) else type(error)


def difference(got, expected, single):
    """Why the plugin's outcome is not allowed, given another. None if it is."""
    if isinstance(got, Exception) or isinstance(expected, Exception):
        is_same = _kind(got) is _kind(expected) and not isinstance(got, TimeoutError)
        return None if is_same else f"on: {_brief(got)}; off: {_brief(expected)}"
    for n, (a, b) in enumerate(zip(got, expected, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"output {n} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        infinite = np.isinf(b)
        if (a[infinite] != b[infinite]).any():
            return f"output {n} has {a[infinite][:3]} for {b[infinite][:3]}"
        finite = np.isfinite(b)  # elsewhere a masked NaN may have become a number
        error = np.abs(a[finite] - b[finite]).max(initial=0)
        scale = np.abs(b[finite]).max(initial=0) + 1
        if not error <= (3e-3 if single else 1e-8) * scale:
            return f"output {n} is off by {error}"
    return None


def hides_a_nan(case, got, expected, single):
    """Where only the plugin is finite, its result must be one that the NaN inputs do not reach."""
    if isinstance(got, Exception) or not any(np.isnan(x).any() for x in case.values.values()):
        return None
    mended = [np.isfinite(a) & np.isnan(b) for a, b in zip(got, expected, strict=True)]
    if not any(where.any() for where in mended):
        return None

    def at_mended(results):
        return [x[where] + np.zeros(1) for x, where in zip(results, mended, strict=True)]  # wide

    for number in (0.7, -99, 99):  # a NaN that is only compared acts like one of the extremes
        values = {
            x: np.nan_to_num(v, True, number, np.inf, -np.inf) for x, v in case.values.items()
        }
        without = outcome(literal, replace(case, values=values))
        if difference(at_mended(got), at_mended(without), single) is None:
            return None
    return "a NaN that should reach the result is lost"


def _agrees_with_python(case, got, single):
    """Stock's Python linker spares most cases the seconds that its compilers take."""
    stock = outcome(compiled, case)
    if not isinstance(stock, list):
        return False
    if case.is_extreme:
        return not less_stable(got, stock, case.story[0])
    return not (difference(got, stock, single) or hides_a_nan(case, got, stock, single))


def fault(case, backend):
    """The graph as written is the quick reference. Where it differs or is unstable, stock is."""
    single = any(getattr(x, "dtype", "") in ("float32", "float16") for x in ancestors(case.outputs))
    got = outcome(partial(compiled, backend=backend), case)
    with fastpath.disabled():
        is_quick = backend != "python" and isinstance(got, list)
        if case.is_extreme:
            if is_quick and _agrees_with_python(case, got, single):
                return None
            stock = outcome(partial(compiled, backend=backend), case)
            if isinstance(got, list) and isinstance(stock, list):
                return less_stable(got, stock, case.story[0])
            return None if isinstance(got, list) else difference(got, stock, single)
        written = outcome(literal, case)
        is_finite = isinstance(written, Exception) or all(np.isfinite(x).all() for x in written)
        if is_finite and not difference(got, written, single):
            return None
        if is_quick and _agrees_with_python(case, got, single):
            return None
        stock = outcome(partial(compiled, backend=backend), case)
        if backend == "jax" and isinstance(got, list) and isinstance(stock, list):
            # There stock leaves a float32 sum in float64. The declared dtype is right too.
            sides = zip(got, stock, case.outputs, strict=True)
            stock = [b.astype(x.dtype) if a.dtype == x.dtype else b for a, b, x in sides]
        if (reason := difference(got, stock, single)) is None:
            return hides_a_nan(case, got, stock, single)
    # That is a fault in stock's rewrites, not an error that it means to raise.
    if isinstance(stock, TypeError) and not isinstance(got, Exception):
        return None
    # Stock's own rewrites may turn a NaN or an infinity as written into the other.
    is_as_written = not difference(got, written, single)
    is_stable = isinstance(stock, list) and all(np.isfinite(x).all() for x in stock)
    return None if is_as_written and not is_stable else reason


@contextmanager
def counting_rules():
    """In how many replacements each rule took part."""
    counts, replace = Counter(), RulePass._replace

    def counted(self, node, context, rule, fired):
        counts[rule.name] += (done := replace(self, node, context, rule, fired))
        return done

    with patch.object(RulePass, "_replace", counted):
        yield counts


def fuzz(graphs, backend="python", start=0, families=FAMILIES, found=None):
    """Returns how many graphs ran. A fault raises, or else is passed to `found`."""
    seen = set()

    @seed(start)
    @settings(
        max_examples=graphs,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(families, static=True if backend == "jax" else None))
    def run(case):
        seen.add(case.seed)
        if found and len(seen) % 250 == 0:
            print(f"{len(seen)} so far", flush=True)
        if (reason := fault(case, backend)) and found:
            found(case, reason)
        assert found or not reason, f"{case}: {reason}"

    run()
    return len(seen)
