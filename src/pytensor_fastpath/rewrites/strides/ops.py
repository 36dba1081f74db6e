"""A stock product that runs as a native program, which takes any strides."""

from collections.abc import Sequence
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.link.graph_op import GraphOp


class StrideGuard(GraphOp):
    """Runs the product Op `stock`. The result is a new array, even if `stock` works in place."""

    __props__ = ("stock",)

    def __init__(self, stock: Op) -> None:
        self.stock = stock

    def __str__(self) -> str:
        return f"StrideGuard{{{self.stock}}}"

    def stock_node(self, node: Apply) -> Apply:
        return Apply(self.stock, node.inputs, [out.type() for out in node.outputs])

    def subgraph_of(self, node: Apply) -> Subgraph:
        inputs = [x.type() for x in node.inputs]
        stock = Apply(self.stock, inputs, [out.type() for out in node.outputs])
        return Subgraph.between(inputs, stock.outputs)

    def make_node(self, *inputs: Variable) -> Apply:
        node = self.stock.make_node(*inputs)
        return Apply(self, node.inputs, [out.type() for out in node.outputs])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return compat.inferred_shapes(self.stock_node(node), shapes)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return self.stock.L_op(inputs, outputs, cotangents)
