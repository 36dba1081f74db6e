"""The native loop over draws, written in the kernel language. `plans.py` lays out its words.

A round is some chunks of neighbouring draws, one for each thread. A chunk has a table, which
describes each array of the function by its address, its lengths and its strides.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.codegen.abi import DATA, LENGTHS, STRIDES
from pytensor_fastpath.compiler.ir.kernels import ALLOCATE, CONTEXT, FIRST_RESULT
from pytensor_fastpath.compiler.runtime import running
from pytensor_fastpath.compiler.runtime.running import RAISED, take_gil
from pytensor_fastpath.compiler.subset.language import Array, c_call, memory_at

# The words of a round. The last four are addresses of lists, which start with their lengths.
# An input is a place in the table, a number of axes, and a Python list with an array for each draw.
# An output is a place, the address of the round's first row, and the bytes of a row.
# A step and a chunk are addresses.
RUN_CHUNK, FIND_RESULT, CALLER, IS_STOPPED, INPUTS, OUTPUTS, STEPS, CHUNKS = range(8)
# The words of a step. The lists hold the place of each word of the arguments, and each result's
# place and number of axes.
PROGRAM, ARGUMENTS, RESULTS = range(3)
# The words of a chunk. Its draws count from the round's first. `SPARE` is room for a call's words.
FIRST, STOP, HAS_FAILED, STEP, SPARE, TABLE = range(6)


def fastpath_find_result(context: int, number: int, lengths: int, size: int, order: int) -> Any:
    """The memory for a result of a chunk's current step, or 0 if its shape has changed."""
    chunk = memory_at(context)
    result = memory_at(memory_at(chunk[STEP])[RESULTS])[1 + 2 * number :]
    array = chunk[TABLE + result[0] :]
    for axis in range(result[1]):
        if memory_at(lengths)[axis] != array[1 + axis]:
            chunk[HAS_FAILED] = True
            return 0
    return array[0]


def _turn_to(draw: Any, words: Array, table: Array) -> None:
    inputs, outputs = memory_at(words[INPUTS]), memory_at(words[OUTPUTS])
    for n in range(1, inputs[0], 3):
        fields = memory_at(c_call("PyList_GetItem", inputs[n + 2], draw))  # this needs no GIL
        array, ndim = table[inputs[n] :], inputs[n + 1]
        array[0] = fields[DATA]
        for axis in range(ndim):
            array[1 + axis] = memory_at(fields[LENGTHS])[axis]
            array[1 + ndim + axis] = memory_at(fields[STRIDES])[axis]
    for n in range(1, outputs[0], 3):
        table[outputs[n]] = outputs[n + 1] + draw * outputs[n + 2]


def _run_step(words: Array, chunk: Array) -> Any:
    step, results = memory_at(chunk[STEP]), memory_at(chunk[SPARE])
    places, count = memory_at(step[ARGUMENTS]), FIRST_RESULT + memory_at(step[RESULTS])[0]
    for n in range(count):
        results[n] = 0
    results[ALLOCATE], results[CONTEXT] = words[FIND_RESULT], chunk.address
    for n in range(places[0]):
        results[count + n] = chunk[TABLE + places[1 + n]]
    return c_call("fastpath_run", step[PROGRAM], results[count:].address, results.address)


def _give_up(status: Any, words: Array, chunk: Array) -> None:
    """An exception on the calling thread may be Ctrl-C, so it is kept, and ends the round."""
    if status == RAISED:
        if c_call("PyThread_get_thread_ident") == words[CALLER] and chunk[HAS_FAILED] == 0:
            words[IS_STOPPED] = True
        else:
            state = take_gil()
            c_call("PyErr_Clear")
            c_call("PyGILState_Release", state)
    chunk[HAS_FAILED] = True


def fastpath_run_chunk(address: int, number: int, unused: int) -> Any:
    """Always returns 0, as the pool would else skip other chunks, and which ones is chance."""
    words = memory_at(address)
    chunk, steps = memory_at(memory_at(words[CHUNKS])[1 + number]), memory_at(words[STEPS])
    for draw in range(chunk[FIRST], chunk[STOP]):
        if words[IS_STOPPED]:
            return 0
        _turn_to(draw, words, chunk[TABLE:])
        for n in range(steps[0]):
            chunk[STEP] = steps[1 + n]
            status = _run_step(words, chunk)
            if status != 0:
                _give_up(status, words, chunk)
                return 0
    return 0


def fastpath_run_round(address: int) -> Any:
    words = memory_at(address)
    words[CALLER] = c_call("PyThread_get_thread_ident")
    state = c_call("PyEval_SaveThread")
    c_call("fastpath_in_parallel", words[RUN_CHUNK], address, memory_at(words[CHUNKS])[0])
    c_call("PyEval_RestoreThread", state)
    return 0


ROUTINES = fastpath_run_round, fastpath_run_chunk, fastpath_find_result


@cache
def _loaded() -> tuple[Callable[[int], int], int, int]:
    run, *others = running.load(*ROUTINES).values()
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(run), *others  # type: ignore[return-value]


def counted(words: Any) -> Any:
    """A list of words, which starts with its length."""
    return np.array([len(words), *words], "int64")


def run_round(inputs: Any, outputs: Any, steps: Any, chunks: Any) -> None:
    """Takes the words of the round's four lists."""
    run, *routines = _loaded()
    lists = [counted(words) for words in (inputs, outputs, steps, chunks)]
    words = np.array([*routines, 0, False, *(x.ctypes.data for x in lists)], "int64")
    run(words.ctypes.data)
