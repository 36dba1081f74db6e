"""Formulas, reductions and changes of shape as array operations."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp
from pytensor.tensor import basic, special
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.scalars import apply_scalar, associative
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise, require_supported
from pytensor_fastpath.dtypes import wide_dtype
from pytensor_fastpath.ops.running_sum import RunningSum


def _broadcast_as_declared(node: Apply, args: Sequence[Value], lengths: Sequence[int]) -> None:
    """Stock raises where a length of 1 would have to broadcast, though its type left it open."""
    for x, value in zip(node.inputs, args, strict=False):
        declared = getattr(x.type, "broadcastable", ())
        trios = zip(value.shape[::-1], lengths[::-1], declared[::-1], strict=False)
        require_supported(all(own == length or is_single for own, length, is_single in trios))


@translates(Elemwise, ScalarOp)
def _elemwise(node: Apply, op: Any, *args: Value) -> list[Value]:
    lengths = elementwise("add", *args).shape
    _broadcast_as_declared(node, args, lengths)
    results = apply_scalar(getattr(op, "scalar_op", op), args, [x.type.dtype for x in node.outputs])
    return [v.broadcast(x, lengths) for x in results]


@translates(DimShuffle)
def _dimshuffle(node: Apply, op: Any, x: Value) -> Value:
    kept = [n for n in op.new_order if n != "x"]
    order = [*kept, *(n for n in range(x.ndim) if n not in kept)]
    long = [n for n in order if x.shape[n] != 1]
    lengths = [1 if n == "x" else x.shape[n] for n in op.new_order]
    return v.reshape(x if long == sorted(long) else v.transpose(x, order), lengths)


def _axes(axis: Any, x: Value) -> list[int]:
    return (
        list(range(x.ndim)) if axis is None else [n % x.ndim for n in np.atleast_1d(axis).tolist()]
    )


@translates(CAReduce)
def _reduction(node: Apply, op: Any, x: Value) -> Value:
    axes, dtype = _axes(op.axis, x), node.outputs[0].dtype
    wide = getattr(op, "acc_dtype", None) or dtype
    name = associative(op.scalar_op, wide)
    total = v.reduce(name, v.cast(x, wide), axes)
    return v.reshape(v.cast(total, dtype), [n for k, n in enumerate(x.shape) if k not in axes])


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return v.cast(v.reduce("add", v.cast(x, "float64"), axes), x.dtype)


@translates(*compat.PLAIN_SOFTMAXES)
def _softmax(node: Apply, op: Any, x: Value) -> Value:
    axes = _axes(op.axis, x)
    shifted = elementwise("sub", x, v.reduce("maximum", x, axes))
    total = _sum(grown := elementwise("exp", shifted), axes)
    if isinstance(op, special.Softmax):
        return elementwise("div", grown, total)
    return elementwise("sub", shifted, elementwise("log", total))


@translates(*compat.SOFTMAX_GRADIENT)
def _softmax_gradient(node: Apply, op: Any, g: Value, p: Value) -> Value:
    require_supported(g.shape == p.shape and g.dtype == p.dtype)
    weighted = elementwise("mul", g, p)
    return elementwise("sub", weighted, elementwise("mul", _sum(weighted, _axes(op.axis, p)), p))


@translates(basic.ScalarFromTensor, basic.TensorFromScalar, ViewOp, DeepCopyOp)
def _same(node: Apply, op: Any, x: Value) -> Value:
    return x


@translates(SpecifyShape)
def _specify_shape(node: Apply, op: Any, x: Value, *lengths: Value | None) -> Value:
    require_supported(
        all(v.static_int(n) in (None, own) for n, own in zip(lengths, x.shape, strict=True))
    )
    return x


@translates(Shape, Shape_i)
def _shape(node: Apply, op: Any, x: Value) -> Value:
    return v.constant(x.shape[op.i] if hasattr(op, "i") else x.shape, "int64")


@translates(Reshape)
def _reshape(node: Apply, op: Any, x: Value, lengths: Value) -> Value:
    require_supported(lengths.data is not None, "a size is unknown")
    given = lengths.data.ravel().tolist()
    require_supported(0 not in given and given.count(-1) <= 1 and min(given, default=1) >= -1)
    return v.reshape(x, [x.size // -prod(given) if n == -1 else n for n in given])


@translates(basic.Alloc)
def _alloc(node: Apply, op: Any, x: Value, *lengths: Value) -> Value:
    require_supported(min(given := list(map(v.static_int, lengths)), default=0) >= 0)
    _broadcast_as_declared(node, [x], given)
    return v.broadcast(x, given)


@translates(basic.AllocEmpty)
def _alloc_empty(node: Apply, op: Any, *lengths: Value) -> Value:
    require_supported(min(given := list(map(v.static_int, lengths)), default=0) >= 0)
    return v.zeros(given, op.dtype)


@translates(basic.MakeVector)
def _make_vector(node: Apply, op: Any, *entries: Value) -> Value:
    require_supported(entries)
    return v.join([v.reshape(v.cast(x, op.dtype), (1,)) for x in entries], 0)


@translates(basic.Join)
def _join(node: Apply, op: Any, *args: Value) -> Value:
    axis, parts = compat.join_parts(node)
    require_supported(axis is not None, "an axis is unknown")
    return v.join([v.cast(x, node.outputs[0].dtype) for x in args[-len(parts) :]], axis or 0)


@translates(basic.Split)
def _split(node: Apply, op: Any, x: Value, *rest: Value) -> list[Value]:
    axis, sizes = v.static_int(rest[0]) if len(rest) > 1 else op.axis, rest[-1].data
    require_supported(sizes is not None, "a size is unknown")
    require_supported(
        sizes.shape == (len(node.outputs),) and sizes.min() >= 0 and sizes.sum() == x.shape[axis]
    )
    ends = np.cumsum(sizes).tolist()
    return [v.take_along(x, axis, *pair) for pair in zip([0, *ends], ends, strict=False)]


@translates(basic.ExtractDiag)
def _diagonal(node: Apply, op: Any, x: Value) -> Value:
    pair = [op.axis1, op.axis2]
    starts = max(-op.offset, 0), max(op.offset, 0)
    count = min(x.shape[axis] - start for axis, start in zip(pair, starts, strict=True))
    source = v.transpose(x, [*pair, *(n for n in range(x.ndim) if n not in pair)])
    taken = v.gather(source, [v.constant(np.arange(count) + start) for start in starts])
    return v.transpose(taken, [*range(1, taken.ndim), 0])


@translates(basic.AllocDiag, is_batched=True)
def _diagonal_matrix(node: Apply, op: Any, x: Value) -> Value:
    require_supported((op.axis1, op.axis2, op.offset) == (0, 1, 0) and op.inner_inputs[0].ndim == 1)
    places = np.arange(x.shape[-1])
    is_diagonal = v.compare("eq", v.constant(places[:, None]), v.constant(places))
    return elementwise("select", is_diagonal, v.reshape(x, (*x.shape, 1)), 0)


@translates(CheckAndRaise)
def _check(node: Apply, op: Any, x: Value, *conditions: Value) -> Value:
    for holds in conditions:
        x = v.require(x, v.cast(holds, "bool"), op.exc_type, op.msg)
    return x


@translates(CumOp)
def _cumulative(node: Apply, op: Any, x: Value) -> Value:
    require_supported(
        x.dtype == node.outputs[0].dtype != "bool" and op.axis is not None, "it counts booleans"
    )
    if x.size != x.shape[op.axis]:  # along a vector there is no better order, and no other kernel
        _need_short(x)
    return v.running(op.mode, x, op.axis % x.ndim, False)


@translates(RunningSum)
def _running_sum(node: Apply, op: Any, x: Value) -> Value:
    _need_short(x)
    return v.cast(v.running("add", v.cast(x, wide_dtype(x.dtype)), op.axis, op.reverse), x.dtype)


def _need_short(x: Value) -> None:
    require_supported(x.size <= costs.LARGEST_RUNNING_SUM, "it holds a large running sum")
