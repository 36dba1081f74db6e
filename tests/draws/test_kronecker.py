"""A normal on a grid is drawn from the eigenvectors of its covariance's factors."""

from functools import reduce

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from pytensor_fastpath.rewrites.draws.kronecker import correlated
from tests.helpers import MODES, like, literal

pytestmark = pytest.mark.compiles


def covariance(rng, n):
    root = rng.normal(size=(n, n))
    return root @ root.T / n


def draw(factors, sigma=0.5, **options):
    mean = np.ones(int(np.prod([x.type.shape[0] or 12 for x in factors])))
    return pm.KroneckerNormal.dist(mean, covs=factors, sigma=sigma, **options)


def is_by_factors(x):
    return any("Kronecker" in remark.message for remark in fastpath.explain(x, MODES["cvm"]).fired)


@pytest.mark.parametrize("sides", [(5, 3), (2, 4, 3)])
def test_the_root_gives_the_covariance(rng, sides):
    factors, n = [covariance(rng, n) for n in sides], np.prod(sides)
    root = correlated(pt.eye(n), list(map(pt.constant, factors)), pt.constant(0.25))
    rows = literal([], root)()
    expected = reduce(np.kron, factors) + 0.25 * np.eye(n)
    np.testing.assert_allclose(rows.T @ rows, expected, atol=1e-12)


@pytest.mark.parametrize("backend", ["numba", "cvm"])
def test_draws_have_their_law_and_bad_factors_fail_as_in_stock(rng, backend):
    a, b = covariance(rng, 13), covariance(rng, 10)
    inputs = [like(a), like(b)]
    x = draw(inputs, size=(2, 200))
    assert is_by_factors(x)
    fn = pm.compile(inputs, x, random_seed=1, mode=MODES[backend])
    root = np.linalg.cholesky(np.kron(a, b) + 0.25 * np.eye(130))
    white = np.linalg.solve(root, fn(a, b).reshape(400, 130).T - 1)
    assert white.mean() == pytest.approx(0, abs=0.02) and white.var() == pytest.approx(1, abs=0.03)
    assert np.isnan(fn(a * np.nan, b)).all()
    if backend == "numba" and compat.NUMBA_DRAWS_NAN:
        assert np.isnan(fn(-a, b)).all()
    else:
        with pytest.raises(np.linalg.LinAlgError):
            fn(-a, b)


@pytest.mark.parametrize(
    "sides, dtype",
    [((3, 4), "float64"), ((2, 100), "float64"), ((None, 12), "float64"), ((12, 12), "float32")],
)
def test_small_lopsided_open_and_single_factors_are_left(sides, dtype):
    assert not is_by_factors(draw([pt.tensor(shape=(n, n), dtype=dtype) for n in sides]))


def test_only_noise_of_one_variance_is_taken():
    product = pt.linalg.kron(pt.tensor(shape=(12, 12)), pt.tensor(shape=(12, 12)))

    def normal(noise):
        generator = pytensor.shared(np.random.default_rng(0))
        return pt.random.multivariate_normal(np.zeros(144), noise + product, rng=generator)

    assert is_by_factors(normal(pt.eye(144) * pt.dscalar()))
    assert not is_by_factors(normal(pt.eye(144) * pt.tensor(shape=(144,))))
    assert not is_by_factors(normal(pt.eye(144, k=1)))
