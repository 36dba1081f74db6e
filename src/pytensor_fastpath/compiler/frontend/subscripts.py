"""Stock's indexing Ops as slices, gathers and scatters."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    UNKNOWN,
    Unsupported,
    require_at_most,
    require_supported,
    same,
    same_shape,
)
from pytensor_fastpath.compiler.ir.integers import is_from_shapes, static_int
from pytensor_fastpath.compiler.ir.lengths import Length
from pytensor_fastpath.compiler.ir.tensors import Span, Value

Lookup = Callable[[Variable], Value]


class _Subscript(NamedTuple):
    """An index in three steps: slices, then arrays of indices, then the place of their axes."""

    slices: list[Span]
    order: list[int]  # the indexed axes first
    indices: list[Value]
    kept: list[Length]  # the lengths of the other axes, without those that a number indexes
    place: int  # how many kept axes precede the axes of the indices

    def to_front(self, rank: int) -> list[int]:
        return [
            *range(self.place, self.place + rank),
            *range(self.place),
            *range(self.place + rank, rank + len(self.kept)),
        ]


def by_step(x: Value) -> Any:
    """A whole number's value in each step of a scan, if all are known."""
    if x.data is not None and x.size == 1:
        return x.data.astype(object).reshape(1)
    if isinstance(x.op, o.LoopRow) and x.size == 1 and (data := x.args[1].data) is not None:
        return data.astype(object).ravel()
    function = x.op.function if isinstance(x.op, o.Map) else None
    is_plain = isinstance(x.op, o.Reshape) or function in ("cast", "add", "sub", "mul")
    require_supported(is_plain and x.dtype == "int64", "a bound is unknown")
    first, *others = map(by_step, x.args)
    return reduce(getattr(operator, str(function)), others, first) if others else first


def _moving_window(bounds: Sequence[Any], length: Length) -> Value:
    """The indices of `x[t : t + k]`, if it stays within `x` in every step."""
    start, stop, step = bounds
    require_supported(start is not None and stop is not None and step is None, "a bound is unknown")
    first, last = by_step(start), by_step(stop)
    [width, *others] = set(last - first)
    require_supported(
        not others
        and width > 0
        and min(first) >= 0
        and isinstance(length, int)
        and max(last) <= length,
        "a slice varies in length",
    )
    return v.add(v.cast(start, "int64"), v.arange(width))


def _entries(node: Apply, x: Value, value_of: Lookup) -> list[Any]:
    """A slice or a value for each axis. A constant mask stands for the places of its ones."""
    entries: list[Any] = []
    for entry in compat.indices_of(node):
        if isinstance(entry, slice):
            entries.append(entry)
            continue
        require_supported(hasattr(getattr(entry, "type", None), "dtype"), "it is indexed by None")
        if (index := value_of(entry)).dtype != "bool":
            entries.append(index)
            continue
        require_supported(index.data is not None and index.ndim, "it is indexed by a mask")
        same_shape(index.shape, x.shape[len(entries) : len(entries) + index.ndim])
        entries += map(v.constant, np.nonzero(index.data))
    require_at_most(len(entries), x.ndim)
    return entries


def _single(index: Value, length: Length) -> Span | None:
    """A scalar index as a slice of one entry, or None if it is out of range."""
    n = static_int(index)
    place = n + length if n < 0 else n
    return Span(place, 1, 1) if place is UNKNOWN or 0 <= place < length else None


def _subscript(node: Apply, x: Value, value_of: Lookup) -> _Subscript:
    entries = _entries(node, x, value_of)
    slices: list[Any] = [slice(None)] * x.ndim
    arrays, numbers, windows = {}, [], 0
    # Stock checks a basic index on every backend, even one that cannot change a result.
    is_strict = isinstance(node.op, Subtensor | IncSubtensor)
    for axis, entry in enumerate(entries):
        if isinstance(entry, slice):
            bounds = [
                value_of(b) if isinstance(b, Variable) else b
                for b in (entry.start, entry.stop, entry.step)
            ]
            try:
                slices[axis] = slice(*map(static_int, bounds))
            except Unsupported:
                arrays[axis], windows = _moving_window(bounds, x.shape[axis]), windows + 1
        elif not entry.ndim and is_from_shapes(entry) and (span := _single(entry, x.shape[axis])):
            slices[axis] = span
            numbers.append(axis)
        else:
            arrays[axis] = v.normalize_indices(entry, x.shape[axis], is_strict)
    require_supported(not windows or len(arrays) == 1, "a bound is unknown")
    others = [axis for axis in range(x.ndim) if axis not in arrays]
    spans = v.spans_of(x.shape, slices)
    kept = [axis for axis in others if axis not in numbers]
    # NumPy puts the axes of the indices first, unless those stand side by side.
    indexed = sorted([*arrays, *(() if windows else numbers)])
    are_adjacent = bool(arrays) and indexed[-1] - indexed[0] < len(indexed)
    place = sum(axis < indexed[0] for axis in kept) if are_adjacent else 0
    return _Subscript(
        spans, [*arrays, *others], list(arrays.values()), [spans[n].length for n in kept], place
    )


def read(node: Apply, value_of: Lookup) -> list[Value]:
    x = value_of(node.inputs[0])
    return [_read(x, _subscript(node, x, value_of))]


def _read(x: Value, index: _Subscript) -> Value:
    part = v.transpose(v.take(x, *index.slices), index.order)
    if not index.indices:
        return v.reshape(part, index.kept)
    taken, rank = v.gather(part, index.indices), max(i.ndim for i in index.indices)
    return v.transpose(
        v.reshape(taken, (*taken.shape[:rank], *index.kept)), v.inverse(index.to_front(rank))
    )


def write(node: Apply, value_of: Lookup) -> list[Value]:
    x, y = map(value_of, node.inputs[:2])
    require_supported(np.can_cast(y.dtype, x.dtype, "same_kind"), "it casts its values")
    op = None if node.op.set_instead_of_inc else "or" if x.dtype == "bool" else "add"
    target = (old := _read(x, index := _subscript(node, x, value_of))).shape
    declared = node.inputs[1].type.broadcastable
    for n, length, is_single in zip(y.shape[::-1], target[::-1], declared[::-1], strict=False):
        if not is_single:
            same(n, length)
    y = v.broadcast(v.cast(y, x.dtype), target)
    if op and getattr(node.op, "ignore_duplicates", False):
        y, op = v.elementwise(op, old, y), None
    part = v.transpose(v.take(x, *index.slices), index.order)
    if not index.indices:
        return [v.patch(x, index.slices, v.reshape(y, part.shape), op)]
    y = v.transpose(y, index.to_front(max(i.ndim for i in index.indices)))
    y = v.reshape(y, v.gather(part, index.indices).shape)
    changed = v.transpose(v.scatter(part, index.indices, y, op), v.inverse(index.order))
    return [changed if v.take(x, *index.slices) is x else v.patch(x, index.slices, changed, None)]
