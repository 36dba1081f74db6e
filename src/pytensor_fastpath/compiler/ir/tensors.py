"""The functions that make the values of the tensor IR, which `operations.py` explains.

They check shapes, fold constants, and leave out operations that change nothing.
"""

from collections.abc import Sequence
from functools import partial
from functools import reduce as fold
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.expressions import Op, identity
from pytensor_fastpath.compiler.ir.guards import (
    UNKNOWN,
    ShapeMismatch,
    Traced,
    as_length,
    require_at_most,
    require_supported,
    same,
    same_shape,
)
from pytensor_fastpath.compiler.ir.lengths import Length, Shape
from pytensor_fastpath.compiler.ir.operations import Value as Value

DTYPES = frozenset(
    (
        "bool",
        "float32",
        "float64",
        *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
    )
)


def postorder(roots: Sequence[Value]) -> list[Value]:
    """Each value once, operands first."""
    seen: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        x, is_ready = stack.pop()
        if is_ready:
            seen[x] = None
        elif x not in seen:
            stack += [(x, True), *((arg, False) for arg in reversed(x.args))]
    return list(seen)


def placeholder(shape: Sequence[Length], dtype: str, source: Any = None) -> Value:
    return Value(o.Placeholder(source), (), shape, dtype)


def constant(data: Any, dtype: str | None = None) -> Value:
    """The value of a NumPy array, a number or a length."""
    if isinstance(data, Traced):
        return cast(Value(o.Ramp(data, ()), (), (), "int64"), dtype or "int64")
    array = np.asarray(data, dtype)
    return Value(o.KnownArray(array), (), array.shape, array.dtype.name)


def literal(x: Value) -> Value:
    """A constant of one entry, made part of the code so that formulas simplify with it."""
    is_single = x.data is not None and x.size == 1
    return Value(o.Literal(repr(x.data.item())), (), x.shape, x.dtype) if is_single else x


def _filled(number: Any, shape: Shape, dtype: str, *operands: Value) -> Value:
    """An array of one number. It keeps the operands so that their checks still run."""
    scalar = constant(np.full((1,) * len(shape), number, dtype))
    return Value(o.Broadcast(), (scalar, *operands), shape, dtype)


def _unless_empty(x: Value) -> Value:
    return _filled(0, x.shape, x.dtype, *x.args) if is_empty(x) else x


def is_empty(x: Value) -> bool:
    return any(type(n) is int and n == 0 for n in x.shape)


def is_zero(x: Value) -> bool:
    """Whether it is a constant of zeros, or a view of one."""
    while isinstance(x.op, o.Broadcast | o.Reshape | o.Transpose) and len(x.args) == 1:
        [x] = x.args
    return x.op == o.Literal("0.0") or (x.data is not None and not x.data.any())


def common_shape(*shapes: Shape) -> Shape:
    columns = ([n for n in lengths if n != 1] for lengths in zip(*shapes, strict=True))
    return tuple(fold(same, lengths) if lengths else 1 for lengths in columns)


def with_axes(x: Value, ndim: int) -> Value:
    require_at_most(x.ndim, ndim)
    return x if x.ndim == ndim else reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def align_ranks(values: Sequence[Value]) -> list[Value]:
    ndim = max(x.ndim for x in values)
    return [with_axes(x, ndim) for x in values]


def elementwise(function: Any, *operands: Any, dtype: str | None = None) -> Value:
    """Applies a function of `elementwise.py`, or a `Final`. Numbers take the last array's dtype."""
    last_dtype = [x.dtype for x in operands if isinstance(x, Value)][-1]
    args = align_ranks([x if isinstance(x, Value) else constant(x, last_dtype) for x in operands])
    shape = common_shape(*(x.shape for x in args))
    return _unless_empty(Value(o.Map(function), args, shape, dtype or last_dtype))


add, sub, mul, div, neg, select = (
    partial(elementwise, name) for name in ("add", "sub", "mul", "div", "neg", "select")
)


def compare(function: str, a: Any, b: Any) -> Value:
    return elementwise(function, a, b, dtype="bool")


def cast(x: Value, dtype: str) -> Value:
    require_supported(dtype in DTYPES, f"it computes in {dtype}")
    if x.dtype != dtype and x.data is not None and x.size == 1 and np.can_cast(x.dtype, dtype):
        return constant(x.data, dtype)
    return x if x.dtype == dtype else elementwise("cast", x, dtype=dtype)


