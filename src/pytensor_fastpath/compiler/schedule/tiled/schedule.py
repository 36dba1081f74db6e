"""The outer loops of a nest: over the parts for threads, blocks of columns, and tiles."""

from dataclasses import replace
from math import prod

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    Expr,
    Op,
    as_expr,
    constant,
    identity,
    maximum,
    minimum,
)
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.statements import Builder, CheckSignals
from pytensor_fastpath.compiler.schedule import parallel
from pytensor_fastpath.compiler.schedule.interrupts import WORK_BETWEEN_SIGNALS
from pytensor_fastpath.compiler.schedule.lanes import Write, fill, rounded_up
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.schedule.tiled import parts, stages
from pytensor_fastpath.compiler.schedule.tiled.nest import (
    COLUMN,
    MAX_LANES,
    ROW,
    Nest,
    Output,
    is_operand,
)
from pytensor_fastpath.compiler.schedule.tiled.tile import (
    CHUNK,
    COUNT,
    FIRST,
    HEIGHT,
    ROWS,
    TOP,
    Tile,
)

# The most columns in a block. All tiles then stay in the first-level cache,
_WIDEST, _WIDEST_TO_MIRROR = 256, 64
# and a block is narrower if its panels would take more than this of the second level.
_PANEL_BYTES = 2**18
# A narrower block would spend its time adding up the lanes of its rows' sums.
_NARROWEST, _NARROWEST_FOR_ROW_SUMS = 32, 128


def emit(code: Builder, nest: Nest, machine: Machine) -> None:
    """Fills the results of the nest's outputs."""
    if _is_short_of_registers(nest, machine):
        nest = replace(nest, limits=nest.limits._replace(unrolled=0))
    _Schedule(code, nest, machine).emit()


def _is_short_of_registers(nest: Nest, machine: Machine) -> bool:
    """A maths function needs 16 registers, so with no more an unrolled inner axis would spill.

    If the function is within a reduction, the axis stays unrolled: a loop might round differently.
    """
    calls = [x for x in nest.parts if x.op is Op.CALL]
    return machine.registers <= 16 and bool(calls) and nest.inner_lengths.keys().isdisjoint(calls)


def _size(output: Output) -> Expr:
    return as_expr(prod(output.result.lengths))


class _Schedule:
    def __init__(self, code: Builder, nest: Nest, machine: Machine) -> None:
        self.code, self.nest, self.machine = code, nest, machine
        floats = {x.dtype for x in nest.parts if x.is_float and x.op is not Op.LOAD}
        self.is_single = floats | {o.value.dtype for o in nest.outputs} <= {"float32", "bool"}
        self.lanes = machine.lanes(4 if self.is_single else 8)
        # Copying half of the result is faster than computing it only if that takes a loop.
        self.mirrors = nest.is_symmetric and bool(nest.looped_reductions)
        self.width = self._named("width", self._width())
        self.cost = self._named("cost", self._cost())
        self.work = self._named("work", nest.rows * nest.columns // self.lanes * self.cost)
        self.private: dict[Output, parallel.PrivateSums] = {}

    def _named(self, name: str, value: Expr) -> Expr:
        return self.code.variable(name, value) if value.args else value

    def _cost(self) -> Expr:
        """The cost of one vector of columns, in vector instructions."""
        cost = constant(len(self.nest.outputs))
        for x in self.nest.parts:
            if x.dtype != "int64":
                cost += table.cost(x) * self.nest.inner_lengths.get(x, 1)
        return cost

    def _width(self) -> Expr:
        nest, size = self.nest, constant(0)
        for x, length in nest.inner_lengths.items():
            if is_operand(x):
                size += length * np.dtype(x.dtype).itemsize
        by_row = any(not output.offset.varies_with(COLUMN) for output in nest.looped_outputs)
        fitting = _PANEL_BYTES // maximum(size, 1) // MAX_LANES * MAX_LANES
        least = _NARROWEST_FOR_ROW_SUMS if by_row else _NARROWEST
        return minimum(maximum(fitting, least), _WIDEST_TO_MIRROR if self.mirrors else _WIDEST)

    def emit(self) -> None:
        code, nest = self.code, self.nest
        parallel.release_gil(code, self.work)
        split = parts.Split(
            *(self._named("parts", n) for n in parts.split(nest, self.work, self.width))
        )
        for output in nest.outputs:
            if output.op is None:
                continue
            start = identity(output.op, output.result.buffer.dtype)
            fill(code, output.result.buffer, _size(output), start, self.lanes)
            if split.parts.value != 1 and not any(map(output.offset.varies_with, (ROW, COLUMN))):
                sums = output.result.buffer, _size(output), output.op
                self.private[output] = parallel.PrivateSums(code, *sums, split.parts, self.lanes)
        with (
            code.loop("round", 0, split.rounds) as turn,
            parallel.each_part(code, split.parts, self.work) as part,
        ):
            column = (part + turn) % split.columns
            self._part(
                part,
                parallel.bounds(nest.rows, HEIGHT, part % split.rows, split.rows),
                parallel.bounds(nest.columns, self.width, column, split.columns),
            )
        for copies in self.private.values():
            copies.merge()

    def _part(self, part: Expr, rows: tuple[Expr, Expr], columns: tuple[Expr, Expr]) -> None:
        code, nest = self.code, self.nest
        (top, bottom), (left, right) = (
            [self._named("edge", n) for n in x] for x in (rows, columns)
        )
        # The spare vector keeps a panel's lines from sharing the same few sets of the cache.
        pitch = minimum(self.width, rounded_up(nest.columns, MAX_LANES)) + self.lanes
        tile = Tile(code, nest, self.machine, self.lanes, self._named("pitch", pitch))
        direct = {o: Write(o.result.buffer, o.offset, o.value, o.op) for o in nest.outputs}
        for output, copies in self.private.items():
            direct[output] = direct[output]._replace(buffer=copies.copy(part))
        for output, write in direct.items():
            tile.add_output(output, write.buffer, write.offset)
        unchecked, start = code.variable("unchecked", 0), len(code.body)
        # Sums by column stay in the formula's precision for a chunk of rows.
        chunk = CHUNK if self.is_single else 8 * CHUNK
        with code.loop(FIRST, left, right, self.width):
            code.assign(COUNT, minimum(self.width, right - FIRST))
            tile.pack_panels()
            with code.loop("chunk", FIRST if self.mirrors else top, bottom, chunk) as first_row:
                with code.loop(TOP, first_row, minimum(first_row + chunk, bottom), HEIGHT):
                    code.assign(ROWS, minimum(HEIGHT, bottom - TOP))
                    tile.read()
                    stages.emit(tile, direct)
                    tile.write(self.mirrors)
                    self._check_signals(unchecked)
                tile.flush_columns()
        code.body[start:start] = tile.setup.body

    def _check_signals(self, unchecked: Expr) -> None:
        """Checks for Ctrl-C only after enough work, as each check waits for the GIL."""
        code = self.code
        with code.when(self.work >= WORK_BETWEEN_SIGNALS):
            code.assign(unchecked, unchecked + ROWS * COUNT * self.cost)
            with code.when(unchecked >= WORK_BETWEEN_SIGNALS * self.lanes):
                code.add(CheckSignals())
                code.assign(unchecked, 0)
