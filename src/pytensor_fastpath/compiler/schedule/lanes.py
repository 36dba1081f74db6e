"""The vectoriser: runs several steps of a loop at once, each in a lane of a vector."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    Buffer,
    Expr,
    Op,
    Operand,
    accumulated,
    apply,
    as_expr,
    identity,
    load,
    maximum,
    variable,
)
from pytensor_fastpath.compiler.ir.statements import Assign, Builder, For, Store
from pytensor_fastpath.compiler.ir.traversal import rebuilt, step_of, substituted, walk
from pytensor_fastpath.compiler.ir.vectors import (
    across_lanes,
    lane,
    lane_numbers,
    pack,
    shuffle,
    splat,
)
from pytensor_fastpath.compiler.schedule import interleaving
from pytensor_fastpath.compiler.schedule.hoisting import hoisting_loop
from pytensor_fastpath.compiler.schedule.machine import Machine

_ASSOCIATIVE = (Op.ADD, Op.AND, Op.OR, Op.MAXIMUM, Op.MINIMUM)


class Write(NamedTuple):
    """The value is stored, or combined by `op` with what is there."""

    buffer: Buffer
    offset: Expr
    value: Expr
    op: Op | None = None

    def at(self, place: dict[Expr, Expr]) -> "Write":
        offset, value = substituted([self.offset, self.value], place)
        return self._replace(offset=offset, value=value)


def lane_bytes(dtypes: set[str], is_streamed: bool) -> int:
    """The size of a lane. Narrow integers get narrow lanes only if the loads are contiguous."""
    if floats := {dtype for dtype in dtypes if dtype[0] == "f"}:
        return 4 if floats == {"float32"} else 8
    return max(np.dtype(dtype).itemsize for dtype in dtypes) if is_streamed else 8


class Lanes:
    """The `count` steps of an index from `first` on. Any further lanes repeat the last of them."""

    def __init__(self, index: Expr, first: Operand, width: int, count: int | None = None) -> None:
        self.index, self.width, self.count = index, width, count or width
        self.steps = [as_expr(first) + min(n, self.count - 1) for n in range(width)]
        self.variables: dict[Expr, Expr] = {}  # the vector for each variable that varies by lane

    def in_lane(self, x: Expr, n: int) -> Expr:
        scalars = {scalar: lane(vector, n) for scalar, vector in self.variables.items()}
        return substituted([x], scalars | {self.index: self.steps[n]})[0]

    def _varies(self, x: Expr) -> bool:
        return any(map(x.varies_with, (self.index, *self.variables)))

    def _direction(self, offset: Expr) -> int | None:
        """1 or -1 if the lanes' entries are neighbours."""
        if self.count < self.width or any(map(offset.varies_with, self.variables)):
            return None
        step = step_of(offset, self.index)
        return step if step == 1 or (step == -1 and self.width > 1) else None

    def _in_order(self, vector: Expr, direction: int) -> Expr:
        return vector if direction == 1 else shuffle([vector], reversed(range(self.width)))

    def _gathered(self, loads: Sequence[Expr]) -> dict[Expr, Expr]:
        new: dict[Expr, Expr] = {}
        accesses = [(x.payload[0] if x.is_float else x, x.args[0], x) for x in loads]
        for run in interleaving.runs(accesses, self.width):
            offsets = (self.in_lane(run[0].args[0], n) for n in range(self.width))
            rows = [load(run[0].payload[0], offset, len(run)) for offset in offsets]
            columns = interleaving.columns(rows) if run[1:] else [pack(rows)]
            new.update(zip(run, columns, strict=True))
        return new

    def values(self, roots: Sequence[Expr]) -> list[Expr]:
        """Vectorises the expressions. One that is the same in all lanes stays a scalar."""
        varying = {x.payload for x in (self.index, *self.variables)}
        reached = walk(roots, lambda x: x.op is Op.LOAD or x.sources.isdisjoint(varying))
        operations = [x for x in reached if not x.sources.isdisjoint(varying)]
        directions = {x: self._direction(x.args[0]) for x in operations if x.op is Op.LOAD}
        new = self.variables | self._gathered([x for x, way in directions.items() if way is None])
        for x in operations:
            if x in new:
                continue
            if x is self.index:
                is_regular = self.count == self.width and self.steps[0].value is None
                new[x] = (
                    self.steps[0] + lane_numbers(self.width) if is_regular else pack(self.steps)
                )
            elif direction := directions.get(x):
                lowest = self.in_lane(x.args[0], min(direction, 0))
                new[x] = self._in_order(load(x.payload[0], lowest, self.width), direction)
            else:
                new[x] = rebuilt(x, [new.get(arg, arg) for arg in x.args])
        return [new.get(root, root) for root in roots]

    def store(
        self,
        code: Builder,
        writes: Sequence[Write],
        replicas: Mapping[Buffer, Sequence[Buffer]] = {},
    ) -> None:
        """The values are vectors already. A scatter's lanes take the replicas in turn."""
        scattered = []
        for n, (buffer, offset, value, op) in enumerate(writes):
            vector = splat(value, self.width)
            if direction := self._direction(offset):
                lowest = self.in_lane(offset, min(direction, 0))
                code.store(buffer, lowest, self._in_order(vector, direction), op)
            else:
                group = (buffer, op) if value.is_float else n
                scattered.append((group, offset, Write(buffer, offset, vector, op)))
        for run in interleaving.runs(scattered, self.width):
            (buffer, offset, vector, op), columns = run[0], [write.value for write in run]
            if op and self.count == self.width and not self._varies(offset):
                code.store(buffer, offset, interleaving.across_columns(op, columns), op)
                continue
            rows = interleaving.rows(columns) if run[1:] else None
            targets = replicas.get(buffer, [buffer])
            for n in range(self.count):
                row = rows[n] if rows else lane(vector, n)
                code.store(targets[n % len(targets)], self.in_lane(offset, n), row, op)