def arange(count: Length, first: Length = 0, step: Length = 1) -> Value:
    return _unless_empty(Value(o.Ramp(first, (step,)), (), (count,), "int64"))


def reshape(x: Value, shape: Sequence[Length]) -> Value:
    if [n for n in shape if n != 1] != [n for n in x.shape if n != 1]:
        same(prod(shape), x.size)
    is_known = x.data is not None and not any(isinstance(n, Traced) for n in shape)
    if is_known and (
        x.data.flags.c_contiguous or x.data.squeeze().shape == tuple(n for n in shape if n != 1)
    ):
        return x if x.shape == tuple(shape) else constant(x.data.reshape(shape))
    source = x.args[0] if isinstance(x.op, o.Reshape) else x
    if source.shape == tuple(shape):
        return source
    return _unless_empty(Value(o.Reshape(), [source], shape, x.dtype))


def transpose(x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    if x.data is not None:
        return constant(x.data.transpose(order))
    return _unless_empty(
        Value(o.Transpose(tuple(order)), [x], [x.shape[n] for n in order], x.dtype)
    )


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(n) for n in range(len(order))]


def broadcast(x: Value, shape: Sequence[Length]) -> Value:
    x = with_axes(x, len(shape))
    shape = same_shape(shape, [None if n == 1 else n for n in x.shape])
    is_grown = any(old == 1 and n != 1 for old, n in zip(x.shape, shape, strict=True))
    return _unless_empty(Value(o.Broadcast(), [x], shape, x.dtype)) if is_grown else x


def zeros(shape: Sequence[Length], dtype: str) -> Value:
    return broadcast(constant(0, dtype), shape)


class Span(NamedTuple):
    """The entries of an axis that a slice takes."""

    start: Length
    step: int
    length: Length


def _span(n: Length, part: slice) -> Span:
    step = 1 if part.step is None else part.step
    require_supported(isinstance(step, int), "a step is unknown")
    require_at_most(1, abs(step))
    if part.start is part.stop is None and step == 1:
        return Span(0, 1, n)
    if any(x is UNKNOWN for x in (n, part.start, part.stop)):
        return Span(0, step, UNKNOWN)
    low, high = (0, n) if step > 0 else (-1, n - 1)
    start, stop = (
        default if bound is None else max(bound + n, low) if bound < 0 else min(bound, high)
        for bound, default in zip(
            (part.start, part.stop), (low, high)[:: 1 if step > 0 else -1], strict=True
        )
    )
    count = as_length(
        max((stop - start if step > 0 else start - stop) + abs(step) - 1, 0) // abs(step)
    )
    return Span(start, step if count > 1 else 1, count)


def spans_of(shape: Shape, parts: Sequence[slice | Span]) -> list[Span]:
    padded = (*parts, *[slice(None)] * (len(shape) - len(parts)))
    return [s if isinstance(s, Span) else _span(n, s) for n, s in zip(shape, padded, strict=True)]


def take(x: Value, *parts: slice | Span) -> Value:
    starts, steps, shape = zip(*spans_of(x.shape, parts), strict=True) if x.ndim else ((), (), ())
    if shape == x.shape and set(steps) <= {1}:
        return x
    if x.data is not None and not any(isinstance(n, Traced) for n in (*starts, *shape)):
        data = x.data[tuple(map(slice, starts, [None] * x.ndim, steps))]
        return constant(data[tuple(map(slice, shape))])
    return _unless_empty(Value(o.Slice(starts, steps), [x], shape, x.dtype))


def take_along(x: Value, axis: int, start: Length, stop: Length, step: int = 1) -> Value:
    return take(x, *[slice(None)] * (axis % x.ndim), slice(start, stop, step))


def patch(x: Value, parts: Sequence[slice | Span], values: Value, op: str | None) -> Value:
    starts, steps, shape = zip(*spans_of(x.shape, parts), strict=True) if x.ndim else ((), (), ())
    values = broadcast(values, shape)
    return (
        x
        if is_empty(values)
        else Value(o.UpdateSlice(starts, steps, op), (x, values), x.shape, x.dtype)
    )


