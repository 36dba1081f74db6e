"""nutpie gets native functions, with no Numba compile."""

import ctypes
from unittest.mock import patch

import numba
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import get_mode, predefined_modes
from pytensor.raise_op import Assert
from scipy import stats

from tests.helpers import foreign_sort

pytestmark = pytest.mark.compiles
SHORT = {"draws": 150, "tune": 150, "chains": 2, "seed": 0, "progress_bar": False}


def log_density(compiled, point):
    """The code, the value and the gradient."""
    arrays = [np.array(point, float), np.zeros(len(point)), np.zeros(1)]
    pointers = (x.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for x in arrays)
    code = compiled.compiled_logp_func.ctypes(len(point), *pointers, compiled.user_data.ctypes.data)
    return code, arrays[2][0], arrays[1]


def test_the_error_codes():
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.Potential("checked", Assert()(pt.sqrt(abs(x[0])), x[1] < 5))
        pm.Potential("bounded", pt.where(x[1] < -5, -np.inf, 0))
    compiled = nutpie.compile_pymc_model(model)
    code, value, gradient = log_density(compiled, [4, 1])
    assert code == 0 and value == pytest.approx(stats.norm.logpdf([4, 1]).sum() + 2)
    np.testing.assert_allclose(gradient, [-3.75, -1])
    codes = [log_density(compiled, x)[0] for x in ([4, 6], [0, 1], [4, -6], [1, 2, 3])]
    assert codes == [1, 3, 4, -1]


def test_a_model_samples_without_numba():
    with pm.Model() as model:
        pm.Deterministic("square", pm.HalfNormal("scale", shape=3) ** 2)
    with patch.object(numba.core.compiler, "compile_extra", side_effect=AssertionError):
        posterior = nutpie.sample(nutpie.compile_pymc_model(model), **SHORT).posterior
    np.testing.assert_allclose(posterior["square"], posterior["scale"] ** 2)
    assert float(posterior["square"].mean()) == pytest.approx(1, abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("excluded", ["", "fastpath_fusion"])
def test_nutpie_takes_its_own_way_only_without_kernels(excluded):
    with pm.Model() as model:
        x = pm.Normal("x", pm.Data("centre", np.zeros(3)))
        pm.Deterministic("sorted", foreign_sort(x))
    with patch.dict(predefined_modes, NUMBA=get_mode("NUMBA").excluding(excluded)):
        compiled = nutpie.compile_pymc_model(model)
    assert (type(compiled) is nutpie.compile_pymc.CompiledPyMCModel) == bool(excluded)
    posterior = nutpie.sample(compiled.with_data(centre=np.full(3, 9.0)), **SHORT).posterior
    np.testing.assert_array_equal(posterior["sorted"], np.sort(posterior["x"]))
    assert float(posterior["x"].mean()) == pytest.approx(9, abs=0.3)


@pytest.mark.compiles
def test_a_label_out_of_range_is_reported_in_words():
    with pm.Model():
        labels = pm.Data("labels", np.arange(60) % 5 + 1)
        pm.Normal("y", pm.Normal("level", shape=5)[labels], observed=np.ones(60))
        with pytest.raises(IndexError, match="out of bounds"):
            pm.sample(5, tune=5, chains=1, nuts_sampler="nutpie", progressbar=False)


@pytest.mark.slow
def test_the_graphs_of_a_model_with_a_foreign_node_are_built_once():
    with pm.Model() as model, patch.object(model, "logp", wraps=model.logp) as logp:
        pm.Normal("y", foreign_sort(pm.Normal("x", shape=2)).sum(), 0.1, observed=[3.0])
        compiled = nutpie.compile_pymc_model(model)
    assert logp.call_count == 1
    draws = nutpie.sample(compiled, **SHORT).posterior["x"].values
    assert draws.sum(-1).mean() == pytest.approx(3, abs=0.1)
