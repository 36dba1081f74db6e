"""The gradient through a Cholesky factor, and the solves with one."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.stats import multivariate_normal

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.gaussian.ops import TriangularSolve
from tests.gaussian.models import check_model, latent, marginal, positive
from tests.helpers import MODES, assert_same, check, compiled, fused_nodes, like, our_ops, reasons


def covariance(rng, n=21):
    root = rng.normal(size=(n, n + 3))
    return root @ root.T + np.eye(n)


def is_pulled_back(fn):
    solves = (node for node in fused_nodes(fn) if "SolveTriangular" in str(node.op))
    by_matrix = [node for node in solves if 1 not in node.outputs[0].type.shape[-2:]]
    return "FactorPullback" in our_ops(fn) and not [n for n in by_matrix if n.outputs[0].ndim > 1]


def has_dense_cotangent(fn):
    [node] = (n for n in fused_nodes(fn) if type(n.op).__name__ == "FactorPullback")
    return len(node.inputs) == 5


def test_a_normal_density_has_its_closed_form_gradient_at_any_size(any_backend, rng):
    K, y = pt.dmatrix(), pt.dvector()
    logp = pm.logp(pm.MvNormal.dist(pt.zeros_like(y), cov=K), y)
    fn = compiled([K, y], [logp, *pt.grad(logp, [K, y])], any_backend)
    assert is_pulled_back(fn)
    assert not has_dense_cotangent(fn)
    for n in (1, 2, 16, 17, 210):
        matrix, values = covariance(rng, n), rng.normal(size=n)
        inverse = np.linalg.inv(matrix)
        weights = inverse @ values
        whole = np.outer(weights, weights) - inverse
        expected = [
            multivariate_normal(cov=matrix).logpdf(values),
            np.tril(whole) - np.diag(whole.diagonal()) / 2,
            -weights,
        ]
        assert_same(fn(np.asfortranarray(matrix), values), expected, 1e-9)


USES = {
    "a draw": lambda L, B: pt.sin(L @ B[0]).sum(),
    "draws": lambda L, B: pt.sin(L @ B.T).sum(),
    "the transpose": lambda L, B: pt.sin(B @ L).sum() + pt.cos(L.T @ B[1]).sum(),
    "every entry": lambda L, B: pt.sin(L + B[0]).sum(),
    "a triangle": lambda L, B: (pt.tril(L * B[0], -1) ** 2).sum() + (pt.triu(L) ** 3).sum(),
    "the determinant": lambda L, B: pt.log(pt.diagonal(L)).sum(),
    "another diagonal": lambda L, B: pt.sin(pt.diagonal(L, -1)).sum(),
    "a corner's diagonal": lambda L, B: pt.sin(pt.diagonal(L[:5, :5])).sum(),
    "solves": lambda L, B: pt.sin(pt.linalg.solve_triangular(L, B.T, lower=True)).sum(),
    "a unit diagonal": lambda L, B: pt.sin(
        pt.linalg.solve_triangular(L / 9, B[0], lower=True, unit_diagonal=True)
    ).sum(),
    "the other triangle": lambda L, B: pt.linalg.solve_triangular(L, B[0], lower=False).sum(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("lower, static", [(True, True), (False, True), (True, False)])
def test_any_use_of_the_factor(use, lower, static, rng):
    matrix = covariance(rng) + np.triu(rng.normal(size=(21, 21)), 1) / 99
    values = {like(a, static): a for a in (matrix, rng.normal(size=(6, 21)))}
    K, B = values
    cost = USES[use](pt.linalg.cholesky(K, lower=lower), B)
    assert "FactorPullback" in our_ops(check(values, [cost, pt.grad(cost, K)]))


def test_kernels_take_a_dense_cotangent_and_many_solves(backend, rng):
    values = {like(a): a for a in (covariance(rng, 37), rng.normal(size=(6, 37)))}
    K, B = values
    factor = pt.linalg.cholesky(K)
    cost = USES["solves"](factor, B) + USES["every entry"](factor, B)
    assert has_dense_cotangent(check(values, [cost, pt.grad(cost, K)], backend))


def test_second_derivatives(rng):
    values = {like(a): a for a in (covariance(rng), rng.normal(size=(6, 21)))}
    K, B = values
    slope = pt.grad(USES["a draw"](pt.linalg.cholesky(K), B), K)
    check(values, [slope, *pt.grad((slope**2).sum(), [K, B])], rtol=1e-9)


def replicates(distribution, shape, **parameters):
    with pm.Model() as model:
        cov = np.cos(np.subtract.outer(*[np.arange(14.0) ** 2] * 2)) + pt.diag(
            positive("noise", shape=14)
        )
        y = np.random.default_rng(0).normal(size=(*shape, 14))
        name = "cov" if distribution is pm.MvNormal else "scale"
        distribution("y", mu=pm.Normal("mu", shape=14), observed=y, **{name: cov}, **parameters)
    return model


def matern():
    return positive("height") * pm.gp.cov.Matern52(2, ls=positive("ls", shape=2))


POINTS = np.random.default_rng(0).normal(size=(30, 2))
MODELS = {
    "marginal": lambda: marginal(POINTS, matern),
    "latent": lambda: latent(POINTS, matern),
    "centred": lambda: latent(POINTS, matern, reparameterize=False),
    "three replicates": lambda: replicates(pm.MvNormal, (3,)),
    "a table of replicates": lambda: replicates(pm.MvNormal, (5, 4)),
    "replicates that have statistics": lambda: replicates(pm.MvNormal, (600,)),
    "Student's t": lambda: replicates(pm.MvStudentT, (), nu=4),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    assert "FactorPullback" in our_ops(check_model(MODELS[name]()))


def test_explain():
    K = pt.dmatrix()
    assert "a sixth" in str(
        fastpath.explain(pt.grad(pt.linalg.cholesky(K).sum(), K), MODES["python"])
    )


def test_a_matrix_that_is_not_positive_definite_gives_nan(any_backend):
    K = pt.dmatrix()
    fn = compiled([K], pt.linalg.cholesky(K), any_backend)
    assert our_ops(fn) == {"Factorise"}
    assert np.isnan(np.diagonal(fn(np.eye(13) - 0.5))).all()
    assert fn(np.zeros((0, 0))).shape == (0, 0)


def test_wrong_shapes_raise(raising_backend):
    K, y = pt.dmatrix(), pt.dvector()
    solved = pt.linalg.solve_triangular(pt.linalg.cholesky(K), y, lower=True)
    fn = compiled([K, y], solved, raising_backend)
    with pytest.raises(ValueError, match="square"):
        fn(np.ones((3, 4)), np.ones(3))
    with pytest.raises(ValueError, match="shapes"):
        fn(np.eye(3), np.ones(4))


@pytest.mark.parametrize("backend", ["c", "numba"])
@pytest.mark.parametrize("scale", [1e-280, 1, 1e280])
def test_a_covariance_that_decays_to_nothing_keeps_its_factor(scale, backend):
    matrix = scale * (np.exp(-(np.subtract.outer(*[np.arange(40.0)] * 2) ** 2)) + np.eye(40))
    K = pt.dmatrix()
    assert_same(
        [compiled([K], pt.linalg.cholesky(K), backend)(matrix)], [np.linalg.cholesky(matrix)]
    )


@pytest.mark.parametrize(
    "dtype, shape, reason",
    [
        ("float32", (20, 20), "not float64"),
        ("float64", (3, 20, 20), "batch"),
        ("float64", (4, 4), ""),
    ],
)
def test_declines(dtype, shape, reason):
    K = pt.tensor(dtype=dtype, shape=shape)
    slope = pt.grad(pt.sin(pt.linalg.cholesky(K)).sum(), K)
    assert not our_ops(compiled([K], slope))
    assert reason in reasons(slope)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_solve_of_older_pickles(is_transposed, backend, rng):
    factor, rows = np.linalg.cholesky(covariance(rng)), rng.normal(size=(6, 21))
    U, B = pt.dmatrices("U", "B")
    fn = compiled([U, B], TriangularSolve(is_transposed)(U, B), backend)
    expected = np.linalg.solve(factor.T if is_transposed else factor, rows.T).T
    assert_same([fn(factor.T, rows)], [expected])


def test_an_ill_conditioned_factor_has_no_more_rounding_noise_than_in_stock(any_backend, rng):
    points, scale = np.sort(rng.uniform(0, 3, 40)), pt.dscalar()
    inducing = points[1::2]
    cross, own = (scale * np.exp(-((x[:, None] - inducing) ** 2) / 4) for x in (points, inducing))
    lower = pt.linalg.cholesky(own + 1e-6 * np.eye(20))
    weights = pt.linalg.solve_triangular(lower.T, 0.1 * rng.normal(size=20), lower=False)
    gradient = pt.grad(((cross @ weights - rng.normal(size=40)) ** 2).sum(), scale)

    def noise(fn):
        return np.ptp([float(fn(2 + k * 2.0**-51)) for k in range(30)])

    fn = compiled([scale], gradient, any_backend)
    assert "FactorPullback" in our_ops(fn)
    with fastpath.disabled():
        assert noise(fn) < 10 * noise(compiled([scale], gradient))
