"""The two C functions that nutpie's chains call. They are written in the kernel language."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pytensor_fastpath.compiler.ir.kernels import FIRST_RESULT
from pytensor_fastpath.compiler.runtime import running
from pytensor_fastpath.compiler.runtime.programs import NativeProgram
from pytensor_fastpath.compiler.subset.language import Array, c_call, clear, memory_at, simd_range

# nutpie's return codes. Sampling goes on after a positive one, and ends after a negative one.
RAISED, GRADIENT_NOT_FINITE, VALUE_NOT_FINITE, WRONG_LENGTH, NOT_EXPANDED = 1, 3, 4, -1, -2
# A plan is a table of these words, then each argument's address, lengths and strides, point first.
PROGRAM, ARGUMENT_WORDS, ARGUMENTS = range(3)


def _run(plan: Array, point: Any, results: Array) -> Any:
    """Chains are threads, so each call has a copy of the arguments' words."""
    words = clear(np.empty(plan[ARGUMENT_WORDS], np.int64))
    for n in range(1, words.size):
        words[n] = plan[ARGUMENTS + n]
    words[0] = point
    return c_call("fastpath_run", plan[PROGRAM], words.address, results.address)


def fastpath_log_density(length: int, point: int, gradient: int, value: int, plans: int) -> Any:
    plan = memory_at(memory_at(plans)[0])
    if length != plan[ARGUMENTS + 1]:
        return WRONG_LENGTH
    results = clear(np.empty(FIRST_RESULT + 4, np.int64))
    places = results[FIRST_RESULT:]
    places[0], places[1], places[2], places[3] = value, 8, gradient, 8 * length
    if _run(plan, point, results) != 0:
        return RAISED
    slopes, total = memory_at(gradient, np.float64), memory_at(value, np.float64)[0]
    zero = 0.0  # x - x is NaN unless x is finite
    for n in simd_range(length):
        zero += slopes[n] - slopes[n]
    return GRADIENT_NOT_FINITE if zero != 0 else VALUE_NOT_FINITE if total - total != 0 else 0


def fastpath_expand(length: int, expanded: int, point: int, draw: int, plans: int) -> Any:
    plan = memory_at(memory_at(plans)[1])
    if length != plan[ARGUMENTS + 1]:
        return WRONG_LENGTH
    results = clear(np.empty(FIRST_RESULT + 2, np.int64))
    results[FIRST_RESULT], results[FIRST_RESULT + 1] = draw, 8 * expanded
    return NOT_EXPANDED if _run(plan, point, results) != 0 else 0


class CFunction(NamedTuple):
    """The attributes of a Numba `cfunc` that samplers read."""

    address: int
    ctypes: Any


@cache
def entry_points() -> list[CFunction]:
    running.addresses()
    addresses = running.load(fastpath_log_density, fastpath_expand)
    size, array, data = ctypes.c_uint64, ctypes.POINTER(ctypes.c_double), ctypes.c_void_p
    parameters: Any = (size, array, array, array, data), (size, size, array, array, data)
    pairs = zip(addresses.values(), parameters, strict=True)
    return [CFunction(x, ctypes.CFUNCTYPE(ctypes.c_int64, *types)(x)) for x, types in pairs]


def plan_of(program: NativeProgram, arguments: Sequence[Any]) -> Any:
    """The plan holds raw pointers to the program and its arguments: the caller keeps both alive."""
    words = [word for x in arguments for word in (x.ctypes.data, *x.shape, *x.strides)]
    return np.array([program.address, len(words), *words], "int64")
