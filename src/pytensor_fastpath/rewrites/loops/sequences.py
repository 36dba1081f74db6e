"""Sees through the slices, flips and fills that `scan` and its gradient put around a sequence."""

from typing import Any, NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Alloc, ARange, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import (
    REVERSED,
    is_zeros,
    op_of,
    operands_of,
    scalar_op_of,
    scalar_value,
    shape_of,
    static_slice,
)
from pytensor_fastpath.graphs.walks import Walk, each, walked


class Count(NamedTuple):
    """A whole number, as an unknown plus a known part. Equal counts are equal at run time."""

    unknown: Any  # None, a scalar, or an array that stands for its length
    known: int

    def plus(self, more: int) -> "Count":
        return Count(self.unknown, self.known + more)

    def variable(self) -> Variable:
        if self.unknown is None:
            return pt.constant(self.known, dtype="int64")
        unknown = self.unknown.shape[0] if self.unknown.ndim else self.unknown
        return unknown + self.known if self.known else unknown


def first_index(x: Variable) -> Any:
    """The index of a node that reads or writes along the first axis alone, or else None."""
    if not isinstance(op_of(x), Subtensor | IncSubtensor):
        return None
    index = compat.indices_of(x.owner)
    return index[0] if len(index) == 1 else None


def measured(n: Any) -> tuple[Variable, int] | None:
    """The array and the axis of which the scalar `n` is the length, if it is written as one."""
    if isinstance(op := op_of(n), Shape_i):
        return n.owner.inputs[0], op.i
    if isinstance(op, Subtensor | DimShuffle) and isinstance(op_of(n.owner.inputs[0]), Shape):
        index = first_index(n) if isinstance(op, Subtensor) else 0
        if isinstance(index, Variable | int) and (axis := scalar_value(index)) is not None:
            return n.owner.inputs[0].owner.inputs[0], axis
    return None


class Counter:
    """Works out lengths, and remembers vectorised scans' outputs for their gradients' scans."""

    def __init__(self) -> None:
        self.stacks: dict[Variable, Count] = {}
        # For each such output: the graph of one row, and the sequences whose rows it reads.
        self.recipes: dict[Variable, tuple[Variable, dict[Variable, Variable]]] = {}
        self._counts: dict[Any, Count] = {}

    def count(self, n: Any) -> Count:
        return walked(self._count, n, known=self._counts)

    def _count(self, n: Any) -> Walk[Count]:
        if (known := scalar_value(n)) is not None:
            return Count(None, int(known))
        op, inputs = op_of(n), n.owner.inputs if n.owner else []
        if isinstance(op, ScalarFromTensor):
            return (yield (inputs[0],))
        if (source := measured(n)) and source[1] == 0:
            return self.length(source[0])
        if isinstance(scalar_op_of(n), ps.Minimum | ps.Sub):
            a, b = yield from each(inputs)
            if isinstance(scalar_op_of(n), ps.Sub) and b.unknown is None:
                return a.plus(-b.known)
            if isinstance(scalar_op_of(n), ps.Minimum) and a.unknown is b.unknown:
                return min(a, b, key=lambda side: side.known)
        return Count(n, 0)

    def length(self, x: Variable) -> Count:
        if x.type.shape[0] is not None:
            return Count(None, x.type.shape[0])
        if x in self.stacks:
            return self.stacks[x]
        if isinstance(op_of(x), ARange) and all("int" in n.dtype for n in x.owner.inputs):
            bounds = list(map(self.count, x.owner.inputs))
            if all(n.unknown is None for n in bounds) and bounds[2].known:
                return Count(None, len(range(*(n.known for n in bounds))))
        if (source := self._same_rows(x)) is not None:
            return self.length(source[0])
        index = first_index(x) if isinstance(op_of(x), Subtensor) else None
        if isinstance(index, slice) and index.start is index.step is None:
            stop = self.count(index.stop)
            if isinstance(stop.unknown, Variable) and isinstance(
                scalar_op_of(stop.unknown), ps.Minimum
            ):
                return (
                    stop
                    if self._is_at_most(stop.unknown, self.length(x.owner.inputs[0]))
                    else Count(x, 0)
                )
        return Count(x, 0)

    def _is_at_most(self, n: Variable, bound: Count) -> bool:
        """Whether `n` is the least of some lengths, of which `bound` is one."""
        counts = list(map(self.count, operands_of(n, ps.Minimum)))
        are_lengths = all(c.known >= 0 and (c.unknown is None or c.unknown.ndim) for c in counts)
        return are_lengths and bound in counts

    def _same_rows(self, x: Variable) -> tuple[Variable, bool] | None:
        """If `x` is all the rows of another array: that array, and whether they are reversed."""
        index = first_index(x) if isinstance(op_of(x), Subtensor) else None
        if not isinstance(index, slice):
            return None
        source = x.owner.inputs[0]
        if static_slice(index) == REVERSED:
            return source, True
        if not (index.start is None or scalar_value(index.start) == 0) or index.step is not None:
            return None
        whole = index.stop is None or self.count(index.stop) == self.length(source)
        return (source, False) if whole else None

    def rows(self, x: Variable) -> tuple[Variable, bool]:
        """The array of which `x` views all rows, and whether it views them reversed."""
        flipped = False
        while (source := self._same_rows(x)) is not None:
            x, flipped = source[0], flipped ^ source[1]
        return x, flipped


