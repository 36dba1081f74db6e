"""Splits a loop into parts for threads. That depends on its size alone, never on their number."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import count

from pytensor_fastpath.compiler.ir.expressions import (
    Buffer,
    Expr,
    Op,
    Operand,
    address,
    as_expr,
    constant,
    identity,
    load,
    maximum,
    minimum,
    select,
    variable,
)
from pytensor_fastpath.compiler.ir.kernels import MAY_RELEASE_GIL, RESULTS
from pytensor_fastpath.compiler.ir.lengths import Symbol, symbol
from pytensor_fastpath.compiler.ir.statements import Builder, CheckSignals, Point, ReleaseGil
from pytensor_fastpath.compiler.schedule.interrupts import WORK_BETWEEN_SIGNALS
from pytensor_fastpath.compiler.schedule.lanes import Write, fill, rounded_up, sweep

# Work is counted in vector instructions, of which a core runs about five in a nanosecond.
# A part of this much repays the start of a thread,
PART_WORK, MOST_PARTS = 2**20, 32
# and a kernel of this much lets Python's other threads run.
_WORK_WITHOUT_GIL = 2**18
_CACHE_LINE = 8  # a cache line holds at least this many entries

_numbers = count(-1, -1)  # negative, so as not to clash with a program's symbols


def release_gil(code: Builder, work: Operand) -> None:
    with code.when((as_expr(work) >= _WORK_WITHOUT_GIL) & (load(RESULTS, MAY_RELEASE_GIL) > 0)):
        code.store(RESULTS, MAY_RELEASE_GIL, 0)  # for the programs that this kernel calls
        code.add(ReleaseGil())


def bounded(code: Builder, value: Expr, most: int) -> Expr:
    """The value in a variable whose bound is known, so that buffers of its size fit the stack."""
    if value.value is not None:
        return value
    code.assign(named := symbol(Symbol(next(_numbers), 0, most, 1)), value)
    return named


def part_count(work: Operand, *limits: Operand) -> Expr:
    return maximum(reduce(minimum, limits, minimum(as_expr(work) // PART_WORK, MOST_PARTS)), 1)


def bounds(length: Expr, unit: Operand, part: Expr, parts: Expr) -> tuple[Expr, Expr]:
    """A part's start and end. They are multiples of the unit, but for the last."""
    if parts.value == 1:
        return constant(0), length
    units = (length + unit - 1) // unit
    return units * part // parts * unit, minimum(units * (part + 1) // parts * unit, length)


@contextmanager
def each_part(code: Builder, parts: Expr, work: Operand) -> Iterator[Expr]:
    if parts.value == 1:
        yield constant(0)
        return
    with code.parallel("part", parts) as part:
        yield part
        with code.when(as_expr(work) >= WORK_BETWEEN_SIGNALS):
            code.add(CheckSignals())


class PrivateSums:
    """Copies of a buffer that is combined into by `op`. A single copy is the buffer itself."""

    def __init__(
        self, code: Builder, target: Buffer, size: Operand, op: Op, copies: Expr, lanes: int
    ) -> None:
        self.code, self.target, self.size, self.op, self.lanes = code, target, size, op, lanes
        self.pitch, start = rounded_up(as_expr(size), _CACHE_LINE), identity(op, target.dtype)
        self.extra = bounded(code, select(copies > 1, copies, 0), 4 * MOST_PARTS)
        self.memory = code.allocate(
            "private", target.dtype, self.extra * self.pitch, start.value == 0
        )
        if start.value != 0:
            fill(code, self.memory, self.extra * self.pitch, start, lanes)
        self.first = Buffer("copies", target.dtype)
        for buffer, is_used in ((self.memory, self.extra > 0), (target, self.extra < 1)):
            with code.when(is_used):
                code.add(Point(self.first, address(buffer), buffer))

    def copy(self, number: Expr) -> Buffer:
        buffer = Buffer("copy", self.target.dtype)
        self.code.add(Point(buffer, address(self.first, number * self.pitch), self.first))
        return buffer

    def merge(self) -> None:
        with self.code.loop("copy", 0, self.extra) as number:
            entry = variable("entry")
            write = Write(
                self.target, entry, load(self.memory, number * self.pitch + entry), self.op
            )
            sweep(self.code, write, entry, 0, self.size, self.lanes)
