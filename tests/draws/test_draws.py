"""Random draws within kernels."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.data import MinibatchIndexRV
from pymc.distributions import continuous as C
from pymc.distributions.discrete import DiscreteUniformRV
from scipy import stats

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from tests.fusion.common import left_to_stock
from tests.helpers import MODES, our_ops

R, N = pt.random.basic, 4000
# Each Op's parameters, and its law.
CASES = {
    R.NormalRV: ((1, 2), stats.norm(1, 2)),
    R.LogNormalRV: ((1, 0.5), stats.lognorm(0.5, scale=np.e)),
    R.LogisticRV: ((1, 2), stats.logistic(1, 2)),
    R.LaplaceRV: ((1, 2), stats.laplace(1, 2)),
    R.GumbelRV: ((1, 2), stats.gumbel_r(1, 2)),
    R.VonMisesRV: ((0, 2), stats.vonmises(2)),
    R.ExponentialRV: ((3,), stats.expon(scale=3)),
    R.WeibullRV: ((3,), stats.weibull_min(3)),
    R.GammaRV: ((0.7, 2), stats.gamma(0.7, scale=2)),
    R.WaldRV: ((2, 3), stats.invgauss(2 / 3, scale=3)),
    R.BetaRV: ((0.5, 2), stats.beta(0.5, 2)),
    R.UniformRV: ((1, 3), stats.uniform(1, 2)),
    R.HalfNormalRV: ((1, 2), stats.halfnorm(1, 2)),
    R.CauchyRV: ((1, 2), stats.cauchy(1, 2)),
    R.HalfCauchyRV: ((1, 2), stats.halfcauchy(1, 2)),
    R.StudentTRV: ((3, 1, 2), stats.t(3, 1, 2)),
    R.InvGammaRV: ((3, 2), stats.invgamma(3, scale=2)),
    R.ParetoRV: ((3, 2), stats.pareto(3, scale=2)),
    R.PoissonRV: ((14.5,), stats.poisson(14.5)),
    R.GeometricRV: ((0.2,), stats.geom(0.2)),
    R.NegBinomialRV: ((3, 0.3), stats.nbinom(3, 0.3)),
    R.BinomialRV: ((90, 0.7), stats.binom(90, 0.7)),
    R.BernoulliRV: ((0.3,), stats.bernoulli(0.3)),
    R.IntegersRV: ((-2, 5), stats.randint(-2, 5)),
    R.CategoricalRV: ((stats.binom(3, 0.3).pmf(range(4)),), stats.binom(3, 0.3)),
    R.TriangularRV: ((0.25, 1, 2), stats.triang(3 / 7, 0.25, 1.75)),
    R.TruncExponentialRV: ((1.5, 1, 2), stats.truncexpon(1.5, 1, 2)),
    R.GenGammaRV: ((3, 1.5, 2), stats.gengamma(2, 1.5, scale=2)),
    R.HyperGeometricRV: ((30, 20, 15), stats.hypergeom(50, 30, 15)),
    R.BetaBinomialRV: ((20, 0.7, 2), stats.betabinom(20, 0.7, 2)),
    C.BetaClippedRV: ((0.5, 2), stats.beta(0.5, 2)),
    C.MoyalRV: ((1, 2), stats.moyal(1, 2)),
    C.RiceRV: ((1.5, 2), stats.rice(1.5, scale=2)),
    C.SkewNormalRV: ((1, 2, -3), stats.skewnorm(-3, 1, 2)),
    C.SkewStudentTRV: ((2, 5, 1, 2), stats.jf_skew_t(2, 5, 1, 2)),
    C.TruncatedNormalRV: ((1, 2, 0, 5), stats.truncnorm(-0.5, 2, 1, 2)),
    C.WaldRV: ((2, 3, 1), stats.invgauss(2 / 3, 1, 3)),
    DiscreteUniformRV: ((-2, 5), stats.randint(-2, 6)),
    MinibatchIndexRV: ((0, 50), stats.randint(0, 50)),
}


def sampler(op, *parameters, size=None, inputs=(), backend="numba", seed=0):
    generator = pytensor.shared(np.random.default_rng(seed))
    following, drawn = op.make_node(generator, size, *parameters).outputs
    return pytensor.function(inputs, drawn, updates={generator: following}, mode=MODES[backend])


@pytest.mark.compiles
@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.__name__)
def test_a_draw_follows_its_law(kind):
    parameters, law = CASES[kind]
    fn = sampler(kind(), *parameters, size=[N])
    assert not left_to_stock(fn)
    points = law.ppf(np.linspace(0.02, 0.98, 25))
    assert abs((fn()[:, None] <= points).mean(0) - law.cdf(points)).max() < 1.9 / N**0.5


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_draws_are_numpys_for_a_seed(backend):
    means, numpy = pt.dvector(), np.random.default_rng(3)
    fn = sampler(R.NormalRV(), means[:, None], [1.0, 2], inputs=[means], backend=backend, seed=3)
    for values in (np.arange(3.0), np.zeros(0), np.arange(100.0)):
        np.testing.assert_allclose(fn(values), numpy.normal(values[:, None], [1.0, 2]))


@pytest.mark.compiles
def test_a_dirichlet_draw_has_beta_margins():
    drawn = sampler(R.DirichletRV(), [1.0, 2, 4], size=[N])()
    np.testing.assert_allclose(drawn.sum(1), 1)
    assert stats.kstest(drawn[:, 1], stats.beta(2, 5).cdf).pvalue > 1e-3


@pytest.mark.parametrize("backend", ["cvm", "numba", "stock numba"])
def test_a_generator_that_is_not_updated_stays_as_it_was(backend):
    generator = pytensor.shared(np.random.default_rng(0))
    drawn = R.GammaRV().make_node(generator, [5], 2.0, 1.0).outputs[1]
    fn = pytensor.function([], 2 * drawn, mode=MODES[backend])
    expected = 2 * np.random.default_rng(0).gamma(2, size=5)
    np.testing.assert_allclose([fn(), fn()], [expected] * 2)


EXTREMES = (-np.inf, -1.0, -0.0, 0.0, 0.5, 1.0, 2.0, 1e19, np.inf, np.nan)


def error_of(function, *arguments):
    try:
        function(*arguments)
    except (ValueError, OverflowError) as error:
        return type(error)


@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.__name__)
def test_an_impossible_parameter_raises_as_in_numpy_and_scipy(kind):
    usual = [np.asarray(x) for x in CASES[kind][0]]
    if kind not in (R.IntegersRV, R.BinomialRV, R.HyperGeometricRV, MinibatchIndexRV):
        usual = [x.astype(float) for x in usual]
    if kind is R.BetaBinomialRV:  # older SciPy takes no float for the number of trials
        usual[0] = usual[0].astype(int)
    inputs = [pt.tensor(dtype=x.dtype.name, shape=x.shape) for x in usual]
    fn = sampler(kind(), *inputs, size=[3], inputs=inputs, backend="cvm")
    for n, parameter in enumerate(usual):
        for extreme in EXTREMES if parameter.dtype == float else (-9, 0, 99):
            values = [*usual[:n], np.full_like(parameter, extreme), *usual[n + 1 :]]
            expected = error_of(kind().rng_fn, np.random.default_rng(0), *values, (3,))
            if kind is DiscreteUniformRV and expected is OverflowError:  # an infinite bound
                expected = ValueError
            assert error_of(fn, *values) is expected, values


@pytest.mark.compiles
def test_a_tiny_negative_shape_raises_and_does_not_hang():
    shape = pt.dscalar()
    with pytest.raises(ValueError, match="out of range"):
        sampler(R.GammaRV(), shape, 1.0, inputs=[shape], backend="cvm")(-1e-300)


@pytest.mark.compiles
def test_a_truncated_normal_is_right_in_tails_and_in_narrow_intervals():
    bounds = pt.dscalars(2)
    fn = sampler(C.TruncatedNormalRV(), 0.0, 1.0, *bounds, size=[N], inputs=bounds)
    inf = np.inf
    for a, b in [(-inf, inf), (0, inf), (8, 9), (-inf, -40), (1e3, inf), (-5e4, -1e4), (-30, 1)]:
        assert stats.kstest(fn(a, b), stats.truncnorm(a, b).cdf).pvalue > 1e-3, (a, b)
    for a, b in [(-1e-20, 3e-20), (5, 5 + 1e-7), (5, 5 + 1e-11)]:
        assert stats.kstest(fn(a, b), stats.uniform(a, b - a).cdf).pvalue > 1e-3, (a, b)
    np.testing.assert_allclose([fn(1e200, inf), -fn(-inf, -1e200)], 1e200)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "kind",
    [R.TriangularRV, R.HyperGeometricRV, R.BetaBinomialRV, C.TruncatedNormalRV, DiscreteUniformRV],
    ids=lambda kind: kind.__name__,
)
def test_a_law_keeps_stocks_numbers_for_a_seed(kind):
    values = list(map(np.asarray, CASES[kind][0]))
    expected = kind().rng_fn(np.random.default_rng(0), *values, (N,))
    np.testing.assert_allclose(sampler(kind(), *values, size=[N])(), expected, atol=1e-12)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "op, usual, bad",
    [
        (R.BetaRV(), [1.0], -0.0),
        (R.GeometricRV(), [], 0.0),
        (R.NegBinomialRV(), [3.0], 0.0),
        (R.WaldRV(), [1.0], 0.0),
    ],
)
def test_on_numba_it_raises_where_stock_raises_or_hangs(op, usual, bad):
    x = pt.dscalar()
    with pytest.raises(ValueError, match=f"{op.name} distribution is out of range"):
        sampler(op, *usual, x, inputs=[x])(bad)


@pytest.mark.compiles
def test_on_numba_it_draws_where_stock_does():
    x, n = pt.dscalar(), pt.lscalar()
    assert sampler(R.NormalRV(), 0, x, inputs=[x])(-2) == -2 * np.random.default_rng(0).normal()
    assert sampler(R.IntegersRV(), 3, n, inputs=[n])(3) == 3


@pytest.mark.compiles
def test_a_dirichlet_weight_of_zero_draws_zero():
    alpha = pt.dmatrix()
    drawn = sampler(R.DirichletRV(), alpha, inputs=[alpha], backend="cvm")([[0, 0], [0, 2]])
    assert drawn.tolist() == [[0, 0], [0, 1]]


@pytest.mark.compiles
def test_sizes_that_do_not_fit_raise():
    means = pt.dvector()
    with pytest.raises(ValueError):
        sampler(R.NormalRV(), means, 1, size=[3], inputs=[means])(np.zeros(2))


@pytest.mark.compiles
def test_draws_within_a_scan():
    generator = pytensor.shared(np.random.default_rng(0))

    def step(before, state):
        following, noise = R.NormalRV().make_node(state, None, 0.0, 1.0).outputs
        return 0.5 * before + noise, following

    path, last = pytensor.scan(
        step, outputs_info=[pt.zeros((), "float64"), generator], n_steps=60, return_updates=False
    )
    fn = pytensor.function([], path, updates={generator: last}, mode="NUMBA")
    noise, decays = np.random.default_rng(0).normal(size=(2, 60)), np.arange(60)
    weights = np.tril(0.5 ** (decays[:, None] - decays))
    assert not left_to_stock(fn)
    np.testing.assert_allclose([fn(), fn()], noise @ weights.T, atol=1e-12)


COVARIANCES = {
    "cholesky": np.array([[2, 0.6, 0], [0.6, 1, -0.3], [0, -0.3, 0.5]]),
    "svd": np.outer([1, 2, -1.0], [1, 2, -1.0]),  # singular
    "eigh": np.eye(3) + 1,
}


@pytest.mark.parametrize("backend", ["cvm", "numba"])
@pytest.mark.parametrize("method", COVARIANCES)
def test_a_multivariate_normal_has_its_moments(method, backend):
    cov, op = pt.dmatrix(), R.MvNormalRV(method=method)
    fn = sampler(op, [1.0, 2, 3], cov, size=[10 * N], inputs=[cov], backend=backend)
    assert "factor_covariance" in {remark.rule for remark in fastpath.explain(fn).fired}
    drawn = fn(COVARIANCES[method])
    np.testing.assert_allclose(drawn.mean(0), [1, 2, 3], atol=0.04)
    np.testing.assert_allclose(np.cov(drawn.T), COVARIANCES[method], atol=0.1)


@pytest.mark.compiles
@pytest.mark.parametrize("method", COVARIANCES)
def test_the_steps_of_a_scan_draw_correlated_normals_in_the_kernel(method):
    cov, op = pt.dmatrix(shape=(3, 3)), R.MvNormalRV(method=method)

    def step(state, generator):
        generator, noise = op.make_node(generator, None, np.zeros(3), cov).outputs
        return state + noise, generator

    starts = [np.zeros(3), pytensor.shared(np.random.default_rng(0))]
    walk, _ = pytensor.scan(step, outputs_info=starts, n_steps=10 * N, return_updates=False)
    fn = pytensor.function([cov], walk, mode=MODES["numba"])
    assert not left_to_stock(fn)
    steps = np.diff(fn(COVARIANCES[method]), axis=0)
    np.testing.assert_allclose(np.cov(steps.T), COVARIANCES[method], atol=0.1)


@pytest.mark.compiles
@pytest.mark.parametrize(("method", "variance"), [("svd", 0), ("svd", 4), ("cholesky", 4)])
def test_a_batch_of_one_repeated_variance(method, variance):
    scale = pt.dscalar()
    op, cov = R.MvNormalRV(method=method), pt.alloc(scale, N, 1, 1)
    drawn = sampler(op, np.ones((N, 1)), cov, inputs=[scale])(variance)
    np.testing.assert_allclose([drawn.mean(), drawn.var()], [1, variance], rtol=0.1)


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_a_covariance_without_a_cholesky_factor_fails_as_in_stock(backend):
    cov = pt.dmatrix()
    fn = sampler(R.MvNormalRV(method="cholesky"), np.zeros(3), cov, inputs=[cov], backend=backend)
    if backend == "numba" and compat.NUMBA_DRAWS_NAN:
        assert np.isnan(fn(-np.eye(3))).all()
    else:
        with pytest.raises(np.linalg.LinAlgError):
            fn(-np.eye(3))


@pytest.mark.compiles
def test_a_fixed_covariance_is_factorised_once():
    mean = pt.dvector(shape=(3,))
    fn = sampler(R.MvNormalRV(method="svd"), mean, COVARIANCES["eigh"], inputs=[mean])
    assert "CovarianceRoot" not in our_ops(fn) and fn(np.zeros(3)).shape == (3,)


@pytest.mark.compiles
def test_each_member_of_a_batch_has_its_own_covariance():
    scales = np.array([1e-12, 1.0])[:, None, None] * np.eye(3)
    drawn = sampler(R.MvNormalRV(method="cholesky"), np.ones(3), scales, size=[N, 2])()
    np.testing.assert_allclose(drawn.std(0), [[0] * 3, [1] * 3], atol=0.05)


@pytest.mark.parametrize("backend", ["jax"])
def test_jax_keeps_its_own_draws(backend):
    fn = sampler(R.MvNormalRV(method="cholesky"), np.zeros(3), np.eye(3), backend=backend)
    assert not fastpath.explain(fn).fired and fn().shape == (3,)


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_the_last_category_takes_what_the_weights_leave(backend):
    weights = pt.dvector()
    fn = sampler(R.CategoricalRV(), weights, size=[N], inputs=[weights], backend=backend)
    np.testing.assert_allclose(np.bincount(fn([0.2, 0.3, 0.1])) / N, [0.2, 0.3, 0.5], atol=0.03)


@pytest.mark.compiles
@pytest.mark.parametrize("n", [2, 4, 60])
def test_lkj_correlations_have_beta_margins(n):
    if n > 4 and compat.VERSION < (3,):
        pytest.skip("PyMC 5 builds a graph for each row")
    with pm.Model():
        *_, correlations, _ = pm.LKJCholeskyCov("c", n=n, eta=2, sd_dist=pm.Exponential.dist(1))
    assert "Scan" not in {x.operation for x in fastpath.explain(correlations).obstacles}
    drawn, shape = pm.draw(correlations, 1000, random_seed=0), 1 + n / 2
    for row, column in [(0, 1), (0, -1), (-2, -1)]:
        assert stats.kstest(drawn[:, row, column], stats.beta(shape, shape, -1, 2).cdf)[1] > 1e-3


@pytest.mark.compiles
@pytest.mark.skipif(compat.VERSION < (3,), reason="PyMC 5 draws a packed triangle")
def test_a_batch_of_lkj_factors_has_stocks_type_and_law():
    ours = pm.LKJCorr.dist(n=4, eta=0.7, size=(N // 2, 2))
    with fastpath.disabled():
        stock = pm.LKJCorr.dist(n=4, eta=0.7, size=(N // 2, 2))
    assert ours.type == stock.type
    a, b = (x.reshape(N, 16) for x in pm.draw([ours, stock], random_seed=0))
    assert stats.ks_2samp(a, b).pvalue.min() > 1e-4
    assert stats.ks_2samp(*(x[:, ::5].prod(1) for x in (a, b))).pvalue > 1e-3


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_tiny_concentrations_pick_a_corner_in_proportion(backend):
    drawn = sampler(R.DirichletRV(), [1e-5, 3e-5, 0], size=[N], backend=backend)()
    np.testing.assert_allclose(drawn.sum(1), 1)
    np.testing.assert_allclose(drawn.mean(0), [0.25, 0.75, 0], atol=0.03)


@pytest.mark.parametrize("backend", ["cvm"])
def test_a_count_that_would_not_fit_raises(backend):
    p = pt.dvector()
    fn = sampler(R.NegBinomialRV(), 1.0, p, inputs=[p], backend=backend)
    assert fn([1.0, 0.5])[0] == 0
    with pytest.raises(ValueError, match="p too small"):
        fn([0.5, 1e-25])
