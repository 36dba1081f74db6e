"""Ops that have a kernel of their own, as calls of it."""

from collections.abc import Sequence
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.random.type import RandomGeneratorType

from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import Unsupported, require_at_most
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.kernels import ArrayType, Signature
from pytensor_fastpath.compiler.ir.lengths import LONG, Length
from pytensor_fastpath.compiler.ir.tensors import Value


def array_type(type_: Any) -> ArrayType:
    """A random generator is passed as its address."""
    return ("int64", 0) if isinstance(type_, RandomGeneratorType) else (type_.dtype, type_.ndim)


def signature_of(node: Apply) -> Signature:
    sides = node.inputs, node.outputs
    return Signature(*(tuple(array_type(x.type) for x in side) for side in sides))


def _typed_for(x: Variable, value: Value) -> Variable:
    """A variable whose type fixes the short lengths, for unrolling, but none of the long ones."""
    pairs = zip(value.shape, x.type.shape, strict=True)
    shape = [
        n if type(n) is int and (1 < n < LONG or declared in (0, 1)) else None
        for n, declared in pairs
    ]
    return x.type.clone(shape=shape)()


def called(node: Apply, args: Sequence[Value]) -> list[Value]:
    typed = {x: _typed_for(x, value) for x, value in zip(node.inputs, args, strict=True)}
    typed_node = Apply(node.op, [typed[x] for x in node.inputs], [x.type() for x in node.outputs])
    try:
        shapes = node.op.output_shapes(typed_node, [x.shape for x in args])
    except ShapeError as error:
        raise Unsupported(str(error)) from error

    def length(n: Length) -> Length:
        n = static_int(args[typed_node.inputs.index(n)]) if isinstance(n, Variable) else n
        require_at_most(0, n)
        return n

    results = [(tuple(map(length, s)), x.dtype) for s, x in zip(shapes, node.outputs, strict=True)]
    return v.call(node.op.source(typed_node), args, results)
