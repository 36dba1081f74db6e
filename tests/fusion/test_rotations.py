"""Many small eigenproblems and SVDs run in lanes, but only where their vectors' signs cancel."""

from unittest.mock import patch

import numpy as np
import pytensor.tensor as pt
import pytest

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import signs
from tests.fusion.common import left_to_stock
from tests.helpers import assert_same, compiled, like, literal, with_gradient

L = pt.linalg
needs_pytensor_3 = pytest.mark.skipif(compat.VERSION < (3,), reason="`eigh` takes no batch")


def is_rotated(a, value, outputs, rtol=1e-10):
    """Also compares the results with LAPACK's."""
    fn = compiled([a], outputs, "numba")
    with patch.object(signs, "specialise", wraps=signs.specialise) as chosen:
        got = fn(value)
    assert not left_to_stock(fn)
    assert_same(got, literal([a], outputs)(value), rtol)
    return chosen.called


CANCELLING = {
    "values": lambda w, v: w,
    "matrix function": lambda w, v: (v * pt.exp(w)[..., None, :]) @ v.mT,
    "projections": lambda w, v: (v * np.arange(3.0)[:, None]).sum(-2) ** 2 * w,
}
TELLING = {
    "vectors": lambda w, v: v,
    "square root": lambda w, v: (v * w[..., None, :]).sum(-1),
    "square": lambda w, v: v @ v,
    "across vectors": lambda w, v: v.mT @ (v * np.arange(3.0)[:, None]),
    "across the batch": lambda w, v: v * v[::-1],
    "total of the batch": lambda w, v: v.sum(0) ** 2,
    "across regrouped batches": lambda w, v: v.reshape((9, 1, 3, 3)) * v.reshape((1, 9, 3, 3)),
    "shifted": lambda w, v: (v + 1) * v,
    "chosen by sign": lambda w, v: pt.where(v > 0, v, 0) * v,
    "off the diagonal": lambda w, v: v @ pt.where(pt.eye(3, k=1), w[..., None], 0) @ v.mT,
}


@needs_pytensor_3
@pytest.mark.parametrize("name", CANCELLING)
def test_signs_cancel_in_value_and_gradient(name, rng):
    a = like(value := rng.normal(size=(3, 7, 3, 3)))
    assert is_rotated(a, value, with_gradient(CANCELLING[name](*L.eigh(a)), a))


@needs_pytensor_3
@pytest.mark.parametrize("name", TELLING)
def test_signs_that_tell_are_lapacks(name, rng):
    a = like(value := rng.normal(size=(9, 3, 3)))
    assert not is_rotated(a, value, [TELLING[name](*L.eigh(a))])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 2), "float64"), ((8, 6), "float64"), ((2, 4), "float32")], ids=str
)
def test_singular_values_and_pseudo_inverses(shape, dtype, rng):
    a = like(value := rng.normal(size=(19, *shape)).astype(dtype))
    outputs = [L.pinv(a), L.svd(a * 2, compute_uv=False)]
    assert is_rotated(a, value, outputs, 1e-4 if dtype == "float32" else 1e-11)


def test_the_gradient_of_singular_values(rng):
    a = like(value := rng.normal(size=(9, 3, 2)))
    assert is_rotated(a, value, with_gradient(L.svd(a, compute_uv=False), a))


def test_what_is_not_worth_it_or_not_unique(rng):
    a = like(value := rng.normal(size=(9, 4, 2)))
    u = L.svd(a)[0]
    assert not is_rotated(a, value, [u**2, L.pinv(a[:2])])


@needs_pytensor_3
def test_lapack_takes_the_matrices_that_rounding_decides(rng):
    value = rng.normal(size=(10, 3, 3))
    value[:4] = np.zeros((3, 3)), np.ones((3, 3)), np.eye(3) + 1, np.diag([1, 1 + 1e-12, 2])
    value[4:6] *= np.reshape([1e-160, 1e160], (2, 1, 1))
    a = like(value)
    w, v = L.eigh(a, lower=False)
    fn = compiled([a], [w, v**2], "numba")
    for got, expected in zip(fn(value), literal([a], [w, v**2])(value), strict=True):
        np.testing.assert_array_equal(got[:6], expected[:6])
        assert not np.array_equal(got[6:], expected[6:])
        assert_same([got[6:]], [expected[6:]])
    value[6, 0, 1], value[7, 1, 1], value[8, 1, 0] = np.nan, np.inf, np.nan
    assert np.isnan(fn(value)[0]).any(1).nonzero()[0].tolist() == [6, 7]
