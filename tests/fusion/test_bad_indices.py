"""On Numba, an index out of range raises only if it can change a result."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from tests.fusion.common import fused, kernels
from tests.helpers import assert_same, compiled, foreign_sort, literal

a, A = pt.vector("a", shape=(3,)), pt.matrix("A", shape=(3, 2))
i = pt.vector("i", shape=(60,), dtype="int64")
VALID = np.arange(60) % 3
PADDED = np.where(np.arange(60) % 7 == 5, 10**9, VALID)
KEPT = PADDED < 3
VALUES = np.array([0.5, 1.5, 2.5]), np.arange(6.0).reshape(3, 2) / 5


def last(step, *sequences):
    start = pt.zeros((), "float64")
    return pytensor.scan(step, list(sequences), [start], return_updates=False)[-1]


def with_prior(i, likelihood):
    return pt.where((i >= 0) & (i < 3), -1.0, -np.inf).sum() + likelihood


def through_stock(x):
    return foreign_sort(x)


HARMLESS = {
    "where": lambda i: (pt.where(KEPT, a[i], 0) ** 2).sum(),
    "where by the label": lambda i: pt.where(i < 3, pt.exp(a[i]), 0).sum(),
    "times a mask": lambda i: (KEPT * pt.sin(a[i])).sum(),
    "constant mask": lambda i: pt.exp(a[i])[KEPT].sum(),
    "slice": lambda i: pt.exp(a[i])[:5].cumsum().sum(),
    "rows": lambda i: (KEPT[:, None] * pt.tanh(A[i])).sum() + a.sum(),
    "product": lambda i: pt.tanh(KEPT.astype(float) @ A[i]).sum() + a.sum(),
    "overwritten": lambda i: (a[i][5::7].set(1) ** 2).sum(),
    "scatter of zeros": lambda i: (a[i].inc(KEPT * a[0]) ** 2).sum(),
    "scan": lambda i: last(lambda x, k, h: pt.where(k, pt.sin(h + x), h), a[i], pt.as_tensor(KEPT)),
    "sum in a scan": lambda i: last(lambda x, k, h: h + k * x, a[i], pt.as_tensor(KEPT)),
}
COUNTING = {
    "sum": lambda i: pt.exp(a[i]).sum(),
    "maximum": lambda i: a[i].max(),
    "comparison": lambda i: (a[i] > 100).any(),
    "condition": lambda i: pt.where(a[i] > 100, 1.0, 2.0),
    "another mask": lambda i: (np.roll(KEPT, 1) * a[i]).sum(),
    "index of an index": lambda i: A[(a[i] > 1).astype("int64")] + 1,
    "running sum": lambda i: a[i].cumsum()[6:7] + 1,
    "product": lambda i: np.ones(60) @ A[i] + 1,
    "gradient": lambda i: pt.grad(a[i].sum(), a),
    "store": lambda i: a[i].set(0),
    "scan": lambda i: last(lambda x, h: pt.sin(h + x), a[i]),
    "sum in a scan": lambda i: last(lambda x, h: h + x, a[i]),
    "through stock": lambda i: through_stock(a[i] + 1),
    "through stock and a kernel": lambda i: pt.exp(through_stock(a[i] + 1)).sum(),
}


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("name", HARMLESS)
def test_a_hidden_label_changes_nothing(name, is_constant):
    def outputs(labels):
        return [cost := HARMLESS[name](labels), pt.grad(cost, a)]

    fn = fused([a, A, i], outputs(pt.as_tensor(PADDED) if is_constant else i))
    reference = literal([a, A, i], outputs(i))
    stand_in = np.where(KEPT, PADDED, 0)
    if name == "where by the label":
        reference = literal([a, A, i], [cost := (KEPT * pt.exp(a[i])).sum(), pt.grad(cost, a)])
    assert_same(fn(*VALUES, PADDED), reference(*VALUES, stand_in))


@pytest.mark.parametrize("name", COUNTING)
def test_a_label_that_counts_raises(name):
    outputs = [COUNTING[name](i)]
    fn = fused([a, A, i], outputs)
    for bad in (3, -4, 2**62):
        with pytest.raises(IndexError, match="out of bounds"):
            fn(*VALUES, np.where(KEPT, VALID, bad))
    assert_same(fn(*VALUES, VALID), literal([a, A, i], outputs)(*VALUES, VALID))


@pytest.mark.parametrize("between", [lambda x: x, through_stock])
def test_a_prior_of_minus_infinity_decides_alone(between):
    logp = [with_prior(i, -(between(a[i] + 1) ** 2).sum())]
    fn = fused([a, i], logp)
    assert len(kernels(fn)) == 1 + (between is through_stock)
    assert fn(VALUES[0], PADDED) == [-np.inf]
    assert_same(fn(VALUES[0], VALID), literal([a, i], logp)(VALUES[0], VALID))


def test_what_stock_checks_still_raises():
    with pytest.raises(IndexError):
        fused([a, i], [with_prior(i, a[i[5]])])(VALUES[0], PADDED)
    with pytest.raises(IndexError):
        compiled([a, i], with_prior(i, a[i].sum()), "c")(VALUES[0], PADDED)


@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore:Numba will use object mode to run discrete_uniform")
@pytest.mark.parametrize("sampler", ["metropolis", "smc"])
def test_a_discrete_latent_as_an_index(sampler):
    options = {"chains": 1, "random_seed": 0, "progressbar": False}
    options |= {"compute_convergence_checks": False}
    with pytensor.config.change_flags(mode="NUMBA"), pm.Model():
        level = pt.as_tensor([-1.0, 0.0, 1.0])[pm.DiscreteUniform("z", 0, 2, shape=3)]
        pm.Normal("y", level, 0.4, observed=[-1.5, 0, 1.5])
        trace = (pm.sample_smc if sampler == "smc" else pm.sample)(300, cores=1, **options)
    np.testing.assert_allclose(trace.posterior["z"].mean(("chain", "draw")), [0, 1, 2], atol=0.2)
