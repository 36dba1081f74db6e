"""What differs when JAX runs on a GPU. JAX is told to claim one, and computes on the CPU."""

import re

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath.ops import devices
from pytensor_fastpath.rewrites.cumulative.ops import Convolution, LinearRecurrence, RunningMax
from pytensor_fastpath.rewrites.framework import gpu
from tests.helpers import assert_same, compiled, literal, our_ops


@pytest.fixture(autouse=True)
def on_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_gpu", lambda: True)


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


ROWS = 120_000
LABELS = np.random.default_rng(0).integers(-7, 7, ROWS)


def scatter_sizes(function, *values):
    """The size of each array that the traced function adds into."""
    lines = str(jax.make_jaxpr(function)(*values)).splitlines()
    shapes = (re.search(r"f\d+\[([\d,]+)\] = scatter-add", line) for line in lines)
    return [np.prod([*map(int, shape[1].split(","))]) for shape in shapes if shape]


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("shape", [(7,), (7, 3), (2, 7)])
def test_many_rows_are_added_into_copies(shape, is_constant, rng):
    x, i = pt.tensor(shape=shape), pt.lvector(shape=(ROWS,))
    taken = x[(*[slice(None)] * shape.index(7), LABELS if is_constant else i)]
    outputs, values = [cost := pt.sin(taken).sum(), pt.grad(cost, x)], (rng.random(shape), LABELS)
    fn = compiled([x, i], outputs, "jax")
    assert_same(fn(*values), literal([x, i], outputs)(*values))
    assert min(scatter_sizes(fn.vm.jit_fn, *values)) > 7 * 1000


@pytest.mark.parametrize("shape", [(7,), (None,)])
def test_jax_differentiates_a_gather_through_the_copies(shape, rng):
    x, i, value = pt.dvector(shape=shape), pt.lvector(), rng.random(7)
    inner = compiled([x, i], [pt.sin(x[i]).sum()], "jax").vm.jit_fn
    counts = np.bincount(LABELS % 7)

    def cost(x, labels=LABELS):
        return inner(x, labels)[0]

    assert min(scatter_sizes(jax.grad(cost), value)) > 7 * 1000
    assert scatter_sizes(jax.grad(cost), value, LABELS[:500]) == [7]
    np.testing.assert_allclose(jax.grad(cost)(value), counts * np.cos(value))
    np.testing.assert_allclose(jax.jvp(cost, [value], [np.ones(7)])[1], counts @ np.cos(value))
    np.testing.assert_allclose(jax.hessian(cost)(value), np.diag(-counts * np.sin(value)))


def test_the_public_scatter_adds_into_copies(rng):
    x, value = pt.fvector(), rng.random(ROWS, "float32")
    fn = compiled([x], [fastpath.scatter_add(x, LABELS, 7)], "jax")
    assert_same(fn(value), [np.bincount(LABELS % 7, value).astype("float32")])
    assert min(scatter_sizes(fn.vm.jit_fn, value)) > 7 * 1000


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: x[LABELS[:500]],
        lambda x, y: pt.tile(x, 100)[LABELS],
        lambda x, y: x.astype("int64")[LABELS],
        lambda x, y: pt.outer(x, x)[LABELS, LABELS],
        lambda x, y: x[LABELS].set(y),
        lambda x, y: x[LABELS].inc(x[0]),
        lambda x, y: x[LABELS + 5],
    ],
)
def test_other_indexing_stays_stocks(build):
    x, y = pt.dvector(shape=(7,)), pt.dvector(shape=(ROWS,))
    assert our_ops(compiled([x, y], [build(x, y)], "jax")) == set()


def test_labels_out_of_range_give_what_stock_gives(rng):
    x, i, y = pt.dvector(shape=(7,)), pt.lvector(), pt.dvector()
    outputs, values = [x[i], x[i].inc(y)], (rng.random(7), LABELS + 3, rng.random(ROWS))
    with fastpath.disabled():
        expected = compiled([x, i, y], outputs, "jax")(*values)
    assert_same(compiled([x, i, y], outputs, "jax")(*values), expected)


@pytest.mark.parametrize(("most_bytes", "has_loop"), [(2**30, False), (2**15, True)])
def test_pairs_of_open_shapes_take_stocks_form_if_they_fit(most_bytes, has_loop, rng, monkeypatch):
    monkeypatch.setattr(devices, "most_bytes", lambda: most_bytes)
    x, y = pt.dmatrices(2)
    cost = pt.exp(-((x[:, None] - y) ** 2).sum(-1) / 40).sum()
    outputs, values = [cost, pt.grad(cost, x)], (rng.normal(size=(50, 40)), rng.random((60, 40)))
    fn = compiled([x, y], outputs, "jax")
    assert_same(fn(*values), literal([x, y], outputs)(*values))
    assert "PairMap" in our_ops(fn) and ("scan" in traced(fn, *values)) == has_loop


@pytest.mark.parametrize(("width", "is_warned"), [((), True), ((50_000,), False)])
def test_explain_says_that_a_recurrence_is_not_for_a_gpu(width, is_warned):
    start, shocks = pt.tensor(shape=width), pt.dvector()
    states = pytensor.scan(lambda e, s: pt.sqrt(s + e**2), shocks, start, return_updates=False)
    assert ("the wrong tool" in fastpath.explain(states, "JAX").verdict) == is_warned
    assert "the wrong tool" not in fastpath.explain(states, "NUMBA").verdict
