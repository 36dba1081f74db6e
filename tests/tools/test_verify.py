from unittest.mock import patch

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.model.transform import optimization

import pytensor_fastpath as fastpath
from pytensor_fastpath.products.ops import ScatterAdd
from tests.helpers import MODES

PYTHON = MODES["python"]
LABELS = np.arange(600) % 40


def model_with_data():
    with pm.Model() as model:
        dummies = pm.Data("dummies", np.eye(40)[LABELS])
        dense = pm.Data("dense", np.random.default_rng(0).normal(size=(600, 3)))
        mean = dummies @ pm.Normal("level", shape=40) + dense @ pm.Normal("slope", shape=3)
        pm.Normal(
            "y", mean + pm.Data("offset", np.zeros(600)), observed=pm.Data("y_data", np.sin(LABELS))
        )
    return model


def model_with_labels():
    with pm.Model() as model:
        pm.Normal(
            "y",
            pt.eye(40)[pm.Data("i", LABELS)] @ pm.Normal("level", shape=40),
            observed=np.sin(LABELS),
        )
    return model


def test_a_model_agrees_even_while_the_switch_is_off(backend):
    with fastpath.disabled():
        report = fastpath.verify(model_with_labels(), MODES[backend])
        assert not fastpath.is_enabled()
    assert report.agrees and report.gradient_error < 1e-12
    assert min(*report.call_seconds, *report.compile_seconds) > 0
    assert "off and on agree" in repr(report)


def test_a_wrong_gradient_is_reported():
    def wrong(self, node, inputs, outputs):
        outputs[0][0] = np.zeros(40)

    with patch.object(ScatterAdd, "perform", wrong):
        report = fastpath.verify(model_with_labels(), PYTHON)
    assert report.value_error < 1e-12 < 0.1 < report.gradient_error
    assert "DISAGREE" in repr(report)


def test_outputs_take_values_by_variable_or_name():
    i, w = pt.lvector("i"), pt.vector("w", shape=(40,))
    assert fastpath.verify(pt.eye(40)[i] @ w, PYTHON, {"i": LABELS}).agrees
    assert fastpath.verify([i.cumsum()], PYTHON, {i: [1, 2]}).gradient_error is None
    with pytest.raises(ValueError, match=r"pass values= for \[i\]"):
        fastpath.verify(pt.eye(40)[i] @ w)
    with pytest.raises(ValueError, match="values names j"):
        fastpath.verify(w.sum(), values={"j": 1})


def test_a_mended_nan_is_counted_and_no_disagreement():
    x = pt.dvector("x")
    report = fastpath.verify(x.cumprod(), PYTHON, {x: [2.0, 0, 4]})
    assert report.agrees and report.mended == 1


@pytest.mark.skipif(not hasattr(optimization, "freeze_model"), reason="new in PyMC 6")
def test_a_caching_model_is_compiled_afresh():
    frozen = optimization.freeze_model(model_with_labels())
    with fastpath.disabled():
        frozen.logp()
    first, second = (fastpath.explain(frozen) for _ in range(2))
    assert first.fired[0].rule == "one_hot_product" and first == second
    with patch.object(
        ScatterAdd,
        "perform",
        lambda self, node, inputs, outputs: outputs[0].__setitem__(0, np.zeros(40)),
    ):
        assert not fastpath.verify(frozen, PYTHON).agrees


def test_freeze_takes_only_the_data_that_unlocks_a_rewrite():
    model = model_with_data()
    assert "fastpath.freeze" in fastpath.explain(model).declined[0].remedy
    frozen = fastpath.freeze(model)
    assert [x.name for x in frozen.data_vars if not hasattr(x, "get_value")] == ["dummies"]
    assert "sparse_constant_product" in [remark.rule for remark in fastpath.explain(frozen).fired]
    point = {"level": np.arange(40.0), "slope": np.ones(3)}
    np.testing.assert_allclose(*(m.compile_logp(mode=PYTHON)(point) for m in (model, frozen)))
    assert hasattr(model["dummies"], "get_value")


def test_freeze_leaves_data_that_rewrites_can_follow():
    assert hasattr(fastpath.freeze(model_with_labels())["i"], "get_value")


@pytest.mark.parametrize("tool", [fastpath.verify, fastpath.freeze])
@pytest.mark.parametrize("target", [np.ones(3), [], "model", None])
def test_the_wrong_kind_of_object(tool, target):
    with pytest.raises(TypeError, match=f"{tool.__name__} takes a PyMC model"):
        tool(target)
