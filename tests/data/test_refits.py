"""A second fit of the same structure rewrites nothing, and a model that only looks alike does."""

import gc
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import optdb
from pytensor.compile.ops import FromFunctionOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.rewriting.basic import GraphRewriter

import pytensor_fastpath as fastpath
from pytensor_fastpath.integrations import compiling, reuse
from pytensor_fastpath.rewrites.data.hoisting import Hoist
from tests.data.test_nutpie import log_density

pytestmark = pytest.mark.compiles
QUIET = {"progressbar": False, "random_seed": 1}
SHORT = QUIET | {"tune": 20, "chains": 1, "compute_convergence_checks": False}


@contextmanager
def rewritten():
    """One call for each function that is rewritten in full."""
    with patch.object(Hoist, "apply", autospec=True, side_effect=Hoist.apply) as calls:
        yield calls


def counts(rows, prior=pm.HalfNormal, scale=1.0, transform="default", seed=0, **options):
    rng = np.random.default_rng([rows, seed])
    transforms = {} if transform == "default" else {"default_transform": transform}
    with pm.Model(coords={"row": range(rows)}, **options) as model:
        group = pm.Data("group", rng.integers(5, size=rows), dims="row")
        x = pm.Data("x", rng.normal(size=rows), dims="row")
        seen = pm.Data("seen", rng.poisson(3, rows), dims="row")
        level = pm.Normal("level", 0, prior("spread", 1.0, **transforms), shape=5)
        rate = pm.Deterministic("rate", pt.exp(level[group] + pm.Normal("b", 0, scale) * x))
        pm.Poisson("y", rate, observed=seen, dims="row")
    return model


def check(model, compiled=None):
    """Compares nutpie's log-density and gradient with stock's, interpreted."""
    compiled = compiled or nutpie.compile_pymc_model(model)
    flat = np.linspace(0.3, 0.7, compiled.n_dim)
    names, places, shapes = compiled.shape_info
    parts = list(zip(names, places, shapes, strict=True))[: len(model.free_RVs)]
    point = {name: flat[place].reshape(shape) for name, place, shape in parts}
    with fastpath.disabled(), pytensor.config.change_flags(cxx=""):
        expected = [
            compile_(mode="FAST_COMPILE")(point)
            for compile_ in (model.compile_logp, model.compile_dlogp)
        ]
    _, value, gradient = log_density(compiled, flat)
    np.testing.assert_allclose(value, expected[0], rtol=1e-10)
    np.testing.assert_allclose(gradient, expected[1], rtol=1e-8, atol=1e-10)


def analysed(model):
    with model:
        trace = pm.sample(10, nuts_sampler="nutpie", **SHORT)
        predicted = pm.sample_posterior_predictive(trace, **QUIET).posterior_predictive
        likelihood = pm.compute_log_likelihood(trace, progressbar=False).log_likelihood
    return [x.values for x in (trace.posterior["rate"], predicted["y"], likelihood["y"])]


def test_a_refit_on_other_rows_rewrites_nothing_and_draws_as_a_first_fit_does():
    analysed(counts(70))
    with rewritten() as calls:
        hit = analysed(counts(90))
    assert calls.call_count == 0
    reuse.clear()
    with rewritten() as calls:
        miss = analysed(counts(90))
    assert calls.call_count >= 4
    for again, first in zip(hit, miss, strict=True):
        np.testing.assert_array_equal(again, first)


@pytest.mark.parametrize("law", [pm.Bernoulli, pm.HalfNormal])
def test_a_model_with_longer_dims_gets_no_shapes_from_the_last(law):
    for length in (4, 8):
        with pm.Model(coords={"entry": range(length)}):
            other, one = law("other", 0.5, dims="entry"), pm.Normal("one", 1, 1e-9)
            pm.Deterministic("length", one * other.shape[0])
            for names in (["length"], None):
                trace = pm.sample(5, step=pm.Slice([one]), var_names=names, **SHORT)
                np.testing.assert_allclose(trace.posterior["length"], length)


