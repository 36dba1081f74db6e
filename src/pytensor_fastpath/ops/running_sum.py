"""A cumulative sum in either direction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_supported
from pytensor_fastpath.compiler.runtime.programs import KernelSource
from pytensor_fastpath.dtypes import require_numbers, wide_dtype
from pytensor_fastpath.ops import running_sum_kernels as kernels
from pytensor_fastpath.ops.linear_map import LinearMap
from pytensor_fastpath.ops.portable import backwards


def reverse_sums(x: Any, axis: int) -> Any:
    return np.flip(np.cumsum(np.flip(x, axis), axis, wide_dtype(x.dtype)), axis)


class RunningSum(LinearMap):
    """`cumsum` from the start or from the end of an axis. The result is C-contiguous."""

    __props__ = ("axis", "reverse")

    def __init__(self, axis: int, reverse: bool = False) -> None:
        super().__init__(axis)
        self.reverse = reverse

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

    def source(self, node: Apply) -> KernelSource:
        return self._specialise(kernels.running_sum, node, reverse=self.reverse)


@translates(RunningSum)
def _fused_running_sum(node: Apply, op: RunningSum, x: v.Value) -> v.Value:
    require_supported(x.size <= costs.LARGEST_RUNNING_SUM, "its own kernel is faster")
    return v.cast(v.running("add", v.cast(x, wide_dtype(x.dtype)), op.axis, op.reverse), x.dtype)
