"""Checks that published models agree with stock, and sample wherever they do in stock.

`python -m tests.fuzz.catalogue FOLDER/models/*.py FOLDER/models_discrete/*.py`, where FOLDER is a
checkout of ricardoV94/pymc-model-catalogue.
"""

import argparse
import logging
import multiprocessing
import runpy
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import nutpie  # noqa: F401 (once, for all the forked processes)
import pymc as pm
import pytensor

import pytensor_fastpath as fastpath
from tests.fuzz import densities
from tests.helpers import MODES


def _error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return " ".join(repr(error).split())[:200]
    return None


def _sample(model):
    options = {"chains": 1, "model": model, "progressbar": False, "random_seed": 0}
    steps = {"nuts": {"max_treedepth": 3}} if not model.discrete_value_vars else {}
    if any(isinstance(x.owner.op, pm.distributions.simulator.SimulatorRV) for x in model.basic_RVs):
        trace = pm.sample_smc(20, compute_convergence_checks=False, **options)
    else:
        try:
            trace = pm.sample(5, tune=10, compute_convergence_checks=False, **steps, **options)
        except ValueError:  # no step takes the options of NUTS
            trace = pm.sample(5, tune=10, compute_convergence_checks=False, **options)
    assert all(np.isfinite(trace.posterior[x.name]).all() for x in model.free_RVs)


def _compare(model, start):
    """What is wrong with the log-density and its gradient, near the initial point."""
    middle = np.concatenate([np.ravel(start[x.name]) for x in model.continuous_value_vars] or [[]])
    points = middle + np.random.default_rng(0).normal(size=(2, middle.size)) * [[0.01], [0.1]]
    with fastpath.disabled(), pytensor.config.change_flags(mode=MODES["python"], cxx=""):
        graph = densities.with_gradient(model, start)
        stock = densities.compile_in_a_run(model, *graph, "python")
        if _error_of(stock, middle):  # as for a sum of more terms than NumPy takes at once
            stock = densities.compile_in_a_run(model, *graph, "numba")
        expected = [densities.results_at(stock, point) for point in points]
    ours = densities.compile_in_a_run(model, *densities.with_gradient(model, start), "numba")
    for point, wanted in zip(points, expected, strict=True):
        if densities.difference(got := densities.results_at(ours, point), wanted):
            with pytensor.config.change_flags(mode=MODES["python"], cxx=""):
                noise = densities.rounding_noise(stock, point, wanted)
            if reason := densities.difference(got, wanted, noise):
                yield f"differs from stock: {reason}"
                break
    if (error := densities.gradient_error(ours, points[0]) or 0) > 1e-4:
        yield f"differs from finite differences: by {error:.0e}"


def check(path):
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    pytensor.config.on_opt_error = "raise"
    sys.path.insert(0, str(path.parent))
    try:
        model, start = runpy.run_path(str(path))["build_model"]()
    except ImportError as error:
        return [f"does not build: {error}"]
    found = []
    if error := _error_of(found.extend, _compare(model, start)):
        found.append(f"fails to compare: {error}")
    if error := _error_of(_sample, model):
        with fastpath.disabled():
            side = "with or without" if _error_of(_sample, model) else "only with"
        found.append(f"fails to sample {side} the plugin: {error}")
    return found or ["agrees and samples"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    paths, counts = [x for x in parser.parse_args().files if x.name[0] != "_"], Counter()
    for path in paths:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            done = process.submit(check, path)
        found = [f"ends its process: {done.exception()!r}"] if done.exception() else done.result()
        counts.update(finding.partition(":")[0] for finding in found)
        print(path.stem, *found, sep="; ", flush=True)
    print(f"{len(paths)} models", *(f"{name}: {n}" for name, n in counts.items()), sep="\n")


if __name__ == "__main__":
    main()
