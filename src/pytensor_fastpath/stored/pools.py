"""The Op by which functions of formats 2 and 3 read their data from one shared variable."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.exceptions import ShapeError

from pytensor_fastpath.compat import CompatibleOp


class Unpack(CompatibleOp):
    """Views of the arrays in a vector of int64, which starts with each one's offset and shape."""

    __props__ = ("types",)

    def __init__(self, types: Sequence[pt.TensorType]) -> None:
        self.types = tuple(types)
        self.view_map = {n: [0] for n in range(len(self.types))}

    def __str__(self) -> str:
        return "Unpack"

    def make_node(self, pool: Variable) -> Apply:
        return Apply(self, [pool], [view_type() for view_type in self.types])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        raise ShapeError("The lengths that the types leave open are in the pool")

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        [pool], place = inputs, 0
        for view_type, output in zip(self.types, outputs, strict=True):
            offset, *shape = pool[place : place + 1 + view_type.ndim]
            output[0] = np.ndarray(shape, view_type.dtype, pool, 8 * offset)
            place += 1 + view_type.ndim
