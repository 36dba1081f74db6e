"""Samples one dummy-coded model with the plugin off and on, and compares."""

import logging
import time
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
import pymc as pm

from pytensor_fastpath import switch
from pytensor_fastpath.tools.explain import explain

# Small enough for stock to finish in half a minute, even without a BLAS.
HOMES, COUNTIES = 5000, 250
# Two runs' posterior means should differ by under this many standard errors, for every parameter.
AGREEMENT = 5


def simulated_model(homes: int, counties: int) -> pm.Model:
    rng = np.random.default_rng(0)
    county = rng.integers(counties, size=homes)
    radon = rng.normal(rng.normal(1, 0.5, counties)[county], 0.8)
    dummies = np.eye(counties)[county]
    with pm.Model() as model:
        level = pm.Normal("level", pm.Normal("mean"), pm.HalfNormal("spread"), shape=counties)
        pm.Normal("radon", dummies @ level, pm.HalfNormal("noise"), observed=radon)
    return model


def _sample(label: str, draws: int) -> tuple[Any, float, float]:
    """The posterior, the seconds spent sampling, and those spent on all else."""
    print(f"\nSampling with the plugin {label}", flush=True)
    start = time.perf_counter()
    with simulated_model(HOMES, COUNTIES):
        result = pm.sample(
            draws,
            tune=draws,
            chains=2,
            cores=1,
            random_seed=1,
            compute_convergence_checks=False,
            progressbar=find_spec("matplotlib") is not None,  # PyMC 6.5's bar fails without it
        )
    total = time.perf_counter() - start
    sampling = float(result.posterior.attrs["sampling_time"])
    return result, sampling, total - sampling


def _largest_gap(first: Any, second: Any) -> float:
    """The largest difference of posterior means, in Monte Carlo standard errors."""
    errors = [pm.stats.mcse(result) for result in (first, second)]
    gaps = []
    for name in first.posterior.data_vars:
        a, b = (result.posterior[name].mean(("chain", "draw")) for result in (first, second))
        gaps.append(float((abs(a - b) / np.hypot(errors[0][name], errors[1][name])).max()))
    return max(gaps)


def run(draws: int) -> int:
    warnings.filterwarnings("ignore", ".*could not link to a BLAS")
    logging.getLogger("pymc").setLevel(logging.ERROR)
    print(
        f"{HOMES:,} simulated homes in {COUNTIES} counties, with the mean written `dummies @ level`"
    )
    with switch.disabled():
        stock, stock_seconds, stock_setup = _sample("off", draws)
    switch.enable()
    ours, our_seconds, our_setup = _sample("on", draws)
    gap = _largest_gap(stock, ours)

    print(f"\n{'':12}{'sampling':>10}{'compiling':>11}")
    print(f"{'plugin off':12}{stock_seconds:8.1f} s{stock_setup:9.1f} s")
    print(f"{'plugin on':12}{our_seconds:8.1f} s{our_setup:9.1f} s")
    print(f"Sampling is {stock_seconds / our_seconds:.1f} times faster.")
    verdict = "agree" if gap < AGREEMENT else "DISAGREE"
    print(f"The posteriors {verdict}: means differ by at most {gap:.1f} Monte Carlo errors.\n")
    print(explain(simulated_model(HOMES, COUNTIES)))
    return 0 if gap < AGREEMENT else 1
