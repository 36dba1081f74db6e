"""Array operations with known shapes: the few to which stock's many Ops are translated.

`lowering` gives each its meaning. Pickles hold their names and options, so those must stay.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.schedule.formula import Shape

DTYPES = frozenset(
    (
        "bool",
        "float32",
        "float64",
        *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
    )
)


class Unsupported(Exception):
    """The node stays stock's. So does one that would raise, in stock's own words."""


def require_supported(condition: object, reason: str = "its shapes do not fit") -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    name: str
    args: tuple["Value", ...]
    shape: Shape
    dtype: str
    option: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def data(self) -> Any:
        """Its entries, if it is a constant."""
        return self.option if self.name == "known" else None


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


def constant(data: Any, dtype: str | None = None) -> Value:
    array = np.asarray(data, dtype)
    return Value("known", (), array.shape, array.dtype.name, array)


def static_int(x: Value | int | None) -> Any:
    if not isinstance(x, Value):
        return x
    require_supported(
        x.data is not None and x.size == 1 and x.dtype[0] in "iu", "a size or a bound is unknown"
    )
    return x.data.item()


def _common_shape(shapes: Sequence[Shape]) -> Shape:
    columns = [set(lengths) - {1} for lengths in zip(*shapes, strict=True)]
    require_supported(all(len(lengths) <= 1 for lengths in columns))
    return tuple(next(iter(lengths), 1) for lengths in columns)


def with_axes(x: Value, ndim: int) -> Value:
    require_supported(x.ndim <= ndim)
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def align_ranks(values: Sequence[Value]) -> list[Value]:
    return [with_axes(x, max(x.ndim for x in values)) for x in values]


def elementwise(function: str, *operands: Any, dtype: str | None = None) -> Value:
    """An operation of the IR or a maths function. A plain number takes the last array's dtype."""
    own = [x.dtype for x in operands if isinstance(x, Value)][-1]
    args = align_ranks([x if isinstance(x, Value) else constant(x, own) for x in operands])
    return Value("map", tuple(args), _common_shape([x.shape for x in args]), dtype or own, function)


def compare(function: str, a: Any, b: Any) -> Value:
    return elementwise(function, a, b, dtype="bool")


def cast(x: Value, dtype: str) -> Value:
    require_supported(dtype in DTYPES, f"it computes in {dtype}")
    if x.dtype != dtype and x.data is not None and x.size == 1 and np.can_cast(x.dtype, dtype):
        return constant(x.data, dtype)
    return x if x.dtype == dtype else elementwise("cast", x, dtype=dtype)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    require_supported(prod(shape) == x.size)
    if x.data is not None and (x.size == 1 or x.data.flags.c_contiguous):
        return x if x.shape == tuple(shape) else constant(x.data.reshape(shape))
    source = x.args[0] if x.name == "reshape" else x
    return (
        source
        if source.shape == tuple(shape)
        else Value("reshape", (source,), tuple(shape), x.dtype)
    )


def transpose(x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    if x.data is not None:
        return constant(x.data.transpose(order))
    return Value("transpose", (x,), tuple(x.shape[n] for n in order), x.dtype, tuple(order))


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(n) for n in range(len(order))]


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    x = with_axes(x, len(shape))
    require_supported(_common_shape([x.shape, tuple(shape)]) == tuple(shape))
    return x if x.shape == tuple(shape) else Value("broadcast", (x,), tuple(shape), x.dtype)


def zeros(shape: Sequence[int], dtype: str) -> Value:
    return broadcast(constant(0, dtype), shape)


def _ranges(shape: Shape, slices: Sequence[slice]) -> tuple[range, ...]:
    require_supported(all(s.step != 0 for s in slices))
    padded = (*slices, *[slice(None)] * (len(shape) - len(slices)))
    found = (range(n)[s] for n, s in zip(shape, padded, strict=True))
    return tuple(range(r.start, r.start + len(r)) if len(r) <= 1 else r for r in found)


def take(x: Value, *slices: slice) -> Value:
    ranges = _ranges(x.shape, slices)
    if ranges == tuple(map(range, x.shape)):
        return x
    if x.data is not None:
        return constant(x.data[slices])
    return Value("slice", (x,), tuple(map(len, ranges)), x.dtype, ranges)


def take_along(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    return take(x, *[slice(None)] * (axis % x.ndim), slice(start, stop, step))


def patch(x: Value, slices: Sequence[slice], values: Value, op: str | None) -> Value:
    ranges = _ranges(x.shape, slices)
    values = broadcast(values, tuple(map(len, ranges)))
    return Value("patch", (x, values), x.shape, x.dtype, (ranges, op)) if values.size else x


def join(parts: Sequence[Value], axis: int) -> Value:
    axis %= parts[0].ndim
    require_supported(len({(*x.shape[:axis], *x.shape[axis + 1 :]) for x in parts}) == 1)
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    parts = [x for x in parts if x.size] or parts
    return (
        parts[0]
        if len(parts) == 1
        else Value("join", tuple(parts), tuple(shape), parts[0].dtype, axis)
    )


def normalize_indices(indices: Value, length: int, check: str = "checked") -> Value:
    """Indices as NumPy reads them. All but valid constants are checked on every call."""
    require_supported(indices.size, "it holds an empty array")
    data = indices.data
    if data is None or int(data.min()) < -length or int(data.max()) >= length:
        return Value(check, (indices,), indices.shape, "int64", length)
    wide = data.astype("int64")
    return constant(np.where(wide < 0, wide + length, wide))


def gather(x: Value, indices: Sequence[Value]) -> Value:
    """`x[*indices]`, for indices that are `normalize_indices` its first axes."""
    indices = align_ranks(indices)
    shape = _common_shape([i.shape for i in indices]) + x.shape[len(indices) :]
    return Value("gather", (x, *indices), shape, x.dtype)


def scatter(x: Value, indices: Sequence[Value], values: Value, op: str | None) -> Value:
    taken = gather(x, indices)
    values, indices = broadcast(values, taken.shape), taken.args[1:]
    if op is None and indices[0].ndim > 1:  # the order of the stores decides
        own, rest = taken.shape[: indices[0].ndim], x.shape[len(indices) :]
        indices = [reshape(broadcast(i, own), (prod(own),)) for i in indices]
        values = reshape(values, (prod(own), *rest))
    return Value("scatter", (x, values, *indices), x.shape, x.dtype, op)


def reduce(op: str, x: Value, axes: Sequence[int]) -> Value:
    """The reduced axes are kept, with length 1."""
    shape = tuple(1 if n in axes else length for n, length in enumerate(x.shape))
    return Value("reduce", (x,), shape, x.dtype, (op, tuple(sorted(axes))))


def product(a: Value, b: Value) -> Value:
    require_supported(a.shape[-1] == b.shape[-2] and a.ndim == b.ndim)
    shape = (*_common_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1])
    return Value("product", (a, b), shape, a.dtype)


def running(op: str, x: Value, axis: int, is_reversed: bool = False) -> Value:
    step = -1 if is_reversed else 1
    source = take_along(x, axis, None, None, step)
    return take_along(
        Value("running", (source,), x.shape, x.dtype, (op, axis)), axis, None, None, step
    )


def require(x: Value, holds: Value, kind: type[Exception], message: str) -> Value:
    return Value("require", (x, holds), x.shape, x.dtype, (kind, message))
