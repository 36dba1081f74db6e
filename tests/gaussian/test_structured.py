"""Sparse precisions and Kronecker covariances."""

from functools import reduce

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal

from tests.helpers import assert_same, compiled, like, literal, our_ops, reasons

PATH = np.eye(9, k=1) + np.eye(9, k=-1)
NEIGHBOURS = np.kron(PATH, np.eye(9)) + np.kron(np.eye(9), PATH)
DEGREES, IDENTITY = np.diag(NEIGHBOURS.sum(1)), np.eye(81)
STEPS = np.diff(IDENTITY, 2, axis=0)
PRECISIONS = {
    "Leroux": lambda a, w: w[0] * (a * (DEGREES - NEIGHBOURS) + (1 - a) * IDENTITY),
    "CAR": lambda a, w: (DEGREES - a * NEIGHBOURS) / w[0],
    "random walk": lambda a, w: a * (STEPS.T @ STEPS) + pt.diag(w),
    "scaled": lambda a, w: w[:, None] * (DEGREES - a * NEIGHBOURS) * w,
}


def density(precision):
    with pm.Model() as model:
        pm.MvNormal("y", np.zeros(81), tau=precision(pm.Flat("a"), pm.Flat("w", shape=81)))
    inputs, logp = model.value_vars, pm.pytensorf.rewrite_pregrad(model.logp())
    return inputs, [logp, *pt.grad(logp, inputs)]


@pytest.mark.parametrize("name", PRECISIONS)
def test_a_sparse_precision_is_factorised_sparsely(name, any_backend, rng):
    inputs, outputs = density(PRECISIONS[name])
    fn = compiled(inputs, outputs, any_backend)
    assert ("SelectedInverse" in our_ops(fn)) == (any_backend != "jax")
    values = 0.8, rng.uniform(1, 2, 81), rng.normal(size=81)
    assert_same(fn(*values), literal(inputs, outputs)(*values), 1e-9)


@pytest.mark.parametrize("mode", ["numba", "cvm"])
def test_a_precision_that_is_not_positive_definite(mode, rng):
    inputs, outputs = density(PRECISIONS["CAR"])
    compile_ = pm.pytensorf.compile  # which turns a failed check into -inf
    values = 1.5, np.ones(81), rng.normal(size=81)
    [got, *_] = compiled(inputs, outputs, mode, compile_)(*values)
    np.testing.assert_equal(got, compile_(inputs, outputs[0], mode="FAST_COMPILE")(*values))


def test_what_is_factorised_densely(rng):
    links = np.triu(rng.random((81, 81)) < 0.25, 1)
    _, outputs = density(lambda a, w: pt.diag(w) + a * (links + links.T))
    assert "its factor is not sparse" in reasons(outputs)
    inputs, outputs = density(lambda a, w: pt.diag(w) + a)
    assert "SelectedInverse" not in our_ops(compiled(inputs, outputs))
    a, y = pt.dscalar(), pt.vector(shape=(81,))
    draw = pt.linalg.cholesky(DEGREES - a * NEIGHBOURS) @ y
    assert "SelectedInverse" not in our_ops(compiled([a, y], [draw, pt.grad(draw.sum(), a)]))


@pytest.mark.parametrize("sizes, batch", [((12, 9), ()), ((3, 4, 5), (2,))])
def test_a_kronecker_density_with_nearly_equal_eigenvalues(sizes, batch, any_backend, rng):
    squares = [np.subtract.outer(x, x) ** 2 for x in (np.linspace(0, 1, n) for n in sizes)]
    y = rng.normal(size=(*batch, np.prod(sizes)))

    def exact(p):
        covariance = reduce(np.kron, [np.exp(-x / p[0]) for x in squares])
        noise = p[1] ** 2 * np.eye(len(covariance))
        return np.sum(multivariate_normal(cov=covariance + noise).logpdf(y - p[2]))

    p = like(point := np.array([2.0, 0.7, 0.3]))
    factors = [pt.exp(-x / p[0]) for x in squares]
    mean = pt.full(y.shape[-1], p[2])
    logp = pm.logp(pm.KroneckerNormal.dist(mean, covs=factors, sigma=p[1]), y).sum()
    value, gradient = compiled([p], [logp, pt.grad(logp, p)], any_backend)(point)
    assert value == pytest.approx(exact(point), 1e-10)
    np.testing.assert_allclose(gradient, approx_fprime(point, exact, 1e-6), 1e-4, 1e-4)
