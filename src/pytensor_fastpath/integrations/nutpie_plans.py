"""Lays a function's graph out as a plan, which `nutpie_calls.py` runs without the GIL."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors

from pytensor_fastpath.compiler.foreign.nodes import has_numba_form, inputs_of
from pytensor_fastpath.compiler.foreign.programs import ForeignProgram
from pytensor_fastpath.compiler.frontend.graph_programs import GraphProgram
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph, boundary
from pytensor_fastpath.compiler.frontend.translation import dtype_of
from pytensor_fastpath.compiler.ir.kernels import FIRST_RESULT
from pytensor_fastpath.compiler.runtime.programs import NativeProgram
from pytensor_fastpath.compiler.schedule.lowering import Leniency
from pytensor_fastpath.integrations import nutpie_calls
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.fusion.regions import is_translated

# A program, with the variables of its arguments and of its results.
Call = tuple[NativeProgram, Sequence[Variable], Sequence[Variable]]


def _translated_call(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Call:
    subgraph = Subgraph.between(inputs, outputs)
    return GraphProgram(subgraph, subgraph.signature, Leniency()), inputs, outputs


def kernel_call(node: Apply) -> Call:
    """The call for a node that is native, or that the compiler can translate."""
    if isinstance(node.op, NativeOp):
        return node.op.program(node), node.inputs, node.outputs
    return _translated_call(inputs_of([node]), node.outputs)


def _runner(node: Apply) -> str:
    if isinstance(node.op, NativeOp) or is_translated(node):
        return "kernel"
    return "numba" if has_numba_form(node) else "python"


def _foreign_call(nodes: set[Apply], fgraph: FunctionGraph, order: Sequence[Apply]) -> Call:
    made = (x for node in order if node in nodes for x in node.outputs if dtype_of(x))
    outputs = [x for x in made if any(client not in nodes for client, _ in fgraph.clients[x])]
    arrays = boundary(outputs, lambda x: x.owner in nodes or bool(x.owner and not dtype_of(x)))
    needed = {x.owner for x in ancestors(outputs, arrays) if x not in arrays}
    program = ForeignProgram([node for node in order if node in needed], outputs, is_numba=True)
    return program, program.inputs, outputs


def _calls(fgraph: FunctionGraph) -> Iterator[Call]:
    """Only arrays pass between programs. A node that gives anything else joins each reader's."""
    order = fgraph.toposort()
    for runner, nodes in groupby((x for x in order if any(map(dtype_of, x.outputs))), _runner):
        if runner != "kernel":
            yield _foreign_call(set(nodes), fgraph, order)
            continue
        yield from map(kernel_call, nodes)


class NutpiePlan:
    """Holds all that the words at `address` point to. `errors` has the latest exception, if any."""

    def __init__(self, fgraph: FunctionGraph, data: Mapping[Variable, Any]) -> None:
        self.data, self.errors = data, deque[BaseException](maxlen=1)
        self._table: list[int] = []
        self._places: dict[Variable, range] = {}
        self._kept: list[Any] = []
        self._spare_words = 0
        self._enter(fgraph.inputs[0], np.zeros(fgraph.inputs[0].type.shape))
        for x, array in data.items():
            self._enter(x, array)
        calls, outputs = list(_calls(fgraph)), list(fgraph.outputs)
        for n, x in enumerate(fgraph.outputs):
            if x.dtype != "float64" or x.owner is None or x in outputs[:n]:
                outputs[n] = pt.cast(x, "float64").copy()
                calls.append(_translated_call([] if isinstance(x, Constant) else [x], [outputs[n]]))
        steps = [self._step(*call, outputs) for call in calls if call[2]]
        self._kept.append(on_error := self.errors.append)
        header = nutpie_calls.addresses()["fastpath_step_result"], id(on_error)
        table = self._stored(self._table), len(self._table), self._spare_words
        self.address = self._stored([*header, *table, len(steps), *steps])

    def _stored(self, words: Sequence[int]) -> int:
        self._kept.append(array := np.array(words, "int64"))
        return array.ctypes.data

    def _enter(self, x: Variable, array: Any = None) -> range:
        """The variable's words in the table. Without an array, a step fills them."""
        if x not in self._places:
            self._kept.append(array)
            self._places[x] = range(len(self._table), len(self._table) + 1 + 2 * x.type.ndim)
            words = [array.ctypes.data, *array.shape, *array.strides] if array is not None else None
            self._table += words or [0] * len(self._places[x])
        return self._places[x]

    def _step(
        self,
        program: NativeProgram,
        arguments: Sequence[Variable],
        results: Sequence[Variable],
        outputs: Sequence[Variable],
    ) -> int:
        self._kept.append(program)
        for x in arguments:
            self._enter(x, np.asarray(x.data, x.dtype) if isinstance(x, Constant) else None)
        places = [place for x in arguments for place in self._places[x]]
        records = []
        for x in results:
            buffer = 1 + outputs.index(x) if x in outputs else 0
            records += [self._enter(x).start, x.type.ndim, np.dtype(x.dtype).itemsize, buffer]
        self._spare_words = max(self._spare_words, len(places) + FIRST_RESULT + 2 * len(results))
        return self._stored([program.address, len(results), len(places), *records, *places])