def test_new_data_gets_its_own_derived_values():
    first = nutpie.compile_pymc_model(model := counts(70))
    with rewritten() as calls:
        again = nutpie.compile_pymc_model(other := counts(250))
        replaced = first.with_data(seen=np.arange(70))
    assert calls.call_count == 0
    assert set(first.shared_data) == {"x", "group"}  # which the deterministic reads
    check(other, again)
    check(model, first)
    model.set_data("seen", np.arange(70))
    check(model, replaced)


def test_models_that_only_look_alike():
    changes = {"prior": pm.Exponential}, {"scale": 2.5}, {"transform": None}, {"seed": 1}
    for change in ({}, *changes):
        check(counts(70, **change))


def test_check_bounds_is_in_the_key():
    for checks in (True, False, True):
        with pm.Model(check_bounds=checks) as model:
            pm.Beta("p", pm.Flat("a"), 1.0, observed=0.5)
        assert np.isneginf(model.compile_logp()({"a": -0.5})) == checks
        assert np.isneginf(log_density(nutpie.compile_pymc_model(model), [-0.5])[1]) == checks


def test_a_global_that_a_custom_density_or_an_op_reads():
    shift = {}

    shifted = FromFunctionOp(
        lambda x: np.asarray(x + shift["op"]), [pt.dscalar], [pt.dscalar], None
    )

    for shift["density"], shift["op"] in ((1.0, 1.0), (2.0, 1.0), (2.0, 3.0)):
        with pm.Model() as model:
            pm.CustomDist("x", logp=lambda x: -((x - shift["density"]) ** 2))
        check(model)
        x = pt.dscalar()
        assert (
            pm.pytensorf.compile([x], x + shifted(pt.constant(0.0, dtype="float64")))(0)
            == shift["op"]
        )


def test_initial_values_and_coordinates():
    for start, labels in ((1.0, "ab"), (50.0, "cd"), (50.0, "efg")):
        with pm.Model(coords={"kind": list(labels)}) as model:
            pm.Normal("x", dims="kind", initval=np.full(len(labels), start))
        compiled = nutpie.compile_pymc_model(model)
        assert list(compiled.coords["kind"]) == list(labels)
        np.testing.assert_allclose(compiled.initial_point_func(0), start, atol=1)


def test_transforms_that_differ_only_in_their_parameters():
    transforms = pm.distributions.transforms
    bounded = [transforms.Interval(0, upper) for upper in (1.0, 2.0)]
    for transform in (*bounded, transforms.log, transforms.logodds):
        with pm.Model() as model:
            pm.Normal("x", shape=2, transform=transform, initval=np.full(2, 0.5))
        check(model)


def test_pymcs_own_sampler_tells_models_apart_that_look_alike():
    shift = {}

    def draws(start=0.0, labels="ab", transform=None, checks=True):
        with pm.Model(coords={"kind": list(labels)}, check_bounds=checks):
            density = lambda x: -((x - shift["x"]) ** 2)  # noqa: E731
            options = {"transform": transform} if transform else {}
            pm.CustomDist("x", logp=density, dims="kind", initval=np.full(2, 1 + start), **options)
            pm.Gamma("y", pm.Normal("shape", 1), 1, observed=0.5)
            return pm.sample(5, nuts_sampler="pymc", **SHORT | {"tune": 5}).posterior["x"]

    log = pm.distributions.transforms.log
    changes = {}, {"start": 3.0}, {"labels": "cd"}, {"transform": log}, {"checks": False}
    cases = [*((0.0, change) for change in changes), (4.0, {})]
    in_turn = [draws(**change) for shift["x"], change in cases]
    for (shift["x"], change), after_others in zip(cases[1:], in_turn[1:], strict=True):
        reuse.clear()
        assert draws(**change).equals(after_others)


def test_a_global_that_a_custom_draw_reads():
    shift = {}
    for shift["dist"], shift["random"] in ((1.0, 1.0), (2.0, 1.0), (2.0, 3.0)):
        with pm.Model():
            pm.CustomDist("a", dist=lambda size: pm.Normal.dist(shift["dist"], 1e-9, size=size))
            pm.CustomDist("b", random=lambda rng, size: np.full(size or (), shift["random"]))
            prior = pm.sample_prior_predictive(2, random_seed=1).prior
        np.testing.assert_allclose([prior["a"][0, 0], prior["b"][0, 0]], [*shift.values()], 1e-6)


