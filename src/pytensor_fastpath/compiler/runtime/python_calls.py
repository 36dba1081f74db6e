"""Calls of Python from native code. The routines are written in the kernel language.

A program's kernel puts the arguments in C order, and calls `f(block, words, words, results)`. The
words hold each argument's address and lengths. They come twice, for a callee that reads addresses
and lengths as different types. The callee hands each result to `fastpath_deliver`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.codegen import abi
from pytensor_fastpath.compiler.codegen.abi import ARRAY_TYPE, DATA, LENGTHS, NEW_FROM_DESCRIPTOR
from pytensor_fastpath.compiler.ir.expressions import address, load
from pytensor_fastpath.compiler.ir.kernels import BLOCK, RESULTS, Kernel, Signature, argument
from pytensor_fastpath.compiler.ir.statements import Builder, Status
from pytensor_fastpath.compiler.runtime import running
from pytensor_fastpath.compiler.runtime.programs import Arrays, NativeProgram, Version
from pytensor_fastpath.compiler.runtime.running import RAISED, take_gil
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.subset.language import Array, c_call, memory_at

REFUSED = int(Status.REFUSED)
# The block has these words, and then a record for each argument and each result.
C_FUNCTION, PYTHON_FUNCTION, NUMPY, ARGUMENT_COUNT, RESULT_COUNT, RECORDS = range(6)
# The words of a record. The last is the address of the lengths that a result must have, or 0.
DESCRIPTOR, NDIM, ITEMSIZE, EXPECTED, RECORD_WORDS = range(5)


def _record(plan: Array, number: Any) -> Array:
    return plan[RECORDS + RECORD_WORDS * number :]


def _copy(target: Any, source: Any, record: Array, lengths: Any) -> None:
    size = record[ITEMSIZE]
    for axis in range(record[NDIM]):
        size *= memory_at(lengths)[axis]
    c_call("memcpy", target, source, size)


def _deliver(plan: Array, results: Any, number: Any, data: Any, lengths: Any) -> Any:
    record = _record(plan, plan[ARGUMENT_COUNT] + number)
    for axis in range(record[NDIM] if record[EXPECTED] else 0):
        if memory_at(record[EXPECTED])[axis] != memory_at(lengths)[axis]:
            return REFUSED
    place = c_call("fastpath_result", results, number, record[NDIM], lengths, record[ITEMSIZE], 0)
    if place == 0:
        return REFUSED
    _copy(place, data, record, lengths)
    return 0


def fastpath_deliver(block: int, results: int, number: int, data: int, lengths: int) -> Any:
    """Copies a result that lies in C order. Returns `REFUSED` if the caller has no room for it."""
    return _deliver(memory_at(block), results, number, data, lengths)


def _new_arrays(plan: Array, words: Array) -> Any:
    """A tuple of copies of the arguments, or 0 on error. Python may keep them, unlike views."""
    arrays, api, first = c_call("PyTuple_New", plan[ARGUMENT_COUNT]), memory_at(plan[NUMPY]), 0
    for n in range(plan[ARGUMENT_COUNT] if arrays else 0):
        record, lengths = _record(plan, n), words[first + 1 :].address
        descriptor, ndim = record[DESCRIPTOR], record[NDIM]
        c_call("Py_IncRef", descriptor)
        array = c_call(
            api[NEW_FROM_DESCRIPTOR], api[ARRAY_TYPE], descriptor, ndim, lengths, 0, 0, 0, 0
        )
        if array == 0:
            c_call("Py_DecRef", arrays)
            return 0
        _copy(memory_at(array)[DATA], words[first], record, lengths)
        c_call("PyTuple_SetItem", arrays, n, array)  # this steals the reference
        first += 1 + ndim
    return arrays


def fastpath_call_python(block: int, same_words: int, words: int, results: int) -> Any:
    plan, state = memory_at(block), take_gil()
    arrays = _new_arrays(plan, memory_at(words))
    answers = c_call("PyObject_CallObject", plan[PYTHON_FUNCTION], arrays) if arrays else 0
    status = 0 if answers else RAISED
    for n in range(plan[RESULT_COUNT]):
        if status == 0:
            fields = memory_at(c_call("PyList_GetItem", answers, n))
            status = _deliver(plan, results, n, fields[DATA], fields[LENGTHS])
    c_call("Py_DecRef", arrays)
    c_call("Py_DecRef", answers)
    c_call("PyGILState_Release", state)
    return status


@cache
def addresses() -> dict[str, int]:
    return running.load(fastpath_call_python, fastpath_deliver)


def _calling_kernel(signature: Signature, machine: Machine) -> Kernel:
    code, formals = Builder(), [argument(f"x{n}", *x) for n, x in enumerate(signature.arguments)]
    words = address(code.words([word for x in formals for word in (address(x.buffer), *x.lengths)]))
    code.pass_on(code.call(load(BLOCK, C_FUNCTION), address(BLOCK), words, words, address(RESULTS)))
    return Kernel(formals, (), code.body)


class PythonProgram(NativeProgram):
    """A function of arrays that kernels can call, from any thread.

    It must return a list of arrays in C order, with the signature's dtypes and axes. If they have
    other `shapes` than the given ones, the call ends as refused, and so does the calling kernel's.
    """

    def __init__(
        self,
        function: Callable[..., Arrays],
        signature: Signature,
        shapes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__(signature)
        self._function = function
        self._shapes = None if shapes is None else [np.array(x, "int64") for x in shapes]

    def version_for(self, arguments: Arrays, takes_fortran_order: bool) -> Version:
        return self.version_calling(addresses()["fastpath_call_python"])

    def version_calling(self, c_function: int) -> Version:
        arguments, results = self.signature
        block = [c_function, id(self._function), abi.numpy_functions()]
        block += [len(arguments), len(results)]
        for n, (name, ndim) in enumerate((*arguments, *results), -len(arguments)):
            expected = self._shapes[n].ctypes.data if self._shapes and n >= 0 else 0
            block += [id(dtype := np.dtype(name)), ndim, dtype.itemsize, expected]
        return Version(("calling", arguments), partial(_calling_kernel, self.signature), block)

    def refused(self, version: Version, arguments: Arrays, results: int) -> int:
        return REFUSED
