"""Which of a model's data cannot change during a run, and the run in progress."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pytensor_fastpath import switch
from pytensor_fastpath.integrations.garbage import rare_full_collections
from pytensor_fastpath.integrations.reuse import is_keeping, reusing
from pytensor_fastpath.integrations.shapes import Shapes, open_shapes
from pytensor_fastpath.rewrites.data.fixing import Fixed

Data = dict[Variable, Fixed]


@dataclass
class Run:
    data: Data
    model: Any = None
    is_short: bool = False  # it evaluates the model some tens or hundreds of times
    predicts: bool = False  # it fixes only data that repays this, so that refits share its graphs
    open_rows: int = 0  # data up to this length may stay out of the graphs, so refits share them
    iterations: int | None = None  # of all chains together, if that is known
    endings: list[Callable[[], None]] = field(default_factory=list)
    latest_density: Variable | None = None  # what `model.logp()` has built last
    spare_density: Variable | None = None  # such a graph that nothing uses any more

    @cached_property
    def shapes(self) -> Shapes:
        """The parameters' shapes. Empty if the data is not fixed, as they may depend on it."""
        model = self.model
        is_fixed = model is not None and (
            self.data or not (fixable_data(model) or keeps_functions(model))
        )
        return open_shapes(model) if is_fixed else {}


_run: ContextVar[Run | None] = ContextVar("fastpath_run", default=None)


def current() -> Run | None:
    """A rewrite sees no run if its result is kept, as that serves runs with other shapes too."""
    return None if is_keeping() else _run.get()


@contextmanager
def running(data: Data, model: Any = None, **fields: Any) -> Iterator[Run]:
    token = _run.set(run := Run(data, model, **fields))
    try:
        with rare_full_collections(), reusing():
            yield run
    finally:
        _run.reset(token)
        for end in run.endings:
            end()


def fixable_data(model: Any) -> Data:
    """A model's `pm.Data` and the lengths of its dimensions, unless they update themselves."""
    lengths = set(model.dim_lengths.values())
    return {
        x: Fixed(np.asarray(x.get_value(borrow=True)), x in lengths)
        for x in (*model.root.data_vars, *model.dim_lengths.values())
        if isinstance(x, SharedVariable)
        and getattr(x, "default_update", None) is None
        and isinstance(x.get_value(borrow=True), np.ndarray | np.generic)
    }


def keeps_functions(model: Any) -> bool:
    """PyMC's frozen model keeps its compiled functions for later runs, and for later data."""
    return type(model).__name__ == "FrozenModel"


def data_for_a_run(model: Any) -> Data:
    return fixable_data(model) if switch.is_enabled() and not keeps_functions(model) else {}


def is_pymcs(x: Any) -> bool:
    return (x if isinstance(x, type) else type(x)).__module__.startswith("pymc.")


def step_methods(step: Any) -> list[Any]:
    """Every step method in a `step` argument, however nested."""
    steps = list(step) if isinstance(step, list | tuple) else [step] if step is not None else []
    for method in steps:
        steps += getattr(method, "methods", ())
    return steps


def takes_user_callbacks(arguments: dict[str, Any], model: Any) -> bool:
    """Whether anything but PyMC runs between two evaluations, and so might set data."""
    pymc = sys.modules["pymc"]
    nested = (x for x in arguments.values() if isinstance(x, dict))
    if any(options.get("callback") is not None for options in (arguments, *nested)):
        return True
    checks = pymc.variational.callbacks.CheckParametersConvergence
    if any(type(callback) is not checks for callback in arguments.get("callbacks") or ()):
        return True
    # `method` is the user's optimiser, or an inference, which keeps its function for `refine`.
    if not isinstance(arguments.get("method", ""), str):
        return True
    parts = [*step_methods(arguments.get("step")), *map(arguments.get, ("kernel", "trace"))]
    registered = (method for method in pymc.step_methods.STEP_METHODS if not is_pymcs(method))
    return any(x is not None and not is_pymcs(x) for x in parts) or any(
        method._competence(rv, True) != [0] for method in registered for rv in model.free_RVs
    )
