"""Takes the batch axis off a formula over pairs, and puts it back on the loops that replace it."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Max, Min, Sum

from pytensor_fastpath.graphs.patterns import op_of, varying_axes
from pytensor_fastpath.rewrites.pairwise.ops import PairMap


def broadcasts_to_four_axes(node: Apply) -> bool:
    """Whether the result has four axes and no operand does. The first is taken as the batch."""
    if not isinstance(node.op, Elemwise) or len(node.outputs) > 1:
        return False
    return len(varying_axes(node.outputs[0])) == 4 > max(len(varying_axes(x)) for x in node.inputs)


def _without(items: Sequence[Any], axis: int) -> list[Any]:
    return [*items[:axis], *items[axis + 1 :]]


def has_known_members(x: Variable, axis: int) -> bool:
    return None not in _without(x.type.shape, axis)


class Batch:
    """The elementwise Ops and reductions that follow from such nodes, for one member of a batch."""

    def __init__(self, fgraph: FunctionGraph) -> None:
        self.axes: dict[Variable, int] = {}  # the batch axis of each variable that is taken in
        self.members: dict[Variable, Variable] = {}  # each of those, for one member
        self.totals: set[Variable] = set()  # the variables yet to be reduced over the batch
        self.sources: dict[Variable, tuple[Variable, int]] = {}  # each input's source and axis
        self._entered: dict[tuple[Variable, int], Variable] = {}
        self._needs: dict[Variable, set[Variable]] = {}  # the members that a variable waits for
        taken = set()
        for node in fgraph.toposort():
            if self._take(node):
                taken.add(node)
                continue
            needs = {x for x in node.inputs if x in self.members}
            needs = needs.union(*(self._needs.get(x, ()) for x in node.inputs))
            self._needs.update(dict.fromkeys(node.outputs, needs))
        self.results = [
            x
            for x in self.members
            if x in self.totals or any(client not in taken for client, _ in fgraph.clients[x])
        ]
        self.graph = FunctionGraph(outputs=[self.members[x] for x in self.results], clone=False)

    def _take(self, node: Apply) -> bool:
        op, out = node.op, node.outputs[0]
        axes = {self.axes[x] for x in node.inputs if x in self.axes}
        if not axes and broadcasts_to_four_axes(node):
            axes = {varying_axes(out)[0]}
        if len(axes) != 1 or len(node.outputs) > 1:
            return False
        [axis] = axes
        if isinstance(op, Elemwise) and all(has_known_members(x, axis) for x in node.inputs):
            self.members[out] = op(*(self._member(x, axis) for x in node.inputs))
            self.axes[out] = axis
        elif isinstance(op, DimShuffle) and axis in op.new_order:
            self.members[out] = _shuffled(self.members[node.inputs[0]], op, axis)
            self.axes[out] = op.new_order.index(axis)
        elif isinstance(op, Sum | Max | Min):
            gone = range(node.inputs[0].ndim) if op.axis is None else op.axis
            member = self.members[node.inputs[0]]
            self.members[out] = _reduced(member, op, [a - (a > axis) for a in gone if a != axis])
            if axis in gone:
                self.totals.add(out)
                self._needs[out] = {out}
            else:
                self.axes[out] = axis - sum(a < axis for a in gone)
        else:
            return False
        return True

    def _member(self, x: Variable, axis: int) -> Variable:
        if self.axes.get(x) == axis:
            return self.members[x]
        if (x, axis) not in self._entered:
            self._entered[x, axis] = self._enter(x, axis)
        return self._entered[x, axis]

    def _enter(self, x: Variable, axis: int) -> Variable:
        if isinstance(x, Constant) and x.type.shape[axis] == 1:
            return pt.constant(x.data.squeeze(axis))
        # Look through a DimShuffle, so that a set is still seen to be paired with itself.
        if isinstance(op := op_of(x), DimShuffle) and op.new_order[axis] != "x":
            source_axis = op.new_order[axis]
            return _shuffled(self._member(x.owner.inputs[0], source_axis), op, source_axis)
        member_type = pt.TensorType(x.dtype, _without(x.type.shape, axis))
        needs = self._needs.get(x, set()) | ({x} & self.members.keys())
        earlier = [member for y, member in self.members.items() if y in needs]
        # This Op never runs. It keeps a loop from being merged with one whose result it needs.
        stand_in = FromFunctionOp(lambda: None, [y.type for y in earlier], [member_type], None)
        member = stand_in(*earlier) if earlier else member_type()
        self.sources[member] = x, axis
        return member

    def may_be_empty(self) -> bool:
        return not all(x.type.shape[axis] for x, axis in self.axes.items())

    def replacements(self) -> dict[Variable, Variable]:
        """The batched results of `graph`, late ones first, as they read the earlier ones."""
        new = {
            member: x.squeeze(axis) if x.type.shape[axis] == 1 else pt.moveaxis(x, axis, 0)
            for member, (x, axis) in self.sources.items()
        }
        for node in self.graph.toposort():
            if node.outputs[0] not in new:
                inputs = [new.get(x, x) for x in node.inputs]
                new.update(zip(node.outputs, _batched(node, inputs), strict=True))
        results = {}
        for old, member in reversed(list(zip(self.results, self.graph.outputs, strict=True))):
            if old in self.totals:
                results[old] = _reduced(new[member], old.owner.op, [0])
            else:
                results[old] = pt.moveaxis(new[member], 0, self.axes[old])
        return results


def _shuffled(member: Variable, op: DimShuffle, axis: int) -> Variable:
    return member.dimshuffle([a if a == "x" else a - (a > axis) for a in op.new_order if a != axis])


def _reduced(x: Variable, op: CAReduce, axes: list[int]) -> Variable:
    return op.clone(axis=tuple(axes))(x) if axes else x


def _batched(node: Apply, inputs: list[Variable]) -> list[Variable]:
    if all(new.ndim == old.ndim for new, old in zip(inputs, node.inputs, strict=True)):
        return node.op.make_node(*inputs).outputs
    if not isinstance(node.op, PairMap):
        alone = node.op.make_node(*(x.type() for x in node.inputs))
        return vectorize_graph(alone.outputs, dict(zip(alone.inputs, inputs, strict=True)))
    # Every length is known, so each can be named after itself.
    sides = (
        ",".join(f"({','.join(f'n{n}' for n in x.type.shape)})" for x in side)
        for side in (node.inputs, node.outputs)
    )
    return Blockwise(node.op, "->".join(sides)).make_node(*inputs).outputs
