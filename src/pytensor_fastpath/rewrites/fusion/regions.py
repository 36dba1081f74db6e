"""Divides a graph into the regions that become kernels, and the nodes that stay stock's."""

from collections import defaultdict
from collections.abc import Iterator

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph, Output
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.translation import Translator, leaf
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.tensors import Unsupported, Value

_LEAVES = ("variable", "known")
_VIEWS = ("transpose", "reshape", "slice")


class Partition:
    def __init__(self, fgraph: FunctionGraph) -> None:
        self.fgraph, self.order = fgraph, fgraph.toposort()
        self.values: dict[Variable, Value] = {}  # in terms of the operands of each one's node
        self.refusals: dict[Apply, str] = {}
        self.translator = Translator({}, fgraph.clients)
        self._translate()
        self.members = {
            node for node in self.order if node.outputs and node.outputs[0] in self.values
        }
        self._leave_to_stock()

    def _translate(self) -> None:
        branches = [
            x for node in self.order if isinstance(node.op, compat.IfElse) for x in node.inputs[1:]
        ]
        lazy = {x.owner for x in ancestors(branches)} - self._eager() if branches else set()
        for node in self.order:
            try:
                v.require_supported(node not in lazy, "it is a branch of an ifelse")
                results = self.translator.translate(node)
                v.require_supported(
                    all(x.size for x in v.postorder(results)), "it holds an empty array"
                )
            except Unsupported as refusal:
                self.refusals[node] = str(refusal)
                self.translator.infer_shapes(node)
                continue
            for x, value in zip(node.outputs, results, strict=True):
                self.values[x] = value
                operand = value if value.data is not None else leaf(x, value.shape)
                self.translator.values[x] = operand

    def _eager(self) -> set[Apply]:
        """The nodes that run whichever branches are taken."""
        found: set[Apply] = set()
        for node in reversed(self.order):
            clients = (pair for x in node.outputs for pair in self.fgraph.clients[x])
            if any(
                isinstance(c.op, Output)
                or (c in found and not (n and isinstance(c.op, compat.IfElse)))
                for c, n in clients
            ):
                found.add(node)
        return found

    def clients(self, node: Apply) -> list[Apply]:
        return [client for x in node.outputs for client, _ in self.fgraph.clients[x]]

    def is_view(self, x: Variable) -> bool:
        """Whether a kernel can read it from its source at no cost."""
        names = (*_LEAVES, *_VIEWS, "broadcast")
        if x not in self.values:
            return False
        return all(part.name in names for part in v.postorder([self.values[x]]))

    def _leave_to_stock(self) -> None:
        for node in self.order:
            if node in self.members and self._changes_little(node):
                self.members.remove(node)
        for node in reversed(self.order):
            if self._is_large_view(node) and not self.members.issuperset(self.clients(node)):
                self.members.remove(node)

    def _is_large_view(self, node: Apply) -> bool:
        is_view = node in self.members and node.op.view_map and not isinstance(node.op, Scan)
        return bool(is_view) and self.values[node.outputs[0]].size >= costs.LARGE

    def _changes_little(self, node: Apply) -> bool:
        """Whether stock would change a few entries of a large array in place."""
        value = self.values[node.outputs[0]]
        is_write = isinstance(node.op, (*compat.INDEX_WRITES, *compat.LABEL_WRITES))
        if not is_write or value.size < costs.LARGE:
            return False
        base, change = node.inputs[:2]
        given = (
            x.size for x in v.postorder([value]) if x.name == "variable" and x.option is change
        )
        return base.owner not in self.members and 8 * max(given, default=1) < value.size

    def regions(self) -> Iterator[list[Apply]]:
        """Last first. A region's nodes follow equally many alternations of stock and kernels."""
        levels: dict[Apply | None, int] = defaultdict(int)
        for node in self.order:
            producers = [
                x.owner for x in node.inputs if x.owner is not None and not self._is_known(x)
            ]
            if node in self.members:
                levels[node] = max(
                    (levels[p] + (p not in self.members) for p in producers), default=0
                )
            else:  # one that waits for no kernel precedes them all
                levels[node] = max((levels[p] for p in producers), default=-1)
        for node in reversed(self.order):
            clients = self.clients(node)
            if (
                node in self.members
                and self.members.issuperset(clients)
                and self._is_best_late(node)
            ):
                # The client of a known value may be earlier, as it does not wait for that.
                levels[node] = max(levels[node], min(map(levels.__getitem__, clients)))
        by_level = defaultdict(list)
        for node in self.order:
            if node in self.members:
                by_level[levels[node]].append(node)
        for level in sorted(by_level, reverse=True):
            yield by_level[level]

    def _is_known(self, x: Variable) -> bool:
        return x in self.values and self.values[x].data is not None

    def _is_best_late(self, node: Apply) -> bool:
        """Whether its operands are no larger than its results, and so no dearer to keep."""
        results = [self.values[x] for x in node.outputs]
        operands = {
            x.option: x.size
            for x in v.postorder(results)
            if x.name == "variable" and x.option.owner in self.members
        }
        return max(operands.values(), default=0) <= sum(x.size for x in results)
