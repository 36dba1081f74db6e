"""What PyMC does before its first draw waits for no C++ compiler, and builds nothing in vain."""

import gc
import inspect
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.sampling.mcmc import assign_step_methods
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.link.c.basic import CLinker

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from pytensor_fastpath.compiler.codegen import background, threads
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.integrations import gradient_check, log_densities, python_mode
from pytensor_fastpath.integrations.garbage import rare_full_collections
from pytensor_fastpath.integrations.gradient_check import is_differentiable
from pytensor_fastpath.rewrites.data import hoisting
from pytensor_fastpath.rewrites.data.ops import FixedData
from pytensor_fastpath.rewrites.framework import remarks
from pytensor_fastpath.rewrites.framework.origins import user_line
from pytensor_fastpath.rewrites.framework.values import value_of
from tests.helpers import run_python

pytestmark = pytest.mark.compiles
links_inner_graphs_to_c = pytest.mark.skipif(
    compat.VERSION < (3,) or not pytensor.config.cxx, reason="inner graphs take the default mode"
)


@pytest.fixture
def c_links():
    """Each request for a node's C code, which then runs in Python."""
    with patch.object(CLinker, "make_thunk", side_effect=NotImplementedError) as requests:
        yield requests


def test_initial_points_and_folded_constants_need_no_c_code(c_links):
    with pm.Model() as model:
        pm.LKJCholeskyCov("root", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.AR("series", [0.5], init_dist=pm.Normal.dist(2), shape=5)
        x = pt.dvector()
        pm.Normal("folded", OpFromGraph([x], [pt.exp(x) + 1])(pt.as_tensor(np.zeros(2))))
    point = model.initial_point(random_seed=0)
    np.testing.assert_array_equal(point["series"], 2)
    np.testing.assert_array_equal(point["folded"], 2)
    model.logp()
    assert not c_links.called


def test_a_python_function_does_not_load_the_c_loop():
    printed = run_python("""
        import sys, pytensor_fastpath, pytensor.tensor as pt
        x = pt.dscalar()
        print((x + 1).eval({x: 1}, mode="FAST_COMPILE"), "pytensor.link.c.cvm" in sys.modules)
    """)
    assert printed == "2.0 False"


def inner(formula):
    x = pt.dvector()
    return pytensor.function([x], OpFromGraph([x], [formula(x)])(x), mode="FAST_COMPILE")


@links_inner_graphs_to_c
def test_an_inner_node_gets_its_c_code_after_many_calls(c_links):
    fn = inner(pt.log)
    for _ in range(python_mode._MOST_PYTHON_STEPS):
        assert fn(np.ones(1)) == 0
    assert not c_links.called
    assert fn(np.ones(1)) == fn(np.ones(1)) == 0 and c_links.call_count == 1


@links_inner_graphs_to_c
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_node_that_python_loops_over_gets_its_c_code_for_a_large_array(c_links):
    assert np.isnan(inner(pt.log)(-np.ones(10_000))).all() and not c_links.called
    inner(pt.softplus)(np.ones(10_000))
    assert c_links.call_count == 1


@links_inner_graphs_to_c
def test_inner_graphs_are_stocks_while_the_plugin_is_off(c_links):
    with fastpath.disabled():
        inner(pt.log)
    assert c_links.called


class BlackBox(pt.Op):
    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0]


@pytest.mark.parametrize(
    "formula, is_sure",
    [
        (lambda x: pt.ones(3)[pt.argmax(pt.stack([x, -x]))] * pt.floor(x), True),
        (lambda x: x + BlackBox()(pt.dscalar() * 0 + 1), True),
        (BlackBox(), False),
        (lambda x: pt.iv(1.5, x) + pt.iv(x, 1.5), False),
        (lambda x: pytensor.gradient.undefined_grad(x), False),
    ],
)
def test_step_methods_are_chosen_as_in_stock(formula, is_sure):
    with pm.Model() as model:
        pm.Potential("term", formula(pm.Normal("x")) + pm.Gamma("y", 2, 1) * pm.Poisson("n", 1))
    assert is_differentiable(model.logp(), model.continuous_value_vars) == is_sure
    ours = assign_step_methods(model)
    with fastpath.disabled():
        assert ours == assign_step_methods(model)


def test_the_collectors_thresholds_are_restored():
    before = gc.get_threshold()
    with pytest.raises(KeyError), rare_full_collections():
        with rare_full_collections():
            inside = gc.get_threshold()
        assert gc.get_threshold() == inside != before
        raise KeyError
    assert gc.get_threshold() == before


