"""Dormand and Prince's Runge-Kutta pair of orders 5 and 4, with a step to each output time.

The test for stiffness is that of Hairer and Wanner, Solving Ordinary Differential Equations II.
"""

from typing import Any

import numpy as np
from scipy.integrate import RK45

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    check_signals,
    result,
    run_program,
    simd_range,
)

# A row for each stage. The last is the new state, whose slope begins the next step.
_STAGES = 7
_WEIGHTS = (*map(tuple, RK45.A.tolist()), tuple(RK45.B.tolist()))
_TIMES, _ERRORS = (*RK45.C.tolist(), 1.0), tuple(RK45.E.tolist())
# Relative and absolute, for each entry. It is a quarter of what `odeint` allows.
_TOLERANCE = 2.0**-28
# A problem is stiff once so many steps were so long, in units of its fastest time scale.
_STIFF_STEPS, _STABLE_STEP = 15, 3.25
# The other solver takes about as long as the first number of steps. It also gets a problem that
# needs the second number from one output time to the next.
_WORTH_STEPS, _MOST_STEPS = 2_000, 5_000


class OdeParams(KernelParams):
    states: int | None  # their number, if it is small enough to be worth code of its own


def _attempt(
    system: Any, t: Any, step: Any, state: Array, parameters: Array, points: Array, slopes: Array
) -> Any:
    """Fills in the stages. Returns the error, as a multiple of the one that is allowed."""
    time = np.empty((), np.float64)
    for stage in range(1, _STAGES):
        for i in simd_range(state.size):
            change = 0.0
            for earlier in range(stage):
                change += _WEIGHTS[stage][earlier] * slopes[earlier, i]
            points[stage, i] = state[i] + step * change
        time[()] = t + _TIMES[stage] * step
        if not run_program(system, (points[stage], time, parameters), (slopes[stage],)):
            return np.nan
    worst = 0.0
    for i in simd_range(state.size):
        error = 0.0
        for stage in range(_STAGES):
            error += _ERRORS[stage] * slopes[stage, i]
        worst = max(worst, abs(error) / (1.0 + min(abs(state[i]), abs(points[_STAGES - 1, i]))))
    return abs(step) * worst / _TOLERANCE


def _is_at_limit_of_stability(step: Any, points: Array, slopes: Array) -> Any:
    """The last two stages are at the same time, and so show how fast the slope changes."""
    change = 0.0
    distance = 0.0
    for i in simd_range(points.shape[1]):
        rise = slopes[_STAGES - 1, i] - slopes[_STAGES - 2, i]
        run = points[_STAGES - 1, i] - points[_STAGES - 2, i]
        change += rise * rise
        distance += run * run
    return step * step * change > _STABLE_STEP**2 * distance


def _growth(error: Any) -> Any:
    """Of the step. Square roots give a power near the usual fifth root. NaN counts as large."""
    quarter = np.sqrt(np.sqrt(error))
    ratio = 0.9 * np.sqrt(np.sqrt(quarter)) / quarter
    return 5.0 if error < 1e-4 else ratio if error < 1e3 else 0.2


def _copy(source: Array, target: Array) -> None:
    for i in simd_range(target.size):
        target[i] = source[i]


def _solved(system: Any, times: Array, start: Array, parameters: Array, out: Array) -> Any:
    """Returns whether it has reached the last time."""
    shape = _STAGES, start.size if OdeParams.states is None else OdeParams.states
    points, slopes = np.empty(shape, np.float64), np.empty(shape, np.float64)
    state, time = points[0], np.empty((), np.float64)
    _copy(start, state)
    t = times[0]
    time[()] = t
    if not run_program(system, (state, time, parameters), (slopes[0],)):
        return False
    span = times[times.size - 1] - t
    wanted = span / 1024
    stiff = 0
    for n in range(1, times.size):
        steps = 0
        while t != times[n]:
            is_last = abs(times[n] - t) <= 1.01 * abs(wanted)
            step = times[n] - t if is_last else wanted
            error = _attempt(system, t, step, state, parameters, points, slopes)
            if error <= 1.0:
                t = times[n] if is_last else t + step
                stiff += _is_at_limit_of_stability(step, points, slopes)
                _copy(points[_STAGES - 1], state)
                _copy(slopes[_STAGES - 1], slopes[0])
            if not (is_last and error <= 1.0 and abs(step) < abs(wanted)):
                wanted = step * _growth(error)
            steps += 1
            is_stiff = stiff >= _STIFF_STEPS and abs(span) > _WORTH_STEPS * abs(wanted)
            if is_stiff or steps > _MOST_STEPS or t + wanted == t:
                return False
        _copy(state, out[n - 1])
        if steps > 100:
            check_signals()
    return True


def integrate(system: Array, other: Array, times: Array, start: Array, parameters: Array) -> None:
    """The state at each time but the first. `system` and `other` are addresses of programs.

    The one gives the slope, and the other solves a problem that is stiff or does not finish.
    """
    out = result(0, (times.size - 1, start.size))
    if not _solved(system.item(), times, start, parameters, out):
        run_program(other.item(), (start, parameters), (out,))
