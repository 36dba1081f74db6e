"""The filter gives what the dense factor gives, and is used wherever it applies."""

import tracemalloc

import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.gp import cov
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.series import costs
from pytensor_fastpath.rewrites.series.ops import SeriesOp
from tests.gaussian.models import as_sampled, check_model, latent, marginal, positive
from tests.helpers import (
    assert_same,
    check,
    compiled,
    largest_array,
    literal,
    ops_in,
    reasons,
)

N = 40
rng = np.random.default_rng(0)
SORTED = np.cumsum(rng.uniform(0.05, 0.5, N))
SHUFFLED = SORTED[rng.integers(N, size=N)]  # and some are repeated
SEEN = np.sin(np.arange(N))


@pytest.fixture(autouse=True)
def few_points_suffice(monkeypatch):
    monkeypatch.setattr(costs, "POINTS_PER_STATE", 4)
    monkeypatch.setattr(costs, "MIN_CONSTANT_POINTS", N)


def filters(fn):
    names = {type(getattr(op, "core_op", op)).__name__ for op in ops_in(fn)}
    return Scan.__name__ in names and not any("Factorise" in x or x == "Cholesky" for x in names)


def matern(ls=None):
    return positive("height") * cov.Matern32(1, positive("ls") if ls is None else ls)


def check_filtered(model, backend="numba", rtol=1e-9):
    fn = check_model(model, backend, rtol)
    assert filters(fn)
    return fn


KERNELS = {
    "exponential": lambda: cov.Exponential(1, ls_inv=positive("ls")) + cov.Constant(positive("c")),
    "1/2": lambda: positive("a") ** 2 * cov.Matern12(1, positive("ls", shape=1)),
    "fixed length": lambda: matern(1.7) + cov.WhiteNoise(0.2),
    "sum": lambda: positive("a") * (cov.Matern52(1, positive("years")) + 0.3 * matern()),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_marginal_at_shuffled_and_repeated_times(kernel):
    # At equal times, stock's gradient of a peaked kernel divides its rounding errors by 1e-6.
    rtol = 1e-7 if kernel in ("exponential", "1/2") else 1e-9
    fn = check_filtered(marginal(SHUFFLED[:, None], KERNELS[kernel]), rtol=rtol)
    assert largest_array(fn) < N * N


@pytest.mark.parametrize("backend", ["cvm", "jax"])
def test_other_backends(backend):
    check_filtered(marginal(SHUFFLED[:, None], matern), backend)


def test_python_keeps_the_dense_factor():
    x, value, outputs = as_sampled(marginal(SHUFFLED[:, None], KERNELS["1/2"]))
    dense = compiled([x], outputs)
    assert not filters(dense)
    assert_same(compiled([x], outputs, "numba")(value), dense(value), 1e-10)


@pytest.mark.parametrize("times", [SORTED, np.sort(SHUFFLED)[::-1]], ids=["rising", "falling"])
def test_latent(times):
    check_filtered(latent(times[:, None], matern))


def test_latent_of_several_outputs():
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=matern()).prior("f", SORTED[:, None], n_outputs=3)
        pm.Normal("y", f, observed=rng.normal(size=(3, N)))
    check_filtered(model)


def test_centred_latent_needs_no_order():
    check_filtered(latent(SHUFFLED[:, None], matern, reparameterize=False))


def test_student_t_of_several_series_with_uneven_noise():
    with pm.Model() as model:
        scale = matern()(SHUFFLED[:, None]) + pt.diag(positive("noise", shape=N) ** 2)
        seen = rng.normal(size=(2, 3, N))
        pm.MvStudentT("y", 2 + positive("nu"), mu=pm.Normal("mu"), scale=scale, observed=seen)
    check_filtered(model)


def test_conditional_and_prediction():
    def build():
        with pm.Model() as model:
            gp = pm.gp.Marginal(cov_func=matern())
            gp.marginal_likelihood("y", SHUFFLED[:, None], SEEN, sigma=0.3)
            gp.conditional("new", np.linspace(-1, 12, 5)[:, None])
        return model, gp

    model, gp = build()
    assert largest_array(check_model(model, "numba", 1e-9)) < N * N
    moments = [*gp._predict_at(SORTED[:3, None], diag=True, given={})]
    moments = model.replace_rvs_by_values(moments)
    fn = compiled(inputs := model.value_vars[:2], moments, "numba")
    assert filters(fn)
    assert_same(fn(0.1, 0.2), literal(inputs, moments)(0.1, 0.2), 1e-9)


