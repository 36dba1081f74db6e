"""Few rows of many features, where vectors run along the features."""

import pymc as pm
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from tests.helpers import MODES, assert_same, check, compiled, like, literal, our_ops

SHAPES = [
    (3, 4, 1100),
    (2, 300, 37),
    (300, 1, 16),
    (15, 15, 187),
    (30, 40, 17),
    (3, 3, 5),
    (0, 2, 20),
]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_sizes_unknown_at_compile_time(dtype, backend, rng):
    x, y, scales = inputs = pt.matrix(dtype=dtype), pt.matrix(dtype=dtype), pt.vector(dtype=dtype)
    gaps = (x[:, None] - y) * scales
    outputs = [(gaps**2).sum(-1), abs(gaps).max(-1)]
    if dtype == "float64" or backend == "c":
        outputs = [outputs[1], *pt.grad(pt.sqrt(1 + outputs[0]).sum(), inputs)]
    fn, reference = compiled(inputs, outputs, backend), literal(inputs, outputs)
    assert "PairMap" in our_ops(fn)
    for n, m, d in SHAPES[:2] if backend == "jax" else SHAPES:
        values = [rng.normal(size=shape).astype(dtype) for shape in ((n, d), (d, m), d)]
        values[1] = values[1].T
        assert_same(fn(*values), reference(*values))


def test_a_minimum_is_found_again(backend, rng):
    values = {like(v := rng.normal(size=shape)): v for shape in ((2, 300), (200, 300))}
    x, y = values
    cost = ((x[:, None] - y) ** 2).sum(-1).min(1).sum()
    assert "PairMap" in our_ops(check(values, [cost, *pt.grad(cost, [x, y])], backend))


def test_a_small_covariance_is_no_matrix_of_pairs(rng):
    with pm.Model() as model:
        root, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.MvNormal("y", pm.Normal("mean", shape=2), chol=root, observed=rng.random((40_000, 2)))
    assert "fuse_pairs" not in [r.rule for r in fastpath.explain(model, MODES["numba"]).fired]
