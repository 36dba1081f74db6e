"""What the tools examine: a PyMC model, or PyTensor variables."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath import switch
from pytensor_fastpath.graphs.patterns import is_ours, op_name
from pytensor_fastpath.integrations.runs import data_for_a_run, running
from pytensor_fastpath.rewrites.framework.origins import joined_from


def is_model(target: Any) -> bool:
    core = sys.modules.get("pymc.model.core")
    # PyMC 6.5's frozen models share only a base class with the others.
    return core is not None and isinstance(target, getattr(core, "BaseModel", core.Model))


def or_current_model(target: Any, tool: str) -> Any:
    core = sys.modules.get("pymc.model.core")
    if target is None and core:
        target = core.Model.get_context(error_if_none=False)
    if target is None:
        raise TypeError(f"{tool} takes a PyMC model or a variable, or goes inside `with model:`")
    return target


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
    """The gradients that exist. A black-box likelihood has none, and is sampled without."""
    with suppress(NotImplementedError):
        results = pytensor.grad(cost, wrt, disconnected_inputs="ignore", null_gradients="return")
        return [x for x in map(_without_dims, results) if isinstance(x.type, DenseTensorType)]
    return [x for one in wrt for x in gradients(cost, [one])] if len(wrt) > 1 else []


def logp_and_gradients(model: Any) -> list[Variable]:
    """The log-density and gradients as samplers build them, bypassing a frozen model's cache."""
    from pymc import Model
    from pymc.pytensorf import rewrite_pregrad

    logp = rewrite_pregrad(Model.logp(model))
    return [logp, *gradients(logp, model.continuous_value_vars)]


def stock_error(build: Callable[..., Any], *arguments: Any) -> Exception | None:
    """What the call raises with the plugin off, if anything."""
    try:
        with switch.disabled():
            build(*arguments)
    except Exception as error:
        return error
    return None


def our_ops(fgraph: FunctionGraph) -> str:
    """The names of the plugin's Ops in a graph."""
    ours = {op_name(node.op) for node in fgraph.apply_nodes if is_ours(node.op)}
    return ", ".join(sorted(ours))


class _Rewritten(Exception):
    """Ends a compile before any code is generated."""


def rewritten(compile_function: Callable[[Mode], Any], mode: Mode) -> FunctionGraph:
    """The graph that `compile_function` would link, given a mode like this one."""

    def stop(fgraph: FunctionGraph, *arguments: Any, **options: Any) -> NoReturn:
        raise _Rewritten(fgraph)

    linker = copy(mode.linker)
    linker.accept = stop
    try:
        compile_function(Mode(linker, mode.provided_optimizer))
    except _Rewritten as stopped:
        return stopped.args[0]
    raise AssertionError("the graph was compiled without the mode's linker")


def rewritten_for_sampling(model: Any, mode: Mode, term: Variable | None = None) -> FunctionGraph:
    """The graph that PyMC's NUTS would link, bypassing a frozen model's cache.

    With `term`, it holds only that variable's or potential's share of the log-density.
    """
    from pymc.model.core import Model, ValueGradFunction

    # Only the shapes matter, and the model's initial point may be slow to find or not finite.
    shapes = model.eval_rv_shapes()
    point = {x.name: np.zeros(shapes[x.name], x.dtype) for x in model.value_vars}

    def compile_function(mode: Mode, continuous: list[Variable]) -> Any:
        logp = Model.logp(model, term)
        read = set(explicit_graph_inputs(logp))
        continuous = [x for x in continuous if term is None or x in read]
        others = {x: point[x.name] for x in explicit_graph_inputs(logp) if x not in continuous}
        options = {"initial_point": point, "ravel_inputs": bool(continuous), "mode": mode}
        with joined_from({x.name: point[x.name].size for x in continuous}):
            ValueGradFunction([logp], continuous, others, compute_grads=bool(continuous), **options)

    with model, running(data_for_a_run(model), model):
        with suppress(NotImplementedError, NullTypeGradError):
            return rewritten(
                partial(compile_function, continuous=model.continuous_value_vars), mode
            )
        # A black-box likelihood has no gradient, and is sampled without.
        return rewritten(partial(compile_function, continuous=[]), mode)
