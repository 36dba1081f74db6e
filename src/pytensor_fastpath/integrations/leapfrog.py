"""Has the leapfrog steps of PyMC's NUTS and HMC call the run's function, without checking inputs.

PyMC asks for `trust_input`, but sets it on a wrapper that ignores it. Its integrator also keeps the
function that the step method was made with, where a run has since compiled one on fixed data.
"""

from functools import wraps
from types import ModuleType
from typing import Any

from pytensor_fastpath import compat, switch
from pytensor_fastpath.integrations.runs import is_pymcs
from pytensor_fastpath.integrations.wrapping import require_parameters


def _function_of(step: Any) -> Any:
    """The compiled function of a flat position. None if a user has replaced a part of the step."""
    density, integrator = step._logp_dlogp_func, step.integrator
    is_stock = all(map(is_pymcs, (step, density, integrator))) and (
        getattr(integrator._logp_dlogp_func, "__module__", None) == type(integrator).__module__
    )
    function = density._pytensor_function if is_stock and density._raveled_inputs else None
    return function if isinstance(function, compat.Function) else None


def register(module: ModuleType) -> None:
    require_parameters(stock_astep := module.BaseHMC.astep, "self q0")
    names = module.integration.CpuLeapfrogIntegrator.__init__.__code__.co_names
    if not {"_pytensor_function", "_raveled_inputs", "_logp_dlogp_func"} <= set(names):
        raise TypeError("the attributes of the integrator have changed")

    @wraps(stock_astep)
    def astep(self: Any, q0: Any) -> Any:
        if not switch.is_enabled() or (function := _function_of(self)) is None:
            return stock_astep(self, q0)
        before = self.integrator._logp_dlogp_func, function.trust_input
        self.integrator._logp_dlogp_func = lambda q, _: function(q)
        # Every position of a trajectory has the dtype and the shape of its start.
        function.trust_input |= function.input_storage[0].type.is_valid_value(q0.data)
        try:
            return stock_astep(self, q0)
        finally:
            self.integrator._logp_dlogp_func, function.trust_input = before

    module.BaseHMC.astep = astep
