import inspect

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from tests.helpers import MODES, compiled

DUMMIES = np.eye(100)[np.arange(1000) % 100]


def test_a_model():
    with pm.Model() as model:
        mean = pt.dot(DUMMIES, pm.Normal("a", shape=100))
        line = inspect.currentframe().f_lineno - 1
        mean += pm.Data("D", DUMMIES) @ pm.Normal("b", shape=100)
        pm.Normal("y", mean, observed=np.zeros(1000))
    explanation = fastpath.explain(model, MODES["python"])
    value = explanation.fired[0]
    assert (value.family, value.rule) == ("products", "sparse_constant_product")
    assert (value.shapes[0], value.bytes_before, value.bytes_after) == ((1000, 100), 800_000, 1000)
    assert value.location == f"{__file__}:{line}"
    assert "pm.Data" in explanation.declined[0].message
    assert len(explanation) == len(list(explanation)) == 4
    for shown in (str(explanation), explanation._repr_html_()):
        assert "2 fired, 2 declined" in shown
        assert "800.0 kB" in shown
        assert "Remedy: sample fastpath.freeze(model), make it a plain array" in shown


def test_a_function_and_the_switch():
    w = pt.dvector()
    with fastpath.disabled():
        stock = compiled([w], DUMMIES @ w)
        assert "off, by the switch" in str(fastpath.explain(DUMMIES @ w))
    assert "off when this function was compiled" in str(fastpath.explain(stock))
    assert len(fastpath.explain(compiled([w], DUMMIES @ w)).fired) == 1


def test_nothing_to_say():
    assert str(fastpath.explain(pt.dvector() + 1)) == "fastpath: nothing to rewrite"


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
