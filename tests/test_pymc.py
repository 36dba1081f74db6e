"""Whole models, through PyMC's and Bambi's own entry points."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import rewrite_pregrad
from pytensor.tensor.extra_ops import to_one_hot

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.framework import remarks
from tests.helpers import MODES, compiled, largest_array, our_ops, run_python

GROUPS, SIZE = 60, 25
LABELS = np.arange(GROUPS * SIZE) % GROUPS
Y = np.random.default_rng(0).normal(LABELS / 20, 1)
# The exact posterior of `dummy_model`.
MEANS, SD = np.bincount(LABELS, Y) / (SIZE + 1), (SIZE + 1) ** -0.5
QUIET = {"progressbar": False, "random_seed": 1}


def dummy_model():
    with pm.Model() as model:
        pm.Normal("y", np.eye(GROUPS)[LABELS] @ pm.Normal("a", shape=GROUPS), observed=Y)
    return model


@pytest.fixture
def fired():
    with remarks.collecting() as found:
        yield
    assert any(remark.fired for remark in found)


@pytest.mark.usefixtures("fired")
@pytest.mark.compiles
@pytest.mark.smoke
@pytest.mark.parametrize("sampler", ["pymc", "nutpie", "numpyro"])
def test_samplers(sampler):
    options = {"chains": 2, "cores": 2, "compute_convergence_checks": False, **QUIET}
    with dummy_model():
        draws = pm.sample(300, tune=300, nuts_sampler=sampler, **options).posterior["a"]
    np.testing.assert_allclose(draws.mean(("chain", "draw")), MEANS, atol=0.25 * SD)
    np.testing.assert_allclose(draws.std(("chain", "draw")).mean(), SD, rtol=0.05)


@pytest.mark.usefixtures("fired")
def test_find_map():
    with dummy_model():
        np.testing.assert_allclose(pm.find_MAP(progressbar=False)["a"], MEANS, atol=1e-3)


@pytest.mark.usefixtures("fired")
def test_advi():
    with dummy_model():
        approximation = pm.fit(2000, obj_optimizer=pm.adam(learning_rate=0.02), **QUIET)
    np.testing.assert_allclose(approximation.mean.eval(), MEANS, atol=SD)


@pytest.mark.usefixtures("fired")
def test_prediction_follows_set_data():
    with pm.Model():
        i = pm.Data("i", LABELS)
        pm.Normal("y", pt.eye(GROUPS)[i] @ pm.Normal("a", shape=GROUPS), 1e-9, shape=i.shape)
        prior = pm.sample_prior_predictive(5, random_seed=1).prior
        pm.set_data({"i": [3, 0]})
        given = prior.to_dataset()[["a"]] if hasattr(prior, "children") else prior[["a"]]
        predicted = pm.sample_posterior_predictive(given, var_names=["y"], **QUIET)
    np.testing.assert_allclose(
        predicted.posterior_predictive["y"], prior["a"][..., [3, 0]], 0, 1e-6
    )


def test_bambi():
    import bambi

    model = bambi.Model("y ~ C(group)", pd.DataFrame({"y": Y, "group": LABELS}))
    model.build()
    built = model.backend.model
    assert "column offsets" in fastpath.explain(built).fired[0].message
    point = built.initial_point(random_seed=0)
    with fastpath.disabled():
        expected = built.compile_dlogp(mode=MODES["python"])(point)
    np.testing.assert_allclose(built.compile_dlogp(mode=MODES["python"])(point), expected, 0, 1e-8)


@pytest.mark.parametrize("potential", [False, True])
@pytest.mark.parametrize(
    "encode",
    [lambda i, k: pt.eye(k)[i], lambda i, k: pt.eq(i[:, None], pt.arange(k)), to_one_hot],
)
def test_labels_in_data(encode, potential):
    k = 2000
    with pm.Model() as model:
        mean = encode(pm.Data("i", [0, 5, 5]), k) @ pm.Flat("a", shape=k)
        if potential:
            pm.Potential("y", -((mean - 1) ** 2).sum() / 2)
        else:
            pm.Normal("y", mean, observed=pm.Data("observed", np.ones(3)))
    logp = rewrite_pregrad(model.logp())
    assert largest_array(pm.compile(model.value_vars, logp, mode="FAST_COMPILE")) <= k
    fn = compiled(model.value_vars, pt.grad(logp, model.value_vars[0]))
    assert "ScatterAdd" in our_ops(fn)
    model.set_data("i", [1, 1, 1])
    np.testing.assert_array_equal(fn(np.zeros(k)), 3 * (np.arange(k) == 1))


def test_the_density_of_a_permuted_variable_is_still_derived():
    x = pm.Normal.dist(np.arange(3.0)[:, None], shape=(3, 1))
    logp = pm.logp(-pt.eye(3)[[2, 0, 1]] @ x, [[-2.0], [0], [-1]])
    np.testing.assert_allclose(logp.sum().eval(mode=MODES["python"]), -1.5 * np.log(2 * np.pi))


@pytest.mark.parametrize("order", ["pymc, pytensor_fastpath", "pytensor_fastpath, pymc"])
def test_either_import_order(order):
    code = f"""
        import {order}, pytensor.tensor as pt
        with pymc.Model() as model:
            mean = pt.eye(50)[pymc.Data("i", [0, 5])] @ pymc.Normal("a", shape=50)
            pymc.Normal("y", mean, observed=[0.0, 1.0])
        print(model.logp().dprint(file="str").count("Gather"))
    """
    assert int(run_python(code)) > 0


def test_a_parameter_that_is_only_compared_has_a_zero_gradient(rng):
    t = np.linspace(0, 1, 500)
    with pm.Model() as model:
        changes, steps = pm.Normal("changes", shape=80), pm.Normal("steps", shape=80)
        pm.Normal("y", (pt.as_tensor(t)[:, None] >= changes) @ steps, observed=t)
    gradient = pt.grad(model.datalogp, model.rvs_to_values[changes])
    fn = compiled(model.value_vars, gradient)
    assert not fn(rng.random(80), rng.random(80)).any()
