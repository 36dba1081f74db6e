"""The Op that stands for fixed data in a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compat import CompatibleOp
from pytensor_fastpath.graphs.retention import note_held


class FixedData(CompatibleOp):
    """A known array, hidden from stock's rewrites. `Release` makes it a constant in the end."""

    hides_constants = True

    def __init__(self, value: np.ndarray[Any, Any], data_name: str | None) -> None:
        self.value, self.data_name = value, data_name
        note_held(value.nbytes)

    def __str__(self) -> str:
        return f"FixedData{{{self.data_name}}}"

    def make_node(self, *unused: Variable) -> Apply:
        return Apply(self, unused, [pt.tensor(dtype=self.value.dtype.name, shape=self.value.shape)])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [self.value.shape]

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = self.value