def regression(matrix, wrap=pm.Data):
    with pm.Model() as model:
        mean = wrap("X", matrix) @ pm.Normal("b", shape=matrix.shape[1])
        pm.Normal("y", mean, observed=wrap("seen", np.sin(np.arange(len(matrix)))))
    return model


def as_array(name, x):
    return pt.as_tensor(x)


@pytest.mark.parametrize("wrap", [pm.Data, as_array], ids=["data", "array"])
def test_an_array_that_changes_in_place_and_is_no_longer_one_hot(wrap):
    matrix = np.eye(40)[np.arange(400) % 40]
    twin = regression(matrix.copy(), wrap)
    check(regression(matrix, wrap))
    with rewritten() as calls:
        compiled = nutpie.compile_pymc_model(twin)
    assert calls.call_count == 0
    matrix[7, 3] = 2.0
    check(regression(matrix, wrap))
    check(twin, compiled)
    check(twin)


def test_a_kept_function_does_not_follow_another_models_array():
    x, first = pt.dvector(), np.arange(3.0)
    pm.pytensorf.compile([x], x * first)
    second = pm.pytensorf.compile([x], x * first.copy())
    first += 1
    np.testing.assert_array_equal(second(np.ones(3)), [0, 1, 2])
    np.testing.assert_array_equal(pm.pytensorf.compile([x], x * first)(np.ones(3)), [1, 2, 3])


@pytest.mark.parametrize(
    "read", [lambda x: x.get_value(), lambda x: (x + 0).eval(mode="FAST_COMPILE")]
)
def test_a_rule_that_reads_a_shared_variable_is_run_each_time(read):
    class Freeze(GraphRewriter):
        def apply(self, fgraph):
            for x in (x for x in fgraph.inputs if isinstance(x, SharedVariable)):
                fgraph.replace(x, pt.constant(read(x), dtype=x.dtype))

    x, data = pt.dscalar(), pytensor.shared(np.array(1.0))
    pm.pytensorf.compile([x], x + data)
    optdb.register("freeze_for_a_test", Freeze(), "fast_run", position=0.5)
    try:
        for value in (2.0, 3.0):
            data.set_value(value)
            function = pm.pytensorf.compile([x], x + data)
            data.set_value(0.0)
            assert function(1) == 1 + value
    finally:
        [rewriter] = optdb.__db__.pop("freeze_for_a_test")
        optdb._names.remove("freeze_for_a_test")
        for members in optdb.__db__.values():
            members.discard(rewriter) if hasattr(members, "discard") else members.pop(rewriter, 0)


def test_the_mode_and_the_flags_are_in_the_key():
    x = pt.dscalar()

    def value(**options):
        return pm.pytensorf.compile([x], pt.log(1 + x), **options)(1e-20)

    assert value() == 1e-20
    assert value(mode=pytensor.compile.get_default_mode().excluding("local_log1p")) == 0
    with rewritten() as calls:
        value()
        assert calls.call_count == 0
        with pytensor.config.change_flags(floatX="float32"):
            value()
    assert calls.call_count == 1


def test_the_cache_is_bounded_and_keeps_no_model_or_data():
    analysed(model := counts(70))
    references = [weakref.ref(x) for x in (model, model["seen"], model["x"], model["y"])]
    del model
    for _ in range(3):  # a weak dictionary lets go of its values only after a collection
        gc.collect()
    assert reuse._kept
    assert [x() for x in references] == [None] * 4
    x = pt.dvector()
    with patch.object(reuse, "_MOST_BYTES", 2**20):
        for n in range(8):
            pm.pytensorf.compile([x], x + np.arange(10_000.0) + n, mode="FAST_COMPILE")
    assert 1 <= len(reuse._kept) < 8
    assert sum(entry.bytes for entry in reuse._kept.values()) <= 2**20


