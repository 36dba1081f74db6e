"""Long arrays are drawn by formulas, whose laws must hold far into the tails."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import stats

from pytensor_fastpath.compiler.frontend.sampler import Sampler, in_lanes
from pytensor_fastpath.compiler.ir.kernels import Signature
from pytensor_fastpath.compiler.library import draws
from pytensor_fastpath.compiler.runtime.programs import program_of, specialise
from pytensor_fastpath.link.launching import run
from tests.draws.test_draws import sampler
from tests.fusion.common import left_to_stock

pytestmark = pytest.mark.compiles
R, N = pt.random.basic, 1_000_003
# Each Op's law, and parameters on both sides of each change of method.
CASES = {
    R.NormalRV: (stats.norm, [(1, 2), (-1e6, 1e-3)]),
    R.LogNormalRV: (lambda m, s: stats.lognorm(s, scale=np.exp(m)), [(1, 0.5)]),
    R.UniformRV: (lambda a, b: stats.uniform(a, b - a), [(-1, 3)]),
    R.ExponentialRV: (lambda s: stats.expon(scale=s), [(3,)]),
    R.BernoulliRV: (stats.bernoulli, [(0.3,), (1e-4,), (1 - 1e-4,)]),
    R.GammaRV: (
        lambda a, s: stats.gamma(a, scale=s),
        [(0.03, 2), (0.999, 1), (1, 1), (3.5, 0.1), (1e9, 1)],
    ),
    R.PoissonRV: (stats.poisson, [(1e-3,), (3,), (86,), (88,), (1e4,)]),
    R.NegBinomialRV: (
        stats.nbinom,
        [(3, 0.5), (0.01, 0.04), (0.01, 0.004), (1e6, 1 - 5e-5), (50, 0.1)],
    ),
    R.BinomialRV: (
        stats.binom,
        [(1, 0.5), (20, 0.3), (150, 0.5), (40, 0.99), (10**9, 1e-8), (900, 0.6)],
    ),
}


@pytest.fixture(autouse=True)
def lanes():
    with in_lanes():
        yield


def drawing(op, count):
    inputs = [pt.dvector() for _ in range(count)]
    return sampler(op(), *inputs, inputs=inputs)


def misfit(drawn, law):
    """The least p-value of the counts in bins, whose edges go out to one in a million."""
    shares = np.r_[np.geomspace(1e-6, 0.05, 12), np.linspace(0.1, 0.5, 9)]
    edges = np.unique(np.r_[law.ppf(shares), law.isf(shares)])
    counts = np.bincount(np.searchsorted(edges, drawn), minlength=len(edges) + 1)
    expected = stats.binom(drawn.size, np.diff(np.r_[0, law.cdf(edges), 1]).clip(0))
    return np.minimum(expected.cdf(counts), expected.sf(counts - 1)).min()


@pytest.mark.parametrize("op", CASES, ids=lambda op: op.__name__)
def test_the_law_holds_into_the_tails(op):
    law, cases = CASES[op]
    fn = drawing(op, len(cases[0]))
    assert not left_to_stock(fn)
    # The cases alternate, so that neighbouring lanes take different methods.
    columns = [np.tile(np.array(column, float), N) for column in zip(*cases, strict=True)]
    for drawn, values in zip(fn(*columns).reshape(N, -1).T, cases, strict=True):
        assert misfit(drawn, law(*values)) > 1e-5, values


def test_a_wrong_tail_is_noticed(rng):
    assert misfit(rng.normal(size=N).clip(-4, 4), stats.norm()) < 1e-5


def test_rare_categories_have_their_shares():
    p = np.array([1e-4, 0.6, 0, 0.3998, 1e-4])
    drawn = sampler(R.CategoricalRV(), p, size=[N])()
    assert misfit(drawn, stats.rv_discrete(values=(range(5), p))) > 1e-5 and 2 not in drawn


def test_entries_and_calls_are_independent():
    fn = sampler(R.NormalRV(), 0.0, 1.0, size=[1000, 3])
    drawn = np.array([fn().ravel() for _ in range(400)])
    assert len(np.unique(drawn)) == drawn.size
    for x in (drawn, drawn**2 - 1):
        x = x / x.std()
        pairs = [(x[1:], x[:-1]), *((x[:, n:], x[:, :-n]) for n in (1, 2, 3, 8, 1024))]
        assert all(abs((a * b).sum()) < 4 * np.sqrt(a.size) for a, b in pairs)


def test_long_arrays_alone_are_drawn_by_formulas(monkeypatch):
    shapes, uniforms = [], Sampler._uniforms
    fn = drawing(R.PoissonRV, 1)
    monkeypatch.setattr(Sampler, "_uniforms", lambda *x: shapes.append(x[1]) or uniforms(*x))
    np.testing.assert_array_equal(fn(np.full(2047, 3.0)), np.random.default_rng(0).poisson(3, 2047))
    assert not shapes and fn(np.full(2048, 3.0)).shape == (2048,) and len(shapes) == 1


@pytest.mark.parametrize(
    ("op", "values", "expected"),
    [
        (R.PoissonRV, (0,), 0),
        (R.PoissonRV, (1e-300,), 0),
        (R.BernoulliRV, (0,), 0),
        (R.BernoulliRV, (1,), 1),
        (R.NegBinomialRV, (3, 1), 0),
        (R.BinomialRV, (7, 1), 7),
        (R.BinomialRV, (7, 0), 0),
        (R.BinomialRV, (0, 0.4), 0),
        (R.GammaRV, (0, 1), 0),
        (R.GammaRV, (1e-300, 1), 0),
        (R.GammaRV, (np.inf, 1), np.inf),
        (R.GammaRV, (np.nan, 1), np.nan),
        (R.GammaRV, (-0.5, 1), np.nan),
        (R.NormalRV, (2, 0), 2),
        (R.NormalRV, (0, np.nan), np.nan),
    ],
)
def test_degenerate_laws(op, values, expected):
    drawn = drawing(op, len(values))(*(np.full(20_001, float(x)) for x in values))
    np.testing.assert_array_equal(drawn, expected)


def test_an_impossible_parameter_raises_in_a_long_array():
    rate = pt.dvector()
    fn = sampler(R.PoissonRV(), rate, inputs=[rate], backend="cvm")
    with pytest.raises(ValueError, match="out of range"):
        fn(np.r_[np.ones(5000), -1])


@pytest.mark.parametrize(
    ("law", "first", "rise"),
    [
        (stats.poisson(80), 80, 0),
        (stats.nbinom(0.01, 0.04), 0.0096, 0.96),
        (stats.binom(150, 0.5), 150, -1),
    ],
)
def test_inversion_finds_quantiles_that_no_sample_reaches(law, first, rise):
    tails = np.geomspace(1e-12, 0.4, 50)
    uniforms = np.r_[tails, 1 - tails, 1 + 1e-9]
    signature = Signature((("float64", 1),) * 4, (("int64", 1),))
    others = (np.full(101, float(x)) for x in (law.pmf(0), first, rise))
    [counts] = run(program_of(specialise(draws.inverted), signature), uniforms, *others)
    np.testing.assert_array_equal(counts, np.r_[law.ppf(tails), law.isf(1 - (1 - tails)), -1])
