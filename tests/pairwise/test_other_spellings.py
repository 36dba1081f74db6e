"""Differences that NumPy computed, `argmin`, `differences @ A`, and batches of sets."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy.spatial.distance import cdist

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.pairwise.differences import find_points
from tests.helpers import (
    MODES,
    assert_same,
    check,
    compiled,
    largest_array,
    like,
    literal,
    most_axes,
    our_ops,
    reasons,
    with_gradient,
)

N, M = 70, 80


def normals(rng, *shapes, static=True, dtype="float64"):
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    return {like(array, static): array for array in arrays}


POINTS = {
    "normal": lambda rng, n: rng.normal(size=(n, 3)),
    "skewed": lambda rng, n: np.exp(3 * rng.normal(size=(n, 3))),
    "far away": lambda rng, n: 1.7e9 + 1e3 * rng.random((n, 3)),
    "rounded": lambda rng, n: rng.normal(size=(n, 3)).round(1),
    "a grid": lambda rng, n: np.linspace(0, [1, 10, -3], n),
    "tiny": lambda rng, n: 1e-100 * rng.normal(size=(n, 3)),
}
FUNCTIONS = {None: np.positive, "abs": np.abs, "sqr": np.square}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("kind", POINTS)
def test_points_are_recovered_to_the_last_bit(kind, name, rng):
    for n, m in [(300, 40), (3, 200)]:
        array = FUNCTIONS[name](POINTS[kind](rng, n)[:, None] - POINTS[kind](rng, m))
        points, found = find_points(array)
        np.testing.assert_array_equal(FUNCTIONS[found](points.differences()), array)


@pytest.mark.parametrize("change", [1 + 1e-14, np.nan, np.inf])
def test_one_wrong_entry_is_noticed(change, rng):
    array = rng.normal(size=(N, 1, 3)) - rng.normal(size=(M, 3))
    array[50, 60, 2] *= change
    assert find_points(array) is None
    scales = pt.vector(shape=(3,))
    assert not our_ops(check({scales: np.ones(3)}, [((array / scales) ** 2).sum(-1)]))


@pytest.mark.parametrize(
    "name, backend",
    [(None, "c"), (None, "numba"), (None, "jax"), ("abs", "python"), ("sqr", "python")],
)
def test_differences_from_numpy_are_not_kept(name, backend, rng):
    array = FUNCTIONS[name](rng.normal(size=(N, 1, 3)) - rng.normal(size=(M, 3)))
    scales, weights = values = normals(rng, 3, M)
    out = pt.exp(-((array / (1 + scales**2)) ** 2).sum(-1)) @ weights
    largest = largest_array(check(values, with_gradient(out, *values), backend))
    assert (largest < N * M) == (backend != "jax")


def test_the_gradient_reads_the_same_points_as_the_value(rng):
    array = rng.normal(size=(N, 1, 3)) - rng.normal(size=(M, 3))
    [scales] = values = normals(rng, 3)
    fn = check(values, with_gradient(pt.exp(-((array / scales) ** 2).sum(-1)).sum(1), scales))
    assert sum(x.type.shape == (M, 3) for x in fn.maker.fgraph.variables) == 2  # high and low


def squared(x, y):
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_argmin_and_argmax_store_no_matrix(axis, dtype, rng):
    values = normals(rng, (250, 3), (270, 3), dtype=dtype)
    distances = pt.sqrt(squared(*values))
    outputs = [distances.argmin(axis), distances.T.argmax(axis, keepdims=True), distances.min(axis)]
    assert largest_array(check(values, outputs)) < 250 * 270


def test_argmin_takes_the_first_tie_or_nan(any_backend, rng):
    x, y = pt.dmatrices("x", "y")
    fn = compiled([x, y], squared(x, y).argmin(1), any_backend)
    assert ("Argmax" in str(fn.maker.fgraph.toposort())) == (any_backend == "jax")
    for n, m, d in [(1, 1, 1), (0, 4, 2), (150, 290, 3), (3, 40, 99), (90, 70, 19)]:
        for a, b in [(rng.normal(size=(k, d)).round(digits) for k in (n, m)) for digits in (0, 9)]:
            np.testing.assert_array_equal(fn(a, b), cdist(a, b, "sqeuclidean").argmin(1))
    assert list(fn([[0], [np.nan], [np.inf]], [[1], [0], [np.inf]])) == [1, 0, 2]
    assert list(fn([[np.inf]], [[1], [0]])) == [0]
    with pytest.raises(ValueError):
        fn(np.ones((2, 2)), np.ones((0, 2)))


def test_the_gradient_of_k_means(rng):
    points, centres = values = normals(rng, (3000, 3), (25, 3))
    residuals = points - centres[squared(points, centres).argmin(1)]
    assert largest_array(check(values, with_gradient(residuals, *values))) < 3000 * 25


def test_argmin_stays_for_few_pairs_or_a_stored_matrix(rng):
    def stays(values, matrix):
        return "Argmax" in str(check(values, [matrix.argmin(1)]).maker.fgraph.toposort())

    values = normals(rng, (N, 3), (M, 3))
    assert stays(values, squared(*values))
    x, y, penalties = values = normals(rng, (250, 3), (270, 3), (250, 270))
    assert stays(values, squared(x, y) + penalties)


TRANSFORMS = {
    "@": lambda d, A: ((d @ A) ** 2).sum(-1),
    "dot": lambda d, A: (pt.dot(d, A) ** 2).sum(-1),
    "einsum": lambda d, A: (pt.einsum("ijk,kl->ijl", d, A) ** 2).sum(-1),
    "quadratic form": lambda d, A: (d @ (A @ A.T) * d).sum(-1),
    "quadratic einsum": lambda d, A: pt.einsum("ijk,kl,ijl->ij", d, A @ A.T, d),
    "two layers": lambda d, A: abs(pt.tanh(d @ A) @ A.T).sum(-1),
    "on the left": lambda d, A: ((A.T @ d.mT) ** 2).sum(1),
}


def transformed(rng, name, features=3, **options):
    x, y, A = values = normals(rng, (N, features), (M, features), (features, 4), **options)
    out = pt.exp(-TRANSFORMS[name](x[:, None] - y, A) / 9).sum(1)
    return values, with_gradient(out, *values)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_differences_times_a_matrix(name, rng):
    assert largest_array(check(*transformed(rng, name))) < N * M


def test_kernels_multiply_differences_exactly(backend, rng):
    values, outputs = transformed(rng, "@")
    for points in list(values)[:2]:
        values[points] += 1e9
    assert (largest_array(check(values, outputs, backend)) < N * M) == (backend != "jax")


def test_a_matrix_of_the_wrong_height_raises():
    x, A = pt.matrix(shape=(None, 3)), pt.matrix()
    fn = compiled([x, A], (((x[:, None] - x) @ A) ** 2).sum(-1))
    assert most_axes(fn) == 2
    with pytest.raises((ValueError, AssertionError)):
        fn(np.ones((5, 3)), np.ones((4, 2)))


def test_a_product_stays_if_it_is_wide_or_needed_whole(rng):
    assert "needs it whole" in reasons(transformed(rng, "@", features=20)[1])
    x, y, A = values = normals(rng, (N, 3), (M, 3), (3, 4))
    assert not our_ops(check(values, [pt.sin((x[:, None] - y) @ A)]))


BATCHED = {
    "distances": lambda x, y, s: squared(x * s, y),
    "scaled": lambda x, y, s: (((x[:, :, None] - y[:, None]) / s) ** 2).sum(-1).sum(2),
    "total": lambda x, y, s: pt.exp(-squared(x, y) * s[0] ** 2).sum(),
    "one set for all": lambda x, y, s: pt.exp(-squared(x, y[0] * s)).mean(1),
    "over the batch": lambda x, y, s: pt.exp(-squared(x, y * s)).sum(0),
    "Chamfer": lambda x, y, s: squared(x, y * s).min(1).mean(1) + squared(x, y * s).min(2).mean(1),
    "two pairings": lambda x, y, s: (
        pt.exp(-squared(x, x)).mean((1, 2)) - pt.exp(-squared(x, y * s)).mean((1, 2))
    ),
    "then a product": lambda x, y, s: pt.exp(-squared(x, y * s)) @ y,
}


def batched(rng, name, **options):
    values = normals(rng, (5, N, 3), (5, M, 3), 3, **options)
    return values, with_gradient(BATCHED[name](*values), *values)


@pytest.mark.parametrize("name", BATCHED)
def test_a_batch_builds_no_fourth_axis(name, rng):
    assert most_axes(check(*batched(rng, name))) == 3


def test_kernels_run_for_each_set_of_a_batch(backend, rng):
    values, outputs = batched(rng, "total")
    assert largest_array(check(values, outputs, backend)) < N * M


def test_a_batch_of_any_length(any_backend, rng):
    x = pt.tensor(shape=(None, N, 3))
    outputs = with_gradient(pt.exp(-squared(x, x)).sum(2), x)
    fn, expected = compiled([x], outputs, any_backend), literal([x], outputs)
    assert most_axes(fn) == (3 if any_backend in ("numba", "jax") else 4)
    for length in (0, 1, 4):
        sets = rng.normal(size=(length, N, 3))
        assert_same(fn(sets), expected(sets))
    said = "for each set of a batch" if most_axes(fn) == 3 else "its length is unknown"
    assert said in str(fastpath.explain(outputs, MODES[any_backend]))


def test_a_batch_stays_if_its_sets_are_small_or_unknown_or_needed_whole(rng):
    assert "size of its sets is unknown" in reasons(batched(rng, "total", static=False)[1])
    values = normals(rng, (900, 4, 3), (900, 5, 3))
    assert not our_ops(check(values, [squared(*values)]))
    x, y = values = normals(rng, (5, N, 3), (5, M, 3))
    assert not our_ops(check(values, [squared(x, y), pt.sin(x[:, :, None] - y[:, None])]))


def test_an_exponent_that_stock_has_not_yet_folded_is_a_constant(rng):
    x, y = values = normals(rng, (700, 1), (600, 1))
    squares = ((x[:, None] - y) ** 2).sum(-1)
    fn = check(values, [(squares * squares).sum()], "c")
    [loop] = (node for node in fn.maker.fgraph.apply_nodes if "PairMap" in str(node.op))
    assert len(loop.inputs) == 2
