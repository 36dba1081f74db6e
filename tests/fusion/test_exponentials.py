"""Matrix exponentials, in vector lanes and through BLAS."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import mpmath
import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import linalg

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs, exponentials
from tests.fusion.common import check_native, fused, kernels, left_to_stock
from tests.helpers import assert_same, compiled, like, with_gradient

expm = pt.linalg.expm
needs_a_real_gradient = pytest.mark.skipif(
    compat.VERSION < (3,), reason="this PyTensor differentiates through complex eigenvalues"
)


@pytest.fixture(params=["lanes", "blas"])
def of_stack(request, monkeypatch):
    if request.param == "blas":
        monkeypatch.setattr(costs, "LARGEST_EXPONENTIAL", 0)
    stack = pt.tensor(dtype="float64", shape=(None, 4, 4))
    fn = fused([stack], [expm(stack)])
    return lambda matrices: fn(np.array(matrices))[0]


def hard_matrices(rng):
    def generator(spread):
        rates = np.exp(spread * rng.normal(size=(4, 4)))
        return rates - np.diag(rates.sum(1))

    turn, shift, units = linalg.qr(rng.normal(size=(4, 4)))[0], np.eye(4, k=1), 1e10 ** np.arange(4)
    return [
        *(size * rng.normal(size=(4, 4)) for size in (0, 1e-200, 1e-8, 0.1, 1, 10, 100)),
        *(size * generator(1) for size in (1e-6, 1, 1e3)),
        *(generator(6), np.triu(generator(8))),  # stiff
        *(1e4 * shift - 3 * np.eye(4), turn @ (10 * shift - np.eye(4)) @ turn.T),  # defective
        np.diag([1, -1, 2, 0.5]) + 1e17 * np.eye(4, k=3),  # its norm asks for needless squarings
        shift - np.diag([1e-9, 1, 50, 600]),
        1e3 * (shift - shift.T),
        units[:, None] * rng.normal(size=(4, 4)) / units,
        rng.normal(size=(4, 4)) - 100 * np.eye(4),
    ]


def test_each_entry_is_as_accurate_as_scipys(of_stack, rng):
    for a, got in zip(matrices := hard_matrices(rng), of_stack(matrices), strict=True):
        with mpmath.workdps(40):
            exact = np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), float)
        ours, scipys = (
            (abs(x - exact) / np.maximum(abs(exact), 1e-300)).max() for x in (got, linalg.expm(a))
        )
        assert ours <= max(10 * scipys, 3e-13)


def test_a_matrix_out_of_range_spoils_no_neighbour(of_stack, rng):
    matrices = rng.normal(size=(19, 4, 4))
    expected = of_stack(matrices)
    matrices[[0, 3, 18], 1, 2] = np.nan, np.inf, -np.inf
    matrices[5], matrices[6] = -1e300 * np.eye(4), 1e300
    got, others = of_stack(matrices), [1, 2, 4, *range(7, 18)]
    assert np.isnan(got[[0, 3, 18]]).all()
    assert not got[5].any()
    assert not np.isfinite(got[6]).any()
    np.testing.assert_array_equal(got[others], expected[others])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(((3, 1, 1), "float64"), ((2, 9, 3, 3), "float32"), ((60, 60), "float64")),
        *(((2, 20, 20), "float32"), ((0, 0), "float64")),
    ],
    ids=str,
)
def test_shapes_and_layouts(shape, dtype, rng):
    a = like(value := rng.normal(size=shape).astype(dtype), static=0 in shape)
    check_native({a: value}, [expm(a), expm(a.mT[..., ::-1])], 1e-4 if dtype == "float32" else None)


@pytest.mark.parametrize("norm", [1e-3, 0.049, 0.29, 0.77, 5, 100])
def test_each_degree_is_accurate_up_to_its_norm(norm):
    a, mean = pt.dmatrix(), np.full((20, 20), 1 / 20)  # all its powers are equal
    expected = np.eye(20) + np.expm1(norm) * mean
    [got] = fused([a], [expm(a)])(norm * mean)
    np.testing.assert_allclose(got, expected, rtol=2e-15 * max(1, norm))


@pytest.mark.parametrize("shape", [(5, 18, 18), (60, 60)], ids=str)
def test_the_far_end_of_a_chain_stays_possible(shape):
    n = shape[-1]
    a = like(value := np.broadcast_to(0.01 * (np.eye(n, k=1) - np.eye(n)), shape))
    assert (fused([a], [expm(a)])(value)[0][..., 0, :] > 0).all()


def test_a_large_diagonal_is_taken_entry_by_entry():
    a, rates = pt.dmatrix(), np.array([-np.inf, *np.linspace(-700, 700, 19)])
    np.testing.assert_allclose(
        fused([a], [expm(a)])(np.diag(rates))[0], np.diag(np.exp(rates)), 1e-15
    )


def test_an_empty_stack(of_stack):
    assert of_stack(np.zeros((0, 4, 4))).shape == (0, 4, 4)


def test_a_matrix_must_be_square():
    a = pt.dmatrix()
    with pytest.raises(np.linalg.LinAlgError, match="square"):
        fused([a], [expm(a)])(np.ones((2, 3)))


@needs_a_real_gradient
@pytest.mark.parametrize("shape", [(11, 4, 4), (4, 4), (20, 20)], ids=str)
def test_a_gradient_multiplies_blocks(shape, rng):
    a, weights = like(value := rng.normal(size=shape)), 1e9 * rng.normal(size=shape)
    fn = compiled([a], [pt.grad((expm(a) * weights).sum(), a)], "numba")
    with patch.object(exponentials, "call_on_stacks", wraps=exponentials.call_on_stacks) as calls:
        got = fn(value)
    assert not left_to_stock(fn)
    assert {call.args[2][0].shape[-1] for call in calls.call_args_list} == {shape[-1]}
    stacks = (x.reshape(-1, *shape[-2:]) for x in (value, weights))
    expected = [linalg.expm_frechet(x.T, w)[1] for x, w in zip(*stacks, strict=True)]
    assert_same(got, [np.reshape(expected, shape)], 1e-13)


def test_other_block_matrices_are_not_taken_for_a_derivative(rng):
    a, e = like(value := rng.normal(size=(2, 2))), pt.constant(rng.normal(size=(2, 2)))
    zero = pt.zeros((2, 2))
    layouts = [(a, e), (zero, a)], [(a, e), (e, a)], [(a, e), (zero, a.T)]
    matrices = (pt.join(0, *(pt.join(1, *row) for row in rows)) for rows in layouts)
    check_native({a: value}, list(map(expm, matrices)))


@needs_a_real_gradient
def test_a_second_derivative(rng):
    a = like(value := rng.normal(size=(2, 2)))
    check_native({a: value}, with_gradient(with_gradient(expm(a), a)[1], a))


def test_threads_share_a_kernel(rng):
    a = pt.tensor(dtype="float64", shape=(None, 4, 4))
    values, vectors = pt.linalg.svd(expm(a))[1:]
    [node] = kernels(fused([a], [values[..., None] * vectors]))

    def run(stack):
        node.op.perform(node, [stack], outputs := [[None]])
        return outputs[0][0]

    stacks = list(rng.normal(size=(12, 400, 4, 4)))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(run, stacks)), list(map(run, stacks)))
