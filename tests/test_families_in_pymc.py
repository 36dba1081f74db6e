"""One model that needs every family, through each of PyMC's ways to use it."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.framework import remarks
from tests.helpers import MODES

N = 150
QUIET = {"progressbar": False, "random_seed": 1}


def data(seed, n=N):
    rng = np.random.default_rng(seed)
    floatX = pytensor.config.floatX
    return {"x": rng.normal(size=(n, 2)).astype(floatX), "key": rng.integers(40, size=n) * 7919}


def mean(x, key, b, numpy=False):
    """Linear in `b`, so that the posterior is known exactly."""
    xp, equal = (np, np.equal) if numpy else (pt, pt.eq)
    kernel = xp.exp(-((x[:, None] - x[None]) ** 2).sum(-1))
    rows = (
        x @ b[:2]
        if numpy
        else pytensor.scan(lambda row, b: row @ b[:2], [x], non_sequences=[b], return_updates=False)
    )
    return (
        rows
        + kernel @ (b[2] * x[:, 0]) / 10
        + equal(key[:, None], key) @ (b[3] * x[:, 1])
        + (b[4] * x[:, 0]).cumsum() / 5
        + equal(key[:, None] % 3, xp.arange(3)) @ b[5:]
    )


def design(values):
    return np.stack([mean(*values.values(), b, numpy=True) for b in np.eye(8)], 1)


def build():
    values = data(0)
    y = design(values) @ np.arange(8.0) / 8 + np.random.default_rng(1).normal(size=N)
    with pm.Model() as model:
        x, key = (pm.Data(name, value) for name, value in values.items())
        centre = pm.Deterministic("centre", mean(x, key, pm.Normal("b", shape=8)))
        pm.Normal("y", centre, observed=y, shape=centre.shape)
    precision = design(values).T @ design(values) + np.eye(8)
    return model, np.linalg.solve(precision, design(values).T @ y), precision


def test_every_family_fires():
    # In a run, the pairs are of data alone, and so are computed ahead.
    assert "data" in {remark.family for remark in fastpath.explain(build()[0]).fired}
    report = fastpath.explain(build()[0], MODES["python"].excluding("fastpath_data"))
    fired = {remark.family for remark in report.fired}
    assert fired >= {"products", "cumulative", "pairwise", "joins", "loops"}


@pytest.mark.compiles
@pytest.mark.parametrize(
    "options",
    [
        {"nuts_sampler": "pymc", "mp_ctx": "fork"},
        {"nuts_sampler": "pymc", "mp_ctx": "spawn"},
        {"nuts_sampler": "nutpie"},
        {"nuts_sampler": "numpyro", "chains": 1},
    ],
    ids=lambda options: options.get("mp_ctx", options["nuts_sampler"]),
)
def test_samplers_find_the_posterior(options):
    model, exact, precision = build()
    options = {"chains": 2, "cores": 2, "compute_convergence_checks": False, **options}
    draws = pm.sample(150, tune=200, model=model, var_names=["b"], **QUIET, **options).posterior[
        "b"
    ]
    errors = (draws.mean(("chain", "draw")).values - exact) / np.diag(
        np.linalg.inv(precision)
    ) ** 0.5
    assert abs(errors).max() < 0.7


@pytest.mark.slow
def test_map_advi_and_the_hessian():
    model, exact, precision = build()
    python = {"mode": MODES["python"]}
    with pytensor.config.change_flags(cxx="", **python):
        np.testing.assert_allclose(
            pm.find_MAP(model=model, progressbar=False)["b"], exact, atol=1e-3
        )
        hessian = model.compile_d2logp(negate_output=False)({"b": exact})
        fit = pm.fit(1500, model=model, obj_optimizer=pm.adam(learning_rate=0.02), **QUIET)
        np.testing.assert_allclose(fit.mean.eval(), exact, atol=0.15)
    np.testing.assert_allclose(hessian, -precision)


def test_prediction_follows_set_data():
    model, b, _ = build()
    with model, pytensor.config.change_flags(cxx="", mode=MODES["python"]):
        point = pm.sample_prior_predictive(1, var_names=["b"]).prior["b"].values[0, 0]
        pm.set_data(new := data(5, 77))
        predicted = pm.sample_posterior_predictive(
            [{"b": point}], var_names=["centre"], return_inferencedata=False, **QUIET
        )
    np.testing.assert_allclose(predicted["centre"].ravel(), design(new) @ point)


def test_float32():
    with pytensor.config.change_flags(floatX="float32", cxx=""):
        report = fastpath.verify(build()[0], MODES["python"])
    assert report.agrees and report.tolerance == 1e-3


@pytest.mark.compiles
@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_listed_pairs_and_a_recurrence_are_sampled(sampler):
    """JAX cannot list pairs, so these rules have a model of their own."""
    rng = np.random.default_rng(0)
    keys, others = rng.integers(60, size=(2, N)) * 7919
    u, v = rng.normal(size=(2, N))
    i, j = np.nonzero(keys[:, None] == others)
    decayed = np.tril(0.5 ** np.subtract.outer(np.arange(N), np.arange(N)).astype(float)) @ u
    columns = [(u[i] * v[j]).sum(), v[j].sum(), np.isin(keys, others).sum(), decayed @ v]

    def step(x, weight, state):
        return (new := state / 2 + x), new * weight

    with pm.Model() as model:
        b = pm.Normal("b", shape=4)
        mask = pt.eq(pm.Data("keys", keys)[:, None], pm.Data("others", others))
        sequences, starts = [pm.Data("u", u), pt.as_tensor(v)], [np.float64(0), None]
        # PyTensor 2.38 must know the number of steps.
        _, terms = pytensor.scan(step, sequences, starts, n_steps=N, return_updates=False)
        totals = [
            ((b[0] * u)[:, None] * v)[mask].sum(),
            (b[1] * v)[mask.nonzero()[1]].sum(),
            (b[2] * mask.any(1)).sum(),
            b[3] * terms.sum(),
        ]
        pm.Potential("tilt", (pt.stack(totals) / np.array(columns) * np.arange(4)).sum())
    options = {"chains": 1, "compute_convergence_checks": False, "nuts_sampler": sampler}
    with remarks.collecting() as found:
        draws = pm.sample(300, tune=200, model=model, **QUIET, **options).posterior["b"]
    fired = {remark.rule for remark in found if remark.fired}
    # PyMC differentiates after these have fired, so `scatter_by_matches` has nothing to do.
    assert fired >= {"index_by_matches", "nonzero_matches", "any_match", "accumulate_scan"}
    np.testing.assert_allclose(draws.mean(("chain", "draw")), np.arange(4), atol=0.3)
