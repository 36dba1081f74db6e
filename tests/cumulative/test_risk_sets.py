"""Risk sets within strata or with delayed entry, in a product or under a `logsumexp`."""

import operator

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import rewrite_pregrad
from scipy.special import logsumexp

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from pytensor_fastpath.rewrites.cumulative.chain_analysis import find_chains
from tests.helpers import (
    MODES,
    assert_same,
    check,
    compiled,
    largest_array,
    like,
    our_ops,
    reasons,
    with_gradient,
)

N = 600
_rng = np.random.default_rng(0)
TIMES, STRATA = _rng.exponential(size=N).round(2), _rng.integers(3, size=N)
ENTRY = TIMES * _rng.random(N) - 0.01
AT_RISK = TIMES[:, None] <= TIMES
MASKS = {
    "strata": AT_RISK & (STRATA[:, None] == STRATA),
    "delayed entry": AT_RISK & (TIMES[:, None] > ENTRY),
    "both": AT_RISK & (TIMES[:, None] > ENTRY) & (STRATA[:, None] == STRATA),
    "events only": (AT_RISK & (STRATA[:, None] == STRATA))[::2],
    "window": np.abs(TIMES[:, None] - TIMES) < 0.3,
    "others in the group": (STRATA[:, None] == STRATA) & ~np.eye(N, dtype=bool),
}
SPELLINGS = {
    "where": lambda mask, x: pt.logsumexp(pt.where(mask, x, -np.inf), axis=1),
    "where not": lambda mask, x: pt.logsumexp(pt.where(~mask, -np.inf, x), axis=1),
    "columns": lambda mask, x: pt.logsumexp(pt.where(mask.T, x[:, None], -np.inf), axis=0),
    "offsets": lambda mask, x: pt.logsumexp(x + np.where(mask, 0, -np.inf), axis=1),
    "by hand": lambda mask, x: pt.log(pt.exp(pt.where(mask, x, -np.inf)).sum(1)),
}


@pytest.mark.parametrize("name", MASKS)
def test_constant_masks(name, rng):
    x = pt.vector(shape=(N,))
    out = MASKS[name].astype(float) @ x
    fn = check({x: rng.normal(size=N)}, with_gradient(out, x))
    assert largest_array(fn) < 20 * N
    assert fastpath.explain(out, MODES["python"]).fired[0].rule == "interval_product"


@pytest.mark.parametrize("seed", range(20))
def test_chains_hold_each_entry_once(seed):
    rng = np.random.default_rng(seed)
    starts, times = rng.integers(20, size=30), rng.integers(25, size=40)[:, None]
    mask = (starts <= times) & (times < starts + rng.integers(12, size=30))
    plan, rebuilt = find_chains(mask), np.zeros(mask.shape, int)
    for row, targets in enumerate(plan.targets):
        for last in targets[targets >= 0]:
            first = np.flatnonzero(~plan.continues[: last + 1])[-1]
            np.add.at(rebuilt[row], plan.sources[first : last + 1], 1)
    np.testing.assert_array_equal(rebuilt, mask)


def test_a_term_that_has_left_the_risk_set_leaves_no_error(backend):
    x, values = pt.vector(shape=(N,)), np.ones(N)
    values[TIMES.argmax()] = 1e30
    [got] = compiled([x], [MASKS["both"].astype(float) @ x], backend)(values)
    np.testing.assert_allclose(got, MASKS["both"] @ values, rtol=1e-13)


def test_a_random_mask_is_left_alone(rng):
    x, mask = pt.vector(shape=(N,)), rng.random((N, N)) < 0.5
    outputs = [mask.astype(float) @ x, SPELLINGS["where"](mask, x)]
    assert "LinearRecurrence" not in our_ops(compiled([x], outputs))


