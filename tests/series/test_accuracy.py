"""Where the filter would lose digits or overflow, the answer is still the dense factor's."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.gp import cov
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.ops import wrap_py

from pytensor_fastpath.rewrites.series import costs, guard
from tests.helpers import assert_same, compiled, literal, our_ops
from tests.series.test_filter import filters

N = 100
rng = np.random.default_rng(0)
WHITE, WEIGHTS = rng.normal(size=(2, N))
TIMES = {
    "even": np.arange(N) / N,
    "uneven": np.sort(rng.random(N)),
    "clustered": np.sort(np.repeat(rng.random(N // 10), 10) + 1e-4 * rng.random(N)),
    "repeated": np.repeat(np.sort(rng.random(N // 5)), 5),
}
PROFILES = {
    cov.Matern12: lambda r: np.exp(-r),
    cov.Exponential: lambda r: np.exp(-r / 2),
    cov.Matern32: lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    cov.Matern52: lambda r: (1 + 5**0.5 * r + 5 / 3 * r**2) * np.exp(-(5**0.5) * r),
}
# Of the height, the length scale and the variance of the noise.
ORDINARY, EXTREME = np.log([1, 0.3, 0.01]), np.log([1, 1e4, 1e-6])


@pytest.fixture
def dense_calls(monkeypatch):
    calls, call = [], guard._DenseForm.__call__
    monkeypatch.setattr(guard._DenseForm, "__call__", lambda *x: calls.append(1) or call(*x))
    return calls


def exact_factor(kernel, times, logs):
    """In long doubles, and complex, so that a tiny imaginary step gives a derivative."""
    height, ls, noise = np.exp(logs.astype(np.clongdouble))
    lags = times.astype(np.longdouble)[:, None] - times
    matrix = height * PROFILES[kernel](np.sqrt((lags / ls) ** 2 + 1e-12))
    matrix += noise * np.eye(len(times))
    for k in range(len(times)):
        matrix[k:, k] -= matrix[k:, :k] @ matrix[k, :k]
        matrix[k:, k] /= np.sqrt(matrix[k, k])
    return np.tril(matrix)


def exact_value(use, factor, y):
    if use == "latent":
        return WEIGHTS @ (factor @ y)
    whitened = y.astype(factor.dtype)
    for k, row in enumerate(factor):
        whitened[k] = (whitened[k] - row[:k] @ whitened[:k]) / row[k]
    squares, logs = whitened @ whitened, np.log(factor.diagonal()).sum()
    if use == "normal":
        return -squares / 2 - logs - N * np.log(2 * np.pi) / 2
    constant = np.log(np.arange(2.0, 2 + N // 2) / (4 * np.pi)).sum()
    return constant - logs - (4 + N) / 2 * np.log(1 + squares / 4)


def graph(kernel, use):
    logs, y, times = pt.dvector(), pt.dvector(), pytensor.shared(TIMES["even"], shape=(N,))
    height, ls, noise = (pt.exp(logs[k]) for k in range(3))
    matrix = (height * kernel(1, ls))(times[:, None]) + noise * pt.eye(N)
    if use == "latent":
        value = WEIGHTS @ (pt.linalg.cholesky(matrix) @ y)
    elif use == "normal":
        value = pm.logp(pm.MvNormal.dist(np.zeros(N), matrix), y)
    else:
        value = pm.logp(pm.MvStudentT.dist(4, mu=np.zeros(N), scale=matrix), y)
    value = rewrite_pregrad(value)
    return times, [logs, y], [value, pt.grad(value, logs)]


@cache
def function(kernel, use, backend="numba"):
    times, inputs, outputs = graph(kernel, use)
    fn = compiled(inputs, outputs, backend)
    assert filters(fn)
    return times, fn


def error(kernel, use, times, logs, backend="numba"):
    """The worst in the value and the gradient, relative to their sizes or else to sqrt(N)."""
    data, fn = function(kernel, use, backend)
    factors = [exact_factor(kernel, times, logs + step) for step in 1e-30j * np.eye(3)]
    y = WHITE if use == "latent" else (factors[0].real @ WHITE).astype(float)
    values = np.array([exact_value(use, factor, y) for factor in factors])
    data.set_value(times)
    pairs = zip(fn(logs, y), (values[0].real, 1e30 * values.imag), strict=True)
    least = N**0.5 * (np.exp(logs[0] / 2) if use == "latent" else 1)
    return np.max([abs(np.asarray(a) - b).max() / max(abs(b).max(), least) for a, b in pairs])


@pytest.mark.parametrize(
    ("kernel", "use"),
    [(cov.Matern12, "normal"), (cov.Matern12, "latent"), (cov.Exponential, "student")],
)
def test_the_floor_under_the_distance_is_kept(kernel, use, dense_calls):
    for times in TIMES.values():
        for ls, noise in [(1, 1e-6), (30, 1e-2), (30, 1e-6), (1e4, 1e-6)]:
            assert error(kernel, use, times, np.log([1, ls, noise])) < 1e-5
    assert dense_calls
    dense_calls.clear()
    for name in ("even", "uneven", "repeated"):
        assert error(kernel, use, TIMES[name], ORDINARY) < 1e-7
    assert not dense_calls


def test_chains_in_threads_do_not_share_a_dense_function():
    both = threading.Barrier(2, timeout=10)
    meet = wrap_py([pt.dscalar], [pt.dscalar])(lambda x: x + 0 * np.array(both.wait()))
    fn = guard._LazyFunction([x := pt.dscalar()], [meet(x)])
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fn, [1.0, 2.0, 3.0, 4.0])) == [[1], [2], [3], [4]]
    assert len(fn._idle) == 2


def test_the_choice_stays_within_one_kernel():
    _, fn = function(cov.Matern12, "normal")
    assert len(fn.maker.fgraph.apply_nodes) == 1


def test_jax_chooses_as_it_runs():
    for logs in (ORDINARY, EXTREME):
        assert error(cov.Matern12, "normal", TIMES["even"], logs, "jax") < 1e-6


def test_jax_differentiates_the_choice():
    jax = pytest.importorskip("jax")
    _, inputs, [value, _] = graph(cov.Matern12, "normal")
    times, expected = function(cov.Matern12, "normal")
    times.set_value(TIMES["even"])
    traced = compiled(inputs, [value], "jax").vm.jit_fn
    slope = jax.jit(jax.grad(lambda logs: traced(logs, WHITE, TIMES["even"])[0]))
    for logs in (ORDINARY, EXTREME):
        assert_same([np.asarray(slope(logs))], expected(logs, WHITE)[1:], 1e-7)


@pytest.mark.parametrize("shape", [(N,), (None,)])
def test_too_many_points_for_the_dense_factor_keep_the_filter(shape, dense_calls, monkeypatch):
    monkeypatch.setattr(guard, "MOST_DENSE_POINTS", N - 1)
    times, ls = pytensor.shared(TIMES["even"], shape=shape), pt.dscalar()
    matrix = cov.Matern12(1, ls)(times[:, None]) + 1e-6 * pt.eye(times.shape[0])
    density = pm.logp(pm.MvNormal.dist(0, matrix), WHITE)
    assert np.isfinite(compiled([ls], [density], "numba")(1e4)).all() and not dense_calls


@pytest.mark.parametrize("ls", [0.3, 1e4])
def test_a_constant_covariance_is_judged_in_the_compile(ls, monkeypatch):
    monkeypatch.setattr(costs, "MIN_CONSTANT_POINTS", N)
    factor = pt.linalg.cholesky(cov.Matern12(1, ls)(TIMES["even"][:, None]) + 1e-6 * np.eye(N))
    fn = compiled([y := pt.dvector()], [factor @ y], "numba")
    assert filters(fn) == (ls < 1) and "FilterOrDense" not in our_ops(fn)
    assert_same(fn(WHITE), literal([y], [factor @ y])(WHITE), 1e-7)


def test_draws_keep_the_floor(dense_calls):
    matrix = cov.Matern12(1, ls := pt.dscalar())(TIMES["even"][:, None]) + 1e-6 * pt.eye(N)
    drawn = pm.MvNormal.dist(np.zeros(N), matrix, size=3)
    ordinary, extreme = (pm.compile([ls], drawn, 0, "NUMBA")(x) for x in (0.3, 1e4))
    first, second = (
        exact_factor(cov.Matern12, TIMES["even"], np.log([1, x, 1e-6])).real.astype(float)
        for x in (0.3, 1e4)
    )
    expected = second @ np.linalg.solve(first, ordinary.T)
    assert_same([np.diff(extreme)], [np.diff(expected.T)], 1e-6)
    assert len(dense_calls) == 1


def test_a_prediction_keeps_the_floor(dense_calls):
    ls, times = pt.dscalar(), TIMES["even"][:, None]
    with pm.Model():
        gp = pm.gp.Marginal(cov_func=cov.Matern12(1, ls))
        gp.marginal_likelihood("y", times, 1e-3 * WHITE, sigma=1e-3)
        moments = [*gp._predict_at(times[::30] + 0.003, diag=True, given={})]
    fn = compiled([ls], moments, "numba")
    assert filters(fn)
    assert_same(fn(1e4), literal([ls], moments)(1e4), 1e-6)
    assert dense_calls


@pytest.mark.parametrize("kernel", [cov.Matern12, cov.Matern32, cov.Matern52])
@pytest.mark.parametrize("use", ["normal", "latent"])
def test_extreme_scales_do_not_overflow(kernel, use):
    even = TIMES["even"]
    cases = [(even, [1, ls, 0.1]) for ls in (1e-150, 1e-100, 1e100, 1e300)]
    cases += [(even * unit, [1, 0.3 * unit, 0.1]) for unit in (1e-150, 1e150)]
    cases += [(even, [unit, 0.3, 0.1 * unit]) for unit in (1e-250, 1e250)]
    cases += [(np.r_[even[:-1], 1e150], [1, 0.3, 0.1]), (even, [1e-300, 0.3, 1])]
    for times, numbers in cases:
        assert error(kernel, use, times, np.log(numbers)) < 1e-7, numbers


@pytest.mark.parametrize("rate", [lambda a: 1 / a, lambda a: 1 / a + 1], ids=["product", "sum"])
def test_a_kernel_written_by_hand_does_not_overflow(rate):
    ls, lags = pt.dscalar(), abs((times := pt.constant(TIMES["even"]))[:, None] - times)
    matrix = (1 + lags / ls + (lags / ls) ** 2 / 3) * pt.exp(-lags * rate(ls)) + np.eye(N)
    density = [pm.logp(pm.MvNormal.dist(0, matrix), WHITE)]
    fn = compiled([ls], density, "numba")
    assert filters(fn)
    for value in (1e-100, 0.3, 1e200):
        assert_same(fn(value), literal([ls], density)(value), 1e-9)
