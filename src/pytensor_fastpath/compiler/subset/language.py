"""The primitives of the kernel language, a subset of Python (docs/internals/compiler.md).

Each takes the tracer as its first argument. A kernel omits that argument when it calls one.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from math import prod
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.ir import expressions as ir
from pytensor_fastpath.compiler.ir.expressions import INDEX, Buffer, Expr, Op
from pytensor_fastpath.compiler.ir.kernels import Result, allocate_result, invoke
from pytensor_fastpath.compiler.ir.lengths import size_of
from pytensor_fastpath.compiler.ir.statements import CheckSignals, Point
from pytensor_fastpath.compiler.ir.strided import StridedArray, contiguous
from pytensor_fastpath.compiler.subset.operands import converted, promoted

Array = Any


class KernelParams:
    """Subclass this to declare the values that kernels are specialised on, as annotations."""


# A loop in which no step reads memory that another writes. Its sums are taken in any order.
simd_range = range


def _lengths(shape: Any) -> tuple[Expr, ...]:
    return tuple(converted(n, INDEX) for n in (shape if isinstance(shape, tuple) else [shape]))


def _allocated(tracer: Any, shape: Any, dtype: Any, is_zeroed: bool = False) -> StridedArray:
    lengths = _lengths(shape)
    buffer = tracer.code.allocate("array", np.dtype(dtype).name, prod(lengths), is_zeroed)
    return StridedArray.dense(buffer, lengths)


def _extreme(function: Callable[..., Any], op: Op, tracer: Any, *operands: Any) -> Any:
    is_known = not any(isinstance(x, Expr) for x in operands)
    return function(*operands) if is_known else ir.combined(op, promoted(operands))


PRIMITIVES: dict[Any, Callable[..., Any]] = {
    np.empty: _allocated,
    np.zeros: partial(_allocated, is_zeroed=True),
    np.ascontiguousarray: lambda tracer, x: contiguous(tracer.code, x),
    np.sqrt: lambda tracer, x: ir.apply(Op.SQRT, x),
    min: partial(_extreme, min, Op.MINIMUM),
    max: partial(_extreme, max, Op.MAXIMUM),
}


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(definition)
    def declared(*arguments: Any) -> Any:
        raise NotImplementedError(f"{definition.__name__} exists only in compiled kernels")

    PRIMITIVES[declared] = definition
    return declared


@primitive
def result(tracer: Any, number: int, shape: Any) -> StridedArray:
    """The memory of the kernel's result with this number, in C order and not yet filled."""
    buffer = Buffer(f"y{number}", tracer.signature.results[number][0])
    return allocate_result(tracer.code, number, Result(buffer, _lengths(shape)))


@primitive
def clear(tracer: Any, x: StridedArray) -> StridedArray:
    """Fills a contiguous array with zeros, and returns it."""
    size = x.reshape(x.size).size * x.dtype.itemsize
    tracer.code.call("memset", x.address, ir.constant(0, "int32"), size)
    return x


@primitive
def check_signals(tracer: Any) -> None:
    """Raises `KeyboardInterrupt` after Ctrl-C. A loop that may run long calls this now and then."""
    tracer.code.add(CheckSignals())


@primitive
def muladd(tracer: Any, a: Expr, b: Expr, c: Expr) -> Expr:
    """`a * b + c`, with one rounding where the CPU can."""
    return ir.muladd(a, b, c)


@primitive
def rolled(tracer: Any, count: Any) -> Expr:
    """The same number, but a loop up to it is not unrolled, which keeps the code small."""
    return tracer.code.variable("count", converted(count, INDEX))


@primitive
def vector_lanes(tracer: Any, dtype: Any) -> int:
    """How many entries of this dtype a vector holds."""
    return tracer.machine.lanes(dtype.itemsize)


@primitive
def key_bits(tracer: Any, key: Expr) -> Expr:
    """The key as an int64. For one dtype, only equal keys give equal numbers, NaN aside."""
    # Adding zero turns -0.0 into 0.0.
    return ir.bitcast(ir.cast(key, "float64") + 0.0, INDEX) if key.is_float else ir.cast(key, INDEX)


@primitive
def with_length(tracer: Any, shape: tuple[Any, ...], axis: int, length: Any) -> tuple[Any, ...]:
    """`shape`, with one entry replaced."""
    return (*shape[:axis], length, *shape[axis + 1 :])


@primitive
def flat(tracer: Any, x: StridedArray) -> StridedArray:
    """`x` as a contiguous vector, copied only if it must be."""
    return contiguous(tracer.code, x).reshape(x.size)


@primitive
def fold(tracer: Any, x: StridedArray, axis: int, inner: int = 0) -> StridedArray:
    """`x` as a contiguous array of three axes: those before `axis`, `axis`, and those after.

    `inner` is the length of the last of these, if it is known.
    """
    shape = size_of(x.shape[:axis]), x.shape[axis], inner or size_of(x.shape[axis + 1 :])
    return contiguous(tracer.code, x).reshape(shape)


@primitive
def with_unit_stride(tracer: Any, x: StridedArray) -> StridedArray:
    """`x`, whose last axis is known to have neighbouring entries."""
    return replace(x, strides=(*x.strides[:-1], ir.constant(1)))


@primitive
def swapped(tracer: Any, x: StridedArray) -> StridedArray:
    """A stack with each matrix transposed."""
    shape, strides = ((stack, columns, rows) for stack, rows, columns in (x.shape, x.strides))
    return replace(x, shape=shape, strides=strides)


@primitive
def memory_at(tracer: Any, address: Any, dtype: Any = INDEX) -> StridedArray:
    """A vector without an end, of 64-bit words unless it has another dtype."""
    tracer.code.add(
        Point(buffer := Buffer("memory", np.dtype(dtype).name), converted(address, INDEX))
    )
    return StridedArray.dense(buffer, [2**60])


@primitive
def c_call(tracer: Any, routine: str | Expr, *arguments: Any) -> Expr:
    """Calls a C function, by name or address, whose parameters and result fit 64-bit words."""
    return tracer.code.call(routine, *(converted(x, INDEX) for x in arguments))


@primitive
def run_program(tracer: Any, program: Expr, arguments: Any, results: Any) -> Expr:
    """Whether the program at this address has succeeded. If Python has raised, the kernel ends."""
    status = invoke(tracer.code, program, arguments, results)
    tracer.code.require(status >= 0, status)
    return ir.equal(status, 0)
