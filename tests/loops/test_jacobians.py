"""Scans whose steps each differentiate one entry of a vector."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import hessian, jacobian
from pytensor.graph.replace import vectorize_graph
from pytensor.scan.op import Scan

from tests.fusion.common import check_fused, left_to_stock
from tests.helpers import check, compiled, fused_nodes, largest_array, like, our_ops, with_gradient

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


@pytest.mark.compiles
def test_a_hessian_through_diagonals_of_a_stack_is_vectorised(rng):
    x = like(point := rng.normal(size=4))
    stack = pt.exp(x[:2, None, None] * pt.outer(x, x[::-1]))
    cost = pt.sin(pt.diagonal(stack, axis1=1, axis2=2).sum(0)).sum()
    fn = check({x: point}, [hessian(cost, x)], "numba", 1e-9)
    assert not any(isinstance(node.op, Scan) for node in fused_nodes(fn))
    assert not left_to_stock(fn)


@pytest.mark.compiles
def test_a_step_with_an_inner_graph_is_vectorised(rng):
    row, X = pt.dvector(), like(rows := rng.normal(size=(5, 3)))
    op = OpFromGraph([row], [pt.sin(row).cumsum(), row.max()])
    steps = pytensor.scan(lambda x: pt.mul(*op(x)), [X], return_updates=False)
    fn = check({X: rows}, with_gradient(steps, X), "numba")
    assert not any(isinstance(node.op, Scan) for node in fused_nodes(fn))


@pytest.mark.parametrize("axes", [(0, 1), (0, 2), (1, 3), (2, 3)])
def test_diagonals_along_any_axes_of_a_batch(axes, rng):
    core, X = pt.dtensor3(), like(values := rng.normal(size=(2, 3, 4, 5)))
    placed = pt.basic.alloc_diag(core, 0, *axes)
    check_fused({X: values}, [vectorize_graph(placed, {core: X * 2}) + 1])
