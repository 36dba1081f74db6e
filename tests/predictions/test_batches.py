"""Predictives, log-densities and deterministics as one native loop over the draws."""

import signal
import tracemalloc

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.sampling.forward import compile_forward_sampling_function
from scipy import stats
from threadpoolctl import ThreadpoolController

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from pytensor_fastpath.compiler.codegen import threads
from pytensor_fastpath.compiler.frontend.sampler import Sampler
from pytensor_fastpath.integrations import compiling
from pytensor_fastpath.integrations.predictions import batches, loop, plans
from pytensor_fastpath.rewrites.data import hoisting
from tests.helpers import MODES

pytestmark = pytest.mark.compiles
QUIET = {"progressbar": False}
INTERPRETED = {"compile_kwargs": {"mode": MODES["python"]}}
X, DRAWS = np.linspace(-1, 1, 7), 150


@pytest.fixture(autouse=True)
def rows(monkeypatch):
    """How many rows each round has filled. Even these small jobs take the loop."""
    filled, run = [], plans.LoopPlan.run
    monkeypatch.setattr(batches, "_LEAST_CALLS", 0)
    monkeypatch.setattr(plans.LoopPlan, "run", lambda *x: filled.append(run(*x)) or filled[-1])
    return filled


@pytest.fixture
def fixes_early(monkeypatch):
    monkeypatch.setattr(hoisting, "_LEAST_FIXED", 2**14 * 2 * DRAWS)


@pytest.fixture(params=[1, 3])
def thread_count(request):
    before, threads._limit.value = threads.limit(), request.param
    yield
    threads._limit.value = before


def regression():
    with pm.Model(coords={"row": list("abcdefg")}) as model:
        b, noise = pm.Normal("b", shape=2), pm.HalfNormal("noise")
        mean = pm.Deterministic("mean", b[0] + b[1] * pm.Data("x", X, dims="row"), dims="row")
        y = pm.Normal("y", mean, noise, observed=X**2, dims="row")
        pm.Deterministic("is_high", y.sum() > 0)
        pm.Poisson("count", pt.exp(mean), observed=np.arange(7), dims="row")
    return model


def dataset(**arrays):
    """Each array has a row for each draw of two chains."""
    variables = {
        name: (("chain", "draw", *["term"][: x.ndim - 1]), x.reshape(2, -1, *x.shape[1:]))
        for name, x in arrays.items()
    }
    return xr.Dataset(variables, {"chain": [0, 1], "draw": np.arange(DRAWS) + 5})


def posterior():
    rng = np.random.default_rng(0)
    return dataset(b=rng.normal(size=(2 * DRAWS, 2)), noise=rng.uniform(0.5, 1, 2 * DRAWS))


def tree(found):
    if compat.VERSION < (3,):
        return pytest.importorskip("arviz").InferenceData(posterior=found)
    return xr.DataTree.from_dict({"posterior": found})


def predicted(trace, **options):
    options = {"random_seed": 1, "return_inferencedata": False} | QUIET | options
    return pm.sample_posterior_predictive(trace, **options)


def structure(found):
    if isinstance(found, dict):
        return [(name, x.shape, x.dtype, x.flags.c_contiguous) for name, x in found.items()]
    groups = found.groups() if callable(found.groups) else found.children
    return {
        (group, name): (x.dims, x.dtype, {k: list(c.values) for k, c in x.coords.items()})
        for group in groups
        for name, x in found[group].items()
    }


@pytest.mark.parametrize("call", [pm.compute_log_likelihood, pm.stats.compute_log_prior])
def test_log_densities_are_stocks(call, rows, thread_count):
    options = {"model": regression(), "extend_inferencedata": False, **QUIET}
    ours = call(tree(posterior()), **options)
    assert sum(rows) == 2 * DRAWS - 1
    with fastpath.disabled():
        xr.testing.assert_allclose(ours, call(tree(posterior()), **options, **INTERPRETED))
    assert sum(rows) == 2 * DRAWS - 1


