"""Formulas, reductions and changes of shape as array operations."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp
from pytensor.tensor import basic, special
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CpuContiguous, CumOp, FillDiagonal, FillDiagonalOffset
from pytensor.tensor.math import ProdWithoutZeros
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.scalars import apply_scalar, name_of
from pytensor_fastpath.compiler.frontend.stacks import call_along
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.elementwise import ASSOCIATIVE, associative
from pytensor_fastpath.compiler.ir.guards import (
    require_at_most,
    require_supported,
    same,
    same_shape,
)
from pytensor_fastpath.compiler.ir.integers import static_int, static_ints
from pytensor_fastpath.compiler.ir.lengths import Length
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise
from pytensor_fastpath.compiler.library.running import accumulate_rows
from pytensor_fastpath.compiler.runtime.programs import specialise


def _broadcast_as_declared(node: Apply, args: Sequence[Value], lengths: Sequence[Length]) -> None:
    """Stock raises where a length of 1 would have to broadcast, though its type left it open."""
    for x, value in zip(node.inputs, args, strict=False):
        declared = getattr(x.type, "broadcastable", ())
        for actual, length, is_single in zip(
            value.shape[::-1], lengths[::-1], declared[::-1], strict=False
        ):
            if not is_single:
                same(actual, length)


@translates(Elemwise, ScalarOp)
def _elemwise(node: Apply, op: Any, *args: Value) -> list[Value]:
    lengths = v.common_shape(*(x.shape for x in v.align_ranks(args)))
    _broadcast_as_declared(node, args, lengths)
    results = apply_scalar(getattr(op, "scalar_op", op), args, [x.type.dtype for x in node.outputs])
    return [v.broadcast(x, lengths) for x in results]


@translates(DimShuffle)
def _dimshuffle(node: Apply, op: Any, x: Value) -> Value:
    kept = [n for n in op.new_order if n != "x"]
    order = [*kept, *(n for n in range(x.ndim) if n not in kept)]
    for dropped in order[len(kept) :]:
        same(x.shape[dropped], 1)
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
    if isinstance(op, ProdWithoutZeros):  # the result is 0 if all entries are
        is_factor, times = v.compare("neq", x, 0), associative("mul", wide).value
        total = v.reduce(times, v.select(is_factor, v.cast(x, wide), 1), axes)
        total = v.select(v.reduce("or", is_factor, axes), total, 0)
    else:
        require_supported((name := name_of(op.scalar_op)) in ASSOCIATIVE, f"it reduces by {name}")
        total = v.reduce(associative(name, wide).value, v.cast(x, wide), axes)
    return v.reshape(v.cast(total, dtype), [n for k, n in enumerate(x.shape) if k not in axes])


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return v.cast(v.reduce("add", v.cast(x, "float64"), axes), x.dtype)


@translates(*compat.PLAIN_SOFTMAXES)
def _softmax(node: Apply, op: Any, x: Value) -> Value:
    axes = _axes(op.axis, x)
    shifted = v.sub(x, v.reduce("maximum", x, axes))
    total = _sum(exps := elementwise("exp", shifted), axes)
    if isinstance(op, special.Softmax):
        return v.div(exps, total)
    return v.sub(shifted, elementwise("log", total))


@translates(*compat.SOFTMAX_GRADIENT)
def _softmax_gradient(node: Apply, op: Any, g: Value, p: Value) -> Value:
    require_supported(g.dtype == p.dtype, "its dtypes do not fit")
    same_shape(g.shape, p.shape)
    weighted = v.mul(g, p)
    return v.sub(weighted, v.mul(_sum(weighted, _axes(op.axis, p)), p))


@translates(
    basic.ScalarFromTensor, basic.TensorFromScalar, TypeCastingOp, DeepCopyOp, CpuContiguous
)
def _same(node: Apply, op: Any, x: Value) -> Value:
    return x


@translates(SpecifyShape)
def _specify_shape(node: Apply, op: Any, x: Value, *lengths: Value | None) -> Value:
    return v.reshape(x, same_shape(x.shape, list(map(static_int, lengths))))


@translates(Shape, Shape_i)
def _shape(node: Apply, op: Any, x: Value) -> Value:
    if hasattr(op, "i"):
        return v.constant(x.shape[op.i], "int64")
    return _vector([v.constant(n, "int64") for n in x.shape], "int64")


def _lengths(values: Iterable[Length]) -> list[Length]:
    for n in (lengths := list(values)):
        require_at_most(0, n)
    return lengths


@translates(Reshape)
def _reshape(node: Apply, op: Any, x: Value, lengths: Value) -> Value:
    same(lengths.size, op.ndim)
    # Stock writes the shape of a scalar as an empty vector of floats.
    requested = static_ints(v.reshape(lengths, [op.ndim])).tolist() if op.ndim else []
    others = _lengths(n for n in requested if n != -1)
    if len(others) < len(requested):
        same(len(others), len(requested) - 1)
        if not prod(others) > 0:  # NumPy refuses -1 here, and stock's Numba code takes it for 0
            empty = v.reshape(x, [0 if n == -1 else n for n in requested])
            message = "cannot reshape an array to a length of -1 beside a length of 0"
            return v.require(empty, v.by_backend(False, True), ValueError, message)
        requested = [x.size // prod(others) if n == -1 else n for n in requested]
    return v.reshape(x, requested)


@translates(JoinDims)
def _join_dims(node: Apply, op: Any, x: Value) -> Value:
    start, stop = op.start_axis, op.start_axis + op.n_axes
    return v.reshape(x, (*x.shape[:start], prod(x.shape[start:stop]), *x.shape[stop:]))


@translates(SplitDims)
def _split_dims(node: Apply, op: Any, x: Value, lengths: Value) -> Value:
    parts = _lengths(static_ints(lengths).tolist())
    return v.reshape(x, (*x.shape[: op.axis], *parts, *x.shape[op.axis + 1 :]))


@translates(basic.Alloc)
def _alloc(node: Apply, op: Any, x: Value, *lengths: Value) -> Value:
    _broadcast_as_declared(node, [x], shape := _lengths(map(static_int, lengths)))
    return v.broadcast(x, shape)


@translates(basic.AllocEmpty)
def _alloc_empty(node: Apply, op: Any, *lengths: Value) -> Value:
    return v.zeros(_lengths(map(static_int, lengths)), op.dtype)


def _whole(x: Value) -> Length:
    """As `static_int`, which also takes a whole number that is written as a float."""
    is_whole = x.data is not None and abs(number := x.data.item()) < 2**24 and number % 1 == 0
    return int(number) if is_whole else static_int(x)


@translates(basic.ARange)
def _arange(node: Apply, op: Any, *bounds: Value) -> Value:
    start, stop, step = map(_whole, bounds)
    require_at_most(1, abs(step))
    return v.cast(v.arange(max(-((start - stop) // step), 0), start, step), op.dtype)


def _is_on_diagonal(rows: Length, columns: Length, offset: Length = 0) -> Value:
    return v.compare("eq", v.reshape(v.arange(rows, offset), (rows, 1)), v.arange(columns))


@translates(basic.Eye)
def _eye(node: Apply, op: Any, rows: Value, columns: Value, offset: Value) -> Value:
    shape = _lengths(map(static_int, (rows, columns)))
    return v.cast(_is_on_diagonal(shape[0], shape[1], static_int(offset)), op.dtype)


def _vector(entries: Sequence[Value], dtype: str) -> Value:
    parts = [v.reshape(v.cast(x, dtype), (1,)) for x in entries]
    return v.join(parts, 0) if parts else v.zeros([0], dtype)


@translates(basic.MakeVector)
def _make_vector(node: Apply, op: Any, *entries: Value) -> Value:
    return _vector(entries, op.dtype)


@translates(basic.Join)
def _join(node: Apply, op: Any, *args: Value) -> Value:
    axis, parts = compat.join_parts(node)
    require_supported(axis is not None, "an axis is unknown")
    return v.join([v.cast(x, node.outputs[0].dtype) for x in args[-len(parts) :]], axis or 0)


@translates(basic.Split)
def _split(node: Apply, op: Any, x: Value, *rest: Value) -> list[Value]:
    axis = static_int(rest[0]) if len(rest) > 1 else op.axis
    require_supported(isinstance(axis, int), "an axis is unknown")
    same(rest[-1].size, len(node.outputs))
    ends = list(accumulate(_lengths(static_ints(v.reshape(rest[-1], [len(node.outputs)])))))
    same(ends[-1], x.shape[axis])
    return [v.take_along(x, axis, *pair) for pair in zip([0, *ends], ends, strict=False)]


@translates(basic.ExtractDiag)
def _diagonal(node: Apply, op: Any, x: Value) -> Value:
    pair = [op.axis1, op.axis2]
    starts = max(-op.offset, 0), max(op.offset, 0)
    count = max(min(x.shape[axis] - start for axis, start in zip(pair, starts, strict=True)), 0)
    source = v.transpose(x, [*pair, *(n for n in range(x.ndim) if n not in pair)])
    taken = v.gather(source, [v.arange(count, start) for start in starts])
    return v.transpose(taken, [*range(1, taken.ndim), 0])


@translates(basic.AllocDiag, is_batched=True)
def _diagonal_matrix(node: Apply, op: Any, x: Value) -> Value:
    require_supported(op.offset == 0, "it holds AllocDiag")
    is_diagonal = _is_on_diagonal(x.shape[-1], x.shape[-1])
    matrices = v.select(is_diagonal, v.reshape(x, (*x.shape, 1)), 0)
    order, batch_rank = list(range(x.ndim - 1)), x.ndim - op.inner_inputs[0].ndim
    order.insert(batch_rank + op.axis1, x.ndim - 1)
    order.insert(batch_rank + op.axis2, x.ndim)
    return v.transpose(matrices, order)


@translates(FillDiagonal, FillDiagonalOffset)
def _fill_diagonal(node: Apply, op: Any, x: Value, fill: Value, offset: Value | int = 0) -> Value:
    if x.ndim > 2:  # all lengths are equal, so the diagonal's entries lie evenly apart
        n = reduce(same, x.shape)
        step = sum(prod([n] * power) for power in range(x.ndim))
        entries = v.scatter(v.reshape(x, (x.size,)), [v.arange(n, 0, step)], fill, None)
        return v.reshape(entries, x.shape)
    (rows, columns), shift = x.shape, static_int(offset)
    # Beyond these offsets, the end of stock's flat slice may wrap around and fill other entries.
    is_inside = abs(shift) <= (columns if shift >= 0 else rows)
    require_supported(is_inside, "its diagonal may lie outside the matrix")
    return v.select(_is_on_diagonal(rows, columns, shift), fill, x)


@translates(CheckAndRaise)
def _check(node: Apply, op: Any, x: Value, *conditions: Value) -> Value:
    for holds in conditions:
        x = v.require(x, v.cast(holds, "bool"), op.exc_type, op.msg)
    return x


@translates(CumOp)
def _cumulative(node: Apply, op: Any, x: Value) -> Value:
    is_plain = x.dtype == node.outputs[0].dtype != "bool" and op.axis is not None
    require_supported(is_plain, "it counts booleans")
    # Along the last axis of a matrix, each vector lane would read another row, which is slow.
    is_across = op.axis % x.ndim == x.ndim - 1 and sum(n != 1 for n in x.shape) > 1
    if is_across and x.size > costs.LARGEST_RUNNING_SUM:
        return call_along(
            specialise(accumulate_rows, is_sum=op.mode == "add"), x, x.ndim - 1, x.dtype
        )
    return v.running(op.mode, x, op.axis % x.ndim, False)
