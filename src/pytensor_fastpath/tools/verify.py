"""`verify`: the plugin off against on, on the user's own model or graph."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import explicit_graph_inputs, graph_inputs, toposort
from pytensor.tensor.math import Sum
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath import switch
from pytensor_fastpath.activation import as_mode
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import substitute, varying_axes
from pytensor_fastpath.rewrites.analysis.spellings import is_dot
from pytensor_fastpath.rewrites.framework import remarks
from pytensor_fastpath.tools import targets, verdicts
from pytensor_fastpath.tools.comparison import Difference, Verification, difference

_TOLERANCES = {"float64": 1e-8, "float32": 1e-3}
_TIMED_SECONDS, _TIMED_ROUNDS = 0.03, 5
# To measure rounding noise, stock runs again on inputs that are larger by these many epsilons.
_NUDGES = (3, 7, 13, 21)
_STEP = 1e-5  # of a finite difference
_SAME_DRAWS = "The plugin draws other numbers for a seed, so both sides were given stock's draws."
_ACCEPTED = "verify takes a PyMC model, a PyTensor tensor or a list of tensors"


class _Side:
    """The graph, built and compiled with the switch in one state, and run once."""

    def __init__(
        self, is_on: bool, model: Any, outputs: list[Variable], point: dict[Any, Any], mode: Mode
    ) -> None:
        if not is_on and isinstance(mode.provided_optimizer, RewriteDatabaseQuery):
            mode = mode.excluding("fastpath")  # a mode can force the rewrites despite the switch
        begin = time.perf_counter()
        with switch.set_to(is_on), remarks.collecting() as collected, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The RandomType SharedVariables")  # they are copies
            self.graph = _with_copied_generators(
                targets.logp_and_gradients(model) if model else outputs
            )
            self.function = pytensor.function(
                list(point), self.graph, mode=mode, on_unused_input="ignore"
            )
        self.function.trust_input = True
        self.arguments = list(point.values())
        self.fired = any(remark.fired for remark in collected)
        self.results = [np.array(x) for x in self()]
        self.seconds = time.perf_counter() - begin

    def __call__(self) -> list[Any]:
        return [np.asarray(x) for x in self.function(*self.arguments)]  # asarray waits for JAX

    def nudged(self, share: float) -> list[Any]:
        """The results for float inputs that are larger by that share."""
        arguments = (
            np.asarray(x * (1 + share)) if isinstance(x, np.ndarray) and x.dtype in FLOATS else x
            for x in self.arguments
        )
        return [np.array(x) for x in self.function(*arguments)]


def verify(
    target: Any = None,
    mode: Mode | str | None = None,
    values: Mapping[Any, Any] | None = None,
    seed: int = 0,
) -> Verification:
    """Compile with the plugin off and on, and compare the value, the gradient and the times.

    `target` is a PyMC model, or one or more PyTensor tensors. `values` maps inputs, or their
    names, to arrays. Without one, a model's variable takes its jittered initial value, and a float
    input of known shape takes a random one. Stock must be able to run the graph at that size.
    Inside `with model:`, the target is that model by default.
    """
    target = targets.or_current_model(target, "verify")
    rng, model = np.random.default_rng(seed), target if targets.is_model(target) else None
    outputs = [] if model else _as_tensors(target)
    resolved, value_count = as_mode(mode), len(outputs) or 1
    if model:
        if (error := targets.stock_error(targets.logp_and_gradients, model)) is not None:
            error.add_note(f"verify: {verdicts.UNBUILDABLE}")
            raise error
        # PyMC's `compile` adds this rewrite too.
        checks = (
            "check_parameter_to_ninf_switch" if model.check_bounds else "remove_check_parameter"
        )
        resolved = resolved.including(f"local_{checks}")
        inputs, start = model.value_vars, model.initial_point(random_seed=seed)
        defaults = {x: _jittered(start[x.name], rng) for x in inputs}
    else:
        inputs = list(explicit_graph_inputs(outputs))
        defaults = {
            x: rng.normal(size=x.type.shape).astype(x.dtype) for x in inputs if _can_draw(x)
        }
        outputs += _gradients(outputs, inputs)
    point = _point(inputs, {} if values is None else values, defaults)
    result = _compared(model, outputs, value_count, point, resolved)
    if result.agrees or not (draws := _draws(outputs)):
        return result
    stock_draws = _Side(False, None, draws, point, resolved).results
    fixed = {x: x.type.make_constant(value) for x, value in zip(draws, stock_draws, strict=True)}
    result = _compared(model, substitute(outputs, fixed), value_count, point, resolved)
    return replace(result, notes=(*result.notes, _SAME_DRAWS))


def _draws(outputs: list[Variable]) -> list[Variable]:
    """The random arrays, also those of a scan or a distribution that holds other draws."""
    nodes = (n for n in toposort(outputs) if any(isinstance(x.type, RandomType) for x in n.inputs))
    return [x for node in nodes for x in node.outputs if isinstance(x.type, DenseTensorType)]


def _compared(
    model: Any, outputs: list[Variable], value_count: int, point: dict[Variable, Any], mode: Mode
) -> Verification:
    """The first `value_count` outputs are values, and the others gradients."""
    sides = []
    for is_on, name in (
        (False, "off, so it is not the cause"),
        (True, "on, though not with it off"),
    ):
        try:
            sides.append(_Side(is_on, model, outputs, point, mode))
        except Exception as error:
            error.add_note(f"verify: this failed with the plugin {name}.")
            raise
    off, on = sides

    precision = _precision(off.graph)
    epsilon, tolerance = float(np.finfo(precision).eps), _TOLERANCES[precision]
    nearby = zip(*_nearby_results(off, epsilon), strict=True)
    results = zip(on.results, off.results, nearby, strict=True)
    differences = [difference(*sides, epsilon) for sides in results]
    wrong = [x for x in differences if x.error > tolerance]
    notes = list(_notes(off, on, wrong, tolerance))
    if model and wrong and differences[0].error <= tolerance and _is_the_right_gradient(on, off):
        notes.append("Finite differences agree with the plugin's gradient, and not with stock's.")
    return Verification(
        value_error=max(x.error for x in differences[:value_count]),
        gradient_error=max((x.error for x in differences[value_count:]), default=None),
        tolerance=tolerance,
        mended=sum(x.mended for x in differences),
        unchecked=sum(x.unchecked for x in differences),
        call_seconds=_best_seconds([off, on]),
        compile_seconds=(off.seconds, on.seconds),
        conclusive=any(x.compared for x in differences[:value_count]),
        notes=tuple(notes),
    )


def _is_the_right_gradient(on: _Side, off: _Side) -> bool:
    """Whether a finite difference of stock's value, along the gradients' gap, supports ours."""
    floats = [n for n, x in enumerate(off.arguments) if x.dtype in FLOATS]
    if len(floats) != len(off.results) - 1:
        return False
    gaps = [ours - stocks for ours, stocks in zip(on.results[1:], off.results[1:], strict=True)]
    distance = np.sqrt(sum((gap**2).sum() for gap in gaps))
    unit = {n: gap / distance for n, gap in zip(floats, gaps, strict=True)}

    def value_at(step: float) -> float:
        moved = enumerate(off.arguments)
        point = [np.asarray(x + step * unit[n], x.dtype) if n in unit else x for n, x in moved]
        return float(off.function(*point)[0])

    slope = (value_at(_STEP) - value_at(-_STEP)) / (2 * _STEP)
    claimed = sum((x * u).sum() for x, u in zip(on.results[1:], unit.values(), strict=True))
    return bool(abs(slope - claimed) < distance / 100)


def _as_tensors(target: Any) -> list[Variable]:
    outputs = targets.as_variables(target, _ACCEPTED)
    if others := [x for x in outputs if not isinstance(x.type, DenseTensorType)]:
        raise TypeError(f"{_ACCEPTED}, not a variable of {others[0].type}")
    return outputs


def _with_copied_generators(outputs: list[Variable]) -> list[Variable]:
    """The graph on copies of its generators that never advance, so all calls draw the same."""
    copies = {
        x: pytensor.shared(x.get_value())
        for x in graph_inputs(outputs)
        if isinstance(x, SharedVariable) and isinstance(x.type, RandomType)
    }
    return clone_replace(outputs, copies) if copies else outputs


def _notes(off: _Side, on: _Side, wrong: list[Difference], tolerance: float) -> Iterator[str]:
    if wrong and all(x.noise > tolerance for x in wrong):
        yield (
            f"Rounding its inputs moves stock's own result by {max(x.noise for x in wrong):.1e}, "
            "so it may be the inexact side, as for a GP far from the origin."
        )
    if held := targets.our_ops(off.function.maker.fgraph):
        yield f"Both sides hold {held}, which the graph had already. Pass the model, if any."
    elif not on.fired:
        yield "No rule fired, so both sides run the same graph."


def _precision(outputs: list[Variable]) -> str:
    """The tolerance's dtype: float32 if any computed array is. Literals do not count."""
    rounded = {x for x in graph_inputs(outputs) if _is_float(x) and not isinstance(x, Constant)}
    for node in toposort(outputs):
        if is_dot(node) or isinstance(node.op, Sum) or rounded.intersection(node.inputs):
            rounded.update(filter(_is_float, node.outputs))
    narrow = (x for x in rounded if x.owner and np.finfo(x.dtype).bits < 64)
    return "float32" if any(varying_axes(x) or x in outputs for x in narrow) else "float64"


