"""Finds the Ops that treat rows independently, and where the rows are in each of their inputs."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, Split
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import All, Dot, Max, Min, Sum
from pytensor.tensor.math import Any as AnyTrue
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.special import LogSoftmax, Softmax
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor, Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.blocks import is_arange
from pytensor_fastpath.graphs.patterns import is_whole, scalar_value
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd, WrapLabels


class RowMetadata(enum.Enum):
    LENGTH = enum.auto()  # the number of rows
    ROW_NUMBER = enum.auto()  # `arange` of that number, as in `take_along_axis`


# The axis of an input that holds the rows; None if all rows share the input.
Role = int | RowMetadata | None
IDEMPOTENT = (All, AnyTrue, Max, Min)


class RowReduction(NamedTuple):
    """A node that reduces rows away."""

    roles: list[Role]
    length: int
    # For a sum: the input that a row's weight multiplies, its rank once broadcast, its row axis.
    summand: tuple[int, int, int] | None


def row_roles(node: Apply, axis: int, length: int) -> list[Role] | None:
    """None unless each row of the outputs, along `axis`, comes from that row of the inputs."""
    op, ndim = node.op, node.outputs[0].ndim
    if isinstance(op, Elemwise) or (isinstance(op, Blockwise) and axis < op.batch_ndim(node)):
        return [None if x.type.shape[axis] == 1 else axis for x in node.inputs]
    if isinstance(op, DimShuffle):
        return None if op.new_order[axis] == "x" else [op.new_order[axis]]
    if isinstance(op, (CAReduce, *compat.LOGSUMEXP)):
        return [[a for a in range(node.inputs[0].ndim) if a not in _axes(node)][axis]]
    if isinstance(op, (Softmax, LogSoftmax, CumOp, *compat.SOFTMAX_GRADIENT)):
        return None if axis in _axes(node) else [axis] * len(node.inputs)
    if isinstance(op, Dot) and ndim == 2:
        return [0, None] if axis == 0 else [None, 1]
    if isinstance(op, Gather):
        roles: list[Role] = [None, 0, None, 0]
        return roles[: len(node.inputs)] if axis == op.axis else None
    if isinstance(op, compat.FUSIBLE_GRAPHS):
        return _inner_roles(node, axis, length)
    if isinstance(op, CheckAndRaise | WrapLabels):
        return _first_only(node, axis)
    if isinstance(op, Alloc | SpecifyShape):
        roles = _first_only(node, _aligned(node.inputs[0], axis, ndim))
        roles[1 + axis] = RowMetadata.LENGTH
        size = node.inputs[1 + axis]
        return roles if isinstance(size, Constant) and size.data in (length, None) else None
    if isinstance(op, Join):
        joined, parts = compat.join_parts(node)
        return (
            None if joined in (axis, None) else [axis if x in parts else None for x in node.inputs]
        )
    if isinstance(op, Split):
        split = op.axis if hasattr(op, "axis") else scalar_value(node.inputs[1])
        return None if split is None or split % ndim == axis else _first_only(node, axis)
    if isinstance(op, (Subtensor, *compat.INDEX_READS)):
        return _read_roles(node, axis, length)
    if isinstance(op, IncSubtensor | AdvancedIncSubtensor):
        return _write_roles(node, axis, length)
    return None


def reduction_of(node: Apply) -> RowReduction | None:
    """Takes the longest axis that the node reduces as the rows. An unknown length counts as 0."""
    op = node.op
    if isinstance(op, (Sum, *IDEMPOTENT)):
        [x] = node.inputs
        length, axis = _longest(x.type.shape, _axes(node))
        return RowReduction([axis], length, (0, x.ndim, axis) if isinstance(op, Sum) else None)
    if isinstance(op, Dot) and node.outputs[0].ndim == 2:
        left, right = node.inputs
        summand = (0, 2, 1) if isinstance(left, Constant) else (1, 2, 0)
        return RowReduction([1, 0], left.type.shape[1] or right.type.shape[0] or 0, summand)
    if isinstance(op, ScatterAdd):
        roles: list[Role] = [op.axis, 0, None, 0]
        summand = (0, node.inputs[0].ndim, op.axis)
        return RowReduction(roles[: len(node.inputs)], node.inputs[1].type.shape[0] or 0, summand)
    adds = isinstance(op, AdvancedIncSubtensor) and not (
        op.set_instead_of_inc or op.ignore_duplicates
    )
    if adds and (index := _Index.of(node)) and index.arrays:
        length, axis = _longest(index.array_shape(), range(index.width))
        axis += index.start
        if index.numbered_axis(axis, length) is None:
            ndim = len(index.sources)
            roles = [None, _aligned(node.inputs[1], axis, ndim), *index.roles(axis, length)]
            return RowReduction(roles, length, (1, ndim, axis))
    return None


def _inner_roles(node: Apply, axis: int, length: int) -> list[Role] | None:
    """`row_roles` for an Op with an inner graph, such as `logaddexp` or `logsumexp`'s gradient."""
    graph = node.op.fgraph
    if any(x.type.shape[axis : axis + 1] != (length,) for x in node.outputs):
        return None
    role_of: dict[Variable, Role] = dict.fromkeys(graph.outputs, axis)
    for inner in reversed(graph.toposort()):
        out_role, *conflicts = {role_of[x] for x in inner.outputs if x in role_of}
        roles = (
            row_roles(inner, out_role, length) if isinstance(out_role, int) else [None] * inner.nin
        )
        if conflicts or roles is None:
            return None
        for x, role in zip(inner.inputs, roles, strict=True):
            is_constant_with_rows = role is not None and isinstance(x, Constant)
            if is_constant_with_rows or role_of.setdefault(x, role) != role:
                return None
    return [role_of.get(x) for x in graph.inputs]


