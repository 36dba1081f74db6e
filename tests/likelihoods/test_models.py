from contextlib import nullcontext

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from pymc.pytensorf import compile as compile_graph

import pytensor_fastpath as fastpath
from pytensor_fastpath.integrations.runs import fixable_data, running
from tests.helpers import MODES, assert_same, compiled, no_new_machine_code
from tests.likelihoods.common import N, as_sampled, checked, fired

_rng = np.random.default_rng(6)
X, GROUP, TIME = _rng.normal(size=(N, 2)), _rng.integers(6, size=N), _rng.weibull(1.5, size=N)


def effects():
    return pm.Normal("a", shape=6)[GROUP]


def linear():
    return X @ pm.Normal("b", shape=2)


def censored():
    life = pm.Weibull.dist(pm.HalfNormal("k"), pt.exp(linear()))
    pm.Censored("y", life, upper=1.2, observed=np.minimum(TIME, 1.2))


MODELS = {
    "collapse_rows": lambda: pm.OrderedLogistic(
        "y", effects(), pm.HalfNormal("c", shape=2).cumsum(), observed=TIME.astype(int) % 3
    ),
    "sufficient_statistics": lambda: pm.Normal(
        "y", effects() + linear(), pm.HalfNormal("s"), observed=TIME
    ),
    "tabulate_terms": lambda: pm.NegativeBinomial(
        "y", mu=pt.exp(linear()), alpha=pm.HalfNormal("k"), observed=(5 * TIME).astype(int)
    ),
    "double_complement": censored,
}


@pytest.mark.parametrize("rule", MODELS)
def test_as_a_sampler_compiles_it(rule):
    with pm.Model() as model:
        MODELS[rule]()
    joined, outputs, start = as_sampled(model)
    fn = compile_graph([joined], outputs)
    with fastpath.disabled():
        stock = compile_graph([joined], outputs)
    assert fired(fn) == {rule}
    assert_same(fn(start), stock(start))
    assert len(fn.maker.fgraph.apply_nodes) <= len(stock.maker.fgraph.apply_nodes) + 8
    [remark] = (r for r in fastpath.explain(model).fired if r.rule == rule)
    assert remark.variables and set(remark.variables) <= set(model.named_vars)


def test_parameter_checks_are_kept():
    with pm.Model() as model:
        pm.Normal("y", linear(), pm.Flat("s"), observed=TIME)
    point = {"b": np.zeros(2), "s": np.array(-1.0)}
    assert model.compile_logp()(point) == -np.inf
    raising = compiled(model.value_vars, model.logp())
    assert fired(raising)
    with pytest.raises(ParameterValueError):
        raising(*point.values())


def test_the_upper_tail_on_each_backend(backend):
    def formula(x, ok):
        return pt.log1mexp(pt.switch(ok > 0, pt.log1mexp(x), -np.inf)).sum()

    x = -np.geomspace(1e-3, 30, 9)
    fn = checked(formula, x, 1.0, backend=backend)
    assert fired(fn) == {"double_complement"}
    assert fn(x, -1.0)[0] == 0 and np.isnan(fn(-x, 1.0)[0])


def test_the_far_upper_tail_is_finite():
    with pm.Model() as model:
        rate = pm.Flat("rate")
        pm.Censored("y", pm.Exponential.dist(rate), upper=2, observed=[2.0, 2.0, 1.0])
    joined, outputs, _ = as_sampled(model)
    logp, gradient = compile_graph([joined], outputs)([1000.0])
    assert (logp, *gradient) == pytest.approx((np.log(1000) - 5000, 1e-3 - 5))


def test_another_value_behind_the_switch_is_left():
    def formula(x):
        return pt.log1mexp(pt.switch(x < -1, pt.log1mexp(x), -2.0)).sum()

    assert not fired(checked(formula, [-0.5, -3.0]))


def _regression(x, y):
    pm.Normal("seen", x * pm.Normal("b"), pm.HalfNormal("s"), observed=y)


def _counts(x, y):
    mean = pt.exp(x * pm.Normal("b"))
    pm.NegativeBinomial("seen", mu=mean, alpha=pm.HalfNormal("k"), observed=pt.floor(3 * y))


def _one_rate(x, y):
    pm.Exponential("seen", pm.HalfNormal("rate"), observed=y)


@pytest.mark.parametrize("build", [_regression, _counts, _one_rate])
def test_a_refit_gets_its_own_answer_from_the_same_code(build):
    with pm.Model() as model:
        build(pm.Data("x", X[:, 0]), pm.Data("y", TIME))
    joined, outputs, start = as_sampled(model)
    live = compile_graph([joined], outputs)
    assert not fired(live)
    for refit, data in enumerate(
        [{"x": X[:, 0], "y": TIME}, {"x": X[3:, 1], "y": TIME[3:] ** 1.02}]
    ):
        pm.set_data(data, model)
        with running(fixable_data(model), model), no_new_machine_code() if refit else nullcontext():
            fn = pm.compile([joined], outputs, mode=MODES["numba"])
            assert fired(fn)
            assert_same(fn(start), live(start))