def three_halves(lags, ls):
    return (1 + np.sqrt(3) * lags / ls) * pt.exp(-np.sqrt(3) * lags / ls)


TIMES = pt.constant(SHUFFLED)
LAGS = abs(SHUFFLED[:, None] - SHUFFLED)
BY_HAND = {
    "symbolic": lambda ls: three_halves(abs(TIMES[:, None] - TIMES), ls),
    "numpy differences": lambda ls: pt.exp(-pt.abs((SHUFFLED - SHUFFLED[:, None]) / ls) + ls),
    "numpy lags": lambda ls: (1 + LAGS / ls + LAGS**2 / (3 * ls**2)) * pt.exp(-2 * LAGS / (2 * ls)),
    "root": lambda ls: pt.exp(-pt.sqrt((TIMES[:, None] - TIMES) ** 2 + 0.0) * ls),
}


def log_density(matrix):
    factor = pt.linalg.cholesky(matrix)
    whitened = pt.linalg.solve_triangular(factor, SEEN, lower=True)
    return -whitened @ whitened / 2 - pt.log(factor.diagonal()).sum()


@pytest.mark.parametrize("spelling", BY_HAND)
def test_kernels_written_by_hand(spelling):
    with pm.Model() as model:
        matrix = BY_HAND[spelling](positive("ls")) + np.diag(np.linspace(0.1, 1, N))
        pm.Potential("y", log_density(matrix))
    check_filtered(model)


def test_a_plain_graph_is_one_kernel():
    ls = pt.dscalar()
    fn = check({ls: 0.7}, [log_density(BY_HAND["symbolic"](ls) + np.eye(N))], "numba")
    assert filters(fn) and len(fn.maker.fgraph.apply_nodes) == 1


def test_data_may_change_its_values_and_length():
    with pm.Model() as model:
        X, y = pm.Data("X", SORTED[:, None]), pm.Data("seen", SEEN)
        pm.gp.Marginal(cov_func=matern()).marginal_likelihood("y", X, y, sigma=positive("noise"))
    with fastpath.disabled():
        x, value, outputs = as_sampled(model)
        expected = literal([x], outputs)
    x, value, outputs = as_sampled(model)
    fn = compiled([x], outputs, "numba")
    assert filters(fn)
    for n in (N, 7, 1):
        pm.set_data({"X": SHUFFLED[:n, None], "seen": SEEN[:n]}, model)
        assert_same(fn(value), expected(value), 1e-9)
    pm.set_data({"X": SORTED[:5, None], "seen": SEEN}, model)
    with pytest.raises((ValueError, AssertionError)):
        fn(value)


def test_latent_of_data_follows_its_order():
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=matern()).prior("f", pm.Data("X", SORTED[:, None]), jitter=0.01)
        pm.Normal("y", f, observed=SEEN)
    fn = check_filtered(model)
    pm.set_data({"X": SHUFFLED[:, None]}, model)
    dense = check_model(model, "numba", 1e-9)
    assert not filters(dense)
    assert_same(fn(value := as_sampled(model)[1]), dense(value), 1e-9)
    assert "sort the times" in reasons(as_sampled(model)[2][:1])


def test_a_density_that_is_differentiated_as_it_stands():
    model = marginal(SHUFFLED[:, None], matern)
    assert filters(compiled(model.value_vars, pt.grad(model.logp(), model.value_vars), "numba"))


@pytest.mark.parametrize("most", [0, N])
def test_a_density_without_parameters_is_folded(most, monkeypatch):
    monkeypatch.setattr(costs, "MAX_FOLDED", most)
    logp = marginal(SHUFFLED[:, None], lambda: cov.Matern32(1, 3.0), lambda: 0.3).logp()
    assert_same(compiled([], [logp], "numba")(), literal([], [logp])(), 1e-9)


def test_whole_nanoseconds_keep_their_digits():
    times, ls = pt.constant(1_700_000_000 * 10**9 + 7 * np.arange(N)), pt.dscalar()
    density = log_density(pt.exp(-abs(times[:, None] - times) / ls) + np.eye(N))
    assert filters(check({ls: 20.0}, [density], "numba"))


