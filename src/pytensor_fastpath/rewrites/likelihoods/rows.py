"""The part of a graph that maps rows of constant data, and how to build it on other rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from math import prod
from operator import or_

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath import compat
from pytensor_fastpath.blocks import Array
from pytensor_fastpath.graphs.patterns import along, scalar_op_of
from pytensor_fastpath.graphs.walks import Walk, walked
from pytensor_fastpath.ops.labels.ops import Gather
from pytensor_fastpath.rewrites.likelihoods import costs
from pytensor_fastpath.rewrites.likelihoods.groups import RowGroups, identical_rows
from pytensor_fastpath.rewrites.likelihoods.roles import (
    Role,
    RowMetadata,
    RowReduction,
    reduction_of,
    row_roles,
)

# A set of `Data`, as a bit mask. A Python set's order differs between processes, which would change
# the compiled code and miss the cache.
DataSet = int


@dataclass(eq=False)
class Data:
    """A constant with an entry, or a few, for each row."""

    constant: Variable
    axis: int
    data: DataSet  # the set that holds only this constant

    @cached_property
    def table(self) -> Array:
        """The constant as a matrix, with the rows first and all other axes flattened."""
        moved = np.moveaxis(self.constant.data, self.axis, 0)
        return moved.reshape(len(moved), -1)

    def constant_of(self, table: Array) -> Variable:
        shape = np.delete(self.constant.data.shape, self.axis)
        values = np.moveaxis(table.reshape(len(table), *shape), 0, self.axis)
        tensor_type = pt.TensorType(values.dtype.name, values.shape)
        values = values if table.flags.f_contiguous else np.ascontiguousarray(values)
        return pt.TensorConstant(tensor_type, values, name=self.constant.name)


@dataclass(eq=False)
class Step:
    """A node that maps each row on its own, or one that reduces the rows."""

    node: Apply
    axis: int | None  # the axis of the rows in the outputs; None for a reduction
    roles: dict[int, Role]  # by input position; `_merge_factors` leaves out merged inputs
    operands: dict[int, "Step | Data"]  # the inputs that have rows
    reduction: RowReduction | None = None
    data: DataSet = field(init=False)  # the constants that the step depends on

    def __post_init__(self) -> None:
        self.data = union(self.operands.values())

    @property
    def width(self) -> int:
        """The number of entries per row, in the step's widest input or output."""
        sides = [(self.node.inputs[n], self.roles[n]) for n in self.operands]
        sides.append((self.node.outputs[0], self.axis))
        shapes = [(x.type.shape, axis) for x, axis in sides if isinstance(axis, int)]
        widths = (prod(n or 1 for a, n in enumerate(shape) if a != axis) for shape, axis in shapes)
        return max(widths, default=1)

    @property
    def work(self) -> float:
        """The time that the step takes for one row, in the units of `costs`."""
        if isinstance(self.node.op, (Gather, *compat.INDEX_READS)):
            return self.width * costs.LOOKUP
        return self.width * costs.of_function(scalar_op_of(self.node.outputs[0]))


def union(items: Iterable[Step | Data]) -> DataSet:
    return reduce(or_, (item.data for item in items), 0)


class Rows:
    """Finds the steps over rows of one length, whose only inputs with rows are constants."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.steps: list[Step] = []  # in topological order
        self._data: dict[tuple[tuple[Variable, ...], int], Data] = {}
        self._known: dict[tuple[Apply, int], Step | None] = {}
        self._groups: dict[DataSet, RowGroups | None] = {}

    def members(self, data: DataSet) -> list[Data]:
        return [item for item in self._data.values() if item.data & data]

    def groups(self, data: DataSet) -> RowGroups | None:
        """Groups the rows on which this data is identical. None if too few rows repeat."""
        if data not in self._groups:
            tables = [item.table for item in self.members(data)]
            self._groups[data] = identical_rows(tables, self.length)
        return self._groups[data]

    def mapping(self, node: Apply, axis: int) -> Step | None:
        return walked(self._mapping, node, axis, known=self._known)

    def reducing(self, node: Apply, reduction: RowReduction) -> Step | None:
        for x, role in zip(node.inputs, reduction.roles, strict=True):
            if isinstance(role, int) and x.owner is not None:
                self.mapping(x.owner, role)
        return self._step(node, None, reduction.roles, reduction)

    def _mapping(self, node: Apply, axis: int) -> Walk[Step | None]:
        if not all(isinstance(x.type, DenseTensorType) for x in node.outputs):
            return None
        if (roles := row_roles(node, axis, self.length)) is None:
            return None
        for x, role in zip(node.inputs, roles, strict=True):
            if isinstance(role, int) and x.owner is not None and not (yield x.owner, role):
                return None
        return self._step(node, axis, roles)

    def _step(
        self,
        node: Apply,
        axis: int | None,
        roles: list[Role],
        reduction: RowReduction | None = None,
    ) -> Step | None:
        operands: dict[int, Step | Data] = {}
        for place, (x, role) in enumerate(zip(node.inputs, roles, strict=True)):
            if isinstance(role, int):
                operand = self._known[x.owner, role] if x.owner else self._constant(x, role)
                if operand is None or x.type.shape[role] not in (self.length, None):
                    return None
                operands[place] = operand
        merged = self._merge_factors(node, operands)
        kept = {place: role for place, role in enumerate(roles) if place not in merged}
        self.steps.append(step := Step(node, axis, kept, operands, reduction))
        return step

    def _constant(self, x: Variable, axis: int) -> Data | None:
        is_data = isinstance(x, pt.TensorConstant) and x.data.dtype.kind in "biuf"
        if not is_data or not 0 < x.data.size <= costs.MAX_COLUMNS * self.length:
            return None
        if x.data.shape[axis] != self.length:
            return None
        return self._data.setdefault(((x,), axis), Data(x, axis, 1 << len(self._data)))

    def _merge_factors(self, node: Apply, operands: dict[int, Step | Data]) -> list[int]:
        """Merges the data in `b * x1 * x2` into one column. Returns the positions that go."""
        factors = {place: x for place, x in operands.items() if isinstance(x, Data)}
        is_product = len(factors) > 1 and isinstance(scalar_op_of(node.outputs[0]), ps.Mul)
        if not is_product or node.outputs[0].dtype != "float64":
            return []
        first, *others = factors
        key = tuple(x.constant for x in factors.values()), factors[first].axis
        if key not in self._data:
            try:
                product = np.ones(np.broadcast_shapes(*(x.data.shape for x in key[0])))
                with np.errstate(all="raise"):
                    for x in key[0]:
                        product *= x.data
            except (FloatingPointError, ValueError):
                return []
            self._data[key] = Data(pt.constant(product), key[1], 1 << len(self._data))
        operands[first] = self._data[key]
        for place in others:
            del operands[place]
        return others

    def needed_by(self, roots: Iterable[Step]) -> list[Step]:
        """The roots and the steps that they depend on, in topological order."""
        needed: set[Step | Data] = set(roots)
        for step in reversed(self.steps):
            if step in needed:
                needed.update(step.operands.values())
        return [step for step in self.steps if step in needed]


def countable_reduction(node: Apply) -> RowReduction | None:
    """The node's reduction, if it has enough rows and a dtype that can hold their weights."""
    reduction = reduction_of(node)
    if reduction is None or reduction.length < max(costs.MIN_ROWS, 2):
        return None
    is_float = node.outputs[0].dtype in ("float32", "float64")
    return reduction if is_float or reduction.summand is None else None


