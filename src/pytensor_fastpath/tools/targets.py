"""What the tools examine: a PyMC model, or PyTensor variables."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pytensor
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.type import DenseTensorType


def is_model(target: Any) -> bool:
    core = sys.modules.get("pymc.model.core")
    # PyMC 6.5's frozen models share only a base class with the others.
    return core is not None and isinstance(target, getattr(core, "BaseModel", core.Model))


def as_variables(target: Any, accepted: str) -> list[Variable]:
    """The variables, as plain tensors where they have named dimensions."""
    is_list = isinstance(target, list | tuple)
    outputs = list(target) if is_list else [target]
    if not outputs:
        raise TypeError(f"{accepted}, not an empty {type(target).__name__}")
    for x in outputs:
        if not isinstance(x, Variable):
            raise TypeError(f"{accepted}, not {'a list with a ' * is_list}{type(x).__name__}")
    return list(map(_without_dims, outputs))


def _without_dims(x: Variable) -> Variable:
    return x.values if hasattr(x.type, "dims") else x


def gradients(cost: Variable, wrt: Sequence[Variable]) -> list[Variable]:
    """Those that exist. A black-box likelihood has none, and is sampled without."""
    with suppress(NotImplementedError):
        found = pytensor.grad(cost, wrt, disconnected_inputs="ignore", null_gradients="return")
        return [x for x in map(_without_dims, found) if isinstance(x.type, DenseTensorType)]
    return [x for one in wrt for x in gradients(cost, [one])] if len(wrt) > 1 else []


def logp_and_gradients(model: Any) -> list[Variable]:
    """As samplers build them, and never from the cache of a frozen model."""
    from pymc import Model
    from pymc.pytensorf import rewrite_pregrad

    logp = rewrite_pregrad(Model.logp(model))
    return [logp, *gradients(logp, model.continuous_value_vars)]


def our_ops(fgraph: FunctionGraph) -> str:
    """The names of the plugin's Ops in a graph."""
    kinds = {type(getattr(node.op, "core_op", node.op)) for node in fgraph.apply_nodes}
    ours = (kind for kind in kinds if kind.__module__.startswith("pytensor_fastpath."))
    return ", ".join(sorted(kind.__name__ for kind in ours))
