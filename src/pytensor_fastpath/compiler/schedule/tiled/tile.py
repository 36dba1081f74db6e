"""A tile's scratch memory, and the copies that fill and empty it.

Columns are taken in blocks, and a tile is a few rows of a block.
"""

from collections.abc import Sequence
from functools import reduce

from pytensor_fastpath.compiler.ir.expressions import (
    Buffer,
    Expr,
    Op,
    Operand,
    accumulated,
    as_expr,
    constant,
    equal,
    identity,
    load,
    maximum,
    minimum,
    select,
    variable,
)
from pytensor_fastpath.compiler.ir.statements import Builder
from pytensor_fastpath.compiler.ir.traversal import rebuilt, stride, substituted, walk
from pytensor_fastpath.compiler.schedule.hoisting import hoisting_loop
from pytensor_fastpath.compiler.schedule.lanes import Write, fill, rounded_up, sweep, vectorised
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.schedule.tiled.nest import (
    COLUMN,
    INNER,
    ROW,
    Nest,
    Output,
    is_operand,
)

# The rows of a tile, which share each load of a column's operands.
HEIGHT = 8
# Sums of this many terms are made in their own precision, and then added to the rest.
CHUNK = 128
# The tile's first row and number of rows, and the block's first column and number of columns.
TOP, ROWS, FIRST, COUNT = map(variable, ("top", "rows", "first", "count"))
# A row and a column within the tile.
R, C = variable("r"), variable("c")
IN_TILE = {ROW: TOP + R, COLUMN: FIRST + C}


