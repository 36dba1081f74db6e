"""What each operation of the tensor IR means, in arrays whose entries are expressions."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pytensor_fastpath.compiler.ir.elementwise import applied
from pytensor_fastpath.compiler.ir.expressions import (
    FALSE,
    Expr,
    Op,
    as_expr,
    bitcast,
    cast,
    constant,
    load,
)
from pytensor_fastpath.compiler.ir.kernels import BLOCK, Argument
from pytensor_fastpath.compiler.ir.lengths import size_of
from pytensor_fastpath.compiler.ir.program import Program
from pytensor_fastpath.compiler.ir.statements import OUT_OF_BOUNDS, Assign, Error, Point, Status
from pytensor_fastpath.compiler.ir.tensors import Span, Value
from pytensor_fastpath.compiler.schedule import arrays, calls, indexing, reductions
from pytensor_fastpath.compiler.schedule.arrays import Array
from pytensor_fastpath.compiler.schedule.formula import BufferView, Formula, Index
from pytensor_fastpath.compiler.schedule.recurrences import Loop


class ArgumentOrder(NamedTuple):
    """How a kernel reads an argument: as a copy in C order, unless it has an `order`.

    In place, it is dense in that order of its axes, or else its value's integers are the strides.
    """

    number: int
    order: tuple[int, ...] | None = None


class Leniency(NamedTuple):
    """A program with this is lenient, as Numba is: a bad index raises only if it counts.

    A flag says that an array may depend on a bad index. Flags follow the inputs and the results.
    """

    suspects: tuple[int, ...] = ()  # for each flag that comes in, the input that it speaks of
    deferred: tuple[int, ...] = ()  # the results that get a flag, for a later kernel to judge


def number(text: str, dtype: str) -> float | int:
    return text == "True" if dtype == "bool" else float(text) if dtype[0] == "f" else int(text)


def spans(x: Value) -> list[Span]:
    """Of a "slice" or a "patch"."""
    steps, shape = (x.option, x.shape) if x.name == "slice" else (x.option[0], x.args[1].shape)
    return list(map(Span, x.integers, steps, shape))


def _op(name: str | None) -> Op | None:
    return None if name is None else Op(name)


class Lowering:
    def __init__(
        self, program: Program, arguments: Sequence[Argument], leniency: Leniency | None
    ) -> None:
        self.program, self.formula = program, Formula(arguments=list(arguments))
        self.formula.prologue += map(Assign, program.bindings, program.bindings.values())
        self.leniency, self.is_strict = leniency or Leniency(), leniency is None
        self.formula.may_run_twice = not program.has_effects
        self.on_bad_index = Status.BAD_INDEX if leniency else OUT_OF_BOUNDS
        self.uses = Counter([*program.results, *(arg for x in program.values for arg in x.args)])
        self.made: dict[Value, Any] = {}
        flags = arguments[len(arguments) - len(self.leniency.suspects) :]
        self.flags = [arrays.view(self.formula, BufferView(x.buffer, ()), ()) for x in flags]

    def formula_of(self, takes_fortran_order: bool) -> Formula:
        passed = {
            _viewed(x) for call in self.program.values if call.name == "call" for x in call.args
        }
        for x in self.program.values:
            made = self.lower(x, *map(self.made.get, x.args))
            # What a call reads must be in memory, so no other reader should compute it again.
            is_stored = x in passed and x.name != "place" and not made.is_view
            self.made[x] = made.stored(is_c_order=True) if is_stored else made
        for x in self.program.results:
            source = x.args[0] if x.name == "reshape" else x
            place = self.made[source.args[1]] if source.name == "output" else None
            arrays.add_output(self.formula, self.made[x], takes_fortran_order, place)
        for flag in self.finish():
            arrays.add_output(self.formula, flag)
        return self.formula

    def finish(self) -> list[Array]:
        """The flags of the deferred results. A call that could set one goes to `Tainting`."""
        for flag in self.flags:
            arrays.require(arrays.elementwise(lambda x: ~x, "bool", flag), Status.BAD_INDEX)
        return [arrays.full(self.formula, (), FALSE) for _ in self.leniency.deferred]

    def is_shared(self, x: Value) -> bool:
        return self.uses[x] > 1

    def lower(self, x: Value, *args: Any) -> Any:
        if not args and x.name != "loop":
            return self._leaf(x)
        shape, dtype, option, first = x.shape, x.dtype, x.option, next(iter(args), None)
        match x.name:
            case "widen":
                return arrays.derived(
                    args, shape, dtype, lambda i: cast(args[0].at(i), dtype), is_view=True
                )
            case "map":
                return arrays.elementwise(lambda *own: applied(option, own, dtype), dtype, *args)
            case "transpose":
                return indexing.transposed(args[0], option)
            case "reshape":
                return indexing.reshaped(args[0], shape)
            case "broadcast":
                return arrays.broadcast(args[0], shape)
            case "slice":
                return indexing.sliced(args[0], spans(x))
            case "join":
                return indexing.joined(args, option, shape)
            case "patch":
                is_shared = self.is_shared(x.args[0])
                return indexing.patched(args[0], spans(x), args[1], _op(option[1]), is_shared)
            case "checked":
                return indexing.checked(args[0], x.integers[0], self.on_bad_index)
            case "checked_always":
                return indexing.checked(args[0], x.integers[0])
            case "gather":
                return indexing.gathered(args[0], args[1:])
            case "scatter":
                return indexing.scattered(args[0], args[2:], args[1], _op(option))
            case "reduce":
                return reductions.reduced(args[0], Op(option[0]), option[1])
            case "product":
                return reductions.product(*args)
            case "running":
                return reductions.running(args[0], Op(option[0]), option[1])
            case "require":
                arrays.require(args[1], Error(*option))
                return first
            case "call":
                given = [a for a in args if isinstance(a, Array)]
                return calls.invoked(self.formula, load(BLOCK, option), given, args[len(given) :])
            case "output":
                return arrays.view(args[0], BufferView.of(args[1].buffer, shape), shape)
            case "loop":
                return Loop(arrays.innermost(args) if args else self.formula, shape[0])
        return self._in_loop(x, *args)

    def _leaf(self, x: Value) -> Any:
        formula, shape, dtype = self.formula, x.shape, x.dtype
        match x.name:
            case "argument":
                return self._argument(x)
            case "literal":
                return arrays.full(formula, shape, constant(number(x.option, dtype), dtype))
            case "scalar":
                word = load(BLOCK, x.option)
                scalar = cast(bitcast(word, "float64") if dtype[0] == "f" else word, dtype)
                return arrays.full(formula, shape, scalar)
            case "is_strict":
                return arrays.full(formula, shape, constant(self.is_strict, dtype))
            case "integer":
                return arrays.full(formula, shape, as_expr(x.integers[0]))
            case "ramp":
                return Array(formula, shape, dtype, partial(_ramp, *x.integers), is_view=True)
            case "place":
                return calls.place(shape, dtype)
        assert x.name == "held"
        array, start = calls.place(shape, dtype), load(BLOCK, x.option)
        end = start + size_of(shape) * array.dtype.itemsize
        formula.prologue.append(Point(array.buffer, start, (start, end)))
        return arrays.view(formula, BufferView.of(array.buffer, shape), shape)

    def _argument(self, x: Value) -> Array:
        (n, order), given = x.option, self.formula.arguments
        buffer = given[n].buffer
        if order is None:
            given[n] = given[n]._replace(strides=None)
            return arrays.view(self.formula, BufferView.of(buffer, x.shape), x.shape)
        view = (
            BufferView(buffer, x.integers)
            if x.integers
            else BufferView.in_order(buffer, x.shape, order)
        )
        varying = [n for n in order if x.shape[n] != 1 and view.strides[n] != 0]
        if varying != sorted(varying):
            self.formula.orders.setdefault(x.shape, order)
        return arrays.view(self.formula, view, x.shape)

    def _in_loop(self, x: Value, loop: Loop, *args: Array) -> Any:
        match x.name:
            case "row":
                return loop.row(args[0])
            case "carry":
                return loop.carry(args[0])
            case "last":
                return loop.last(args[0])
            case "history":
                return loop.collect(args[0], x.shape[0])
            case "total":
                return loop.total(x.shape, [self._term(term) for term in x.args[1:]])
        assert x.name == "end"
        for state, value in zip(args[::2], args[1::2], strict=True):
            loop.update(state, value)
        if x.option:
            loop.stop_once(args[0])
        return loop

    def _term(self, x: Value) -> tuple[Array, Callable[[Index], Index]]:
        """A term of a sum over the steps, and where its entries go. Zeros are never added."""
        args = [self.made[arg] for arg in x.args]
        if x.name == "scatter" and x.option == "add" and indexing.is_zeros(args[0]):
            return args[1], indexing.placing(args[2:])
        return self.made[x], lambda index: index


def _viewed(x: Value) -> Value:
    """The array that `x` merely views in another way."""
    while x.name in ("transpose", "reshape", "broadcast"):
        x = x.args[0]
    return x


def _ramp(first: Any, *rest: Any) -> Expr:
    *steps, index = rest
    return sum((i * step for i, step in zip(index, steps, strict=True)), as_expr(first))
