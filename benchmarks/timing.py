"""Timers and tables that the benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytensor
from pytensor.compile.mode import Mode

import pytensor_fastpath as fastpath

MODES = {"numba": "NUMBA", "c": Mode("cvm", "fast_run"), "jax": "JAX"}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def labels(n, k):
    return np.random.default_rng([n, k]).integers(k, size=n)


def compiled_call(build, backend, plugin):
    """Compile the (inputs, outputs, values) that `build` returns into a call of no arguments."""
    with nullcontext() if plugin else fastpath.disabled():
        inputs, outputs, values = build()
        fn = pytensor.function(inputs, outputs, mode=MODES[backend], trust_input=True)
    if backend != "jax":
        return lambda: fn(*values)
    import jax

    on_device = [jax.numpy.asarray(value) for value in values]
    return lambda: jax.block_until_ready(fn(*on_device))


def microseconds(calls, rounds=5, seconds=0.05):
    """The least time of each call, taken in alternation."""
    best = [np.inf] * len(calls)
    for _ in range(rounds):
        for n, call in enumerate(calls):
            call()
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                call()
                best[n] = min(best[n], time.perf_counter() - start)
    return [1e6 * time for time in best]


def in_fresh_processes(switch, module, *arguments, runs=1):
    """What a module's `measure` returns in each run. The runs share one new cache."""
    code = f"import {module}; print({module}.measure(*{arguments!r}))"
    threads = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

    def run(cache):
        flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}"
        done = subprocess.run(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parent,
            env={**threads, **os.environ, "PYTENSOR_FLAGS": flags, "PYTENSOR_FASTPATH": switch},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    with tempfile.TemporaryDirectory() as cache:
        return [run(cache) for _ in range(runs)]


def off_and_on(module, *arguments, runs=1):
    return [in_fresh_processes(switch, module, *arguments, runs=runs) for switch in "01"]


def assert_agree(calls):
    expected, *others = ([np.array(out) for out in call()] for call in calls)
    for results in others:
        for a, b in zip(results, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=1e-9 * np.abs(b).max())


def heading(title, *columns):
    print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(*cells):
    shown = (c if isinstance(c, str) else f"{c:,.0f}" if c >= 100 else f"{c:.3g}" for c in cells)
    print(f"| {' | '.join(shown)} |", flush=True)
