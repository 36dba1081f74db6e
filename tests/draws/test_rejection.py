"""The loops in which PyMC draws truncated variables."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.exceptions import TruncationError
from pytensor.scan.utils import until
from scipy import stats

import pytensor_fastpath as fastpath
from tests.draws.test_draws import N, R
from tests.fusion.common import left_to_stock
from tests.helpers import MODES

pytestmark = pytest.mark.compiles


def native(inputs, drawn, backend="numba"):
    fn = pm.pytensorf.compile(inputs, drawn, random_seed=0, mode=MODES[backend])
    assert not left_to_stock(fn)
    return fn


@pytest.mark.parametrize(
    "family, parameters, law",
    [
        (pm.Poisson, {"mu": 0.7}, stats.poisson(0.7)),
        (pm.NegativeBinomial, {"n": 2.0, "p": 0.3}, stats.nbinom(2, 0.3)),
        (pm.Binomial, {"n": 12, "p": 0.4}, stats.binom(12, 0.4)),
    ],
)
def test_a_truncated_count_follows_its_law(family, parameters, law):
    drawn = native([], pm.Truncated.dist(family.dist(**parameters), 2, 5, size=(N // 4, 4)))()
    assert set(drawn.flat) == {2, 3, 4, 5}
    shares = law.pmf(range(2, 6))
    assert stats.chisquare(np.bincount(drawn.flat)[2:], N * shares / shares.sum()).pvalue > 1e-3


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_a_hurdle_keeps_each_entrys_own_rate(backend):
    rates = pt.dvector()
    fn = native([rates], pm.HurdlePoisson.dist(0.7, rates), backend)
    drawn, expected = fn(np.tile([0.05, 4.0], N)).reshape(N, 2), np.array([0.05, 4])
    np.testing.assert_allclose(drawn.mean(0), 0.7 * expected / -np.expm1(-expected), rtol=0.04)
    np.testing.assert_allclose((drawn == 0).mean(0), 0.3, atol=0.03)
    assert fn(np.zeros(0)).shape == (0,)


def test_a_loop_that_cannot_end_raises_and_so_does_a_bad_parameter():
    rates = pt.dvector()
    fn = native([rates], pm.Truncated.dist(pm.Poisson.dist(rates), lower=1), "cvm")
    with pytest.raises(TruncationError, match="did not converge"):
        fn([1.0, 0.0])
    with pytest.raises(ValueError):
        fn([1.0, -1.0])


def redrawing(first, step_of, scale_of=lambda total: 1):
    """A user's loop, which redraws its zeros. `step_of` gives the next counts and a total."""

    def step(counts, rejected, total, generator, rates):
        following, drawn = R.PoissonRV().make_node(generator, None, rates * scale_of(total)).outputs
        counts, total = step_of(counts, rejected, drawn)
        return (counts, pt.eq(counts, 0), total, following), until(pt.all(counts))

    rates, generator = pt.dvector(), pytensor.shared(np.random.default_rng(0))
    starts = [pt.ones(rates.shape, "int64"), first, pt.zeros((), "int64"), generator]
    counts, _, totals, _ = pytensor.scan(
        step, outputs_info=starts, non_sequences=[rates], n_steps=99, return_updates=False
    )
    return rates, [counts[-1], totals[-1]]


def test_a_parameter_is_checked_even_if_its_draw_is_never_kept():
    rates, outputs = redrawing(
        pt.constant([True, False]), lambda x, mask, drawn: (x[mask].set(drawn[mask]), x.sum())
    )
    fn = pytensor.function([rates], outputs, mode=MODES["cvm"])
    assert not left_to_stock(fn)
    with pytest.raises(ValueError):
        fn([3.0, -1.0])


def test_draws_that_are_read_elsewhere_are_all_made():
    rates, outputs = redrawing(
        pt.ones(2, "bool"), lambda x, mask, drawn: (x[mask].set(drawn[mask]), drawn[1])
    )
    assert pytensor.function([rates], outputs, mode=MODES["cvm"])([0.1, 1000.0])[1] > 800


@pytest.mark.parametrize(
    "mask_of, scale_of, fires",
    [
        (lambda mask: mask, lambda total: 1, True),
        (lambda mask: mask[::-1], lambda total: 1, False),
        (lambda mask: mask, lambda total: 1 + total, False),
    ],
    ids=["plain", "another mask", "changing rates"],
)
def test_only_fixed_parameters_under_the_loops_own_mask_are_changed(mask_of, scale_of, fires):
    def step_of(x, mask, drawn):
        return x[mask].set(drawn[mask_of(mask)]), x.sum()

    _, outputs = redrawing(pt.ones(2, "bool"), step_of, scale_of)
    fired = {remark.rule for remark in fastpath.explain(outputs).fired}
    assert ("redraw_rejected" in fired) == fires
