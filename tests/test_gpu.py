"""What differs when JAX runs on a GPU. JAX is told to claim one, and computes on the CPU."""

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.cumulative.ops import Convolution, LinearRecurrence, RunningMax
from pytensor_fastpath.rewrites.framework import gpu
from tests.helpers import assert_same, compiled, literal, our_ops


@pytest.fixture(autouse=True)
def on_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "is_in_use", lambda: True)


def traced(fn, *values):
    return str(jax.make_jaxpr(fn.vm.jit_fn)(*values))


def gaussian_sum(n):
    x = pt.matrix(shape=(n, 3))
    return [x], [pt.exp(-((x[:, None] - x) ** 2).sum(-1)).sum(1)]


def test_a_graph_that_fits_is_left_as_written():
    assert our_ops(compiled(*gaussian_sum(1000), "jax")) == set()
    assert "fits on the GPU" in fastpath.explain(gaussian_sum(1000)[1], "JAX").verdict


def test_a_model_with_dims_is_seen_to_fit(monkeypatch):
    verdicts, has_room = [], gpu.has_room_for
    monkeypatch.setattr(gpu, "has_room_for", lambda x: verdicts.append(has_room(x)) or verdicts[-1])
    with pm.Model(coords={"group": range(10), "feature": range(3)}):
        slopes = pm.Normal("slopes", dims=("group", "feature"))
        pm.Normal("y", (slopes[np.arange(300) % 10] ** 2).sum(1), observed=np.ones(300))
        pm.sample(3, tune=3, chains=1, nuts_sampler="numpyro", compute_convergence_checks=False)
    assert set(verdicts) == {True}


@pytest.mark.parametrize("n", [100_000, None])
def test_a_graph_that_may_not_fit_is_rewritten(n):
    assert "PairMap" in our_ops(compiled(*gaussian_sum(n), "jax"))


def test_a_graph_that_fits_still_gets_the_right_number_for_a_nan():
    x, value = pt.vector(shape=(3,)), np.array([0.0, 2, 4])
    outputs = [pt.tril(1 / (x[:, None] - x), -1).sum(), pt.grad(x.cumprod().sum(), x)]
    assert_same(compiled([x], outputs, "jax")(value), [1.25, np.array([11.0, 0, 0])])


def test_other_backends_are_not_affected():
    assert "PairMap" in our_ops(compiled(*gaussian_sum(1000)))


@pytest.mark.parametrize("steps", [50, None])
def test_a_scan_is_vectorised_and_its_products_keep_their_digits(steps, rng):
    x = pt.fmatrix(shape=(steps, 8))
    outer = pytensor.scan(lambda row: row[:, None] * pt.sin(row), [x], return_updates=False)
    fn, value = compiled([x], [outer.sum(0)], "jax"), rng.normal(size=(50, 8)).astype("float32")
    assert_same(fn(value), [value.T @ np.sin(value)])
    code = traced(fn, value)
    assert "scan" not in code
    assert code.count("dot_general") == code.count("precision=(Precision.HIGHEST") > 0


@pytest.mark.parametrize(
    "build",
    [
        lambda x: (x[:, None] * pt.sin(x)).sum(-1),
        lambda x: ((x[:, None] * pt.sin(x)) ** 2).sum(-1),
        lambda x: Convolution(0, 0, 6)(x, x[0]),
    ],
)
def test_products_that_we_put_in_keep_their_digits(build, rng):
    x, value = pt.fmatrix(shape=(None, 20)), rng.normal(size=(6, 20)).astype("float32")
    fn = compiled([x], [build(x)], "jax")
    assert_same(fn(value), literal([x], [build(x)])(value))
    code = traced(fn, value)
    assert code.count("dot_general") == code.count("precision=(Precision.HIGHEST") > 0


@pytest.mark.parametrize("n", [0, 1, 2, 37])
def test_recurrences_take_no_loop(n, rng):
    x, decays = pt.matrix(), pt.vector()
    outputs = [LinearRecurrence(0, reverse)(x, decays) for reverse in (False, True)]
    outputs.append(RunningMax()(x[:, 0], decays > 0))
    values = rng.normal(size=(n, 2)), rng.uniform(size=n) * (np.arange(n) % 9 != 5)
    values[0][3:4] = np.inf  # which must not pass the zero
    fn = compiled([x, decays], outputs, "jax")
    assert_same(fn(*values), literal([x, decays], outputs)(*values))
    assert "scan" not in traced(fn, *values)
