"""Draws of vectors and matrices, and from tables."""

from collections import Counter
from itertools import permutations

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.multivariate import MatrixNormalRV, StickBreakingWeightsRV
from scipy import stats

from tests.draws.test_draws import N, R, sampler
from tests.fusion.common import left_to_stock

pytestmark = pytest.mark.compiles


def native(op, *parameters, **options):
    fn = sampler(op, *parameters, **options)
    assert not left_to_stock(fn)
    return fn


def in_python(op, *values, size=None):
    return op.rng_fn(np.random.default_rng(0), *map(np.asarray, values), size)


def choice_op(items, size, p=None):
    generator = pytensor.shared(np.random.default_rng(0))
    return pt.random.choice(items, size=size, replace=False, p=p, rng=generator).owner.op


@pytest.mark.parametrize(
    "op, values, size",
    [
        (R.MultinomialRV(), [200, [0.1, 0.0, 0.6, 0.3]], (70,)),
        (R.MultinomialRV(), [[[0], [30], [10**6]], [[0.5, 0.5], [1.0, 0.0]]], None),
        (R.MultinomialRV(), [7, [1.0]], (2,)),
        (R.MultinomialRV(), [7, [0.5, 0.5]], (0,)),
        (R.IntegersRV(), [[[-(2**63)], [0]], [5, 2**40, 2**63 - 1]], (2, 3)),
        (R.IntegersRV(), [2**62, 2**62 + 9], (7, 60)),
        (MatrixNormalRV(), [np.ones((2, 3)), np.tri(2), np.tri(3)], (4,)),
        (MatrixNormalRV(), [np.ones((60, 50)), np.tri(60), np.tri(50)], None),
        (StickBreakingWeightsRV(), [[0.5, 3.0], 6], (5, 2)),
        (StickBreakingWeightsRV(), [2.0, 0], None),
        (R.PermutationRV(signature="()->(x)", dtype="int64"), [100], None),
        (R.PermutationRV(signature="(x)->(x)", dtype="float32"), [np.ones(0, "float32")], None),
        (R.PermutationRV(signature="(x,y)->(x,y)", dtype="int64"), [np.eye(5, dtype=int)], None),
        (R.PermutationRV(signature="(x)->(x)", dtype="float64"), [np.tri(3, 7)[None]], (2, 3)),
    ],
)
def test_an_array_keeps_stocks_numbers_for_a_seed(op, values, size):
    drawn = native(op, *map(np.asarray, values), size=size)()
    expected = in_python(op, *values, size=size)
    assert drawn.shape == expected.shape
    np.testing.assert_allclose(drawn, expected, atol=1e-11)


def test_a_multinomial_has_its_law_for_few_trials_and_for_many():
    n, p = pt.lscalar(), np.array([0.1, 0.0, 0.6, 0.3, 0.0])
    fn = native(R.MultinomialRV(), n, p, size=[N], inputs=[n])
    for trials in (1, 20, 96, 97):
        drawn = fn(trials)
        assert (drawn.sum(1) == trials).all() and not drawn[:, p == 0].any()
        assert stats.chisquare(drawn.sum(0)[p > 0], N * trials * p[p > 0]).pvalue > 1e-3
        np.testing.assert_allclose(np.cov(drawn.T) / trials, np.diag(p) - np.outer(p, p), atol=0.02)


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_an_impossible_multinomial_raises_on_c_and_ends_on_numba(backend):
    n, p = pt.lscalar(), pt.dvector()
    fn = native(R.MultinomialRV(), n, p, inputs=[n, p], backend=backend)
    for bad in [(-1, [0.7, 0.3, 0]), (99, [np.nan] * 3), (9, [-1, 1, 1]), (99, [0.7, 0.7, 0])]:
        if backend == "numba":
            assert fn(*bad).sum() == max(bad[0], 0)
            continue
        with pytest.raises(ValueError):
            fn(*bad)


def test_impossible_sticks_raise():
    alpha, breaks = pt.dscalar(), pt.lscalar()
    fn = native(StickBreakingWeightsRV(), alpha, breaks, inputs=[alpha, breaks])
    for bad in [(-1, 3), (0, 3), (1, -1)]:
        with pytest.raises(ValueError):
            fn(*bad)


def test_many_draws_from_many_categories():
    law = stats.binom(199, 0.3)
    drawn = native(R.CategoricalRV(), law.pmf(range(200)), size=[N])()
    np.testing.assert_array_equal(drawn, law.ppf(np.random.default_rng(0).random(N)))


@pytest.mark.parametrize("population", [4, 17], ids=["a list", "a hash table"])
def test_every_ordered_choice_is_as_likely(population):
    items = np.arange(population) + 10.0
    drawn = native(choice_op(items, [2]), items, [2], size=[5 * N])()
    counts = Counter(map(tuple, drawn))
    assert set(counts) == set(permutations(items, 2))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_a_choice_from_a_huge_population_needs_no_list_of_it():
    population = pt.lscalar()
    fn = native(choice_op(population, [40, 50]), population, [40, 50], inputs=[population])
    for n in (2000, 16_001, 10**15):
        drawn = fn(n)
        assert drawn.shape == (40, 50) and len(set(drawn.flat)) == 2000 and drawn.max() < n
        assert stats.kstest(drawn.ravel() / n, "uniform").pvalue > 1e-3
    with pytest.raises(ValueError):
        fn(1999)


def test_a_weighted_choice_draws_one_item_after_the_other():
    p = np.array([0.5, 0.0, 0.3, 0.15, 0.05])
    counts = Counter(map(tuple, native(choice_op(5, [2], p), 5, p, [2], size=[5 * N])()))
    assert set(counts) == set(permutations([0, 2, 3, 4], 2))
    expected = [5 * N * p[a] * p[b] / (1 - p[a]) for a, b in counts]
    assert stats.chisquare(list(counts.values()), expected).pvalue > 1e-3


def test_impossible_weights_of_a_choice_raise():
    p = pt.dvector()
    fn = native(choice_op(3, [2], p), 3, p, [2], inputs=[p], backend="cvm")
    assert sorted(fn([1.0, 0, 1e-300])) == [0, 2]
    for bad in ([1, 0, 0], [0.5] * 3, [1, 1, -1], [np.nan] * 3, [np.inf, 1, 1], [0.5] * 2):
        with pytest.raises(ValueError):
            fn(bad)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_an_interpolated_draw_follows_its_table_at_any_scale(scale):
    points, heights = scale * np.array([-1.0, 0, 1, 2, 4, 5, 6]), np.array([0.0, 0, 2, 2, 0, 0, 0])
    node = pm.Interpolated.dist(points, heights).owner
    drawn = native(node.op, *node.inputs[2:], size=[N])()
    assert stats.kstest(drawn / scale, stats.trapezoid(0.25, 0.5, 0, 4).cdf).pvalue > 1e-3
