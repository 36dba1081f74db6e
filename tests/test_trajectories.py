"""PyMC's NUTS gives the same chain when its subtrees are built natively."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op

import pytensor_fastpath as fastpath
from pytensor_fastpath.integrations import trajectories
from tests.helpers import MODES

pm = pytest.importorskip("pymc")
potentials = pytest.importorskip("pymc.step_methods.hmc.quadpotential")
pytestmark = pytest.mark.compiles


@cache
def scaled(size):
    with pm.Model() as model:
        pm.StudentT("x", nu=5, sigma=np.geomspace(1, 20, size))
    return model


@cache
def walled():
    """Its density is -inf beyond one wall, and NaN beyond the other."""
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.Potential("walls", pt.where(x[0] > 0.7, -np.inf, pt.where(x[0] < -0.9, np.nan, 0)))
    return model


class Fenced(Op):
    """The identity, which raises beyond a fence and keeps its inputs."""

    itypes = otypes = (pt.dvector,)

    def __init__(self, error):
        self.error, self.seen = error, []

    def perform(self, node, inputs, outputs):
        self.seen.append((inputs[0], inputs[0].copy()))
        if inputs[0][0] > 1:
            raise self.error("beyond the fence")
        outputs[0][0] = inputs[0].copy()

    pullback = L_op = lambda self, inputs, outputs, cotangents: cotangents


def fenced(op):
    with pm.Model() as model:
        pm.Potential("density", -(op(pm.Flat("x", shape=2)) ** 2).sum() / 2)
    return model


def nuts(model, **options):
    options = {"step_scale": 0.1, "adapt_step_size": False} | options
    return pm.NUTS(model=model, compile_kwargs={"mode": MODES["numba"]}, rng=1, **options)


def compared(model, draws=40, make_options=dict):
    """Each draw's statistics, once both sides have made it from one point and one seed."""
    ours, stock = (nuts(model, **make_options()) for _ in range(2))
    point, found = model.initial_point(), []
    for _ in range(draws):
        with fastpath.disabled():
            expected, [expected_stats] = stock.step(point)
        point, [stats] = ours.step(point)
        np.testing.assert_allclose(point["x"], expected["x"], rtol=1e-9, atol=1e-11)
        for name in stats.keys() - {"warning"}:
            if not name.startswith(("perf_", "process_")):
                np.testing.assert_allclose(
                    stats[name], expected_stats[name], 1e-7, 1e-9, True, name
                )
        assert type(stats["warning"]) is type(expected_stats["warning"])
        found.append(stats)
    assert ours.rng.random() == stock.rng.random()
    return found


@pytest.fixture
def native():
    with patch.object(trajectories, "_subtree", wraps=trajectories._subtree) as subtree:
        yield subtree


@pytest.mark.parametrize("size", [1, 3, 37])
def test_the_chain_and_its_statistics_are_pymcs(size, native):
    assert max(x["depth"] for x in compared(scaled(size))) >= 6 and native.called


def test_a_fixed_diagonal_mass_matrix(native):
    compared(
        scaled(3), 10, lambda: {"potential": potentials.QuadPotentialDiag(np.r_[1.0, 9, 50], rng=2)}
    )
    assert native.called


def test_divergences_are_pymcs(native):
    assert sum(x["diverging"] and x["depth"] > 2 for x in compared(walled())) > 5 and native.called


def test_a_failed_factorisation_is_a_divergence_and_positions_are_not_overwritten():
    op = Fenced(np.linalg.LinAlgError)
    assert any(x["diverging"] and x["depth"] > 2 for x in compared(fenced(op)))
    assert all(np.array_equal(kept, copy) for kept, copy in op.seen)


@pytest.mark.parametrize("error", [ValueError, KeyError])
def test_other_errors_are_raised(error):
    step, point = nuts(model := fenced(Fenced(error))), model.initial_point()
    with pytest.raises(error, match="beyond the fence"):
        for _ in range(100):
            point, _ = step.step(point)


class OwnPotential(potentials.QuadPotentialDiag):
    pass


@pytest.mark.parametrize(
    "potential",
    [
        lambda: OwnPotential(np.ones(3), rng=2),
        lambda: potentials.QuadPotentialFull(np.eye(3), rng=2),
    ],
    ids=["subclass", "dense"],
)
def test_other_mass_matrices_keep_pymcs_tree(potential, native):
    compared(scaled(3), 3, lambda: {"potential": potential()})
    assert not native.called


def test_single_precision_keeps_pymcs_tree(native):
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        pm.Normal("x", shape=3)
        assert nuts(model).step(model.initial_point())[1][0]["depth"] > 2 and not native.called