@pytest.mark.parametrize("layout", ["plain", "transposed", "reversed", "float32"])
def test_deterministics_read_any_layout(layout, rows):
    found = posterior()
    if layout == "transposed":
        found["b"] = found.b.copy(data=np.asfortranarray(found.b)).transpose("term", ...)
    elif layout == "reversed":
        found = found.isel(term=slice(None, None, -1))
    elif layout == "float32":
        found = found.astype("float32")
    ours = pm.compute_deterministics(found, model=regression(), var_names=["mean"], **QUIET)
    b = found.b.transpose("chain", "draw", ...).values.astype(float)
    np.testing.assert_allclose(ours["mean"], b[..., :1] + b[..., 1:] * X)
    assert sum(rows) == 2 * DRAWS - 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_inferencedata": True},
        {"return_inferencedata": True, "predictions": True, "var_names": ["noise", "y", "mean"]},
        {"return_inferencedata": True, "sample_dims": ["draw", "chain"]},
    ],
)
def test_a_posterior_predictive_has_stocks_structure(options, rows):
    with regression():
        ours = predicted(posterior(), **options)
        with fastpath.disabled():
            assert structure(ours) == structure(predicted(posterior(), **options, **INTERPRETED))
    assert sum(rows) == 2 * DRAWS - 1


def test_each_row_is_drawn_afresh_from_its_own_point():
    found = posterior()
    drawn = predicted(found, model=regression())
    b, noise = found.b.values, found.noise.values[..., None]
    errors = (drawn["y"] - b[..., :1] - b[..., 1:] * X) / noise
    assert stats.kstest(errors.ravel(), "norm").pvalue > 1e-3
    assert len(np.unique(errors.round(10))) == errors.size
    np.testing.assert_array_equal(drawn["is_high"], drawn["y"].sum(-1) > 0)


def test_a_seed_gives_the_same_draws_on_any_number_of_threads(monkeypatch):
    def draws(count, seed):
        monkeypatch.setattr(threads._limit, "value", count)
        prior = pm.sample_prior_predictive(300, random_seed=seed, return_inferencedata=False)
        return np.r_[prior["y"].ravel(), predicted(posterior(), random_seed=seed)["y"].ravel()]

    with regression():
        first = draws(1, 1)
        np.testing.assert_array_equal(first, draws(5, 1))
        assert not np.isin(first, draws(1, 2)).any()


def test_a_prior_has_stocks_structure_and_law(rows):
    with regression():
        ours = pm.sample_prior_predictive(600, random_seed=1)
        with fastpath.disabled():
            assert structure(ours) == structure(pm.sample_prior_predictive(600, **INTERPRETED))
    errors = (ours.prior_predictive["y"] - ours.prior["mean"]) / ours.prior["noise"]
    for x in (errors, ours.prior["b"]):
        assert stats.kstest(x.values.ravel(), "norm").pvalue > 1e-3
    assert sum(rows) == 599


def test_a_trace_may_be_a_list_of_plain_numbers(rows):
    drawn = predicted([{"b": [n, 0], "noise": 1e-9} for n in range(40)], model=regression())
    np.testing.assert_allclose(drawn["y"][0, :, 0], range(40), atol=1e-6)
    assert sum(rows) == 39


def test_a_function_of_several_kernels(rows, thread_count):
    with pm.Model():
        b = pm.Normal("b", shape=2)
        pm.Deterministic("total", pt.arange(pt.cast(3 + 0 * b[0] ** 2, "int64")).sum() * b)
        pm.Deterministic("same", b)
        pm.Deterministic("none", b[:0])
        ours = pm.compute_deterministics(found := posterior(), **QUIET)
    np.testing.assert_allclose([ours["total"], ours["same"]], [3 * found.b, found.b])
    assert sum(rows) == 2 * DRAWS - 1 and ours["none"].shape == (2, DRAWS, 0)


def test_shapes_that_vary_are_left_to_pymcs_loop(rows, thread_count):
    counts = np.r_[np.full(200, 3), np.arange(100) % 5]
    with pm.Model():
        n = pm.Poisson("n", 3)
        pm.Deterministic("total", pt.exp(pt.arange(n)).sum())
        pm.Deterministic("steps", pt.arange(n) * 2.0)
        ours = pm.compute_deterministics(dataset(n=counts), var_names=["total"], **QUIET)
        with pytest.raises(ValueError, match="could not broadcast"):
            pm.compute_deterministics(dataset(n=counts), **QUIET)
        with pytest.raises(ValueError, match="same shape"):
            pm.sample_prior_predictive(100, random_seed=1)
    expected = [np.exp(np.arange(n)).sum() for n in counts]
    np.testing.assert_allclose(ours["total"].values.ravel(), expected)
    assert sum(rows)


@pytest.mark.parametrize("row", [0, 100, 104, 107, 299])
def test_an_error_in_any_draw_is_raised(row, thread_count):
    (noise := np.ones(2 * DRAWS))[row] = -1
    with pm.Model(), pytest.raises(AssertionError, match="must be positive"):
        x = pm.Normal("noise")
        pm.Deterministic("root", pytensor.raise_op.Assert("must be positive")(x, x > 0) ** 0.5)
        pm.compute_deterministics(dataset(noise=noise), **QUIET)


