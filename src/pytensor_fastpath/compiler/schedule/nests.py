"""Emits one loop nest of the flat schedule."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytensor_fastpath.compiler.ir.expressions import (
    TRUE,
    Buffer,
    Expr,
    Op,
    Operand,
    accumulated,
    any_lane,
    as_expr,
    cast,
    constant,
    identity,
    maximum,
    minimum,
    select,
    variable,
)
from pytensor_fastpath.compiler.ir.lengths import Length, is_multiple, most, size_of, typical
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.statements import Assign, Builder, If
from pytensor_fastpath.compiler.ir.storage import RUN
from pytensor_fastpath.compiler.ir.traversal import stride, substituted, walk
from pytensor_fastpath.compiler.ir.vectors import across_lanes, lane_numbers, pack
from pytensor_fastpath.compiler.schedule import parallel, pipelining
from pytensor_fastpath.compiler.schedule.divisions import with_shared_reciprocals
from pytensor_fastpath.compiler.schedule.formula import Update, length
from pytensor_fastpath.compiler.schedule.hoisting import hoisting_loop
from pytensor_fastpath.compiler.schedule.interrupts import make_interruptible
from pytensor_fastpath.compiler.schedule.lanes import Lanes, Write
from pytensor_fastpath.compiler.schedule.planning import NestPlan

# Maths functions are inlined in a nest that runs for this many entries.
_HOT_ENTRIES = 512
# Neighbouring rows often add to one entry. Replicas of that entry break the dependency chain.
_REPLICAS = 4
# Private sums are worth their merging if there are this many terms for each of their entries.
_TERMS_PER_PRIVATE_ENTRY = 4
# In a loop of up to this many instructions, the last step is peeled, so the others need no mask.
_CHEAP_STEP = 48
# These give the same result if a term is taken twice.
_IDEMPOTENT = (Op.AND, Op.OR, Op.MAXIMUM, Op.MINIMUM)


def emit(code: Builder, updates: Sequence[Update], plan: NestPlan, repeats: Length = 1) -> None:
    """The nest of updates over the same axes, which a recurrence may run `repeats` times."""
    axes, entries = plan.axes, size_of(map(length, plan.axes))
    ahead: dict[Expr, Expr] = {}
    if typical(entries) * typical(repeats) >= _HOT_ENTRIES:
        terms = iter(with_shared_reciprocals([u.value for u in updates if u.op is Op.ADD]))
        values = [next(terms) if u.op is Op.ADD else u.value for u in updates]
        is_long = axes and plan.step_work > _CHEAP_STEP and not _may_stop_early(updates)
        early = pipelining.computed_ahead(values, axes[-1]) if is_long else []
        stand_ins = [variable("ahead", x.dtype) for x in early]
        values = substituted(values, dict(zip(early, stand_ins, strict=True)))
        varying = {x.payload for x in (*axes, *stand_ins)}
        values = table.inlined(
            [*early, *values], lambda x: bool(axes) and x.sources.isdisjoint(varying)
        )
        ahead, values = dict(zip(stand_ins, values, strict=False)), values[len(early) :]
        updates = [replace(u, value=value) for u, value in zip(updates, values, strict=True)]
    if not axes:
        for u in updates:
            code.store(u.buffer, u.offset, u.value, u.op)
        return
    # Within a recurrence, code for threads is worth compiling only if a step is likely to be long.
    may_split = repeats == 1 or typical(plan.work) >= parallel.PART_WORK
    parts = _part_count(code, updates, plan) if may_split else constant(1)
    shared = _shared_between_parts(updates, axes[0]) if parts.value != 1 else {}
    replicas = dict.fromkeys(shared, constant(1))
    for u in updates:
        cost = u.buffer.size * _REPLICAS * _TERMS_PER_PRIVATE_ENTRY if u.op else 0
        if u.op and _is_scattered(u, plan) and typical(cost) <= typical(entries):
            shared[u.buffer] = u.op
            replicas[u.buffer] = select(cost * parts <= entries, _REPLICAS, 1)
    private = {
        b: parallel.PrivateSums(code, b, b.size, op, parts * replicas[b], plan.lanes)
        for b, op in shared.items()
    }
    with parallel.each_part(code, parts, plan.work) as part:
        copies = {
            b: [
                sums.copy(part * replicas[b] + minimum(n, replicas[b] - 1))
                for n in range(replicas[b].value or _REPLICAS)
            ]
            for b, sums in private.items()
        }
        redirected = [
            replace(u, buffer=copies[u.buffer][0]) if u.buffer in copies else u for u in updates
        ]
        unit = plan.lanes if len(axes) == 1 else 1
        span = parallel.bounds(as_expr(length(axes[0])), unit, part, parts)
        replicated = {c[0]: c for c in copies.values()}
        _NestEmitter(code, redirected, plan, replicated, ahead).emit(0, *span)
    for sums in private.values():
        sums.merge()


def _run_start(plan: NestPlan) -> Expr | None:
    """Where the lanes' run of labels starts, if no vector of the nest straddles two runs."""
    inner = plan.axes[-1]
    is_aligned = RUN % plan.lanes == 0 and is_multiple(length(inner), RUN)
    return inner & -RUN if is_aligned else None


