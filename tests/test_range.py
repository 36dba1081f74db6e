"""What stock keeps finite stays so, and a definite infinity stays that infinity."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.rewriting.utils import rewrite_graph

import pytensor_fastpath as fastpath
from tests.helpers import MODES, assert_same, compiled, like, our_ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

N = 300
COUNTS, TRIANGLE = np.arange(1.0, N + 1), np.tri(N)
LABELS = np.random.default_rng(0).integers(100, size=3000)
DUMMIES = np.eye(100)[LABELS]
CENTRED, MEANS = DUMMIES - DUMMIES.mean(0), (DUMMIES / DUMMIES.sum(0)).T
STRATA = TRIANGLE * (np.arange(N)[:, None] % 2 == np.arange(N) % 2)
GAPS = COUNTS[:, None] - COUNTS
BASIS = (np.linspace(1, 2, 20)[:, None] * 1e-3 ** np.minimum(np.arange(20), 1)).ravel()
BASIS = COUNTS[:, None] / N * BASIS / 20


def earlier(library):
    return library.arange(N)[:, None] >= library.arange(N)


def decaying(library, rate):
    return library.where(GAPS > 0, library.exp(-rate * GAPS), 0)


# From NumPy or PyTensor and a parameter s = 1, a matrix whose rows sum to about 1 at most.
MATRICES = {
    "running mean": lambda xp, s: TRIANGLE / COUNTS[:, None],
    "mean by stratum": lambda xp, s: STRATA / STRATA.sum(1, keepdims=True),
    "compared": lambda xp, s: earlier(xp) / (s * COUNTS)[:, None],
    "group means": lambda xp, s: MEANS,
    "labels": lambda xp, s: (xp.eye(100)[LABELS] / (s * DUMMIES.sum(0))).T,
    "centred": lambda xp, s: CENTRED.T / 64,
    "decay": lambda xp, s: decaying(xp, s / 100) * (s / 100),
    "lags": lambda xp, s: xp.where(GAPS > 0, 1 / (s + abs(GAPS)), 0) / (s * np.full((N, 1), 9)),
    "tensor product": lambda xp, s: BASIS,
}
SPELLINGS = {
    "dot": lambda matrix, x: pt.dot(matrix, x),
    "sum": lambda matrix, x: (matrix * x).sum(1),
    "gradient": lambda matrix, x: pt.grad(
        None, w := pt.zeros(matrix.shape[0]), known_grads={pt.dot(w, matrix): x}
    ),
}


def product_near_overflow(name, spelling, backend):
    dense = MATRICES[name](np, 1.0)
    values = np.random.default_rng(1).uniform(0.5, 1, dense.shape[1]) * 1e308
    s, x = pt.dscalar(), like(values)
    out = SPELLINGS[spelling](pt.as_tensor(MATRICES[name](pt, s)), x)
    expected = dense @ values
    assert np.isfinite(expected).all()
    assert_same([compiled([s, x], out, backend)(1.0, values)], [expected])
    return out


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", MATRICES)
def test_a_scale_after_a_sum_does_not_overflow(name, spelling):
    out = product_near_overflow(name, spelling, "python")
    assert fastpath.explain(out, MODES["python"]).fired


@pytest.mark.parametrize("name", ["running mean", "centred", "decay"])
@pytest.mark.slow("numba")
def test_nor_does_it_on_a_backend(name, backend):
    product_near_overflow(name, "dot", backend)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float64", 1e308), ("float64", 1e-305), ("float32", 3e38)]
)
def test_running_means_at_both_ends_of_the_range(dtype, size):
    matrix = (TRIANGLE / COUNTS[:, None]).astype(dtype)
    x = like(values := np.repeat([size, -size], N // 2).astype(dtype))
    fn = compiled([x], matrix @ x)
    assert our_ops(fn)
    assert_same([fn(values)], [matrix @ values])


def test_a_gradient_that_is_taken_after_the_rewrites_of_a_model():
    w, g = pt.dvector(), pt.dvector()
    out = rewrite_graph((pt.eye(100)[LABELS] / DUMMIES.sum(0)) @ w)
    fn = compiled([w, g], pt.grad(None, w, known_grads={out: g}))
    assert our_ops(fn)
    assert_same([fn(np.ones(100), np.full(3000, 1e308))], [np.full(100, 1e308)])


@pytest.mark.parametrize("backend", ["python", "numba"])
def test_a_gradient_through_columns_that_a_parameter_scales(backend):
    w, scale, g = pt.dvectors(3)
    out = rewrite_graph((pt.eye(100)[LABELS] * scale) @ w)
    fn = compiled([w, scale, g], pt.grad(None, [w, scale], known_grads={out: g}), backend)
    assert "ScatterAdd" in our_ops(fn)
    for size in (1e308, 1.0):
        small, large = np.full(100, 1e-3), np.full(3000, size)
        expected = (DUMMIES * small).T @ large
        assert_same(fn(small, 2 * small, large), [2 * expected, expected])


@pytest.mark.parametrize("static", [True, False])
def test_a_sum_over_pairs_that_overflows_before_its_factor(static, any_backend, rng):
    a, b = 1e3 * rng.normal(size=(70, 2)), 1e3 * rng.normal(size=(80, 2))
    x, y, shift = like(a, static), like(b, static), pt.dscalar()
    totals = pt.exp(shift - 1e-7 * ((x[:, None] - y) ** 2).sum(-1)).sum(1)
    fn = compiled([x, y, shift], [pt.grad(pt.log(totals).sum(), x)], any_backend)
    assert "RerunUnlessFinite" in our_ops(fn)
    weights = np.exp(-1e-7 * ((gaps := a[:, None] - b) ** 2).sum(-1, keepdims=True))
    for size in (0.0, 704.0):
        assert_same(fn(a, b, size), [-2e-7 * (weights * gaps).sum(1) / weights.sum(1)], 1e-9)


@pytest.mark.parametrize("matrix", [CENTRED, DUMMIES * np.linspace(0.1, 0.9, 100)])
def test_rows_still_collapse(matrix, rng):
    b, scale = like(np.ones(100)), like(np.ones(100))
    cost = ((rng.normal(size=3000) - (matrix * scale) @ b) ** 2).sum()
    outputs = [cost, *pt.grad(cost, [b, scale])]
    fired = fastpath.explain(outputs, MODES["python"]).fired
    assert "sufficient_statistics" in {remark.rule for remark in fired}


@pytest.mark.parametrize("name", ["dummies", "slopes", "mostly twos"])
def test_infinities_on_centred_columns(name, any_backend, rng):
    slopes = DUMMIES * rng.choice([-3, 1, 2], (3000, 1))
    matrix = {"dummies": CENTRED, "slopes": slopes - 0.25, "mostly twos": 2 - DUMMIES}[name]
    b, g = rng.normal(size=(100, 4)), rng.normal(size=(3000, 3))
    b[3, 1], b[3, 2], b[7, 2], b[3, 3], b[7, 3] = np.inf, np.inf, -np.inf, np.inf, np.nan
    g[5, 1], g[9, 2] = np.inf, -np.inf
    x, y = like(b), like(g)
    fn = compiled([x, y], [matrix @ x, matrix.T @ y], any_backend)
    assert our_ops(fn)
    for got, expected in zip(fn(b, g), [matrix @ b, matrix.T @ g], strict=True):
        got, is_definite = np.asarray(got), ~np.isnan(expected)
        assert_same([got[is_definite]], [expected[is_definite]])
        assert not np.isfinite(got[~is_definite]).any()


@pytest.mark.parametrize("shape", [(), (3,)])
def test_differences_over_a_subnormal_scale(shape, rng):
    differences_over_a_subnormal_scale(shape, "python", rng)


@pytest.mark.parametrize("backend", ["c", "numba"])  # XLA flushes subnormal numbers to zero
def test_differences_over_a_subnormal_scale_in_a_kernel(backend, rng):
    differences_over_a_subnormal_scale((3,), backend, rng)


def differences_over_a_subnormal_scale(shape, backend, rng):
    points, size = rng.normal(size=(70, 3)) * 1e-310, np.full(shape, 2e-310)
    x, given = like(points), like(size)

    def kernels(xp, x, scale):
        gaps = x[:, None] - x
        distances = ((gaps / scale) ** 2).sum(-1), (abs(gaps) / scale).sum(-1)
        return [xp.exp(-distance).sum(1) for distance in distances]

    fn = compiled([x, given], kernels(pt, x, given), backend)
    assert "PairMap" in our_ops(fn)
    assert_same(fn(points, size), kernels(np, points, size))


@pytest.mark.parametrize("backend", ["python", "c"])
@pytest.mark.parametrize("size", [1e-105, 1e-150, 1e-158])
def test_far_points_pass_no_gradient_to_a_tiny_scale(size, backend, rng):
    x, scales = pt.dmatrix(), pt.dvector()
    total = pt.exp(-(((x[:, None] - x) / scales) ** 2).sum(-1)).sum()
    fn = compiled([x, scales], [total, *pt.grad(total, [x, scales])], backend)
    assert "PairMap" in our_ops(fn)
    assert_same(fn(rng.normal(size=(6, 2)), [size, 1]), [6.0, np.zeros((6, 2)), np.zeros(2)])


def test_a_gradient_through_an_infinite_row_of_a_scan(any_backend):
    rows = np.array([[1, 2], [np.inf, 3], [4, 5]])
    X, w = pt.dmatrix(), pt.dvector()
    steps = pytensor.scan(
        lambda x: ((z := x * w) ** -1.5 + z**2.5).mean(), [X], return_updates=False
    )
    slopes = (-1.5 * rows**-2.5 + 2.5 * rows**1.5) * rows / 2
    fn = compiled([X, w], [pt.grad(steps.sum(), w)], any_backend)
    assert_same(fn(rows, np.ones(2)), [slopes.sum(0)])


@pytest.mark.parametrize("backend", ["python", "c"])
def test_a_gradient_through_an_infinite_coordinate(backend, rng):
    a, b = rng.normal(size=(70, 2)), rng.normal(size=(80, 2))
    a[1, 0] = np.inf
    x, y = like(a), like(b)
    gaps = x[:, None] - y
    cost = (gaps**2).sum(-1).min(0).sum() + pt.exp(-abs(gaps).sum(-1)).sum()
    cost += pt.sqrt(1 + (gaps**2).sum(-1)).sum() + ((x[:, :1] * y[:, 0]) ** 4).sum()
    outputs = [cost, *pt.grad(cost, [x, y])]
    with fastpath.disabled():
        stock = compiled([x, y], outputs)(a, b)
    for got, expected in zip(compiled([x, y], outputs, backend)(a, b), stock, strict=True):
        assert_same([got[~np.isnan(expected)]], [expected[~np.isnan(expected)]])
