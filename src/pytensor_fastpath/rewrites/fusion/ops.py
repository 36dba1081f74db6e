"""The Op that stands for a region."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.exceptions import ShapeError

from pytensor_fastpath.compiler.frontend.calls import array_type
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.schedule.lowering import Leniency
from pytensor_fastpath.graphs.retention import note_held
from pytensor_fastpath.link.graph_op import GraphOp


class FusedLoops(GraphOp):
    """Computes a subgraph in one kernel. It is made after the last gradient, and has none."""

    def __init__(self, subgraph: Subgraph, leniency: Leniency | None = None) -> None:
        self.subgraph, self.leniency = subgraph, leniency
        note_held(sum(getattr(data, "nbytes", 0) for _, data in subgraph.constants))

    def __str__(self) -> str:
        return f"FusedLoops{{{len(self.subgraph.steps)} nodes}}"

    def changed(self, **attributes: Any) -> "FusedLoops":
        op = copy(self)
        op.__dict__.update(attributes, remarks=self.remarks)
        return op

    def make_node(self, *inputs: Variable) -> Apply:
        suspects, deferred = self.leniency or Leniency()
        expected = [*map(array_type, self.subgraph.inputs), *(("bool", 0) for _ in suspects)]
        if expected != [array_type(x.type) for x in inputs]:
            raise TypeError(f"{self} was made for inputs of other dtypes or axes")
        outputs = [output_type() for output_type in self.subgraph.output_types]
        return Apply(self, inputs, outputs + [pt.scalar(dtype="bool") for _ in deferred])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        raise ShapeError("the shapes are read from the results")

    def subgraph_of(self, node: Apply) -> Subgraph:
        return self.subgraph


class CountSteps(FusedLoops):
    """Counts a scan's steps. It is never fused, as the next kernel's shapes need the count."""