def join(parts: Sequence[Value], axis: int) -> Value:
    axis %= parts[0].ndim
    others = fold(same_shape, ((*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in parts))
    shape = (*others[:axis], sum(x.shape[axis] for x in parts), *others[axis + 1 :])
    if len(filled := [x for x in parts if not is_empty(x)]) == 1:
        return filled[0]
    return _unless_empty(Value(o.Concatenate(axis), filled, shape, parts[0].dtype))


def normalize_indices(indices: Value, length: Length, is_strict: bool = False) -> Value:
    """Indices as NumPy reads them. Unless they are known to be valid, each call checks them."""
    if is_empty(indices):
        return cast(indices, "int64")
    require_at_most(1, length)
    is_bad = False
    if isinstance(indices.op, o.Ramp) and indices.ndim == 1:
        first, [step] = indices.op.first, indices.op.steps
        if all(0 <= n < length for n in (first, first + step * (indices.size - 1))):
            return indices
    elif (data := indices.data) is not None:
        low, high = int(data.min()), int(data.max())
        is_bad = low < -length or high >= length
        if not is_bad and (low >= 0 or isinstance(length, int)):
            wide = data.astype("int64", copy=False)
            return constant(wide if low >= 0 else wide % length)
    return Value(o.CheckIndices(length, is_strict, is_bad), [indices], indices.shape, "int64")


def gather(x: Value, indices: Sequence[Value]) -> Value:
    """`x[*indices]`, for indices that are normalized."""
    indices = align_ranks(indices)
    shape = common_shape(*(i.shape for i in indices)) + x.shape[len(indices) :]
    return _unless_empty(Value(o.Take(), (x, *indices), shape, x.dtype))


def scatter(x: Value, indices: Sequence[Value], values: Value, op: str | None) -> Value:
    shape, indices = gather(x, indices).shape, align_ranks(indices)
    if is_empty(values := broadcast(values, shape)):
        return x
    if op is None and indices[0].ndim > 1:  # flatten the indices, as the last store must win
        index_shape, rest = shape[: indices[0].ndim], x.shape[len(indices) :]
        indices = [reshape(broadcast(i, index_shape), (prod(index_shape),)) for i in indices]
        values = reshape(values, (prod(index_shape), *rest))
    return Value(o.Scatter(op), (x, values, *indices), x.shape, x.dtype)


def reduce(op: str, x: Value, axes: Sequence[int]) -> Value:
    """Reduces `x` by `op`. The reduced axes are kept, with length 1."""
    shape = tuple(1 if n in axes else length for n, length in enumerate(x.shape))
    if not is_empty(x):
        return Value(o.Reduce(op, tuple(sorted(axes))), [x], shape, x.dtype)
    if op in ("maximum", "minimum") and any(x.shape[n] == 0 for n in axes):
        raise ShapeMismatch
    return _filled(identity(Op(op), x.dtype).value, shape, x.dtype, x)


def all_true(x: Value) -> Value:
    """A boolean without axes."""
    return reshape(reduce("and", x, range(x.ndim)), ())


def product_shape(a: Value, b: Value) -> Shape:
    same(a.shape[-1], b.shape[-2])
    return (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def product(a: Value, b: Value) -> Value:
    if is_empty(a) or is_empty(b):
        return _filled(0, product_shape(a, b), a.dtype, a, b)
    return Value(o.MatMul(), (a, b), product_shape(a, b), a.dtype)


def running(op: str, x: Value, axis: int, is_reversed: bool = False) -> Value:
    step = -1 if is_reversed else 1
    source = take_along(x, axis, None, None, step)
    totals = _unless_empty(Value(o.Accumulate(op, axis), [source], x.shape, x.dtype))
    return take_along(totals, axis, None, None, step)


def by_backend(on_c: Any, on_numba: Any) -> Value:
    """The condition for the backend that the kernel stands in for. Either may be a plain bool."""
    sides = (x if isinstance(x, Value) else constant(x) for x in (on_c, on_numba))
    return select(Value(o.IsStrict(), (), (), "bool"), *sides)


def require(x: Value, holds: Value, error: type[Exception], message: str) -> Value:
    return Value(o.Require(error, message), (x, holds), x.shape, x.dtype)


def call(source: Any, args: Sequence[Value], results: Sequence[tuple[Shape, str]]) -> list[Value]:
    """Runs the kernel of a `KernelSource`, whose results have these shapes and dtypes."""
    args = [
        Value(o.ArrayInMemory(x.data), (), x.shape, x.dtype) if x.ndim and x.data is not None else x
        for x in args
    ]
    memories = [Value(o.ResultMemory(), (), shape, dtype) for shape, dtype in results]
    done = Value(o.Invoke(source), (*args, *memories), (), "")
    return [Value(o.CallResult(), (done, x), x.shape, x.dtype) for x in memories]
