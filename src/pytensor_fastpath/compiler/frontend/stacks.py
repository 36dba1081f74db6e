"""Calls of kernels that work on a stack of vectors or matrices."""

from collections.abc import Sequence
from math import prod

from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.lengths import Shape
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.runtime.programs import KernelSource


def swapped(x: Value) -> Value:
    """Each matrix transposed."""
    return v.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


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