@pytest.mark.parametrize("name", ["ge", "lt"])
def test_strata_that_may_change(name, any_backend, rng):
    a, b, s, r, x = inputs = [*pt.dvectors(2), *pt.lvectors(2), pt.dvector()]
    out = (getattr(pt, name)(a[:, None], b) & pt.eq(s[:, None], r)) @ x
    fn = compiled(inputs, [out, pt.grad((out**2).sum() / 2, x)], any_backend)
    assert "SortIntoChains" in our_ops(fn)
    for n, m in [(50, 70), (70, 3), (0, 4), (4, 0)][: 1 if any_backend == "jax" else None]:
        pool = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 2, 3]
        keys = [
            rng.choice(pool, n),
            rng.choice(pool, m),
            *(rng.integers(3, size=k) for k in (n, m)),
        ]
        mask = getattr(operator, name)(keys[0][:, None], keys[1]) & (keys[2][:, None] == keys[3])
        values = rng.normal(size=m)
        assert_same(fn(*keys, values), [mask @ values, mask.T @ (mask @ values)])


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize(
    "others",
    [
        lambda same, n: same * (1 - pt.eye(n)),
        lambda same, n: same & ~pt.eye(n, dtype="bool"),
        lambda same, n: same & pt.neq(pt.arange(n)[:, None], pt.arange(n)),
    ],
)
def test_the_others_in_a_group(others, static, rng):
    s, x = like(STRATA, static), like(TIMES, static)
    mask = others(pt.eq(s[:, None], s), N if static else s.shape[0])
    values = rng.normal(size=N)
    fn = check({s: STRATA, x: values}, with_gradient(mask @ x, x))
    assert "LinearRecurrence" in our_ops(fn) and largest_array(fn) < 10 * N
    values[0] = 1e30
    assert abs(fn(STRATA, values)[0][0]) < N


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["strata", "delayed entry"])
def test_logsumexp(spelling, name, rng):
    x = pt.vector(shape=(N,))
    out = SPELLINGS[spelling](MASKS[name], x)
    fn = check({x: rng.normal(size=N)}, with_gradient(out, x))
    assert "RunningMax" in our_ops(fn)
    if compat.LOGSUMEXP and spelling != "by hand":
        assert largest_array(fn) < 20 * N


@pytest.mark.parametrize("constant", [True, False])
def test_logsumexp_of_extreme_scores(constant, any_backend, rng):
    t, x = like(TIMES), like(TIMES)
    out = SPELLINGS["where"](MASKS["both"] if constant else t > t[:, None], x)
    mask = MASKS["both"] if constant else TIMES[:, None] < TIMES
    finite = mask.any(1)
    out = rewrite_pregrad(out)
    fn = compiled([t, x], [out, pt.grad(out[finite].sum(), x)], any_backend)
    assert "RunningMax" in our_ops(fn)
    values = 1000 * rng.normal(size=N)
    masked = np.where(mask, values, -np.inf)
    expected = logsumexp(masked, 1)
    shares = np.exp(masked[finite] - expected[finite, None])
    assert_same(fn(TIMES, values), [expected, shares.sum(0)])
    values[:3] = np.inf, -np.inf, np.nan
    expected = np.where(mask[:, 2], np.nan, logsumexp(np.where(mask, values, -np.inf), 1))
    assert_same(fn(TIMES, values)[:1], [expected])


def test_logsumexp_in_single_precision(rng):
    x = pt.fvector(shape=(N,))
    out = pt.logsumexp(pt.where(AT_RISK, x, np.float32(-np.inf)), axis=1)
    fn = check({x: rng.normal(size=N).astype("float32")}, with_gradient(out, x), rtol=1e-4)
    assert "RunningMax" in our_ops(fn)


def test_refusals():
    t, x = pt.vector(shape=(20,)), pt.vector(shape=(20,))
    if compat.LOGSUMEXP:  # else stock has rewritten it by the time that refusals are kept
        assert "too few" in reasons(SPELLINGS["where"](t >= t[:, None], x))
    assert "too few" in reasons(((t >= t[:, None]) & pt.eq(x[:, None], x)) @ x)
    t, entry, x = pt.dvectors(3)
    delayed = (t >= t[:, None]) & (entry < t[:, None])
    assert "delayed entry" in reasons(delayed @ x)
    if compat.LOGSUMEXP:
        assert "delayed entry" in reasons(SPELLINGS["where"](delayed, x))


@pytest.mark.parametrize("data", [np.asarray, lambda t: pm.Data("t", t)], ids=["array", "Data"])
def test_a_cox_model(data, rng):
    X = rng.normal(size=(N, 2))

    def log_density():
        with pm.Model() as model:
            risk, t = X @ pm.Normal("b", shape=2), data(TIMES)
            pm.Potential("y", (risk - SPELLINGS["where"](t >= t[:, None], risk)).sum())
        logp = rewrite_pregrad(model.logp())
        return compiled(model.value_vars, [logp, pt.grad(logp, model.value_vars[0])])

    ours = log_density()
    with fastpath.disabled():
        stock = log_density()
    assert "RunningMax" in our_ops(ours) and "PairMap" not in our_ops(ours)
    assert_same(ours([0.3, -1]), stock([0.3, -1]))
