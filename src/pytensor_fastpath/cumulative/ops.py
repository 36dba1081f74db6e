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
from pytensor_fastpath.primitives.linear_map import specialise_along
from pytensor_fastpath.primitives.running_sum import RunningSum, reverse_sums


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
            quotients = reverse_sums(products * g, self.axis) / x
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
