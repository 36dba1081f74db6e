"""What the tools examine: a PyMC model, or PyTensor variables."""

import sys
from typing import Any

import pytensor
from pytensor.graph.basic import Variable


def is_model(target: Any) -> bool:
    core = sys.modules.get("pymc.model.core")
    # PyMC 6.5's frozen models share only a base class with the others.
    return core is not None and isinstance(target, getattr(core, "BaseModel", core.Model))


def logp_and_gradients(model: Any) -> list[Variable]:
    """As samplers build them, and never from the cache of a frozen model."""
    from pymc import Model
    from pymc.pytensorf import rewrite_pregrad

    logp = rewrite_pregrad(Model.logp(model))
    return [logp, *pytensor.grad(logp, model.continuous_value_vars, disconnected_inputs="ignore")]


def as_variables(target: Any, accepted: str) -> list[Variable]:
    outputs = list(target) if isinstance(target, list | tuple) else [target]
    if not outputs or not all(isinstance(output, Variable) for output in outputs):
        raise TypeError(f"{accepted}, not {type(target).__name__}")
    return outputs
