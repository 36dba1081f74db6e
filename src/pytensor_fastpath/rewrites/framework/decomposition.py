"""Turns our Ops back into stock's on a backend that has no form for them, such as MLX.

An Op that can be in a graph before the backend is known has a method `decompose(*inputs)`. It
returns the Op's outputs in terms of stock's Ops, or of other Ops that have the method.
"""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter, copy_stack_trace
from pytensor.tensor.blockwise import Blockwise

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import is_ours
from pytensor_fastpath.rewrites.framework.passes import is_foreign


class Decompose(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if is_foreign(compat.active_mode(fgraph).linker):
            _decompose_all(fgraph)


def _decompose_all(fgraph: FunctionGraph) -> None:
    while nodes := [node for node in fgraph.toposort() if _needs_decomposing(node.op)]:
        for node in nodes:
            for old, new in zip(node.outputs, _decomposed(node.op, node.inputs), strict=True):
                if old in fgraph.variables:
                    if isinstance(old.type, pt.TensorType):
                        new = pt.specify_shape(new.astype(old.dtype), old.type.shape)
                    fgraph.replace(old, copy_stack_trace(old, new), reason="fastpath_decompose")


def _needs_decomposing(op: Op) -> bool:
    if isinstance(op, Blockwise):
        return _needs_decomposing(op.core_op)
    if hasattr(op, "inner_outputs"):
        return any(_needs_decomposing(node.op) for node in op.fgraph.apply_nodes)
    return is_ours(op) and hasattr(op, "decompose")


def _decomposed(op: Op, inputs: Sequence[Variable]) -> Sequence[Variable]:
    if isinstance(op, Blockwise):
        shapes = (
            x.type.shape[x.ndim - len(axes) :]
            for x, axes in zip(inputs, op.inputs_sig, strict=True)
        )
        cores = [x.type.clone(shape=shape)() for x, shape in zip(inputs, shapes, strict=True)]
        body = OpFromGraph(cores, list(_decomposed(op.core_op, cores)), on_unused_input="ignore")
        return Blockwise(body, op.signature).make_node(*inputs).outputs
    if hasattr(op, "inner_outputs"):
        return compat.with_rewritten_body(op, _decompose_all).make_node(*inputs).outputs
    return op.decompose(*inputs)
