import numpy as np
import pymc as pm
import pytest

import pytensor_fastpath as fastpath
from tests.tools.test_verify import LABELS, PYTHON, model_with_labels


@pytest.fixture(autouse=True)
def heard(caplog):
    caplog.set_level("INFO", "pymc")


def model_with_data():
    with pm.Model() as model:
        dummies = pm.Data("dummies", np.eye(40)[LABELS])
        dense = pm.Data("dense", np.random.default_rng(0).normal(size=(600, 3)))
        mean = dummies @ pm.Normal("level", shape=40) + dense @ pm.Normal("slope", shape=3)
        pm.Normal(
            "y", mean + pm.Data("offset", np.zeros(600)), observed=pm.Data("y_data", np.sin(LABELS))
        )
    return model


def test_freeze_takes_only_the_data_that_unlocks_a_rewrite(caplog):
    model = model_with_data()
    assert "fastpath.freeze" in fastpath.explain(model.logp()).declined[0].remedy
    frozen = fastpath.freeze(model)
    assert "fastpath froze the data 'dummies'" in caplog.messages
    assert [x.name for x in frozen.data_vars if not hasattr(x, "get_value")] == ["dummies"]
    assert "sparse_constant_product" in [
        remark.rule for remark in fastpath.explain(frozen.logp()).fired
    ]
    point = {"level": np.arange(40.0), "slope": np.ones(3)}
    np.testing.assert_allclose(*(m.compile_logp(mode=PYTHON)(point) for m in (model, frozen)))
    assert hasattr(model["dummies"], "get_value")


def test_freeze_leaves_data_that_rewrites_can_follow():
    assert hasattr(fastpath.freeze(model_with_labels())["i"], "get_value")


def test_the_copy_keeps_initial_values_and_check_bounds():
    with pm.Model(check_bounds=False) as model:
        level = pm.Normal("level", shape=40, initval=np.arange(40.0))
        pm.Normal("y", pm.Data("dummies", np.eye(40)[LABELS]) @ level, observed=np.sin(LABELS))
    frozen = fastpath.freeze(model)
    assert not frozen.check_bounds and not hasattr(frozen["dummies"], "get_value")
    for either in (model, frozen):
        np.testing.assert_array_equal(either.initial_point()["level"], np.arange(40))


def test_everything_is_what_a_run_fixes(caplog):
    with pm.Model(coords={"row": range(3)}) as model:
        x, drifting = pm.Data("x", np.ones(3), dims="row"), pm.Data("drifting", 0.0)
        drifting.default_update = drifting + 1
        pm.Normal("z", pm.math.exp(x) + drifting, dims="row")
    frozen = fastpath.freeze(model, everything=True)
    assert "fastpath froze the data 'x' and the dimensions 'row'" in caplog.messages
    assert frozen["z"].type.shape == (3,) and hasattr(frozen["drifting"], "get_value")
    assert hasattr(fastpath.freeze(model)["x"], "get_value")
