"""The step methods behave towards PyMC and its users as they do without the plugin."""

import copy

import cloudpickle
import numpy as np
import pytest

import pytensor_fastpath as fastpath
from tests.sweeps.common import (
    BINARY,
    CATEGORICAL,
    NATIVE,
    chain,
    check_ratios,
    method_of,
    pm,
    step_for,
)

pytestmark = pytest.mark.compiles

N = 32
QUIET = {"progressbar": False, "compute_convergence_checks": False, "compile_kwargs": NATIVE}


@pytest.fixture
def model():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.4, shape=N)
        first, second = pm.Data("first", np.arange(N)), pm.Data("second", np.arange(N))
        pm.Normal("y", z[first] + z[second], observed=np.linspace(-1, 3, N))
    return model


@pytest.mark.parametrize("step_class", [BINARY, CATEGORICAL, pm.Metropolis])
def test_a_chain_resumes_from_its_state_and_from_a_pickle(model, step_class):
    step, point = step_for(model, step_class, rng=1), model.initial_point()
    point = {"z": chain(step, point, 150)[-1]}
    state, start, stored = step.sampling_state, point["z"].copy(), cloudpickle.dumps(step)
    expected = chain(step, point, 60)
    np.testing.assert_array_equal(point["z"], start)
    (resumed := step_for(model, step_class)).sampling_state = state
    for other in (resumed, cloudpickle.loads(stored)):
        np.testing.assert_array_equal(chain(other, point, 60), expected)
        assert method_of(other, point) == 1


def test_a_copy_has_its_own_generator(model):
    step, point = step_for(model, BINARY, rng=1), model.initial_point()
    (other := copy.copy(step)).rng = np.random.default_rng(2)
    before = step.rng.bit_generator.state
    other.step(point)
    assert step.rng.bit_generator.state == before


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_other_processes_give_the_same_draws(model, start):
    options = {"model": model, "tune": 5, "chains": 2, "random_seed": 1, **QUIET}
    here = pm.sample(20, cores=1, **options).posterior["z"]
    there = pm.sample(20, cores=2, mp_ctx=start, **options).posterior["z"]
    np.testing.assert_array_equal(here, there)
    with fastpath.disabled():
        options["compile_kwargs"] = {"mode": "FAST_COMPILE"}
        assert (pm.sample(20, cores=1, **options).posterior["z"] != here).any()


def test_initial_values_are_the_start(model):
    step, start = step_for(model, BINARY, transit_p=0.0), np.arange(N) % 2
    trace = pm.sample(3, tune=0, chains=1, model=model, step=step, initvals={"z": start}, **QUIET)
    assert (trace.posterior["z"] == start).all()
    assert step._fastpath_sweeper.plan


def test_metropolis_tunes_and_reports_as_pymcs_own_loop():
    """The proposals are fixed, and so good or so bad that the uniform numbers decide nothing."""
    signs = np.resize([1.0, 1.0, -1.0], N)
    with pm.Model() as model:
        pm.Potential("slope", pm.Flat("z", shape=N) * np.where(signs > 0, 1e-9, 1e9) * signs)
    options = {"proposal_dist": lambda scales: lambda rng: scales, "tune_interval": 3}
    ours, stock = (step_for(model, pm.Metropolis, **options) for _ in range(2))
    del stock._fastpath_sweeper
    point = model.initial_point()
    assert method_of(ours, point) == 1
    for _ in range(8):
        (expected, [reported]), (point, [stats]) = stock.step(point), ours.step(point)
        np.testing.assert_array_equal(point["z"], expected["z"])
        assert stats == pytest.approx(reported)
        for name in ("scaling", "accepted_sum", "accepted_iter", "steps_until_tune"):
            np.testing.assert_array_equal(getattr(ours, name), getattr(stock, name))
    assert len(set(ours.scaling)) == 2


def test_new_data_gets_a_new_plan_unless_it_keeps_changing(model):
    step, point = step_for(model, BINARY, rng=1), model.initial_point()
    chain(step, point, 30)
    model["second"].get_value(borrow=True)[:] = np.arange(N) ^ 1
    assert method_of(step, point) == 2
    check_ratios(model, step, point)
    model.set_data("second", np.arange(N))
    assert method_of(step, point) is None


@pytest.mark.parametrize("check_bounds", [True, False])
@pytest.mark.parametrize("step_class", [BINARY, CATEGORICAL])
def test_the_whole_model_is_compiled_on_demand_and_as_it_was(step_class, check_bounds):
    with pm.Model(check_bounds=check_bounds) as model:
        z = pm.Bernoulli("z", 0.4, shape=N)
        pm.Poisson("y", z + pm.Flat("a", initval=1.0), observed=np.zeros(N, int))
    step, point = step_for(model, step_class), model.initial_point()
    expected = model.compile_logp(**NATIVE)
    chain(step, point, 3)
    assert "f" not in vars(step.fs[0])
    pm.Potential("added_later", z.sum() + 1.0, model=model)
    with pm.Model(check_bounds=not check_bounds):
        for x in (point, point | {"a": np.array(-0.5)}):
            np.testing.assert_allclose(step.fs[0](x), expected(x))


def test_a_users_methods_still_run(model):
    calls = []

    class Counting(BINARY):
        def astep(self, *arguments):
            calls.append(self)
            return super().astep(*arguments)

    subclassed, patched = step_for(model, Counting), step_for(model, BINARY)
    patched.astep = lambda q, logp: (calls.append(patched) or q, [{}])
    for step in (subclassed, patched):
        step.step(model.initial_point())
    assert calls == [subclassed, patched]


def test_what_is_left_to_pymc(model):
    point = model.initial_point()
    with fastpath.disabled():
        made_while_off = BINARY([model["z"]], model=model, compile_kwargs={"mode": "FAST_COMPILE"})
    unoptimised = BINARY([model["z"]], model=model, compile_kwargs={"mode": "FAST_COMPILE"})
    with pm.Model():
        tiny = BINARY([pm.Bernoulli("z", 0.5, shape=3)], compile_kwargs=NATIVE)
    assert [method_of(x, point) for x in (made_while_off, unoptimised, tiny)] == [None] * 3
