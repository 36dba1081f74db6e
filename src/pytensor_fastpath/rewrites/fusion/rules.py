"""The rule that turns each region of ordinary nodes into one kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar import ScalarType
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.type_other import MakeSlice

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph, boundary
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.maths.table import FUNCTIONS
from pytensor_fastpath.compiler.ir.tensors import postorder
from pytensor_fastpath.compiler.schedule.lowering import Leniency
from pytensor_fastpath.graphs.patterns import (
    declared_shape,
    op_name,
    op_of,
    substitute,
)
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.framework.origins import nearest_names, user_line
from pytensor_fastpath.rewrites.framework.remarks import (
    BY_GRAPH,
    Declined,
    Fired,
    Obstacle,
    Outcome,
)
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, graph_rule, rule
from pytensor_fastpath.rewrites.fusion import costs
from pytensor_fastpath.rewrites.fusion.bounds import exact_at_bounds
from pytensor_fastpath.rewrites.fusion.folding import fold_in_a_kernel
from pytensor_fastpath.rewrites.fusion.lengths import lengths_from_values
from pytensor_fastpath.rewrites.fusion.leniency import made_lenient
from pytensor_fastpath.rewrites.fusion.lists import stacked_choices
from pytensor_fastpath.rewrites.fusion.ops import FusedLoops
from pytensor_fastpath.rewrites.fusion.regions import Partition, size
from pytensor_fastpath.rewrites.fusion.stopping import is_worth_counting, with_counted_steps


@graph_rule("fusion", Stage.FUSION)
def fuse_loops(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """Gathers, formulas, sums, scatters, scans and products -> a few loops in one kernel"""
    if not context.is_native:
        return
    is_lazy = context.backend is Backend.C
    partition = Partition(context.fgraph, is_lazy)
    if recounted := [node for node in partition.refusals if is_worth_counting(node, partition)]:
        for node in recounted:
            yield node.outputs[0], Fired(with_counted_steps(node), None, replaces=node.outputs)
        partition = Partition(context.fgraph, is_lazy)
    yield from _near_misses(partition)
    is_numba_step = context.backend is Backend.NUMBA and compat.is_inner_graph(context.fgraph)
    leniency = Leniency() if context.backend is Backend.NUMBA else None
    for nodes in partition.regions():
        nodes = [node for node in nodes if node in context.fgraph.apply_nodes]
        if is_numba_step and not _repays_a_call(partition, nodes):
            continue
        if new := _replacements(partition, nodes, leniency):
            largest = max((x for node in nodes for x in node.outputs[::-1]), key=size)
            yield largest, Fired(list(new.values()), _message(nodes), [largest], replaces=list(new))
    BY_GRAPH[context.fgraph].obstacles = _obstacles(partition)
    if leniency:
        for new in made_lenient(context.fgraph):
            yield next(iter(new)), Fired(list(new.values()), None, replaces=list(new))
    # PyTensor keeps an entry for each variable that is gone, and its own fusion would examine all.
    for x in context.fgraph.clients.keys() - context.fgraph.variables:
        if not context.fgraph.clients[x]:
            del context.fgraph.clients[x]


def _repays_a_call(partition: Partition, nodes: Sequence[Apply]) -> bool:
    """Whether a kernel saves more than its call costs. An unknown length counts as 1."""
    saved = 0
    for x in (x for node in nodes for x in node.outputs):
        parts = postorder([partition.values[x]])
        calls = sum(isinstance(part.op, o.Map) and part.op.function in FUNCTIONS for part in parts)
        saved += costs.PER_ARRAY if declared_shape(x) else 0
        saved += costs.PER_FUNCTION * calls * size(x, unknown=1)
    return saved >= costs.PER_KERNEL or any(isinstance(node.op, Scan) for node in nodes)


def _near_misses(partition: Partition) -> Iterator[tuple[Variable, Declined]]:
    """One remark for each reason for which a scan or a formula is not fused."""
    sites = {
        (isinstance(node.op, Scan), reason): x
        for node, reason in reversed(partition.refusals.items())
        if isinstance(node.op, Scan | Elemwise)
        for x in reversed(node.outputs)
        if isinstance(x.type, pt.TensorType) and x.ndim
    }
    for (is_scan, reason), site in sites.items():
        what = "a scan" if is_scan else "a formula"
        yield site, Declined(f"{what} is not fused: {reason}", None, [site])


def _obstacles(partition: Partition) -> list[Obstacle]:
    """One obstacle for each unfused Op and reason, those from the user's own lines first."""
    unfused = defaultdict[tuple[str, str | None], list[Variable]](list)
    for node in partition.order:
        is_free = isinstance(node.op, NativeOp | MakeSlice) or node.op.view_map
        if node in partition.fgraph.apply_nodes and (isinstance(node.op, Scan) or not is_free):
            name, reason = op_name(node.op), partition.refusals.get(node)
            unfused[name, None if reason == f"it holds {name}" else reason] += node.outputs
        elif node not in partition.fgraph.apply_nodes:
            for inner in partition.called.get(node, ()):
                unfused[op_name(inner.op), None] += [*inner.outputs, *node.outputs]
    obstacles = (Obstacle(*key, user_line(xs), nearest_names(xs)) for key, xs in unfused.items())
    return sorted(obstacles, key=lambda obstacle: obstacle.location is None)