@pytest.mark.parametrize("bad", [{"noise": 1.0}, {"b": "text", "noise": 1.0}])
def test_a_bad_point_raises_as_in_stock(bad):
    points = [{"b": np.zeros(2), "noise": 1.0}] * 90
    with pytest.raises((TypeError, ValueError), match=r"(?i)missing|text"):
        predicted([*points, bad, *points], model=regression())


def test_foreign_nodes_are_left_to_pymcs_loop(rows):
    with pm.Model():
        noise = pm.HalfNormal("noise")
        pm.CustomDist("y", noise, random=lambda x, rng, size: 2 * x, observed=1.0)
        drawn = predicted(found := posterior())
    np.testing.assert_array_equal(drawn["y"], 2 * found.noise)
    assert not rows


def test_a_function_that_keeps_state_has_no_plan():
    total = pytensor.shared(0.0)
    assert plans.has_plan(pytensor.function([], [pt.exp(total) + 1]))
    assert not plans.has_plan(pytensor.function([], [pt.exp(total)], updates={total: total + 1}))


def test_threads_share_those_of_blas(monkeypatch):
    blas, seen, run_round = ThreadpoolController().select(user_api="blas"), set(), loop.run_round

    def limits():
        return {x.num_threads for x in blas.lib_controllers}

    monkeypatch.setattr(loop, "run_round", lambda *x: seen.update(limits()) or run_round(*x))
    monkeypatch.setattr(threads._limit, "value", 2)
    with blas.limit(limits=2):
        before = limits()
        predicted(posterior(), model=regression())
        assert seen == {1} and limits() == before


def test_small_jobs_do_not_wait_for_the_loop(rows, monkeypatch):
    monkeypatch.setattr(batches, "_LEAST_CALLS", 2 * DRAWS + 10)
    assert predicted(posterior(), model=regression())["y"].shape == (2, DRAWS, 7) and not rows


def test_other_callers_get_a_real_forward_function():
    model = regression()
    function, _ = compile_forward_sampling_function([model["y"]], [], model.basic_RVs)
    assert isinstance(function, compat.Function)


def test_ctrl_c_keeps_the_rows_so_far_and_the_bar_has_moved(monkeypatch, interruptible):
    from rich.progress import Progress

    advances, seen, run_round = [], [], loop.run_round

    def interrupted(*words):
        seen.append(len(advances))
        if len(seen) == 4:
            signal.raise_signal(signal.SIGINT)
        run_round(*words)

    with regression():
        whole = predicted(posterior())["y"]
        monkeypatch.setattr(loop, "run_round", interrupted)
        monkeypatch.setattr(Progress, "advance", lambda *x: advances.append(x))
        monkeypatch.setattr(threads._limit, "value", 1)
        part = predicted(posterior(), progressbar=True)["y"]
    assert seen == [3, 6, 9, 12]
    np.testing.assert_array_equal(part[0, :10], whole[0, :10])


def test_a_prior_takes_little_more_memory_than_its_result(monkeypatch):
    with pm.Model():
        pm.Normal("x", pm.Normal("mean"), shape=20_000)
        pm.sample_prior_predictive(40)
        tracemalloc.start()
        try:
            result = pm.sample_prior_predictive(200, return_inferencedata=False)["x"]
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 1.1 * result.nbytes


def test_only_predictives_of_many_draws_leave_numpys_numbers(monkeypatch):
    shapes, uniforms = [], Sampler._uniforms
    monkeypatch.setattr(Sampler, "_uniforms", lambda *x: shapes.append(x[1]) or uniforms(*x))
    with pm.Model():
        y = pm.Normal("y", pm.Normal("level"), observed=np.zeros(3000))
        simulated = pm.draw(y, random_seed=1)
        np.testing.assert_allclose(simulated, pm.draw(y, random_seed=1, mode=MODES["python"]))
        pm.sample_prior_predictive(1)
        assert not shapes
        prior = pm.sample_prior_predictive(32)
        pm.sample_posterior_predictive(prior.prior, **QUIET)
        assert len(shapes) == 2


GROUPS = np.arange(400) % 50