def _axes(node: Apply) -> Sequence[int]:
    ndim, axis = node.inputs[0].ndim, node.op.axis
    return range(ndim) if axis is None else [int(a) % ndim for a in np.atleast_1d(axis)]


def _longest(shape: Sequence[int | None], axes: Sequence[int]) -> tuple[int, int]:
    axis = max(axes, key=lambda a: shape[a] or 0, default=None)
    return (0, 0) if axis is None else (shape[axis] or 0, axis)


def _first_only(node: Apply, role: Role) -> list[Role]:
    return [role, *[None] * (len(node.inputs) - 1)]


def _aligned(x: Variable, axis: int, ndim: int) -> int | None:
    """The axis of `x` that broadcasting to `ndim` axes puts at `axis`, unless it is stretched."""
    source_axis = axis - (ndim - x.ndim)
    return None if source_axis < 0 or x.type.shape[source_axis] == 1 else source_axis


class _Index(NamedTuple):
    """An index of slices and numbers, or of slices and integer arrays that stand together."""

    node: Apply
    arrays: dict[int, Variable]  # by the axis that each indexes
    start: int  # the arrays' first axis in the result
    width: int  # the arrays' number of axes
    sources: list[int | None]  # for each axis of the result, the axis that it takes whole

    @classmethod
    def of(cls, node: Apply) -> "_Index | None":
        entries: list[Any] = compat.indices_of(node)
        entries += [slice(None)] * (node.inputs[0].ndim - len(entries))
        arrays = {a: x for a, x in enumerate(entries) if not isinstance(x, slice)}
        sources = [a if is_whole(x) else None for a, x in enumerate(entries) if a not in arrays]
        if isinstance(node.op, Subtensor | IncSubtensor):
            return cls(node, {}, 0, 0, sources)
        if not all("int" in getattr(x.type, "dtype", "") for x in arrays.values()):
            return None
        if not arrays or max(arrays) - min(arrays) >= len(arrays):
            return None
        start, width = min(arrays), max(getattr(x.type, "ndim", 0) for x in arrays.values())
        sources[start:start] = [None] * width
        return cls(node, arrays, start, width, sources) if width else None

    def array_shape(self) -> list[int]:
        shapes = [x.type.shape[::-1] for x in self.arrays.values()]
        return [max(s[a] or 0 for s in shapes if a < len(s)) for a in range(self.width)][::-1]

    def spans(self, axis: int) -> bool:
        """Whether this axis of the result comes from the index arrays."""
        return self.start <= axis < self.start + self.width

    def numbered_axis(self, axis: int, length: int) -> int | None:
        """The axis whose index just counts the rows along `axis` of the result."""
        for place, x in self.arrays.items():
            is_along = _aligned(x, axis - self.start, self.width) is not None
            is_once = list(self.arrays.values()).count(x) == 1
            fits = is_along and is_once and self.node.inputs[0].type.shape[place] == length
            if fits and isinstance(x, Constant) and is_arange(x.data, length):
                return place
        return None

    def roles(self, axis: int, length: int) -> list[Role]:
        """The roles of the index inputs, for rows along an axis that the arrays span."""
        numbered = self.numbered_axis(axis, length)
        roles: dict[Variable, Role] = {
            x: _aligned(x, axis - self.start, self.width) for x in self.arrays.values()
        }
        if numbered is not None:
            roles[self.arrays[numbered]] = RowMetadata.ROW_NUMBER
        first = 2 if isinstance(self.node.op, compat.INDEX_WRITES) else 1
        return [roles.get(x) for x in self.node.inputs[first:]]


def _read_roles(node: Apply, axis: int, length: int) -> list[Role] | None:
    if (index := _Index.of(node)) is None:
        return None
    if index.spans(axis):
        return [index.numbered_axis(axis, length), *index.roles(axis, length)]
    return None if index.sources[axis] is None else _first_only(node, index.sources[axis])


def _write_roles(node: Apply, axis: int, length: int) -> list[Role] | None:
    if (index := _Index.of(node)) is None:
        return None
    for place, source in enumerate(index.sources):
        value = _aligned(node.inputs[1], place, len(index.sources))
        if source == axis:
            return [axis, value, *[None] * (len(node.inputs) - 2)]
        if index.spans(place) and index.numbered_axis(place, length) == axis:
            return [axis, value, *index.roles(place, length)]
    return None
