"""Gaussian processes as samplers differentiate them, beside stock's graph run as it is written."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad

import pytensor_fastpath as fastpath
from tests.helpers import assert_same, compiled, literal


def positive(name, **options):
    return pm.LogNormal(name, 0, 0.3, **options)


def marginal(points, kernel, noise=lambda: positive("noise")):
    with pm.Model() as model:
        X = points() if callable(points) else points
        y = np.sin(np.arange(len(pt.as_tensor(X).eval())))
        pm.gp.Marginal(cov_func=kernel()).marginal_likelihood("y", X, y, sigma=noise())
    return model


def latent(points, kernel, **options):
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=kernel()).prior("f", points, jitter=1e-2, **options)
        pm.Bernoulli("y", logit_p=f, observed=np.arange(len(points)) % 2)
    return model


def as_sampled(model):
    """The raveled parameters, a value for them, and the log-density with its gradient."""
    point = model.initial_point(random_seed=0)
    variables = sorted(model.value_vars, key=lambda x: x.name)
    [logp], joined = join_nonshared_inputs(point, [model.logp()], variables)
    logp = rewrite_pregrad(logp)
    start = np.concatenate([point[x.name].ravel() for x in variables])
    return joined, start + 0.2 * np.cos(np.arange(start.size)), [logp, pt.grad(logp, joined)]


def check_model(model, backend="python", rtol=1e-8):
    with fastpath.disabled():
        x, value, outputs = as_sampled(model)
        expected = literal([x], outputs)(value)
    x, value, outputs = as_sampled(model)
    fn = compiled([x], outputs, backend)
    assert_same(fn(value), expected, rtol)
    return fn
