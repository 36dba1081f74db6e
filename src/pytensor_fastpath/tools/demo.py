"""Runs a whole analysis of one model with the plugin on and off, and compares each stage."""

import logging
import time
import warnings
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


def _analysis(label: str, draws: int) -> tuple[Any, dict[str, float]]:
    """The posterior, and the seconds of each stage with its compiles."""
    print(f"Running the analysis with the plugin {label}", flush=True)
    seconds = {}

    def timed(stage: str, function: Any, *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds[stage] = time.perf_counter() - start
        return result

    seeded: dict[str, Any] = {"random_seed": 1, "progressbar": False}
    with simulated_model(HOMES, COUNTIES):
        timed("prior predictive", pm.sample_prior_predictive, draws, random_seed=1)
        chains = {"tune": draws, "chains": 2, "compute_convergence_checks": False}
        trace = timed("posterior", pm.sample, draws, **chains, **seeded)
        timed("log-likelihood", pm.compute_log_likelihood, trace, progressbar=False)
        timed("posterior predictive", pm.sample_posterior_predictive, trace, **seeded)
    return trace, seconds | {"whole analysis": sum(seconds.values())}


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
    switch.enable()
    ours, on = _analysis("on", draws)  # first, so that shared start-up costs count against it
    with switch.disabled():
        stock, off = _analysis("off", draws)
    gap = _largest_gap(stock, ours)

    print(f"\n{'seconds, with compiles':24}{'off':>7}{'on':>7}{'times faster':>14}")
    for stage, seconds in on.items():
        print(f"{stage:24}{off[stage]:7.2f}{seconds:7.2f}{off[stage] / seconds:14.1f}")
    print("\nOn a second run, both sides find their machine code in the cache.")
    verdict = "agree" if gap < AGREEMENT else "DISAGREE"
    print(f"The posteriors {verdict}: means differ by at most {gap:.1f} Monte Carlo errors.\n")
    print(explain(simulated_model(HOMES, COUNTIES)))
    return 0 if gap < AGREEMENT else 1
