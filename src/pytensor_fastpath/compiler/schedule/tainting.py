"""Lowers a program together with its taint: which entries depend on an index that is out of range.

Such an index reads the first entry instead, and the kernel raises only if a result is tainted.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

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
from pytensor_fastpath.compiler.ir.program import Instruction
from pytensor_fastpath.compiler.ir.statements import OUT_OF_BOUNDS
from pytensor_fastpath.compiler.schedule import arrays, indexing, reductions
from pytensor_fastpath.compiler.schedule.arrays import Array, elementwise
from pytensor_fastpath.compiler.schedule.lowering import Lowering
from pytensor_fastpath.compiler.schedule.recurrences import Loop


def _absorbs(op: str, x: Expr, taint: Expr) -> Expr:
    """Whether this operand decides the result alone, as -inf does in a sum of log-densities."""
    if op in ("add", "sub") and x.is_float:
        return ~taint & ~(abs(x) < float("inf"))
    if op in ("mul", "and"):
        return ~taint & equal(x, 0)
    return ~taint & x if op == "or" and x.dtype == "bool" else FALSE


def _of_function(name: str, *operands: Expr) -> Expr:
    values, taints = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    if name == "select":
        can_differ = taints[1] | taints[2] | differs(values[1], values[2])
        return select(taints[0], can_differ, select(values[0], taints[1], taints[2]))
    if name == "div":
        return (taints[0] | taints[1]) & ~_absorbs("mul", values[0], taints[0])
    absorbed = combined(Op.OR, map(partial(_absorbs, name), values, taints))
    return combined(Op.OR, taints) & ~absorbed


def _either(*taints: Array) -> Array:
    return elementwise(lambda *flags: combined(Op.OR, flags), "bool", *taints)


def _anywhere(taint: Array, ndim: int = 0) -> Array:
    found = reductions.reduced(taint, Op.OR, range(len(taint.shape)))
    return indexing.reshaped(found, (1,) * ndim)


def _by_rows(taints: Sequence[Array], ndim: int) -> Array:
    """That of some indices, aligned with the entries that they select."""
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
        self.taints: list[Array | None] = []  # None is nowhere tainted

    def is_shared(self, number: int) -> bool:
        return True  # its taint may read it

    def lower(self, instruction: Instruction, *args: Any) -> Any:
        self.taints.append(self._taint(instruction, args))
        if instruction.name == "checked":
            return indexing.clamped(args[0], instruction.option)
        return super().lower(instruction, *args)

    def finish(self, results: Sequence[int]) -> list[Array]:
        deferred = [results[n] for n in self.leniency.deferred]
        for n in results:
            if n not in deferred and (taint := self.taints[n]):
                arrays.require(elementwise(lambda flag: ~flag, "bool", taint), OUT_OF_BOUNDS)
        return [_anywhere(self._of(n)) for n in deferred]

    def _of(self, number: int) -> Array:
        return self.taints[number] or arrays.full(self.formula, self.program[number].shape, FALSE)

    def _taint(self, instruction: Instruction, args: Sequence[Any]) -> Array | None:
        name, numbers, shape, _, option = instruction
        if name == "input":
            pairs = zip(self.leniency.suspects, self.flags, strict=True)
            flags = [indexing.reshaped(flag, (1,) * len(shape)) for n, flag in pairs if n == option]
            return arrays.broadcast(_either(*flags), shape) if flags else None
        if args and isinstance(args[0], Loop):
            return self._in_recurrence(instruction, args[0])
        if name == "checked":
            return _either(indexing.is_out_of_range(args[0], option), self._of(numbers[0]))
        if not any(self.taints[n] for n in numbers):
            return None
        taints = list(map(self._of, numbers))
        match name:
            case "widen" | "require" | "checked_always":
                return taints[0]
            case "map":
                return elementwise(partial(_of_function, option), "bool", *args, *taints)
            case "patch":
                return indexing.patched(taints[0], option[0], taints[1], option[1] and Op.OR, True)
            case "gather":
                taken = indexing.gathered(taints[0], args[1:])
                return _either(taken, _by_rows(taints[1:], len(shape)))
            case "scatter":
                return self._of_scatter(args, taints, option)
            case "reduce":
                absorbs = elementwise(partial(_absorbs, option[0]), "bool", args[0], taints[0])
                found = (reductions.reduced(x, Op.OR, option[1]) for x in (taints[0], absorbs))
                return elementwise(lambda taint, absorbed: taint & ~absorbed, "bool", *found)
            case "product":
                left, right = map(_counted, map(_may_count, args, taints))
                sides = (_counted(taints[0]), right), (left, _counted(taints[1]))
                return _either(*(_is_positive(reductions.product(*side)) for side in sides))
            case "running":
                return reductions.running(taints[0], Op.OR, option[1])
        assert name in ("transpose", "reshape", "broadcast", "slice", "join")
        return super().lower(instruction, *taints)

    def _of_scatter(self, args: Sequence[Array], taints: Sequence[Array], op: str | None) -> Array:
        """A value at a tainted index may have gone anywhere, which only an added zero does not."""
        placed = indexing.scattered(taints[0], args[2:], taints[1], Op.OR if op else None)
        strays = _by_rows(taints[2:], len(args[1].shape))
        if op:
            strays = elementwise(lambda a, b: a & b, "bool", strays, _may_count(args[1], taints[1]))
        return _either(placed, _anywhere(strays, len(placed.shape)))

    def _in_recurrence(self, instruction: Instruction, loop: Loop) -> Array | None:
        taints = list(map(self._of, instruction.args[1:]))
        if instruction.name == "total":
            terms = [(_counted(taint), lambda index: index) for taint in taints]
            return _is_positive(loop.total(instruction.shape, terms))
        taint = self._in_loop(instruction, loop, *taints)
        return None if instruction.name == "end" else taint