def _message(nodes: Sequence[Apply]) -> str:
    scans = sum(isinstance(node.op, Scan) for node in nodes)
    among = {0: "", 1: ", a scan among them,"}.get(scans, f", {scans} scans among them,")
    if len(nodes) == 1:
        return f"{'a scan' if scans else 'an operation'} runs as a native kernel"
    return f"{len(nodes)} operations{among} run as one kernel of vector loops"


def _read_outside(partition: Partition, nodes: Sequence[Apply]) -> list[Variable]:
    clients, region_nodes = partition.fgraph.clients, set(nodes)
    outputs = (x for node in nodes for x in node.outputs)
    return [x for x in outputs if any(c not in region_nodes for c, _ in clients.get(x, ()))]


def _replacements(
    partition: Partition, nodes: Sequence[Apply], leniency: Leniency | None
) -> dict[Variable, Variable]:
    region_nodes, read = set(nodes), _read_outside(partition, nodes)
    outputs = [x for node in nodes for x in node.outputs]
    is_native = len(nodes) == 1 and isinstance(nodes[0].op, NativeOp)
    if not read or is_native or (len(nodes) < 3 and all(map(partition.is_view, outputs))):
        return {}

    def is_inside(x: Variable) -> bool:
        is_cheap_to_repeat = partition.is_view(x) or partition.is_empty_buffer(x)
        return x.owner in region_nodes or is_cheap_to_repeat or isinstance(op_of(x), MakeSlice)

    inputs = boundary(read, is_inside)
    # A kernel takes and returns arrays alone.
    arrays = {x: pt.scalar(dtype=x.dtype) for x in inputs if _is_scalar(x)}
    inner = {x: pt.scalar_from_tensor(y) for x, y in arrays.items()}
    for x in filter(_may_be_mistyped, inputs):
        inner[x] = arrays[x] = x.type.clone(shape=[n if n == 1 else None for n in x.type.shape])()
    results = substitute(read, {x: x for x in inputs} | inner) if inner else read
    results = [
        pt.specify_shape(new, old.type.shape) if isinstance(old.type, pt.TensorType) else new
        for old, new in zip(read, results, strict=True)
    ]
    subgraph = Subgraph.between([arrays.get(x, x) for x in inputs], list(map(_as_array, results)))
    op = FusedLoops(subgraph, leniency)
    op.remarks = tuple(remark for node in nodes for remark in getattr(node.op, "remarks", ()))
    pairs = zip(read, op(*map(_as_array, inputs), return_list=True), strict=True)
    return {old: pt.scalar_from_tensor(x) if _is_scalar(old) else x for old, x in pairs}


def _may_be_mistyped(x: Variable) -> bool:
    """Stock never checks the lengths that a user's Op declares, and some declare wrong ones."""
    is_users = x.owner and not type(x.owner.op).__module__.startswith(("pytensor", "pymc."))
    return bool(is_users) and isinstance(x.type, pt.TensorType)


def _as_array(x: Variable) -> Variable:
    return pt.tensor_from_scalar(x) if _is_scalar(x) else x


def _is_scalar(x: Variable) -> bool:
    return isinstance(x.type, ScalarType)


@rule("fusion", tracks=[FusedLoops], stages=[Stage.AFTER_INPLACE])
def draw_in_place(node: Apply, context: Context) -> Outcome:
    """A generator that nothing else needs is not copied before its draws."""
    sources = node.op.subgraph.generator_sources
    if not sources or node.op.destroy_map or not hasattr(context.fgraph, "destroy_handler"):
        return None
    op = node.op.changed(destroy_map={n: [source] for n, source in sources.items()})
    return Fired(op.make_node(*node.inputs).outputs)


RULES = [
    exact_at_bounds,
    fold_in_a_kernel,
    stacked_choices,
    lengths_from_values,
    fuse_loops,
    draw_in_place,
]
