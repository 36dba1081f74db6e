"""Links a function as calls of native programs, with any foreign nodes between them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import inf
from threading import RLock
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.basic import Container, JITLinker, Linker
from pytensor.link.utils import map_storage

from pytensor_fastpath.compiler.foreign import clocks
from pytensor_fastpath.link import steps
from pytensor_fastpath.link.op import NativeOp


class NativeLinker(Linker):
    """Stands in for PyTensor's Numba or C linker, which has accepted the graph too."""

    def __init__(self, stock: Any) -> None:
        super().__init__(allow_gc=stock.allow_gc)
        self.stock, self.fgraph = stock, stock.fgraph

    def accept_var_updates(self, updated: object) -> None:
        """Does nothing, as the updates are read from the graph's `update_mapping`."""

    def make_thunk(
        self, input_storage: Any = None, output_storage: Any = None, storage_map: Any = None
    ) -> tuple[Any, list[Container], list[Container]]:
        fgraph, nodes = self.fgraph, self.stock.schedule(self.fgraph)
        inputs, outputs, cells = map_storage(
            fgraph, nodes, input_storage, output_storage, storage_map
        )
        if _is_one_call(fgraph, nodes):
            sides = ([cells[x] for x in side] for side in (nodes[0].inputs, nodes[0].outputs))
            vm: Any = _OneCall(nodes[0].op.thunk(nodes[0], *sides, outputs))
            vm.storage_map, vm.thunks = cells, [steps.thunk_of(nodes[0], cells)]
        else:
            vm = _NodeByNode(fgraph, nodes, cells, isinstance(self.stock, JITLinker))
        storage = ([vm.storage_map[x] for x in side] for side in (fgraph.inputs, fgraph.outputs))
        vm.link_stock = partial(self.stock.make_thunk, *storage)
        vm.nodes, vm.allow_gc = nodes, self._allow_gc
        arguments = list(map(Container, fgraph.inputs, inputs))
        return vm, arguments, list(map(partial(Container, readonly=True), fgraph.outputs, outputs))


def is_linked_natively(function: Any) -> bool:
    return isinstance(function.vm, _NativeVM)


def _is_one_call(fgraph: FunctionGraph, nodes: Sequence[Apply]) -> bool:
    """Whether the function is one program, whose calls neither draw nor update anything."""
    if len(nodes) != 1 or fgraph.update_mapping or not isinstance(nodes[0].op, NativeOp):
        return False
    is_random = not all(hasattr(x.type, "dtype") for x in nodes[0].inputs)
    return not is_random and set(fgraph.outputs) <= set(nodes[0].outputs)


class _NativeVM:
    """The attributes that `Function`, and code that inspects one, expect of its VM."""

    link_stock: Callable[[], Sequence[Any]]
    nodes: Sequence[Apply]
    position_of_error = 0
    need_update_inputs = False

    @cached_property
    def jit_fn(self) -> Any:
        """Numba's function, for other Numba code to call."""
        return self.link_stock()[0].jit_fn


class _OneCall(_NativeVM, partial):
    """The VM of a single program. It runs no Python code, so threads' calls cannot interleave."""


class _NodeByNode(_NativeVM):
    """Runs the nodes in turn, for one thread at a time. They use private cells, as `Function` fills
    and clears its cells for one thread while another is still running."""

    def __init__(
        self,
        fgraph: FunctionGraph,
        nodes: Sequence[Apply],
        cells: dict[Any, list[Any]],
        is_numba: bool,
    ) -> None:
        updates = (fgraph.update_mapping or {}).items()
        self._updates = [(n, cells[fgraph.inputs[place]]) for n, place in updates]
        updated = {fgraph.inputs[place] for _, place in updates}
        passed = [x for x in fgraph.inputs if x not in updated]
        computed = {x for node in nodes for x in node.outputs}
        private: dict[Any, list[Any]] = {x: [None] for x in (*passed, *computed)}
        self._passed = [cells[x] for x in passed]
        self._inputs = [private[x] for x in passed]
        self._results = [(cells[x], private[x]) for x in {*fgraph.outputs} & computed]
        self.storage_map = cells = cells | private
        self._outputs = [cells[x] for x in fgraph.outputs]
        self.thunks = [steps.thunk_of(node, cells) for node in nodes]
        self._new_steps = partial(
            steps.steps_of, nodes, self.thunks, cells, fgraph.outputs, is_numba
        )
        self._steps, self._budget = self._new_steps(is_long_run=False), steps.budget(nodes)
        self._turn = RLock()

    def __call__(self, output_subset: object = None) -> list[Any]:
        """Computes every output. PyTensor 2.38 picks a subset from them."""
        arguments = [cell[0] for cell in self._passed]
        with self._turn:
            if self._budget < 0:
                self._steps, self._budget = self._new_steps(is_long_run=True), inf
            for cell, value in zip(self._inputs, arguments):  # noqa: B905 (a keyword is slow)
                cell[0] = value
            for position, thunk, freed, charged in self._steps:
                self.position_of_error = position
                if clocks.running and not isinstance(self.nodes[position].op, NativeOp):
                    clocks.timed(self.nodes[position], thunk)
                else:
                    thunk()
                if charged is not None:
                    self._budget -= steps.cost(charged)
                for cell in freed:
                    cell[0] = None
            results = [cell[0] for cell in self._outputs]
            for n, cell in self._updates:
                cell[0] = results[n]
            # Empty the cells: some Ops would overwrite an array left there, which the caller holds.
            for public, cell in self._results:
                public[0], cell[0] = cell[0], None
            for cell in self._inputs:
                cell[0] = None
        return results
