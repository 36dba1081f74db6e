"""Running sums, recurrences and convolutions, and the gradient of a running product."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.lib.array_utils import normalize_axis_index
from pytensor import config
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from scipy import sparse

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.library.convolutions import convolve_columns
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.dtypes import FLOATS, require_numbers, wide_dtype
from pytensor_fastpath.link.graph_op import TranslatedOp
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.ops.labels.ops import sparse_product
from pytensor_fastpath.ops.linear_map import LinearMap, specialise_along
from pytensor_fastpath.ops.portable import backwards, by_doubling, positions
from pytensor_fastpath.ops.running_sum import RunningSum, reverse_sums
from pytensor_fastpath.rewrites.cumulative import kernels


class LinearRecurrence(LinearMap):
    """y[k] = decays[k] * y[k - 1] + x[k] along an axis, or if `reverse`, its transpose.

    A decay of zero restarts the sum, even after an infinity. Boolean decays give segmented sums.
    """

    __props__ = ("axis", "reverse")

    def __init__(self, axis: int, reverse: bool = False) -> None:
        super().__init__(axis)
        self.reverse = reverse

    def make_node(self, x: Variable, decays: Variable) -> Apply:
        require_numbers(x)
        if decays.ndim != 1:
            raise TypeError("decays must be a vector")
        return self._node([x, decays], x.type.shape[self.axis])

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        return shapes[0][self.axis]

    def transposed(self, x: Variable, *structure: Variable) -> Variable:
        return LinearRecurrence(self.axis, not self.reverse)(x, *structure)

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        x, decays = inputs
        gradient = pt.specify_shape(self.transposed(cotangents[0], decays), x.type.shape)
        earlier, later = (gradient, outputs[0]) if self.reverse else (outputs[0], gradient)
        links = pt.moveaxis(earlier, self.axis, 0)[:-1] * pt.moveaxis(later, self.axis, 0)[1:]
        d_decays = pt.zeros_like(decays, dtype=x.dtype)[1:].set(links.sum(range(1, x.ndim)))
        return [gradient, d_decays if decays.dtype != "bool" else decays.zeros_like(config.floatX)]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        (x, decays), (dx, d_decays) = inputs, tangents
        terms = [dx] if hasattr(dx.type, "dtype") else []
        if hasattr(d_decays.type, "dtype") and decays.dtype != "bool":
            y = pt.moveaxis(outputs[0], self.axis, -1)
            into, source = (slice(-1), slice(1, None))[:: 1 if self.reverse else -1]
            carried = pt.zeros_like(y)[..., into].set(d_decays[1:] * y[..., source])
            terms.append(pt.moveaxis(carried, -1, self.axis).astype(x.dtype))
        return [self(pt.add(*terms), decays) if terms else DisconnectedType()()]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, decays = inputs
        if x.shape[self.axis] != len(decays):
            raise ValueError(kernels.UNEQUAL_STEPS)
        y = np.moveaxis(x, self.axis, 0).astype(wide_dtype(x.dtype))
        links = np.flatnonzero(decays[1:]) + 1
        with np.errstate(all="ignore"):
            for k in links[::-1] if self.reverse else links:
                y[k - self.reverse] += decays[k] * y[k - 1 + self.reverse]
        outputs[0][0] = np.moveaxis(y, 0, self.axis).astype(x.dtype, order="C")

    def decompose(self, x: Variable, decays: Variable) -> list[Variable]:
        y, decays = pt.moveaxis(x, self.axis, 0), decays.astype(x.dtype)
        if self.reverse:
            y, decays = backwards(y), decays[-positions(decays)]
        y = by_doubling(lambda decay, earlier, term: decay * earlier + term, y, decays)
        return [pt.moveaxis(backwards(y) if self.reverse else y, 0, self.axis)]

    def source(self, node: Apply) -> KernelSource:
        return self._specialise(kernels.recurrence, node, reverse=self.reverse)


class Convolution(LinearMap, TranslatedOp):
    """y[i] = the sum of weights[k] * x[i - first - k] along an axis, for i in range(length).

    Stock's `convolve1d` needs its input padded, takes one vector at a time, and on Numba and JAX
    is slower than a dense product.
    """

    __props__ = ("axis", "first", "length")

    def __init__(self, axis: int, first: int, length: int) -> None:
        super().__init__(axis)
        self.first, self.length = first, length

    def make_node(self, x: Variable, weights: Variable) -> Apply:
        if x.dtype not in FLOATS or weights.ndim != 1:
            raise TypeError("a convolution takes floats and a vector of weights")
        return self._node([x, weights.astype(x.dtype)], self.length)

    def rows(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> Any:
        return self.length

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        (x, weights), g = inputs, pt.specify_shape(cotangents[0], outputs[0].type.shape)
        taps, columns = weights.type.shape[0], x.type.shape[self.axis]
        if taps is None or columns is None:
            return [grad_not_implemented(self, n, y) for n, y in enumerate(inputs)]
        dx = Convolution(self.axis, 1 - self.first - taps, columns)(g, flipped(weights))
        sides = (pt.moveaxis(y, self.axis, -1) for y in (g, x))
        return [dx, diagonal_sums(*sides, first=self.first, count=taps)]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        (x, weights), (dx, dw) = inputs, tangents
        pairs = [(dx, weights), (x, dw)]
        connected = [pair for pair in pairs if all(hasattr(y.type, "dtype") for y in pair)]
        return [pt.add(*(self(*pair) for pair in connected)) if connected else DisconnectedType()()]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, weights = inputs
        lags, shape = self.first + np.arange(len(weights)), (self.length, x.shape[self.axis])
        matrix = sparse.dia_array((np.repeat(weights[:, None], shape[1], 1), -lags), shape)
        outputs[0][0] = sparse_product(matrix, x, self.axis)


@translates(Convolution)
def _convolution(node: Apply, op: Convolution, x: v.Value, weights: v.Value) -> v.Value:
    before, rows, after = x.shape[: op.axis], x.shape[op.axis], x.shape[op.axis + 1 :]
    series = v.reshape(v.cast(x, "float64"), (prod(before), rows, prod(after)))
    window = v.constant(-op.first, "int64"), v.constant(op.length, "int64")
    [sums] = v.call(
        specialise(convolve_columns, is_full=True),
        [series, v.cast(weights, "float64"), *window],
        [((prod(before), op.length, prod(after)), "float64")],
    )
    return v.cast(v.reshape(sums, (*before, op.length, *after)), x.dtype)


def flipped(x: Variable) -> Variable:
    """`x[..., ::-1]`, with its static shape."""
    length = x.type.shape[-1]
    gathers = length and compat.FLIP_OF_SLICE_OVERFLOWS
    # The indices count from the end, since stock would turn positive ones back into a slice.
    index = -1 - np.arange(length) if gathers else slice(None, None, -1)
    return pt.specify_shape(x[..., index], x.type.shape)


def diagonal_sums(left: Variable, right: Variable, *, first: int, count: int) -> Variable:
    """The sums of left[..., i] * right[..., j] with i - j = first, first + 1, and so on."""
    correlate = Convolution(0, 1 - right.type.shape[-1] - first, count)
    sums = pt.vectorize(correlate, "(m),(n)->(k)")(flipped(right), left)
    return sums.sum(range(left.ndim - 1), dtype=left.dtype)


class RunningMax(NativeOp):
    """The running maximum of a vector, which restarts wherever `continues` is false.

    It has no gradient, since it only shifts a `logsumexp`, whose value does not depend on it.
    """

    __props__ = ()

    def make_node(self, x: Variable, continues: Variable) -> Apply:
        return Apply(self, [x, continues], [x.type()])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        return [DisconnectedType()(), DisconnectedType()()]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        return [DisconnectedType()()]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, continues = inputs
        if x.shape != continues.shape:
            raise ValueError(kernels.UNEQUAL_STEPS)
        segments = np.split(x, np.flatnonzero(~continues))
        outputs[0][0] = np.concatenate(list(map(np.maximum.accumulate, segments)))

    def decompose(self, x: Variable, continues: Variable) -> list[Variable]:
        return [by_doubling(lambda _, earlier, term: pt.maximum(earlier, term), x, continues)]

    def source(self, node: Apply) -> KernelSource:
        return specialise(kernels.running_max)


def cumprod_gradient_at_zeros(x: Any, g: Any, axis: int, numpy: Any) -> Any:
    """The gradient of `cumprod` where x is zero, in NumPy, `jax.numpy` or `pytensor.tensor`."""
    is_zero = (x >= 0) & (x <= 0)
    first = is_zero & (numpy.cumsum(is_zero.astype("int32"), axis) < 2)
    terms = numpy.flip(numpy.cumprod(numpy.where(first, 1, x), axis) * g, axis)
    return numpy.where(first, numpy.flip(numpy.cumsum(terms, axis), axis), 0)


class CumprodGradient(NativeOp):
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

    def plain_form(self, x: Variable, products: Variable, g: Variable) -> list[Variable]:
        quotients = RunningSum(self.axis, reverse=True)(products * g) / x
        at_zeros = cumprod_gradient_at_zeros(x, g, self.axis, pt)
        return [pt.where(pt.eq(x, 0), at_zeros, quotients).astype(x.dtype)]

    def source(self, node: Apply) -> KernelSource:
        x = node.inputs[0]
        return specialise_along(kernels.cumprod_gradient, x, self.axis)


def reverse_cumsum(x: Any, axis: int | None = None) -> Variable:
    """Sums from each entry to the end of `axis`: `x[::-1].cumsum()[::-1]`, without the flips.

    With no axis, `x` is flattened first. The result is contiguous and has the dtype of `x`.
    """
    x = pt.as_tensor(x)
    if axis is None:
        x, axis = x.ravel(), 0
    return RunningSum(normalize_axis_index(axis, x.ndim), reverse=True)(x)
