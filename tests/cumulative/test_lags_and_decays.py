"""Matrices that decay with time are recurrences, and those of the lag alone are convolutions."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.linalg import toeplitz

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.cumulative.ops import Convolution, LinearRecurrence
from tests.helpers import (
    MODES,
    assert_same,
    check,
    compiled,
    largest_array,
    like,
    literal,
    our_ops,
    reasons,
    with_gradient,
)

N = 120
LAG = np.arange(N)[:, None] - np.arange(N)
_rng = np.random.default_rng(0)
TIMES = np.sort(_rng.uniform(0, 30, N).round(1))
SHUFFLED, GROUPS = _rng.permutation(TIMES), _rng.integers(3, size=N)
GAP, SHUFFLED_GAP = TIMES[:, None] - TIMES, SHUFFLED[:, None] - SHUFFLED
GRID_GAP = np.linspace(-1, 40, 90)[:, None] - SHUFFLED


def lags():
    return pt.arange(N)[:, None] - pt.arange(N)


DECAYS = {
    "tril of powers": lambda r: pt.tril(r ** np.abs(LAG)),
    "triu of powers": lambda r: pt.triu(r ** np.abs(LAG), 1),
    "powers times a mask": lambda r: r ** np.maximum(LAG, 0) * (LAG >= 0),
    "aranges": lambda r: pt.where(lags() >= 0, r ** lags(), 0),
    "transposed": lambda r: pt.triu(r ** np.abs(LAG)).T,
    "Hawkes": lambda r: pt.where(GAP > 0, r * pt.exp(-r * GAP), 0),
    "a time scale": lambda r: pt.exp(-np.abs(GAP) / r) * np.tri(N, k=-1),
    "gaps the other way": lambda r: pt.where(GAP <= 0, 0, pt.exp(r * GAP.T)),
    "unsorted": lambda r: pt.exp(-r * SHUFFLED_GAP) * (SHUFFLED_GAP >= 0),
    "on a grid": lambda r: pt.where(GRID_GAP > 0, pt.exp(-r * GRID_GAP), 0),
    "many series": lambda r: pt.where((GAP > 0) & (GROUPS[:, None] == GROUPS), pt.exp(-r * GAP), 0),
    "two rates": lambda r: pt.where(GAP > 0, pt.exp(-r * GAP) - pt.exp(-3 * r * GAP), 0),
}
KERNELS = {
    "weights by lag": lambda r, w: pt.where((LAG >= 0) & (LAG < 9), w[LAG.clip(0, 8)], 0),
    "aranges": lambda r, w: w[lags().clip(0, 8)] * (lags() >= 0) * (lags() < 9),
    "gamma": lambda r, w: pt.tril((np.abs(LAG) + 0.5) ** w[0] * pt.exp(-r * np.abs(LAG))),
    "delayed adstock": lambda r, w: pt.tril(r ** ((LAG - w[0]) ** 2)),
    "truncated adstock": lambda r, w: r ** np.abs(LAG) * ((LAG >= 0) & (LAG < 13)),
    "two-sided": lambda r, w: pt.exp(-r * LAG**2),
    "wide": lambda r, w: 1 / (1 + r * (LAG[30:] - w[1]) ** 2),
    "constant": lambda r, w: r * toeplitz(np.r_[1.0:20, np.zeros(N - 19)], np.eye(N)[0]),
}
PRODUCTS = {
    "vector": (lambda a, x: a @ x, (N,)),
    "columns": (lambda a, x: a @ x, (N, 3)),
    "from the left": (lambda a, x: x @ a.T, (N,)),
    "sum": (lambda a, x: (a * x).sum(1), (N,)),
}


def checked(matrix, product, rng, backend="python", rate=0.7):
    multiply, shape = PRODUCTS[product]
    r, w, x = pt.dscalar(), pt.vector(shape=(9,)), pt.tensor(shape=shape)
    out = multiply(matrix(r, w), x)
    gradients = pt.grad(pt.sin(out).sum(), [r, w, x], disconnected_inputs="ignore")
    values = {r: rate, w: rng.random(9), x: rng.normal(size=shape)}
    fn = check(values, [out, *gradients], backend)
    assert largest_array(fn) < 10 * N
    return our_ops(fn)


@pytest.mark.parametrize("name", DECAYS)
def test_decays(name, rng):
    assert "LinearRecurrence" in checked(lambda r, w: DECAYS[name](r), "vector", rng)


@pytest.mark.parametrize("name", KERNELS)
def test_kernels(name, rng):
    assert "Convolution" in checked(KERNELS[name], "vector", rng)


@pytest.mark.parametrize("step", [1, 2])
def test_operand_cut_from_a_longer_vector(step, rng):
    w, joined = pt.vector(shape=(9,)), pt.vector(shape=(400,))
    out = KERNELS["weights by lag"](1.0, w) @ joined[100 : 100 + step * N : step]
    values = {w: rng.random(9), joined: rng.normal(size=400)}
    assert "Convolution" in our_ops(check(values, pt.grad(pt.sin(out).sum(), [w, joined])))


@pytest.mark.parametrize("product", list(PRODUCTS)[1:])
def test_spellings(product, rng):
    assert "LinearRecurrence" in checked(lambda r, w: DECAYS["Hawkes"](r), product, rng)
    assert "Convolution" in checked(KERNELS["weights by lag"], product, rng)


@pytest.mark.parametrize("product", ["vector", "columns"])
def test_backends(product, backend, rng):
    assert "LinearRecurrence" in checked(lambda r, w: DECAYS["Hawkes"](r), product, rng, backend)
    assert "Convolution" in checked(KERNELS["weights by lag"], product, rng, backend)


@pytest.mark.parametrize("rate", [0.0, -0.9, 1.0, 1.5, 1e-200])
def test_extreme_rates(rate, rng):
    r, x = pt.dscalar(), pt.vector(shape=(N,))
    out = DECAYS["tril of powers"](r) @ x
    check({r: rate, x: rng.random(N)}, [out])
    assert fastpath.explain(out, MODES["python"]).fired[0].rule == "decay_product"


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize(
    "excitation",
    [
        lambda t, r: pt.where(t[:, None] > t, pt.exp(-r * (t[:, None] - t)), 0),
        lambda t, r: pt.exp(r * (t - t[:, None])) * (t[:, None] - t >= 0),
    ],
)
def test_times_that_may_change(excitation, static):
    t, r = like(TIMES, static), pt.dscalar()
    out = excitation(t, r).sum(1)
    fn = check({t: SHUFFLED + 1e9, r: 0.7}, with_gradient(out, r, t))
    assert "LinearRecurrence" in our_ops(fn) and "PairMap" not in our_ops(fn)


def test_an_infinite_time_has_no_influence():
    t, times = like(TIMES), np.r_[-np.inf, -np.inf, np.nan, TIMES[3:]]
    check({t: times}, [pt.where(t[:, None] > t, pt.exp(-0.5 * (t[:, None] - t)), 0).sum(1)])


@pytest.mark.parametrize(
    "matrix",
    [
        lambda r, w: pt.where(GAP > 0, pt.exp(-r * GAP), 0),
        lambda r, w: pt.where(LAG > 0, 1 / (1 + r * LAG**2), 0),
        lambda r, w: pt.where((LAG > 0) & (LAG < 9), r * w[LAG.clip(0, 8)], 0),
    ],
)
def test_an_infinite_slope_at_an_empty_row_is_masked(matrix, any_backend, rng):
    r, w, x = pt.dscalar(), pt.vector(shape=(9,)), pt.vector(shape=(N,))
    gradients = pt.grad(pt.sqrt(matrix(r, w) @ x).sum(), [r, w], disconnected_inputs="ignore")
    fn = check({r: 0.7, w: rng.random(9), x: rng.random(N)}, gradients, any_backend)
    assert largest_array(fn) < 10 * N


def test_single_precision(rng):
    r, x = pt.fscalar(), pt.fvector(shape=(N,))
    gaps = np.abs(LAG).astype("float32")
    for matrix, op in [(pt.tril(r**gaps), "LinearRecurrence"), (r ** (gaps**2), "Convolution")]:
        values = {r: np.float32(0.7), x: rng.random(N).astype("float32")}
        assert op in our_ops(check(values, with_gradient(matrix @ x, r, x), rtol=1e-4))


@pytest.mark.parametrize(
    "matrix",
    [
        lambda r: pt.tril(r ** (GAP**2)),
        lambda r: pt.tril(r ** (np.abs(GAP) * (1 + 1e-9 * np.eye(N, k=-7)))),
        lambda r: pt.tril(pt.exp(-r * SHUFFLED_GAP)),
        lambda r: pt.exp(-r * np.abs(GAP)) * ((GAP > 0) & (GAP < 3)),
        lambda r: pt.exp(-r * (LAG**2 + np.diag(np.arange(N) == N - 1))),
    ],
    ids=["squares", "nearly gaps", "not in order", "window", "nearly Toeplitz"],
)
def test_other_matrices_are_left_alone(matrix, rng):
    r, x = pt.dscalar(), pt.vector(shape=(N,))
    fn = check({r: 0.7, x: rng.random(N)}, [matrix(r) @ x])
    assert not {"LinearRecurrence", "Convolution"} & our_ops(fn)


def test_refusals():
    r, t = pt.dscalar(), pt.vector(shape=(N,))
    assert "which times come first" in reasons(pt.tril(pt.exp(-r * (t[:, None] - t))) @ t)
    assert "many vectors" in reasons(r ** (LAG**2) @ pt.matrix(shape=(N, 50)))
    small = compiled([r, t], [pt.tril(r ** np.abs(LAG[:20, :20])) @ t[:20]])
    assert not {"LinearRecurrence", "Convolution"} & our_ops(small)


@pytest.mark.parametrize("matrix", [DECAYS["Hawkes"], lambda r: r ** (LAG**2)])
def test_a_wrong_length_raises(matrix):
    r, x = pt.dscalar(), pt.dvector()
    with pytest.raises((ValueError, AssertionError)):
        compiled([r, x], [matrix(r) @ x])(0.5, np.ones(N + 1))


def _recurrence_matrix(decays):
    return pt.linalg.inv(pt.eye(7) - pt.eye(7, k=-1) * decays[:, None])


@pytest.mark.parametrize(
    ("op", "matrix"),
    [
        (LinearRecurrence(1), _recurrence_matrix),
        (LinearRecurrence(1, reverse=True), lambda decays: _recurrence_matrix(decays).T),
        (Convolution(1, -2, 9), lambda w: sum(w[k] * np.eye(9, 7, 2 - k) for k in range(7))),
    ],
)
def test_derivatives_of_the_ops(op, matrix, rng):
    x, w = inputs = [pt.matrix(shape=(2, 7)), pt.vector(shape=(7,))]
    values = rng.normal(size=(2, 7)), rng.normal(size=7)
    ours, theirs = op(x, w), x @ matrix(w).T
    forward = getattr(pytensor.gradient, "pushforward", pytensor.gradient.Rop)
    expected = literal(inputs, [*with_gradient(theirs, x, w), forward(theirs, inputs, inputs)])
    tangent = forward(ours, inputs, inputs, "raise", "zero", True)
    assert_same(literal(inputs, [*with_gradient(ours, x, w), tangent])(*values), expected(*values))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "shape, axis, taps, first, length",
    [
        ((3,), 0, 20, 2, 30),  # a series shorter than a block of taps
        ((90,), 0, 90, -89, 5),  # few results
        ((2, 30, 50), 1, 19, -4, 33),  # columns, over more than one block of results
        ((0, 4), 0, 9, 0, 6),
    ],
)
def test_the_convolution_kernel_agrees_with_its_reference(
    shape, axis, taps, first, length, dtype, rng
):
    values = {like(a): a for a in (rng.normal(size=n).astype(dtype) for n in (shape, taps))}
    check(values, [Convolution(axis, first, length)(*values)], "numba")
