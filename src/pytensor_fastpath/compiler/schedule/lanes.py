"""Loops in vector lanes along an axis whose length is known only as the kernel runs."""

from typing import NamedTuple

from pytensor_fastpath.compiler.ir.expressions import (
    Buffer,
    Expr,
    Op,
    Operand,
    as_expr,
    load,
    variable,
)
from pytensor_fastpath.compiler.ir.statements import Builder
from pytensor_fastpath.compiler.ir.traversal import rebuilt, step_of, substituted, walk
from pytensor_fastpath.compiler.ir.vectors import lane_numbers, pack, splat
from pytensor_fastpath.compiler.schedule.hoisting import hoisting_loop


class Write(NamedTuple):
    """The value is stored, or combined by `op` with what is there."""

    buffer: Buffer
    offset: Expr
    value: Expr
    op: Op | None = None

    def at(self, place: dict[Expr, Expr]) -> "Write":
        offset, value = substituted([self.offset, self.value], place)
        return self._replace(offset=offset, value=value)


def rounded_up(length: Expr, unit: Operand) -> Expr:
    return (length + unit - 1) // unit * unit


def vectorised(root: Expr, index: Expr, lanes: int) -> Expr:
    """The values at `index` and at the steps that follow it."""
    new: dict[Expr, Expr] = {}
    for x in walk([root], lambda x: x.op is Op.LOAD or not x.varies_with(index)):
        if not x.varies_with(index):
            new[x] = x
        elif x is index:
            new[x] = index + lane_numbers(lanes)
        elif x.op is not Op.LOAD:
            new[x] = rebuilt(x, [new[arg] for arg in x.args])
        elif step_of(x.args[0], index) == 1:
            new[x] = load(x.payload[0], x.args[0], lanes)
        else:
            new[x] = pack([substituted([x], {index: index + n})[0] for n in range(lanes)])
    return splat(new[root], lanes)


def sweep(
    code: Builder, write: Write, index: Expr, start: Operand, stop: Operand, lanes: int
) -> None:
    """Writes for each step of the index: in whole vectors if they lie side by side, then singly."""
    start, stop = as_expr(start), as_expr(stop)
    buffer, offset, value, op = write.at({index: (step := variable("n"))})
    whole = stop - (stop - start) % lanes if step_of(offset, step) == 1 else start
    if whole is not start:
        with hoisting_loop(code, step, start, whole, lanes):
            code.store(buffer, offset, vectorised(value, step, lanes), op)
    if whole is not stop:
        with hoisting_loop(code, step, whole, stop):
            code.store(buffer, offset, value, op)


def fill(code: Builder, buffer: Buffer, size: Operand, value: Expr, lanes: int) -> None:
    entry = variable("entry")
    sweep(code, Write(buffer, entry, value), entry, 0, size, lanes)