def _is_float(x: Variable) -> bool:
    return getattr(x, "dtype", "").startswith(("float", "complex")) and hasattr(x.type, "shape")


def _nearby_results(side: _Side, epsilon: float) -> list[list[Any]]:
    try:
        return [side.nudged(nudge * epsilon) for nudge in _NUDGES]
    except (ArithmeticError, AssertionError, IndexError, ValueError):
        return [side.results]  # the graph checks its inputs, and these lie on a bound


def _jittered(value: Any, rng: np.random.Generator) -> Any:
    """Adds noise, since an initial point can be symmetric enough to hide a fault."""
    value = np.asarray(value)
    jitter = rng.uniform(-0.1, 0.1, value.shape) if value.dtype.kind == "f" else 0
    return np.asarray(value + jitter, value.dtype)


def _can_draw(x: Variable) -> bool:
    return getattr(x, "dtype", None) in FLOATS and None not in x.type.shape


def _gradients(outputs: list[Variable], inputs: list[Variable]) -> list[Variable]:
    """The gradients of the sum of squares, which unlike a plain sum weighs entries unequally."""
    floats = [x for x in outputs if getattr(x, "dtype", None) in FLOATS]
    wrt = [x for x in inputs if getattr(x, "dtype", None) in FLOATS]
    return targets.gradients(sum((x**2).sum() for x in floats), wrt) if floats and wrt else []


def _point(
    inputs: list[Variable], values: Mapping[Any, Any], defaults: dict[Variable, Any]
) -> dict[Variable, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(
            f"values must map inputs or their names to arrays, not be a {type(values).__name__}"
        )
    point = dict(defaults)
    for key, value in values.items():
        name = getattr(key, "name", key)  # a model's variable stands for the input of its name
        matches = [key] if key in inputs else [x for x in inputs if name and x.name == name]
        if not matches:
            raise ValueError(f"values names {key}, but the inputs are {inputs}")
        point |= {x: x.type.filter(value, allow_downcast=True) for x in matches}
    if missing := [x for x in inputs if x not in point]:
        raise ValueError(f"pass values= for {missing}: only floats of known shape can be made up")
    return {x: point[x] for x in inputs}


def _best_seconds(calls: Sequence[Callable[[], Any]]) -> tuple[float, float]:
    best = [np.inf, np.inf]
    for _ in range(_TIMED_ROUNDS):
        for n, call in enumerate(calls):
            deadline = time.perf_counter() + _TIMED_SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                best[n] = min(best[n], time.perf_counter() - start)
    return best[0], best[1]
