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


def array_type(kind: Any) -> ArrayType:
    """A random generator is passed as its address."""
    return ("int64", 0) if isinstance(kind, RandomGeneratorType) else (kind.dtype, kind.ndim)


def signature_of(node: Apply) -> Signature:
    sides = node.inputs, node.outputs
    return Signature(*(tuple(array_type(x.type) for x in side) for side in sides))


def _typed_for(x: Variable, value: Value) -> Variable:
    """With the short lengths, which a kernel may unroll, and without those that a refit changes."""
    pairs = zip(value.shape, x.type.shape, strict=True)
    shape = [n if type(n) is int and (1 < n < LONG or own in (0, 1)) else None for n, own in pairs]
    return x.type.clone(shape=shape)()


def called(node: Apply, args: Sequence[Value]) -> list[Value]:
    typed = {x: _typed_for(x, value) for x, value in zip(node.inputs, args, strict=True)}
    own = Apply(node.op, [typed[x] for x in node.inputs], [x.type() for x in node.outputs])
    try:
        shapes = node.op.output_shapes(own, [x.shape for x in args])
    except ShapeError as error:
        raise Unsupported(str(error)) from error

    def length(n: Length) -> Length:
        require_at_most(
            0, n := static_int(args[own.inputs.index(n)]) if isinstance(n, Variable) else n
        )
        return n

    results = [(tuple(map(length, s)), x.dtype) for s, x in zip(shapes, node.outputs, strict=True)]
    return v.call(node.op.source(own), args, results)
