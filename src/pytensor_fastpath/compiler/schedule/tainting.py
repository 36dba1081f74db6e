"""Lowers a program together with its taint: which entries depend on an index that is out of range.

Such an index reads the first entry instead, and the kernel raises only if a result is tainted.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.expressions import (
    FALSE,
    Expr,
    Op,
    cast,
    combined,
    differs,
    equal,
    select,
)
from pytensor_fastpath.compiler.ir.statements import OUT_OF_BOUNDS
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.schedule import arrays, indexing, reductions
from pytensor_fastpath.compiler.schedule.arrays import Array, elementwise
from pytensor_fastpath.compiler.schedule.lowering import Lowering, spans
from pytensor_fastpath.compiler.schedule.recurrences import Loop


def _absorbs(op: str, x: Expr, taint: Expr) -> Expr:
    """Whether this operand decides the result alone, as -inf does in a sum of log-densities."""
    if op in ("add", "sub") and x.is_float:
        return ~taint & ~(abs(x) < float("inf"))
    if op in ("mul", "and"):
        return ~taint & equal(x, 0)
    return ~taint & x if op == "or" and x.dtype == "bool" else FALSE


def _of_function(name: Any, dtype: str, *operands: Expr) -> Expr:
    values, taints = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    if name == "select":
        can_differ = taints[1] | taints[2] | differs(*(cast(x, dtype) for x in values[1:]))
        return select(taints[0], can_differ, select(cast(values[0], "bool"), taints[1], taints[2]))
    if name == "div":
        return (taints[0] | taints[1]) & ~_absorbs("mul", values[0], taints[0])
    absorbed = combined(Op.OR, map(partial(_absorbs, name), values, taints))
    return combined(Op.OR, taints) & ~absorbed


def _either(*taints: Array) -> Array:
    return elementwise(lambda *flags: combined(Op.OR, flags), "bool", *taints)


def _anywhere(taint: Array, ndim: int = 0) -> Array:
    is_tainted = reductions.reduced(taint, Op.OR, range(len(taint.shape)))
    return indexing.reshaped(is_tainted, (1,) * ndim)


def _by_rows(taints: Sequence[Array], ndim: int) -> Array:
    """The taint of some indices, aligned with the entries that they select."""
    taint = _either(*taints)
    return indexing.reshaped(taint, taint.shape + (1,) * (ndim - len(taint.shape)))


def _counted(taint: Array) -> Array:
    return elementwise(partial(cast, dtype="float64"), "float64", taint)


def _is_positive(counts: Array) -> Array:
    return elementwise(lambda n: n > 0, "bool", counts)


def _may_count(x: Array, taint: Array) -> Array:
    return elementwise(lambda value, flag: flag | differs(value, 0), "bool", x, taint)


class Tainting(Lowering):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.taints: dict[Value, Array | None] = {}  # None means that no entry is tainted

    def is_shared(self, x: Value) -> bool:
        return True  # the taint of `x` may read `x`, so never overwrite it

    def lower(self, x: Value, *args: Any) -> Any:
        self.taints[x] = self._taint(x, args)
        if isinstance(x.op, o.CheckIndices) and not x.op.is_strict:
            return indexing.clamped(args[0], x.op.length)
        return super().lower(x, *args)

    def finish(self) -> list[Array]:
        deferred = [self.program.results[n] for n in self.leniency.deferred]
        for x in self.program.results:
            if x not in deferred and (taint := self.taints[x]):
                arrays.require(elementwise(lambda flag: ~flag, "bool", taint), OUT_OF_BOUNDS)
        return [_anywhere(self._of(x)) for x in deferred]

    def _of(self, x: Value) -> Array:
        return self.taints[x] or arrays.full(self.formula, x.shape, FALSE)

    def _taint(self, x: Value, args: Sequence[Any]) -> Array | None:
        op, shape = x.op, x.shape
        if isinstance(op, o.Input):
            pairs = zip(self.leniency.suspects, self.flags, strict=True)
            flags = [_anywhere(flag, len(shape)) for n, flag in pairs if n == op.number]
            return arrays.broadcast(_either(*flags), shape) if flags else None
        if args and isinstance(args[0], Loop):
            return self._in_recurrence(x, args[0])
        if isinstance(op, o.CheckIndices) and not op.is_strict:
            return _either(indexing.is_out_of_range(args[0], op.length), self._of(x.args[0]))
        if isinstance(op, o.LoopStart) or not any(map(self.taints.get, x.args)):
            return None
        taints = list(map(self._of, x.args))
        match op:
            case o.Widen() | o.Require() | o.CheckIndices():
                return taints[0]
            case o.Map(function):
                return elementwise(partial(_of_function, function, x.dtype), "bool", *args, *taints)
            case o.UpdateSlice():
                either = Op.OR if op.combine else None
                return indexing.patched(taints[0], spans(op, x.args[1]), taints[1], either, True)
            case o.Take():
                taken = indexing.gathered(taints[0], args[1:])
                return _either(taken, _by_rows(taints[1:], len(shape)))
            case o.Scatter(combine):
                return self._of_scatter(args, taints, combine)
            case o.Reduce(combine, axes):
                absorbs = elementwise(partial(_absorbs, combine), "bool", args[0], taints[0])
                reduced = (reductions.reduced(a, Op.OR, axes) for a in (taints[0], absorbs))
                return elementwise(lambda taint, absorbed: taint & ~absorbed, "bool", *reduced)
            case o.MatMul():
                left, right = map(_counted, map(_may_count, args, taints))
                sides = (_counted(taints[0]), right), (left, _counted(taints[1]))
                return _either(*(_is_positive(reductions.product(*side)) for side in sides))
            case o.Accumulate(axis=axis):
                return reductions.running(taints[0], Op.OR, axis)
            case o.Invoke():
                return _either(*(_anywhere(t) for t in map(self.taints.get, x.args) if t))
            case o.CallResult():
                return arrays.broadcast(_anywhere(taints[0], len(shape)), shape)
        assert isinstance(op, o.Transpose | o.Reshape | o.Broadcast | o.Slice | o.Concatenate)
        return super().lower(x, *taints)

    def _of_scatter(self, args: Sequence[Array], taints: Sequence[Array], op: str | None) -> Array:
        """A value at a tainted index taints the whole result, unless it is a zero that is added."""
        placed = indexing.scattered(taints[0], args[2:], taints[1], Op.OR if op else None)
        strays = _by_rows(taints[2:], len(args[1].shape))
        if op:
            strays = elementwise(lambda a, b: a & b, "bool", strays, _may_count(args[1], taints[1]))
        return _either(placed, _anywhere(strays, len(placed.shape)))

    def _in_recurrence(self, x: Value, loop: Loop) -> Array | None:
        taints = list(map(self._of, x.args[1:]))
        if isinstance(x.op, o.StepTotal):
            terms = [(_counted(taint), lambda index: index) for taint in taints]
            taint = _is_positive(loop.total(x.shape, terms))
        else:
            taint = self._in_loop(x, loop, *taints)
        if (end := x.args[0]).op == o.LoopEnd(may_stop=True):  # a tainted stop taints every result
            taint = _either(taint, _anywhere(loop.last(self._of(end.args[1])), len(x.shape)))
        return None if isinstance(x.op, o.LoopEnd) else taint
