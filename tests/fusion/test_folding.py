"""Large formulas of constants."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from pytensor.printing import Print
from scipy import stats

from pytensor_fastpath.rewrites.fusion import folding
from tests.helpers import MODES

pytestmark = pytest.mark.compiles
MEANS, DATA = np.linspace(-1, 1, 30)[:, None], np.linspace(0, 3, 50)


@pytest.fixture
def kernels(monkeypatch):
    """The graphs that the rule has compiled, with a threshold that these small ones reach."""
    graphs, substitute = [], folding.substitute
    monkeypatch.setattr(folding, "LEAST_ENTRIES", 1000)
    monkeypatch.setattr(folding, "substitute", lambda *x: graphs.append(x) or substitute(*x))
    return graphs


@pytest.mark.parametrize("backend", ["numba", "cvm"])
def test_a_log_density_of_constants_is_folded_once(backend, kernels):
    density = pm.logp(pm.StudentT.dist(np.float64(4), mu=MEANS, sigma=np.float64(2)), DATA)
    fn = pytensor.function([], [density, density.sum(0)], mode=MODES[backend])
    expected = stats.t(4, MEANS, 2).logpdf(DATA)
    for _ in range(2):
        got, totals = fn()
        np.testing.assert_allclose(got, expected, rtol=1e-12)
        np.testing.assert_allclose(totals, expected.sum(0), rtol=1e-12)
        got[:] = 0
    assert len(kernels) == 1 and len(fn.maker.fgraph.apply_nodes) == 2


def test_an_error_waits_for_the_call(kernels):
    fn = pytensor.function([], pm.logp(pm.Normal.dist(0, MEANS), DATA), mode=MODES["numba"])
    assert kernels
    with pytest.raises(ParameterValueError):
        fn()


@pytest.mark.parametrize("reason", ["small", "shared", "prints"])
def test_what_is_left_to_stock(reason, kernels):
    means = {
        "small": pt.as_tensor(MEANS[:2]),
        "shared": pytensor.shared(MEANS, shape=MEANS.shape),
        "prints": Print()(pt.as_tensor(MEANS)),
    }
    pytensor.function([], pt.exp(means[reason] * DATA), mode=MODES["numba"])
    assert not kernels
