"""The flat schedule: as few loop nests as the order of a formula's updates allows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from pytensor_fastpath.compiler.ir.expressions import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    Op,
    as_expr,
    combined,
    constant,
    differs,
    load,
    select,
)
from pytensor_fastpath.compiler.ir.kernels import BLOCK, LAST_OUTCOMES, Kernel, invoke
from pytensor_fastpath.compiler.ir.lengths import (
    Length,
    size_of,
    typical,
)
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.statements import (
    OUT_OF_BOUNDS,
    Allocate,
    Builder,
    Free,
    Leave,
    Status,
)
from pytensor_fastpath.compiler.ir.traversal import substituted, walk
from pytensor_fastpath.compiler.schedule import nests, parallel, planning
from pytensor_fastpath.compiler.schedule.formula import (
    BufferView,
    Formula,
    Invocation,
    Recurrence,
    Task,
    Update,
    length,
)
from pytensor_fastpath.compiler.schedule.formula import nests as nests_over
from pytensor_fastpath.compiler.schedule.hoisting import hoisting_loop
from pytensor_fastpath.compiler.schedule.interrupts import make_interruptible
from pytensor_fastpath.compiler.schedule.machine import Machine

# A value that costs more vector instructions than this is stored for later loops, not recomputed.
_WORTH_KEEPING = 12
# The assumed cost of a called program, in vector instructions for each entry of its arrays.
_WORK_OF_A_CALL = 4
# Smaller buffers are not worth freeing before the kernel ends.
_FREED_ENTRIES = 512


def schedule(formula: Formula, machine: Machine, guards: Sequence[Expr] = ()) -> Kernel:
    code = Builder()
    roots = [result.buffer for result in formula.results]
    tasks = _Tasks(formula, machine, roots)
    flags = list(formula.errors.values())
    code.add(*(Allocate(flag, constant(1)) for flag in flags))

    def run() -> None:
        for flag in flags:
            code.store(flag, 0, FALSE)
        tasks.emit(code)

    if not tasks.speculated_checks:
        run()
    else:
        _speculating(code, tasks.speculated_checks, run)
    # Report a bad index first, as the other checks have then seen the wrong entry.
    for failure in sorted(formula.errors, key=lambda x: x not in (OUT_OF_BOUNDS, *Status)):
        code.require(~load(formula.errors[failure]), failure)
    parallel.release_gil(opening := Builder(), tasks.work)
    body = [*opening.body, *code.body]
    return Kernel(formula.arguments, formula.results, body, guards, formula.prologue)


def _speculating(
    code: Builder, checks: Sequence[tuple[Expr, Expr, Expr]], run: Callable[[], None]
) -> None:
    """Assumes each check's outcome from the last call, and reruns until all guesses are right."""
    outcomes = load(BLOCK, LAST_OUTCOMES)
    bits = [constant(1 << n % 63) for n in range(len(checks))]
    for (stand_in, usual, _), bit in zip(checks, bits, strict=True):
        code.assign(stand_in, usual ^ differs(outcomes & bit, 0))
    # Each run corrects at least one more guess, as no check depends on itself.
    with code.repeat_while(again := code.variable("again", TRUE)):
        run()
        code.assign(again, combined(Op.OR, (guess ^ flag for guess, _, flag in checks)))
        with code.when(again):
            for stand_in, _, flag in checks:
                code.assign(stand_in, flag)
            failed = (
                select(x ^ usual, bit, 0) for (x, usual, _), bit in zip(checks, bits, strict=True)
            )
            code.store(BLOCK, LAST_OUTCOMES, combined(Op.OR, failed))


def _buffers(sources: Iterable[object]) -> list[Buffer]:
    return sorted((x for x in sources if isinstance(x, Buffer)), key=lambda buffer: buffer.number)


