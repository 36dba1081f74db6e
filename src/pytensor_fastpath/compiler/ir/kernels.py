"""Kernels, and how they are called.

A kernel's entry point takes three addresses, each of an array of 64-bit words:

- its block: the lengths, scalars and addresses that its code leaves open;
- its arguments: for each, the address, the lengths and the strides in bytes;
- its results: a header, and then for each its address and its size in bytes. Where an address is
  zero, the kernel calls the header's function for memory.

It returns 0, a `Status`, or a positive number that stands for an error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    INDEX,
    Buffer,
    Expr,
    address,
    constant,
    differs,
    load,
    maximum,
    minimum,
    variable,
)
from pytensor_fastpath.compiler.ir.statements import (
    NO_MEMORY,
    Builder,
    Point,
    Routine,
    Statement,
    Status,
)
from pytensor_fastpath.compiler.ir.strided import StridedArray, contiguous

BLOCK, ARGUMENTS, RESULTS = (Buffer(name, INDEX) for name in ("block", "arguments", "results"))
# The word before the block has a bit for each speculated check that failed in the last call.
LAST_OUTCOMES = -1
# The header of the results. `ALLOCATE(context, number, lengths, bytes, is_fortran)` gives memory.
# A caller sets `MAY_RELEASE_GIL` only if it holds the GIL, since Python cannot reliably be asked.
ALLOCATE, CONTEXT, TAKES_FORTRAN_ORDER, MAY_RELEASE_GIL, FIRST_RESULT = range(5)

ArrayType = tuple[str, int]  # a dtype, and a number of axes


class Signature(NamedTuple):
    arguments: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]


class Argument(NamedTuple):
    """An array that the caller hands in. Its lengths and strides are variables of the kernel."""

    buffer: Buffer
    lengths: tuple[Expr, ...]
    strides: tuple[Expr, ...] | None  # in entries. With None, the kernel sees a C-contiguous array.


def argument(name: str, dtype: str, ndim: int, is_strided: bool = False) -> Argument:
    lengths, strides = (
        tuple(variable(f"{name}.{what}{n}") for n in range(ndim)) for what in ("length", "stride")
    )
    return Argument(Buffer(name, dtype), lengths, strides if is_strided else None)


class Result(NamedTuple):
    buffer: Buffer
    lengths: tuple[Expr, ...]
    is_fortran: bool = False


@dataclass(frozen=True)
class Kernel:
    arguments: Sequence[Argument]
    results: Sequence[Result]  # only the results that the body does not allocate itself
    body: Sequence[Statement]
    guards: Sequence[Expr] = ()  # the kernel declines a call that fails one
    prologue: Sequence[Statement] = ()  # after the guards, and before any array is allocated
    is_handwritten: bool = False


def allocate_result(code: Builder, number: int, result: Result) -> StridedArray:
    buffer, lengths, is_fortran = result
    array = StridedArray.dense(buffer, lengths)
    request = len(lengths), address(code.words(lengths)), array.dtype.itemsize, int(is_fortran)
    place = code.call("fastpath_result", address(RESULTS), number, *request)
    code.require(differs(place, 0), NO_MEMORY)
    code.add(Point(buffer, place, (place, place + array.size * array.dtype.itemsize)))
    return array


def invoke(
    code: Builder, program: Expr, arguments: Sequence[StridedArray], results: Sequence[StridedArray]
) -> Expr:
    """Calls the program at an address, and gives its status. The results must lie in C order."""
    inputs = code.words([word for x in arguments for word in x.description])
    places = [word for x in results for word in (x.address, x.size * x.dtype.itemsize)]
    outputs = code.words([*[0] * MAY_RELEASE_GIL, load(RESULTS, MAY_RELEASE_GIL), *places])
    writes = [x.buffer for x in results]
    return code.call("fastpath_run", program, address(inputs), address(outputs), writes=writes)


def _taken(code: Builder, x: Argument, first: int) -> StridedArray:
    ndim, size = len(x.lengths), np.dtype(x.buffer.dtype).itemsize
    is_copied = x.strides is None and ndim > 0
    buffer = Buffer("given", x.buffer.dtype) if is_copied else x.buffer
    strides = x.strides or tuple(variable("stride") for _ in x.lengths)
    low = high = place = load(ARGUMENTS, first)
    for n, (length, stride) in enumerate(zip(x.lengths, strides, strict=True)):
        code.assign(length, load(ARGUMENTS, first + 1 + n))
        code.assign(
            stride, (step := load(ARGUMENTS, first + 1 + ndim + n)) >> (size.bit_length() - 1)
        )
        low, high = low + minimum(step * (length - 1), 0), high + maximum(step * (length - 1), 0)
    code.add(Point(buffer, place, (low, high + size)))
    return StridedArray(buffer, constant(0), x.lengths, strides)


def entry_point(kernel: Kernel) -> Routine:
    code, tables = Builder(), (BLOCK, ARGUMENTS, RESULTS)
    parameters = [variable(table.name) for table in tables]
    code.add(*map(Point, tables, parameters))
    arrays, first = [], 0
    for x in kernel.arguments:
        arrays.append(_taken(code, x, first))
        first += 1 + 2 * len(x.lengths)
    for guard in kernel.guards:
        code.require(guard, Status.DECLINED)
    code.add(*kernel.prologue)
    for x, array in zip(kernel.arguments, arrays, strict=True):
        if array.buffer is not x.buffer:
            contiguous(code, array, x.buffer)
    for number, result in enumerate(kernel.results):
        allocate_result(code, number, result)
    return Routine(parameters, [*code.body, *kernel.body], kernel.is_handwritten)
