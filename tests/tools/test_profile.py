"""`profile` says which PyMC call took the time, and on what."""

import threading
import time

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from pytensor_fastpath.compiler.foreign import clocks
from pytensor_fastpath.tools import stacks
from pytensor_fastpath.tools.profile import ForeignNode, Profile, _grouped

pytestmark = pytest.mark.compiles
QUIET = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 1}


class Sleep(compat.CompatibleOp):
    itypes = otypes = (pt.dscalar,)

    def __init__(self, seconds=0):
        self.seconds = seconds

    def perform(self, node, inputs, outputs):
        time.sleep(self.seconds)
        outputs[0][0] = inputs[0].copy()

    def output_shapes(self, node, shapes):
        return shapes

    def pullback(self, inputs, outputs, cotangents):
        return cotangents


def model_with(op):
    with pm.Model() as model:
        pm.Normal("y", op(pm.Normal("x")), observed=[0.5, 1.0])
    return model


def halved(x):
    return x / 2


def test_a_function_within_a_scan_has_its_name_and_a_line():
    op, start = wrap_py([pt.dvector], [pt.dvector])(halved), pt.dvector()
    fn = pytensor.function([start], pytensor.scan(op, None, start, n_steps=9, return_updates=False))
    with fastpath.profile() as report:
        fn([1.0])
    [node] = report.foreign
    assert node.operation == "halved" and node.location.startswith(f"{__file__}:")


def test_a_slow_op_is_found_under_its_call_and_no_draw_changes(capsys):
    def prior():
        return pm.sample_prior_predictive(10, random_seed=1, return_inferencedata=False)["y"]

    with model_with(op := Sleep()):
        expected, op.seconds = prior(), 0.05
        with fastpath.profile() as report:
            np.testing.assert_array_equal(prior(), expected)
    row, node = report.seconds["pm.sample_prior_predictive"], report.foreign[0]
    assert row["drawing"] > 0.25 and node.seconds >= 0.5
    assert node.operation == "Sleep" and node.location.startswith(f"{__file__}:")
    printed = capsys.readouterr().out
    assert printed.startswith("The block took") and "- Sleep at test_profile.py:" in printed


@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_threads_are_timed_and_other_processes_are_owned_up_to(sampler):
    with model_with(Sleep()), fastpath.profile() as report:
        pm.sample(20, tune=20, chains=2, cores=2, nuts_sampler=sampler, **QUIET)
    assert report.seconds["pm.sample"]["graphs"] > 0 and report.foreign[0].operation == "Sleep"
    assert ("other processes" in report.verdict) == (sampler == "pymc")


def test_blocks_nest_and_leave_nothing_behind_after_an_error(capsys):
    threads = set(threading.enumerate())
    with pytest.raises(KeyError), fastpath.profile() as outer:
        with fastpath.disabled(), fastpath.profile() as inner:
            time.sleep(0.15)
        raise KeyError
    assert outer.total >= inner.total >= 0.15 and list(inner.seconds) == ["outside PyMC"]
    assert inner.verdict.startswith("The plugin was off") and "your own code" in outer.verdict
    assert capsys.readouterr().out.count("The block took") == 2
    assert not clocks.running and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    "names, call, activity",
    [
        (["pymc.distributions.distribution:Distribution.__new__"], "building the model", "graphs"),
        (["bambi.models:Model.fit", "pymc.sampling.mcmc:sample"], "pm.sample", "other"),
        (["pymc.model.core:Model.logp", "pymc.logprob.basic:logp"], "model.logp", "graphs"),
        (
            ["pytensor.compile.executor:Function.__call__", "numba.core.compiler:compile_extra"],
            "Function.__call__",
            "compiling",
        ),
    ],
)
def test_what_a_stack_means(names, call, activity):
    assert (stacks._call(names), stacks._activity(names)) == (call, activity)


def test_a_node_from_a_library_is_named_by_it_even_if_it_is_not_timed():
    node = pm.math.logdiffexp(pt.dscalar(), 1).owner
    with clocks.timing() as seconds:
        clocks.list_untimed([node])
    assert (nodes := _grouped(seconds)) == (ForeignNode("Switch", None, "pymc", None),)
    assert "- Switch from pymc: compiled by Numba" in repr(Profile(foreign=nodes))


def test_explain_and_verify_say_when_stock_cannot_build_the_density():
    with pm.Model():
        pm.CustomDist("y", dist=lambda size: pt.sin(pm.Normal.dist(size=size)), observed=[0.1])
        verdict = fastpath.explain().verdict
        assert verdict.startswith("Stock PyMC itself cannot") and "could not be derived" in verdict
        with pytest.raises(RuntimeError, match="Stock PyMC itself cannot"):
            fastpath.verify()


def test_explain_does_not_blame_stock_for_a_fault_of_the_plugins(monkeypatch):
    monkeypatch.setattr("pytensor_fastpath.rewrites.fusion.rules.Partition", None)
    with pytest.raises(TypeError):
        fastpath.explain(model_with(pt.exp))
