"""The rule that turns each region of ordinary nodes into one kernel."""

from collections.abc import Iterator, Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar import ScalarType
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.translation import UNKNOWN_LENGTH
from pytensor_fastpath.compiler.ir.maths.table import FUNCTIONS
from pytensor_fastpath.compiler.ir.program import ConstantPool, Encoder
from pytensor_fastpath.compiler.ir.tensors import Value, postorder
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, graph_rule
from pytensor_fastpath.rewrites.fusion.leniency import made_lenient
from pytensor_fastpath.rewrites.fusion.ops import FusedLoops
from pytensor_fastpath.rewrites.fusion.regions import Partition

_REMEDIES = {UNKNOWN_LENGTH: "give the inputs static shapes, or `freeze` the model"}


@graph_rule("fusion", Stage.FUSION)
def fuse_loops(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """Gathers, formulas, sums, scatters and scans of known shapes -> a few loops in one kernel"""
    if context.backend not in (Backend.C, Backend.NUMBA):
        return
    partition, constants = Partition(context.fgraph), ConstantPool()
    yield from _near_misses(partition)
    is_numba_step = context.backend is Backend.NUMBA and compat.is_inner_graph(context.fgraph)
    for nodes in partition.regions():
        nodes = [node for node in nodes if node in context.fgraph.apply_nodes]
        # Even where no kernel follows, as earlier regions count on these to depend on nothing.
        if known := _constants(partition, nodes):
            yield next(iter(known)), Fired(list(known.values()), None, replaces=list(known))
        if is_numba_step and not _repays_a_call(partition, nodes):
            continue
        if new := _replacements(partition, nodes, constants):
            outputs = [x for node in nodes for x in node.outputs]
            largest = max(outputs, key=lambda x: partition.values[x].size)
            yield largest, Fired(list(new.values()), _message(nodes), [largest], replaces=list(new))
    if context.backend is Backend.NUMBA:
        for new in made_lenient(context.fgraph):
            yield next(iter(new)), Fired(list(new.values()), None, replaces=list(new))


def _repays_a_call(partition: Partition, nodes: Sequence[Apply]) -> bool:
    arrays = [partition.values[x] for node in nodes for x in node.outputs]
    calls = sum(x.size for x in postorder(arrays) if x.name == "map" and x.option in FUNCTIONS)
    saved = costs.PER_ARRAY * sum(x.ndim > 0 for x in arrays) + costs.PER_FUNCTION * calls
    return saved >= costs.PER_KERNEL or any(isinstance(node.op, Scan) for node in nodes)


def _near_misses(partition: Partition) -> Iterator[tuple[Variable, Declined]]:
    """One for each reason. A product or a factorisation that stays LAPACK's is no miss."""
    sites = {
        (isinstance(node.op, Scan), reason): x
        for node, reason in reversed(partition.refusals.items())
        if isinstance(node.op, Scan | Elemwise)
        for x in reversed(node.outputs)
        if isinstance(x.type, pt.TensorType) and x.ndim
    }
    for (is_scan, reason), site in sites.items():
        what = "a scan" if is_scan else "a formula"
        yield site, Declined(f"{what} is not fused: {reason}", _REMEDIES.get(reason), [site])


def _message(nodes: Sequence[Apply]) -> str:
    scans = sum(isinstance(node.op, Scan) for node in nodes)
    among = {0: "", 1: ", a scan among them,"}.get(scans, f", {scans} scans among them,")
    if len(nodes) == 1:
        return f"{'a scan' if scans else 'an operation'} runs as a native kernel"
    return f"{len(nodes)} operations{among} run as one kernel of vector loops"


def _read_outside(partition: Partition, nodes: Sequence[Apply]) -> list[Variable]:
    clients, own = partition.fgraph.clients, set(nodes)
    outputs = (x for node in nodes for x in node.outputs)
    return [x for x in outputs if any(client not in own for client, _ in clients.get(x, ()))]


def _constants(partition: Partition, nodes: Sequence[Apply]) -> dict[Variable, Variable]:
    known = {x: partition.values[x].data for x in _read_outside(partition, nodes)}
    return {x: _like(x, pt.constant(data)) for x, data in known.items() if data is not None}


def _replacements(
    partition: Partition, nodes: Sequence[Apply], constants: ConstantPool
) -> dict[Variable, Variable]:
    values, own, read = partition.values, set(nodes), _read_outside(partition, nodes)
    outputs = [x for node in nodes for x in node.outputs]
    if not read or (len(nodes) < 3 and all(map(partition.is_view, outputs))):
        return {}

    def definition(x: Variable) -> Value | None:
        return values[x] if x.owner in own or partition.is_view(x) else None

    encoder = Encoder(definition, constants)
    results = encoder.numbers([values[x] for x in read])
    op = FusedLoops(encoder.program, results, [type(node.op) for node in nodes])
    op.remarks = tuple(remark for node in nodes for remark in getattr(node.op, "remarks", ()))
    inputs = [pt.tensor_from_scalar(x) if _is_scalar(x) else x for x in encoder.inputs]
    return {old: _like(old, x) for old, x in zip(read, op(*inputs, return_list=True), strict=True)}


def _like(old: Variable, new: Variable) -> Variable:
    return pt.scalar_from_tensor(new) if _is_scalar(old) else new


def _is_scalar(x: Variable) -> bool:
    return isinstance(x.type, ScalarType)


RULES = [fuse_loops]
