"""PyMC's functions behave as before while the plugin is hooked into them."""

import gc
import inspect
import warnings
import weakref

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath.integrations.runs import fixable_data, running
from pytensor_fastpath.rewrites.framework import remarks
from tests.data.test_runs import build, estimate
from tests.helpers import run_python


def test_givens_may_replace_data():
    with build() as model, running(fixable_data(model)):
        b = pt.dscalar()
        fn = pm.compile([b], (b * model["x"]).sum(), givens={model["x"]: pt.ones(7, "float64")})
    assert fn(2) == 14


def test_givens_in_a_fit():
    with build() as model:
        pm.Normal("other")
        givens = {model["seen"]: pytensor.shared(-model["seen"].get_value())}
        options = {"obj_optimizer": pm.adam(learning_rate=0.05), "progressbar": False}
        fit = pm.fit(300, fn_kwargs={"givens": givens}, random_seed=1, **options)
    assert fit.mean.eval()[0] == pytest.approx(-1, abs=0.2)


def test_compile_takes_all_its_arguments():
    if "return_updates" not in inspect.signature(pm.compile).parameters:
        pytest.skip("this PyMC's compile has four")
    x = pt.dscalar()
    with build() as model, running(fixable_data(model)):
        for arguments, options in [((None, None, True), {}), ((), {"return_updates": True})]:
            fn, updates = pm.compile([x], x + model["x"][-1], *arguments, **options)
            assert fn(1) == 2 and not updates


@pytest.mark.parametrize("switch", [fastpath.enable, fastpath.disable])
def test_warnings_name_the_callers_line(switch):
    switch()
    with pm.Model(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pm.Normal("x")
        line = inspect.currentframe().f_lineno + 1
        pm.find_MAP(progressbar=False)
    places = {(x.filename, x.lineno) for x in caught}
    assert not any("pytensor_fastpath" in filename for filename, _ in places)
    assert (__file__, line) in places or pm.__version__ < "6.4"


def test_an_untested_pymc_is_left_alone_with_one_warning():
    printed = run_python("""
        import warnings, pymc as pm
        pm.__version__, before = "99.0.0", [pm.sample, pm.compile, pm.find_MAP]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import pytensor_fastpath, nutpie, pymc.sampling.jax
        print(before == [pm.sample, pm.compile, pm.find_MAP], pytensor_fastpath.is_enabled())
        print(sum("supports PyMC" in (m := str(x.message)) and "Kronecker" in m for x in caught))
    """)
    assert printed.split() == ["True", "True", "1"]


def test_a_short_run_does_not_sort_its_data(rng):
    with pm.Model() as model, remarks.collecting() as found:
        x = pm.Data("x", rng.integers(3, size=5000).astype(float))
        pm.Normal("y", pm.Normal("b") * pt.exp(x), observed=2 * np.exp(x.get_value()))
        assert estimate(pm.find_MAP(progressbar=False)) == pytest.approx(2, abs=1e-3)
    assert {remark.family for remark in found if remark.fired} == {"data"}
    assert "likelihoods" in {remark.family for remark in fastpath.explain(model).fired}


@pytest.mark.compiles
def test_a_model_that_nutpie_compiled_is_freed():
    nutpie.compile_pymc_model(model := build())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
