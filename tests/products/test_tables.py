"""Tables of counts that are mostly zeros, as in the piecewise-exponential survival model."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.logprob.utils import ParameterValueError
from pymc.pytensorf import rewrite_pregrad
from scipy.stats import poisson

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from tests.helpers import MODES, assert_same, check, compiled, literal, nodes

N, K = 300, 20
TIMES = np.random.default_rng(0).uniform(0, K, N)
EXPOSURE = np.clip(TIMES[:, None] - np.arange(K), 0, 1)
COUNTS = (TIMES.astype(int)[:, None] == np.arange(K)) * (np.arange(N) % 3)[:, None]
RATES = {
    "outer": lambda a, b: EXPOSURE * pt.outer(a, b),
    "a floor": lambda a, b: (EXPOSURE + 1e-12) * a[:, None] * b,
    "no exposure": lambda a, b: a[:, None] * b,
    "log link": lambda a, b: EXPOSURE * pt.exp(a[:, None] + b),
    "an offset": lambda a, b: pt.exp(np.log(EXPOSURE + 1e-9) + a[:, None] + b),
}


def likelihood(rate, counts=COUNTS):
    a, b = pt.vector(shape=(N,)), pt.vector(shape=(K,))
    logp = rewrite_pregrad(pm.logp(pm.Poisson.dist(rate(a, b)), counts).sum())
    return [a, b], [logp, *pt.grad(logp, [a, b])]


def builds_a_table(fn):
    made = (x for node in nodes(fn.maker.fgraph) for x in node.outputs)
    return any(x.type.shape in ((N, K), (K, N)) or "PairMap" in str(x.owner.op) for x in made)


def by_hand(name, a, b):
    """As written, the gradient is 0 / 0 wherever there is no exposure."""
    [rate] = literal([], [RATES[name](pt.constant(a), pt.constant(b))])()
    residuals = COUNTS - rate
    scales = (1, 1) if name in ("log link", "an offset") else (a, b)
    by_side = [residuals.sum(1) / scales[0], residuals.sum(0) / scales[1]]
    return [poisson.logpmf(COUNTS, rate).sum(), *by_side]


def compare(name, a, b, backend="python"):
    fn = compiled(*likelihood(RATES[name]), backend)
    assert_same(fn(a, b), by_hand(name, a, b))
    assert not builds_a_table(fn)


@pytest.mark.parametrize("name", RATES)
def test_rates(name, rng):
    compare(name, rng.random(N), rng.random(K))
    report = fastpath.explain(likelihood(RATES[name])[1], MODES["python"])
    assert "sparse_table_sum" in [remark.rule for remark in report.fired]


def test_backends(backend, rng):
    compare("outer", rng.random(N), rng.random(K), backend)


def test_the_gradient_of_a_function_of_the_sum(rng):
    a, b = pt.vector(shape=(N,)), pt.vector(shape=(K,))
    rate = RATES["a floor"](a, b)
    total = (pt.where(COUNTS > 0, COUNTS * pt.log(rate), 0) - rate).sum()
    fn = check({a: rng.random(N), b: rng.random(K)}, pt.grad(total**2, [a, b]))
    assert not builds_a_table(fn)


def test_a_rate_of_zero_adds_nothing(rng):
    is_kept = np.arange(N) % 3 > 0
    a, b = rng.random(N) * is_kept, rng.random(K)
    logp, by_row, by_column = compiled(*likelihood(RATES["outer"]))(a, b)
    expected = by_hand("outer", np.where(is_kept, a, 1e-300), b)
    assert_same([logp, by_row, by_column], [expected[0], expected[1] * is_kept, expected[2]])


def test_exponents_that_cancel(rng):
    compare("log link", rng.random(N) + 900, rng.random(K) - 900)


def test_a_negative_rate_raises(rng):
    inputs, outputs = likelihood(RATES["outer"])
    with pytest.raises(ParameterValueError):
        compiled(inputs, outputs)(rng.random(N), rng.normal(size=K))


@pytest.mark.parametrize("name", ["outer", "a floor"])
def test_signs(name, rng):
    a, b = inputs = [pt.vector(shape=(N,)), pt.vector(shape=(K,))]
    holds = (RATES[name](a, b) >= 0).all()
    ours, stock = compiled(inputs, [holds]), literal(inputs, [holds])
    assert not builds_a_table(ours)
    for _ in range(200):
        values = [np.full(n, rng.choice([1.0, 1, 1, -1, 0])) for n in (N, K)]
        for x in values:
            x[rng.integers(len(x))] = rng.choice([1, 1, -1, 0, np.inf, np.nan])
        assert ours(*values) == stock(*values)


@pytest.mark.parametrize(
    ("rate", "counts"),
    [(RATES["a floor"], COUNTS + (EXPOSURE > 0)), (lambda a, b: a[:, None] + b, COUNTS)],
    ids=["many counts", "an additive rate"],
)
def test_other_tables_are_summed_whole(rate, counts, rng):
    (a, b), outputs = likelihood(rate, counts)
    assert builds_a_table(check({a: rng.random(N), b: rng.random(K)}, outputs))


@pytest.mark.skipif(not compat.OUTER_IS_A_DOT, reason="stock does this itself")
@pytest.mark.parametrize(
    ("use", "fires"),
    [(lambda x: x * EXPOSURE, True), (lambda x: x + EXPOSURE, False), (None, False)],
)
@pytest.mark.smoke
def test_only_a_scaled_outer_product_is_a_broadcast(use, fires, rng):
    a, b = pt.vector(shape=(N,)), pt.vector(shape=(K,))
    table = use(pt.outer(a, b)) if use else pt.outer(a, b)
    fn = check({a: rng.random(N), b: rng.random(K)}, [table])
    assert any(isinstance(node.op, compat.GER) for node in nodes(fn.maker.fgraph)) != fires
