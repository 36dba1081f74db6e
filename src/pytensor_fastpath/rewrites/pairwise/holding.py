"""Keeps constant folding from building arrays of pairs that a fused loop will not need."""

from collections.abc import Sequence
from math import prod
from typing import Any

from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import Eye, infer_static_shape
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import varying_axes
from pytensor_fastpath.graphs.walks import Walk
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.pairwise import costs


class Held(compat.CompatibleOp, TypeCastingOp):
    """The identity, which constant folding does not see through."""

    hides_constants = True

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

    def decompose(self, x: Variable) -> list[Variable]:
        return [x]


class HeldEye(Eye):
    hides_constants = True

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def decompose(self, *inputs: Variable) -> list[Variable]:
        return [Eye(self.dtype)(*inputs)]


def should_hold(node: Apply, context: Context) -> bool:
    """Whether the node would fold small operands into an array of pairs that is best not built."""
    [out] = node.outputs
    axes = len(varying_axes(out))
    if axes not in (2, 3, 4) or any(len(varying_axes(x)) == axes for x in node.inputs):
        return False
    if not context.will_fold(out):
        return False
    lengths = infer_static_shape(list(out.shape))[1] if None in out.type.shape else out.type.shape
    if None in lengths:
        return False
    # A constant sum over the features is worth folding. The features themselves never are.
    huge = prod(lengths) >= costs.HUGE
    return huge or (
        axes > 2
        and prod(lengths) >= costs.MIN_WORK
        and context.walked(_meets_a_variable, out, context)
    )


def _meets_a_variable(x: Variable, context: Context) -> Walk[bool]:
    for client in context.clients(x):
        out = client.outputs[0]
        is_formula = isinstance(client.op, Elemwise | DimShuffle)
        if is_formula and (not context.will_fold(out) or (yield out, context)):
            return True
    return False
