"""A kernel is evaluated once per distinct distance, and on an even grid solved as Toeplitz."""

import jax
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.gp import cov
from pymc.sampling.jax import get_jaxified_graph

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.gaussian.labelling import labelled, triangle
from tests.gaussian.models import as_sampled, check_model, latent, marginal, positive
from tests.helpers import assert_same, check, compiled, literal, our_ops, reasons

GRID = np.linspace(3, 9, 70)[:, None]
WITH_GAPS = np.delete(GRID, [3, 4, 30, 51], axis=0)
LATTICE = np.indices((6, 7)).reshape(2, -1).T / 3
TOEPLITZ, LABELLED = {"FactoriseToeplitz", "ToeplitzPullback"}, {"Factorise", "SumByLabel"}

KERNELS = {
    "squared exponential": lambda: positive("a") * cov.ExpQuad(1, positive("ls")),
    "Matern 5/2": lambda: positive("a") ** 2 * cov.Matern52(1, positive("ls")),
    "Matern 3/2": lambda: cov.Matern32(1, ls_inv=positive("ls")),
    "Matern 1/2": lambda: cov.Matern12(1, positive("ls")) + cov.Constant(positive("c")),
    "periodic": lambda: cov.Periodic(1, positive("period"), positive("ls")),
    "rational": lambda: cov.RatQuad(1, positive("alpha"), positive("ls")),
    "cosine": lambda: cov.Cosine(1, positive("ls")) * cov.Exponential(1, positive("decay")),
    "white noise": lambda: cov.ExpQuad(1, 0.7) + cov.WhiteNoise(positive("white")),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_stationary_kernels_on_a_grid(kernel):
    assert our_ops(check_model(marginal(GRID, KERNELS[kernel]))) >= TOEPLITZ


@pytest.mark.parametrize("period", [1.0, 0.37, 40.0])
def test_a_fixed_period_on_a_grid(period):
    def kernel():
        return cov.Periodic(1, period, positive("ls")) * cov.Matern52(1, positive("decay"))

    assert our_ops(check_model(marginal(np.arange(200)[:, None] / 12, kernel))) >= TOEPLITZ


@pytest.mark.parametrize("points, ops", [(GRID, TOEPLITZ), (WITH_GAPS, LABELLED)])
def test_kernels_agree_with_stock(points, ops, backend):
    assert our_ops(check_model(latent(points, KERNELS["Matern 3/2"]), backend)) >= ops


def test_many_draws_on_a_grid(backend, rng):
    ls, lags = pt.dscalar(), abs(GRID - GRID.T)
    cost = pt.sin(pt.linalg.cholesky(pt.exp(-lags / ls)) @ rng.normal(size=(70, 9))).sum()
    assert our_ops(check({ls: 0.8}, [cost, pt.grad(cost, ls)], backend, 1e-9)) >= TOEPLITZ


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_lattice_with_one_lengthscale_or_two(shape):
    model = marginal(LATTICE, lambda: cov.Matern52(2, positive("ls", shape=shape)))
    assert our_ops(check_model(model)) >= LABELLED


def test_several_outputs_on_a_grid():
    def kernel():
        outputs = cov.Coregion(2, W=pm.Normal("W", shape=(3, 2)), kappa=np.ones(3), active_dims=[1])
        return cov.ExpQuad(2, positive("ls"), active_dims=[0]) * outputs

    points = np.indices((3, 20)).reshape(2, -1).T[:, ::-1] * 1.0
    assert our_ops(check_model(marginal(points, kernel))) >= LABELLED


def test_a_variance_for_each_point():
    with pm.Model() as model:
        K = cov.ExpQuad(1, positive("ls"))(GRID) + pt.diag(positive("noise", shape=70))
        pm.MvNormal("y", np.zeros(70), K, observed=np.sin(GRID[:, 0]))
    assert our_ops(check_model(model)) >= LABELLED


def test_data_counts_only_once_it_is_frozen():
    model = marginal(lambda: pm.Data("X", GRID), KERNELS["Matern 5/2"])
    assert not our_ops(check_model(model)) & {*TOEPLITZ, "SumByLabel"}
    assert our_ops(check_model(fastpath.freeze(model, everything=True))) >= TOEPLITZ


@pytest.mark.parametrize("kernel", ["periodic", "Matern 5/2"])
def test_explain_counts_the_entries_of_data_in_a_run(kernel):
    model = marginal(lambda: pm.Data("X", GRID), KERNELS[kernel])
    fired = {remark.rule: remark.message for remark in fastpath.explain(model).fired}
    assert "70 distinct entries" in fired["distinct_entries"]


def scattered(rng):
    points = rng.normal(size=20)
    return abs(points[:, None] - points)


LAGS = abs(np.arange(20.0)[:, None] - np.arange(20))
IRREGULAR = {
    "few of its distances repeat": lambda s, v, rng: pt.exp(-scattered(rng) / s),
    "its points may change": lambda s, v, rng: pt.exp(-abs(v[:, None] - v) / s),
    "made by": lambda s, v, rng: pt.exp(-LAGS / s) @ pt.exp(-LAGS / s),
}


@pytest.mark.parametrize("reason", IRREGULAR)
def test_declines(reason, rng):
    s, v = pt.dscalar(), pt.vector(shape=(20,))
    cost = pt.sin(pt.linalg.cholesky(IRREGULAR[reason](s, v, rng))).sum()
    outputs = [cost, pt.grad(cost, s)]
    fn = check({s: 0.7, v: rng.normal(size=20)}, outputs, rtol=1e-9)
    assert not our_ops(fn) & {*TOEPLITZ, "SumByLabel"}
    assert reason in reasons(outputs)


def test_declines_if_the_whole_gradient_is_wanted():
    s = pt.dscalar()
    K = pt.exp(-LAGS / s)
    outputs = pt.grad(pt.sin(pt.linalg.cholesky(K)).sum(), [s, K])
    check({s: 0.7}, outputs)
    assert "whole gradient" in reasons(outputs)


def test_a_kernel_that_jumps_tells_rounded_distances_apart():
    times, reach = 0.1 * np.arange(40), pt.dscalar()
    near = abs(times[:, None] - times) <= reach
    check({reach: 0.3}, [pt.linalg.cholesky(0.1 * near + np.eye(40))])


def test_distances_that_differ_by_more_than_rounding_stay_apart():
    points = np.arange(30.0)
    rows, columns = triangle(30)
    assert labelled([points[rows] - points[columns]], 30, True, 200).is_toeplitz
    points[7] += 1e-11
    assert not labelled([points[rows] - points[columns]], 30, True, 200).is_toeplitz


def test_a_sine_of_uneven_points_is_no_function_of_the_lag():
    points = np.arange(200) / 12
    points[70] += 1e-11
    rows, columns = triangle(200)
    sines = np.sin(np.pi * (points[rows] - points[columns]))
    assert not labelled([sines], 200, True, len(rows)).is_toeplitz


@pytest.mark.parametrize("lag", [1, 12])
def test_huge_distances_do_not_hide_the_differences_beside_them(lag):
    rows, columns = triangle(30)
    distances = np.where(rows - columns == lag, 1 + 1e-9 * rows, 1e300 * (rows != columns))
    assert not labelled([distances], 30, True, 200).is_toeplitz


def test_a_toeplitz_matrix_that_is_not_positive_definite_gives_nan(any_backend):
    a, b = pt.dscalars("a", "b")
    lags = abs(np.arange(70.0)[:, None] - np.arange(70))
    fn = compiled([a, b], pt.linalg.cholesky(a + b * np.minimum(lags, 2)), any_backend)
    assert "FactoriseToeplitz" in our_ops(fn)
    for values in [(1, 1), (0, 0), (-1, 0), (1, -0.6), (np.nan, 0)]:
        assert np.isnan(np.diagonal(fn(*values))).all()


def in_extended_precision(K, slope, y):
    """The log-density without its constant, and its derivative along `slope`."""
    n = len(y)
    both, logdet = np.c_[K, np.eye(n)].astype(np.longdouble), 0
    for j in range(n):
        logdet += np.log(pivot := both[j, j])
        both[j] /= pivot
        both -= np.outer(both[:, j] - np.eye(n)[j], both[j])
    inverse = both[:, n:]
    weights = inverse @ y
    return -(logdet + y @ weights) / 2, (weights @ slope @ weights - (inverse * slope).sum()) / 2


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")
def test_toeplitz_is_as_accurate_as_stock_on_nearly_singular_matrices(backend, rng):
    n, (ls, jitter), y = 120, pt.dscalars("ls", "jitter"), pt.vector(shape=(120,))
    squares = (np.arange(n)[:, None] - np.arange(n)) ** 2.0
    logp = pm.logp(pm.MvNormal.dist(np.zeros(n), pt.exp(-squares / ls) + jitter * np.eye(n)), y)
    outputs = [logp + n * np.log(2 * np.pi) / 2, pt.grad(logp, ls)]
    functions = [compiled([ls, jitter, y], outputs, backend), literal([ls, jitter, y], outputs)]
    assert our_ops(functions[0]) >= TOEPLITZ
    ratios = []
    for values in [(a, b) for a in (20.0, 300.0, 5e3, 1e5) for b in (1e-4, 1e-6, 1e-8, 1e-10)]:
        kernel = np.exp(-squares.astype(np.longdouble) / values[0])
        K = kernel + values[1] * np.eye(n)
        draw = np.linalg.cholesky(K.astype(float)) @ rng.normal(size=n)
        exact = in_extended_precision(K, kernel * squares / values[0] ** 2, draw)
        ours, stock = (abs(np.array(fn(*values, draw)) - exact) for fn in functions)
        ratios.append(ours / stock)
    assert (np.exp(np.log(ratios).mean(0)) < 3).all()


@pytest.mark.parametrize("points", [GRID, WITH_GAPS], ids=["even", "with gaps"])
def test_jax_differentiates_the_forward_graph(points):
    x, value, [logp, slope] = as_sampled(marginal(points, KERNELS["Matern 5/2"]))
    forward = get_jaxified_graph([x], [logp])
    got = jax.jit(jax.grad(lambda point: forward(point)[0]))(value)
    assert_same([got], literal([x], [slope])(value), 1e-8)
