"""Sums of sparse or one-hot matrices, and matrices that are filled in by index."""

import numpy as np
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from tests.helpers import MODES, check, compiled, largest_array, like, our_ops, with_gradient

N, TEAMS = 400, 40
_path = np.eye(20, k=1) + np.eye(20, k=-1)
W = np.kron(_path, np.eye(20)) + np.kron(np.eye(20), _path)
D = np.diag(W.sum(1))
EDGES = np.nonzero(np.triu(W))
# Some teams meet themselves, and some are counted from the end.
HOME, AWAY = np.random.default_rng(0).integers(-TEAMS, TEAMS, (2, N))

PRECISIONS = {
    "CAR": lambda a, v: a * (D - a * W),
    "Leroux": lambda a, v: a * (D - W) + (1 - a) * pt.eye(N),
    "SAR": lambda a, v: pt.eye(N) - a * (W / W.sum(1)[:, None]),
    "scaled rows": lambda a, v: v[:, None] * (D - a * W.T),
    "a diagonal of parameters": lambda a, v: pt.diag(v) - a * W,
    "an edge list": lambda a, v: pt.zeros((N, N))[EDGES].set(a * v[EDGES[0]]),
    "both directions": lambda a, v: D - pt.zeros((N, N))[EDGES].set(a)[EDGES[::-1]].set(a),
}


def zeros(home, dtype="float64"):
    return pt.zeros((home.shape[0], TEAMS), dtype)


def rows(home):
    return pt.arange(home.shape[0])


def levels(labels):
    return pt.eq(labels[:, None], pt.arange(TEAMS))


GAMES = {
    "eye": lambda h, a: pt.eye(TEAMS)[h] - pt.eye(TEAMS)[a],
    "weighted": lambda h, a: 0.5 * pt.eye(TEAMS)[h] + pt.eye(TEAMS)[a] - pt.eye(TEAMS)[h[::-1]],
    "eq": lambda h, a: levels(h).astype("int8") - levels(a),
    "set": lambda h, a: zeros(h)[rows(h), h].set(1)[rows(h), a].set(-1),
    "inc": lambda h, a: zeros(h)[rows(h), h].inc(1)[rows(h), a].inc(-1),
    "set to values": lambda h, a: zeros(h)[rows(h), h].set(a / 7),
}


@pytest.mark.parametrize("name", PRECISIONS)
def test_quadratic_forms(name, rng):
    a, v, x = pt.dscalar(), pt.vector(shape=(N,)), pt.vector(shape=(N,))
    cost = x @ PRECISIONS[name](a, v) @ x
    outputs = [cost, *pt.grad(cost, [a, v, x], disconnected_inputs="ignore")]
    fn = check({a: 0.9, v: rng.random(N), x: rng.normal(size=N)}, outputs)
    if name == "both directions" and compat.VERSION < (3,):  # stock cannot read through a `set`
        fn = compiled([a, v, x], [cost, outputs[-1]])
    assert largest_array(fn) < 10 * N


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("name", GAMES)
def test_paired_comparisons(name, static, rng):
    h, a, x = like(HOME, static), like(AWAY, static), pt.vector(shape=(TEAMS,))
    out = GAMES[name](h, a) @ x
    fn = check({h: HOME, a: AWAY, x: rng.normal(size=TEAMS)}, with_gradient(out, x))
    assert {"Gather", "ScatterAdd"} <= our_ops(fn) and largest_array(fn) < 10 * N
    assert fastpath.explain(out, MODES["python"]).fired[0].rule == "sparse_sum_product"


def test_backends(backend, rng):
    h, a, r, x, X = like(HOME), like(AWAY), pt.dscalar(), like(W[0]), pt.matrix(shape=(TEAMS, 2))
    values = {h: HOME, a: AWAY, r: 0.9, x: rng.normal(size=N), X: rng.normal(size=(TEAMS, 2))}
    outputs = with_gradient(GAMES["set"](h, a) @ X, X) + with_gradient((D - r * W) @ x, r, x)
    assert largest_array(check(values, outputs, backend)) < 10 * N


@pytest.mark.parametrize("name", ["eye", "set"])
def test_a_bad_label_raises(name):
    h, a, x = like(HOME), like(AWAY), pt.dvector()
    fn = compiled([h, a, x], [GAMES[name](h, a) @ x])
    with pytest.raises(IndexError):
        fn(HOME, AWAY + 1, np.ones(TEAMS))
    with pytest.raises((ValueError, AssertionError)):
        fn(HOME, AWAY, np.ones(TEAMS + 1))


@pytest.mark.parametrize(
    "matrix",
    [
        lambda h, a: levels(h) + levels(a),
        lambda h, a: levels(h).astype("uint8") - levels(a).astype("uint8"),
        lambda h, a: 1 - pt.eye(TEAMS)[h],
        lambda h, a: pt.eye(TEAMS)[h] + pt.sin(a[:, None] * pt.arange(TEAMS)),
        lambda h, a: zeros(h)[a, h].set(1),
    ],
    ids=["logical or", "wraps", "a complement", "a dense term", "repeated places"],
)
def test_other_sums_are_left_alone(matrix, rng):
    h, a, x = like(HOME), like(AWAY), pt.vector(shape=(TEAMS,))
    fn = check({h: HOME, a: AWAY, x: rng.normal(size=TEAMS)}, [matrix(h, a) @ x])
    assert "Gather" not in our_ops(fn)