def _is_scattered(update: Update, plan: NestPlan) -> bool:
    offset = update.offset
    if (run := _run_start(plan)) is not None:
        [offset] = substituted([offset], {run: variable("run")})
    return stride(offset, plan.axes[-1]) is None


def _shared_between_parts(updates: Sequence[Update], outer: Expr) -> dict[Buffer, Op]:
    """The sums that more than one part may add to."""
    offsets = defaultdict(set)
    for u in updates:
        offsets[u.buffer].add(u.offset)

    def is_shared(u: Update) -> bool:
        step = stride(u.offset, outer)
        return step is None or step.value == 0 or len(offsets[u.buffer]) > 1

    return {u.buffer: u.op for u in updates if u.op and is_shared(u)}


def _part_count(code: Builder, updates: Sequence[Update], plan: NestPlan) -> Expr:
    axes = plan.axes
    is_ordered = any(u.op is None and stride(u.offset, i) is None for u in updates for i in axes)
    if is_ordered or most(plan.work) < 2 * parallel.PART_WORK:  # in a scatter, the last store wins
        return constant(1)
    private = sum(buffer.size for buffer in _shared_between_parts(updates, axes[0]))
    affordable = size_of(map(length, axes)) // (maximum(private, 1) * 4 * _TERMS_PER_PRIVATE_ENTRY)
    # The last vector overlaps the one before, which must be of the same part.
    steps = length(axes[0]) // (2 * plan.lanes if len(axes) == 1 else 1)
    wanted = parallel.part_count(plan.work, steps, affordable)
    return parallel.bounded(code, wanted, parallel.MOST_PARTS)


def _is_check(update: Update) -> bool:
    """An `any` or an `all`, whose total is a scalar, as LLVM carries vectors of bools badly."""
    return update.value.dtype == "bool" and update.op in (Op.AND, Op.OR)


def _may_stop_early(updates: Sequence[Update]) -> bool:
    return len(updates) == 1 and _is_check(updates[0])


