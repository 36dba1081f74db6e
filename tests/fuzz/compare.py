"""Runs a case with the plugin off and on, and judges the difference."""

import logging
import signal
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from pytensor.graph.traversal import ancestors

import pytensor_fastpath as fastpath
from pytensor_fastpath.passes import RulePass
from tests.fuzz.graphs import FAMILIES, cases
from tests.helpers import compiled, literal


def _give_up(*_):
    raise TimeoutError("the rewrites or the call did not end")


def outcome(compile_function, case):
    """The results, or the error."""
    arrays = list(case.values.values())
    signal.signal(signal.SIGALRM, _give_up)
    before = [np.copy(x) for x in arrays]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            logging.disable(logging.ERROR)
            signal.alarm(120)
            results = compile_function(list(case.values), case.outputs)(*arrays)
    except Exception as error:
        return error
    finally:
        signal.alarm(0)
        logging.disable(logging.NOTSET)
    np.testing.assert_equal(arrays, before, "an input was changed")
    return [np.array(x) for x in results]


def _brief(result):
    if not isinstance(result, Exception):
        return "a result"
    place = traceback.extract_tb(result.__traceback__)[-1]
    return f"{result!r:.120} in {place.name}"


def difference(got, expected, single):
    """Why the plugin's outcome is not allowed, given another. None if it is."""
    if isinstance(got, Exception) or isinstance(expected, Exception):
        both = isinstance(got, Exception) and isinstance(expected, Exception)
        return None if both else f"on: {_brief(got)}; off: {_brief(expected)}"
    for n, (a, b) in enumerate(zip(got, expected, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"output {n} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        finite = np.isfinite(b)  # elsewhere a masked NaN may have become a number
        error = np.abs(a[finite] - b[finite]).max(initial=0)
        if not error <= (3e-3 if single else 1e-8) * (1 + np.abs(b[finite]).max(initial=0)):
            return f"output {n} is off by {error}"
    return None


def fault(case, backend):
    """The graph as written is the quick reference. Where it differs, stock decides."""
    single = any(getattr(x, "dtype", "") == "float32" for x in ancestors(case.outputs))
    got = outcome(lambda *graph: compiled(*graph, backend), case)
    with fastpath.disabled():
        if difference(got, outcome(literal, case), single) is None:
            return None
        stock = outcome(lambda *graph: compiled(*graph, backend), case)
    # That is a fault in stock's rewrites, not an error that it means to raise.
    is_broken = isinstance(stock, TypeError) and not isinstance(got, Exception)
    return None if is_broken else difference(got, stock, single)


@contextmanager
def counting_rules():
    """In how many replacements each rule took part."""
    counts, replace = Counter(), RulePass._replace

    def counted(self, node, fgraph, rule, fired):
        counts[rule.name] += (done := replace(self, node, fgraph, rule, fired))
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
