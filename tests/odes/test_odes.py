import pickle
import signal
import time
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import CheckAndRaise
from scipy.integrate import solve_ivp

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.odes import ops
from tests.helpers import assert_same, compiled, foreign_sort, op_paths, reasons

pytestmark = [pytest.mark.compiles, pytest.mark.filterwarnings("ignore::FutureWarning")]
backends = pytest.mark.parametrize("mode", ["numba", "cvm"])


def solver(system, times, states, parameters, mode="numba", t0=0):
    """Gives the solution, and the gradient of its sum."""
    ode = pm.ode.DifferentialEquation(system, times, n_states=states, n_theta=parameters, t0=t0)
    start, theta = pt.dvectors("start", "theta")
    solution = ode(start, theta)
    fn = compiled([start, theta], [solution, *pt.grad(solution.sum(), [start, theta])], mode)
    assert not [path for path in op_paths(fn) if "DifferentialEquation" in path]
    return fn


def oscillator(y, t, p):
    return [y[1], p[0] * pt.cos(t) - 4 * y[0]]


def growth(y, t, p):
    return p[0] * y[0]


@backends
@pytest.mark.parametrize("t0, times", [(0, [0, 0.5, 0.5, 3]), (4, [3.0, -1.0])])
def test_growth_has_its_closed_form_in_either_direction(t0, times, mode):
    fn, elapsed = solver(growth, times, 1, 1, mode, t0), np.subtract(times, t0)
    for start, rate in ((2.0, 0.7), (1e150, -1.0), (0.0, 0.0)):
        unit = np.exp(rate * elapsed)
        with patch.object(ops, "odeint", side_effect=AssertionError):
            got = fn([start], [rate])
        assert_same(got, [start * unit[:, None], [unit.sum()], [start * unit @ elapsed]], 1e-7)


@pytest.mark.parametrize("is_on", [True, False])
def test_a_forced_oscillator_whatever_the_switch_was_when_it_was_written(is_on):
    times = np.linspace(0.3, 20, 50)
    (fastpath.enable if is_on else fastpath.disable)()
    ode = pm.ode.DifferentialEquation(oscillator, times, n_states=2, n_theta=1)
    fastpath.enable()
    force = pt.dscalar()
    position = ode([0.0, 0.0], [force])[:, 0]
    fn = compiled([force], [position, pt.grad(position.sum(), force)], "numba")
    assert not [path for path in op_paths(fn) if "DifferentialEquation" in path]
    unit = (np.cos(times) - np.cos(2 * times)) / 3
    for copy in (fn, pickle.loads(pickle.dumps(fn))):
        assert_same(copy(1.5), [1.5 * unit, unit.sum()], 1e-6)


@backends
def test_a_stiff_system_goes_to_scipy(mode):
    def robertson(y, t, p):
        slow, middle, fast = p[0] * y[0], p[1] * y[1] * y[2], p[2] * y[1] ** 2
        return [middle - slow, slow - middle - fast, fast]

    times, rates = [1.0, 100.0, 1e4], [0.04, 1e4, 3e7]
    fn = solver(robertson, times, 3, 3, mode)
    with patch.object(ops, "odeint", wraps=ops.odeint) as odeint:
        solution, by_start, _ = fn([1.0, 0, 0], rates)
    assert odeint.call_count == 1
    options = {"rtol": 1e-10, "atol": 1e-12, "t_eval": times}
    exact = solve_ivp(lambda t, y: robertson(y, t, rates), (0, 1e4), [1, 0, 0], "Radau", **options)
    assert_same([solution, by_start], [exact.y.T, np.full(3, 3.0)], 1e-5)  # the mass is kept


def test_a_solution_that_blows_up_warns_as_it_does_in_stock():
    fn = solver(lambda y, t, p: p[0] * y[0] ** 2, [0.5, 2.0], 1, 1)
    with pytest.warns(Warning, match="Excess"):
        assert fn([1.0], [1.0])[0][0, 0] == pytest.approx(2, 1e-6)


def test_the_system_is_the_one_that_pymc_compiled():
    rate = 1.0
    ode = pm.ode.DifferentialEquation(lambda y, t, p: rate * p * y, [1.0], n_states=1, n_theta=1)
    rate = 5.0
    x = pt.dscalar()
    assert_same(compiled([x], [ode([1.0], [x])], "numba")(1.0), [[[np.e]]], 1e-7)


def test_a_system_may_hold_a_foreign_node():
    def system(y, t, p):
        return p * y * foreign_sort(pt.stack([t, -t]))[1]

    x, ode = pt.dscalar(), pm.ode.DifferentialEquation(system, [1.0], n_states=1, n_theta=1)
    assert reasons(ode([1.0], [x]), "numba") == ""
    assert_same(compiled([x], [ode([1.0], [x])], "numba")(2.0), [[[np.e]]], 1e-7)


@pytest.mark.parametrize(
    "reason, system, times",
    [
        ("not in order", growth, [2.0, 1.0]),
        ("a shared variable", lambda y, t, p: pytensor.shared(2.0) * p * y, [1.0]),
        (
            "values decide its length",
            lambda y, t, p: p * y * pt.unique(pt.stack([t, -t]))[0],
            [1.0],
        ),
    ],
)
def test_what_stays_with_scipy(reason, system, times):
    ode = pm.ode.DifferentialEquation(system, times, n_states=1, n_theta=1)
    assert reason in reasons(ode([1.0], [pt.dscalar()]), "numba")


