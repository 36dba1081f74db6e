"""Links a function without Numba or a C++ compiler, for as long as those would not repay it."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.basic import Container, Linker
from pytensor.link.utils import gc_helper, map_storage

from pytensor_fastpath.link import interpreting
from pytensor_fastpath.link.op import NativeOp


class NativeLinker(Linker):
    """It stands in for PyTensor's Numba or C linker, which has accepted the graph too."""

    def __init__(self, stock: Any) -> None:
        super().__init__(allow_gc=stock.allow_gc)
        self.stock, self.fgraph = stock, stock.fgraph

    def accept_var_updates(self, updated: object) -> None:
        """`Function` makes the updates."""

    def make_thunk(
        self, input_storage: Any = None, output_storage: Any = None, storage_map: Any = None
    ) -> tuple[Any, list[Container], list[Container]]:
        fgraph, nodes = self.fgraph, self.stock.schedule(self.fgraph)
        inputs, outputs, cells = map_storage(
            fgraph, nodes, input_storage, output_storage, storage_map
        )
        thunks = [interpreting.thunk_of(node, cells) for node in nodes]
        if len(nodes) == 1 and isinstance(nodes[0].op, NativeOp):
            vm: Any = _OneCall(thunks[0])
        else:
            vm = _NodeByNode(fgraph, nodes, thunks, cells)
        vm.link_stock = partial(self.stock.make_thunk, input_storage=inputs, output_storage=outputs)
        vm.nodes, vm.thunks, vm.storage_map, vm.allow_gc = nodes, thunks, cells, self._allow_gc
        given = list(map(Container, fgraph.inputs, inputs))
        return vm, given, list(map(partial(Container, readonly=True), fgraph.outputs, outputs))


class _NativeVM:
    """What `Function`, and those who look inside it, expect."""

    link_stock: Callable[[], Sequence[Any]]
    position_of_error = 0

    @cached_property
    def stock(self) -> Any:
        return self.link_stock()[0]

    @property
    def jit_fn(self) -> Any:
        """Numba's function, for other Numba code to call."""
        return self.stock.jit_fn


class _OneCall(_NativeVM, partial):
    """Calling it runs no Python code."""


class _NodeByNode(_NativeVM):
    def __init__(
        self,
        fgraph: FunctionGraph,
        nodes: Sequence[Apply],
        thunks: Sequence[Callable[[], None]],
        cells: dict[Any, list[Any]],
    ) -> None:
        computed, last_reader = gc_helper(nodes)
        self._nodes = nodes
        # Some Ops would write into the array that they find there, which the caller may have kept.
        self._results = [cells[x] for x in fgraph.outputs if x in computed]
        self._steps = []
        for node, thunk in zip(nodes, thunks, strict=True):
            spent = [x for x in node.inputs if x in computed and last_reader[x] is node]
            spent += [x for x in node.outputs if x not in last_reader]
            self._steps.append((thunk, [cells[x] for x in spent if x not in fgraph.outputs]))
        self._compiled = set(filter(interpreting.gains_from_compiling, nodes))
        self._budget = interpreting.budget(nodes)

    def __call__(self) -> Any:
        if self._budget < 0:
            return self._call_stock()
        for cell in self._results:
            cell[0] = None
        for n, (thunk, spent) in enumerate(self._steps):
            self.position_of_error = n
            thunk()
            if self._nodes[n] in self._compiled:
                self._budget -= interpreting.cost(thunk)
            for cell in spent:
                cell[0] = None
        return None

    def _call_stock(self) -> Any:
        try:
            return self.stock()
        except Exception:
            self.position_of_error = max(getattr(self.stock, "position_of_error", 0), 0)
            raise
