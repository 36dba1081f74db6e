"""Dormand and Prince's Runge-Kutta method of order 8, with its interpolant of order 7.

The error estimate and the test for stiffness follow Hairer, Nørsett and Wanner, Solving Ordinary
Differential Equations.
"""

from typing import Any

import numpy as np
from scipy.integrate import DOP853

from pytensor_fastpath.compiler.library.vectors import all_finite, copy_vector
from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    check_signals,
    result,
    run_program,
    simd_range,
)

# Each stage has a row. Stage `_END` is the new state, whose slope begins the next step, and the
# stages after it serve only the interpolant.
_END, _STAGES = 12, 16
_WEIGHTS = tuple(tuple(row.tolist()) for row in (*DOP853.A, DOP853.B, *DOP853.A_EXTRA))
_TIMES = (*DOP853.C.tolist(), 1.0, *DOP853.C_EXTRA.tolist())
_FIFTH_ORDER, _THIRD_ORDER = tuple(DOP853.E5.tolist()), tuple(DOP853.E3.tolist())
_INTERPOLANT = tuple(map(tuple, DOP853.D.tolist()))
# `odeint` allows each entry an error of 2**-26 times one plus its size. A step here is bound to
# these fractions of the entry's size and peak so far. They leave room for a jump in the slope,
# across which the error can be 35 times its estimate.
_OF_SIZE, _OF_PEAK = 2.0**-32, 2.0**-36
# The initial peak of an entry that starts at zero, and the cap on every peak.
_PEAK_OF_ZERO, _LARGEST_PEAK = 2.0**-8, 2.0**8
# Each step also aims for this relative error, which serves an entry far below its peak.
_AIM = 2.0**-28
# No step is short enough to give relative accuracy to rounding noise, or to an entry that leaves
# zero. So the aim is dropped at these fractions of the span and of the time to the next output.
_SHORTEST_OF_SPAN, _SHORTEST_OF_ELAPSED = 1 / 256, 1 / 8
# With more entries than this, such short steps could be slower than stock, so that fraction grows.
_FEW_ENTRIES = 64
# A step skips output times only within these fractions of the span, lest it miss a pulse, and of
# the time so far, since an entry that leaves zero would be too small for the interpolant.
_REACH_OF_SPAN, _REACH_OF_ELAPSED = 1 / 32, 1 / 4
# A problem is stiff after this many steps of this length, in units of its fastest time scale.
_STIFF_STEPS, _STIFF_LENGTH = 15, 1.0
# SciPy takes about as long as `_WORTH_STEPS` steps. It also gets a problem that needs more than
# `_MOST_STEPS` from one output time to the next.
_WORTH_STEPS, _MOST_STEPS = 1_000, 2_500
# `odeint` needs fewer slopes, which outweighs its calls of Python for more entries than this.
_MOST_ENTRIES = 4096
_TINY = 2.0**-1000


class OdeParams(KernelParams):
    states: int | None  # the number of states, if it is small enough to compile into the code


def _fill_stages(
    first: int,
    stop: int,
    system: Any,
    t: Any,
    step: Any,
    parameters: Array,
    points: Array,
    slopes: Array,
) -> None:
    """A stage at which the system fails gets a NaN, as does one outside the system's domain."""
    time = np.empty((), np.float64)
    # The weights are constants only in unrolled loops, and only short loops are unrolled.
    for group in range(first, stop, 4):
        for stage in range(group, min(group + 4, stop)):
            for i in simd_range(points.shape[1]):
                change = 0.0
                for earlier in range(stage):
                    if _WEIGHTS[stage][earlier] != 0.0:
                        change += _WEIGHTS[stage][earlier] * slopes[earlier, i]
                points[stage, i] = points[0, i] + step * change
            time[()] = t + _TIMES[stage] * step
            if not run_program(system, (points[stage], time, parameters), (slopes[stage],)):
                slopes[stage, 0] = np.nan


def _errors(length: Any, points: Array, slopes: Array, peaks: Array) -> Any:
    """Returns the worst multiples of the bound and of the aim, or NaN if a stage has one."""
    of_bound = 0.0
    of_aim = 0.0
    for i in simd_range(points.shape[1]):
        fifth = 0.0
        third = 0.0
        for stage in range(_END + 1):
            # Zero weights are not skipped, since they pass a NaN on. A kernel's `max` does too.
            fifth += _FIFTH_ORDER[stage] * slopes[stage, i]
            if _THIRD_ORDER[stage] != 0.0:
                third += _THIRD_ORDER[stage] * slopes[stage, i]
        error = length * abs(fifth) * (abs(fifth) / (abs(fifth) + 0.1 * abs(third) + _TINY))
        size = max(abs(points[0, i]), abs(points[_END, i]))
        of_bound = max(of_bound, error / (_OF_SIZE * size + _OF_PEAK * peaks[i]))
        of_aim = max(of_aim, error / (_TINY + size))
    return of_bound, of_aim / _AIM


