"""Eigenvalues, SVD, QR, Schur, LU and bands. The literal graph calls SciPy, signs and all."""

from itertools import product

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.tensor.blockwise import Blockwise
from scipy import linalg

from pytensor_fastpath import compat
from tests.fusion.common import check_native, fused, left_to_stock, refusals
from tests.helpers import assert_same, compiled, like, literal, with_gradient

L, IS_OLD = pt.linalg, compat.VERSION < (3,)
[Factor] = compat.linalg_ops("LUFactorTridiagonal")
[Substitute] = compat.linalg_ops("SolveLUFactorTridiagonal")
needs_pytensor_3 = pytest.mark.skipif(IS_OLD, reason="`eigh` takes just one matrix")


def inputs(rng, *shapes, dtype="float64", static=True):
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    return {like(x, static): x for x in arrays}


@pytest.mark.parametrize("n", [1, 4, 70])
def test_eigenvalues_read_one_triangle(n, rng):
    [a] = values = inputs(rng, (n, n), static=False)
    upper = {"UPLO": "U"} if IS_OLD else {"lower": False, "driver": "evd"}
    outputs = [*L.eigh(a), *L.eigh(a, **upper), L.eigvalsh(a, pt.NoneConst if IS_OLD else None)]
    check_native(values, outputs, 1e-9)


@needs_pytensor_3
def test_generalised_eigenvalues_of_a_batch(rng):
    a, b = values = inputs(rng, (3, 1, 5, 5), (2, 5, 5))
    b = b + 9 * np.eye(5)
    check_native(values, [*L.eigh(a, b), L.eigvalsh(a, b, lower=False), *L.eigh(a)])
    assert np.isnan(fused(list(values), [L.eigvalsh(a, -b)])(*values.values())).all()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 5, 3), "float64"), ((3, 60), "float64"), ((1, 1), "float64"), ((4, 4), "float32")],
    ids=str,
)
def test_singular_values_and_qr(shape, dtype, rng):
    [a] = values = inputs(rng, shape, dtype=dtype)
    outputs = [*L.svd(a), *L.svd(a, full_matrices=False), L.svd(a, compute_uv=False), L.pinv(a)]
    outputs += [*L.qr(a), *L.qr(a, "economic"), L.qr(a, "r"), *L.qr(a, "economic", pivoting=True)]
    check_native(values, outputs)


def test_a_pseudo_inverse_drops_what_is_negligible():
    a = like(value := np.array([np.diag([2, -3, 1e-17]), np.zeros((3, 3))]))
    check_native({a: value}, [L.pinv(a), L.pinv(a, hermitian=True)])


def test_an_empty_matrix_keeps_its_square_factor():
    a = pt.dmatrix()
    assert_same(fused([a], L.svd(a))(np.ones((2, 0))), np.linalg.svd(np.ones((2, 0))))


@pytest.mark.parametrize("shape", [(9, 3), (3, 9), (60, 60)], ids=str)
def test_least_squares(shape, rng):
    a, b = values = inputs(rng, shape, (shape[0], 2), static=False)
    solution, residuals, *others = L.lstsq(a, b, 1e-10)
    outputs = [solution, *others]
    fn = check_native(values, outputs, 1e-9)
    low_rank = np.ones(shape), values[b]
    assert_same(fn(*low_rank), literal([a, b], outputs)(*low_rank))
    assert_same(fused([a, b], [residuals])(*low_rank), [np.zeros(0)])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_entry_that_is_not_finite_gives_nan(bad, rng):
    a = like(value := rng.normal(size=(2, 4, 4)))
    value[0, 2, 1] = bad
    batched = [*L.svd(a), L.pinv(a), *L.schur(a)]
    single = [*L.eigh(a[0]), L.lstsq(a[0], a[1], -1)[0]]
    for x in fused([a], batched)(value):
        assert np.isnan(x[0]).all()
        assert np.isfinite(x[1]).all()
    assert all(np.isnan(x).all() for x in fused([a], single)(value))


@pytest.mark.parametrize(("m", "n"), [(1, 1), (5, 3), (9, 9), (2, 60)])
def test_schur_and_sylvester(m, n, rng):
    a, b, c = values = inputs(rng, (2, m, m), (n, n), (2, m, n))
    solved = L.solve_sylvester(a, b, c), L.solve_continuous_lyapunov(b, pt.exp(b))
    check_native(values, [*L.schur(a), *solved], 1e-8)


def test_a_singular_lyapunov_equation_keeps_its_solution():
    a, q = like(rates := np.diag([0.0, -1])), like(noise := np.diag([0.0, 1]))
    fn = check_native({a: rates, q: noise}, [L.solve_continuous_lyapunov(a, q)])
    assert np.isnan(fn(rates + np.inf, noise)).all()