def test_no_square_array_is_made_on_the_way_to_a_sample():
    times = np.arange(n := 20_000)[:, None] / 3
    tracemalloc.start()
    try:
        with pm.Model() as model:
            pm.gp.Latent(cov_func=matern()).prior("f", times, reparameterize=False)
        x, value, outputs = as_sampled(model)
        assert np.isfinite(compiled([x], outputs, "numba")(value)[1]).all()
        assert tracemalloc.get_traced_memory()[1] < n * n
    finally:
        tracemalloc.stop()


def test_second_derivatives():
    def hessian():
        x, value, [_, slope] = as_sampled(marginal(SHUFFLED[:, None], matern))
        return [x], [pt.grad(slope @ np.array([1.0, 2, 3]), x)], value

    with fastpath.disabled():
        *graph, value = hessian()
        expected = literal(*graph)(value)
    fn = compiled(*hessian()[:2], "numba")
    assert filters(fn)
    assert_same(fn(value), expected, 1e-9)


def test_gradient_by_repeated_times():
    times = pytensor.shared(SHUFFLED)
    density = log_density(pt.exp(-abs(times[:, None] - times)) + np.eye(N))
    got = compiled([], [pt.grad(rewrite_pregrad(density), times)], "numba")()
    assert_same(got, literal([], [pt.grad(density, times)])(), 1e-9)


def test_a_batch_of_parameters():
    x, value, [logp, _] = as_sampled(marginal(SHUFFLED[:, None], matern))
    batch, values = pt.dmatrix(shape=(2, 3)), np.stack([value, -value])
    got = compiled([batch], [vectorize_graph(logp, {x: batch})], "numba")(values)
    assert_same(got, [np.ravel([literal([x], [logp])(row) for row in values])], 1e-9)


def test_draws_have_the_covariance_in_the_order_given():
    matrix = cov.Matern32(1, 2.0)(SHUFFLED[:, None]) + 0.1 * pt.eye(N)
    fn = pm.compile([], pm.MvNormal.dist(SEEN, matrix, size=20_000), 0, "NUMBA")
    assert filters(fn)
    np.testing.assert_allclose(np.cov((drawn := fn()).T), literal([], [matrix])()[0], atol=0.05)
    np.testing.assert_allclose(drawn.mean(0), SEEN, atol=0.04)


def test_draws_of_an_indefinite_covariance_raise_on_c():
    matrix = (a := pt.dscalar()) * cov.Matern32(1, 1.0)(SORTED[:, None]) + 0.1 * pt.eye(N)
    fn = compiled([a], [pm.MvNormal.dist(np.zeros((2, 1, N)), matrix)], "cvm")
    assert filters(fn) and np.isfinite(fn(1.0)[0]).all() and fn(1.0)[0].shape == (2, 1, N)
    assert np.isnan(fn(np.nan)[0]).all()
    with pytest.raises(np.linalg.LinAlgError):
        fn(-1.0)


def test_an_indefinite_covariance_has_no_density():
    with pm.Model() as model:
        matrix = pm.Flat("a") * cov.Matern32(1, 1.0)(SORTED[:, None]) + 0.1 * pt.eye(N)
        pm.MvNormal("y", 0, matrix, observed=SEEN)
    logp = model.compile_logp(mode="NUMBA")
    assert filters(logp.f)
    assert [logp({"a": a}) for a in (-1.0, np.nan)] == [-np.inf] * 2


def exact_density(times, ls, noise):
    with mpmath.workdps(60):
        matrix = mpmath.eye(N) * noise
        for i, j in np.ndindex(N, N):
            r = abs(mpmath.mpf(times[i]) - times[j]) / ls
            matrix[i, j] += (1 + r + r * r / 3) * mpmath.exp(-r)
        factor, whitened = mpmath.cholesky(matrix), []
        for i in range(N):
            whitened.append((SEEN[i] - mpmath.fdot(factor[i, :i], whitened)) / factor[i, i])
        logs = (mpmath.log(factor[i, i]) for i in range(N))
        return float(-mpmath.fdot(whitened, whitened) / 2 - mpmath.fsum(logs))


