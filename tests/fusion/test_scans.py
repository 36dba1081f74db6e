import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan import until
from pytensor.scan.op import Scan

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from tests.fusion.common import left_to_stock, refusals
from tests.helpers import check, like, with_gradient


def scan(step, sequences=None, start=None, *parameters, **options):
    return pytensor.scan(step, sequences, start, list(parameters), return_updates=False, **options)


def garch(y, p):
    return scan(lambda r, v, p: p[0] + p[1] * r**2 + p[2] * v, [y], [p[0]], p)


def smoothing(y, p):
    def step(y, level, trend, p):
        new = p[0] * y + (1 - p[0]) * (level + trend)
        return new, p[1] * (new - level) + (1 - p[1]) * trend

    return pt.add(*scan(step, [y], [p[2], p[0]], p))


def several_taps(y, p):
    start = {"initial": p, "taps": [-3, -1]}
    return scan(
        lambda a, b, u, v: pt.tanh(u * a + v / 2) + b, {"input": y, "taps": [-1, 0]}, [start]
    )


def hidden_markov(y, p):
    def step(y, before, moves):
        return pt.logsumexp(before[:, None] + moves, axis=0) - (y - p) ** 2

    return pt.logsumexp(scan(step, [y], [p], pt.outer(p, p[::-1]))[-1])


def kalman_filter(y, p):
    def step(y, mean, cov, T):
        mean, cov = T @ mean, T @ cov @ T.T + pt.eye(3)
        miss, variance = y - mean[0], cov[0, 0] + 1
        gain = cov[0] / variance
        fit = pt.log(variance) + miss**2 / variance
        return mean + gain * miss, cov - pt.outer(gain, cov[0]), fit

    return scan(step, [y], [p, pt.eye(3) * p, None], pt.outer(p, p))[2].sum() / 50


def backwards(y, p):
    return scan(lambda y, x, p: pt.sin(x * p + y), [y], [p], p, go_backwards=True)[-4:]


def windows(y, p):
    return scan(lambda t, y, p: pt.tanh(y[t : t + 3] @ p), [pt.arange(58)], None, y, p)


def gradient_in_each_row(y, p):
    fits = pt.tanh(y[:, None] * p).sum(1)
    return scan(lambda i, fits, p: pt.grad(fits[i], p), [pt.arange(60)], None, fits, p)


SCANS = [garch, smoothing, several_taps, hidden_markov, kalman_filter, backwards, windows]


@pytest.mark.parametrize("model", [*SCANS, gradient_in_each_row])
@pytest.mark.parametrize("backend", ["cvm", "numba"])
@pytest.mark.slow("numba")
def test_a_scan_and_its_gradient_become_native_loops(model, backend, rng):
    y, p = like(data := rng.normal(size=60)), like(values := rng.random(3) / 2)
    fn = check({y: data, p: values}, with_gradient(model(y, p), y, p), backend, 1e-9)
    assert not any(isinstance(n.op, Scan) for n in fn.maker.fgraph.apply_nodes)


@pytest.mark.compiles
@pytest.mark.parametrize("model", [smoothing, several_taps, backwards])
def test_second_derivatives_of_a_scan_become_native_loops(model, rng):
    y, p = like(data := rng.normal(size=20)), like(values := rng.random(3) / 2)
    product = pt.grad(pt.grad(pt.sin(model(y, p)).sum(), p) @ np.array([1, -2, 0.5]), [y, p])
    assert not left_to_stock(check({y: data, p: values}, product, "numba", 1e-9))


@pytest.mark.compiles
def test_the_gradient_of_windows_into_a_long_series(rng):
    y, p = like(data := rng.normal(size=5000)), like(values := rng.random(3))
    fn = check({y: data, p: values}, with_gradient(windows(y, p), y, p), "cvm")
    assert "Scan" not in left_to_stock(fn)


y, count = pt.vector(shape=(60,)), pt.lscalar()
REFUSED = {
    "keeps its steps": lambda: scan(lambda a, x: (x + a, until(x > 3)), [y], [y[0]]),
    "looks many steps back": lambda: scan(pt.add, [y], [{"initial": y[:40], "taps": [-40]}]),
    "varies in length": lambda: scan(lambda t, y: y[t : t + 5].sum(), [np.arange(60)], None, y),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_stays_stocks(reason):
    assert reason in refusals([y, count], [REFUSED[reason]()])


@pytest.mark.parametrize("players", [50, 500])
def test_a_large_state_of_which_one_entry_changes_stays_in_place(players, rng):
    ratings, winners = rng.normal(size=players), rng.integers(players, size=30)
    start = like(ratings)
    last = scan(lambda i, u: u[i].inc(pt.sigmoid(-u[i])), [winners], [start])[-1]
    fn = check({start: ratings}, [last], "cvm")
    is_in_place = compat.VERSION >= (3, 0)  # before, stock copies the state too
    assert ("Scan" in left_to_stock(fn)) == (players == 500 and is_in_place)


@pytest.mark.compiles
@pytest.mark.parametrize("size", [5, 3000])
def test_only_a_large_step_of_a_stock_scan_is_a_kernel_on_numba(size, rng):
    start = like(rng.normal(size=size))
    states = scan(lambda x: pt.tanh(x - pt.unique(x)[0]) + x.mean(), None, [start], n_steps=9)
    assert "a scan is not fused" in str(fastpath.explain(states, "NUMBA"))
    fn = pytensor.function([start], states, mode="NUMBA")
    fn(np.zeros(size))
    [loop] = [node.op for node in fn.maker.fgraph.apply_nodes if isinstance(node.op, Scan)]
    assert any("FusedLoops" in str(node.op) for node in loop.fgraph.apply_nodes) == (size > 5)
