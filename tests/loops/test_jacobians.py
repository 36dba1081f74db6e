"""Scans whose steps each differentiate one entry of a vector."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import hessian, jacobian

from tests.helpers import check, compiled, largest_array, like, our_ops

N = 40
LOSSES = {
    "regression": lambda X, g, w, u: pt.softplus(X[:, 0] * (X @ w)) * u[0],
    "groups": lambda X, g, w, u: (X @ w + u[g] - 1) ** 2 / 2,
    "row sums": lambda X, g, w, u: pt.sin((X * w).sum(1)) / (2 + pt.cos(u[g])),
    "layers": lambda X, g, w, u: pt.tanh(X @ pt.outer(w, u)) @ u,
    "branches": lambda X, g, w, u: pt.where(X @ w > 0, pt.sin(X @ w), u[g] ** 2),
    "a vector times": lambda X, g, w, u: pt.exp(w @ X.T / 4) - u[1] * X[:, 1],
}
COUPLED = {
    "running sum": lambda X, g, w, u: pt.sin(X @ w + u[g]).cumsum(),
    "softmax": lambda X, g, w, u: pt.special.softmax(X @ w + u[g], axis=0),
    "reversed": lambda X, g, w, u: pt.sin(X @ w) * u[g][::-1],
    "shifted": lambda X, g, w, u: pt.diff(pt.sin(X @ w + u[g])),
    "matrix": lambda X, g, w, u: pt.sin(X * w + u[g][:, None]),
    "overwritten": lambda X, g, w, u: pt.sin(X @ w)[g].set(u[0]),
}


def operands(rng, static=True):
    arrays = (
        rng.normal(size=(N, 3)),
        rng.integers(-5, 5, N),
        rng.normal(size=3),
        rng.normal(size=5),
    )
    return {like(x, static): x for x in arrays}


def row_gradients(losses, labels, w):
    def step(i, losses, w):
        return pt.grad(losses[i], w)

    return pytensor.scan(step, [labels], non_sequences=[losses, w], return_updates=False)


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_each_step_reads_its_own_row(name, static, rng):
    X, g, w, u = values = operands(rng, static)
    fn = check(values, jacobian(LOSSES[name](X, g, w, u), [w, u]))
    assert largest_array(fn) < N * N
    assert ("Chunked" in our_ops(fn)) != static


@pytest.mark.parametrize("name", COUPLED)
def test_rows_that_depend_on_each_other(name, rng):
    X, g, w, u = values = operands(rng)
    check(values, jacobian(COUPLED[name](X, g, w, u), [w, u]))


@pytest.mark.parametrize("backend", ["numba", "c", "jax"])
def test_against_numpy(backend, rng):
    X, g, w, u = values = operands(rng)
    fn = compiled(list(values), jacobian(pt.sin(X @ w + u[g]), [w, u]), backend)
    design, groups, slopes, levels = values.values()
    factor = np.cos(design @ slopes + levels[groups])[:, None]
    by_slopes, by_levels = fn(*values.values())
    np.testing.assert_allclose(by_slopes, factor * design, atol=1e-13)
    np.testing.assert_allclose(by_levels, factor * np.eye(5)[groups], atol=1e-13)


def test_second_derivatives(rng):
    X, g, w, u = values = operands(rng)
    losses = LOSSES["groups"](X, g, w, u) ** 2
    check(values, [*hessian(losses.sum(), [w, u]), pt.grad((jacobian(losses, w) ** 2).sum(), u)])


@pytest.mark.parametrize("spelling", [lambda X, w: X @ w, lambda X, w: X[:, 0] + w[0]])
def test_labels_wrap_and_are_checked(spelling, rng):
    X, g, w, u = values = operands(rng)
    fn = check(values, [row_gradients(spelling(X, w), g, w)])
    with pytest.raises(IndexError):
        fn(*(values | {g: np.full(N, N)}).values())