def _is_stiff(step: Any, points: Array, slopes: Array) -> Any:
    """The last two stages are at the same time, and so show how fast the slope changes."""
    change = 0.0
    distance = 0.0
    for i in simd_range(points.shape[1]):
        weight = 1.0 / (1.0 + abs(points[_END, i]))
        change = max(change, weight * abs(slopes[_END, i] - slopes[_END - 1, i]))
        distance = max(distance, weight * abs(points[_END, i] - points[_END - 1, i]))
    return abs(step) * change > _STIFF_LENGTH * distance


def _growth(error: Any) -> Any:
    """The step grows by this factor. NaN counts as a large error."""
    return min(6.0, 0.8 / np.sqrt(np.sqrt(np.sqrt(error)))) if error < 1e5 else 0.2


def _interpolate(t: Any, step: Any, times: Array, points: Array, slopes: Array, out: Array) -> None:
    """Writes the states at times within a step."""
    terms = np.empty((7, points.shape[1]), np.float64)
    for i in simd_range(points.shape[1]):
        rise = points[_END, i] - points[0, i]
        terms[0, i] = rise
        terms[1, i] = step * slopes[0, i] - rise
        terms[2, i] = 2.0 * rise - step * (slopes[0, i] + slopes[_END, i])
        for k in range(4):
            change = 0.0
            for stage in range(_STAGES):
                change += _INTERPOLANT[k][stage] * slopes[stage, i]
            terms[3 + k, i] = step * change
    for n in range(times.size):
        theta = (times[n] - t) / step
        for i in simd_range(points.shape[1]):
            change = 0.0
            for k in range(7):
                change = (change + terms[6 - k, i]) * (theta if k % 2 == 0 else 1.0 - theta)
            out[n, i] = points[0, i] + change


def _solved(system: Any, times: Array, start: Array, parameters: Array, out: Array) -> Any:
    """Integrates into `out`, and returns whether the last time was reached."""
    shape = _STAGES, start.size if OdeParams.states is None else OdeParams.states
    points, slopes = np.empty(shape, np.float64), np.empty(shape, np.float64)
    state, time = points[0], np.empty((), np.float64)
    copy_vector(start, state)
    peaks = np.empty(state.size, np.float64)
    for i in simd_range(state.size):
        peaks[i] = min(abs(state[i]), _LARGEST_PEAK) if abs(state[i]) > _TINY else _PEAK_OF_ZERO
    t = times[0]
    time[()] = t
    has_slope = run_program(system, (state, time, parameters), (slopes[0],))
    if not (has_slope and all_finite(slopes[0])):
        return False
    span = abs(times[times.size - 1] - t)
    finest = span * _SHORTEST_OF_SPAN * (1.0 if state.size <= _FEW_ENTRIES else 4.0)
    proposed = finest
    n = 1
    steps = 0
    steps_at_output = 0
    stiff_steps = 0
    while n < times.size:
        if t == times[n]:
            copy_vector(state, out[n - 1])
            n += 1
            steps_at_output = steps
            continue
        if steps - steps_at_output > _MOST_STEPS or abs(t) + span + proposed == abs(t) + span:
            return False
        steps += 1
        if steps % 16 == 0:
            check_signals()

        # The step ends at an output time if one is within reach.
        reach = min(proposed, _REACH_OF_SPAN * span, _REACH_OF_ELAPSED * abs(t - times[0]))
        last = n
        while last + 1 < times.size and abs(times[last + 1] - t) <= reach:
            last += 1
        is_cut = abs(times[last] - t) <= 1.01 * proposed
        end = times[last] if is_cut else t + proposed if times[n] > t else t - proposed
        step = end - t
        _fill_stages(1, _END + 1, system, t, step, parameters, points, slopes)
        of_bound, of_aim = _errors(abs(step), points, slopes, peaks)
        shortest = min(finest, _SHORTEST_OF_ELAPSED * abs(times[n] - times[0]))
        is_accepted = of_bound <= 1.0 and (of_aim <= 1.0 or min(proposed, abs(step)) <= shortest)
        allowed = min(abs(step) * _growth(of_bound), max(abs(step) * _growth(of_aim), shortest))
        proposed = max(proposed, allowed) if is_accepted and is_cut else allowed
        if not is_accepted:
            continue

        if span > _WORTH_STEPS * proposed:
            stiff_steps += _is_stiff(step, points, slopes)
            if stiff_steps >= _STIFF_STEPS:
                return False
        if last > n:
            _fill_stages(_END + 1, _STAGES, system, t, step, parameters, points, slopes)
            _interpolate(t, step, times[n:last], points, slopes, out[n - 1 :])
            if not all_finite(out[n - 1]):
                return False
        t = end
        n = last
        for i in simd_range(state.size):
            state[i] = points[_END, i]
            peaks[i] = min(max(peaks[i], abs(state[i])), _LARGEST_PEAK)
        copy_vector(slopes[_END], slopes[0])
    return True


def integrate(
    system: Array, fallback: Array, times: Array, start: Array, parameters: Array
) -> None:
    """The state at each time but the first. `system` and `fallback` are addresses of programs.

    `system` gives the slope, and `fallback` solves a problem that is large, stiff or unfinished.
    """
    out = result(0, (times.size - 1, start.size))
    if start.size > _MOST_ENTRIES or not _solved(system.item(), times, start, parameters, out):
        run_program(fallback.item(), (start, parameters), (out,))