@backends
def test_one_state_without_a_gradient(mode):
    rate, times = pt.dscalar(), np.arange(1.0, 4)
    ode = pm.ode.DifferentialEquation(growth, times, n_states=1, n_theta=1)
    fn = compiled([rate], [ode([2.0], [rate])], mode)
    assert not [path for path in op_paths(fn) if "DifferentialEquation" in path]
    assert_same(fn(-0.5), [2 * np.exp(-0.5 * times)[:, None]], 1e-7)


@backends
@pytest.mark.parametrize("dose, rate", [(2e-9, 0.25), (1e-200, 0.25), (1.0, 1.5)])
def test_a_small_state_is_accurate_and_the_same_with_a_gradient(dose, rate, mode):
    times, theta = np.array([1.0, 4, 12, 24]), pt.dvector()
    ode = pm.ode.DifferentialEquation(growth, times, n_states=1, n_theta=1)
    [level] = compiled([theta], [ode([dose], theta)], mode)([-rate])
    np.testing.assert_allclose(level[:, 0], dose * np.exp(-rate * times), rtol=1e-7)
    np.testing.assert_array_equal(solver(growth, times, 1, 1, mode)([dose], [-rate])[0], level)


@backends
def test_a_tank_that_runs_dry_is_right_until_then(mode):
    times, theta = np.array([1.0, 5, 10, 20]), pt.dvector()
    ode = pm.ode.DifferentialEquation(lambda y, t, p: -p * y**0.5, times, n_states=1, n_theta=1)
    [level] = compiled([theta], [ode([1.0], theta)], mode)([0.15])
    np.testing.assert_allclose(level[:3, 0], (1 - 0.075 * times[:3]) ** 2, rtol=1e-6)


def checked(y):
    return CheckAndRaise(ZeroDivisionError, "the tank is empty")(y, y[0] > 0)


@pytest.mark.parametrize("guarded", [lambda y: pt.sqrt(y) * y**0.5, checked], ids=["NaN", "error"])
def test_a_trial_step_outside_the_domain_is_shortened(guarded):
    fn = solver(lambda y, t, p: p * guarded(y), [1.0], 1, 1)
    with patch.object(ops, "odeint", side_effect=AssertionError):
        assert 0 < fn([1.0], [-250.0])[0].item() < 1e-50


@pytest.mark.parametrize("times", [np.linspace(0, 9, 5000), np.repeat(-np.arange(99) / 11, 3)])
def test_close_output_times_are_interpolated(times):
    fn = solver(oscillator, times, 2, 1)
    with patch.object(ops, "odeint", side_effect=AssertionError):
        position = fn([0.0, 0.0], [3.0])[0][:, 0]
    np.testing.assert_allclose(position, np.cos(times) - np.cos(2 * times), atol=1e-8)


@pytest.mark.parametrize("states, rate", [(1, -1e7), (64, -1.0)], ids=["stiff", "large"])
def test_scipy_gets_the_problem_that_stock_gives_it(states, rate):
    start, theta = np.full(states, 1e-9), pt.dvector()
    ode = pm.ode.DifferentialEquation(lambda y, t, p: p[0] * y, [1.0], n_states=states, n_theta=1)
    with patch.object(ops, "odeint", wraps=ops.odeint) as odeint:
        got = compiled([theta], [ode(start, theta)], "numba")([rate])
    assert odeint.call_args.args[1].size == states + ode._sens_ic.size
    np.testing.assert_allclose(got[0], ode._simulate(start, [rate])[0], rtol=1e-9, atol=1e-18)


@backends
@pytest.mark.parametrize(
    "system, error",
    [
        (lambda y, t, p: p + 0.5 * checked(y), ZeroDivisionError),
        (lambda y, t, p: p * y * pt.arange(3.0)[t.astype("int64")], IndexError),
    ],
    ids=["check", "index"],
)
def test_an_error_in_the_system_arrives_as_itself(system, error, mode):
    fn = solver(system, [1.0, 5.0], 1, 1, mode)
    for start in (1.0, -1.0):
        with pytest.raises(error):
            fn([start], [-1.0])


@contextmanager
def interrupted_soon():
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    began = time.process_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert time.process_time() - began < 1


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
@pytest.mark.parametrize("mode", ["numba", "cvm", "stock numba", "stock cvm"])
@pytest.mark.slow("stock numba", "stock cvm")
@pytest.mark.parametrize("is_stiff", [False, True])
def test_ctrl_c_ends_a_solve_with_many_output_times(is_stiff, mode):
    def rotation(y, t, p):
        return [p[0] * y[1], -p[0] * y[0], -p[1] * y[2]]

    fn = solver(rotation, np.arange(1.0, 100_000), 3, 2, mode)
    fn([1.0, 0, 1], [0.0, 0])
    with patch.object(ops, "odeint", wraps=ops.odeint) as odeint, interrupted_soon():
        fn([1.0, 0, 1], [20.0, 1e6 * is_stiff])
    assert odeint.called == is_stiff
    assert_same(fn([1.0, 0, 1], [0.0, 0])[:1], [np.tile([1.0, 0, 1], (99_999, 1))])
