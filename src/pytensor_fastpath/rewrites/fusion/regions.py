"""Divides a graph into the regions that become kernels, and the nodes that stay stock's."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph, Output
from pytensor.scan.op import Scan
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.subtensor import IncSubtensor

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.foreign.nodes import inputs_of, is_slow_in_python
from pytensor_fastpath.compiler.frontend import branches, foreign_calls
from pytensor_fastpath.compiler.frontend.dispatch import trial
from pytensor_fastpath.compiler.frontend.fallback import report_fault
from pytensor_fastpath.compiler.frontend.translation import Translator, dtype_of
from pytensor_fastpath.compiler.ir import integers
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import UNKNOWN, Unsupported, hint, require_supported
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.graphs.patterns import (
    declared_shape,
    op_name,
    op_of,
)
from pytensor_fastpath.rewrites.fusion import costs
from pytensor_fastpath.rewrites.fusion.ops import CountSteps

_VIEWS = o.Placeholder, o.KnownArray, o.Transpose, o.Reshape, o.Slice, o.Broadcast


def size(x: Variable, unknown: int = hint(UNKNOWN)) -> int:
    return int(np.prod([unknown if n is None else n for n in declared_shape(x)], dtype=float))


def _stand_in(x: Variable) -> Value:
    """A value for `x` before any call, as an argument of a kernel."""
    shape = [UNKNOWN if n is None else n for n in declared_shape(x)]
    operand = v.placeholder(shape, dtype_of(x) or "")
    operand.entries = partial(_unknown_entries, operand)
    return operand


def _unknown_entries(x: Value) -> object:
    integers.require_small(x)
    require_supported(x.ndim <= integers.MOST_AXES, integers.REASON)
    return [UNKNOWN] * x.size


def is_translated(node: Apply) -> bool:
    """Whether the node could be a kernel by itself. `Partition` has reported any fault."""
    operands = {x: _stand_in(x) for x in inputs_of([node])}
    with suppress(Exception), trial():
        return all(map(dtype_of, operands)) and bool(Translator(operands, {}, {}).translate(node))
    return False


class Partition:
    def __init__(self, fgraph: FunctionGraph, is_lazy: bool = False) -> None:
        """With `is_lazy`, nothing that can fail may run for an `ifelse` side that is not taken."""
        self.fgraph, self.order, self.is_lazy = fgraph, fgraph.toposort(), is_lazy
        self.lazy_nodes = branches.lazy_nodes(self.order, fgraph.outputs)
        self.values: dict[Variable, Value] = {}  # each variable, from its node's operands
        self.refusals: dict[Apply, str] = {}
        # Nodes that compute a size from an array. Each ends a kernel, and the next takes the size.
        self.last_in_kernel: set[Apply] = set()
        self._computed_size: Apply | None = None  # the first such node that a translation met
        self.called: dict[Apply, list[Apply]] = {}  # the foreign nodes within each node
        with trial(is_lazy):
            self._translate()
        self.members = {
            node for node in self.order if node.outputs and node.outputs[0] in self.values
        }
        self._leave_to_stock()

    def _translate(self) -> None:
        operands = {x: _stand_in(x) for x in self.fgraph.inputs if dtype_of(x)}
        translator = Translator(operands, self.fgraph.clients, self.lazy_nodes)
        for node in self.order:
            try:
                require_supported(not node.op.destroy_map, "it works in place")
                require_supported(not isinstance(node.op, CountSteps), "it gives a length")
                results = self._tried(translator, node)
                called = [call.node for call in foreign_calls.calls_in(v.postorder(results))]
                for inner in called:  # a kernel would wait for Numba, where Python does as well
                    require_supported(is_slow_in_python(node), f"it holds {op_name(inner.op)}")
                self.values.update(zip(node.outputs, results, strict=True))
                self.called[node] = called
            except Unsupported as refusal:
                self.refusals[node] = str(refusal)
            except Exception as fault:
                report_fault(fault)
                self.refusals[node] = f"the compiler failed on it ({fault!r})"
            operands |= {x: self.operand(x) for x in node.outputs if dtype_of(x)}

    def _tried(self, translator: Translator, node: Apply) -> list[Value]:
        """Translates the node, if need be with its sizes computed by an earlier kernel."""
        self._computed_size = None
        try:
            return translator.translate(node)
        except Unsupported:
            if (source := self._computed_size) is None:
                raise
        self.last_in_kernel.add(source)
        try:
            return self._tried(translator, node)
        except Unsupported:
            self.last_in_kernel.remove(source)
            raise

    def operand(self, x: Variable) -> Value:
        operand = _stand_in(x)
        operand.entries = partial(self._entries, operand, x)
        return operand

    def _entries(self, x: Value, source: Variable) -> object:
        """A kernel can work out sizes from its arguments, but not from what its loops compute."""
        entries = _unknown_entries(x)
        if source in self.values and source.owner not in self.last_in_kernel:
            try:
                integers.static_ints(self.values[source])
            except Unsupported:
                self._computed_size = self._computed_size or source.owner
                raise
        return entries

    def clients(self, node: Apply) -> list[Apply]:
        return [client for x in node.outputs for client, _ in self.fgraph.clients[x]]

    def is_view(self, x: Variable) -> bool:
        """Whether a kernel can read `x` from its source at no cost."""
        if x not in self.values or x.owner in self.last_in_kernel:
            return False
        return all(isinstance(part.op, _VIEWS) for part in v.postorder([self.values[x]]))

    def is_empty_buffer(self, x: Variable) -> bool:
        """Whether `x` is large and mostly unwritten, as a scan's buffer is before the first step.

        Stock never touches the rest of that memory, but a kernel would fill it to hand it on.
        """
        if x not in self.values or size(x) < costs.LARGE:
            return False
        while isinstance(op_of(x), IncSubtensor):
            x = x.owner.inputs[0]
        return isinstance(op_of(x), AllocEmpty)

    def _leave_to_stock(self) -> None:
        for node in self.order:
            if node in self.members and self._changes_little(node):
                self.members.remove(node)
        for node in filter(self.members.__contains__, reversed(self.order)):
            readers = (x for x in self.clients(node) if not isinstance(x.op, Output))
            is_free_in_stock = self._is_large_view(node) or self.is_empty_buffer(node.outputs[0])
            if is_free_in_stock and not self.members.issuperset(readers):
                self.members.remove(node)
        branching = {*self.lazy_nodes, *(x for x in self.order if isinstance(x.op, compat.IfElse))}
        if self.is_lazy and not branching <= self.members - self.last_in_kernel:
            self.refusals |= dict.fromkeys(self.members & branching, "it is part of an ifelse")
            self.members -= branching

    def _is_large_view(self, node: Apply) -> bool:
        is_view = node in self.members and node.op.view_map and not isinstance(node.op, Scan)
        return bool(is_view) and size(node.outputs[0]) >= costs.LARGE

    def _changes_little(self, node: Apply) -> bool:
        """Whether stock would change a few entries of a large array in place."""
        if not isinstance(node.op, (*compat.INDEX_WRITES, *compat.LABEL_WRITES)):
            return False
        base, change = node.inputs[:2]
        is_large = size(base) >= costs.LARGE and 8 * size(change, unknown=1) < size(base)
        # An argument of the function is copied first, unless it is a shared variable.
        may_change = base.owner is not None or hasattr(base, "get_value")
        return is_large and may_change and base.owner not in self.members

    def regions(self) -> Iterator[list[Apply]]:
        """The regions, last first. Each holds the members with equally many stock stages before."""
        levels: dict[Apply | None, int] = defaultdict(int)
        for node in self.order:
            producers = [x.owner for x in node.inputs if x.owner is not None]
            if node in self.members:
                waits = (levels[p] + (not self._may_join_readers(p)) for p in producers)
                levels[node] = max(waits, default=0)
            else:  # a stock node that waits for no kernel precedes them all
                levels[node] = max((levels[p] for p in producers), default=-1)
        for node in reversed(self.order):
            clients = self.clients(node)
            if (
                self._may_join_readers(node)
                and self.members.issuperset(clients)
                and self._is_best_late(node)
            ):
                levels[node] = min(map(levels.__getitem__, clients))
        by_level = defaultdict(list)
        for node in self.order:
            if node in self.members:
                by_level[levels[node]].append(node)
        for level in sorted(by_level, reverse=True):
            yield by_level[level]

    def _may_join_readers(self, node: Apply) -> bool:
        return node in self.members and node not in self.last_in_kernel

    def _is_best_late(self, node: Apply) -> bool:
        """Whether it belongs to an `ifelse`, or its operands are no larger than its results."""
        if node in self.lazy_nodes:
            return True
        operands = (size(x) for x in node.inputs if x.owner in self.members)
        return max(operands, default=0) <= sum(map(size, node.outputs))
