"""PyMC's own NUTS calls the run's function, and checks only the start of a trajectory."""

from unittest.mock import patch

import numpy as np
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from tests.helpers import MODES

pm = pytest.importorskip("pymc")
pytestmark = pytest.mark.compiles

NATIVE = {"mode": MODES["numba"]}


@pytest.fixture
def model():
    with pm.Model() as model:
        x = pm.Data("x", np.arange(300) % 3)
        pm.Normal("y", pm.Normal("a", shape=3)[x], observed=np.ones(300))
    return model


def test_a_users_step_runs_on_fixed_data_without_checks(model):
    step, call, calls = pm.NUTS(model=model, compile_kwargs=NATIVE), compat.Function.__call__, []
    own = step._logp_dlogp_func._pytensor_function

    def noted(function, *arguments, **options):
        if function is step._logp_dlogp_func._pytensor_function or function is own:
            calls.append((model["x"] in function.get_shared(), function.trust_input))
        return call(function, *arguments, **options)

    quiet = {"progressbar": False, "compute_convergence_checks": False, "compile_kwargs": NATIVE}
    with patch.object(compat.Function, "__call__", noted):
        pm.sample(5, tune=5, chains=1, model=model, step=step, random_seed=1, **quiet)
    assert set(calls) == {(False, True)}


def test_the_draws_and_the_errors_are_the_same(model):
    ours, stock = (pm.NUTS(model=model, compile_kwargs=NATIVE, rng=1) for _ in range(2))
    point = model.initial_point()
    for _ in range(5):
        with fastpath.disabled():
            expected, _ = stock.step(point)
        point, _ = ours.step(point)
        np.testing.assert_array_equal(point["a"], expected["a"])
    assert not ours._logp_dlogp_func._pytensor_function.trust_input
    with pytest.raises(TypeError):
        ours.step({"a": np.zeros(3, complex)})
