"""Lets a bad index pass where it cannot change a result, also from one kernel to a later one.

Stock's Numba code does not check an array of indices, and programs rely on that: Metropolis
proposes a label whose prior is -inf, or a mask hides a padding label. Stock's C code always raises.
"""

from collections.abc import Iterator, Mapping
from itertools import chain

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.schedule.lowering import Leniency
from pytensor_fastpath.ops.labels.ops import WrapLabels
from pytensor_fastpath.rewrites.fusion.ops import FusedLoops

# For each variable, the results of kernels through which a bad index may reach it.
Origins = Mapping[Variable, list[Variable]]


def _has_index_array(op: Op) -> bool:
    if hasattr(op, "inner_outputs"):
        return any(_has_index_array(node.op) for node in op.fgraph.apply_nodes)
    indexing_ops = *compat.INDEX_READS, AdvancedIncSubtensor, *compat.LABEL_WRITES, WrapLabels
    return isinstance(op, indexing_ops)


def _tainted_outputs(node: Apply, origins: Origins) -> list[Variable]:
    subgraph = node.op.subgraph
    tainted = [x in origins for x in node.inputs] + [False] * len(subgraph.constants)
    for op, operands, types in subgraph.steps:
        tainted += [_has_index_array(op) or any(tainted[n] for n in operands)] * len(types)
    return [x for x, n in zip(node.outputs, subgraph.outputs, strict=True) if tainted[n]]


def _origins(fgraph: FunctionGraph) -> Origins:
    origins: dict[Variable, list[Variable]] = {}
    for node in fgraph.toposort():
        if isinstance(node.op, FusedLoops):
            origins |= {x: [x] for x in _tainted_outputs(node, origins)}
        elif sources := list(dict.fromkeys(chain(*(origins.get(x, ()) for x in node.inputs)))):
            origins |= dict.fromkeys(node.outputs, sources)
    return origins


def made_lenient(fgraph: FunctionGraph) -> Iterator[dict[Variable, Variable]]:
    """Yields replacements for each kernel's outputs. Apply them before asking for the next."""
    kernels = [node for node in fgraph.toposort() if isinstance(node.op, FusedLoops)]
    # A kernel that already has flags shows that the graph was rewritten before.
    if len(kernels) < 2 or any(node.op.leniency != Leniency() for node in kernels):
        return
    origins = _origins(fgraph)
    # If a result leaves the graph without meeting another kernel, its own kernel must raise.
    final = {source for x in fgraph.outputs for source in origins.get(x, ())}
    suspects = {
        node: [(n, source) for n, x in enumerate(node.inputs) for source in origins.get(x, ())]
        for node in kernels
    }
    flags: dict[Variable, Variable] = {}
    for node in kernels:
        if not (tainted := [x for x in node.outputs if x in origins]):
            continue
        incoming = [(n, flags[source]) for n, source in suspects[node] if source in flags]
        deferred = [x for x in tainted if x not in final]
        places = tuple(n for n, _ in incoming), tuple(x.index for x in deferred)
        op = node.op.changed(leniency=Leniency(*places))
        outputs = op(*node.inputs, *(flag for _, flag in incoming), return_list=True)
        flags |= zip(deferred, outputs[len(node.outputs) :], strict=True)
        yield dict(zip(node.outputs, outputs, strict=False))
