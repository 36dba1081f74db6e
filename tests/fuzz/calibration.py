"""Simulation-based calibration through nutpie: `python -m tests.fuzz.calibration --fits 200`.

Each fit draws parameters and data from the prior, and ranks the parameters among their posterior
draws. If the draws, the log-density and the sampler agree, the ranks are uniform.
"""

import argparse
import logging
import sys
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import stats

import pytensor_fastpath  # noqa: F401

ROWS, KEPT, THINNING, BINS = 600, 99, 5, 10
GROUP, X = np.arange(ROWS) % 12, np.sin(np.arange(ROWS))


def multilevel(y):
    """Dummies, and sufficient statistics."""
    levels = pm.Normal("levels", pm.Normal("mean"), pm.LogNormal("spread", 0, 0.3), shape=12)
    mean = np.eye(12)[GROUP] @ levels + pm.Normal("slope") * X
    pm.Normal("y", mean, pm.LogNormal("noise", 0, 0.5), observed=y, shape=ROWS)


def counts(y):
    """A running sum, a gather, and a table of `gammaln`."""
    walk = np.tri(12) @ pm.Normal("steps", 0, 0.3, shape=12)
    mean = pt.exp(1 + walk[GROUP] + pm.Normal("slope", 0, 0.5) * X)
    pm.NegativeBinomial("y", mean, pm.LogNormal("alpha", 1, 0.5), observed=y, shape=ROWS)


def gaussian_process(y):
    """Distinct distances, and the closed-form gradient of a Cholesky factor."""
    kernel = pm.gp.cov.Matern32(1, pm.LogNormal("length", 1, 0.4))(np.arange(50.0)[:, None])
    covariance = pm.LogNormal("size", 0, 0.4) * kernel + pm.LogNormal("noise", -1, 0.4) * np.eye(50)
    pm.MvNormal("y", np.zeros(50), covariance, observed=y)


def censored_recurrence(y):
    """A scan, and a censored likelihood."""
    decay, push = pm.Beta("decay", 4, 4), pm.Normal("push")
    states = pytensor.scan(
        lambda x, state, decay, push: decay * pt.tanh(state) + push * x,
        [pt.constant(X[:100])],
        [pt.zeros((), "float64")],
        [decay, push],
        return_updates=False,
    )
    latent = pm.Normal.dist(states, pm.LogNormal("noise", -0.5, 0.3))
    pm.Censored("y", latent, lower=0, upper=None, observed=y, shape=100)


MODELS = {f.__name__: f for f in (multilevel, counts, gaussian_process, censored_recurrence)}


def ranks(build, fits, seed):
    """By fit, for the first entry of each parameter."""
    with pm.Model() as model:
        build(None)
    names = [x.name for x in model.free_RVs if x.name != "y"]
    prior = pm.sample_prior_predictive(fits, model=model, random_seed=seed).prior
    options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
    found = {name: [] for name in names}
    for fit in range(fits):
        with pm.Model():
            build(prior["y"].values[0, fit])
            trace = pm.sample(KEPT * THINNING, nuts_sampler="nutpie", random_seed=fit, **options)
        for name in names:
            is_below = trace.posterior[name].values[0, ::THINNING] < prior[name].values[0, fit]
            found[name].append(is_below.sum(0).flat[0])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the prior draws")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    arguments, chances = parser.parse_args(), []
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    for model in arguments.models:
        for name, found in ranks(MODELS[model], arguments.fits, arguments.seed).items():
            histogram, _ = np.histogram(found, BINS, (0, KEPT + 1))
            chances.append(stats.chisquare(histogram).pvalue)
            print(f"{model}, {name}: {histogram}, p = {chances[-1]:.3f}", flush=True)
    return bool(min(chances) * len(chances) < 0.01)


if __name__ == "__main__":
    sys.exit(main())