def test_a_prior_computes_its_basis_once_and_draws_the_same_numbers():
    def prior():
        return pm.sample_prior_predictive(3, random_seed=1, return_inferencedata=False)

    with pm.Model(coords={"k": range(4)}) as model:
        basis = pt.sin(pm.Data("t", np.arange(50.0))[:, None] * np.arange(4))
        a, b = pm.Normal("a", dims="k"), pm.Normal("b", dims="k")
        pm.Normal("c", pm.Deterministic("A", pt.ones(b.shape) * a).sum() + basis @ b)
        with remarks.collecting() as found:
            fixed = prior()
        assert "data" in {remark.family for remark in found if remark.fired}
        with patch("pytensor_fastpath.integrations.compiling.current", lambda: None):
            live = prior()
        for name in live:
            np.testing.assert_allclose(fixed[name], live[name], rtol=1e-12)
        model.set_data("t", np.arange(7.0))
        assert prior()["c"].shape == (3, 7)


def test_the_prior_of_a_custom_time_series_is_one_kernel():
    def series(slope, size):
        def step(x, slope):
            after = slope[0] * x + pm.Normal.dist(sigma=1e-9)
            return after, pm.pytensorf.collect_default_updates([after])

        return pytensor.scan(step, None, [pt.ones((), "float64")], [slope], n_steps=60)[0]

    fn = pm.compile([], pm.CustomDist.dist(pm.Normal.dist([0.9], 1e-9), dist=series))
    assert fastpath.explain(fn).obstacles == ()
    np.testing.assert_allclose(fn(), 0.9 ** np.arange(1, 61), atol=1e-6)


@pytest.mark.parametrize("sampler", ["pymc", "nutpie"])
def test_the_log_density_that_chose_the_step_is_the_one_that_is_sampled(sampler):
    from pymc.model import core

    built = core.transformed_conditional_logp
    options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
    counts = []
    for release in (log_densities.release, lambda cost: None):
        with (
            pm.Model(),
            patch.object(log_densities, "release", release),
            patch.object(core, "transformed_conditional_logp", side_effect=built) as builds,
        ):
            pm.Normal("y", pm.Normal("x"), observed=[1.0])
            pm.sample(5, tune=5, nuts_sampler=sampler, **options)
        counts.append(builds.call_count)
    assert counts[0] < counts[1]


def test_nutpie_imports_neither_numba_nor_plots_until_they_are_needed():
    printed = run_python(
        """
import sys, warnings, pymc as pm, pytensor_fastpath, nutpie
from importlib.metadata import version
with pm.Model():
    pm.Normal("x")
    options = {"progressbar": False, "compute_convergence_checks": False}
    trace = pm.sample(5, tune=5, nuts_sampler="nutpie", **options)
if version("arviz") >= "1":
    assert not {"arviz", "numba"} & set(sys.modules)
    warnings.filterwarnings("error", "registration of accessor")
    assert trace.azstats.ess and trace.posterior["x"].linalg.det
import arviz
assert sys.modules["nutpie.sample"].arviz.from_dict is arviz.from_dict and arviz.summary
host = nutpie.compile_pymc
host.make_extraction_fn(None, {}, [], None)
print(type(host.address_as_void_pointer).__module__)
"""
    )
    assert "numba.core.extending" in printed


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "bool"])
def test_the_ops_that_are_taken_to_have_gradients_have_them(dtype):
    x, flags = pt.vector(dtype=dtype), pt.vector(dtype="bool")
    results = [x[None], x.sum(), x.all(), flags & flags, flags | flags, pt.switch(x, x, x)]
    y = x.astype("int8") if dtype == "bool" else x
    binary = (pt.add, pt.sub, pt.mul, pt.true_div, pt.pow, pt.lt, pt.le, pt.gt, pt.ge, pt.eq)
    unary = (pt.neg, pt.sqr, pt.sqrt, pt.exp, pt.log, pt.log1p, pt.sigmoid, pt.softplus, pt.gammaln)
    nodes = [z.owner for z in (*results, *(f(x, y) for f in binary), *(f(y) for f in unary))]
    assert set(map(gradient_check._class_of, nodes)) == gradient_check._DIFFERENTIABLE
    for node in nodes:
        assert gradient_check._has_gradient(node, [True] * len(node.inputs)), node


@pytest.mark.parametrize("is_early", [True, False])
def test_virtual_subclasses_of_ops_are_still_recognised_and_rewritten(is_early):
    printed = run_python(f"""
        import pytensor.tensor as pt
        from pytensor.graph.rewriting.basic import OpToRewriterTracker, node_rewriter
        {"" if is_early else "import pytensor_fastpath"}
        class Family(pt.Op): pass
        class Member(pt.Op): perform = None
        print(isinstance(Member(), Family))
        Family.register(Member)
        import pytensor_fastpath
        tracker = OpToRewriterTracker()
        tracker.add_tracker(node_rewriter([Family])(lambda fgraph, node: None))
        counts = [len(tracker.get_trackers(x)) for x in (Member(), pt.exp)]
        print(isinstance(Member(), Family), counts)
    """)
    assert printed.split("\n") == ["False", "True [1, 0]"]


