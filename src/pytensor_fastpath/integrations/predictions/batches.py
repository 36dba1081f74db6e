"""Puts off the calls that PyMC makes for each draw, so that a native loop can make many at once.

PyMC's own loops still run, and move the progress bar. But the function that they call only notes
its point, and returns a `Pending` for each result. PyMC hands those to its trace, or to `np.stack`.
That tells the batch how many draws there are, and where their rows belong.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial, wraps
from types import ModuleType
from typing import Any

import numpy as np

from pytensor_fastpath import switch
from pytensor_fastpath.compiler.frontend.sampler import in_lanes
from pytensor_fastpath.integrations.predictions.plans import LoopPlan, Point, has_plan
from pytensor_fastpath.integrations.runs import keeps_functions
from pytensor_fastpath.integrations.wrapping import require_parameters, wrap

# The loop repays its own compile from this many calls. A result of `_ENTRIES_PER_CALL` entries
# counts as one more call, for the copy that is saved and the threads.
_LEAST_CALLS, _ENTRIES_PER_CALL = 4000, 5000
# A plan computes one draw twice, which would show among fewer.
_FEWEST_DRAWS = 32


class DrawBatch:
    """Stands in for `call`, which runs the compiled `function` on a point."""

    def __init__(
        self, function: Any, call: Callable[[Point], Sequence[Any]], uses_lanes: bool = True
    ) -> None:
        self._function, self._call, self._uses_lanes = function, call, uses_lanes
        self._points: list[Point] = []  # whose rows are not yet filled
        self._first: Sequence[Any] = ()  # the first call is made at once, and checks its point
        self._pending: list[Pending] = []
        self._plan: LoopPlan | None = None
        self._is_plain = False  # true once the remaining calls are made one by one
        self._names: list[str] = []
        self._stacks: list[Any] = []

    def __call__(self, point: Point) -> Sequence[Any]:
        if self._is_plain:
            return self._call(point)
        if not self._pending:
            # The first call compiles the kernels.
            with in_lanes() if self._uses_lanes else nullcontext():
                self._first = self._call(point)
            self._pending = [Pending(self, n) for n in range(len(self._first))]
        self._points.append(point)
        return self._pending

    def _planned(self, results: Sequence[Any]) -> LoopPlan | None:
        count, entries = len(results[0]), sum(x[0].size for x in results)
        if count < _FEWEST_DRAWS or count * (1 + entries / _ENTRIES_PER_CALL) < _LEAST_CALLS:
            return None
        with suppress(Exception):  # the function's own calls then raise, if anything is wrong
            return LoopPlan(self._function, self._points[0], results)
        return None

    def insert(self, trace: Any, name: str, number: int, row: int) -> None:
        """Fills the rows of PyMC's trace up to this one, if they make a round or are the last."""
        if row == 0:
            trace.insert(name, self._first[number], 0)
            self._names.append(name)
        if number < len(self._pending) - 1:
            return
        if row == 0:
            self._plan = self._planned([trace.trace_dict[name] for name in self._names])
            self._is_plain, self._points, self._first = self._plan is None, [], ()
        elif self._plan and (len(self._points) == self._plan.round_length or row + 1 == trace._len):
            points, self._points, first = self._points, [], row + 1 - len(self._points)
            for n in range(self._plan.run(points, first), len(points)):
                self._is_plain = True
                for key, value in zip(self._names, self._call(points[n]), strict=True):
                    trace.insert(key, value, first + n)
        if self._is_plain or row + 1 == trace._len:
            self._plan = None  # it holds the results, and only a full collection frees this batch

    def stacked(self, number: int) -> Any:
        """A result's rows for all the calls so far, of a function that takes no arguments."""
        if not self._stacks:  # Without that cycle, the rows are freed when PyMC drops them.
            self._stacks, self._pending = self._all_stacked(), []
        return self._stacks[number]

    def _all_stacked(self) -> list[Any]:
        count, done = len(self._points), 1
        stacks = [np.empty((count, *np.shape(x)), np.asarray(x).dtype) for x in self._first]
        for stack, x in zip(stacks, self._first, strict=True):
            stack[0] = x
        plan = self._planned(stacks)
        while plan and done < count:
            points = self._points[done : done + plan.round_length]
            done += (filled := plan.run(points, done))
            plan = plan if filled == len(points) else None
        for row in range(done, count):
            for stack, x in zip(stacks, self._call({}), strict=True):
                if np.shape(x) != stack.shape[1:]:
                    np.stack([stack[0], x])  # raises, as it would in PyMC
                stack[row] = x
        return stacks


