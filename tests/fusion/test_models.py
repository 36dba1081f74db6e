"""Whole models, compiled as PyMC compiles them."""

import pickle

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

import pytensor_fastpath as fastpath
from tests.fusion.common import fused, kernels
from tests.helpers import MODES, assert_same, check, compiled, like, reasons

rng = np.random.default_rng(0)
X, group = rng.normal(size=(200, 3)), rng.integers(7, size=200)


def counts(eta):
    pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=pm.HalfNormal("s"), observed=group * 3)


def censored(eta):
    times = pm.Weibull.dist(pm.HalfNormal("s"), pt.exp(eta))
    pm.Censored("y", times, upper=1, observed=np.minimum(abs(X[:, 0]), 1))


def ordinal(eta):
    cuts = pm.Normal("cuts", [-1, 0, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", eta, cuts, observed=group % 4, compute_p=False)


def choice(eta):
    pm.Categorical("y", logit_p=eta[:, None] * X, observed=group % 3)


def mixture(eta):
    means = eta[:, None] + pm.Normal("shift", [-1, 1])
    pm.NormalMixture("y", pm.Dirichlet("w", [2, 2]), means, observed=X[:, 1])


def custom(eta):
    pm.CustomDist("y", eta, logp=lambda y, eta: -pt.log(pt.cosh(y - eta)), observed=X[:, 1])


def multilevel(likelihood):
    with pm.Model() as model:
        likelihood(X @ pm.Normal("b", shape=3) + pm.Normal("a", shape=7)[group])
    return model


@pytest.mark.parametrize("likelihood", [counts, censored, ordinal, choice, mixture, custom])
@pytest.mark.parametrize("backend", ["cvm", "numba"])
@pytest.mark.slow("numba")
def test_a_log_density_and_its_gradient_are_one_kernel(likelihood, backend):
    model = multilevel(likelihood)
    point = {x: np.sort(rng.normal(size=x.type.shape), None) / 3 for x in model.value_vars}
    point = {x: value.reshape(x.type.shape) for x, value in point.items()}
    fn = check(point, [model.logp(), model.dlogp()], backend, 1e-10)
    [kernel] = kernels(fn)
    assert fn.maker.fgraph.apply_nodes == {kernel}


@pytest.mark.compiles
def test_explain_names_the_likelihood():
    report = fastpath.explain(multilevel(counts), "NUMBA")
    assert any(r.family == "fusion" and "y" in r.variables for r in report.fired), str(report)
    subjects = {r.message.split(":")[0] for r in report.fired if r.family == "fusion"}
    assert subjects == {"For the model", "For 'y'"}


def test_explain_says_why_a_formula_is_not_fused():
    assert "complex128" in reasons([pt.exp(pt.vector() * 1j).sum()], "c")


def formula():
    x = like(X)
    return x, [pt.exp(x).sum(0) * 2, pt.tanh(x[group]).max()]


@pytest.mark.compiles
@pytest.mark.parametrize("mode", [MODES["cvm"], Mode("c", "fast_run"), "NUMBA"], ids="vcn")
def test_a_compiled_function_survives_pickling(mode):
    x, outputs = formula()
    fn = pytensor.function([x], outputs, mode=mode)
    assert kernels(fn)
    for twin in (fn, pickle.loads(pickle.dumps(fn))):
        assert_same(twin(X), [np.exp(X).sum(0) * 2, np.tanh(X[group]).max()])


def test_jax_fuses_by_itself_but_runs_a_kernel_that_it_is_given():
    x, outputs = formula()
    assert not kernels(check({x: X}, outputs, "jax"))
    fgraph = fused([x], outputs).maker.fgraph
    fn = compiled(fgraph.inputs, fgraph.outputs, "jax")
    assert kernels(fn)
    assert_same(fn(X), [np.exp(X).sum(0) * 2, np.tanh(X[group]).max()])


@pytest.mark.compiles
def test_the_family_can_be_excluded():
    x, outputs = formula()
    mode = MODES["cvm"].excluding("fastpath_fusion")
    assert not kernels(pytensor.function([x], outputs, mode=mode))
