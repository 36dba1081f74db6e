"""Formulas over pairs that are only reduced."""

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.sampling.jax import get_jaxified_graph

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from pytensor_fastpath.rewrites.pairwise.analysis import find_gaps
from tests.compiler import accuracy
from tests.helpers import (
    assert_same,
    check,
    compiled,
    largest_array,
    like,
    literal,
    our_ops,
    with_gradient,
)

N, M = 75, 90


def squared(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def operands(rng, d=3, static=True, dtype="float64"):
    arrays = [rng.normal(size=shape) for shape in ((N, d), (M, d), N, M)] + [np.array(1.5)]
    return {like(a.astype(dtype), static): a.astype(dtype) for a in arrays}


def kernel(x, y, a, b, s):
    return pt.exp(-squared(x, y) / (2 * s**2)) * a[:, None] + pt.sin(b) / (1 + squared(x, y))


REDUCTIONS = {
    "total": lambda k, a, b: k.sum(),
    "rows": lambda k, a, b: k.sum(1),
    "columns": lambda k, a, b: k.sum(0, keepdims=True),
    "mean": lambda k, a, b: k.mean(1),
    "times a vector": lambda k, a, b: k @ b,
    "a vector times": lambda k, a, b: a @ k,
    "transposed": lambda k, a, b: k.T @ a,
    "bilinear": lambda k, a, b: a @ k @ b,
    "einsum": lambda k, a, b: pt.einsum("i,ij->j", a, k),
    "logsumexp": lambda k, a, b: pt.logsumexp(k, axis=1),
    "logsumexp of all": lambda k, a, b: pt.logsumexp(k),
    "softmax": lambda k, a, b: pt.special.softmax(k, axis=1) @ b,
    "log_softmax": lambda k, a, b: (pt.special.log_softmax(k, axis=0) * k).mean(0),
    "normalised": lambda k, a, b: (k**2 / (k**2).sum(1, keepdims=True)) @ b,
    "min": lambda k, a, b: k.min(1),
    "max": lambda k, a, b: k.max(0),
    "max of all": lambda k, a, b: k.max(),
}


def check_linear(values, out, backend="python"):
    fn = check(values, with_gradient(out, *values), backend)
    assert "PairMap" in our_ops(fn)
    assert largest_array(fn) < N * M
    return fn


@pytest.mark.parametrize("name", REDUCTIONS)
def test_no_reduction_stores_the_pairs(name, rng):
    values = operands(rng)
    x, y, a, b, s = values
    check_linear(values, REDUCTIONS[name](kernel(*values), a, b) / 10)


@pytest.mark.parametrize(
    "name, d, dtype",
    [
        ("times a vector", 3, "float64"),
        ("logsumexp", 2, "float32"),
        ("min", 20, "float64"),
        ("max", 3, "float64"),
    ],
)
def test_kernels_agree_with_stock(name, d, dtype, backend, rng):
    values = operands(rng, d, static=d < 20, dtype=dtype)
    x, y, a, b, s = values
    check_linear(values, REDUCTIONS[name](kernel(*values), a, b), backend)


def passes(fn):
    return sum(type(node.op).__name__ == "PairMap" for node in fn.maker.fgraph.apply_nodes)


def test_value_and_gradient_share_a_pass(rng):
    values = operands(rng)
    x, y, a, b, s = values
    cost = pt.sqrt(pt.exp(-squared(x, y) / s).sum(1)).sum()
    assert passes(check(values, [cost, *pt.grad(cost, [x, s])])) == 1


UNARY = [
    *(pt.sin, pt.cos, pt.tan, pt.arcsin, pt.arccos, pt.arctan, pt.sinh, pt.cosh, pt.tanh),
    *(pt.arcsinh, pt.arccosh, pt.arctanh, pt.exp2, pt.expm1, pt.log2, pt.log10, pt.erf, pt.erfc),
    *(pt.floor, pt.ceil, pt.trunc, pt.round, pt.round_half_away_from_zero, pt.sign, pt.sqrt),
    *(pt.exp, pt.log, pt.log1p, pt.softplus, pt.sigmoid, pt.reciprocal, pt.isnan, pt.isinf),
    *(lambda z: pt.gamma(abs(z) + 1), lambda z: pt.gammaln(abs(z) + 1), lambda z: z % 0.75),
    *(lambda z: z**-3, lambda z: abs(z) ** 1.5, lambda z: abs(z) ** -0.5, lambda z: abs(z) ** 0.3),
    *(lambda z: pt.arctan2(z, 2), lambda z: pt.clip(z, -1, 1), lambda z: pt.maximum(z, 0.5)),
    *(lambda z: pt.minimum(0.5, z), lambda z: (z > 0) ^ (z <= 1), lambda z: ~(z >= 0) | (z < 2)),
]


def test_every_function_agrees_with_numpy(any_backend):
    points = np.array([-np.inf, -2.5, -1, -0.3, 0, 0.4, 0.5, 1, 1.5, 7, np.nan])
    a, b = pt.dvectors("a", "b")
    gap = a[:, None] - b
    outputs = [pt.exp(gap).sum()] + [f(gap).astype("float64").sum(1) for f in UNARY]
    fn = check({a: points, b: np.zeros(1)}, outputs, any_backend)
    assert passes(fn) == 1
    assert all(x.ndim < 2 for node in fn.maker.fgraph.apply_nodes for x in node.outputs)


def test_half_integer_powers_keep_their_digits(backend, rng):
    points, exponents = np.r_[-0.0, -np.inf, -2, rng.uniform(0.1, 9, 400)], (-15.5, -1.5, 2.5, 40.5)
    a, b = pt.dvectors("a", "b")
    fn = compiled([a, b], [((a[:, None] * b) ** p).sum(1) for p in exponents], backend)
    assert passes(fn) == 1
    for got, p in zip(fn(points, np.ones(1)), exponents, strict=True):
        errors = accuracy.ulp(np.asarray(got), *accuracy.exact_powers(points, p))
        assert errors.max() <= (4 if backend == "jax" else accuracy.HALVES_ULP)


def test_a_function_without_a_kernel_gets_its_matrix(rng):
    values = operands(rng)
    x, y, *_ = values
    out = pt.polygamma(2, 1 + squared(x, y)).sum()
    check(values, with_gradient(out / 1e4, x))
    assert "a matrix is stored for" in fastpath.explain(out).fired[0].message


TRIANGLE = np.array([[0.0, 0], [3, 4], [1, 0]])
MASKS = {
    "tril": lambda u, n: pt.tril(u, -1).sum(),
    "triu": lambda u, n: pt.triu(u, 1).sum(),
    "eye": lambda u, n: (u * (1 - pt.eye(n))).sum() / 2,
    "numpy": lambda u, n: (np.triu(np.ones((3, 3)), 1) * u).sum(),
    "where": lambda u, n: pt.where(pt.arange(n)[:, None] > pt.arange(n), u, 0).sum(),
    "where not": lambda u, n: pt.where(pt.eye(n, dtype="bool"), 0, u).sum() / 2,
    "indices": lambda u, n: u[np.triu_indices(3, 1)].sum(),
    "symbolic indices": lambda u, n: u[pt.tril_indices(n, -1)].sum(),
    "boolean index": lambda u, n: u[np.tri(3, k=-1, dtype=bool)].sum(),
}


def lennard_jones(x, mask):
    d = pt.sqrt(squared(x, x))
    return MASKS[mask](4 * (d**-12 - d**-6), x.shape[0])


def check_lennard_jones(mask, static, backend):
    x = like(TRIANGLE, static)
    energy = lennard_jones(x, mask)
    value, gradient = compiled([x], [energy, pt.grad(energy, x)], backend)(TRIANGLE)
    np.testing.assert_allclose(value, -0.000755921116)
    np.testing.assert_allclose(gradient[0], [23.9998157, -0.00024573], rtol=1e-4)


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("mask", MASKS)
def test_a_masked_diagonal_gives_no_nan(mask, static):
    check_lennard_jones(mask, static, "python")


@pytest.mark.parametrize("mask", ["tril", "indices"])
def test_masks_on_every_backend(mask, backend):
    check_lennard_jones(mask, True, backend)


def test_the_diagonal_adds_nothing_to_the_gradient_of_own_distances(any_backend):
    x = like(TRIANGLE)
    d = pt.sqrt(squared(x, x))
    potential, gradient = compiled(
        [x], [pt.tril(1 / d, -1).sum(), pt.grad(d.sum(), x)], any_backend
    )(TRIANGLE)
    np.testing.assert_allclose(potential, 1.4236068)
    np.testing.assert_allclose(gradient[0], [-3.2, -1.6])


def test_coincident_points_stay_nan():
    x = pt.dmatrix()
    gradient = compiled([x], pt.grad(pt.sqrt(squared(x, x)).sum(), x))(np.ones((2, 2)))
    assert np.isnan(gradient).all()


@pytest.mark.parametrize("d", [2, 9])
def test_masks_across_tiles(d, backend, rng):
    points, i, j = rng.normal(size=(300, d)), *np.triu_indices(300, 1)
    x, observed = like(points), rng.random(len(i))
    distance = pt.sqrt(squared(x, x) + 1e-3)
    outputs = [
        ((distance[i, j] - observed) ** 2).sum(),
        pt.tril(pt.exp(-distance), -9).sum(1),
        distance[i, j],
    ]
    fn = check(
        {x: points}, [*outputs, pt.grad(outputs[0] + pt.log1p(outputs[1]).sum(), x)], backend
    )
    assert backend == "jax" or d > 2 or largest_array(fn) < 300 * 300


@pytest.mark.slow("numba")
def test_masked_tiles_skip_their_features(backend, rng):
    points = rng.normal(size=(300, 9))
    x = like(points)
    check({x: points}, with_gradient(pt.triu(pt.exp(-squared(x, x)), 40).sum(), x), backend)


@pytest.mark.parametrize("mask", ["tril", "where", "eye"])
def test_jax_differentiates_masks_in_linear_memory(mask):
    x = pt.matrix(shape=(8000, 2))
    energy = get_jaxified_graph([x], [lennard_jones(x, mask)])
    gradient = jax.jit(jax.grad(lambda points: energy(points)[0]))
    points = np.r_[TRIANGLE, 1e4 * (1 + np.arange(2.0 * 7997).reshape(-1, 2))]
    program = gradient.lower(points).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8000 * 8000
    np.testing.assert_allclose(program(points)[0], [23.9998157, -0.00024573], rtol=1e-4)


def test_jax_differentiates_many_features(rng):
    points = rng.normal(size=(700, 40))
    x = like(points)
    total = pt.sqrt(squared(x, x)).sum()
    fn = get_jaxified_graph([x], [total])
    assert_same([jax.grad(lambda p: fn(p)[0])(points)], [compiled([x], pt.grad(total, x))(points)])


@pytest.mark.parametrize("times", ["symbolic", "constant", "numpy"])
def test_gaps_in_one_dimension(times, rng):
    t, decay = np.sort(rng.uniform(0, 100, N + M)), pt.dscalar()
    symbolic = like(t)
    own = {"symbolic": symbolic, "constant": pt.constant(t), "numpy": t}[times]
    gap = own[:, None] - own
    rates = pt.where(gap > 0, pt.exp(-decay * abs(gap)), 0).sum(1)
    fn = check({symbolic: t, decay: 0.5}, with_gradient(rates, decay))
    assert largest_array(fn) == len(t)


@pytest.mark.parametrize("kind", ["positive", "negative", "mixed", "whole", "unix"])
@pytest.mark.parametrize("absolute", [False, True])
def test_folded_gaps_are_recovered_to_the_last_bit_or_not_at_all(kind, absolute, rng):
    t = {
        "positive": rng.uniform(0, 9, 200),
        "negative": -rng.exponential(size=200),
        "mixed": rng.normal(size=200),
        "whole": rng.integers(50, size=200) * 1.0,
        "unix": 1.7e9 + rng.random(200),
    }[kind]
    matrix = abs(t[:, None] - t) if absolute else t[:, None] - t
    if (found := find_gaps(matrix)) is None:
        assert kind in ("mixed", "negative")  # neighbours of very different sizes lose digits
        return
    gaps = found[0][:, None] - found[1]
    np.testing.assert_array_equal(abs(gaps) if found[2] else gaps, matrix)
    matrix[50, 70] *= 1 + 1e-15
    matrix[50, 71] += 1e-9
    assert find_gaps(matrix) is None


def test_a_huge_mask_is_never_folded():
    with pm.Model() as model:
        x = pm.Normal("x", shape=(100_000, 2))
        pm.Potential("tril", -lennard_jones(x, "tril"))
        pm.Potential("eye", -lennard_jones(x, "eye"))
    assert [remark.rule for remark in fastpath.explain(model).fired] == ["fuse_pairs"]


@pytest.mark.slow("numba")
def test_integer_labels_are_compared_exactly(any_backend, rng):
    labels, t = 2**62 + rng.integers(3, size=N), rng.normal(size=N)
    group, x = like(labels), like(t)
    within = pt.eq(group[:, None], group) * pt.exp(-abs(x[:, None] - x))
    fn = check(
        {group: labels, x: t},
        [within.sum(1), (within > 0.5).sum(), (within > 0.99).any(0)],
        any_backend,
    )
    assert largest_array(fn) == N


@pytest.mark.slow("numba")
def test_a_float32_maximum_is_found_again_among_float64(backend, rng):
    values = operands(rng, dtype="float32")
    x, y, *_ = values
    cost = (squared(x, y).min(1) * rng.normal(size=N)).sum()
    fn, expected = (
        compile([x, y], [pt.grad(cost, x)])
        for compile in (lambda *a: compiled(*a, backend), literal)
    )
    assert_same(fn(values[x], values[y]), expected(values[x], values[y]))


@pytest.mark.slow("numba")
def test_long_float32_sums_keep_their_digits(backend):
    a, b = pt.fvectors("a", "b")
    terms = pt.exp(a[:, None] - b)
    totals = compiled([a, b], [terms.sum(0), terms.sum()], backend)(
        np.full(10**6, 0.1, "float32"), np.zeros(2, "float32")
    )
    np.testing.assert_allclose(np.r_[totals[0], totals[1] / 2], 1e6 * np.exp(0.1), rtol=2e-6)


def test_errors_survive(any_backend):
    a, b, w = pt.dvectors("a", "b", "w")
    fn = compiled([a, b, w], (pt.exp(a[:, None] - b) * w).max(1), any_backend)
    with pytest.raises(ValueError, match="columns differ"):
        fn(np.ones(2), np.ones(3), np.ones(4))
    with pytest.raises(ValueError, match="zero-size"):
        fn(np.ones(2), np.ones(0), np.ones(0))


@pytest.mark.parametrize(
    "function, shape, rule",
    [
        (pt.sqr, (500, 500), "fuse_loops"),
        (pt.sqr, (2000, 2000), "fuse_pairs"),
        (pt.exp, (100, 100), "fuse_loops"),
        (pt.exp, (500, 500), "fuse_pairs"),
        (lambda gap: pt.where(gap > 0, pt.tanh(gap), 0), (100, 100), "fuse_pairs"),
        (pt.exp, (10**5, 3), "fuse_loops"),
    ],
)
def test_few_pairs_without_features_join_the_rest_of_the_graph(function, shape, rule):
    a, b = (pt.vector(shape=(n,)) for n in shape)
    assert fastpath.explain(function(a[:, None] - b).sum(1), "NUMBA").fired[0].rule == rule


def test_cheap_stored_broadcasts_are_left_to_stock(rng):
    a, b = pt.dvectors("a", "b")
    assert not our_ops(compiled([a, b], a[:, None] * b + 1))


def test_a_cutoff_that_multiplies_does_not_hide_a_nan(raising_backend):
    x = pt.dmatrix()
    total = ((squared(x, x) < 1) * pt.exp(-squared(x, x))).sum()
    assert np.isnan(compiled([x], total, raising_backend)([[0.0], [np.nan]]))


def test_a_subnormal_divisor_is_not_inverted():
    a, b = pt.dvectors("a", "b")
    k = pt.exp(-((a[:, None] - b) ** 2))
    check(
        {a: np.array([26.9, 0]), b: np.zeros(2)},
        [((k / 2) / (k + k)).sum(), (1 / (k + k) > 1).sum()],
    )


def test_the_gradient_over_no_pairs_is_zero():
    a, b = pt.dvectors("a", "b")
    cost = pt.log(((a[:, None] - b) ** 2).sum(1)).sum()
    assert compiled([a, b], pt.grad(cost, a))(np.ones(2), np.ones(0)).tolist() == [0, 0]


def test_a_decomposition_of_a_kernel_matrix(rng):
    x = pt.dvector()
    check({x: rng.normal(size=5)}, [pt.linalg.eigh(pt.exp(-((x[:, None] - x) ** 2)))[0]])


def test_the_tanh_of_a_large_matrix(rng):
    value = rng.normal(size=(300, 300))
    x, small = like(value), pt.matrix(shape=(30, 30))
    assert our_ops(check({x: value}, with_gradient(pt.tanh(x), x))) == {"PairMap"}
    assert not our_ops(compiled([small], pt.tanh(small)))


@pytest.mark.parametrize("powers", [(-12, -6), (-3, -2), (-1, -5)])
def test_inverse_powers_of_distances(powers, rng):
    values = operands(rng)
    d = pt.sqrt(squared(*list(values)[:2]))
    outputs = with_gradient(
        (d ** powers[0] - d ** powers[1] + 1 / d).sum(1) * 1e-14, *list(values)[:2]
    )
    check(values, outputs)


def test_a_sum_over_features_that_is_the_same_in_every_column(backend, rng):
    values = {like(v := rng.normal(size=shape)): v for shape in ((70, 20), (70,), (90,))}
    x, a, b = values
    total = pt.sin((x[:, None] * (a[:, None] - b)[..., None]).sum(-1)).sum(0)
    assert "PairMap" in our_ops(check(values, [total], backend))


@pytest.mark.slow("numba")
def test_a_maximum_is_found_again_after_a_product_from_outside(backend, rng):
    values = {like(v := rng.normal(size=shape)): v for shape in ((33, 3), (70, 3), (70,), (33,))}
    x, y, offsets, scales = values
    d = ((x[:, None] - y) ** 2).sum(-1)
    most = (d / (2 + offsets**2) * scales[:, None] + offsets / 7).max(1)
    assert "PairMap" in our_ops(check(values, with_gradient(most, x, offsets), backend))


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.slow("numba", "jax")
def test_a_sum_over_features_that_varies_along_one_side_only(side, backend, rng):
    values = {like(v := rng.normal(size=shape)): v for shape in ((70, 20), (90, 20))}
    x, y = values
    both = x[:, None] + pt.zeros_like(y), pt.zeros_like(x)[:, None] + y
    formula = pt.sin((both[side] ** 2).sum(-1)) * ((x[:, None] - y) ** 2).sum(-1)
    assert "PairMap" in our_ops(check(values, with_gradient(formula.sum(0) / 999, x, y), backend))


@pytest.mark.skipif(not compat.LOGSUMEXP, reason="there it is plain arithmetic, which gives NaN")
@pytest.mark.parametrize("backend", ["python", "c", "jax"])
@pytest.mark.parametrize("infinity", [-np.inf, np.inf])
def test_gradient_of_logsumexp_at_an_infinite_maximum(backend, infinity, rng):
    x, y, a, _, _ = values = operands(rng)
    values[a][3] = infinity
    terms = a[:, None] - squared(x, y)
    # PyTensor 3.4 takes such a row for its maximum. The gradient on 3.3 is NaN.
    by_rows = pt.logsumexp(terms[3].set(0), axis=1)[3].set(terms[3].max())
    reference = literal(list(values), [by_rows, *pt.grad(by_rows.sum(), [x, y, a])])
    totals = pt.logsumexp(terms, axis=1)
    fn = compiled(list(values), [totals, *pt.grad(totals.sum(), [x, y, a])], backend)
    assert "PairMap" in our_ops(fn)
    assert_same(fn(*values.values()), reference(*values.values()))


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_a_side_that_turns_out_short(backend, rng):
    x, y = pt.dvectors("x", "y")
    pairs = pt.sin(x[:, None] * y) - (x[:, None] > y)
    cost = pt.logsumexp(pairs, axis=1).sum() + pairs.max(0).sum()
    outputs = [cost, *pt.grad(cost, [x, y])]
    fn, expected = compiled([x, y], outputs, backend), literal([x, y], outputs)
    assert "PairMap" in our_ops(fn)
    for lengths in ((300, 4), (3, 300), (1, 1), (5, 12), (300, 13)):
        values = [rng.normal(size=n) for n in lengths]
        assert_same(fn(*values), expected(*values))
