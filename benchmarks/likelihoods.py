"""Log-density and gradient of models whose rows repeat, or reduce to a few statistics."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad
from timing import assert_agree, compiled_call, heading, labels, microseconds, normal, row

SIZES = (300, 20_000)


def linear(rows):
    return normal(rows, 4) @ pm.Normal("b", shape=4)


def survey(rows):
    logit = pm.Normal("age", shape=4)[labels(rows, 4)] + pm.Normal("area", shape=9)[labels(rows, 9)]
    pm.Bernoulli("y", logit_p=logit, observed=labels(rows, 2))


def regression(rows):
    pm.Normal("y", linear(rows), pm.HalfNormal("sigma"), observed=normal(rows))


def counts(rows):
    mean = pt.exp(linear(rows))
    pm.NegativeBinomial("y", mu=mean, alpha=pm.HalfNormal("alpha"), observed=labels(rows, 20))


def lifetimes(rows):
    life = pm.Weibull.dist(pm.HalfNormal("shape"), pt.exp(linear(rows)))
    pm.Censored("y", life, upper=1.2, observed=np.minimum(abs(normal(rows)), 1.2))


MODELS = {
    "Logistic, two factors": survey,
    "Linear regression": regression,
    "Negative binomial": counts,
    "Censored Weibull": lifetimes,
}


def as_sampled(build, rows):
    with pm.Model() as model:
        build(rows)
    point = model.initial_point(random_seed=0)
    [logp], joined = join_nonshared_inputs(point, [model.logp()], model.value_vars)
    logp = rewrite_pregrad(logp)
    size = sum(x.size for x in point.values())
    return [joined], [logp, pt.grad(logp, joined)], [0.2 * normal(size)]


def run(backends):
    columns = ("model", "rows", "backend", "stock", "plugin", "speed-up")
    heading("Likelihoods: value and gradient, microseconds", *columns)
    for name, build in MODELS.items():
        for rows in SIZES:
            for backend in backends:
                graph = partial(as_sampled, build, rows)
                calls = [compiled_call(graph, backend, plugin) for plugin in (False, True)]
                assert_agree(calls)
                stock, ours = microseconds(calls)
                row(name, f"{rows:,}", backend, stock, ours, stock / ours)