@pytest.mark.parametrize(
    "matrix, is_open",
    [
        (np.cos(np.arange(600.0)).reshape(200, 3), True),
        (np.cos(np.arange(900.0)).reshape(300, 3), False),
        (np.cos(np.arange(9000.0)).reshape(225, 40), False),
        (np.eye(5)[np.arange(200) % 5], False),
    ],
    ids=["small", "long", "wide", "sparse"],
)
@pytest.mark.parametrize("wrap", [pm.Data, as_array], ids=["data", "array"])
def test_only_small_dense_data_stays_out_of_the_graph(matrix, is_open, wrap):
    check(regression(matrix, wrap))
    with rewritten() as calls:
        compiled = nutpie.compile_pymc_model(model := regression(2 * matrix[3:], wrap))
    assert (calls.call_count == 0) == is_open
    check(model, compiled)


@contextmanager
def opened():
    """For each log-density, whether its data stayed out of the graph."""
    outcomes, original = [], compiling.with_open_rows

    def noted(*arguments):
        outcomes.append((result := original(*arguments)) is not None)
        return result

    with patch.object(compiling, "with_open_rows", noted):
        yield outcomes


@pytest.mark.parametrize(
    "rows, options, is_open",
    [
        (200, {"draws": 10**6}, True),
        (600, {"draws": 500, "chains": 2}, True),
        (600, {}, False),
        (1100, {"draws": 1, "tune": 1}, False),
    ],
)
def test_a_long_run_fixes_the_data_that_would_slow_its_steps(rows, options, is_open):
    with (
        regression(np.cos(np.arange(3.0 * rows)).reshape(rows, 3)),
        opened() as outcomes,
        patch.object(nutpie, "sample", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        pm.sample(nuts_sampler="nutpie", **QUIET, **options)
    assert outcomes == [is_open]


@pytest.mark.parametrize(
    "term, is_open",
    [
        (lambda x, b: pt.sin(x * b[0]), True),
        (lambda x, b: pt.sin(x * b[0])[x > 0], False),
        (lambda x, b: pt.where(x > 0, pt.sin(x * b[0]), pt.exp(x * b[1])), False),
        (lambda x, b: pt.sin(pt.stack([x, -x], 1) @ b.reshape((2, 2))), False),
        (lambda x, b: pt.sin(np.tri(60) @ (x * b[0])), False),
    ],
    ids=["plain", "mask", "choice", "product", "structure"],
)
def test_data_is_fixed_where_it_decides_the_work(term, is_open):
    with pm.Model() as model, opened() as outcomes:
        pm.Potential("y", term(pm.Data("x", np.cos(np.arange(60.0))), pm.Normal("b", shape=4)))
        check(model)
    assert outcomes == [is_open]


def test_a_refit_on_plain_arrays_of_another_length_shares_only_the_rewriting():
    def model(rows, levels=5):
        rng = np.random.default_rng(rows)
        with pm.Model() as model:
            level = pm.Normal("level", np.zeros(levels))[rng.integers(levels, size=rows)]
            rate = pt.exp(level + pm.Normal("b") * rng.normal(size=rows))
            pm.Poisson("y", rate, observed=rng.poisson(2, rows))
        return model

    compiled = nutpie.compile_pymc_model(first := model(70))
    with rewritten() as calls:
        again = nutpie.compile_pymc_model(second := model(90))
    assert calls.call_count == 0 and not again.shared_data
    check(second, again)
    check(first, compiled)
    check(model(60, levels=60))  # as many rows as parameters


def test_lengths_that_disagree_still_raise():
    with pm.Model() as model:
        trials, seen = pm.Data("trials", np.arange(60) + 9), pm.Data("seen", np.arange(60) % 9)
        pm.Binomial("y", trials, pm.Beta("p", 1, 1), observed=seen)
        check(model)
        pm.set_data({"trials": np.arange(70) + 9})
        with pytest.raises((ValueError, AssertionError)):
            pm.sample(5, nuts_sampler="nutpie", **SHORT)


def test_two_functions_never_share_a_scan_that_stock_runs():
    def scans():
        x = pt.dscalar()
        steps = pytensor.scan(pt.sin, outputs_info=[x], n_steps=3, return_updates=False)
        nodes = pm.pytensorf.compile([x], steps, mode="FAST_COMPILE").maker.fgraph.apply_nodes
        return [node.op for node in nodes if hasattr(node.op, "inner_outputs")]

    [first], [second] = scans(), scans()
    assert first is not second
