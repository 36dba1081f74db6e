"""A boolean matrix times a few vectors, as a kernel of the loop compiler.

pandas gives masks in C or Fortran order, so the loop follows the mask's lines: its rows or its
columns, whichever are contiguous. Each line is read once for a whole group of vectors.
"""

from math import prod

from pytensor_fastpath.compiler.ir.expressions import (
    INDEX,
    Buffer,
    Expr,
    Op,
    any_lane,
    as_expr,
    cast,
    combined,
    constant,
    differs,
    equal,
    load,
    minimum,
    select,
    variable,
)
from pytensor_fastpath.compiler.ir.kernels import Kernel, Result, argument
from pytensor_fastpath.compiler.ir.statements import Builder, Error
from pytensor_fastpath.compiler.ir.vectors import across_lanes, pack
from pytensor_fastpath.compiler.library.axis_kernels import MISMATCH
from pytensor_fastpath.compiler.schedule.lanes import Write, fill, rounded_up, sweep
from pytensor_fastpath.compiler.schedule.machine import Machine

# This many neighbouring entries are skipped at once if all are false.
_CHUNK = 64
# Lines under `_NARROW` do not fill a SIMD vector, so the lanes run across `_BLOCK` lines at a time.
_NARROW, _BLOCK = 16, 1024
_ZERO = constant(0, "float64")


def mask_dot(dtype: str, ndim: int, group: int, machine: Machine) -> Kernel:
    """The vectors lie along the last axis of the first argument, and are taken in groups."""
    # The mask is read as bytes, which load into lanes faster than booleans do.
    x, mask = argument("x", dtype, ndim), argument("mask", "uint8", 2, is_strided=True)
    assert mask.strides is not None
    (rows, columns), (down, across) = mask.lengths, mask.strides
    out = Result(Buffer("out", dtype), (*x.lengths[:-1], rows))
    code, lanes, entry = Builder(), machine.lanes(8), variable("entry")
    code.require(equal(x.lengths[-1], columns), Error(ValueError, MISMATCH))
    product = _Product(code, mask.buffer, group, lanes, rows, columns)
    count = as_expr(prod(x.lengths[:-1]), INDEX)
    with code.loop("first", 0, count, group) as first:
        present = minimum(group, count - first)
        with code.loop("vector", 0, present) as vector:
            value = cast(load(x.buffer, (first + vector) * columns + entry), "float64")
            write = Write(product.vectors, product.place(columns, vector, entry), value)
            sweep(code, write, entry, 0, columns, lanes)
        fill(code, product.sums, product.place(rows, group, 0), _ZERO, lanes)
        with code.when((rows < _NARROW) | ((columns >= _NARROW) & (abs(across) <= abs(down)))):
            product.accumulate(down, across, by_rows=True)
        with code.otherwise():
            product.accumulate(across, down, by_rows=False)
        with code.loop("vector", 0, present) as vector:
            value = load(product.sums, product.place(rows, vector, entry))
            write = Write(out.buffer, (first + vector) * rows + entry, value)
            sweep(code, write, entry, 0, rows, lanes)
    return Kernel([x, mask], [out], code.body)


class _Product:
    """A group of vectors and their sums, in float64, padded to whole vectors of lanes."""

    def __init__(
        self, code: Builder, mask: Buffer, group: int, lanes: int, rows: Expr, columns: Expr
    ) -> None:
        self.code, self.mask, self.group, self.lanes = code, mask, group, lanes
        self.rows, self.columns = rows, columns
        self.vectors = code.allocate("vectors", "float64", self.place(columns, group, 0), True)
        self.sums = code.allocate("sums", "float64", self.place(rows, group, 0))

    def place(self, length: Expr, vector: Expr | int, entry: Expr | int) -> Expr:
        return rounded_up(length, self.lanes) * vector + entry

    def accumulate(self, between: Expr, along: Expr, by_rows: bool) -> None:
        """Adds to `sums`. `between` is the mask's stride from line to line, `along` within one."""
        code, length = self.code, self.columns if by_rows else self.rows
        with code.when(equal(along, 1)):
            self._lines(between, constant(1), constant(0), length, by_rows)
        with code.otherwise(), code.loop("low", 0, length, _BLOCK) as low:
            self._lines(between, along, low, minimum(low + _BLOCK, length), by_rows)

    def _lines(self, between: Expr, along: Expr, low: Expr, high: Expr, by_rows: bool) -> None:
        code, lanes, group = self.code, self.lanes, range(self.group)
        is_contiguous = along.value == 1
        chunks = code.variable("chunks", high - high % _CHUNK if is_contiguous else low)
        whole = code.variable("whole", high - high % lanes)
        with code.loop("line", 0, self.rows if by_rows else self.columns) as line:
            start = code.variable("start", line * between)
            if by_rows:  # several chains of additions overlap, but more than four would spill
                sets = range(1 if self.group == 4 else 2)
                registers = [[code.variable("sum", _ZERO, lanes) for _ in group] for _ in sets]
            else:
                values = (load(self.vectors, self.place(self.columns, v, line)) for v in group)
                registers = [[code.variable("value", value, lanes) for value in values]]

            def step(at: Expr, flags: Expr, turn: int = 0) -> None:
                taken = differs(flags, 0)
                for v, x in enumerate(registers[turn % len(registers)]):
                    if by_rows:
                        term = load(self.vectors, self.place(self.columns, v, at), lanes)
                        code.assign(x, x + select(taken, term, 0))
                    else:
                        total = load(self.sums, place := self.place(self.rows, v, at), lanes)
                        # A select of the sum would be a masked store, which is slow on AMD.
                        code.store(self.sums, place, total + select(taken, x, 0))

            if is_contiguous:
                with (
                    code.loop("at", 0, chunks, _CHUNK) as at,
                    code.when(any_lane(differs(load(self.mask, start + at, _CHUNK), 0))),
                ):
                    for turn, skip in enumerate(range(0, _CHUNK, lanes)):
                        step(at + skip, load(self.mask, start + at + skip, lanes), turn)
            with code.loop("at", chunks, whole, lanes) as at:
                flags = [load(self.mask, start + at * along + n * along) for n in range(lanes)]
                step(at, load(self.mask, start + at, lanes) if is_contiguous else pack(flags))
            with code.when(whole < high):  # lanes past the end read or write only padding
                places = (minimum(whole + n, high - 1) for n in range(lanes))
                step(whole, pack([load(self.mask, start + n * along) for n in places]), 1)
            for v, sums in enumerate(zip(*registers, strict=True)) if by_rows else ():
                total = across_lanes(Op.ADD, combined(Op.ADD, sums))
                code.store(self.sums, self.place(self.rows, v, line), total, Op.ADD)
