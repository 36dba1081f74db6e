"""The Op whose result has a length that values decide. The next kernel takes it as an argument."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.exceptions import ShapeError

from pytensor_fastpath.compiler.library.searching import repeated_places, true_places
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.link.op import NativeOp


class RepeatedPlaces(NativeOp):
    """Each index of a vector of counts, as often as its count says.

    Booleans may have more axes, and it is their `flatnonzero`. It is made after the last gradient.
    """

    __props__ = ()

    def make_node(self, counts: Variable) -> Apply:
        if counts.dtype != "bool" and (counts.dtype, counts.ndim) != ("int64", 1):
            raise TypeError("the counts must be booleans, or a vector of int64")
        return Apply(self, [counts], [pt.lvector()])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        raise ShapeError("the length depends on the counts")

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = np.repeat(np.arange(inputs[0].size, dtype="int64"), inputs[0].ravel())

    def source(self, node: Apply) -> KernelSource:
        return specialise(true_places if node.inputs[0].dtype == "bool" else repeated_places)
