"""One loop nest of the flat schedule: which axis goes into lanes, and what goes to threads."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    TRUE,
    Buffer,
    Expr,
    Op,
    Operand,
    accumulated,
    as_expr,
    axis,
    cast,
    constant,
    identity,
    load,
    minimum,
    select,
)
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.statements import Builder, CheckSignals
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
from pytensor_fastpath.compiler.schedule.formula import Index, Update
from pytensor_fastpath.compiler.schedule.hoisting import hoisting_loop
from pytensor_fastpath.compiler.schedule.interrupts import WORK_BETWEEN_SIGNALS, make_interruptible
from pytensor_fastpath.compiler.schedule.machine import Machine

# Work is counted in vector instructions, of which a core runs about five in a nanosecond.
# Maths functions are inlined in a nest that runs for this many entries.
_HOT_ENTRIES = 512
# A chunk repays the start of a thread. Their number never depends on that of the threads.
_CHUNK_WORK, _MOST_CHUNKS = 2**20, 32
# Neighbouring rows often add to one entry. With copies of it, they need not wait for each other.
_REPLICAS = 4
# Private sums are worth their merging if there are this many terms for each of their entries.
_TERMS_PER_PRIVATE_ENTRY = 4
_ACROSS_LANES = 10
# Entries this far apart share no cache line, and the CPU does not fetch them ahead.
_FAR = 256
# These give the same result if a term is taken twice.
_IDEMPOTENT = (Op.AND, Op.OR, Op.MAXIMUM, Op.MINIMUM)


def length(index: Expr) -> int:
    return index.payload.length


def _operations(roots: Sequence[Expr], index: Expr) -> list[Expr]:
    """Those that vary along the axis, except for the arithmetic of offsets."""
    found = walk(roots, lambda x: x.op is Op.LOAD or not x.varies_with(index))
    return [x for x in found if x.varies_with(index)]


def access_cost(offset: Expr, index: Expr, lanes: int) -> int:
    step = step_of(offset, index)
    if step in (0, 1, -1):
        return 1
    return lanes * (1 if step and abs(step) < _FAR else 2)


class NestPlan(NamedTuple):
    work: int
    axes: Index  # from the outermost to the one in the lanes
    lanes: int


def _lane_bytes(dtypes: set[str], is_streamed: bool) -> int:
    """Narrow integers fill more lanes, unless each lane needs a load of its own."""
    if floats := {dtype for dtype in dtypes if dtype[0] == "f"}:
        return 4 if floats == {"float32"} else 8
    return max(np.dtype(dtype).itemsize for dtype in dtypes) if is_streamed else 8


def _in_memory_order(axes: Sequence[Expr], offsets: Sequence[Expr]) -> Sequence[Expr]:
    """That of the first array which varies along them all."""
    for offset in offsets if axes[1:] else ():
        steps = {index: abs(step_of(offset, index) or 0) for index in axes}
        if all(steps.values()):
            return sorted(axes, key=steps.__getitem__, reverse=True)
    return axes


def plan(updates: Sequence[Update], machine: Machine) -> NestPlan:
    axes, values = updates[0].axes, [u.value for u in updates]
    if not axes:
        return NestPlan(sum(map(table.cost, walk(values))), (), 1)

    def with_lanes_along(inner: Expr) -> NestPlan:
        operations = _operations(values, inner)
        offsets = [x.args[0] for x in operations if x.op is Op.LOAD] + [u.offset for u in updates]
        is_streamed = all(step_of(x, inner) in (0, 1) for x in offsets)
        itemsize = _lane_bytes({x.dtype for x in (*operations, *values)}, is_streamed)
        lanes = min(machine.lanes(itemsize), 1 << (length(inner) - 1).bit_length())
        each = sum(map(table.cost, operations)) + sum(access_cost(x, inner, lanes) for x in offsets)
        outer = _in_memory_order([index for index in axes if index is not inner], offsets)
        sums = [u for u in updates if not u.offset.varies_with(inner) and u.offset.sources]
        row = each * -(-length(inner) // lanes) + _ACROSS_LANES * len(sums) + 2
        return NestPlan(row * prod(map(length, outer)), (*outer, inner), lanes)

    return min(map(with_lanes_along, reversed(axes)), key=lambda option: option.work)


def _is_scatter(update: Update) -> bool:
    return any(step_of(update.offset, index) is None for index in update.axes)


def emit(code: Builder, updates: Sequence[Update], machine: Machine, repeats: int = 1) -> None:
    """The nest of updates over the same axes, which a recurrence may run `repeats` times."""
    work, axes, lanes = plan(updates, machine)
    entries = prod(map(length, axes))
    if entries * repeats >= _HOT_ENTRIES:
        varying = {index.payload for index in axes}
        values = table.inlined(
            [u.value for u in updates], lambda x: bool(axes) and x.sources.isdisjoint(varying)
        )
        updates = [replace(u, value=value) for u, value in zip(updates, values, strict=True)]
    if not axes:
        for u in updates:
            code.store(u.buffer, u.offset, u.value, u.op)
        return
    chunks = _chunk_count(updates, NestPlan(work, axes, lanes)) if repeats == 1 else 1
    shared = _shared_between_chunks(updates, axes[0]) if chunks > 1 else {}
    replicated = {
        u.buffer: u
        for u in updates
        if u.op and step_of(u.offset, axes[-1]) is None
        if _size(u) * _REPLICAS * chunks * _TERMS_PER_PRIVATE_ENTRY <= entries
    }
    copies = {b: chunks * (_REPLICAS if b in replicated else 1) for b in shared | replicated}
    private = {
        b: _filled(code, u, copies[b] * _size(u), machine) for b, u in (shared | replicated).items()
    }

    def run(chunk: Expr, start: Operand, stop: Operand) -> None:
        nest = _Nest(code, NestPlan(work, axes, lanes), as_expr(start), as_expr(stop))
        for u in updates:
            if u.buffer in private:
                first = chunk * (copies[u.buffer] // chunks * _size(u))
                spacing = _size(u) * (u.buffer in replicated)
                nest.add(replace(u, buffer=private[u.buffer], offset=u.offset + first), spacing)
            else:
                nest.add(u, 0)
        nest.emit()

    if chunks == 1:
        run(constant(0), 0, length(axes[0]))
    else:
        each = length(axes[0]) // chunks
        each -= each % lanes * (len(axes) == 1)
        with code.parallel("chunk", chunks) as chunk:
            run(
                chunk,
                chunk * each,
                select(chunk < chunks - 1, chunk * each + each, length(axes[0])),
            )
            if work >= WORK_BETWEEN_SIGNALS:
                code.add(CheckSignals())
    for buffer, u in (shared | replicated).items():
        copy, entry = axis(copies[buffer], 1), axis(_size(u)) if _size(u) > 1 else constant(0)
        value = load(private[buffer], copy * _size(u) + entry)
        merge = Update(buffer, entry, value, (copy, entry)[: 1 + (_size(u) > 1)], u.op)
        _serial(code, merge, machine)


def _size(update: Update) -> int:
    assert update.buffer.size is not None
    return update.buffer.size


def _serial(code: Builder, update: Update, machine: Machine) -> None:
    chosen = plan([update], machine)
    nest = _Nest(code, chosen, constant(0), constant(length(chosen.axes[0])))
    nest.add(update, 0)
    nest.emit()


def _filled(code: Builder, update: Update, size: int, machine: Machine) -> Buffer:
    assert update.op is not None
    start = identity(update.op, update.buffer.dtype)
    buffer = code.allocate("private", start.dtype, size, is_zeroed=start.value == 0)
    if start.value != 0:
        _serial(code, Update(buffer, axis(size), start, (axis(size),)), machine)
    return buffer


def _shared_between_chunks(updates: Sequence[Update], outer: Expr) -> dict[Buffer, Update]:
    """The sums that more than one chunk may add to."""
    sums = [u for u in updates if u.op]
    offsets = defaultdict(set)
    for u in sums:
        offsets[u.buffer].add(u.offset)
    return {u.buffer: u for u in sums if not step_of(u.offset, outer) or len(offsets[u.buffer]) > 1}


def _chunk_count(updates: Sequence[Update], chosen: NestPlan) -> int:
    work, axes, lanes = chosen
    if any(u.op is None and _is_scatter(u) for u in updates):
        return 1  # the last store must win
    private = sum(map(_size, _shared_between_chunks(updates, axes[0]).values()))
    terms = prod(map(length, axes))
    steps = length(axes[0]) // (lanes if len(axes) == 1 else 1)
    affordable = terms // (4 * _TERMS_PER_PRIVATE_ENTRY * max(private, 1))
    return max(1, min(work // _CHUNK_WORK, _MOST_CHUNKS, steps, affordable))


class _Nest:
    """Loops over the axes, of which the first runs from `start` to `stop`."""

    def __init__(self, code: Builder, chosen: NestPlan, start: Expr, stop: Expr) -> None:
        self.code, (self.work, axes, self.lanes) = code, chosen
        self.axes, self.inner = axes, axes[-1]
        self.bounds = [(start, stop), *((constant(0), constant(length(x))) for x in axes[1:])]
        self.updates: dict[Update, int] = {}  # with the distance between the replicas of a sum
        self.totals: dict[Update, Expr] = {}

    def add(self, update: Update, spacing: int) -> None:
        self.updates[update] = spacing

    def emit(self, level: int = 0) -> None:
        """A sum stays in a register for as long as its place stays the same."""
        code, inside = self.code, self.axes[level:]
        sums = {
            u: u.op
            for u in self.updates
            if u.op and u not in self.totals and not any(map(u.offset.varies_with, inside))
        }
        for u, op in sums.items():
            self.totals[u] = code.variable("total", identity(op, u.value.dtype), self.lanes)
        if len(inside) > 1:
            with hoisting_loop(code, inside[0], *self.bounds[level]):
                self.emit(level + 1)
        else:
            self._vectors(*self.bounds[level])
        if (steps := length(inside[0]) // (1 if inside[1:] else self.lanes)) > 1:
            work = self.work // prod(map(length, self.axes[:level]))
            make_interruptible(code, work // steps, steps)
        for u, op in sums.items():
            code.store(u.buffer, u.offset, across_lanes(op, self.totals[u]), op)

    def _vectors(self, start: Expr, stop: Expr) -> None:
        """The last vector overlaps the one before, and its sums leave out what they have had."""
        count, lanes = length(self.inner), self.lanes
        if count <= lanes:
            places = [constant(min(n, count - 1)) for n in range(lanes)]
            is_new = pack([constant(n < count, "bool") for n in range(lanes)])
            return self._step(places, TRUE if count == lanes else is_new, count)
        with hoisting_loop(self.code, self.inner, start, stop, lanes):
            first, is_new = self.inner, TRUE
            if count % lanes:
                first = minimum(self.inner, count - lanes)
                is_new = lane_numbers(lanes, "int32") >= cast(self.inner - first, "int32")
            self._step([first + n for n in range(lanes)], is_new, lanes)

    def _in_lanes(self, x: Expr, places: Sequence[Expr]) -> list[Expr]:
        return [substituted([x], {self.inner: place})[0] for place in places]

    def _gathered(self, loads: Sequence[Expr], places: Sequence[Expr]) -> dict[Expr, Expr]:
        new: dict[Expr, Expr] = {}
        accesses = [(x.payload[0] if x.is_float else x, x.args[0], x) for x in loads]
        for run in interleaving.runs(accesses, self.lanes):
            buffer, offsets = run[0].payload[0], self._in_lanes(run[0].args[0], places)
            rows = [load(buffer, offset, len(run)) for offset in offsets]
            new.update(
                zip(run, interleaving.columns(rows) if run[1:] else [pack(rows)], strict=True)
            )
        return new

    def _vectorised(self, roots: Sequence[Expr], places: Sequence[Expr], count: int) -> list[Expr]:
        lanes, operations = self.lanes, _operations(roots, self.inner)
        loads = [x for x in operations if x.op is Op.LOAD]
        steps = {x: step_of(x.args[0], self.inner) if count == lanes else None for x in loads}
        new = self._gathered([x for x in loads if steps[x] not in (1, -1)], places)
        for x in operations:
            if x in new:
                continue
            if x is self.inner:
                is_regular = places[0].value is None
                new[x] = places[0] + lane_numbers(lanes) if is_regular else pack(places)
            elif step := steps.get(x):
                [lowest] = self._in_lanes(x.args[0], [places[0 if step == 1 else -1]])
                vector = load(x.payload[0], lowest, lanes)
                new[x] = vector if step == 1 else shuffle([vector], reversed(range(lanes)))
            else:
                new[x] = rebuilt(x, [new.get(arg, arg) for arg in x.args])
        return [new.get(root, root) for root in roots]

    def _step(self, places: Sequence[Expr], is_new: Expr, count: int) -> None:
        code = self.code
        values = self._vectorised([u.value for u in self.updates], places, count)
        scattered = {}
        for u, value in zip(self.updates, values, strict=True):
            if u.op and u in self.totals:
                total = self.totals[u]
                counts = TRUE if u.op in _IDEMPOTENT else is_new
                code.assign(total, select(counts, accumulated(u.op, total, value), total))
                continue
            if u.op and count == self.lanes:
                value = select(is_new, value, identity(u.op, value.dtype))
            step = step_of(u.offset, self.inner) if count == self.lanes else None
            if step in (1, -1):
                [lowest] = self._in_lanes(u.offset, [places[0 if step == 1 else -1]])
                value = splat(value, count)
                value = value if step == 1 else shuffle([value], reversed(range(count)))
                code.store(u.buffer, lowest, value, u.op)
            else:
                scattered[u] = splat(value, self.lanes)
        self._scatter(scattered, places[:count])

    def _scatter(self, values: dict[Update, Expr], places: Sequence[Expr]) -> None:
        accesses = [((u.buffer, u.op) if x.is_float else u, u.offset, u) for u, x in values.items()]
        for run in interleaving.runs(accesses, self.lanes):
            first, columns = run[0], [values[u] for u in run]
            rows = (
                interleaving.rows(columns)
                if run[1:]
                else [lane(columns[0], n) for n in range(self.lanes)]
            )
            for n, offset in enumerate(self._in_lanes(first.offset, places)):
                replica = n % _REPLICAS * self.updates[first]
                self.code.store(first.buffer, offset + replica, rows[n], first.op)
