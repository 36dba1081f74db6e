"""Which of a model's data cannot change during a run, and the run in progress."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import takewhile
from traceback import walk_stack
from types import CodeType
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pytensor_fastpath import switch
from pytensor_fastpath.integrations.shapes import Shapes, open_shapes
from pytensor_fastpath.integrations.wrapping import TRAMPOLINE
from pytensor_fastpath.rewrites.data.fixing import Fixed

_SAMPLERS = {"pymc", "nutpie", "pytensor", "pytensor_fastpath", "cachetools"}
_SAMPLERS |= sys.stdlib_module_names


@dataclass
class Run:
    data: dict[Variable, Fixed]
    shapes: Shapes = field(default_factory=dict)  # of the parameters
    compiled: list[Any] = field(default_factory=list)  # the functions that hold this data
    opener: CodeType | None = None  # of the function that began the run
    model: Any = None
    is_short: bool = False  # it evaluates the model some tens of times, not thousands


_run: ContextVar[Run | None] = ContextVar("fastpath_run", default=None)


def current() -> Run | None:
    return _run.get()


@contextmanager
def running(
    data: dict[Variable, Fixed], shapes: Shapes | None = None, **details: Any
) -> Iterator[Run]:
    token = _run.set(run := Run(data, shapes or {}, opener=sys._getframe(2).f_code, **details))
    try:
        yield run
    finally:
        _run.reset(token)


def is_called_by_user_code() -> bool:
    """Whether the run in progress has called code that is not a sampler's, such as a user's Op."""
    if (run := current()) is None:
        return False
    frames = takewhile(lambda pair: pair[0].f_code is not run.opener, walk_stack(sys._getframe()))
    modules = (x.f_globals.get("__name__", "") for x, _ in frames if x.f_code.co_name != TRAMPOLINE)
    return any(name.split(".")[0] not in _SAMPLERS for name in modules)


def fixable_data(model: Any) -> dict[Variable, Fixed]:
    """A model's `pm.Data` and the lengths of its dimensions, unless they update themselves."""
    lengths = set(model.dim_lengths.values())
    return {
        x: Fixed(np.asarray(x.get_value(borrow=True)), x in lengths)
        for x in (*model.root.data_vars, *model.dim_lengths.values())
        if isinstance(x, SharedVariable)
        and getattr(x, "default_update", None) is None
        and isinstance(x.get_value(borrow=True), np.ndarray | np.generic)
    }


def _keeps_functions(model: Any) -> bool:
    """PyMC's frozen model keeps its compiled functions for later runs, and for later data."""
    return type(model).__name__ == "FrozenModel"


def data_for_a_run(model: Any) -> dict[Variable, Fixed]:
    return fixable_data(model) if switch.is_enabled() and not _keeps_functions(model) else {}


def shapes_for_a_run(model: Any, data: dict[Variable, Fixed]) -> Shapes:
    """None where a model's data is left open, as the shapes may depend on it."""
    is_fixed = data or not (fixable_data(model) or _keeps_functions(model))
    return open_shapes(model) if is_fixed and switch.is_enabled() else {}


def is_pymcs(x: Any) -> bool:
    return (x if isinstance(x, type) else type(x)).__module__.startswith("pymc.")


def step_methods(step: Any) -> list[Any]:
    """Every step method in a `step` argument, however nested."""
    found = list(step) if isinstance(step, list | tuple) else [step] if step is not None else []
    for method in found:
        found += getattr(method, "methods", ())
    return found


def takes_user_callbacks(arguments: dict[str, Any], model: Any) -> bool:
    """Whether anything but PyMC runs between two evaluations, and so might set data."""
    pymc = sys.modules["pymc"]
    nested = (x for x in arguments.values() if isinstance(x, dict))
    if any(options.get("callback") is not None for options in (arguments, *nested)):
        return True
    checks = pymc.variational.callbacks.CheckParametersConvergence
    if any(type(callback) is not checks for callback in arguments.get("callbacks") or ()):
        return True
    # An optimiser of the user's; or an inference, which keeps its function for `refine`.
    if not isinstance(arguments.get("method", ""), str):
        return True
    given = [*step_methods(arguments.get("step")), arguments.get("kernel"), arguments.get("trace")]
    registered = (method for method in pymc.step_methods.STEP_METHODS if not is_pymcs(method))
    return any(x is not None and not is_pymcs(x) for x in given) or any(
        method._competence(rv, True) != [0] for method in registered for rv in model.free_RVs
    )
