"""`verify`: the plugin off against on, on the user's own model or graph."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, explicit_graph_inputs

from pytensor_fastpath import switch
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.tools.targets import as_variables, is_model, logp_and_gradients

_TOLERANCES = {"float64": 1e-8, "float32": 1e-3}
_TIMED_SECONDS, _TIMED_ROUNDS = 0.03, 5


@dataclass(frozen=True)
class Verification:
    """Errors are relative to each array's largest magnitude. Pairs of seconds are (off, on)."""

    value_error: float
    gradient_error: float | None  # None if there is no gradient
    tolerance: float
    mended: int  # entries that are finite only with the plugin
    unchecked: int  # entries that are finite neither way
    call_seconds: tuple[float, float]
    compile_seconds: tuple[float, float]  # with the first call

    @property
    def agrees(self) -> bool:
        return max(self.value_error, self.gradient_error or 0) <= self.tolerance

    @property
    def speed_up(self) -> float:
        return self.call_seconds[0] / self.call_seconds[1]

    def __repr__(self) -> str:
        gradient = "none" if self.gradient_error is None else f"{self.gradient_error:.1e}"
        calls, compiles = [1e6 * s for s in self.call_seconds], self.compile_seconds
        lines = [
            f"fastpath: off and on {'agree' if self.agrees else 'DISAGREE'}",
            f"largest error  value {self.value_error:.1e}, gradient {gradient}",
            f"a call         off {calls[0]:.1f} µs, on {calls[1]:.1f} µs: {self.speed_up:.1f}x",
            f"compiling      off {compiles[0]:.1f} s, on {compiles[1]:.1f} s",
        ]
        if self.mended:
            lines.append(f"{self.mended} entries are NaN or infinite only with the plugin off")
        if self.unchecked:
            lines.append(
                f"{self.unchecked} entries are NaN or infinite either way; try other values"
            )
        return "\n".join(lines)


def verify(
    target: Any,
    mode: Mode | str | None = None,
    values: Mapping[Any, Any] | None = None,
    seed: int = 0,
) -> Verification:
    """Compile with the plugin off and on, and compare the value, the gradient and the times.

    `target` is a PyMC model, or one or more PyTensor variables. `values` maps inputs, or their
    names, to arrays. Without one, a model's variable takes its jittered initial value, and a float
    input of known shape takes a random one. Stock must be able to run the graph at that size.
    """
    rng = np.random.default_rng(seed)
    if is_model(target):
        inputs, count = target.value_vars, 1
        start = target.initial_point(random_seed=seed)
        defaults = {x: _jittered(start[x.name], rng) for x in inputs}
    else:
        outputs = as_variables(
            target, "verify takes a PyMC model, a PyTensor variable or a list of them"
        )
        inputs, count = list(explicit_graph_inputs(outputs)), len(outputs)
        defaults = {
            x: rng.normal(size=x.type.shape).astype(x.dtype) for x in inputs if _can_draw(x)
        }
        outputs += _gradients(outputs, inputs)
    arguments = _arguments(inputs, values or {}, defaults)
    calls, results, compiles = [], [], []
    for state in (False, True):
        with switch.set_to(state):
            begin = time.perf_counter()
            graph = logp_and_gradients(target) if is_model(target) else outputs
            calls.append(_compiled(inputs, graph, mode, arguments, is_model(target)))
            results.append([np.array(x) for x in calls[-1]()])
            compiles.append(time.perf_counter() - begin)
    errors = [_error(on, off) for off, on in zip(*results, strict=True)]
    finite = [
        (np.isfinite(off), np.isfinite(on))
        for off, on in zip(*results, strict=True)
        if off.shape == on.shape
    ]
    single = any(getattr(x, "dtype", None) == "float32" and x.owner for x in ancestors(graph))
    return Verification(
        value_error=max(errors[:count]),
        gradient_error=max(errors[count:], default=None),
        tolerance=_TOLERANCES["float32" if single else "float64"],
        mended=sum(int((on & ~off).sum()) for off, on in finite),
        unchecked=sum(int((~on & ~off).sum()) for off, on in finite),
        call_seconds=_best_seconds(calls),
        compile_seconds=(compiles[0], compiles[1]),
    )


def _jittered(value: Any, rng: np.random.Generator) -> Any:
    """Initial points are symmetric enough to hide a fault."""
    value = np.asarray(value)
    jitter = rng.uniform(-0.1, 0.1, value.shape) if value.dtype.kind == "f" else 0
    return np.asarray(value + jitter, value.dtype)


def _can_draw(x: Variable) -> bool:
    return getattr(x, "dtype", None) in FLOATS and None not in x.type.shape


def _gradients(outputs: list[Variable], inputs: list[Variable]) -> list[Variable]:
    """Of the sum of squares, which unlike a plain sum weighs every entry differently."""
    floats = [x for x in outputs if getattr(x, "dtype", None) in FLOATS]
    wrt = [x for x in inputs if getattr(x, "dtype", None) in FLOATS]
    if not floats or not wrt:
        return []
    cost = sum((x**2).sum() for x in floats)
    found = pytensor.grad(cost, wrt, disconnected_inputs="ignore", null_gradients="return")
    return [gradient for gradient in found if hasattr(gradient.type, "dtype")]


def _arguments(
    inputs: list[Variable], values: Mapping[Any, Any], defaults: dict[Variable, Any]
) -> list[Any]:
    if not isinstance(values, Mapping):
        raise TypeError(
            f"values must map inputs or their names to arrays, not be a {type(values).__name__}"
        )
    given = dict(defaults)
    for key, value in values.items():
        if not (
            matches := [x for x in inputs if x is key or (isinstance(key, str) and x.name == key)]
        ):
            raise ValueError(f"values names {key}, but the inputs are {inputs}")
        given |= {x: x.type.filter(value, allow_downcast=True) for x in matches}
    if missing := [x for x in inputs if x not in given]:
        raise ValueError(f"pass values= for {missing}: only floats of known shape can be made up")
    return [given[x] for x in inputs]


def _compiled(
    inputs: list[Variable], outputs: list[Variable], mode: Any, arguments: list[Any], by_pymc: bool
) -> Callable[[], Any]:
    compile_function = pytensor.function
    if by_pymc:
        from pymc.pytensorf import compile as compile_function  # type: ignore[no-redef]
    function = compile_function(inputs, outputs, mode=mode, on_unused_input="ignore")
    function.trust_input = True
    return lambda: [np.asarray(x) for x in function(*arguments)]  # which waits for JAX


def _error(on: Any, off: Any) -> float:
    if (on.shape, on.dtype) != (off.shape, off.dtype):
        return np.inf
    finite = np.isfinite(off)
    if not np.isfinite(on[finite]).all():
        return np.inf
    if off.dtype.kind not in "fc":
        return 0.0 if (on == off).all() else np.inf
    error, scale = (
        float(np.abs(x).max(initial=0)) for x in (on[finite] - off[finite], off[finite])
    )
    # An array of zeros, up to rounding, has no scale of its own.
    return error / scale if scale > np.sqrt(np.finfo(off.dtype).eps) else error


def _best_seconds(calls: Sequence[Callable[[], Any]]) -> tuple[float, float]:
    best = [np.inf, np.inf]
    for _ in range(_TIMED_ROUNDS):
        for n, call in enumerate(calls):
            deadline = time.perf_counter() + _TIMED_SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                best[n] = min(best[n], time.perf_counter() - start)
    return best[0], best[1]
