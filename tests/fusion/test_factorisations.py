"""Matrices that go to LAPACK. `test_small_matrices.py` has those that are spelled out."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.translation import translated
from pytensor_fastpath.compiler.ir.operations import Invoke
from pytensor_fastpath.compiler.ir.tensors import placeholder, postorder
from tests.fusion.common import check_fused, check_native, fused, kernels, left_to_stock
from tests.helpers import assert_same, compiled, foreign_sort, like, literal, with_gradient

L = pt.linalg
[SLogDet], [Pivots] = compat.linalg_ops("SLogDet"), compat.linalg_ops("PivotToPermutations")


def dominant(rng, *shape):
    """Each triangle, mirrored, is another positive definite matrix."""
    return rng.uniform(-1, 1, (*shape, shape[-1])) + (shape[-1] + 1) * np.eye(shape[-1])


def solves(a, b, b_ndim=2):
    found = [L.solve(a[..., ::-1], b, b_ndim=b_ndim)]
    for lower in (True, False):
        options = {"lower": lower, "b_ndim": b_ndim}
        found += [L.solve(a, b, assume_a=kind, **options) for kind in ("pos", "sym")]
        found += [L.solve_triangular(a, b, unit_diagonal=lower, **options)]
        found += [L.cho_solve((a, lower), b, b_ndim=b_ndim)]
    return found


def factors(a):
    mixed = a[..., ::-1]  # it needs pivots
    slogdet = pt.blockwise.Blockwise(SLogDet())(mixed)
    found = L.cholesky(a), L.cholesky(a, lower=False), L.inv(mixed), L.det(mixed)
    return [*found, *L.lu_factor(mixed), *slogdet]


@pytest.mark.parametrize(
    ("shape", "dtype"), [((7,), "float64"), ((2, 3, 9), "float32"), ((0,), "float64")], ids=str
)
def test_factors(shape, dtype, rng):
    a = like(value := dominant(rng, *shape).astype(dtype))
    check_native({a: value}, factors(a))


@pytest.mark.parametrize(
    ("left", "right", "b_ndim", "dtype"),
    [
        ((7,), (7,), 1, "float64"),
        ((7,), (7, 5), 2, "float32"),
        ((7,), (50, 7), 1, "float64"),
        ((2, 1, 1, 8), (1, 3, 2, 8, 4), 2, "float64"),
        ((2, 1, 3), (5, 3, 2), 2, "float64"),
    ],
    ids=str,
)
def test_solves(left, right, b_ndim, dtype, rng):
    arrays = dominant(rng, *left).astype(dtype), rng.normal(size=right).astype(dtype)
    values = {like(x): x for x in arrays}
    check_native(values, solves(*values, b_ndim))


def test_open_lengths_and_layouts(rng):
    a, b = pt.matrix(), pt.matrix()
    fn = fused([a, b], [L.solve(a, b.T), L.solve_triangular(a, b.T), L.cholesky(a), L.det(a)])
    assert not left_to_stock(fn)
    for n, k, layout in [
        (50, 60, np.array),
        (60, 50, np.asfortranarray),
        (50, 1, lambda x: np.repeat(x[::-1], 2, 1)[::-1, ::2]),
        (2, 50, np.array),
    ]:
        x, y = layout(dominant(rng, n)), layout(rng.normal(size=(k, n)))
        solved = linalg.solve(x, y.T), linalg.solve_triangular(x, y.T)
        assert_same(fn(x, y), [*solved, np.linalg.cholesky(x), np.linalg.det(x)])
    for shapes in [((50, 51), (3, 50)), ((50, 50), (3, 51))]:
        with pytest.raises(ValueError):
            fn(*map(np.ones, shapes))


def test_a_shared_factor_takes_one_solve():
    a, b = pt.matrix(shape=(9, 9)), pt.tensor(shape=(100, 9, 2))
    args = [placeholder(x.type.shape, x.dtype) for x in (a, b)]
    calls = [
        x for x in postorder(translated([a, b], [L.solve(a, b)], args)) if isinstance(x.op, Invoke)
    ]
    assert {x.shape[0] for call in calls for x in call.args} == {1}


@pytest.mark.parametrize("n", [3, 7])
def test_a_failure_spoils_only_its_own_member(n, rng):
    value = dominant(rng, 2, n)
    value[0, 1] = value[0, :, 1] = 0
    a, sides = like(value), np.zeros((n, 2))
    outputs = [L.solve(a, sides, assume_a=kind) for kind in ("gen", "pos", "sym")]
    outputs += [L.solve_triangular(a, sides), L.cholesky(a), L.lu_factor(a)[0]]
    *spoiled, det, sign, log = fused([a], [*outputs, *factors(a)[3::3], factors(a)[-1]])(value)
    assert all(np.isnan(x[0]).all() and np.isfinite(x[1]).all() for x in spoiled)
    assert (det[0], sign[0], log[0]) == (0, 0, -np.inf)
    with pytest.raises(np.linalg.LinAlgError):
        fused([a], [L.inv(a)])(value)


def test_entries_that_are_not_finite(rng):
    a, b = pt.matrix(shape=(7, 7)), rng.normal(size=7)
    outputs = [L.cholesky(a), L.solve_triangular(a, b), L.det(a), *SLogDet()(a), L.solve(a, b)]
    fn, expected = fused([a], outputs), literal([a], outputs)
    for entry in (np.nan, np.inf):
        value = dominant(rng, 7)
        value[3, 3] = entry
        with np.errstate(all="ignore"):
            assert_same(fn(value)[:-1], expected(value)[:-1])
        assert_same(fn(value)[-1:], [np.linalg.solve(value, b)])


def test_a_determinant_does_not_overflow_on_its_way():
    a = like(value := np.diag([1e300, 1e300, -1e-300, 1e-300, 2, 3, 4]))
    assert_same(fused([a], [L.det(a)])(value), [np.array(-24.0)])


@pytest.mark.parametrize("n", [3, 9])
def test_pivots_are_read_as_indices(n, rng):
    pivots = like(value := rng.integers(-n, n, size=n, dtype="int32"))
    outputs = [Pivots(inverse=inverse)(pivots) for inverse in (True, False)]
    fn = check_native({pivots: value}, [*outputs, pt.argsort(outputs[0])])
    with pytest.raises(IndexError):
        fn(np.full(n, n, "int32"))


def test_pivots_from_an_earlier_kernel(rng):
    a = like(value := rng.normal(size=(7, 7)))
    found = L.lu_factor(a)
    order = Pivots(inverse=True)(found[1])
    outputs = [foreign_sort(a[0, order])[pt.argsort(order)]]
    fn = check_fused({a: value}, outputs, stock=["SortOp"])
    assert all(node.op.program(node).versions for node in kernels(fn))


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_a_gradient_is_one_kernel(backend, rng):
    arrays = dominant(rng, 2, 8), rng.normal(size=(2, 8, 3))
    a, b = inputs = list(map(like, arrays))
    outputs = with_gradient(L.solve(a, b) + L.solve_triangular(L.cholesky(a).mT, b), a, b)
    fn = compiled(inputs, outputs, backend)
    assert len(kernels(fn)) == 1 and not left_to_stock(fn)
    assert_same(fn(*arrays), literal(inputs, outputs)(*arrays))


def test_in_each_step_of_a_scan(rng):
    a = like(value := dominant(rng, 8))
    states = pytensor.scan(lambda x: x + L.inv(x), outputs_info=a, n_steps=5, return_updates=False)
    check_native({a: value}, [states])
