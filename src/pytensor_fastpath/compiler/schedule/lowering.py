"""Turns each operation of the tensor IR into an array whose entries are expressions."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.elementwise import applied
from pytensor_fastpath.compiler.ir.expressions import (
    FALSE,
    TRUE,
    Expr,
    Op,
    as_expr,
    bitcast,
    cast,
    constant,
    load,
)
from pytensor_fastpath.compiler.ir.kernels import BLOCK, Argument
from pytensor_fastpath.compiler.ir.lengths import Shape, size_of
from pytensor_fastpath.compiler.ir.program import Program
from pytensor_fastpath.compiler.ir.statements import OUT_OF_BOUNDS, Assign, Error, Point, Status
from pytensor_fastpath.compiler.ir.tensors import Span, Value
from pytensor_fastpath.compiler.schedule import arrays, calls, indexing, reductions
from pytensor_fastpath.compiler.schedule.arrays import Array
from pytensor_fastpath.compiler.schedule.formula import BufferView, Formula, Index
from pytensor_fastpath.compiler.schedule.recurrences import Loop


class Leniency(NamedTuple):
    """Makes a program lenient, as Numba is: a bad index raises only if it can change a result.

    A flag says that an array may depend on a bad index. Flags follow the inputs and the results.
    """

    suspects: tuple[int, ...] = ()  # for each flag that comes in, the number of its input
    deferred: tuple[int, ...] = ()  # the results that get a flag, for a later kernel to judge


def spans(op: o.Slice | o.UpdateSlice, part: Value) -> list[Span]:
    return list(map(Span, op.starts, op.steps, part.shape))


def _op(name: str | None) -> Op | None:
    return None if name is None else Op(name)


class Lowering:
    def __init__(
        self, program: Program, arguments: Sequence[Argument], leniency: Leniency | None
    ) -> None:
        self.program, self.formula = program, Formula(arguments=list(arguments))
        self.formula.prologue += map(Assign, program.bindings, program.bindings.values())
        self.leniency, self.is_strict = leniency or Leniency(), leniency is None
        self.formula.may_run_twice = not (program.has_effects or program.calls_foreign_code)
        self.on_bad_index = Status.BAD_INDEX if leniency else OUT_OF_BOUNDS
        self.uses = Counter([*program.results, *(arg for x in program.values for arg in x.args)])
        self.made: dict[Value, Any] = {}
        flags = arguments[len(arguments) - len(self.leniency.suspects) :]
        self.flags = [arrays.view(self.formula, BufferView(x.buffer, ()), ()) for x in flags]

    def formula_of(self, takes_fortran_order: bool) -> Formula:
        invocations = (x for x in self.program.values if isinstance(x.op, o.Invoke))
        passed = {o.viewed(x) for call in invocations for x in call.args}
        for x in self.program.values:
            made = self.lower(x, *map(self.made.get, x.args))
            # What a call reads must be in memory, so no other reader should compute it again.
            is_stored = x in passed and isinstance(made, Array) and not made.is_view
            self.made[x] = made.stored(is_c_order=True) if is_stored else made
        for x in self.program.results:
            source = x.args[0] if isinstance(x.op, o.Reshape) else x
            place = self.made[source.args[1]] if isinstance(source.op, o.CallResult) else None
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
        """An `Array`, unless the value is a call, the memory for its result, or a loop."""
        if not args and not isinstance(x.op, o.LoopStart):
            return self._leaf(x)
        shape, dtype = x.shape, x.dtype
        match x.op:
            case o.Widen():
                return arrays.derived(
                    args, shape, dtype, lambda i: cast(args[0].at(i), dtype), is_view=True
                )
            case o.InRuns(length):
                return indexing.in_runs(args[0], length)
            case o.InColumns(axis, along):
                return indexing.in_columns(args[0], args[1:], axis, along)
            case o.Map(function):
                return arrays.elementwise(lambda *xs: applied(function, xs, dtype), dtype, *args)
            case o.Transpose(order):
                return indexing.transposed(args[0], order)
            case o.Reshape():
                return indexing.reshaped(args[0], shape)
            case o.Broadcast():
                return arrays.broadcast(args[0], shape)
            case o.Slice():
                return indexing.sliced(args[0], spans(x.op, x))
            case o.Concatenate(axis):
                return indexing.joined(args, axis, shape)
            case o.UpdateSlice(combine=combine):
                part, is_shared = spans(x.op, x.args[1]), self.is_shared(x.args[0])
                return indexing.patched(args[0], part, args[1], _op(combine), is_shared)
            case o.CheckIndices(length, is_strict):
                failure = OUT_OF_BOUNDS if is_strict else self.on_bad_index
                return indexing.checked(args[0], length, failure)
            case o.Take():
                return indexing.gathered(args[0], args[1:])
            case o.Scatter(combine):
                return indexing.scattered(args[0], args[2:], args[1], _op(combine))
            case o.Reduce(combine, axes):
                return reductions.reduced(args[0], Op(combine), axes)
            case o.MatMul():
                return reductions.product(*args)
            case o.Accumulate(combine, axis):
                return reductions.running(args[0], Op(combine), axis)
            case o.Require(error, message):
                arrays.require(args[1], Error(error, message))
                return args[0]
            case o.Invoke(slot):
                inputs = [a for a in args if isinstance(a, Array)]
                return calls.invoked(self.formula, load(BLOCK, slot), inputs, args[len(inputs) :])
            case o.CallResult():
                return arrays.view(args[0], BufferView.of(args[1].buffer, shape), shape)
            case o.LoopStart(is_conditional):
                outer = arrays.innermost(args) if args else self.formula
                return Loop(outer, shape[0], args[0].first if is_conditional else TRUE)
        return self._in_loop(x, *args)

    def _leaf(self, x: Value) -> Any:
        formula, shape, dtype = self.formula, x.shape, x.dtype
        match x.op:
            case o.Input():
                return self._argument(x.op, shape)
            case o.Literal():
                return arrays.full(formula, shape, constant(x.op.number(dtype), dtype))
            case o.BlockScalar(slot):
                word = load(BLOCK, slot)
                scalar = cast(bitcast(word, "float64") if dtype[0] == "f" else word, dtype)
                return arrays.full(formula, shape, scalar)
            case o.IsStrict():
                return arrays.full(formula, shape, constant(self.is_strict, dtype))
            case o.Ramp():
                return Array(formula, shape, dtype, partial(_ramp_at, x.op), is_view=True)
            case o.ResultMemory():
                return calls.place(shape, dtype)
        assert isinstance(x.op, o.BlockArray)
        array, start = calls.place(shape, dtype), load(BLOCK, x.op.slot)
        end = start + size_of(shape) * array.dtype.itemsize
        formula.prologue.append(Point(array.buffer, start, (start, end)))
        return arrays.view(formula, BufferView.of(array.buffer, shape), shape)

    def _argument(self, op: o.Input, shape: Shape) -> Array:
        arguments = self.formula.arguments
        buffer = arguments[op.number].buffer
        if op.order is None:
            arguments[op.number] = arguments[op.number]._replace(strides=None)
            return arrays.view(self.formula, BufferView.of(buffer, shape), shape)
        dense = BufferView.in_order(buffer, shape, op.order)
        view = BufferView(buffer, op.strides) if op.strides else dense
        varying = [n for n in op.order if shape[n] != 1 and view.strides[n] != 0]
        if varying != sorted(varying):
            self.formula.orders.setdefault(shape, op.order)
        return arrays.view(self.formula, view, shape)

    def _in_loop(self, x: Value, loop: Loop, *args: Array) -> Any:
        match x.op:
            case o.InLoop():
                return loop.enter(args[0])
            case o.LoopRow():
                return loop.row(args[0])
            case o.LoopState():
                return loop.carry(args[0])
            case o.LastState():
                return loop.last(args[0])
            case o.History():
                return loop.collect(args[0], x.shape[0])
            case o.StepTotal():
                return loop.total(x.shape, [self._term(term) for term in x.args[1:]])
        assert isinstance(x.op, o.LoopEnd)
        for state, value in zip(args[::2], args[1::2], strict=True):
            loop.update(state, value)
        if x.op.may_stop:
            loop.stop_once(args[0])
        return loop

    def _term(self, x: Value) -> tuple[Array, Callable[[Index], Index]]:
        """A term of a sum over the steps, and where its entries go. Zeros are never added."""
        args = [self.made[arg] for arg in x.args]
        if x.op == o.Scatter("add") and indexing.is_zeros(args[0]):
            return args[1], indexing.placing(args[2:])
        return self.made[x], lambda index: index


def _ramp_at(op: o.Ramp, index: Index) -> Expr:
    return sum((i * step for i, step in zip(index, op.steps, strict=True)), as_expr(op.first))
