"""Products of matrices that are too large to spell out and too small for BLAS."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from tests.fusion.common import check_fused, left_to_stock
from tests.helpers import assert_same, compiled, like, with_gradient


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "m, k, n",
    [
        *((6, 6, 6), (13, 13, 13), (53, 53, 53), (47, 17, 2), (2, 19, 47), (17, 23, 3)),
        *((29, 2, 17), (9, 48, 9)),
    ],
)
def test_any_widths_in_any_layout(m, k, n, dtype, rng):
    a, b = (rng.normal(size=shape).astype(dtype) for shape in ((m, k), (k, n)))
    x, y, u, w = inputs = [like(value) for value in (a, b, a.T, b.T)]
    products = [x @ y, u.T @ w.T, x[::-1] @ w.T[:, ::-1], pt.stack([x, 2 * x]) @ y]
    check_fused(dict(zip(inputs, (a, b, a.T.copy(), b.T.copy()), strict=True)), products)


def test_an_infinity_reaches_just_its_own_row(rng):
    a, b = rng.normal(size=(2, 13, 13))
    a[12, 3], b[0, 11] = np.inf, np.nan
    check_fused({(x := like(a)): a, (y := like(b)): b}, [x @ y])


@pytest.mark.parametrize("n", [13, 30, 53])
def test_a_constant_transition_in_a_scan(n, rng):
    transition = np.eye(n, k=-1)
    transition[0], transition[3] = -1 / n, 0
    start = like(values := rng.normal(size=(n, n)))
    states = pytensor.scan(
        lambda P: pt.tanh(transition @ P @ transition.T + P),
        outputs_info=[start],
        n_steps=4,
        return_updates=False,
    )
    check_fused({start: values}, with_gradient(states[-1], start))


@pytest.mark.parametrize("backend", ["cvm", "numba"])
@pytest.mark.parametrize(
    "dtype, largest",
    [
        ("bool", 1),
        ("int8", 127),
        ("int64", 99),
        ("int64", 10**7),
        ("int64", 2**62),
        ("uint64", 2**63),
    ],
)
def test_products_of_integers_are_exact(dtype, largest, backend, rng):
    a, b = pt.matrix(dtype=dtype), pt.matrix(dtype=dtype)
    fn = compiled([a, b], a @ b.T, backend)
    assert not left_to_stock(fn)
    for rows, inner, columns in [(50, 61, 70), (1, 300, 90), (3, 2, 2), (60, 0, 60)]:
        x, y = (
            rng.integers(largest, size=(n, inner), endpoint=True, dtype="uint64")
            for n in (rows, columns)
        )
        x, y = x.astype(dtype), np.asfortranarray(y.astype(dtype))
        x[::2] = -x[::2] if dtype[0] == "i" else x[::2] * (y[:1] > 0)
        assert_same([fn(x, y)], [x @ y.T])


@pytest.mark.compiles
def test_a_row_pitch_past_32_bits(rng):
    """The pages between the rows are never touched."""
    pitch, b = 2**31 + 8, rng.normal(size=(600, 60)).astype("float32")
    a = np.lib.stride_tricks.as_strided(np.zeros(pitch + 600, "float32"), (2, 600), (4 * pitch, 4))
    a[:] = rng.normal(size=a.shape)
    x, y = pt.fmatrices(2)
    assert_same([compiled([x, y], x @ y, "numba")(a, b)], [a.copy() @ b])
