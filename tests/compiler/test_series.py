"""Polygamma functions, hyp2f1 and its gradient, in fused graphs."""

import mpmath
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special

from pytensor_fastpath.compiler.frontend import scalars
from pytensor_fastpath.compiler.ir.maths import hypergeometric
from tests.compiler.common import maths
from tests.fusion.common import check_fused, fused, left_to_stock
from tests.helpers import compiled

EDGES = [0, -0.0, -3, -2.25, -0.999, -1e-9, -40.3, 1e-160, 1e-9, 1e150, np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_polygamma_of_constant_orders(dtype, rng):
    x = pt.vector(dtype=dtype)
    fn = fused([x], [pt.tri_gamma(x), *(pt.polygamma(n, x) for n in (0, 2, 3))])
    assert not left_to_stock(fn)
    with np.errstate(all="ignore"):
        points = np.r_[np.exp(rng.normal(size=90) * 3), EDGES].astype(dtype)
        for n, got in zip((1, 0, 2, 3), fn(points), strict=True):
            expected = special.polygamma(n, points.astype("float64")).astype(got.dtype)
            np.testing.assert_allclose(got, expected, 1e-13 if dtype == "float64" else 1e-6)


def test_polygamma_of_any_order(rng):
    n, x = pt.lcol(), pt.dvector()
    points = np.r_[np.exp(rng.normal(size=30) * 2), -2.25, 0]
    check_fused({n: np.array([[-1, 0, 1, 2, 5, 12, 40]]).T, x: points}, [pt.polygamma(n, x)], 1e-9)


def test_trigamma_is_accurate(rng):
    points = np.r_[np.exp(rng.normal(size=60) * 4), -rng.uniform(0, 30, 10)]
    exact = [float(mpmath.polygamma(1, x)) for x in points]
    np.testing.assert_allclose(maths("trigamma", points), exact, rtol=2e-15)
    # A sum over the negative terms would never end.
    np.testing.assert_allclose(maths("trigamma", np.array([-1e15 - 0.5])), np.pi**2)


def test_hyp2f1(rng):
    a, b, c = np.exp(rng.normal(size=(3, 150)) * rng.choice([0.5, 2], 150))
    z = rng.uniform(-1, 1, 150)
    a[0], b[0], z[0] = 1e-20, 400, 0.5  # the first terms are negligible, and later ones are not
    got, by_scipy = maths("hyp2f1", a, b, c, z), special.hyp2f1(a, b, c, z)
    with mpmath.workprec(200):
        exact = np.array([float(mpmath.hyp2f1(*row)) for row in zip(a, b, c, z, strict=True)])
    assert (np.isclose(got, exact, rtol=1e-12, atol=0) | (got == by_scipy)).all()
    assert np.isclose(got[0], exact[0], rtol=1e-12)


def test_hyp2f1_at_special_values():
    edges = [0, -2, 0.5, 1, 1e300, np.inf, np.nan]
    grids = np.meshgrid(edges[:4], [2.5, np.nan], edges, edges)
    points = [grid.ravel() for grid in grids]
    np.testing.assert_allclose(maths("hyp2f1", *points), special.hyp2f1(*points), rtol=1e-13)


@pytest.mark.parametrize("parameters", ["abc", "ac", "b"])
def test_the_gradient_of_hyp2f1(parameters, rng, monkeypatch):
    inputs = dict(zip("abcz", pt.dvectors("abcz"), strict=True))
    gradients = pytensor.grad(pt.hyp2f1(*inputs.values()).sum(), [inputs[x] for x in parameters])
    points = np.r_[rng.uniform(0.2, 4, (3, 20)), rng.uniform(-0.6, 0.9, (1, 20))]
    # A polynomial, negative parameters, no terms, and a series that diverges.
    points[:, :4] = np.transpose(
        [[-3, 2, 1.5, 4], [-1.5, 2, -0.5, 0.3], [1, 2, 3, 0], [1, 2, 3, 2]]
    )
    series, used = hypergeometric.derivatives, []
    monkeypatch.setattr(hypergeometric, "derivatives", lambda x: used.append(x) or series(x))
    got = compiled(list(inputs.values()), gradients, "numba")(*points)
    assert set(parameters) <= set("".join(used))
    monkeypatch.setattr(scalars, "_differentiated", lambda op: "")
    in_logarithms = fused(list(inputs.values()), gradients)(*points)
    np.testing.assert_allclose(got, in_logarithms, rtol=1e-10)
    for name, gradient in zip(parameters, got, strict=True):
        orders = [int(name == other) for other in "abcz"]
        exact = mpmath.diff(mpmath.hyp2f1, points[:, 5], orders)
        np.testing.assert_allclose(gradient[5], float(exact), rtol=1e-10)
