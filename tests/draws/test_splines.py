"""The spline in the log-density of `pm.Interpolated`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.dist_math import SplineWrapper
from scipy import interpolate

from tests.fusion.common import check_fused, fused, refusals

pytestmark = pytest.mark.compiles

KNOTS = np.sort(np.random.default_rng(0).uniform(-3, 3, 60))
POINTS = np.r_[KNOTS, np.linspace(-4, 4, 41)]


def spline_op(count=60, **options):
    knots = KNOTS[:count]
    return SplineWrapper(interpolate.InterpolatedUnivariateSpline(knots, np.sin(knots), **options))


@pytest.mark.parametrize(
    "count, degree, ext", [(60, 1, "zeros"), (2, 1, "const"), (60, 3, "extrapolate")]
)
def test_a_spline_and_its_gradient_are_scipys(count, degree, ext):
    x = pt.dvector()
    y = spline_op(count, k=degree, ext=ext)(x)
    check_fused({x: POINTS}, [y, pytensor.grad(y.sum(), x)], rtol=1e-9)


@pytest.mark.parametrize(
    "value", [np.array(0.5), POINTS[:100].reshape(5, 20).T.astype("float32"), np.zeros(0)]
)
def test_a_spline_of_any_shape_and_dtype(value):
    x = pt.tensor(dtype=value.dtype.name, shape=[None] * value.ndim)
    check_fused({x: value}, [spline_op(k=1, ext="zeros")(x)])


def test_a_spline_raises_beyond_its_ends_if_it_is_told_to():
    x = pt.dvector()
    fn = check_fused({x: KNOTS}, [spline_op(k=1, ext="raise")(x)])
    with pytest.raises(ValueError, match="not in the domain"):
        fn(POINTS)


def test_a_log_density_at_and_beyond_its_ends():
    x, law = pt.dvector(), pm.Interpolated.dist(np.array([0.1, 0.4, 0.7]), np.array([0.0, 3, 0]))
    [got] = fused([x], [pm.logp(law, x)])([0.1, 0.7, -np.inf, 1e308, np.nan, 0.4])
    np.testing.assert_allclose(got, [*[-np.inf] * 4, np.nan, -np.log(0.3)])


def test_another_kind_of_spline_is_left_to_stock():
    x = pt.dvector()
    assert "kind of spline" in refusals(
        [x], [SplineWrapper(interpolate.CubicSpline(KNOTS, KNOTS))(x)]
    )