class Tile:
    def __init__(
        self, code: Builder, nest: Nest, machine: Machine, lanes: int, pitch: Expr
    ) -> None:
        self.code, self.nest, self.lanes, self.pitch = code, nest, lanes, pitch
        self.sums_in_registers = machine.registers * machine.register_bytes // machine.lanes(1) // 2
        self.setup = Builder()
        self.tiles: dict[Expr, Buffer] = {}  # the values that an earlier stage has left
        self.panels: dict[Expr, Buffer] = {}  # the operands that all rows share
        self.writes: dict[Output, Write] = {}  # where each output's vectors go
        for x in filter(is_operand, nest.parts):
            if not x.varies_with(ROW):
                size = self._depth(nest.inner_lengths.get(x)) * pitch
                self.panels[x] = self.setup.allocate("panel", x.dtype, size)
            elif x.varies_with(INNER):
                raise ValueError("a load of the tiled schedule varies along all three axes")
            else:
                self.tiles[x] = self.new(x.dtype)

    def _depth(self, inner: Expr | None) -> Expr:
        """The number of lines in a panel. It is 0 for long rows, which are read in place."""
        return constant(1) if inner is None else select(self.nest.has_long_rows(inner), 0, inner)

    def new(self, dtype: str) -> Buffer:
        return self.setup.allocate("tile", dtype, HEIGHT * self.pitch, is_zeroed=True)

    def vector(self, dtype: str) -> Buffer:
        return self.setup.allocate("vector", dtype, self.lanes)

    @property
    def place(self) -> Expr:
        return R * self.pitch + C

    def _line(self, inner: Expr | None) -> Expr:
        return C if inner is None else INNER * self.pitch + C

    def add_output(self, output: Output, buffer: Buffer, offset: Expr) -> None:
        write = Write(buffer, offset, output.value, output.op)
        if output.op is None:
            write = write._replace(buffer=self.new(output.value.dtype), offset=self.place)
        elif offset.varies_with(COLUMN):
            size = self._depth(output.inner) * self.pitch
            sums = self.setup.allocate("by_column", output.value.dtype, size)
            fill(self.setup, sums, size, identity(output.op, sums.dtype), self.lanes)
            write = write._replace(buffer=sums, offset=self._line(output.inner))
        self.writes[output] = write

    def staged(self, values: Sequence[Expr], in_lanes: bool = True) -> list[Expr]:
        """The values in terms of scratch memory, for the columns from C on, or for C alone."""
        new = {x: load(b, self.place, self.lanes if in_lanes else 1) for x, b in self.tiles.items()}
        for x, panel in self.panels.items() if in_lanes else ():
            new[x] = load(panel, self._line(self.nest.inner_lengths.get(x)), self.lanes)
        for x in walk(values, new.__contains__):
            if x not in new:
                args = [new[arg] for arg in x.args]
                new[x] = _unrolled(x, *args) if x.op is Op.REDUCE else rebuilt(x, args)
        return [new[value] for value in values]

    def row(self, r: Operand) -> dict[Expr, Expr]:
        """The indices for row `r` of the tile. A row past the end repeats the last row."""
        row = TOP + r
        if (self.nest.rows % HEIGHT).value != 0:
            row = minimum(row, self.nest.rows - 1)
        return {R: as_expr(r), ROW: row}

    def pack_panels(self) -> None:
        """Lanes past the last column repeat it, so that they take no function's slow path."""
        code, whole = self.code, COUNT - COUNT % self.lanes
        for x, panel in self.panels.items():
            inner = self.nest.inner_lengths.get(x)
            line, depth = self._line(inner), self._depth(inner)
            if depth.value == 0:
                continue
            [value] = substituted([x], IN_TILE)
            with code.loop(C, 0, whole, self.lanes), hoisting_loop(code, INNER, 0, depth):
                code.store(panel, line, vectorised(value, C, self.lanes))
            if (self.nest.columns % self.lanes).value != 0:
                [value] = substituted([x], {COLUMN: FIRST + minimum(C, COUNT - 1)})
                end = rounded_up(COUNT, self.lanes)
                with code.loop(C, whole, end), hoisting_loop(code, INNER, 0, depth):
                    code.store(panel, line, value)

    def _copy_rows(self, write: Write, array: Buffer) -> None:
        start, stop = constant(0), COUNT
        if array in self.nest.runs:
            first, end = substituted(self.nest.runs[array], IN_TILE)
            start = maximum(first - FIRST, 0)
            stop = maximum(minimum(end - FIRST, COUNT), start)
        with self.code.loop(R, 0, ROWS):
            sweep(self.code, write.at(IN_TILE), C, start, stop, self.lanes)

    def read(self) -> None:
        """Copies the operands that vary by row and column into the tile, in their memory order."""
        code = self.code
        for x, tile in self.tiles.items():
            source = x if x.op is Op.LOAD else x.args[0]
            write, step = Write(tile, self.place, x), stride(source.args[0], COLUMN)
            if step is None or step.op is not Op.VARIABLE:
                self._copy_rows(write, source.payload[0])
                continue
            with code.when(equal(step, 1)):
                self._copy_rows(write.at({step: constant(1)}), source.payload[0])
            with code.otherwise(), hoisting_loop(code, C, 0, COUNT):
                for r in range(HEIGHT):
                    code.store(*write.at(IN_TILE | self.row(r)))

    def write(self, mirrors: bool) -> None:
        for output, (tile, *_) in self.writes.items():
            if output.op is not None:
                continue
            write = Write(output.result.buffer, output.offset, load(tile, self.place))
            self._copy_rows(write, write.buffer)
            if mirrors:
                mirrored = write.at({ROW: FIRST + C, COLUMN: TOP + R})
                with self.code.when(TOP >= FIRST + COUNT), self.code.loop(C, 0, COUNT):
                    sweep(self.code, mirrored, R, 0, ROWS, HEIGHT)

    def flush_columns(self) -> None:
        """Hands the block's sums by column to their results, and starts them anew."""
        code = self.code
        for output, (sums, line, _, op) in self.writes.items():
            if op is None or not output.offset.varies_with(COLUMN):
                continue
            write = Write(output.result.buffer, output.offset, load(sums, line), op).at(IN_TILE)
            depth = self._depth(output.inner)
            if output.inner is None or self.nest.is_unrolled(output.inner):
                with code.loop(INNER, 0, depth):
                    sweep(code, write, C, 0, COUNT, self.lanes)
            else:
                with code.loop(C, 0, COUNT):
                    sweep(code, write, INNER, 0, depth, self.lanes)
            fill(code, sums, depth * self.pitch, identity(op, sums.dtype), self.lanes)


def _unrolled(reduction: Expr, value: Expr) -> Expr:
    op, _, length = reduction.payload
    terms = (substituted([value], {INNER: constant(k)})[0] for k in range(length.value))
    return reduce(lambda total, term: accumulated(op, total, term), terms)
