"""The whole wait for jobs that grow long, with the plugin off and on. The data is simulated.

Each side runs in a fresh process with an empty cache, and draws one short chain.
"""

import argparse
import time

import numpy as np
import pymc as pm
from timing import heading, off_and_on, row

CHAIN = {"chains": 1, "progressbar": False, "compute_convergence_checks": False, "random_seed": 0}


def latent_classes(rng):
    """3,000 latent classes of counts, 200 sweeps"""
    with pm.Model():
        is_busy = pm.Bernoulli("is_busy", pm.Beta("share", 2, 2), shape=3000)
        rates = pm.LogNormal("rates", [0, 2], 0.3)
        pm.Poisson("y", rates[is_busy], observed=rng.poisson(rng.choice([1, 8], 3000)))
        return pm.sample(100, tune=100, **CHAIN).posterior["share"]


def process_in_time(rng):
    """A Matérn process at 500 times, 400 draws"""
    times = np.sort(rng.uniform(0, 50, 500))
    with pm.Model():
        kernel = pm.gp.cov.Matern32(1, pm.Gamma("length", 4, 4))
        noise, seen = pm.Exponential("noise", 1), rng.normal(np.sin(times), 0.3)
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", times[:, None], seen, noise)
        return pm.sample(200, tune=200, **CHAIN).posterior["noise"]


def many_rows(rng):
    """A multilevel logit of 200,000 rows, 400 draws"""
    x, group = rng.normal(size=200_000), rng.integers(2000, size=200_000)
    with pm.Model():
        effects = pm.Normal("level", shape=2000)[group] + pm.Normal("slope") * x
        pm.Bernoulli("y", logit_p=effects, observed=rng.logistic(x + np.cos(group)) > 0)
        return pm.sample(200, tune=200, **CHAIN).posterior["slope"]


def refits(rng):
    """Eight fits of a robust line to new data, 400 draws each"""
    with pm.Model():
        x, seen = (pm.Data(name, np.zeros(300)) for name in ("x", "seen"))
        mean = pm.Normal("intercept") + pm.Normal("slope") * x
        pm.StudentT("y", nu=4, mu=mean, sigma=pm.HalfNormal("noise"), observed=seen)
        for _ in range(8):
            pm.set_data({"x": (values := rng.normal(size=300)), "seen": rng.normal(values)})
            trace = pm.sample(200, tune=200, **CHAIN)
    return trace.posterior["slope"]


JOBS = {job.__name__: job for job in (latent_classes, process_in_time, many_rows, refits)}


def measure(name):
    """The seconds, and the posterior mean of one parameter."""
    start = time.perf_counter()
    mean = float(JOBS[name](np.random.default_rng(0)).mean())
    return [time.perf_counter() - start, mean]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    heading("Seconds", "job", "stock", "plugin", "times faster")
    for name, job in JOBS.items():
        [(before, expected)], [(after, mean)] = off_and_on("long_runs", name)
        np.testing.assert_allclose(mean, expected, rtol=0.1)
        row(job.__doc__, before, after, before / after)


if __name__ == "__main__":
    main()
