"""A cumulative sum in either direction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.dtypes import require_numbers, wide_dtype
from pytensor_fastpath.link.specialise import Program
from pytensor_fastpath.ops import running_sum_kernels as kernels
from pytensor_fastpath.ops.linear_map import LinearMap
from pytensor_fastpath.ops.portable import backwards


def reverse_sums(x: Any, axis: int) -> Any:
    return np.flip(np.cumsum(np.flip(x, axis), axis, wide_dtype(x.dtype)), axis)


class RunningSum(LinearMap):
    """`cumsum` from the start or from the end of an axis. The result is C-contiguous."""

    __props__ = ("axis", "reverse", "inplace")

    def __init__(self, axis: int, reverse: bool = False, inplace: bool = False) -> None:
        super().__init__(axis)
        self.reverse, self.inplace = reverse, inplace
        if inplace:
            self.destroy_map = {0: [0]}

    def make_node(self, x: Variable) -> Apply:
        require_numbers(x)
        return self._node([x], x.type.shape[self.axis])

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        return shapes[0][self.axis]

    def transposed(self, x: Variable, *structure: Variable) -> Variable:
        return RunningSum(self.axis, not self.reverse)(x)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        [x] = inputs
        if self.reverse:
            sums = reverse_sums(x, self.axis)
        else:
            sums = np.cumsum(x, self.axis, wide_dtype(x.dtype))
        outputs[0][0] = sums.astype(x.dtype, order="C")

    def decompose(self, x: Variable) -> list[Variable]:
        if not self.reverse:
            return [x.cumsum(self.axis)]
        sums = backwards(backwards(pt.moveaxis(x, self.axis, 0)).cumsum(0))
        return [pt.moveaxis(sums, 0, self.axis)]

    def program(self, node: Apply) -> Program:
        options = {"reverse": self.reverse, "inplace": self.inplace, "ndim": node.inputs[0].ndim}
        return self._specialise(kernels.running_sum, node, **options)
