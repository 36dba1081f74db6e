"""Running sums in either direction, and the gradient of a running product."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.lib.array_utils import normalize_axis_index
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.backends.kernel_op import KernelOp
from pytensor_fastpath.backends.specialise import Program
from pytensor_fastpath.cumulative import kernels
from pytensor_fastpath.dtypes import require_numbers, wide_dtype
from pytensor_fastpath.primitives.linear_map import LinearMap, specialise_along


def _reverse_sums(x: Any, axis: int) -> Any:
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
            sums = _reverse_sums(x, self.axis)
        else:
            sums = np.cumsum(x, self.axis, wide_dtype(x.dtype))
        outputs[0][0] = sums.astype(x.dtype, order="C")

    def program(self, node: Apply) -> Program:
        options = {"reverse": self.reverse, "inplace": self.inplace, "ndim": node.inputs[0].ndim}
        return self._specialise(kernels.running_sum, node, **options)


def cumprod_gradient_at_zeros(x: Any, g: Any, axis: int, numpy: Any) -> Any:
    """The gradient of `cumprod` where x is zero, by NumPy or by JAX's."""
    first = (x == 0) & (numpy.cumsum(x == 0, axis) == 1)
    terms = numpy.flip(numpy.cumprod(numpy.where(first, 1, x), axis) * g, axis)
    return numpy.where(first, numpy.flip(numpy.cumsum(terms, axis), axis), 0)


class CumprodGradient(KernelOp):
    """Stock's `reverse_cumsum(products * g) / x`, with the right value where x is zero."""

    __props__ = ("axis",)

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def make_node(self, x: Variable, products: Variable, g: Variable) -> Apply:
        return Apply(self, [x, products, g], [x.type()])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [shapes[0]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, products, g = inputs
        if not x.shape == products.shape == g.shape:
            raise ValueError(kernels.MISMATCH)
        with np.errstate(all="ignore"):
            quotients = _reverse_sums(products * g, self.axis) / x
            at_zeros = cumprod_gradient_at_zeros(x, g, self.axis, np)
        outputs[0][0] = np.where(x == 0, at_zeros, quotients).astype(x.dtype)

    def program(self, node: Apply) -> Program:
        x = node.inputs[0]
        return specialise_along(kernels.cumprod_gradient, x, self.axis, ndim=x.ndim)


def reverse_cumsum(x: Any, axis: int | None = None) -> Variable:
    """Sums from each entry to the end of `axis`: `x[::-1].cumsum()[::-1]`, without the flips.

    With no axis, `x` is flattened first. The result is contiguous and has the dtype of `x`.
    """
    x = pt.as_tensor(x)
    if axis is None:
        x, axis = x.ravel(), 0
    return RunningSum(normalize_axis_index(axis, x.ndim), reverse=True)(x)
