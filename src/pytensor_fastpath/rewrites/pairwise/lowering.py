"""A formula over pairs as a nest of the tiled schedule, with the checks of its inputs."""

from collections.abc import Sequence
from functools import cached_property

from pytensor_fastpath.compiler.ir import expressions as ir
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.elementwise import applied
from pytensor_fastpath.compiler.ir.expressions import INDEX, Buffer, Expr, Op, cast, constant, load
from pytensor_fastpath.compiler.ir.kernels import Kernel, Result, argument
from pytensor_fastpath.compiler.ir.statements import Builder, Error
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.schedule.tiled import schedule
from pytensor_fastpath.compiler.schedule.tiled.nest import (
    COLUMN,
    INNER,
    ROW,
    Limits,
    Nest,
    Output,
    reduced,
)
from pytensor_fastpath.rewrites.pairwise import algebra, costs
from pytensor_fastpath.rewrites.pairwise.layout import MISMATCH, NO_PAIRS, Layout
from pytensor_fastpath.rewrites.pairwise.values import PACKED, RUNS, Leaf, PairValue, Target

_AXES = {"i": ROW, "j": COLUMN, "k": INNER}
_REDUCTIONS = {"sum": Op.ADD, "max": Op.MAXIMUM, "min": Op.MINIMUM}


def limits() -> Limits:
    return Limits(costs.UNROLLED_FEATURES, costs.FEW_ROWS, costs.LONG_ROW)


def lower(layout: Layout, dtypes: Sequence[str], packed: int | None, machine: Machine) -> Kernel:
    """The node's kernel. `dtypes` are the inputs', and `packed` is a packed output's length."""
    lowering = _Lowering(layout, dtypes)
    lowering.check_lengths()
    nest = lowering.nest(packed)
    schedule.emit(lowering.code, nest, machine)
    return Kernel(lowering.arguments, [o.result for o in nest.outputs], lowering.code.body)


class _Lowering:
    def __init__(self, layout: Layout, dtypes: Sequence[str]) -> None:
        self.layout, self.code = layout, Builder()
        self.arguments = [
            argument(f"x{n}", dtype, len(shape), is_strided=True)
            for n, (dtype, shape) in enumerate(zip(dtypes, layout.shapes, strict=True))
        ]
        self.shapes = [
            [
                passed if n is None else constant(int(n))
                for passed, n in zip(x.lengths, shape, strict=True)
            ]
            for x, shape in zip(self.arguments, layout.shapes, strict=True)
        ]
        self.rows, self.columns = self._length("i"), self._length("j")
        for n, axes in enumerate(layout.axes):
            # Matrices, and the columns' features unless rows are long, are copied tile by tile.
            last_length = self.shapes[n][-1] if self.shapes[n] else constant(1)
            long = limits().has_long_rows(self.rows, self.columns, last_length)
            if axes != "ij" and (axes != "jk" or long is not ir.FALSE):
                self.arguments[n] = self.arguments[n]._replace(strides=None)
        self.values: dict[PairValue, Expr] = {}

    def _length(self, axis: str, summand: PairValue | None = None) -> Expr:
        return self.layout.length(self.shapes, axis, summand)

    def _require(self, condition: Expr, message: str) -> None:
        self.code.require(condition, Error(ValueError, message))

    def check_lengths(self) -> None:
        for message, places in self.layout.agreements():
            for n, axis in places:
                expected = self.shapes[places[0][0]][places[0][1]]
                self._require(ir.equal(self.arguments[n].lengths[axis], expected), message)
        for n, axis in self.layout.non_empty():
            self._require(self.shapes[n][axis] > 0, NO_PAIRS)

    def _run(self, row: Expr) -> tuple[Expr, Expr]:
        first, end = (cast(load(self.arguments[-1].buffer, 2 * row + n), INDEX) for n in range(2))
        return first, end

    @cached_property
    def _starts(self) -> Buffer:
        """Where each row's run starts in a packed vector."""
        code, mismatch = self.code, MISMATCH.format("pairs")
        self._require(ir.equal(self.arguments[-1].lengths[0], self.rows), MISMATCH.format("rows"))
        starts, total = code.allocate("starts", INDEX, self.rows), code.variable("pairs", 0)
        with code.loop("row", 0, self.rows) as row:
            first, end = self._run(row)
            code.store(starts, row, total)
            code.assign(total, total + (end - first))
        for x, axes in zip(self.arguments, self.layout.axes, strict=True):
            if axes == PACKED:
                self._require(ir.equal(x.lengths[0], total), mismatch)
        return starts

    def _offset(self, axes: str, lengths: Sequence[Expr]) -> Expr:
        if axes == PACKED:
            return load(self._starts, ROW) - self._run(ROW)[0] + COLUMN
        offset = constant(0)
        for axis, length in zip(axes, lengths, strict=True):
            offset = offset * length + _AXES[axis]
        return offset

    def _entry(self, n: int, axes: str) -> Expr:
        buffer, _, strides = self.arguments[n]
        if strides is None:
            return load(buffer, self._offset(axes, self.shapes[n]))
        return load(buffer, sum(_AXES[a] * step for a, step in zip(axes, strides, strict=True)))

    def _value(self, term: PairValue) -> Expr:
        dtype, args = self.layout.dtype, [self.values[arg] for arg in term.args]
        match term.op:
            case o.Literal():
                return constant(term.value, dtype)
            case o.Ramp():
                return cast(_AXES[min(term.axes)], dtype)
            case o.Placeholder(Leaf(number, axes)):
                return cast(self._entry(number, axes), dtype)
            case o.Reduce(combine):
                return reduced(Op(combine), args[0], self._length("k", term.args[0]))
        assert isinstance(term.op, o.Map)
        return applied(term.op.function, args, "bool" if term.dtype == "bool" else dtype)

    def _output(self, target: Target, packed: int | None) -> Output:
        lengths = [
            constant(packed) if axis == PACKED else self._length(axis, target.term)
            for axis in target.kept
        ]
        return Output(
            Result(Buffer("out", target.dtype), tuple(lengths)),
            self._offset(target.kept, lengths),
            self.values[target.term],
            None if target.is_stored else _REDUCTIONS[target.reduction],
            lengths[-1] if "k" in target.kept else None,
        )

    def nest(self, packed: int | None) -> Nest:
        layout, values = self.layout, self.values
        for term in layout.terms:
            values[term] = self._value(term)
        outputs = [self._output(target, packed) for target in layout.targets]
        arrays = [*zip(self.arguments, layout.axes, strict=True)]
        buffers = [x.buffer for x, axes in arrays if axes == PACKED]
        kept = zip(outputs, layout.targets, strict=True)
        buffers += [output.result.buffer for output, target in kept if target.kept == PACKED]
        guards = {
            values[term]: [self._condition(g) for g in masks if g is not algebra.OFF_DIAGONAL]
            for term, masks in algebra.guards([target.term for target in layout.targets]).items()
        }
        return Nest(
            self.rows,
            self.columns,
            outputs,
            limits(),
            dict.fromkeys(buffers, self._run(ROW)) if RUNS in layout.axes else {},
            lambda value: guards.get(value, ()),
            all(
                target.kept == "ij" and algebra.is_symmetric(layout.by_variable(target.term))
                for target in layout.targets
            ),
        )

    def _condition(self, guard: PairValue) -> Expr:
        """The guard's expression. A guard is a term of the formula, or the negation of one."""
        return self.values[guard] if guard in self.values else self._value(guard)
