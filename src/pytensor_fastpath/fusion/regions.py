"""Divides a graph into the regions that become kernels, and the nodes that stay stock's."""

from collections import defaultdict
from collections.abc import Iterator

from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph, Output
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.fusion import costs
from pytensor_fastpath.fusion import values as v
from pytensor_fastpath.fusion.translation import Translator, leaf
from pytensor_fastpath.fusion.values import Unsupported, Value

_LEAVES = ("variable", "known")
_VIEWS = ("transpose", "reshape", "slice")


def _is_lookup(node: Apply, sources: list[Variable]) -> bool:
    return isinstance(node.op, (Subtensor, *compat.INDEX_READS)) and node.inputs[0] in sources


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
        strided = filter(self._may_be_strided, self.translator.values)
        self._stock_readers = {node for x in strided for node in self._cheaper_than_a_copy(x)}
        self._leave_to_stock()

    def _translate(self) -> None:
        branches = [
            x for node in self.order if isinstance(node.op, compat.IfElse) for x in node.inputs[1:]
        ]
        lazy = {x.owner for x in ancestors(branches)} - self._eager() if branches else set()
        for node in self.order:
            try:
                v.need(node not in lazy, "it is a branch of an ifelse")
                results = self.translator.translate(node)
                v.need(all(x.size for x in v.ancestry(results)), "it holds an empty array")
            except Unsupported as refusal:
                self.refusals[node] = str(refusal)
                self.translator.infer_shapes(node)
                continue
            for x, value in zip(node.outputs, results, strict=True):
                self.values[x] = value
                operand = value if value.known is not None else leaf(x, value.shape)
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
        if x not in self.values or x.owner in self._stock_readers:
            return False
        return all(part.name in names for part in v.ancestry([self.values[x]]))

    def _leave_to_stock(self) -> None:
        for node in self.order:
            if node in self.members and self._changes_little(node):
                self.members.remove(node)
        self.members -= self._stock_readers
        for node in reversed(self.order):
            if self._is_large_view(node) and not self.members.issuperset(self.clients(node)):
                self.members.remove(node)

    def _may_be_strided(self, x: Variable) -> bool:
        """Whether it is a large array of the user's, which a kernel may first have to copy."""
        value = self.translator.values[x]
        is_users = x.owner is None or (x.owner not in self.members and x.owner.op.view_map)
        least = costs.LARGE_TO_LOOK_UP if x.owner is None else costs.LARGE
        return bool(is_users) and value.known is None and value.size >= least

    def _cheaper_than_a_copy(self, x: Variable) -> list[Apply]:
        """Those that read `x` more cheaply than it is copied: a few lookups, or BLAS."""
        readers, views = [], [x]
        for view in views:
            for node, _ in self.fgraph.clients[view]:
                if node in self.members and isinstance(node.op, DimShuffle | SpecifyShape):
                    views += node.outputs
                elif node in self.members and self.values[node.outputs[0]].known is None:
                    readers.append(node)
        value = self.translator.values[x]
        lookups = [node for node in readers if _is_lookup(node, views)]
        if lookups == readers:
            read = sum(self.values[node.outputs[0]].size for node in lookups)
            return lookups if 8 * read < value.size else []
        is_argument = x.owner is None and not isinstance(x, SharedVariable)
        if is_argument and value.size >= costs.LARGE_ARGUMENT and value.size > max(value.shape):
            return [node for node in readers if self._is_product(node)]
        return []

    def _is_product(self, node: Apply) -> bool:
        parts = v.ancestry([self.values[node.outputs[0]]])
        return not isinstance(node.op, Scan) and any(part.name == "product" for part in parts)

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
        given = (x.size for x in v.ancestry([value]) if x.name == "variable" and x.option is change)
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
                levels[node] = min(map(levels.__getitem__, clients))
        by_level = defaultdict(list)
        for node in self.order:
            if node in self.members:
                by_level[levels[node]].append(node)
        for level in sorted(by_level, reverse=True):
            yield by_level[level]

    def _is_known(self, x: Variable) -> bool:
        return x in self.values and self.values[x].known is not None

    def _is_best_late(self, node: Apply) -> bool:
        """Whether its operands are no larger than its results, and so no dearer to keep."""
        results = [self.values[x] for x in node.outputs]
        operands = {
            x.option: x.size
            for x in v.ancestry(results)
            if x.name == "variable" and x.option.owner in self.members
        }
        return max(operands.values(), default=0) <= sum(x.size for x in results)
