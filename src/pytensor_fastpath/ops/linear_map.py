"""The base of the Ops that apply a fixed linear map along one axis."""

from collections.abc import Callable, Sequence
from copy import copy
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import config
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor.blockwise import vectorize_node_fallback

from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.dtypes import wide_dtype
from pytensor_fastpath.link.op import NativeOp

# Rows up to this length are unrolled. All longer rows share one kernel, to compile less.
_UNROLLED_ROW = 8


def specialise_along(
    kernel: Callable[..., Any], x: Variable, axis: int, **constants: Any
) -> KernelSource:
    """Specialise a kernel that works along one axis of `x`."""
    trailing = x.type.shape[axis + 1 :]
    inner = 0 if None in trailing else prod(trailing)
    return specialise(
        kernel,
        axis=axis,
        inner=inner if inner <= _UNROLLED_ROW else 0,
        dtype=np.dtype(x.dtype),
        accumulator=np.dtype(wide_dtype(x.dtype)),
        **constants,
    )


class LinearMap(NativeOp):
    """Multiplies each vector along `axis` of the first input by the matrix that the rest encode."""

    __props__: tuple[str, ...] = ("axis",)

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def transposed(self, x: Variable, *structure: Variable) -> Variable:
        """Apply the transposed matrix."""
        raise NotImplementedError

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        """The matrix's number of rows, given the shapes of the inputs."""
        raise NotImplementedError

    def _node(self, inputs: Sequence[Variable], rows: int | None) -> Apply:
        shape = list(inputs[0].type.shape)
        shape[self.axis] = rows
        return Apply(self, inputs, [pt.tensor(dtype=inputs[0].dtype, shape=shape)])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [(*shapes[0][: self.axis], self.rows(node, shapes), *shapes[0][self.axis + 1 :])]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[x.ndim > 0] for x in node.inputs]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        def structure_gradient(n: int, x: Variable) -> Variable:
            if x.dtype.startswith("float"):
                return grad_not_implemented(self, n, x)
            # Labels may be computed from a parameter, which must then get a gradient of zero.
            return x.zeros_like(config.floatX) if x.ndim else DisconnectedType()()

        others = [structure_gradient(n, x) for n, x in enumerate(inputs[1:], start=1)]
        gradient = self.transposed(cotangents[0], *inputs[1:])
        return [pt.specify_shape(gradient, inputs[0].type.shape), *others]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        if isinstance(tangents[0].type, DisconnectedType):
            return [DisconnectedType()()]
        return [self(tangents[0], *inputs[1:])]

    def _specialise(
        self, kernel: Callable[..., Any], node: Apply, **constants: Any
    ) -> KernelSource:
        return specialise_along(kernel, node.inputs[0], self.axis, **constants)


@_vectorize_node.register(LinearMap)
def _vectorize(op: LinearMap, node: Apply, x: Variable, *structure: Variable) -> Apply:
    if any(new.ndim != old.ndim for new, old in zip(structure, node.inputs[1:], strict=True)):
        return vectorize_node_fallback(op, node, x, *structure)
    batched = copy(op)
    batched.remarks = op.remarks
    batched.axis += x.ndim - node.inputs[0].ndim
    return batched.make_node(x, *structure)
