from unittest.mock import patch

import numpy as np
import pytest

from pytensor_fastpath.integrations.sweeps import steps
from pytensor_fastpath.integrations.sweeps.turns import InTurn
from tests.helpers import MODES

pm = pytest.importorskip("pymc")

NATIVE = {"mode": MODES["numba"]}
BINARY, CATEGORICAL = pm.BinaryGibbsMetropolis, pm.CategoricalGibbsMetropolis


def step_for(model, step_class, names=("z",), **options):
    """A step method that is planned however few its entries are."""
    with patch.object(steps, "_FEWEST_ENTRIES", 2):
        return step_class([model[x] for x in names], model=model, compile_kwargs=NATIVE, **options)


def method_of(step, point):
    """The number of colours, "turns", or None if PyMC's own loop runs."""
    sweeper = getattr(step, "_fastpath_sweeper", None)
    if not (sweeper and sweeper.is_ready(point)):
        return None
    sweep = sweeper.plan.sweep
    return "turns" if isinstance(sweep, InTurn) else sweep.colours.max() + 1


def chain(step, point, count, name="z"):
    return np.array([(point := step.step(point)[0])[name] for _ in range(count)])


def check_ratios(model, step, point, sweeps=4):
    """Each entry's log ratio must be the whole model's, at the state that the entry finds."""
    logp, sweeper = model.compile_logp(**NATIVE), step._fastpath_sweeper
    sweep = sweeper.sweep

    def checked(step, point, q, proposal, wanted=None):
        plan = sweeper.plan.sweep
        with patch.object(plan, "order", return_value=(order := plan.order(step.rng, wanted))):
            ratios, accepted = sweep(step, point, q, proposal, wanted)
        q = q.copy()
        for entry in order:
            (moved := q.copy())[entry] = proposal[entry]
            after, before = (logp(steps._with_entries(step, point, x)) for x in (moved, q))
            if np.isfinite(after - before):
                np.testing.assert_allclose(ratios[entry], after - before, rtol=1e-5, atol=1e-5)
            else:
                assert not accepted[entry]
            q = moved if accepted[entry] else q
        return ratios, accepted

    start = point
    with patch.object(sweeper, "sweep", checked):
        for _ in range(sweeps):
            point, _ = step.step(point)
    assert any((point[x.name] != start[x.name]).any() for x in step.vars)