def test_lu_factors_may_be_singular(rng):
    [a] = values = inputs(rng, (3, 5, 5), static=False)
    values[a][1, :, 2] = 0
    check_native(values, [*L.lu(a), *L.lu(a, permute_l=True), *L.lu(a, p_indices=True)])


@pytest.mark.parametrize(("n", "left", "right"), [(2, (), ()), (7, (2, 1), (3,)), (60, (), (2,))])
def test_tridiagonal_and_banded_solves(n, left, right, rng):
    a, b = values = inputs(rng, (*left, n, n), (*right, n, 2))
    places = np.subtract.outer(np.arange(n), np.arange(n))
    matrices = [a, a * ((places <= 1) & (places >= -2)), a * (places == 0)]
    outputs = [L.solve(x, b, assume_a="banded") for x in matrices]
    check_native(values, [*outputs, L.solve(a, b, assume_a="tridiagonal")], 1e-8)


def test_a_singular_band_gives_nan():
    a, b = pt.dmatrix(), pt.ones(8)
    fn = fused([a], [L.solve(a, b, assume_a=kind) for kind in ("banded", "tridiagonal")])
    assert np.isnan(fn(np.diag(np.arange(8.0)))).all()


def test_tridiagonal_factors(rng):
    *diagonals, b = values = inputs(rng, (2, 5), (6,), (2, 5), (3, 1, 6, 6), static=False)
    factors = Blockwise(Factor())(*diagonals)
    options = product((1, 2), (False, True))
    b = pt.specify_broadcastable(b, 1)
    solved = [Blockwise(Substitute(n, t))(*factors, b[..., 0] if n == 1 else b) for n, t in options]
    check_native(values, [*factors, *solved])


def test_tridiagonal_pivots_stay_in_bounds():
    pivots, ones = pt.ivector(), [pt.ones(n) for n in (3, 4, 3, 2)]
    fn = fused([pivots], [Substitute(1, False)(*ones, pivots, ones[1])])
    assert_same(fn([10**9, -(10**9), 0, 7]), fn([2, 3, 4, 4]))


def test_block_diagonals(rng):
    a, b, c = values = inputs(rng, (3, 2, 60), (0, 2), (1, 1), static=False)
    check_native(values, [pt.exp(L.block_diag(a, b, c, np.arange(6).reshape(3, 2)))])


def test_a_tensor_inverse(rng):
    [a] = values = inputs(rng, (6, 2, 3), static=False)
    check_native(values, [L.tensorinv(a, 1)])


def test_what_stays_stocks():
    a = pt.dmatrix()
    assert "raw" in refusals([a], L.qr(a, "raw"))
    assert "sorts a Schur form" in refusals([a], L.schur(a, sort="lhp"))
    assert "only stock computes" in refusals(
        [a], L.lstsq(pt.specify_shape(a, (9, 2)), pt.ones((9, 1)), -1)
    )
    assert "other than matrices" in refusals([a], L.lstsq(a, a[0], -1)[:1])


def joined(*arrays):
    return pt.concatenate([x.ravel() for x in arrays])


GRADIENTS = {
    "eigh": lambda a: joined(*L.eigh(a)),
    "svd": lambda a: joined(*L.svd(a[:3], full_matrices=False)),
    "qr": lambda a: joined(*L.qr(a[:, :3], "economic"), *L.qr(a[:3])),
    "pinv": lambda a: L.pinv(a[:3]),
    "lu": lambda a: joined(*L.lu(a)[1:]),
    "lyapunov": lambda a: L.solve_discrete_lyapunov(a / 9, a @ a.T),
    "tridiagonal": lambda a: L.solve(a, a[0] ** 2, assume_a="tridiagonal"),
    "banded": lambda a: L.solve(pt.triu(a, -1), a[0] ** 2, assume_a="banded"),
    "block_diag": lambda a: L.block_diag(a, a[:2] ** 2),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_is_native(name, rng):
    [a] = values = inputs(rng, (5, 5))
    outputs = with_gradient(GRADIENTS[name](a), a)
    fn = compiled([a], outputs, "numba")
    assert not left_to_stock(fn)
    assert_same(fn(values[a]), literal([a], outputs)(values[a]), 1e-9)


def test_a_stationary_covariance_solves_its_equation(rng):
    a, q = values = inputs(rng, (6, 6), (6, 6))
    [got] = fused([a, q], [L.solve_discrete_lyapunov(a / 9, q)])(*values.values())
    assert_same([got], [linalg.solve_discrete_lyapunov(values[a] / 9, values[q])])