def has_long_constants(fgraph: FunctionGraph) -> bool:
    constants = (x for x in fgraph.clients if isinstance(x, pt.TensorConstant))
    return any(x.data.size >= costs.MIN_ROWS for x in constants)


def unneeded(steps: Sequence[Step], replaced: Iterable[Step], fgraph: FunctionGraph) -> list[Step]:
    """Which `steps`, in topological order, leave the graph along with those `replaced`."""
    dead_nodes = {step.node for step in replaced}
    for step in reversed(steps):
        if all(client in dead_nodes for client in clients(step, fgraph)):
            dead_nodes.add(step.node)
    return [step for step in steps if step.node in dead_nodes]


def clients(step: Step, fgraph: FunctionGraph) -> Iterator[Apply]:
    """The nodes that read a step's values. `Shape` does not count, since stock infers shapes."""
    nodes = (client for x in step.node.outputs for client, _ in fgraph.clients.get(x, ()))
    return (node for node in nodes if not isinstance(node.op, Shape | Shape_i))


def _applied(op: Op, inputs: list[Variable]) -> list[Variable]:
    """A derivative's inner graph has the old number of rows in its types, so it is inlined."""
    is_derivative = isinstance(op, compat.FUSIBLE_GRAPHS) and not hasattr(op, "build_inner_graph")
    if not is_derivative:
        return list(op(*inputs, return_list=True))
    copies = dict(zip(op.fgraph.inputs, inputs, strict=True))
    for node in op.fgraph.toposort():
        results = _applied(node.op, [copies.get(x, x) for x in node.inputs])
        copies |= zip(node.outputs, results, strict=True)
    return [copies[x] for x in op.fgraph.outputs]


def rebuilt(
    steps: Sequence[Step],
    table_of: Callable[[Data], Array],
    weights: Array,
    keeps_data: bool = False,
) -> dict[Step, list[Variable]]:
    """Rebuilds each step on the rows that `table_of` gives. Sums weight them by `weights`.

    A product's weights are folded into a copy of its constant, unless it `keeps_data`.
    """
    built: dict[Step, list[Variable]] = {}
    constants: dict[Data, Variable] = {}
    counts = {dtype: pt.constant(weights.astype(dtype)) for dtype in ("float32", "float64")}
    weighted: dict[tuple[Variable, int, int, str], Variable] = {}

    def new_input(step: Step, place: int) -> Variable:
        old, role, operand = step.node.inputs[place], step.roles[place], step.operands.get(place)
        if isinstance(operand, Step):
            return built[operand][old.index]
        if operand is not None:
            if operand not in constants:
                constants[operand] = operand.constant_of(table_of(operand))
            return constants[operand]
        if role is RowMetadata.ROW_NUMBER:
            shape = [1 if n == 1 else -1 for n in old.data.shape]
            return pt.constant(np.arange(len(weights), dtype="int64").reshape(shape))
        return pt.constant(len(weights), dtype="int64") if role is RowMetadata.LENGTH else old

    for step in steps:
        inputs = [new_input(step, place) for place in step.roles]
        if step.reduction and step.reduction.summand:
            place, ndim, axis = step.reduction.summand
            if keeps_data and isinstance(step.node.op, Dot):
                place, axis = 1 - place, 1 - axis
            key = inputs[place], ndim, axis, step.node.outputs[0].dtype
            if key not in weighted:
                weighted[key] = inputs[place] * along(counts[key[3]], axis, ndim)
            inputs[place] = weighted[key]
        built[step] = _applied(step.node.op, inputs)
        for old, new in zip(step.node.outputs, built[step], strict=True):
            copy_stack_trace(old, new)
    return built
