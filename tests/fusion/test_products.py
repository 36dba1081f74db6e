"""Products of matrices that are too large to spell out and too small for BLAS."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from tests.fusion.common import check_fused
from tests.helpers import like, with_gradient


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "m, k, n",
    [(6, 6, 6), (13, 13, 13), (47, 17, 2), (2, 19, 47), (17, 23, 3), (29, 2, 17), (9, 48, 9)],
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