@pytest.mark.parametrize(
    "definition",
    [
        "class Anything(pt.Op): __subclasshook__ = hook",
        "Anything = type('Anything', (pt.Op,), {}); Anything.__subclasshook__ = hook",
        "Anything = type('Both', (type(pt.Op), Lenient), {})('Anything', (pt.Op,), {})",
    ],
    ids=["hook", "assigned", "metaclass"],
)
def test_instance_checks_are_plain_while_the_switch_is_on_and_no_class_needs_more(definition):
    code = f"""
        import abc, pytensor_fastpath as fastpath, pymc, pytensor.tensor as pt
        is_plain = lambda: type(pt.Op).__instancecheck__ is not abc.ABCMeta.__instancecheck__
        assert not is_plain()
        fastpath.enable()
        with fastpath.disabled():
            assert not is_plain()
        assert is_plain()
        hook = classmethod(lambda cls, other: cls is Anything or NotImplemented)
        class Lenient(abc.ABCMeta):
            __instancecheck__ = lambda cls, x: True
        {definition}
        with fastpath.disabled():
            pass
        print(isinstance(pt.exp, Anything))
    """
    assert run_python(code, PYTENSOR_FASTPATH="0") == "True"


def test_a_rewritten_graph_still_names_the_users_line():
    x = pt.dvector()
    line, y = inspect.currentframe().f_lineno, pt.sin(pt.log(1 + x))
    mode = Mode("py", "fast_run").excluding("fusion")
    [result] = pm.compile([x], y, mode=mode).maker.fgraph.outputs
    assert user_line([result]) == f"{__file__}:{line}"


def test_a_compile_in_the_background_ends_before_a_fork_and_reports_its_error(monkeypatch):
    monkeypatch.setattr(threads, "free_cores", lambda: 1)
    assert background.started(bytes) is bytes
    monkeypatch.setattr(threads, "free_cores", lambda: 2)
    interval, calls = sys.getswitchinterval(), []

    def fails():
        calls.append(threading.current_thread())
        raise KeyError

    with pytest.raises(KeyError):
        background.started(fails)()
    assert calls[0] is not calls[1] is threading.current_thread()
    result = background.started(lambda: time.sleep(0.05) or calls.clear() or b"code")
    if hasattr(os, "fork"):
        with warnings.catch_warnings(action="ignore"):
            if not (child := os.fork()):
                os._exit(len(calls))
        assert os.waitpid(child, 0)[1] == 0
    assert result() == b"code" and sys.getswitchinterval() == interval


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_for_another_threads_compile():
    has_begun = threading.Event()

    def compile_():
        with background.lock:
            has_begun.set()
            time.sleep(0.1)

    (thread := threading.Thread(target=compile_)).start()
    has_begun.wait()
    if not (child := os.fork()):
        os._exit(not is_free(background.lock))
    thread.join()
    assert os.waitpid(child, 0)[1] == 0 and is_free(background.lock)


def is_free(lock):
    """Whether another thread can take the lock."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: lock.acquire(blocking=False) and not lock.release()).result()


def test_other_threads_can_compile_while_a_task_runs_beside_a_compile():
    states = []
    with background.meanwhile(lambda: states.append(is_free(background.lock))), background.lock:
        with background.lock:
            background.overlapped(bytes)
        states.append(is_free(background.lock))
    assert states == [True, False]


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it signals a thread")
def test_a_compile_outlives_ctrl_c_and_keeps_a_new_switch_interval(monkeypatch, interruptible):
    monkeypatch.setattr(threads, "free_cores", lambda: 2)
    may_end, usual = threading.Event(), sys.getswitchinterval()

    def work():
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return may_end.wait(10)

    try:
        result = background.started(work)
        with pytest.raises(KeyboardInterrupt):
            result()
        assert background._latest[0].is_alive()
        sys.setswitchinterval(0.5)
        may_end.set()
        assert result() and sys.getswitchinterval() == pytest.approx(0.5)
    finally:
        sys.setswitchinterval(usual)


def test_data_and_fallbacks_are_computed_without_c_code(c_links):
    x = pt.dvector()
    steps = pytensor.scan(pt.add, [x], [x[0]], return_updates=False)
    result, values = OpFromGraph([x], [steps * 2])(x), np.arange(3.0)
    on_data = pytensor.graph.clone_replace(result, {x: FixedData(values, None)()})
    [interpreted] = Subgraph.between([x], [result]).interpreter()(values)
    results = interpreted, value_of(on_data), *hoisting._evaluated([on_data])
    np.testing.assert_array_equal(results, [[0, 2, 6]] * 3)
    assert not c_links.called


@pytest.mark.parametrize("compiles", [True, False])
def test_a_task_beside_a_compile_runs_once_and_raises_outside_it(compiles):
    events = []

    def task():
        events.append("task")
        raise KeyError

    with pytest.raises(KeyError), background.meanwhile(task):
        for _ in range(2 * compiles):
            assert background.overlapped(lambda: b"code") == b"code"
        events.append("end")
    assert events == (["task", "end"] if compiles else ["end", "task"])
