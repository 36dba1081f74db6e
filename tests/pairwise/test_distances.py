"""Distance matrices: their spellings, `sqdist`, products in disguise, and `pm.gp`."""

from unittest.mock import patch

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import pytensor_fastpath as fastpath
from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.schedule.tiled import schedule
from tests.helpers import (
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


def gaps(x, y):
    return x[:, None, :] - y[None, :, :]


SPELLINGS = {
    "power": lambda x, y, s: (gaps(x, y) ** 2).sum(-1),
    "sqr": lambda x, y, s: pt.sqr(gaps(x, y)).sum(2),
    "product": lambda x, y, s: (gaps(x, y) * gaps(x, y)).sum(-1),
    "root": lambda x, y, s: pt.sqrt((gaps(x, y) ** 2).sum(-1)),
    "einsum": lambda x, y, s: pt.einsum("ijk,ijk->ij", gaps(x, y), gaps(x, y)),
    "weighted einsum": lambda x, y, s: pt.einsum("...k,k->...", gaps(x, y) ** 2, s),
    "other order": lambda x, y, s: ((y[None] - x[:, None]) ** 2).sum(-1).T,
    "rows second": lambda x, y, s: ((x[None] - y[:, None]) ** 2).sum(-1),
    "features first": lambda x, y, s: ((x.T[:, :, None] - y.T[:, None, :]) ** 2).sum(0),
    "features between": lambda x, y, s: ((x[:, :, None] - y.T[None]) ** 2).sum(1),
    "scaled": lambda x, y, s: ((gaps(x, y) / s) ** 2).sum(-1),
    "weighted": lambda x, y, s: (gaps(x, y) ** 2 * s).sum(-1),
    "weighted by @": lambda x, y, s: gaps(x, y) ** 2 @ s,
    "one scale": lambda x, y, s: ((gaps(x, y) / s[0]) ** 2).sum(-1),
    "mean": lambda x, y, s: (gaps(x, y) ** 2).mean(-1),
    "keepdims": lambda x, y, s: (gaps(x, y) ** 2).sum(-1, keepdims=True),
    "manhattan": lambda x, y, s: abs(gaps(x, y)).sum(-1),
    "chebyshev": lambda x, y, s: abs(gaps(x, y)).max(-1),
    "periodic": lambda x, y, s: pt.sqr(pt.sin(gaps(x, y)) / s).sum(-1),
    "sqdist": lambda x, y, s: fastpath.sqdist(x * s, y),
}


def clouds(rng, n=37, m=70, d=9, static=True, dtype="float64"):
    arrays = rng.normal(size=(n, d)), rng.normal(size=(m, d)), rng.uniform(1, 2, d)
    return {like(a.astype(dtype), static): a.astype(dtype) for a in arrays}


def check_with_gradient(values, out, backend="python"):
    used = [x for x in values if x in pytensor.graph.traversal.ancestors([out])]
    fn = check(values, with_gradient(out, *used), backend)
    assert "PairMap" in our_ops(fn)
    assert most_axes(fn) == 2
    return fn


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_spelling_builds_three_axes_in_value_or_gradient(spelling, static, rng):
    values = clouds(rng, static=static)
    check_with_gradient(values, SPELLINGS[spelling](*values))


@pytest.mark.parametrize(
    "spelling, d, static, dtype",
    [
        ("root", 3, True, "float64"),
        ("scaled", 140, False, "float64"),
        ("chebyshev", 9, True, "float32"),
    ],
)
def test_kernels_agree_with_stock(spelling, d, static, dtype, backend, rng):
    values = clouds(rng, 139, 275, d, static, dtype)
    check_with_gradient(values, SPELLINGS[spelling](*values) / 50, backend)


def test_norm(rng):
    values = clouds(rng)
    x, y, _ = values
    assert most_axes(check(values, [pt.linalg.norm(gaps(x, y), axis=-1)])) == 2


def test_any_size_and_layout_matches_cdist(any_backend, rng):
    x, y = pt.dmatrices("x", "y")
    fn = compiled([x, y], [(gaps(x, y) ** 2).sum(-1), (gaps(x, x) ** 2).sum(-1)], any_backend)
    for n, m, d in [(0, 3, 2), (3, 0, 2), (2, 3, 0), (1, 1, 1), (9, 17, 3), (150, 300, 130)]:
        a, b = rng.normal(size=(d, n)).T, rng.normal(size=(m, 2 * d))[::-1, ::2]
        assert_same(fn(a, b), [cdist(a, b, "sqeuclidean"), cdist(a, a, "sqeuclidean")])


def test_a_set_against_itself_takes_half_the_work(rng):
    x = pt.dmatrix()
    [node] = compiled([x], (gaps(x, x) ** 2).sum(-1), "c").maker.fgraph.apply_nodes
    with patch.object(schedule, "emit") as emit:
        node.op.source(node).build(node.op.program(node).signature, host().machine)
    assert emit.call_args.args[1].is_symmetric


def test_extreme_coordinates(any_backend):
    x, y = pt.dmatrices("x", "y")
    fn = compiled([x, y], (gaps(x, y) ** 2).sum(-1), any_backend)
    assert fn([[1e200, 0]], [[1e200, 1]]) == 1
    assert np.isnan(fn([[np.inf, 0]], [[np.inf, 0]]))


def test_features_of_different_number_raise(any_backend):
    x, y = pt.dmatrices("x", "y")
    fn = compiled([x, y], (gaps(x, y) ** 2).sum(-1), any_backend)
    for features in (1, 4):
        with pytest.raises(ValueError, match="features differ"):
            fn(np.ones((2, 3)), np.ones((2, features)))


@pytest.mark.parametrize("dtype", ["complex128", "int8"])
def test_points_that_floats_cannot_stand_for_are_left_alone(dtype, rng):
    value = rng.integers(-100, 100, (40, 7)).astype(dtype)
    x = like(value)
    assert not our_ops(check({x: value}, [(gaps(x, x) ** 2).sum(-1)]))


def test_a_feature_axis_that_broadcasts(rng):
    values = {like(a): a for a in (rng.normal(size=(50, 1)), rng.normal(size=(60, 4)))}
    check(values, with_gradient((gaps(*values) ** 2).sum(-1), *values))


def test_declines_if_the_differences_are_needed_anyway(rng):
    values = clouds(rng)
    x, y, _ = values
    differences = gaps(x, y)
    outputs = [(differences**2).sum(-1), pt.sort(differences)]
    assert not our_ops(check(values, outputs))
    assert "needs it whole" in reasons(outputs)


def test_declines_a_few_pairs(rng):
    x, y, _ = clouds(rng, 5, 6, 2)
    assert "too few pairs" in reasons((gaps(x, y) ** 2).sum(-1))


def test_constant_distances_are_still_folded(rng):
    points, scale = pt.constant(rng.normal(size=(50, 8))), pt.dscalar()
    fn = compiled([scale], (gaps(points, points) ** 2).sum(-1) * scale)
    assert not our_ops(fn)


@pytest.mark.parametrize("folded_by", ["numpy", "pytensor"])
def test_constant_differences_with_learned_scales_are_not_stored(folded_by, rng):
    points = rng.uniform(1, 9, (50, 4))
    differences = gaps(*[points if folded_by == "numpy" else pt.constant(points)] * 2)
    scales = pt.vector(shape=(4,))
    fn = check_with_gradient({scales: np.arange(1.0, 5)}, ((differences / scales) ** 2).sum(-1))
    assert largest_array(fn) == 50 * 50


def test_squared_products_are_a_matrix_product_with_a_fallback(any_backend, rng):
    x, y = pt.fmatrices("x", "y")
    fn = compiled([x, y], ((x[:, None] * y[None]) ** 2).sum(-1), any_backend)
    assert our_ops(fn) == {"PowerProduct"}
    a, b = (rng.normal(size=(n, 20)).astype("float32") for n in (5, 7))
    assert_same([fn(a, b)], [a**2 @ (b**2).T])
    np.testing.assert_allclose(fn(np.float32([[1e20]]), np.float32([[1e-20]])), 1, rtol=1e-6)
    with pytest.raises(ValueError, match="features differ"):
        fn(a, b[:, :3])


@pytest.mark.parametrize("power", [1, 2, 3])
def test_products_and_their_gradients(power, rng):
    values = clouds(rng, d=20)
    x, y, s = values
    out = ((x[:, None] * y[None] * s) ** power).sum(-1) / 100
    assert most_axes(check(values, with_gradient(out, x, y, s))) == 2


def test_sqdist_needs_no_rewrites_for_any_derivative(any_backend, rng):
    values = clouds(rng, 4, 5, 3, static=False)
    x, y, _ = values

    def derivatives(distances):
        first = pt.grad(pt.sin(distances).sum(), [x, y])
        second = pt.grad((first[0] ** 2).sum(), [x, y])
        return [
            distances,
            *first,
            *second,
            pytensor.Rop(distances, x, x**2, use_op_rop_implementation=True),
        ]

    with fastpath.disabled():
        fn = compiled(list(values), derivatives(fastpath.sqdist(x, y)), any_backend)
    assert our_ops(fn) == {"PairPolynomial"}
    expected = literal(list(values), derivatives(pt.sqr(gaps(x, y)).sum(-1)))
    assert_same(fn(*values.values()), expected(*values.values()))


def test_sqdist_batches(any_backend, rng):
    a, b = rng.normal(size=(2, 4, 3)), rng.normal(size=(5, 3))
    x, y, single = like(a), like(b), like(a[0])
    outputs = [fastpath.sqdist(x, y), vectorize_graph(fastpath.sqdist(single, y), {single: x})]
    outputs.append(pt.grad(outputs[0].sum(), y))
    distances = np.stack([cdist(points, b, "sqeuclidean") for points in a])
    expected = [distances, distances, 2 * (8 * b - a.sum((0, 1)))]
    assert_same(compiled([x, y], outputs, any_backend)(a, b), expected)


@pytest.mark.parametrize(
    "x, y, error, message",
    [
        (pt.vector(), None, TypeError, "a row for each point"),
        (pt.zmatrix(), None, TypeError, "not complex128"),
        (np.ones((2, 3)), np.ones((2, 4)), ValueError, "3 features and y has 4"),
    ],
)
def test_sqdist_names_what_is_wrong(x, y, error, message):
    with pytest.raises(error, match=message):
        fastpath.sqdist(x, y)


def test_one_feature_does_not_broadcast_in_sqdist():
    y = pt.dmatrix()
    with pytest.raises((ValueError, AssertionError)):
        compiled([y], fastpath.sqdist(np.ones((2, 1)), y))(np.ones((2, 3)))


def test_gp_distances_keep_their_digits_in_float32(any_backend):
    x = pt.fmatrix()
    distances = pm.gp.cov.ExpQuad(1, ls=np.float32(1)).square_dist(x, None)
    assert compiled([x], distances, any_backend)(np.float32([[2000], [2000.25]]))[0, 1] == 0.0625


def test_gp_on_unix_times(backend, rng):
    seconds = 1.7e9 + np.sort(rng.uniform(0, 3600, 80))[:, None]
    with pm.Model() as model:
        kernel = pm.gp.cov.ExpQuad(1, ls=pm.Flat("ls"))
        pm.MvNormal("y", np.zeros(80), kernel(seconds) + 0.1 * np.eye(80), observed=np.ones(80))

    def expected(ls):
        covariance = np.exp(-0.5 * ((seconds - seconds.T) / ls) ** 2) + 0.1 * np.eye(80)
        return multivariate_normal(cov=covariance).logpdf(np.ones(80))

    logp = pm.pytensorf.rewrite_pregrad(model.logp())
    value, slope = compiled(model.value_vars, [logp, pt.grad(logp, model.value_vars[0])], backend)(
        60.0
    )
    np.testing.assert_allclose(value, expected(60), rtol=1e-7)
    np.testing.assert_allclose(slope, (expected(60.01) - expected(59.99)) / 0.02, rtol=1e-4)


def test_gp_on_constants_alone_is_exact_too():
    seconds = 1.7e9 + np.arange(0, 600.0, 7)[:, None]
    covariance = compiled([], pm.gp.cov.ExpQuad(1, ls=60)(seconds))()
    np.testing.assert_allclose(
        covariance, np.exp(-0.5 * ((seconds - seconds.T) / 60) ** 2), atol=1e-7
    )


def test_euclidean_dist_keeps_its_floor():
    x = pt.dmatrix()
    fn = compiled([x], pm.gp.cov.Matern32(1, ls=1).euclidean_dist(x, None))
    np.testing.assert_allclose(fn([[5.0]]), 1e-6)


def test_polarization_that_is_not_clipped_or_not_complete_is_left_alone():
    def fires(out):
        return "exact_distances" in [remark.rule for remark in fastpath.explain(out).fired]

    x, y = pt.dmatrices("x", "y")
    norms = pt.sqr(x).sum(1)[:, None] + pt.sqr(y).sum(1)[None]
    assert not fires(-2 * (x @ y.T) + norms)
    assert not fires(pt.clip(-3 * (x @ y.T) + norms, 0, np.inf))
    assert not fires(pt.clip(-2 * (y @ x.T) + norms, 0, np.inf))
    assert fires(pt.clip(-2 * (x @ y.T) + norms, 0, np.inf))


def test_a_sum_that_a_rule_makes_keeps_float32_on_jax(rng):
    values = {like(v := rng.normal(size=(n, 8)).astype("float32")): v for n in (5, 4)}
    assert not our_ops(check(values, [fastpath.sqdist(*values)], "jax"))
