import inspect

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py

import pytensor_fastpath as fastpath
from tests.helpers import MODES, SortOp, compiled, foreign_sort

DUMMIES = np.eye(100)[np.arange(1000) % 100]


def test_a_model():
    with pm.Model() as model:
        mean = pt.dot(DUMMIES, pm.Normal("a", shape=100))
        line = inspect.currentframe().f_lineno - 1
        mean += pytensor.shared(DUMMIES, "D") @ pm.Normal("b", shape=100)
        pm.Normal("y", mean, observed=np.zeros(1000))
    explanation = fastpath.explain(model, MODES["python"])
    value = explanation.fired[0]
    assert (value.family, value.rule) == ("products", "sparse_constant_product")
    assert (value.shapes[0], value.bytes_before, value.bytes_after) == ((1000, 100), 800_000, 1000)
    assert value.location == f"{__file__}:{line}"
    assert "pm.Data" in explanation.declined[0].message
    assert len(explanation) == len(list(explanation)) == 4
    for shown in (str(explanation), explanation._repr_html_()):
        assert "operand shapes" in shown
        assert "800.0 kB" in shown
        assert "Remedy: make it a plain array" in shown


def test_a_function_and_the_switch():
    w = pt.dvector()
    with fastpath.disabled():
        stock = compiled([w], DUMMIES @ w)
        assert "off, by the switch" in str(fastpath.explain(DUMMIES @ w))
    assert "off when this function was compiled" in str(fastpath.explain(stock))
    assert len(fastpath.explain(compiled([w], DUMMIES @ w)).fired) == 1


def test_nothing_to_say():
    assert (
        str(fastpath.explain(pt.dvector() + 1))
        == "This graph has nothing that a rule rewrites in this mode."
    )


@pytest.mark.parametrize("target", [None, [], "model", DUMMIES])
def test_says_what_it_takes(target):
    with pytest.raises(TypeError, match="takes a PyMC model"):
        fastpath.explain(target)


@pytest.mark.parametrize("wrapper", ["compile_logp", "logp_dlogp_function"])
def test_a_function_that_pymc_wraps(wrapper):
    with pm.Model() as model:
        pm.Normal("y", DUMMIES @ pm.Normal("a", shape=100), observed=np.zeros(1000))
    options = {"ravel_inputs": True} if wrapper == "logp_dlogp_function" else {}
    function = getattr(model, wrapper)(mode=MODES["python"], **options)
    assert fastpath.explain(function).fired[0].rule == "sparse_constant_product"


@pytest.mark.parametrize("mode", ["FAST_COMPILE", "PYTORCH"])
def test_a_mode_without_the_rewrites(mode):
    assert "off, by the switch or for this mode" in str(
        fastpath.explain(DUMMIES @ pt.dvector(), mode)
    )


def test_a_model_is_explained_as_the_sampler_compiles_it(rng):
    with pm.Model() as model:
        weights, means = pm.Dirichlet("w", np.ones(8)), pm.Normal("mu", shape=8)
        pm.NormalMixture("y", weights, means, pm.HalfNormal("s", shape=8), observed=rng.random(900))
        pm.Normal("z", pt.eye(50)[pt.as_tensor([3, 4])] @ pm.Normal("a", shape=50), observed=[0, 1])
    function = model.logp_dlogp_function(ravel_inputs=True, mode=MODES["python"])
    said, done = fastpath.explain(model, MODES["python"]), fastpath.explain(function)
    assert [(r.rule, r.shapes) for r in said.fired] == [(r.rule, r.shapes) for r in done.fired]
    assert {"one_hot_product", "fuse_pairs"} <= {remark.rule for remark in said.fired}


def test_a_spatial_model():
    path = np.eye(12, k=1, dtype=int) + np.eye(12, k=-1, dtype=int)
    neighbours = np.kron(path, np.eye(12, dtype=int)) + np.kron(np.eye(12, dtype=int), path)
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.ICAR("phi", W=neighbours)), observed=np.ones(144))
    assert str(fastpath.explain(model)).startswith("The model's log-density")


def test_discrete_variables_and_no_gradient():
    with pm.Model() as model:
        mean = DUMMIES @ pm.Normal("a", shape=100) + pm.Poisson("k", 3)
        pm.Potential("black box", wrap_py([pt.dvector], [pt.dscalar])(np.sum)(mean))
    assert len((report := fastpath.explain(model)).fired) == 1
    assert "Gibbs" in str(report)


def test_a_change_that_is_folded_or_pruned_did_not_fire():
    w = pt.dvector()
    folded = pt.eye(9)[pt.as_tensor([1, 2])] @ pt.exp(pt.ones(9)) + w
    assert not fastpath.explain([folded, (DUMMIES @ w).shape]).fired


def test_messages_name_the_models_variables():
    with pm.Model() as model:
        pm.Normal("first", shape=3)
        pm.Normal("y", DUMMIES @ pm.HalfNormal("county_level", shape=100), observed=np.zeros(1000))
    value, gradient = (r for r in fastpath.explain(model).fired if r.family == "products")
    assert value.message.startswith("For 'county_level': the matrix holds 1 dummy-coded factor")
    assert "county_level" in gradient.variables and "first" not in gradient.variables


def test_the_largest_arrays_that_no_rule_reached():
    with pm.Model() as model:
        x = pm.Normal("x", shape=400)
        pm.Potential("p", foreign_sort(x[:, None] - x, axis=1)[:, 1].sum())
    explanation = fastpath.explain(model)
    assert (explanation.largest[0].shape, explanation.largest[0].bytes) == ((400, 400), 1_280_000)
    assert "unreached" in str(explanation) and "For 'x'" in str(explanation)


@pytest.mark.compiles
def test_the_verdict_on_a_model_that_is_one_program():
    with pm.Model():
        pm.Poisson("y", pt.exp(pm.Normal("a", shape=3)), observed=[1, 2, 3])
        explanation = fastpath.explain()
        assert fastpath.verify(mode=MODES["python"]).agrees
    assert explanation.obstacles == () and explanation.fired
    assert str(explanation).startswith("The model's log-density runs as one native program.")
    assert "fuse_loops" not in str(explanation)


@pytest.mark.compiles
def test_the_verdict_names_the_line_in_the_way_and_what_it_does_not_cover():
    with pm.Model() as model:
        node = pt.sort(pm.Normal("a", shape=9)).owner
        least = SortOp(*node.op._props())(*node.inputs)[0]
        line = inspect.currentframe().f_lineno - 1
        pm.Normal("y", least + pm.Poisson("k", 3), observed=pm.Minibatch(np.ones(50), batch_size=5))
    verdict = fastpath.explain(model).verdict
    assert "does not run as one native program" in verdict
    assert f"SortOp at test_explain.py:{line}, which reads 'a'" in verdict
    assert "samples 'k'" in verdict and "minibatch" in verdict


def test_a_model_without_a_gradient_is_said_to_have_none():
    with pm.Model():
        pm.Normal("y", pm.Poisson("count", 3), observed=2.0)
        assert "has no gradient" in fastpath.explain().verdict


def test_outside_a_model_it_says_what_to_pass():
    with pytest.raises(TypeError, match="inside `with model:`"):
        fastpath.explain()
