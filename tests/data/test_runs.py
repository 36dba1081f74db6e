"""Fixed data, through each of PyMC's and nutpie's ways in."""

import pickle

import cloudpickle
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op

import pytensor_fastpath as fastpath
from pytensor_fastpath.integrations import runs
from pytensor_fastpath.rewrites.framework import remarks

QUIET = {"progressbar": False, "random_seed": 1}
SHORT = {"draws": 60, "tune": 60, "chains": 1, "compute_convergence_checks": False, **QUIET}


def data(slope, n=40):
    x = np.linspace(0, 1, n)
    return {"x": x, "seen": slope * np.exp(x) + 1e-3}


def build(slope=1.0):
    """The posterior of b is narrow, around the slope of the data."""
    with pm.Model(coords={"row": range(40)}) as model:
        x, seen = (pm.Data(name, value, dims="row") for name, value in data(slope).items())
        centre = pm.Deterministic("centre", pm.Normal("b", 0, 5) * pm.math.exp(x), dims="row")
        pm.Normal("y", centre, 0.5, observed=seen, dims="row")
    return model


def hoists(call):
    with remarks.collecting() as found:
        result = call()
    return result, "hoist_data" in [remark.rule for remark in found]


def mean_of(trace):
    return float(trace.posterior["b"].mean())


def estimate(point):
    return float(np.asarray((point if isinstance(point, dict) else point.posterior)["b"]).item())


RUNS = {
    "nuts": lambda: mean_of(pm.sample(nuts_sampler="pymc", **SHORT)),
    "given nuts": lambda: mean_of(pm.sample(step=pm.NUTS(), **SHORT)),
    "slice": lambda: mean_of(pm.sample(step=[pm.Slice()], **SHORT)),
    "metropolis": lambda: mean_of(pm.sample(step=pm.Metropolis(scaling=0.3), **SHORT)),
    "smc": lambda: mean_of(pm.sample_smc(60, chains=1, cores=1, **QUIET)),
    "map": lambda: estimate(pm.find_MAP(progressbar=False)),
    "advi": lambda: pm.fit(300, obj_optimizer=pm.adam(learning_rate=0.05), **QUIET).mean.eval()[0],
}


@pytest.mark.parametrize("run", RUNS)
def test_each_run_uses_the_data_of_its_time(run):
    with build():
        pm.Normal("other")  # PyMC 5 fits a lone number with shapes too vague to fix
        assert hoists(RUNS[run]) == (pytest.approx(1, abs=0.2), True)
        pm.set_data(data(-1.0, 25), coords={"row": range(25)})
        assert hoists(RUNS[run]) == (pytest.approx(-1, abs=0.2), True)


@pytest.mark.parametrize("step", [lambda: None, pm.NUTS], ids=["chosen", "given"])
def test_nuts_beside_a_discrete_step_fixes_the_data_but_not_the_latent(step):
    with build(-1.0) as model:
        sign = pm.Bernoulli("sign", 0.5, initval=0)
        pm.Normal("z", pm.Normal("c") + 4 * sign, 0.1, observed=4.0)
        pm.Potential("forced", 50.0 * sign)
        assert "hoist_data" in [remark.rule for remark in fastpath.explain(model).fired]
        for slope in (-1.0, 1.0):
            pm.set_data(data(slope))
            trace = pm.sample(step=step(), **SHORT)
            assert mean_of(trace) == pytest.approx(slope, abs=0.2)
            assert float(trace.posterior["c"].mean()) == pytest.approx(0, abs=0.2)


@pytest.mark.compiles
@pytest.mark.parametrize(
    "options",
    [
        {"nuts_sampler": "pymc", "chains": 2, "cores": 2, "mp_ctx": "spawn"},
        pytest.param({"nuts_sampler": "nutpie"}, marks=pytest.mark.smoke),
        {"nuts_sampler": "numpyro"},
    ],
    ids=lambda options: options["nuts_sampler"],
)
def test_compiled_samplers(options):
    with build(2.0):
        trace, hoisted = hoists(lambda: pm.sample(**SHORT | options))
    assert hoisted and mean_of(trace) == pytest.approx(2, abs=0.1)
    expected = trace.posterior["b"].values[..., None] * np.exp(data(2.0)["x"])
    np.testing.assert_allclose(trace.posterior["centre"], expected)


def test_the_model_and_the_trace_are_as_without_the_plugin():
    def sample():
        trace = pm.sample(nuts_sampler="pymc", **SHORT | {"draws": 5, "tune": 0})
        return pm.compute_log_likelihood(trace, progressbar=False)

    with build() as model:
        before = dict(model.named_vars), model["x"].get_value(borrow=True)
        ours = sample()
        with fastpath.disabled():
            stock = sample()
    assert dict(model.named_vars) == before[0] and model["x"].get_value(borrow=True) is before[1]
    for group in ("posterior", "constant_data", "observed_data", "log_likelihood"):
        assert list(ours[group].variables) == list(stock[group].variables)
        for name, values in stock[group].variables.items():
            assert ours[group][name].dims == values.dims
            np.testing.assert_allclose(ours[group][name], values)


def test_a_step_that_the_user_made_follows_later_data():
    with build() as model:
        step = pm.Slice()
        pm.sample(step=step, **SHORT)
        before = step.logp(np.ones(1))
        model.set_data("seen", np.zeros(40))
    assert step.logp(np.ones(1)) < before - 100


def test_a_callback_may_set_data():
    with build() as model:
        callback = lambda **_: model.set_data("seen", data(3.0)["seen"])  # noqa: E731
        trace, hoisted = hoists(lambda: pm.sample(step=pm.Slice(), callback=callback, **SHORT))
        assert not hoisted and mean_of(trace) == pytest.approx(3, abs=0.2)
        pm.Normal("other")
        assert not hoists(lambda: pm.fit(2, callbacks=[lambda *_: None], **QUIET))[1]
        checks = [pm.variational.callbacks.CheckParametersConvergence()]
        assert hoists(lambda: pm.fit(2, callbacks=checks, **QUIET))[1]


