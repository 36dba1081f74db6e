"""Calls a native program on NumPy's arrays, from a built-in function that is itself compiled."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.codegen.abi import (
    ALIGNED,
    ARRAY_TYPE,
    DATA,
    DESCRIPTOR,
    FLAGS,
    FORCE_CAST,
    FROM_ANY,
    LENGTHS,
    NDIM,
    NEW_FROM_DESCRIPTOR,
    STRIDES,
    TYPE,
    numpy_functions,
)
from pytensor_fastpath.compiler.ir.kernels import (
    ALLOCATE,
    CONTEXT,
    FIRST_RESULT,
    MAY_RELEASE_GIL,
    TAKES_FORTRAN_ORDER,
)
from pytensor_fastpath.compiler.runtime import running
from pytensor_fastpath.compiler.runtime.programs import NativeProgram
from pytensor_fastpath.compiler.subset.language import Array, c_call, clear, memory_at

Cells = list[list[Any]]

# Python's convention for a built-in function. It takes keywords, which the launcher ignores.
_FAST_CALL = 0x82

# A plan is a table of these words, then a dtype descriptor and `ndim` for each input and output.
PROGRAM, NUMPY, NEW_ARRAY, INPUTS, OUTPUTS, ARGUMENT_WORDS, TYPES = range(7)


def fastpath_new_array(context: int, number: int, lengths: int, size: int, is_fortran: int) -> Any:
    """Allocates an output. `context` points to the plan, then the input and output arrays."""
    slots = memory_at(context)
    plan = memory_at(slots[0])
    api = memory_at(plan[NUMPY])
    place = plan[INPUTS] + number
    descriptor, ndim = plan[TYPES + 2 * place], plan[TYPES + 2 * place + 1]
    c_call("Py_IncRef", descriptor)
    array = c_call(
        api[NEW_FROM_DESCRIPTOR], api[ARRAY_TYPE], descriptor, ndim, lengths, 0, 0, is_fortran, 0
    )
    if array == 0:
        c_call("PyErr_Clear")  # the kernel reports the failed allocation
        return 0
    c_call("Py_DecRef", slots[1 + place])  # a kernel that gave up may have left one
    slots[1 + place] = array
    return memory_at(array)[DATA]


def _as_array(value: Any, api: Array, descriptor: Any) -> Any:
    """A new reference to `value` as an array, or 0 on error. `trust_input` lets anything in."""
    fields = memory_at(value)
    is_array = fields[TYPE] == api[ARRAY_TYPE]
    if is_array and fields[DESCRIPTOR] == descriptor and fields[FLAGS] & ALIGNED != 0:
        c_call("Py_IncRef", value)
        return value
    c_call("Py_IncRef", descriptor)
    return c_call(api[FROM_ANY], value, descriptor, 0, 0, ALIGNED | FORCE_CAST, 0)


def _describe_inputs(bound: Any, plan: Array, cells: Any, arrays: Array, words: Array) -> Any:
    """Writes each input's address, lengths and strides to `words`. Returns False on error."""
    first = 0
    for n in range(plan[INPUTS]):
        value = c_call("PyList_GetItem", c_call("PyList_GetItem", cells, n), 0)
        arrays[n] = _as_array(value, memory_at(plan[NUMPY]), plan[TYPES + 2 * n])
        if arrays[n] == 0:
            return False
        fields, ndim = memory_at(arrays[n]), plan[TYPES + 2 * n + 1]
        if np.int32(fields[NDIM]) != ndim:
            c_call(
                "PyErr_SetObject",
                c_call("PyTuple_GetItem", bound, 1),
                c_call("PyTuple_GetItem", bound, 2),
            )
            return False
        words[first] = fields[DATA]
        for axis in range(ndim):
            words[first + 1 + axis] = memory_at(fields[LENGTHS])[axis]
            words[first + 1 + ndim + axis] = memory_at(fields[STRIDES])[axis]
        first += 1 + 2 * ndim
    return True


def _values_in(cells: Any) -> Any:
    """A new list of the cells' values, or 0 on error."""
    values = c_call("PyList_New", c_call("PyList_Size", cells))
    for n in range(c_call("PyList_Size", values) if values else 0):
        value = c_call("PyList_GetItem", c_call("PyList_GetItem", cells, n), 0)
        c_call("Py_IncRef", value)
        c_call("PyList_SetItem", values, n, value)
    return values


def fastpath_launch(bound: int, argv: int, argc: int) -> Any:
    """The built-in function that `launcher` describes. `_new_launcher` makes the tuple `bound`."""
    plan = memory_at(c_call("PyBytes_AsString", c_call("PyTuple_GetItem", bound, 0)))
    inputs, outputs = plan[INPUTS], plan[OUTPUTS]
    first_result = 1 + inputs + outputs
    first_argument = first_result + FIRST_RESULT + 2 * outputs
    words = clear(np.empty(first_argument + plan[ARGUMENT_WORDS], np.int64))
    arrays, results, arguments = words[1:], words[first_result:], words[first_argument:]
    words[0] = plan.address
    results[ALLOCATE], results[CONTEXT] = plan[NEW_ARRAY], words.address
    results[TAKES_FORTRAN_ORDER], results[MAY_RELEASE_GIL] = True, argc > 2
    is_done = _describe_inputs(bound, plan, memory_at(argv)[0], arrays, arguments) and (
        c_call("fastpath_run_or_raise", plan[PROGRAM], arguments.address, results.address) == 0
    )
    for n in range(outputs if is_done else 0):
        cell = c_call("PyList_GetItem", memory_at(argv)[1], n)
        c_call("PyList_SetItem", cell, 0, arrays[inputs + n])  # this steals the reference
    for n in range(inputs if is_done else inputs + outputs):
        c_call("Py_DecRef", arrays[n])
    if not is_done:
        return 0
    if argc > 2:
        return _values_in(memory_at(argv)[2])
    none = c_call("PyTuple_GetItem", bound, 3)
    c_call("Py_IncRef", none)
    return none


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


ROUTINES = fastpath_launch, fastpath_new_array


@cache
def _loaded() -> tuple[_MethodDefinition, int]:
    entries = running.load(*ROUTINES)
    definition = _MethodDefinition(b"launch", entries["fastpath_launch"], _FAST_CALL, None)
    return definition, entries["fastpath_new_array"]


def launcher(program: NativeProgram) -> Callable[..., Any]:
    """A function that runs the program on a list of input cells, and fills a list of output cells.

    A cell is a list of one value, as PyTensor's storage is. Threads that call one `Function` share
    its cells, so the program keeps the GIL. A caller that is safe from this passes a third list of
    cells. The GIL may then be released, and the call returns the values in those cells.
    """
    program.launcher = program.launcher or _new_launcher(program)
    return program.launcher


def _new_launcher(program: NativeProgram) -> Any:
    (arguments, results), (definition, new_array) = program.signature, _loaded()
    plan = [program.address, numpy_functions(), new_array, len(arguments), len(results)]
    plan.append(sum(1 + 2 * ndim for _, ndim in arguments))
    plan += [word for dtype, ndim in (*arguments, *results) for word in (id(np.dtype(dtype)), ndim)]
    message = "an input has another number of axes than its type"
    bound = np.array(plan, "int64").tobytes(), TypeError, message, None, program
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), bound, None
    )


def run(program: NativeProgram, *arguments: Any) -> list[Any]:
    cells = [[None] for _ in program.signature.results]
    return launcher(program)([[x] for x in arguments], cells, cells)