def repeated_row(x: Variable) -> Variable | None:
    """The row that a sequence repeats, as the gradient of a sum over the steps does."""
    row = walked(_broadcast_row, x)
    if row is None or row.type.broadcastable == x.type.broadcastable[1:]:
        return row
    return pt.broadcast_to(row, x.shape[1:])


def _broadcast_row(x: Variable) -> Walk[Variable | None]:
    op, inputs = op_of(x), x.owner.inputs if x.owner else []
    if isinstance(op, SpecifyShape) or (
        isinstance(op, Subtensor) and isinstance(first_index(x), slice)
    ):
        return (yield (inputs[0],))
    if isinstance(op, Alloc):
        return (yield (pt.atleast_Nd(inputs[0], n=x.ndim),))
    if x.type.shape[0] == 1:
        return x.squeeze(0)
    if isinstance(op, DimShuffle) and op.new_order[0] == 0:
        row = yield (inputs[0],)
        order = [axis if axis == "x" else axis - 1 for axis in op.new_order[1:]]
        return None if row is None else row.dimshuffle(order)
    if isinstance(scalar_op_of(x), ps.Second):
        return (yield (inputs[1],))
    if isinstance(op, Elemwise) and len(x.owner.outputs) == 1:
        rows = yield from each(inputs)
        return None if any(row is None for row in rows) else op(*rows)
    return None


def only_last_row(x: Variable) -> Variable | None:
    """The last row of an array whose others are zeros, as the gradient of `x[-1]` is."""
    return walked(_last_row, x)


def _last_row(x: Variable) -> Walk[Variable | None]:
    if is_zeros(x):
        return pt.zeros(shape_of(x)[1:], x.dtype)
    if isinstance(scalar_op_of(x), ps.Add):
        rows = yield from each(x.owner.inputs)
        return None if any(row is None for row in rows) else pt.add(*rows)
    if not isinstance(op_of(x), IncSubtensor) or not is_zeros(x.owner.inputs[0]):
        return None
    (index, *rest), values = compat.indices_of(x.owner), x.owner.inputs[1]
    if isinstance(index, slice):
        is_tail = static_slice(index) == slice(1, None) and values.ndim == x.ndim and not rest
        return (yield (values,)) if is_tail else None
    if scalar_value(index) != -1:
        return None
    zeros = pt.zeros(shape_of(x)[1:], x.dtype)
    return zeros[tuple(rest)].inc(values) if rest else (zeros + values).astype(x.dtype)


def first_row(buffer: Variable) -> Variable:
    """The initial state in a scan's buffer, which `scan` writes into an empty array."""
    if isinstance(op_of(buffer), IncSubtensor) and op_of(buffer).set_instead_of_inc:
        index, values = first_index(buffer), buffer.owner.inputs[1]
        if (
            isinstance(index, slice)
            and index.start is index.step is None
            and values.type.shape[:1] == (1,)
        ):
            same = values.type.broadcastable[1:] == buffer.type.broadcastable[1:]
            if values.ndim == buffer.ndim and same and values.dtype == buffer.dtype:
                return values.squeeze(0)
    if isinstance(op_of(buffer), Alloc) and (row := repeated_row(buffer)) is not None:
        return row
    return buffer[0]
