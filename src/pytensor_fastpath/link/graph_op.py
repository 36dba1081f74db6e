"""The base of the Ops whose program is compiled from a subgraph."""

import pickle
from collections.abc import Callable
from hashlib import sha256
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.frontend.calls import signature_of
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.graph_programs import GraphProgram
from pytensor_fastpath.compiler.schedule.lowering import Leniency
from pytensor_fastpath.link.generators import Cells, drawing
from pytensor_fastpath.link.launching import launcher
from pytensor_fastpath.link.op import NativeOp

_programs: WeakKeyDictionary[Apply, GraphProgram] = WeakKeyDictionary()


class GraphOp(NativeOp):
    leniency: Leniency | None = None
    program_type: Callable[..., GraphProgram] = GraphProgram

    def subgraph_of(self, node: Apply) -> Subgraph:
        raise NotImplementedError

    def program(self, node: Apply) -> GraphProgram:
        if node not in _programs:
            described = self.subgraph_of(node), signature_of(node), self.leniency
            _programs[node] = type(self).program_type(*described)
        return _programs[node]

    def program_key(self, node: Apply) -> str:
        digest = sha256()
        described = self.subgraph_of(node), self.leniency, self.destroy_map
        try:
            pickled = pickle.dumps(described, 5, buffer_callback=lambda x: digest.update(x.raw()))
        except (pickle.PicklingError, AttributeError):  # as for an exception of a local class
            return uuid4().hex
        digest.update(pickled)
        return digest.hexdigest()

    def thunk(self, node: Apply, inputs: Cells, outputs: Cells) -> Callable[[], None]:
        if not (subgraph := self.subgraph_of(node)).generators:
            return super().thunk(node, inputs, outputs)
        places = subgraph.generators, subgraph.generator_sources, bool(self.destroy_map)
        return drawing(launcher(self.program(node)), inputs, outputs, *places)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        self.thunk(node, [[x] for x in inputs], outputs)()

    def c_code_cache_version(self) -> tuple[int, ...]:
        return ()  # C's cache would keep a pickle of the Op, with all its constants