class _Tasks:
    """All that a formula's results and effects need, to be emitted in a good order."""

    def __init__(
        self,
        formula: Formula,
        machine: Machine,
        results: Sequence[Buffer] = (),
        commits: Sequence[Update] = (),
        repeats: Length = 1,
    ) -> None:
        self.formula, self.machine, self.repeats = formula, machine, repeats
        self.results, self.commits = set(results), commits
        self.reads: dict[Task, list[Buffer]] = {}  # for each task that is yet to be emitted
        self.writes: dict[Task, list[Buffer]] = defaultdict(list)
        self.phases: dict[Buffer, list[dict[Task, None]]] = {}  # the tasks yet to be emitted
        self.steps: dict[Recurrence, _Tasks] = {}
        self.unallocated: dict[Buffer, bool] = {}  # whether each buffer starts as zeros
        self.speculated_checks: list[tuple[Expr, Expr, Expr]] = []
        self.sources: set[object] = set()
        self.work: Length = 0
        needed = [*results, *(b for u in commits for b in _buffers(u.value.sources))]
        needed += [buffer for update in formula.effects for buffer in self._add(update)]
        while needed:
            for buffer in needed:
                needed += self._define(buffer)
            self.speculated_checks = [
                check for check in formula.speculated_checks if check[0].payload in self.sources
            ]
            needed = [
                b
                for check in self.speculated_checks
                for b in _buffers(check[2].sources)
                if b not in self.phases
            ]

    def _define(self, buffer: Buffer) -> list[Buffer]:
        if buffer in self.phases or (definition := self.formula.definitions.get(buffer)) is None:
            return []
        phases = [dict.fromkeys(phase) for phase in definition.phases()]
        if buffer not in self.results:
            self.unallocated[buffer] = definition.is_zeroed
        elif definition.is_zeroed:
            zero = constant(0, buffer.dtype)
            phases.insert(
                0,
                {Update(buffer, i, zero, axes): None for (i,), axes in nests_over((buffer.size,))},
            )
        self.phases[buffer] = [phase for phase in phases if phase]
        tasks = [task for phase in phases for task in phase]
        for task in tasks:
            self.writes[task].append(buffer)
        return [read for task in tasks if task not in self.reads for read in self._add(task)]

    def _add(self, task: Task) -> list[Buffer]:
        """Records what a task reads, and returns the buffers that must be defined for it."""
        if isinstance(task, Update):
            self.sources |= (sources := task.value.sources | task.offset.sources)
            self.reads[task] = _buffers(sources)
            return self.reads[task]
        if isinstance(task, Invocation):
            sources = frozenset().union(*(x.address.sources for x in task.arguments))
            self.sources |= sources
            self.reads[task] = _buffers(sources)
            return [*self.reads[task], *(x.buffer for x in task.results)]
        step = self.steps[task] = _Tasks(
            task.formula, self.machine, (), task.commits, self.repeats * task.count
        )
        self.sources |= (sources := task.condition.sources.union(step.sources))
        written = dict.fromkeys(u.buffer for u in (*task.commits, *task.formula.effects))
        self.reads[task] = [
            b for b in _buffers(sources) if b not in written and b not in step.phases
        ]
        return [*self.reads[task], *written]

    def _is_ready(self, task: Task) -> bool:
        if any(self.phases.get(buffer) for buffer in self.reads[task]):
            return False
        return all(task in self.phases[buffer][0] for buffer in self.writes[task])

    def emit(self, code: Builder) -> None:
        """The smallest nest goes first, so that as much as possible is ready for the large ones."""
        while self.reads:
            groups: dict[object, list[Task]] = defaultdict(list)
            for task in filter(self._is_ready, self.reads):
                groups[frozenset(task.axes) if isinstance(task, Update) else task].append(task)
            group = min(groups.values(), key=lambda tasks: _entries(tasks[0]))
            read = [buffer for task in group for buffer in self.reads.pop(task)]
            for task in group:
                self._begin(code, task)
            if isinstance(group[0], Recurrence):
                self._recurrence(code, group[0])
            elif isinstance(task := group[0], Invocation):
                code.pass_on(invoke(code, task.program, task.arguments, task.results))
                arrays = (*task.arguments, *task.results)
                self.work += sum(x.size for x in arrays) * _WORK_OF_A_CALL
            else:
                self._nest(code, [task for task in group if isinstance(task, Update)])
            readers = Counter(buffer for reads in self.reads.values() for buffer in reads)
            readers.update(b for u in self.commits for b in _buffers(u.value.sources))
            for buffer in dict.fromkeys(read):
                is_scratch = buffer in self.phases and buffer not in self.results
                if (
                    is_scratch
                    and not readers[buffer]
                    and self.repeats == 1
                    and typical(buffer.size) >= _FREED_ENTRIES
                ):
                    code.add(Free(buffer))
        by_axes = defaultdict(list)
        for update in self.commits:
            by_axes[frozenset(update.axes)].append(update)
        for updates in by_axes.values():
            self._nest(code, updates)

    def _begin(self, code: Builder, task: Task) -> None:
        for buffer in self.writes[task]:
            if buffer in self.unallocated:
                code.add(Allocate(buffer, as_expr(buffer.size), self.unallocated.pop(buffer)))
            del self.phases[buffer][0][task]
            if not self.phases[buffer][0]:
                del self.phases[buffer][0]

    def _recurrence(self, code: Builder, recurrence: Recurrence) -> None:
        step, count = self.steps[recurrence], recurrence.count
        with code.when(recurrence.condition), code.block() as whole:
            with hoisting_loop(code, recurrence.step, 0, count):
                step.emit(code)
                with code.when(FALSE if recurrence.until is None else recurrence.until):
                    code.add(Leave(whole))
            make_interruptible(code, step.work + 1, count)
        self.work += step.work * count

    def _nest(self, code: Builder, updates: list[Update]) -> None:
        plan = planning.plan(updates, self.machine)
        self.work += plan.work
        if plan.axes and (kept := self._keep_for_later(code, updates, plan.axes)):
            plan = planning.plan(updates := [*updates, *kept], self.machine)
        nests.emit(code, updates, plan, self.repeats)

    def _keep_for_later(
        self, code: Builder, updates: list[Update], axes: Sequence[Expr]
    ) -> list[Update]:
        """Stores what a later nest would compute again at some cost, and has that nest load it."""
        indices = {index.payload for index in axes}

        def is_leaf(x: Expr) -> bool:
            return x.op is Op.LOAD or not indices <= x.sources

        later = [t for t in self.reads if isinstance(t, Update) and indices <= t.value.sources]
        values = [u.value for u in later]
        wanted = set(walk(values, is_leaf))
        costs: dict[Expr, int] = {}
        costly: dict[Expr, None] = {}
        for x in walk((u.value for u in updates), is_leaf):
            if x in wanted and indices <= x.sources:
                is_load = x.op is Op.LOAD
                costs[x] = (
                    planning.access_cost(x.args[0], axes[-1], 8) if is_load else table.cost(x)
                )
                costs[x] += 0 if is_load else sum(costs.get(arg, 0) for arg in set(x.args))
                if costs[x] > _WORTH_KEEPING:
                    costly[x], costs[x] = None, 1
        shape, stores = tuple(map(length, axes)), {}
        for x in walk(values, lambda x: x in costly or is_leaf(x)):
            if x in costly:
                buffer = code.allocate("kept", x.dtype, size_of(shape))
                self.phases[buffer] = []
                stores[x] = Update(
                    buffer, BufferView.of(buffer, shape).offset(tuple(axes)), x, updates[0].axes
                )
        loads = {x: load(u.buffer, u.offset) for x, u in stores.items()}
        for update, value in zip(later, substituted(values, loads), strict=True):
            update.value = value
            self.reads[update] = _buffers(value.sources | update.offset.sources)
        return list(stores.values())


def _entries(task: Task) -> int:
    if isinstance(task, Invocation):
        return 0
    return typical(task.count if isinstance(task, Recurrence) else size_of(map(length, task.axes)))