def rounded_up(length: Expr, unit: Operand) -> Expr:
    return (length + unit - 1) // unit * unit


def vectorised(root: Expr, index: Expr, width: int) -> Expr:
    """The values at `index` and at the steps that follow it."""
    return splat(Lanes(index, index, width).values([root])[0], width)


def sweep(
    code: Builder, write: Write, index: Expr, start: Operand, stop: Operand, width: int
) -> None:
    """Writes for each step of the index: in whole vectors if they lie side by side, then singly."""
    start, stop = as_expr(start), as_expr(stop)
    buffer, offset, value, op = write.at({index: (step := variable("n"))})
    whole = stop - (stop - start) % width if step_of(offset, step) == 1 else start
    if whole is not start:
        with hoisting_loop(code, step, start, whole, width):
            code.store(buffer, offset, vectorised(value, step, width), op)
    if whole is not stop:
        with hoisting_loop(code, step, whole, stop):
            code.store(buffer, offset, value, op)


def fill(code: Builder, buffer: Buffer, size: Operand, value: Expr, width: int) -> None:
    entry = variable("entry")
    sweep(code, Write(buffer, entry, value), entry, 0, size, width)


def _totals(loop: For) -> dict[Expr, Op] | None:
    """The loop's reduction variables and their operations, or None if it cannot be vectorised."""
    totals: dict[Expr, Op] = {}
    assigned: set[Expr] = set()
    for statement in loop.body:
        if not isinstance(statement, Assign | Store):
            return None
        if isinstance(statement, Assign) and (target := statement.variable) not in assigned:
            value = statement.value
            if not value.varies_with(target):
                assigned.add(target)
            elif value.op in _ASSOCIATIVE and value.args[0] is target:
                totals[target] = value.op
            else:
                return None
    return totals


def _vector_steps(code: Builder, loop: For, start: Expr, stop: Expr, width: int) -> None:
    lanes, ops = Lanes(loop.index, loop.index, width), _totals(loop) or {}
    totals = {x: code.variable("total", identity(op, x.dtype), width) for x, op in ops.items()}
    with code.loop(loop.index, start, stop, width):
        for statement in loop.body:
            match statement:
                case Assign(target, value) if target in totals:
                    [term] = lanes.values(value.args[1:])
                    code.assign(totals[target], accumulated(value.op, totals[target], term))
                case Assign(target, value):
                    [vector] = lanes.values([value])
                    if vector.lanes > 1:
                        lanes.variables[target] = code.variable("lanes", vector)
                    else:
                        lanes.variables.pop(target, None)
                        code.assign(target, vector)
                case Store(buffer, offset, value):
                    lanes.store(code, [Write(buffer, offset, lanes.values([value])[0])])
    for x, op in ops.items():
        code.assign(x, apply(op, x, across_lanes(op, totals[x])))


def vector_loop(code: Builder, loop: For, machine: Machine) -> None:
    """Vectorises a loop in which no step reads what another stores. Sums may be reordered."""
    start, stop = loop.start, loop.stop
    if _totals(loop) is not None:
        values = walk((statement.value for statement in loop.body), lambda x: x.op is Op.LOAD)  # type: ignore[union-attr]
        widest = machine.lanes(lane_bytes({x.dtype for x in values} | {"int32"}, is_streamed=True))
        widest *= 2 if _totals(loop) else 1  # so that more additions run side by side
        is_known = (stop - start).value is not None
        halves = [widest >> n for n in range(widest.bit_length() - 1)]
        for width in halves if is_known else (widest, 4):
            count = stop - start if is_known else maximum(stop - start, 0)
            end = start + count // width * width
            with code.when(start < end):
                _vector_steps(code, loop, start, end, width)
            start = end
    with code.when(start < stop), code.loop(loop.index, start, stop):
        code.add(*loop.body)