class Pending:
    """Stands for the result with this number, of any call that a batch has put off."""

    def __init__(self, batch: DrawBatch, number: int) -> None:
        self.batch, self.number = batch, number

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        is_stacked = function is np.stack and len(args) == 1 and not kwargs
        return self.batch.stacked(self.number) if is_stacked else NotImplemented


def _over_dataset(original: Callable[..., Any], fn: Any, *args: Any, **kwargs: Any) -> Any:
    if type(fn) is sys.modules["pymc.pytensorf"].PointFunc and has_plan(fn.f):
        batch: Any = DrawBatch(fn.f, fn)
        batch.f, fn = fn.f, batch
    return original(fn, *args, **kwargs)


def _for_prior(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only `sample_prior_predictive` gets a batch, and not for the few draws that simulate data."""
    function, *others = compiled = original(*args, **kwargs)
    caller = sys._getframe(2)  # past the wrapper
    place = caller.f_globals.get("__name__"), caller.f_code.co_name
    is_prior = place == ("pymc.sampling.forward", "sample_prior_predictive")
    if not (is_prior and caller.f_locals["draws"] >= _FEWEST_DRAWS and has_plan(function)):
        return compiled
    # A frozen model's function also serves few draws, whose numbers must not depend on this call.
    uses_lanes = not keeps_functions(caller.f_locals.get("model"))
    return partial(DrawBatch(function, lambda point: function(), uses_lanes), {}), *others


def register_trace(module: ModuleType) -> None:
    """Hooks `pymc.backends.arviz`, whose loop serves log-densities and deterministics."""
    insert = module._DefaultTrace.insert
    require_parameters(insert, "self k v idx")
    require_parameters(module.apply_function_over_dataset, "fn dataset")
    if vars(module._DefaultTrace(1)) != {"_len": 1, "trace_dict": {}}:
        raise TypeError("the attributes of _DefaultTrace have changed")

    @wraps(insert)
    def insert_or_put_off(self: Any, k: str, v: Any, idx: int) -> None:
        if type(v) is Pending:
            v.batch.insert(self, k, v.number, idx)
        else:
            insert(self, k, v, idx)

    module._DefaultTrace.insert, module._DefaultTrace.takes_pending = insert_or_put_off, True
    wrap(module, "apply_function_over_dataset", _over_dataset)


def register_predictives(module: ModuleType) -> None:
    """Hooks `pymc.sampling.forward`. Other modules keep their `point_wrapper`."""
    require_parameters(point_wrapper := module.point_wrapper, "core_function")
    require_parameters(module.sample_prior_predictive, "draws")
    require_parameters(module.compile_forward_sampling_function, "outputs vars_in_trace")

    def for_posterior(function: Any) -> Callable[..., Any]:
        wrapped = point_wrapper(function)
        is_hooked = switch.is_enabled() and hasattr(module._DefaultTrace, "takes_pending")
        if not (is_hooked and has_plan(function)):
            return wrapped
        batch = DrawBatch(function, lambda point: wrapped(**point))
        return lambda **point: batch(point)

    module.point_wrapper = for_posterior  # type: ignore[attr-defined]
    wrap(module, "compile_forward_sampling_function", _for_prior)
