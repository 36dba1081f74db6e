"""Chains against posteriors that are known exactly, and against the prior by calibration."""

from itertools import product
from unittest.mock import patch

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pytensor_fastpath.integrations.sweeps import colours, planning
from tests.sweeps.common import BINARY, CATEGORICAL, chain, method_of, pm, step_for

pytestmark = pytest.mark.compiles

N, STATES = 5, 3
KINDS = {"independent": 1, "network": 2, "predictor": "turns", "anything": "turns"}


def random_model(kind, step_class, rng):
    """A model, all its states, and their probabilities by NumPy."""
    levels = 2 if step_class is BINARY else STATES
    prior, table = rng.dirichlet(5 * np.ones(levels), N), rng.normal(size=levels)
    path, design = rng.permutation(N), rng.normal(size=(3, N))
    mean = {
        "independent": lambda x: x[np.tile(path, 2)],
        "network": lambda x: 2 * (x[path[1:]] - x[path[:-1]]),
        "predictor": lambda x: design @ x,
        "anything": lambda x: x.cumsum() + x.max() / 2,
    }[kind]
    table = (table - table.mean()) / np.ptp(table) * 1.5
    seen = rng.normal(mean(rng.choice(table, N)), 0.5)
    with pm.Model() as model:
        z = pm.Bernoulli("z", prior[:, 1]) if levels == 2 else pm.Categorical("z", prior)
        pm.Normal("y", mean(pt.constant(table)[z]), 1.2, observed=seen)
    states = np.array(list(product(range(levels), repeat=N)))
    fits = [stats.norm.logpdf(seen, mean(table[state]), 1.2).sum() for state in states]
    return model, states, special.softmax(np.log(prior[range(N), states]).sum(1) + fits)


def largest_error(kind, step_class, seed):
    """Over all pairs of entries and of their values, in standard errors by batch means."""
    model, states, exact = random_model(kind, step_class, np.random.default_rng(seed))
    step, point = step_for(model, step_class, rng=seed), model.initial_point()
    per_colour = 1 if kind == "network" else N
    with patch.multiple(planning, _FEWEST_PER_COLOUR=per_colour, _FEWEST_IN_TURN=N):
        method = method_of(step, point)

    def pairs(z):
        flags = (z[:, :, None] == np.arange(STATES)).reshape(len(z), -1)
        return (flags[:, :, None] & flags[:, None]).reshape(len(z), -1)

    step.tune = False
    count = 16_000 if step_class is pm.Metropolis else 4000  # a random walk mixes more slowly
    batches = pairs(chain(step, point, count + 100)[100:]).reshape(40, count // 40, -1).mean(1)
    expected = exact @ pairs(states)
    variance = np.maximum(batches.var(0, ddof=1) / 40, expected * (1 - expected) / count)
    return method, (abs(batches.mean(0) - expected) / np.sqrt(variance + 1e-6)).max()


@pytest.mark.parametrize("step_class", [BINARY, CATEGORICAL, pm.Metropolis])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_the_exact_posterior(kind, step_class, seed):
    method, error = largest_error(kind, step_class, seed)
    assert method == KINDS[kind] or (kind, method) == ("network", 3)
    assert error < 4.5


@pytest.mark.parametrize("step_class", [BINARY, CATEGORICAL])
def test_a_false_independence_is_caught(step_class):
    with patch.object(colours, "colouring", lambda touched, most: np.zeros(N, int)):
        method, error = largest_error("network", step_class, 0)
    assert method == 1
    assert error > 9


@pytest.mark.parametrize("method", [2, "turns"])
def test_calibration(method, rng):
    """The true labels rank uniformly among the draws, by their fit to data that they generated."""
    count = 32
    design = np.diff(np.eye(count), axis=0) if method == 2 else rng.normal(size=(6, count)) / 4
    with pm.Model() as model:
        z, seen = pm.Bernoulli("z", 0.3, shape=count), pm.Data("seen", np.zeros(len(design)))
        pm.Normal("y", design @ z, 0.6, observed=seen)
    step, ranks = step_for(model, BINARY, rng=rng), []
    assert method_of(step, model.initial_point()) == method
    for _ in range(200):
        truth = (rng.random(count) < 0.3).astype(int)
        seen.set_value(rng.normal(design @ truth, 0.6))
        draws = chain(step, {"z": np.zeros(count, int)}, 37)[12::4]
        misfits = ((np.vstack([truth, draws]) @ design.T - seen.get_value()) ** 2).sum(1)
        ranks.append((misfits[1:] < misfits[0]).sum())
    assert stats.chisquare(np.bincount(ranks, minlength=8)).pvalue > 0.001
