"""The two C functions that nutpie's chains call. They are written in the kernel language.

Each runs a plan, which `nutpie_plans.py` makes: programs in turn, on a table of arrays. The table
has each array's address, lengths and strides in bytes. The point comes first.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pytensor_fastpath.compiler.ir.kernels import ALLOCATE, CONTEXT, FIRST_RESULT
from pytensor_fastpath.compiler.runtime import running
from pytensor_fastpath.compiler.runtime.running import take_gil
from pytensor_fastpath.compiler.subset.language import Array, c_call, clear, memory_at, simd_range

# nutpie's return codes. Sampling goes on after a positive one, and ends after a negative one.
RAISED, GRADIENT_NOT_FINITE, VALUE_NOT_FINITE, WRONG_LENGTH, NOT_EXPANDED = 1, 3, 4, -1, -2
# A plan has these words, and then the address of each step. `ON_ERROR` is a Python function, and
# `SPARE_WORDS` is the room that a step needs to describe its arguments and results.
ALLOCATOR, ON_ERROR, TABLE, TABLE_WORDS, SPARE_WORDS, STEP_COUNT, STEPS = range(7)
# A step has these words. Then come its results' records, and the table's place for each word of
# its arguments.
PROGRAM, RESULT_COUNT, ARGUMENT_WORDS, RECORDS = range(4)
# The words of a result's record. `OUTPUT` counts nutpie's buffers from 1, and is else 0.
PLACE, NDIM, ITEMSIZE, OUTPUT, RECORD_WORDS = range(5)
# A call's state: its step, the address and size of each of nutpie's buffers, and then its table.
_STEP, _BUFFERS, _OWN_TABLE = 0, 1, 5


def fastpath_step_result(
    context: int, number: int, lengths: int, size: int, is_fortran: int
) -> Any:
    state = memory_at(context)
    record = memory_at(state[_STEP])[RECORDS + RECORD_WORDS * number :]
    array, ndim, stride = state[_OWN_TABLE + record[PLACE] :], record[NDIM], record[ITEMSIZE]
    for axis in range(ndim - 1, -1, -1):
        array[1 + axis], array[1 + ndim + axis] = memory_at(lengths)[axis], stride
        stride *= memory_at(lengths)[axis]
    if record[OUTPUT]:
        buffer = state[_BUFFERS + 2 * (record[OUTPUT] - 1) :]
        array[0] = buffer[0] if buffer[1] == size else 0
    else:
        c_call("free", array[0])  # a kernel that gave up may have left one
        array[0] = c_call("malloc", size + 1)
    return array[0]


def _run_step(plan: Array, step: Array, state: Array, spare: Array) -> Any:
    places, table = step[RECORDS + RECORD_WORDS * step[RESULT_COUNT] :], state[_OWN_TABLE:]
    for n in range(step[ARGUMENT_WORDS]):
        spare[n] = table[places[n]]
    results = spare[step[ARGUMENT_WORDS] :]
    clear(results[: FIRST_RESULT + 2 * step[RESULT_COUNT]])
    results[ALLOCATE], results[CONTEXT], state[_STEP] = plan[ALLOCATOR], state.address, step.address
    return c_call("fastpath_run_or_raise", step[PROGRAM], spare.address, results.address)


def _report_error(plan: Array) -> None:
    """Hands this thread's exception to Python, as nutpie sees only a code."""
    gil, error = take_gil(), clear(np.empty(3, np.int64))
    kind, value, trace = error.address, error[1:].address, error[2:].address
    c_call("PyErr_Fetch", kind, value, trace)
    c_call("PyErr_NormalizeException", kind, value, trace)
    if error[2]:
        c_call("PyException_SetTraceback", error[1], error[2])
    if error[1]:
        c_call("Py_DecRef", c_call("PyObject_CallOneArg", plan[ON_ERROR], error[1]))
    for n in range(3):
        c_call("Py_DecRef", error[n])
    c_call("PyGILState_Release", gil)


def fastpath_run_plan(address: int, point: int, a: int, a_size: int, b: int, b_size: int) -> Any:
    """Whether the plan has filled the buffers. Chains are threads, so a call has its own table."""
    plan = memory_at(address)
    state = clear(np.empty(_OWN_TABLE + plan[TABLE_WORDS] + plan[SPARE_WORDS], np.int64))
    table, buffers, status = state[_OWN_TABLE:], state[_BUFFERS:], 0
    c_call("memcpy", table.address, plan[TABLE], 8 * plan[TABLE_WORDS])
    table[0], buffers[0], buffers[1], buffers[2], buffers[3] = point, a, a_size, b, b_size
    for n in range(plan[STEP_COUNT]):
        if status == 0:
            status = _run_step(plan, memory_at(plan[STEPS + n]), state, table[plan[TABLE_WORDS] :])
    for n in range(plan[STEP_COUNT]):
        step = memory_at(plan[STEPS + n])
        for number in range(step[RESULT_COUNT]):
            record = step[RECORDS + RECORD_WORDS * number :]
            if record[OUTPUT] == 0:
                c_call("free", table[record[PLACE]])
    if status != 0:
        _report_error(plan)
    return status


def _point_length(plan: Any) -> Any:
    return memory_at(memory_at(plan)[TABLE])[1]


def fastpath_log_density(length: int, point: int, gradient: int, value: int, plans: int) -> Any:
    plan = memory_at(plans)[0]
    if length != _point_length(plan):
        return WRONG_LENGTH
    if c_call("fastpath_run_plan", plan, point, value, 8, gradient, 8 * length) != 0:
        return RAISED
    slopes, total = memory_at(gradient, np.float64), memory_at(value, np.float64)[0]
    zero = 0.0  # x - x is NaN unless x is finite
    for n in simd_range(length):
        zero += slopes[n] - slopes[n]
    return GRADIENT_NOT_FINITE if zero != 0 else VALUE_NOT_FINITE if total - total != 0 else 0


def fastpath_expand(length: int, expanded: int, point: int, draw: int, plans: int) -> Any:
    plan = memory_at(plans)[1]
    if length != _point_length(plan):
        return WRONG_LENGTH
    return NOT_EXPANDED if c_call("fastpath_run_plan", plan, point, draw, 8 * expanded, 0, 0) else 0


ROUTINES = fastpath_step_result, fastpath_run_plan, fastpath_log_density, fastpath_expand


class CFunction(NamedTuple):
    """The attributes of a Numba `cfunc` that samplers read."""

    address: int
    ctypes: Any


@cache
def addresses() -> dict[str, int]:
    return running.load(*ROUTINES)


@cache
def entry_points() -> list[CFunction]:
    size, array, data = ctypes.c_uint64, ctypes.POINTER(ctypes.c_double), ctypes.c_void_p
    parameters: Any = {
        addresses()["fastpath_log_density"]: (size, array, array, array, data),
        addresses()["fastpath_expand"]: (size, size, array, array, data),
    }
    return [CFunction(x, ctypes.CFUNCTYPE(ctypes.c_int64, *parameters[x])(x)) for x in parameters]
