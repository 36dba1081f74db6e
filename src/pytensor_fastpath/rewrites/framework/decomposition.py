"""Turns our Ops back into stock's on a backend that has no form for them, such as MLX.

An Op that can be in a graph before the backend is known has a method `decompose(*inputs)`. It
returns the Op's outputs in terms of stock's Ops, or of other Ops that have the method.
One with `is_placeholder` has no form on any backend, and is decomposed unless a rule replaces it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import GraphRewriter, MergeOptimizer, copy_stack_trace
from pytensor.tensor.blockwise import Blockwise

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import is_ours
from pytensor_fastpath.rewrites.framework.passes import is_foreign


class Decompose(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if is_foreign(compat.active_mode(fgraph).linker):
            _decompose_all(lambda op: hasattr(op, "decompose"), fgraph)


class DecomposePlaceholders(GraphRewriter):
    def apply(self, fgraph: FunctionGraph) -> None:
        if any(_is_placeholder(node.op) for node in fgraph.apply_nodes):
            # Once decomposed, equal scans would not stay equal long enough to merge.
            MergeOptimizer().rewrite(fgraph)
        _decompose_all(_is_placeholder, fgraph)


def _is_placeholder(op: Op) -> bool:
    return getattr(op, "is_placeholder", False)


def _decompose_all(is_chosen: Callable[[Op], bool], fgraph: FunctionGraph) -> None:
    while chosen := {node for node in fgraph.apply_nodes if _holds(is_chosen, node.op)}:
        for node in filter(chosen.__contains__, fgraph.toposort()):
            results = _decomposed(is_chosen, node.op, node.inputs)
            for old, new in zip(node.outputs, results, strict=True):
                if old in fgraph.variables:
                    if isinstance(old.type, pt.TensorType):
                        new = pt.specify_shape(new.astype(old.dtype), old.type.shape)
                    fgraph.replace(old, copy_stack_trace(old, new), reason="fastpath_decompose")


def _holds(is_chosen: Callable[[Op], bool], op: Op) -> bool:
    if isinstance(op, Blockwise):
        return _holds(is_chosen, op.core_op)
    if hasattr(op, "inner_outputs"):
        return any(_holds(is_chosen, node.op) for node in op.fgraph.apply_nodes)
    return is_ours(op) and is_chosen(op)


def _decomposed(
    is_chosen: Callable[[Op], bool], op: Op, inputs: Sequence[Variable]
) -> Sequence[Variable]:
    if isinstance(op, Blockwise):
        shapes = (
            x.type.shape[x.ndim - len(axes) :]
            for x, axes in zip(inputs, op.inputs_sig, strict=True)
        )
        cores = [x.type.clone(shape=shape)() for x, shape in zip(inputs, shapes, strict=True)]
        results = list(_decomposed(is_chosen, op.core_op, cores))
        body = OpFromGraph(cores, results, on_unused_input="ignore")
        return Blockwise(body, op.signature).make_node(*inputs).outputs
    if hasattr(op, "inner_outputs"):
        op = compat.with_rewritten_body(op, partial(_decompose_all, is_chosen))
        return op.make_node(*inputs).outputs
    return op.decompose(*inputs)
