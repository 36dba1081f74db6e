"""One-hot matrices that the graph would compute from labels, as operands."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable, equal_computations
from pytensor.tensor.basic import Alloc, ARange, Eye
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedIncSubtensor, Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS, INTEGERS
from pytensor_fastpath.graphs.patterns import (
    is_whole,
    op_of,
    scalar_op_of,
    scalar_value,
    squeezed,
    static_slice,
    uncast,
    unshuffled,
    varying_axes,
)
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd, WrapLabels
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use


@dataclass(frozen=True)
class OneHot(Operand):
    """Row i has a 1 in column labels[i], and none if that is outside range(size)."""

    labels: Variable
    size: Variable
    spelling: str

    @property
    def summary(self) -> str:
        return (
            f"is a one-hot coding of labels ({self.spelling}), so the labels are used as an index"
        )

    @property
    def stored_bytes(self) -> int | None:
        rows = self.labels.type.shape[0]
        return None if rows is None else 8 * rows

    def times(self, x: Variable, axis: int) -> Variable:
        return Gather(axis)(x, self.labels, self.size)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return ScatterAdd(axis)(x, self.labels, self.size)

    def adds_up(self, axis: int) -> bool:
        return axis == 1


@dataclass(frozen=True)
class Encoding:
    """A one-hot tensor, with its levels along `axis` and its labels along the other axes."""

    one_hot: OneHot
    axis: int


def as_one_hot(matrix: Variable, use: Use) -> Operand | None:
    encoding = as_encoding(matrix)
    if encoding is None:
        return None
    return encoding.one_hot if encoding.axis == varying_axes(matrix)[1] else encoding.one_hot.T


def as_encoding(x: Variable) -> Encoding | None:
    op = op_of(x)
    if isinstance(op, compat.INDEX_READS):
        encoding = _indexed_table(x)
    elif isinstance(op, AdvancedIncSubtensor):
        encoding = _ones_set_in_zeros(x)
    elif isinstance(op, Subtensor):
        encoding = _some_levels(x)
    elif isinstance(scalar_op_of(x), ps.EQ):
        encoding = _compared(*x.owner.inputs) or _compared(*x.owner.inputs[::-1])
    else:
        return None
    if encoding is None or encoding.axis not in varying_axes(x):
        return None
    labels = squeezed(encoding.one_hot.labels)
    if labels.ndim != len(varying_axes(x)) - 1:
        return None
    return Encoding(replace(encoding.one_hot, labels=labels), encoding.axis)


def _is_labels(index: Any) -> bool:
    return getattr(index, "dtype", None) in INTEGERS and index.ndim > 0


def _sliced(one_hot: OneHot, levels: Any) -> OneHot | None:
    """The one-hot of a run of the levels, such as all but the first."""
    if is_whole(levels):
        return one_hot
    size, bounds = scalar_value(one_hot.size), static_slice(levels)
    if size is None or bounds is None or (kept := range(size)[bounds]).step != 1:
        return None
    labels = one_hot.labels.astype("int64") - kept.start
    return replace(one_hot, labels=labels, size=pt.constant(len(kept), dtype="int64"))


def _some_levels(x: Variable) -> Encoding | None:
    """one_hot[:, 1:]"""
    source = uncast(x.owner.inputs[0])
    encoding = as_encoding(source)
    if encoding is None:
        return None
    indices = [*compat.indices_of(x.owner), *[slice(None)] * source.ndim][: source.ndim]
    one_hot = _sliced(encoding.one_hot, indices.pop(encoding.axis))
    return Encoding(one_hot, encoding.axis) if one_hot and all(map(is_whole, indices)) else None


def _indexed_table(x: Variable) -> Encoding | None:
    """eye(k)[labels], eye(k)[labels, 1:] and eye(k)[:, labels]"""
    table, indices = x.owner.inputs[0], [*compat.indices_of(x.owner), slice(None)]
    if table.ndim != 2 or len(indices) > 3:
        return None
    for axis in (0, 1):
        labels, levels = indices[axis], indices[1 - axis]
        if _is_labels(labels) and (rows := _rows_of(table, axis, labels)):
            one_hot = _sliced(rows, levels)
            return Encoding(one_hot, x.ndim - 1 if axis == 0 else 0) if one_hot else None
    return None


def _rows_of(table: Variable, axis: int, labels: Variable) -> OneHot | None:
    """`table.take(labels, axis)` as a one-hot, if each slice is zeros with at most one 1."""
    op = op_of(table)
    if isinstance(op, Eye):
        *lengths, diagonal = (length.astype("int64") for length in table.owner.inputs)
        wrapped = WrapLabels(clamps=True)(labels, lengths[axis])
        if scalar_value(diagonal) != 0:
            wrapped = wrapped + diagonal if axis == 0 else wrapped - diagonal
        return OneHot(wrapped, lengths[1 - axis], "eye[labels]")
    if isinstance(scalar_op_of(table), ps.Cast):
        return _rows_of(table.owner.inputs[0], axis, labels)
    if isinstance(op, Subtensor) and table.owner.inputs[0].ndim == 2:
        indices = [*compat.indices_of(table.owner), slice(None)]
        whole = _rows_of(table.owner.inputs[0], axis, labels) if is_whole(indices[axis]) else None
        return whole and _sliced(whole, indices[1 - axis])
    if isinstance(table, Constant) and table.data.size:
        return _rows_of_constant(table.data.T if axis else table.data, labels)
    return None


def _rows_of_constant(table: Any, labels: Variable) -> OneHot | None:
    if np.count_nonzero(table[0]) > 1 or (count := np.count_nonzero(table)) > len(table):
        return None
    ones = table == 1
    has_one = ones.any(axis=1)
    if has_one.sum() != count:
        return None
    columns = np.where(has_one, ones.argmax(axis=1), -1)
    wrapped = WrapLabels(clamps=True)(labels, len(table))
    if (columns != np.arange(len(table))).any():
        wrapped = pt.constant(columns)[wrapped]
    return OneHot(wrapped, pt.constant(table.shape[1], dtype="int64"), "eye[labels]")


def _ones_set_in_zeros(x: Variable) -> Encoding | None:
    """zeros((n, k))[arange(n), labels].set(1), which is what `to_one_hot` builds"""
    zeros, value = x.owner.inputs[:2]
    if scalar_value(value) != 1 or (shape := shape_of_zeros(zeros)) is None:
        return None
    if (pairs := written_pairs(x)) is None or not is_range(pairs[0], shape[0]):
        return None
    if not is_length_of(shape[0], pairs[1]):
        return None
    size = shape[1].astype("int64")
    return Encoding(OneHot(WrapLabels(clamps=False)(pairs[1], size), size, "to_one_hot"), 1)


def shape_of_zeros(x: Variable) -> list[Variable] | None:
    if isinstance(op_of(x), Alloc) and scalar_value(x.owner.inputs[0]) == 0:
        return list(x.owner.inputs[1:])
    if isinstance(x, Constant) and not x.data.any():
        return list(map(pt.constant, x.data.shape))
    return None


def written_pairs(x: Variable) -> tuple[Variable, Variable] | None:
    """The two vectors of `matrix[rows, columns].set(values)`, or of `inc`."""
    if not isinstance(op_of(x), AdvancedIncSubtensor) or x.ndim != 2:
        return None
    indices = compat.indices_of(x.owner)
    are_vectors = len(indices) == 2 and all(_is_labels(i) and i.ndim == 1 for i in indices)
    return (indices[0], indices[1]) if are_vectors else None


def is_range(rows: Variable, n: Variable) -> bool:
    run = _consecutive(rows)
    return run is not None and scalar_value(run[0]) == 0 and _same_length(run[1], n)


def _same_length(a: Variable, b: Variable) -> bool:
    length = scalar_value(a)
    return length == scalar_value(b) if length is not None else equal_computations([a], [b])


def is_length_of(n: Variable, vector: Variable) -> bool:
    if scalar_value(n) is not None:
        return bool(scalar_value(n) == vector.type.shape[0])
    return any(equal_computations([n], [m]) for m in (vector.shape[0], Shape_i(0)(vector)))


def _consecutive(levels: Variable) -> tuple[Variable, Variable] | None:
    """The first value and the length of a vector of consecutive whole numbers."""
    if isinstance(levels, Constant):
        data = levels.data.ravel()
        if data.size == 0 or data.dtype.kind not in "iuf" or not abs(float(data[0])) < 2**24:
            return None
        if (data != np.arange(data.size) + int(data[0])).any():
            return None
        return pt.constant(int(data[0]), dtype="int64"), pt.constant(data.size, dtype="int64")
    if not isinstance(op_of(levels), ARange):
        return None
    start, stop, step = levels.owner.inputs
    first, last = scalar_value(start), scalar_value(stop)
    if first is None or first != int(first) or abs(first) >= 2**24 or scalar_value(step) != 1:
        return None
    if last is not None:
        narrow = np.array([first, last - 1]).astype(levels.dtype)  # a small dtype may wrap
        if narrow.tolist() != [first, last - 1] or last != int(last):
            return None
        size = pt.constant(max(int(last - first), 0), dtype="int64")
    elif stop.dtype not in INTEGERS or levels.dtype not in ("int32", "int64", "float64"):
        return None
    elif first == 0 and _is_a_shape(stop):
        size = stop  # after any arithmetic, JAX could not use it as a static length
    else:
        size = pt.maximum(stop.astype("int64") - int(first), 0)
    return pt.constant(int(first), dtype="int64"), size


def _is_a_shape(x: Variable) -> bool:
    if isinstance(op_of(x), Subtensor):
        x = x.owner.inputs[0]
    return isinstance(op_of(x), Shape | Shape_i)


def _compared(labels: Variable, levels: Variable) -> Encoding | None:
    """eq(labels[:, None], arange(k))"""
    source, axes = unshuffled(levels)
    if len(axes) != 1 or axes[0] in varying_axes(labels) or (run := _consecutive(source)) is None:
        return None
    start, size = run
    labels = squeezed(labels)
    if labels.dtype in FLOATS or labels.dtype == "uint64":
        # A cast would truncate 1.5 and wrap 2**64 - 1, so such labels first become -1.
        valid = (labels >= start) & (labels < start + size) & pt.eq(labels, pt.floor(labels))
        labels = pt.switch(valid, pt.switch(valid, labels, 0).astype("int64") - start, -1)
    elif labels.dtype not in (*INTEGERS, "bool"):
        return None
    elif labels.dtype == "bool" or scalar_value(start) != 0:
        labels = labels.astype("int64") - start
    return Encoding(OneHot(labels, size, "eq"), axes[0])
