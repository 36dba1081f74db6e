"""What runs between a caller and a kernel. It is written in the kernel language."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.codegen import loading
from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.ir.kernels import ALLOCATE, CONTEXT, FIRST_RESULT
from pytensor_fastpath.compiler.ir.statements import Routine, Status
from pytensor_fastpath.compiler.subset.language import c_call, memory_at
from pytensor_fastpath.compiler.subset.tracing import traced_routine

RAISED, DECLINED = int(Status.RAISED), int(Status.DECLINED)

# The words of a version: the one to try if it declines, the one that tracks bad indices, its entry
# point, what its errors' numbers count from, the last outcomes of its checks, and then its block.
# A program has a word for its first version, and one for its Python object.
NEXT, TRACKING, ENTRY, FIRST_ERROR, _, BLOCK = range(6)
OWNER = 1
# A kernel numbers its own errors from 1. From here on, a number means the same in every program.
SHARED_ERRORS = 2**16


def take_gil() -> Any:
    """Gives the word for `PyGILState_Release`.

    A thread that Python has not started keeps its thread state, which is slow to make and holds
    any exception.
    """
    is_new = c_call("PyGILState_GetThisThreadState") == 0
    state = c_call("PyGILState_Ensure")
    if is_new:
        c_call("PyGILState_Ensure")
    return state


def ask(program: int, status: int, link: int, arguments: int, results: int) -> Any:
    """Calls the program's Python object. Returns its answer, or `RAISED`."""
    request = np.empty(4, np.int64)
    request[0], request[1], request[2], request[3] = status, link, arguments, results
    state = take_gil()
    place = c_call("PyLong_FromVoidPtr", request.address)  # type: ignore[attr-defined]
    answer = c_call("PyObject_CallOneArg", memory_at(program)[OWNER], place) if place else 0
    number = c_call("PyLong_AsVoidPtr", answer) if answer else RAISED
    c_call("Py_DecRef", place)
    c_call("Py_DecRef", answer)
    c_call("PyGILState_Release", state)
    return number


def fastpath_run(program: int, arguments: int, results: int) -> Any:
    """Tries the program's versions in turn, and has Python compile one if none serves."""
    status = DECLINED
    version = program
    while status < RAISED:  # another version may serve, or else Python
        link = version + 8 * (NEXT if status == DECLINED else TRACKING)
        version = memory_at(link)[0]
        if version == 0:
            version = ask(program, status, link, arguments, results)
            if version <= 0:  # Python has computed the results itself, or has failed
                return version
        status = c_call(memory_at(version)[ENTRY], version + 8 * BLOCK, arguments, results)
    is_own_error = status > 0 and status < SHARED_ERRORS
    return status + memory_at(version)[FIRST_ERROR] if is_own_error else status


def fastpath_run_or_raise(program: int, arguments: int, results: int) -> Any:
    status = c_call("fastpath_run", program, arguments, results)
    return ask(program, status, 0, 0, 0) if status > 0 else status


def fastpath_result(
    results: int, number: int, ndim: int, lengths: int, itemsize: int, is_fortran: int
) -> Any:
    """The address of a result's memory, or 0."""
    header = memory_at(results)
    slot = header[FIRST_RESULT + 2 * number :]
    size = np.float64(itemsize)  # a float, which cannot overflow
    for axis in range(ndim):
        size *= memory_at(lengths)[axis]
    if slot[0] == 0 and size < 2.0**53:
        slot[1] = size
        slot[0] = c_call(header[ALLOCATE], header[CONTEXT], number, lengths, size, is_fortran)
    return slot[0] if slot[1] == size else 0


def routines(*functions: Any) -> dict[str, Routine]:
    return {function.__name__: traced_routine(function, host().machine) for function in functions}


def _source(functions: Sequence[Any]) -> tuple[list[str], Callable[[], dict[str, Routine]]]:
    return [f.__qualname__ for f in functions], lambda: routines(*functions)


def load(*functions: Any) -> dict[str, int]:
    """Compiles functions of words, and makes them known by name to the code that follows."""
    addresses()  # they may call these routines
    return _exported(*functions)


def _exported(*functions: Any) -> dict[str, int]:
    code = loading.compiled(*_source(functions))
    loading.export(code.addresses)
    return code.addresses


_ROUTINES = fastpath_run, fastpath_run_or_raise, fastpath_result


@cache
def compile_ahead(*functions: Any) -> None:
    """Starts to compile what `load(*functions)` will need."""
    for group in (_ROUTINES, functions):
        loading.compile_ahead(*_source(group))


@cache
def addresses() -> dict[str, int]:
    # Once glibc has freed a block this large, it keeps smaller ones for reuse. A kernel's scratch
    # memory would else go back to the system after each call, and cost a page fault on every page.
    np.empty(31 * 2**20, "uint8")
    return _exported(*_ROUTINES)
