"""Parameters whose types leave their shapes open, as those with `dims` do."""

import numpy as np
import pymc as pm
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath.integrations import runs
from tests.data.test_runs import QUIET, SHORT
from tests.fusion.common import left_to_stock
from tests.helpers import MODES


def build(groups=3):
    with pm.Model(coords={"group": range(groups)}) as model:
        a = pm.Normal("a", 0, 3, dims="group")
        pm.AR("unread", [0.5], init_dist=pm.Normal.dist(), steps=4)
        pm.Normal("y", a.mean(), 0.2, observed=np.ones(20))
    return model


def mean_of(trace):
    return float(trace.posterior["a"].mean())


RUNS = {
    "nuts": lambda: mean_of(pm.sample(nuts_sampler="pymc", **SHORT)),
    "slice": lambda: mean_of(pm.sample(step=pm.Slice(), **SHORT)),
    "smc": lambda: mean_of(pm.sample_smc(200, chains=1, cores=1, **QUIET)),
    "map": lambda: pm.find_MAP(progressbar=False)["a"].mean(),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.slow("slice", "smc")
def test_each_run_takes_the_shapes_of_its_time(run):
    with build() as model:
        assert RUNS[run]() == pytest.approx(1, abs=0.2)
        model.set_dim("group", 2, range(2))
        assert RUNS[run]() == pytest.approx(1, abs=0.2)


@pytest.mark.compiles
def test_a_run_fuses_all_of_such_a_model():
    with build() as model, runs.running(runs.data_for_a_run(model), model):
        gradient = model.logp_dlogp_function(ravel_inputs=True, mode=MODES["cvm"])
        assert not left_to_stock(gradient._pytensor_function)


def test_freezing_everything_gives_parameters_their_shapes():
    model = build()
    assert [x.type.shape for x in fastpath.freeze(model, everything=True).value_vars] == [
        (3,),
        (5,),
    ]
    assert [x.type.shape for x in model.value_vars] == [(None,), (None,)]