def test_a_users_step_method_may_set_data():
    class Setting(pm.Slice):
        def step(self, point):
            model.set_data("seen", data(3.0)["seen"])
            return super().step(point)

    with build() as model:
        assert mean_of(pm.sample(step=Setting(), **SHORT)) == pytest.approx(3, abs=0.2)


def test_an_inference_can_be_refined_on_new_data():
    with build():
        inference = pm.ADVI(random_seed=1)
        pm.fit(2, inference, obj_optimizer=pm.adam(learning_rate=0.05), progressbar=False)
        pm.set_data(data(-1.0))
        inference.refine(300, progressbar=False)
    assert inference.approx.mean.eval()[0] == pytest.approx(-1, abs=0.2)


def test_minibatches_stay_random():
    with pm.Model():
        x, seen = pm.Minibatch(*(pm.Data(*item) for item in data(2.0).items()), batch_size=1)
        pm.Normal("y", pm.Normal("b", 0, 5) * pm.math.exp(x), observed=seen, total_size=40)
        losses = pm.fit(
            30, obj_optimizer=pm.sgd(learning_rate=0), start_sigma={"b": 1e-9}, **QUIET
        ).hist
    assert np.ptp(losses) > 5


def test_pymcs_frozen_model_follows_new_data():
    transforms = pytest.importorskip("pymc.model.transform.optimization")
    if not hasattr(transforms, "freeze_model"):
        pytest.skip("this PyMC has no frozen models")
    with transforms.freeze_model(build()):
        RUNS["nuts"]()
        pm.set_data(data(-1.0))
        assert RUNS["nuts"]() == pytest.approx(-1, abs=0.2)


@pytest.mark.compiles
def test_nutpies_with_data():
    def mean(compiled):
        return mean_of(nutpie.sample(compiled, draws=60, tune=60, chains=1, progress_bar=False))

    model = build()
    first, hoisted = hoists(lambda: nutpie.compile_pymc_model(model, var_names=["b"]))
    second = first.with_data(**data(-1.0))
    assert hoisted and second.compiled_logp_func is first.compiled_logp_func
    assert list(map(mean, (first, second))) == pytest.approx([1, -1], abs=0.1)
    np.testing.assert_array_equal(model["seen"].get_value(), data(1.0)["seen"])
    pm.set_data(data(3.0), model)
    again = nutpie.compile_pymc_model(model, var_names=["b"])
    assert again.compiled_logp_func is first.compiled_logp_func
    assert [mean(again), mean(first)] == pytest.approx([3, 1], abs=0.1)
    with model:
        pm.Potential("added since", -1e6 * model["b"] ** 2)
    assert mean(second.with_data(**data(2.0, 25), row=25)) == pytest.approx(2, abs=0.1)
    with pytest.raises(KeyError, match="Unknown shared variable"):
        first.with_data(other=1)
    with pytest.raises(ValueError, match="must have rank 1"):
        first.with_data(x=np.eye(2))


@pytest.mark.compiles
def test_a_refit_follows_shapes_that_depend_on_values():
    with pm.Model():
        x, b = pm.Data("x", [1.0, 2, 3, -4]), pm.Normal("b", 1, 1e-4)
        pm.Deterministic("above", b * x[x > 0])
        pm.Deterministic("below", b * x[x < 0])
        pm.sample(nuts_sampler="nutpie", **SHORT)
        pm.set_data({"x": [1.0, 2, -3, -4]})
        draws = pm.sample(nuts_sampler="nutpie", **SHORT).posterior
    np.testing.assert_allclose(draws["above"][0, -1], [1, 2], atol=0.01)
    np.testing.assert_allclose(draws["below"][0, -1], [-3, -4], atol=0.01)


def test_a_function_that_the_users_code_compiles_in_a_run_follows_later_data():
    class BlackBox(Op):
        itypes = otypes = (pt.dscalar,)
        function = None

        def perform(self, node, inputs, outputs):
            self.function = self.function or pm.compile([v], -((v - x.mean()) ** 2))
            outputs[0][0] = np.asarray(self.function(*inputs))

    with pm.Model():
        x, v = pm.Data("x", [1.0, 2, 3]), pt.dscalar()
        pm.Potential("p", BlackBox()(pm.Flat("b")))
        for values in ([1.0, 2, 3], [30.0, 40, 50]):
            pm.set_data({"x": values})
            found = pm.find_MAP(method="Powell", progressbar=False)
            assert estimate(found) == pytest.approx(values[1])


def test_the_entry_points_still_pickle_and_report_faulty_calls():
    assert pickle.loads(pickle.dumps(pm.sample)) is cloudpickle.loads(cloudpickle.dumps(pm.sample))
    with pytest.raises(TypeError, match="No model on context stack"):
        pm.sample()


def test_with_the_switch_off_nothing_is_fixed():
    with build(), fastpath.disabled():
        assert not hoists(RUNS["map"])[1]


@pytest.mark.compiles
def test_a_function_that_outlives_its_run_follows_later_data():
    with pm.Model() as model:
        x, scale = pm.Data("x", np.zeros(3)), pt.dscalar()
        with runs.running(runs.data_for_a_run(model), model):
            fn = pm.pytensorf.compile([scale], scale * pt.exp(x).sum())
            assert fn(1.0) == 3
        pm.set_data({"x": np.zeros(5)})
    assert fn(1.0) == pickle.loads(pickle.dumps(fn))(1.0) == 5
