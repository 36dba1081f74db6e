import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath import compat
from tests.fusion.common import check_fused, fused, left_to_stock
from tests.helpers import assert_same, compiled, like, literal, with_gradient

L = pt.linalg


def gram(a):
    return a @ a.mT + pt.eye(a.type.shape[-1])


FORMULAS = {
    "solve": lambda a: L.solve(a, a.mT + 1),
    "solve for a vector": lambda a: L.solve(a, a[..., 0] + 1, b_ndim=1),
    "positive definite": lambda a: L.solve(gram(a), a, assume_a="pos"),
    "cho_solve": lambda a: L.cho_solve((L.cholesky(gram(a)), True), a),
    "upper cho_solve": lambda a: L.cho_solve((L.cholesky(gram(a)).mT, False), a),
    "inverse": L.inv,
    "determinant": L.det,
    "lu_factor": lambda a: L.lu_factor(a)[0] + L.lu_factor(a)[1][..., None],
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (20, 3, 3)], ids=str)
def test_agrees_with_lapack(name, shape, rng):
    a = like(value := rng.normal(size=shape))
    check_fused({a: value}, [FORMULAS[name](a)], 1e-9)


@pytest.mark.parametrize("inverse", [False, True])
def test_pivots_become_a_permutation(inverse):
    [op] = compat.linalg_ops("PivotToPermutations")
    pivots = like(value := np.array([2, 2, 3, 3], "int32"))
    check_fused({pivots: value}, [op(inverse=inverse)(pivots)])


@pytest.mark.parametrize("value", [[[0.0, 2], [3, 0]], [[1.0, 2], [2, 4]], [[0.0, 0], [0, 0]]])
def test_zero_pivots_and_singular_matrices(value):
    [slogdet] = compat.linalg_ops("SLogDet")
    a = like(value := np.array(value))
    check_fused({a: value}, [L.det(a), *slogdet()(a), L.solve(a, pt.eye(2) + a[0])])


def test_a_transposed_solve_by_lu_factors(rng):
    a = like(value := rng.normal(size=(4, 4)))
    check_fused({a: value}, [L.lu_solve(L.lu_factor(a), a[0] + 1, trans=True)], 1e-9)


def test_a_singular_matrix_has_no_inverse():
    a = pt.matrix(shape=(2, 2))
    with pytest.raises(np.linalg.LinAlgError):
        fused([a], [L.inv(a)])(np.ones((2, 2)))


@pytest.mark.parametrize(
    "solve",
    [lambda F, x: L.inv(F) @ x, L.solve, lambda F, x: L.solve(F, x, assume_a="pos")],
    ids=["inverse", "general", "positive definite"],
)
@pytest.mark.parametrize("backend", ["cvm", "numba"])
@pytest.mark.slow("numba")
def test_a_kalman_filter_of_two_series_is_one_kernel(solve, backend, rng):
    noise = like(value := np.array([0.3, 0.8]))

    def step(y, mean, cov):
        spread, error = cov + pt.eye(2), y - mean
        gain = solve(spread, cov).T
        cost = pt.log(L.det(spread)) + error @ solve(spread, error)
        return mean + gain @ error, cov - gain @ cov + pt.diag(noise), cost

    starts, series = [pt.zeros(2), pt.eye(2), None], pt.as_tensor(rng.normal(size=(12, 2)))
    costs = pytensor.scan(step, [series], starts, return_updates=False)[2]
    outputs = with_gradient(costs.sum(), noise)
    fn = compiled([noise], outputs, backend)
    assert not left_to_stock(fn)
    assert_same(fn(value), literal([noise], outputs)(value))


def test_an_infinite_variance_has_an_infinite_root():
    a = like(value := np.diag([4.0, np.inf]))
    assert_same(fused([a], [L.cholesky(a)])(value), [np.diag([2.0, np.inf])])