def test_extreme_times_and_lengths_keep_the_digits_of_the_dense_factor():
    times, ls = pytensor.shared(SORTED), pt.dscalar()
    r = abs(times[:, None] - times) / ls
    density = [log_density((1 + r + r**2 / 3) * pt.exp(-r) + 1e-6 * pt.eye(N))]
    fn, dense = compiled([ls], density, "numba"), literal([ls], density)
    assert filters(fn)
    adjacent = 1 + np.arange(N) * np.finfo(float).eps
    cases = [(1.7e9 + 60 * SHUFFLED, 60.0), (adjacent, 1.0), (adjacent, 1e-15)]
    for points, length in [*cases, *((SORTED, x) for x in (1e-9, 3.0, 1e3, 1e12))]:
        times.set_value(points)
        exact = exact_density(points, length, 1e-6)
        assert abs(fn(length)[0] / exact - 1) < max(4 * abs(dense(length)[0] / exact - 1), 1e-9)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda: cov.ExpQuad(1, positive("ls")), "exponential of a power"),
        (lambda: cov.Cosine(1, positive("l")) * matern(), "applies Cos"),
        (lambda: cov.Matern12(1, positive("l")) * matern(), "product of kernels"),
    ],
)
def test_other_kernels_are_explained(kernel, reason):
    assert reason in reasons([rewrite_pregrad(marginal(SORTED[:, None], kernel).logp())])


def test_what_declines():
    ls, noise, drawn = pt.dscalar(), np.eye(N), pt.dvector()
    lags, moved = abs(TIMES[:, None] - TIMES), TIMES + pt.exp(ls * TIMES)
    factor = pt.linalg.cholesky(pt.exp(-lags / ls) + noise)
    whitened = pt.linalg.solve_triangular(factor, drawn, lower=True)
    for outputs in (factor @ drawn, whitened, whitened.sum(), whitened @ SEEN, pt.trace(factor)):
        assert "not known to be sorted" in reasons([outputs])
    assert "whole factor is read" in reasons([factor @ factor])
    others = pt.exp(-abs(SORTED[:, None] - SORTED) / ls)
    for matrix, reason in [
        (pt.exp(-abs(moved[:, None] - moved)), "not data"),
        (pt.exp(-lags / ls) + pt.exp(-abs(pt.sqr(TIMES)[:, None] - pt.sqr(TIMES))), "applies Abs"),
        (pt.exp(-pt.sqrt(lags**2 + 1e-4)) * ls, "floor"),
        ((1 + 2 * (r := pt.sqrt(lags**2 + 1e-12))) * pt.exp(-r) * ls, "not a sum"),
        (lags * ls, "not a sum"),
        (sum(pt.exp(-k * lags * ls) for k in range(1, 11)), "more than 9 states"),
    ]:
        assert reason in reasons([log_density(matrix + noise)])
    for matrix in (pt.exp(-lags / ls) + others, pt.exp(-lags.astype("float32")) * ls):
        assert not filters(compiled([ls], [log_density(matrix + noise)], "numba"))


def test_few_points_keep_the_dense_factor(monkeypatch):
    monkeypatch.setattr(costs, "POINTS_PER_STATE", N // 2 + 1)
    for points in (SORTED[:, None], lambda: pm.Data("X", SORTED[:, None])):
        nodes = toposort([marginal(points, matern).logp()])
        assert not any(isinstance(node.op, SeriesOp) for node in nodes)


@pytest.mark.parametrize("least", [N, N + 1])
def test_a_small_constant_covariance_keeps_its_factor(least, monkeypatch):
    monkeypatch.setattr(costs, "MIN_CONSTANT_POINTS", least)
    fn = check_model(latent(SORTED[:, None], lambda: cov.Matern32(1, 2.0)), "numba", 1e-9)
    assert filters(fn) == (least == N)


@pytest.mark.parametrize(("most", "is_constant"), [(N, False), (N - 1, False), (N - 1, True)])
def test_many_short_series_keep_the_dense_factor_on_jax(most, is_constant, monkeypatch):
    monkeypatch.setattr(costs, "JAX_MAX_POINTS", most)
    with pm.Model() as model:
        kernel = cov.Matern32(1, 2.0) if is_constant else matern()
        f = pm.gp.Latent(cov_func=kernel).prior("f", SORTED[:, None], n_outputs=30)
        pm.Normal("y", f, observed=np.tile(SEEN, (30, 1)))
    assert filters(check_model(model, "jax", 1e-8)) == (most < N and not is_constant)
