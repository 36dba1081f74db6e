"""Every distribution of PyMC and PyTensor is native, or is named here as foreign."""

import inspect

import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import rewrite_pregrad
from pytensor.tensor.random.op import RandomVariable

from pytensor_fastpath import compat
from pytensor_fastpath.activation import as_mode
from pytensor_fastpath.compiler.frontend.laws import law_of
from pytensor_fastpath.rewrites.framework.remarks import BY_GRAPH
from pytensor_fastpath.tools.targets import rewritten
from tests.draws.distributions import ARGUMENTS, model_of

NOT_DISTRIBUTIONS = {"Continuous", "Discrete", "Distribution", "SymbolicRandomVariable"}
OF_USERS = {"CustomDist", "DensityDist", "Simulator"}  # these run the user's own function
# The Ops that may stay foreign.
IN_DRAWS = {
    **{name: {f"{name}RV"} for name in ("Flat", "HalfFlat", "ICAR")},  # these only raise
    "PolyaGamma": {"PolyaGammaRV"},  # from a package of its own
    "CAR": {"CARRV"},  # SciPy reorders and factorises a sparse matrix
    "Wishart": {"WishartRV"},  # only in PyMC 5, which calls SciPy
}
IN_LOG_DENSITIES = {"PolyaGamma": {"_PolyaGammaLogDistFunc"}}
if compat.VERSION < (3,):
    # These graphs hold copies of their first draw, which share a generator.
    IN_DRAWS |= {name: {"BetaRV"} for name in ("LKJCorr", "LKJCholeskyCov")}
    IN_LOG_DENSITIES["LKJCorr"] = {"PosDefMatrix"}


def foreign_ops(inputs, outputs):
    def compile_function(mode):
        pm.pytensorf.compile(inputs, outputs, mode=mode, on_unused_input="ignore")

    return {x.operation for x in BY_GRAPH[rewritten(compile_function, as_mode("NUMBA"))].obstacles}


def test_every_distribution_has_an_example():
    assert set(pm.distributions.__all__) - set(ARGUMENTS) == NOT_DISTRIBUTIONS | OF_USERS


def test_every_random_variable_of_pytensor_has_a_law():
    classes = inspect.getmembers(pt.random.basic, inspect.isclass)
    missing = {name for name, x in classes if issubclass(x, RandomVariable) and not law_of(x)}
    # The rule `factor_covariance` replaces a multivariate normal.
    assert missing == {"RandomVariable", "ScipyRandomVariable", "MvNormalRV"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_distribution_is_native_or_named_as_foreign(name):
    model = model_of(name)
    assert foreign_ops([], model["y"]) <= IN_DRAWS.get(name, set())
    outputs = [logp := rewrite_pregrad(model.logp())]
    if name != "PolyaGamma":  # which has no gradient
        outputs += pytensor.grad(logp, model.continuous_value_vars, disconnected_inputs="ignore")
    assert foreign_ops(model.value_vars, outputs) <= IN_LOG_DENSITIES.get(name, set())
