"""Chooses the order of a nest's loops, and the axis that goes into vector lanes."""

from collections.abc import Sequence
from typing import NamedTuple

from pytensor_fastpath.compiler.ir.expressions import Expr, Op
from pytensor_fastpath.compiler.ir.lengths import Length, least, size_of, typical
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.traversal import step_of, stride, walk
from pytensor_fastpath.compiler.schedule.formula import Index, Update, length
from pytensor_fastpath.compiler.schedule.lanes import lane_bytes
from pytensor_fastpath.compiler.schedule.machine import Machine

# The cost of adding up a vector's lanes. All costs are in vector instructions.
_ACROSS_LANES = 10
# Entries this far apart share no cache line, and the CPU does not fetch them ahead.
_FAR = 256


class NestPlan(NamedTuple):
    axes: Index  # from the outermost to the one in the lanes
    lanes: int
    step_work: int  # the cost of one vector step
    row_work: int = 0  # the overhead of one run along the last axis

    def work_within(self, level: int) -> Length:
        """The cost of the loops from `level` inwards."""
        if not self.axes:
            return self.step_work
        vectors = (length(self.axes[-1]) + (self.lanes - 1)) // self.lanes
        return (vectors * self.step_work + self.row_work) * size_of(
            map(length, self.axes[level:-1])
        )

    @property
    def work(self) -> Length:
        return self.work_within(0)


def _distance(offset: Expr, index: Expr) -> int | None:
    """The typical size of the stride, or None if it varies. An unknown stride counts as `_FAR`."""
    if (step := stride(offset, index)) is None:
        return None
    try:
        return abs(typical(step)) or (_FAR if step.value is None else 0)
    except (AttributeError, KeyError):
        return _FAR


def access_cost(offset: Expr, index: Expr, lanes: int) -> int:
    distance = _distance(offset, index)
    if distance in (0, 1):
        return 1
    return lanes * (1 if distance and distance < _FAR else 2)


def _in_memory_order(axes: Sequence[Expr], offsets: Sequence[Expr]) -> Sequence[Expr]:
    """Sorts the axes into the memory order of the first array that varies along them all."""
    for offset in offsets if axes[1:] else ():
        steps = {index: _distance(offset, index) or 0 for index in axes}
        if all(steps.values()):
            return sorted(axes, key=steps.__getitem__, reverse=True)
    return axes


def _most_lanes(count: Length) -> int:
    """A short axis is padded to a whole vector. Any other must fill one."""
    is_known = isinstance(count, int)
    return 1 << ((count - 1).bit_length() if is_known else least(count).bit_length() - 1)


def plan(updates: Sequence[Update], machine: Machine) -> NestPlan:
    axes, values = updates[0].axes, [u.value for u in updates]
    if not axes:
        return NestPlan((), 1, sum(map(table.cost, walk(values))))

    def with_lanes_along(inner: Expr) -> NestPlan:
        reached = walk(values, lambda x: x.op is Op.LOAD or not x.varies_with(inner))
        operations = [x for x in reached if x.varies_with(inner)]
        offsets = [x.args[0] for x in operations if x.op is Op.LOAD] + [u.offset for u in updates]
        is_streamed = all(step_of(x, inner) in (0, 1) for x in offsets)
        itemsize = lane_bytes({x.dtype for x in (*operations, *values)}, is_streamed)
        lanes = min(machine.lanes(itemsize), _most_lanes(length(inner)))
        work = sum(map(table.cost, operations)) + sum(access_cost(x, inner, lanes) for x in offsets)
        outer = _in_memory_order([index for index in axes if index is not inner], offsets)
        sums = [u for u in updates if not u.offset.varies_with(inner) and u.offset.sources]
        return NestPlan((*outer, inner), lanes, work, _ACROSS_LANES * len(sums) + 2)

    return min(map(with_lanes_along, reversed(axes)), key=lambda option: typical(option.work))
