"""Matrices that are running sums in disguise."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from tests.helpers import (
    MODES,
    assert_same,
    check,
    compiled,
    largest_array,
    like,
    our_ops,
    reasons,
    with_gradient,
)

N = 200
ONES = np.ones((N, N))
TIMES = np.random.default_rng(0).exponential(size=N).round(1)
EVENTS = np.random.default_rng(1).random(N) < 0.7

MATRICES = {
    "tril": lambda n: pt.tril(pt.ones((n, n))),
    "strict tril": lambda n: pt.tril(pt.ones((n, n)), -1),
    "triu": lambda n: pt.triu(pt.ones((n, n))),
    "strict triu": lambda n: pt.triu(pt.ones((n, n)), 1),
    "tall tri": lambda n: pt.tri(n + 30, n, 4),
    "wide tri, transposed": lambda n: pt.tri(n, n + 9, -3, dtype="int8").T,
    "aranges": lambda n: pt.arange(n)[:, None] < pt.arange(n),
    "not": lambda n: ~(pt.arange(n)[:, None] < pt.arange(n)),
    "running mean": lambda n: pt.tri(n) / pt.arange(1, n + 1)[:, None],
    "NumPy's tril": lambda n: np.tril(ONES),
    "NumPy's strict triu, bool": lambda n: np.triu(ONES, 1) > 0,
    "tril of NumPy's ones": lambda n: pt.tril(ONES),
    "times a step": lambda n: 0.1 * np.tril(ONES),
    "scaled columns": lambda n: np.tril(ONES) * (1 + TIMES),
    "changepoints": lambda n: 1.0 * (np.linspace(0, 5, 500)[:, None] >= np.sort(TIMES)),
    "risk sets": lambda n: TIMES[None] >= TIMES[:, None],
    "strict risk sets": lambda n: TIMES[None] > TIMES[:, None],
    "risk sets of events": lambda n: (TIMES[None] >= TIMES[:, None]) * EVENTS[:, None],
}


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("name", MATRICES)
def test_matrices(name, static, rng):
    values = rng.normal(size=N)
    x = like(values, static)
    out = pt.dot(MATRICES[name](N if static else x.shape[0]), x)
    fn = check({x: values}, with_gradient(out, x))
    assert "RunningSum" in our_ops(fn)
    assert largest_array(fn) < 10 * N


@pytest.mark.parametrize("name", ["tril", "triu", "NumPy's tril"])
def test_a_plain_triangle_is_a_plain_cumsum(name):
    x = pt.vector(shape=(N,))
    assert our_ops(compiled([x], with_gradient(MATRICES[name](N) @ x, x))) == {"RunningSum"}


@pytest.mark.parametrize(
    ("product", "shape"),
    [
        (lambda a, x: x @ a, (2, N)),
        (lambda a, x: a @ x, (2, N, 3)),
        (lambda a, x: (a * x).sum(1), (N,)),
        (lambda a, x: pt.where(a, x, 0).sum(1), (N,)),
        (lambda a, x: pt.einsum("ij,j->i", a, x), (N,)),
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_spellings(product, shape, constant, rng):
    t, x = like(TIMES), pt.tensor(shape=shape)
    mask = pt.as_tensor(TIMES[:, None] <= TIMES) if constant else t >= t[:, None]
    fn = check({t: TIMES, x: rng.normal(size=shape)}, with_gradient(product(mask, x), x))
    assert ("RunningSum" if constant else "RelationProduct") in our_ops(fn)
    assert largest_array(fn) < 10 * N


@pytest.mark.parametrize("compare", [pt.ge, pt.gt, pt.le, pt.lt])
@pytest.mark.parametrize("shapes", [(None, None), (150, None), (400, 490), (490, 400)])
def test_comparisons_with_ties_and_nan(compare, shapes, rng):
    pool = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 2, 3]
    a, b = (rng.choice(pool, n or 9) for n in shapes)
    s, t, x = pt.vector(shape=shapes[:1]), pt.vector(shape=shapes[1:]), pt.dvector()
    values = {s: a, t: b, x: rng.normal(size=len(b))}
    fn = check(values, with_gradient(compare(s[:, None], t) @ x, x))
    assert ("RelationProduct" if None in shapes else "RunningSum") in our_ops(fn)


@pytest.mark.slow("numba")
def test_on_each_backend(backend, rng):
    times = np.where(EVENTS, TIMES, np.nan)
    t, x = like(times), like(times)
    out = (t >= t[:, None]) @ x + pt.triu(pt.ones((N, N)), 1) @ x
    out = pt.concatenate([out, np.tri(1000, N, -400) @ x])
    fn = check({t: times, x: rng.normal(size=N)}, with_gradient(out, x), backend)
    assert largest_array(fn) < 10 * N


def test_a_huge_triangle_is_never_built():
    n = 200_000
    x = pt.vector(shape=(n,))
    assert compiled([x], pt.tril(pt.ones((n, n))) @ x)(np.ones(n))[-1] == n


def test_huge_risk_sets_in_a_model():
    t = pt.as_tensor(np.arange(200_000.0))
    with pm.Model() as model:
        pm.Potential("y", pt.log((t >= t[:, None]) @ pt.exp(pm.Flat("b") * t)).sum())
    assert len(fastpath.explain(model, MODES["python"]).fired) >= 1


@pytest.mark.parametrize("dtype", ["bool", "int8"])
@pytest.mark.parametrize("vector", ["bool", "int8", "float32"])
def test_the_products_dtype(dtype, vector):
    x = pt.vector(dtype=vector, shape=(N,))
    outputs = [pt.tri(N, dtype=dtype) @ x, np.tri(N, dtype=dtype) @ x]
    assert "RunningSum" in our_ops(check({x: np.ones(N, vector)}, outputs))


@pytest.mark.parametrize("name", ["tril", "NumPy's tril"])
def test_a_wrong_length_raises(name):
    x = pt.dvector()
    with pytest.raises(ValueError, match="Shape mismatch"):
        compiled([x], MATRICES[name](N) @ x)(np.ones(N + 1))


def test_empty_sides():
    s, t, x = pt.dvector(), pt.dvector(), pt.dvector()
    fn = compiled([s, t, x], (s[:, None] >= t) @ x)
    assert_same([fn([1.0], [], []), fn([], [1.0], [1.0])], [[0.0], np.zeros(0)])


def with_entry(matrix, value):
    matrix[77, 5] = value
    return matrix


@pytest.mark.parametrize(
    "matrix",
    [
        with_entry(np.tril(ONES), 0),
        with_entry(np.tril(ONES), 2),
        with_entry(np.tril(ONES), np.nan),
        np.tril(ONES) * np.add.outer(TIMES, 1 + TIMES),
        np.tril(ONES) - np.tril(ONES, -100),
    ],
)
def test_near_misses(matrix):
    x = pt.dvector()
    assert "RunningSum" not in our_ops(check({x: TIMES}, [matrix @ x]))


def test_the_opposite_of_a_float_comparison_is_left_alone():
    t, x = pt.dvector(), pt.dvector()
    fn = check({t: np.array([1, np.nan]), x: np.ones(2)}, [~(t < t[:, None]) @ x])
    assert not our_ops(fn) & {"RunningSum", "RelationProduct"}


def test_declines_small_matrices():
    assert "too small" in reasons(np.tri(40) @ pt.dvector())
    assert "comparing beats sorting" in reasons((pt.dvector()[:, None] >= TIMES[:5]) @ pt.dvector())


def test_pymc_still_derives_densities():
    with pm.Model() as model:
        pm.GaussianRandomWalk("walk", init_dist=pm.Normal.dist(), steps=5)
        pm.Normal("cuts", np.arange(3.0), transform=pm.distributions.transforms.ordered)
        pm.StickBreakingWeights("sticks", alpha=2.0, K=4)
        model.register_rv(pm.Normal.dist(shape=4).cumsum(), "summed", initval=np.ones(4))
    point = model.initial_point(random_seed=0)
    point = {name: value + 0.1 * np.arange(value.size) for name, value in point.items()}

    def evaluate():
        mode = MODES["python"]
        return [model.compile_logp(mode=mode)(point), model.compile_dlogp(mode=mode)(point)]

    with fastpath.disabled():
        expected = evaluate()
    assert_same(evaluate(), expected)