class _NestEmitter:
    def __init__(
        self,
        code: Builder,
        updates: Sequence[Update],
        plan: NestPlan,
        replicas: dict[Buffer, list[Buffer]],
        ahead: dict[Expr, Expr],
    ) -> None:
        """`ahead` has the value of each variable that is computed one step before it is read."""
        self.code, self.updates, self.plan, self.replicas = code, updates, plan, replicas
        self.ahead = ahead
        self.totals: dict[Update, Expr] = {}

    def emit(self, level: int, start: Operand, stop: Operand) -> None:
        """Emits loops from `level` inwards. A sum stays in a register while its offset is fixed."""
        code, plan, inside = self.code, self.plan, self.plan.axes[level:]
        sums = {
            u: u.op
            for u in self.updates
            if u.op and u not in self.totals and not any(map(u.offset.varies_with, inside))
        }
        for u, op in sums.items():
            lanes = 1 if _is_check(u) else plan.lanes
            self.totals[u] = code.variable("total", identity(op, u.value.dtype), lanes)
        if len(inside) > 1:
            with hoisting_loop(code, inside[0], start, stop):
                self.emit(level + 1, 0, length(inside[1]))
            make_interruptible(code, plan.work_within(level + 1), length(inside[0]))
        else:
            self._vectors(as_expr(start), as_expr(stop))
        for u, op in sums.items():
            code.store(u.buffer, u.offset, across_lanes(op, self.totals[u]), op)

    def _vectors(self, start: Expr, stop: Expr) -> None:
        """The inner loop. Its last vector overlaps the one before, so sums mask repeated lanes."""
        code, inner, width = self.code, self.plan.axes[-1], self.plan.lanes
        count = length(inner)
        if most(count) <= width and isinstance(count, int):
            is_new = pack([constant(n < count, "bool") for n in range(width)])
            return self._step(Lanes(inner, 0, width, count), TRUE if count == width else is_new)

        carried = {x: code.variable("ahead", constant(0, x.dtype), width) for x in self.ahead}

        def step(first: Expr, at: Expr | None = None) -> None:
            """With `at`, the lanes before that entry are repeats."""
            lanes, is_new = Lanes(inner, first, width), TRUE
            lanes.variables |= carried
            if at is not None:
                is_new = lane_numbers(width, "int32") >= cast(at - first, "int32")
            self._step(lanes, is_new)

        is_whole = is_multiple(count, width)
        is_peeled = not is_whole and self.plan.step_work <= _CHEAP_STEP
        end = stop - stop % width if is_peeled else stop
        with hoisting_loop(code, inner, start - width if carried else start, end, width):
            current = inner if is_whole or is_peeled else minimum(inner, count - width)
            following = minimum(inner + width, count - width)
            if self.plan.step_work > _CHEAP_STEP:
                values = [*self.ahead.values(), *(u.value for u in self.updates)]
                code.add(*pipelining.prefetches(values, inner, following if carried else current))
            early, _ = self._in_lanes(Lanes(inner, following, width), [*self.ahead.values()])
            early = [code.variable("next", x, width) for x in early]
            first = len(code.body)
            step(current, None if current is inner else inner)
            rest = slice(first, len(code.body))
            code.add(*map(Assign, carried.values(), early))
        if carried:  # the first round only computes ahead. The invariants are hoisted by now.
            body: Any = code.body[-1].body  # type: ignore[union-attr]
            body[rest] = [If(inner >= start, body[rest], [])]
        make_interruptible(code, self.plan.step_work, count // width)
        if is_peeled:
            with code.when(end < stop):
                step(stop - width, end)

    def _step(self, lanes: Lanes, is_new: Expr) -> None:
        """An `any` or an `all` on its own reads no further once its answer is known."""
        first, is_open = self.updates[0], TRUE
        if _may_stop_early(self.updates) and first in self.totals:
            is_open = ~self.totals[first] if first.op is Op.OR else self.totals[first]
        with self.code.when(is_open):
            self._update(lanes, is_new)

    def _in_lanes(
        self, lanes: Lanes, values: Sequence[Expr], offsets: Sequence[Expr] = ()
    ) -> tuple[list[Expr], list[Expr]]:
        """The values as vectors, and the offsets. In both, a run's label is one scalar."""
        roots = [*values, *offsets]
        if (run := _run_start(self.plan)) is not None and run in walk(roots):
            roots = substituted(roots, {run: self.code.variable("run", lanes.in_lane(run, 0))})
        return lanes.values(roots[: len(values)]), roots[len(values) :]

    def _update(self, lanes: Lanes, is_new: Expr) -> None:
        writes = []
        values, offsets = [u.value for u in self.updates], [u.offset for u in self.updates]
        for u, value, offset in zip(
            self.updates, *self._in_lanes(lanes, values, offsets), strict=True
        ):
            if u.op and u in self.totals:
                if _is_check(u):
                    value = any_lane(value) if u.op is Op.OR else ~any_lane(~value)
                total, counts = self.totals[u], TRUE if u.op in _IDEMPOTENT else is_new
                self.code.assign(total, select(counts, accumulated(u.op, total, value), total))
                continue
            if u.op and lanes.count == lanes.width:
                value = select(is_new, value, identity(u.op, value.dtype))
            writes.append(Write(u.buffer, offset, value, u.op))
        lanes.store(self.code, writes, self.replicas)
