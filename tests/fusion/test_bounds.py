"""A formula of a variable meets the same formula of a constant exactly, at that constant."""

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from scipy import stats

from tests.helpers import assert_same, compiled, fused_nodes

BOUNDS = np.linspace(0.1, 3, 40)
backends = pytest.mark.parametrize("mode", ["numba", "cvm"])


def has_fired(fn):
    return any(isinstance(getattr(n.op, "scalar_op", None), ps.Switch) for n in fused_nodes(fn))


@backends
@pytest.mark.parametrize("law, exact", [(pm.Normal, stats.norm(0.3, 4)), (pm.LogNormal, None)])
def test_a_truncated_cdf_at_its_bound(law, exact, mode):
    x, mean = pt.dvector(), pt.dscalar()
    base = pm.CustomDist.dist(
        0.3 if exact else mean, 4.0, dist=lambda mu, sd, size: law.dist(mu, sd, size=size)
    )
    fn = compiled([x, mean], pm.logcdf(pm.Truncated.dist(base, lower=BOUNDS), x), mode)
    assert np.isneginf(fn(BOUNDS, 0.3)).all()
    cdf = (exact or stats.lognorm(4, scale=np.exp(0.3))).cdf
    expected = np.log((cdf(BOUNDS + 1) - cdf(BOUNDS)) / (1 - cdf(BOUNDS)))
    assert_same([fn(BOUNDS + 1, 0.3)], [expected], 1e-7)  # PyMC 5 takes sqrt(2) in float32


@backends
@pytest.mark.parametrize("f", [pt.erfc, pt.gammaln, lambda x: pt.tanh(x / 3) * 7 + 1])
def test_other_ways_to_meet(f, mode):
    x, bounds = pt.dvector(), pt.constant(BOUNDS)
    outputs = [
        pt.sqrt(2 * (f(bounds) - f(x))),
        pt.log(1 - f(x) / f(bounds)),
        f(x) >= f(bounds),
        f(bounds) < f(x),
    ]
    expected = [np.zeros(40), np.full(40, -np.inf), np.full(40, True), np.full(40, False)]
    assert_same(compiled([x], outputs, mode)(BOUNDS), expected)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "build, fires",
    [
        (lambda x, y, c: pt.log(pt.erfc(x) - pt.erfc(c)), True),
        (lambda x, y, c: pt.log(pt.erfc(x) - pt.erfc(y)), False),  # a kernel computes both
        (lambda x, y, c: pt.log(pt.erfc(x) - pt.tanh(c)), False),
        (lambda x, y, c: pt.log(3 * x - 3 * c), False),
        (lambda x, y, c: pt.exp(pt.erfc(x) - pt.erfc(c)), False),
    ],
)
def test_where_it_fires(build, fires):
    x, y = pt.dvectors(2)
    assert has_fired(compiled([x, y], build(x, y, pt.constant(BOUNDS)), "numba")) is fires


@backends
def test_formulas_that_differ_in_precision_or_in_the_sign_of_zero_stay_apart(mode):
    x, single = pt.dvector(), np.float32(0.5)
    outputs = [
        pt.log(abs(pt.exp(x) - pt.exp(pt.constant(single))))[0],
        (pt.arctan2(x, -1.0) < pt.arctan2(np.float64(0), -1.0))[1:],
    ]
    gap, is_less = compiled([x], outputs, mode)([0.5, -0.0, 0.0])
    assert np.isfinite(gap) and is_less.tolist() == [True, False]
