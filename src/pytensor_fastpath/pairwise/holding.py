"""Keeps constant folding from building arrays of pairs that a fused loop will not need."""

from collections.abc import Sequence
from math import prod
from typing import Any

from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Eye, infer_static_shape
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from pytensor_fastpath import compat
from pytensor_fastpath.pairwise import costs
from pytensor_fastpath.patterns import op_of, varying_axes
from pytensor_fastpath.rule import Context

_MAX_DEPTH = 12


class Held(compat.Portable, TypeCastingOp):
    """Its input, which constant folding does not see through."""

    def make_node(self, x: Variable) -> Apply:
        return Apply(self, [x], [x.type()])

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return list(shapes)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return list(cotangents)

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        return list(tangents)


class HeldEye(Eye):
    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False


def will_fold(x: Variable, depth: int = _MAX_DEPTH) -> bool:
    if isinstance(x, Constant):
        return True
    if x.owner is None or depth == 0 or isinstance(op_of(x), Held | HeldEye):
        return False
    if isinstance(op_of(x), Shape | Shape_i):
        return None not in x.owner.inputs[0].type.shape
    return all(will_fold(operand, depth - 1) for operand in x.owner.inputs)


def should_hold(node: Apply, context: Context) -> bool:
    """Whether the node would fold small operands into an array of pairs that is best not built."""
    [out] = node.outputs
    axes = len(varying_axes(out))
    if axes not in (2, 3) or any(len(varying_axes(x)) == axes for x in node.inputs):
        return False
    if not will_fold(out):
        return False
    lengths = infer_static_shape(list(out.shape))[1] if None in out.type.shape else out.type.shape
    if None in lengths:
        return False
    # A constant sum over the features is worth folding. The features themselves never are.
    huge = prod(lengths) >= costs.HUGE
    return huge or (
        axes == 3 and prod(lengths) >= costs.MIN_WORK and _meets_a_variable(out, context)
    )


def _meets_a_variable(x: Variable, context: Context) -> bool:
    clients = [c for c in context.clients(x) if isinstance(c.op, Elemwise | DimShuffle)]
    return any(
        not will_fold(c.outputs[0]) or _meets_a_variable(c.outputs[0], context) for c in clients
    )
