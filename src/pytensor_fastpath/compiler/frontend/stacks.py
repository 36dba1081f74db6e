"""Calls of kernels that work on a stack of vectors or matrices."""

from collections.abc import Sequence
from math import prod

from pytensor_fastpath.compiler.codegen.numpy_routines import numpy_address
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_supported
from pytensor_fastpath.compiler.ir.lengths import Shape
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.runtime.programs import KernelSource


def swapped(x: Value) -> Value:
    """Each matrix transposed."""
    return v.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def numpy_routine(name: str, dtype: str) -> str:
    """The name by which a kernel calls one of NumPy's C routines."""
    routine = f"numpy.{name}.{dtype}"
    require_supported(numpy_address(routine), f"this NumPy has no C routine for {name}")
    return routine


def call_along(source: KernelSource, x: Value, axis: int, dtype: str) -> Value:
    """Calls a kernel that maps each row to another as long, on the vectors along an axis."""
    order = [*(n for n in range(x.ndim) if n != axis), axis]
    [rows] = call_on_stacks(source, 1, [v.transpose(x, order)], ((x.shape[axis],), dtype))
    return v.transpose(rows, v.inverse(order))


def call_on_stacks(
    source: KernelSource, ndim: int, args: Sequence[Value], *results: tuple[Shape, str]
) -> list[Value]:
    """Calls a kernel on a batch. The last `ndim` axes, and the shapes in `results`, are core axes.

    The batch axes broadcast and are merged into one. If an argument is empty, results are zeros.
    """
    batch = v.common_shape(*(x.shape[:-ndim] for x in args))
    if any(map(v.is_empty, args)):
        return [v.zeros((*batch, *shape), dtype) for shape, dtype in results]
    count = prod(batch)
    stacks = [
        v.reshape(v.broadcast(x, batch + x.shape[-ndim:]), (count, *x.shape[-ndim:])) for x in args
    ]
    outputs = v.call(source, stacks, [((count, *shape), dtype) for shape, dtype in results])
    return [v.reshape(x, batch + x.shape[1:]) for x in outputs]