@pytest.mark.parametrize(
    ("values", "design", "is_fixed"),
    [
        (np.eye(50)[GROUPS], lambda x: x, True),
        (GROUPS / 50, lambda x: np.sin(x[:, None] * np.arange(50)), True),
        (1 + np.eye(50)[GROUPS], lambda x: x.T.T, False),
        (np.eye(50)[GROUPS[:300]], lambda x: x, False),
    ],
    ids=["one-hot", "basis", "dense", "small"],
)
@pytest.mark.usefixtures("fixes_early")
def test_data_is_fixed_where_that_saves_work(values, design, is_fixed, rng, monkeypatch):
    reads_data, has_plan = [], batches.has_plan

    def noted(function):
        reads_data.append("x" in [x.name for x in function.get_shared()])
        return has_plan(function)

    monkeypatch.setattr(batches, "has_plan", noted)
    b = rng.normal(size=(2 * DRAWS, 50))
    with pm.Model():
        mean = pm.Deterministic("mean", design(pm.Data("x", values)) @ pm.Normal("b", shape=50))
        pm.Normal("y", mean, 1e-3, observed=np.zeros(len(values)))
        for data in (values, values[::-1]):
            pm.set_data({"x": data})
            expected = (b @ design(data).T).reshape(2, DRAWS, -1)
            trace = tree(dataset(b=b))
            found = pm.compute_deterministics(dataset(b=b), **QUIET)["mean"]
            np.testing.assert_allclose(found, expected, atol=1e-12)
            found = pm.sample_posterior_predictive(dataset(b=b), **QUIET).posterior_predictive["y"]
            np.testing.assert_allclose(found, expected, atol=1e-2)
            found = pm.compute_log_likelihood(trace, extend_inferencedata=False, **QUIET)["y"]
            np.testing.assert_allclose(found, stats.norm.logpdf(0, expected, 1e-3), 1e-9, 1e-6)
    assert reads_data == [not is_fixed] * 6


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.Normal("b", dims="term"),
        lambda: pm.Normal("b", pm.Data("centres", np.zeros(50))),
        lambda: pm.ZeroSumNormal("b", dims="term"),
    ],
    ids=["dims", "data", "symbolic"],
)
@pytest.mark.usefixtures("fixes_early")
def test_a_parameter_whose_prior_reads_fixed_data_comes_from_the_trace(prior, rng):
    b, design = rng.normal(size=(2 * DRAWS, 50)), np.eye(50)[GROUPS]
    expected = (b @ design.T).reshape(2, DRAWS, -1)
    trace = tree(dataset(b=b).assign_coords(term=range(50)))
    trace["constant_data"] = xr.Dataset({"centres": ("term", np.zeros(50))})
    with pm.Model(coords={"term": range(50)}):
        mean = pm.Deterministic("mean", pm.Data("x", design) @ prior())
        pm.Normal("y", mean, 1e-3, observed=np.zeros(len(design)))
        np.testing.assert_allclose(predicted(trace)["y"], expected, atol=1e-2)
        found = pm.compute_deterministics(dataset(b=b), **QUIET)["mean"]
        np.testing.assert_allclose(found, expected, atol=1e-12)
        with pytest.raises(ValueError, match=r"mismatch|aligned"):
            pm.compute_deterministics(dataset(b=b[:, :9]), **QUIET)


def test_few_draws_do_not_repay_fixing_however_they_are_passed(monkeypatch):
    found, repays = [], compiling.repays_fixing
    monkeypatch.setattr(compiling, "repays_fixing", lambda x, n: found.append((n, repays(x, n))))
    draws = dataset(b=np.zeros((2 * DRAWS, 50)))
    with pm.Model():
        mean = pm.Data("x", np.eye(50)[GROUPS]) @ pm.Normal("b", shape=50)
        pm.Normal("y", pm.Deterministic("mean", mean), observed=GROUPS)
        predicted(tree(draws))
        predicted(draws.stack(sample=("chain", "draw")), sample_dims=["sample"])
        predicted([{"b": np.zeros(50)}] * 2 * DRAWS)
        pm.compute_deterministics(dataset=draws, **QUIET)
        pm.compute_log_likelihood(idata=tree(draws), **QUIET)
    assert found == [(2 * DRAWS, False)] * 5


def test_a_frozen_models_prior_repeats_for_a_seed_whatever_was_drawn_before():
    transforms = pytest.importorskip("pymc.model.transform.optimization")
    if not hasattr(transforms, "freeze_model"):
        pytest.skip("this PyMC has no frozen models")
    with pm.Model() as model:
        pm.Normal("x", shape=600)
    expected = pm.sample_prior_predictive(2, model=model, random_seed=1).prior["x"]
    with transforms.freeze_model(model):
        pm.sample_prior_predictive(32)
        found = pm.sample_prior_predictive(2, random_seed=1).prior["x"]
    np.testing.assert_array_equal(found, expected)
