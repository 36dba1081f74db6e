"""Checks that published models agree with stock, and sample wherever they do in stock.

`python -m tests.fuzz.catalogue FOLDER/models/*.py FOLDER/models_discrete/*.py`, where FOLDER is a
checkout of ricardoV94/pymc-model-catalogue.
"""

import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import nutpie  # noqa: F401 (once, for all the forked processes)
import pymc as pm
from scipy.integrate import ODEintWarning

import pytensor_fastpath as fastpath
from tests.fuzz import campaign, densities
from tests.fuzz.excuses import EXCUSES
from tests.fuzz.oracle import Reference, difference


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


def _difference(model, start, asked, counts):
    """What is wrong with the log-density or its gradient, near the initial point."""
    middle = np.concatenate([np.ravel(start[x.name]) for x in model.continuous_value_vars] or [[]])
    points = middle + np.random.default_rng(0).normal(size=(2, middle.size)) * [[0.01], [0.1]]
    ours = densities.compile_in_a_run(model, *densities.density_graph(model, start, asked), "numba")
    ours(middle)  # as stock is below, since a simulator's density draws on each call
    results = [densities.results_at(ours, point) for point in points]
    with fastpath.disabled(), densities.interpreting():
        graph = densities.density_graph(model, start, asked)
        stock = densities.compile_in_a_run(model, *graph, "python")
        if not (interprets := not _error_of(stock, middle)):  # as for a sum of too many terms
            stock = densities.compile_in_a_run(model, *graph, "numba")
        for point, got in zip(points, results, strict=True):
            reference = Reference(stock, [point])
            with warnings.catch_warnings(record=True, action="always") as caught:
                expected = reference.results
            if any(x.category is ODEintWarning for x in caught):  # its result is then unset memory
                counts["points at which odeint gives up"] += 1
            elif reason := difference(got, expected, interprets and reference, EXCUSES):
                return f"of {asked}, {reason}"
    if asked == densities.BOTH and (reason := densities.count_slopes(ours, points[0], counts)):
        print(f"note: as in stock, {reason}", flush=True)
    return None


def fault(path, counts):
    print(path.stem, flush=True)
    sys.path.insert(0, str(path.parent))
    try:
        model, start = runpy.run_path(str(path))["build_model"]()
    except ImportError as error:
        counts[f"does not build: {error}"] += 1
        return None
    for asked in (densities.BOTH, ("logp",)):
        if reason := _difference(model, start, asked, counts):
            return reason
    if error := _error_of(_sample, model):
        with fastpath.disabled():
            if not _error_of(_sample, model):
                return f"it fails to sample only with the plugin: {error}"
    counts["agrees, but samples on neither side" if error else "agrees and samples"] += 1
    return None


def main():
    parser = campaign.parser_for(__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    paths = [x for x in arguments.files if x.name[0] != "_"]
    return campaign.run(fault, paths, arguments, shares_processes=False)


if __name__ == "__main__":
    sys.exit(main())
