"""The base of the Ops whose program is compiled from a subgraph."""

import pickle
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from typing import Any, NoReturn
from uuid import uuid4
from weakref import WeakKeyDictionary

from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.frontend.calls import signature_of
from pytensor_fastpath.compiler.frontend.graph_programs import GraphProgram
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.ir.guards import Unsupported
from pytensor_fastpath.compiler.schedule.lowering import Leniency
from pytensor_fastpath.link.generators import drawing
from pytensor_fastpath.link.launching import Cells, launcher
from pytensor_fastpath.link.op import NativeOp


class GraphOp(NativeOp):
    leniency: Leniency | None = None
    program_type: Callable[..., GraphProgram] = GraphProgram

    def subgraph_of(self, node: Apply) -> Subgraph:
        raise NotImplementedError

    @cached_property
    def _programs(self) -> WeakKeyDictionary[Apply, GraphProgram]:
        return WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_programs"}

    def program(self, node: Apply) -> GraphProgram:
        if node not in self._programs:
            arguments = self.subgraph_of(node), signature_of(node), self.leniency
            self._programs[node] = type(self).program_type(*arguments)
        return self._programs[node]

    def program_key(self, node: Apply) -> str:
        digest = sha256()
        identity = self.subgraph_of(node), self.leniency, self.destroy_map
        try:
            pickled = pickle.dumps(identity, 5, buffer_callback=lambda x: digest.update(x.raw()))
        except (pickle.PicklingError, AttributeError, TypeError):  # it holds a local class, say
            return uuid4().hex
        digest.update(pickled)
        return digest.hexdigest()

    def thunk(self, node: Apply, *cells: Cells) -> Callable[[], Any]:
        if not (subgraph := self.subgraph_of(node)).generators:
            return super().thunk(node, *cells)
        generator_layout = subgraph.generators, subgraph.generator_sources, bool(self.destroy_map)
        return drawing(launcher(self.program(node)), cells, *generator_layout)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        self.thunk(node, [[x] for x in inputs], outputs)()

    def c_code_cache_version(self) -> tuple[int, ...]:
        return ()  # C's cache would keep a pickle of the Op, with all its constants


class TranslatedOp(GraphOp):
    """An Op whose program is compiled from its registered translation, as a fused kernel's is."""

    def source(self, node: Apply) -> NoReturn:
        """The compiler asks for a kernel to call once the translation has refused a node."""
        raise Unsupported("its shapes do not fit, or depend on an array's values")

    def subgraph_of(self, node: Apply) -> Subgraph:
        inputs = [x.type() for x in node.inputs]
        return Subgraph.between(
            inputs, Apply(self, inputs, [x.type() for x in node.outputs]).outputs
        )
