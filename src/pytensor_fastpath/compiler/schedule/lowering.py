"""What each instruction means, in the loop compiler's arrays."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pytensor_fastpath.compiler.ir.expressions import FALSE, Expr, Op, apply, cast, constant, select
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.program import Instruction, Leniency, Program
from pytensor_fastpath.compiler.ir.statements import OUT_OF_BOUNDS, Declining, Error, Version
from pytensor_fastpath.compiler.schedule import arrays, indexing, reductions
from pytensor_fastpath.compiler.schedule.arrays import Array
from pytensor_fastpath.compiler.schedule.formula import Formula, Index
from pytensor_fastpath.compiler.schedule.recurrences import Loop

# A kernel reports the order of its results in the bits of one signed word.
_ORDER_BITS = 63


def number(text: str, dtype: str) -> float | int:
    return text == "True" if dtype == "bool" else float(text) if dtype[0] == "f" else int(text)


def _function(name: str, dtype: str) -> Callable[..., Expr]:
    if name in table.FUNCTIONS:
        return partial(table.call, name)
    return {"cast": partial(cast, dtype=dtype), "select": select}.get(name) or partial(
        apply, Op(name)
    )  # type: ignore[return-value]


def _op(name: str | None) -> Op | None:
    return None if name is None else Op(name)


class Lowering:
    def __init__(self, program: Program, leniency: Leniency | None, version: Version) -> None:
        self.program, self.version, self.formula = program, version, Formula()
        self.leniency = leniency or Leniency()
        self.on_bad_index = Declining.BAD_INDEX if leniency else OUT_OF_BOUNDS
        self.uses = Counter(n for instruction in program for n in instruction.args)
        self.made: list[Any] = []
        self.inputs = [self._argument(x) for x in program if x.name == "input"]
        self.flags = [arrays.add_input(self.formula, (), "bool") for _ in self.leniency.suspects]

    def _argument(self, x: Instruction) -> Array:
        given = {axis: stride for n, axis, stride in self.version.strides if n == x.option}
        strides = tuple(given.get(axis, 0) for axis in range(len(x.shape))) if given else None
        return arrays.add_input(self.formula, x.shape, x.dtype, strides)

    def formula_of(self, results: Sequence[int]) -> Formula:
        self.uses.update(results)
        for instruction in self.program:
            self.made.append(self.lower(instruction, *(self.made[n] for n in instruction.args)))
        for n, x in enumerate([*(self.made[n] for n in results), *self.finish(results)]):
            arrays.add_output(self.formula, x, self.version.may_reorder_results and n < _ORDER_BITS)
        return self.formula

    def finish(self, results: Sequence[int]) -> list[Array]:
        """The flags of the deferred results. A call that could set one goes to `Tainting`."""
        for flag in self.flags:
            arrays.require(arrays.elementwise(lambda x: ~x, "bool", flag), Declining.BAD_INDEX)
        return [arrays.full(self.formula, (), FALSE) for _ in self.leniency.deferred]

    def is_shared(self, number: int) -> bool:
        return self.uses[number] > 1

    def lower(self, instruction: Instruction, *args: Any) -> Any:
        name, numbers, shape, dtype, option = instruction
        x: Any = args[0] if args else None
        match name:
            case "input":
                return self.inputs[option]
            case "constant":
                return arrays.full(self.formula, shape, constant(number(option, dtype), dtype))
            case "ramp":
                return Array(self.formula, shape, dtype, partial(_ramp, *option), is_view=True)
            case "widen":
                return arrays.derived(
                    args, shape, dtype, lambda i: cast(x.at(i), dtype), is_view=True
                )
            case "map":
                return arrays.elementwise(_function(option, dtype), dtype, *args)
            case "transpose":
                return indexing.transposed(x, option)
            case "reshape":
                return indexing.reshaped(x, shape)
            case "broadcast":
                return arrays.broadcast(x, shape)
            case "slice":
                return indexing.sliced(x, option)
            case "join":
                return indexing.joined(args, option)
            case "patch":
                return indexing.patched(
                    x, option[0], args[1], _op(option[1]), self.is_shared(numbers[0])
                )
            case "checked":
                return indexing.checked(x, option, self.on_bad_index)
            case "checked_always":
                return indexing.checked(x, option)
            case "gather":
                return indexing.gathered(x, args[1:])
            case "scatter":
                return indexing.scattered(x, args[2:], args[1], _op(option))
            case "reduce":
                return reductions.reduced(x, Op(option[0]), option[1])
            case "product":
                return reductions.product(*args)
            case "running":
                return reductions.running(x, Op(option[0]), option[1])
            case "require":
                arrays.require(args[1], Error(*option))
                return x
            case "loop":
                return Loop(self.formula, option)
        return self._in_loop(instruction, *args)

    def _in_loop(self, instruction: Instruction, loop: Loop, *args: Array) -> Any:
        match instruction.name:
            case "row":
                return loop.row(args[0])
            case "carry":
                return loop.carry(args[0])
            case "last":
                return loop.last(args[0])
            case "history":
                return loop.collect(args[0], instruction.shape[0])
            case "total":
                return loop.total(instruction.shape, [self._term(n) for n in instruction.args[1:]])
        assert instruction.name == "end"
        for state, value in zip(args[::2], args[1::2], strict=True):
            loop.update(state, value)
        return loop

    def _term(self, n: int) -> tuple[Array, Callable[[Index], Index]]:
        """A term of a sum over the steps, and where its entries go. Zeros are never added."""
        name, args, _, _, option = self.program[n]
        if name == "scatter" and option == "add" and indexing.is_zeros(self.made[args[0]]):
            return self.made[args[1]], indexing.placing([self.made[k] for k in args[2:]])
        return self.made[n], lambda index: index


def _ramp(first: int, steps: Sequence[int], index: Index) -> Expr:
    return sum((i * step for i, step in zip(index, steps, strict=True)), constant(first))
