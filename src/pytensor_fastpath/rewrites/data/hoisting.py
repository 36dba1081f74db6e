"""Computes once what depends on fixed data alone, and hands the results on as constants."""

import logging
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath.graphs.patterns import op_of, scalar_value, substitute, varying_axes
from pytensor_fastpath.graphs.stabilising import late_stabilisations
from pytensor_fastpath.rewrites.data import costs
from pytensor_fastpath.rewrites.data.ops import FixedData
from pytensor_fastpath.rewrites.framework import remarks
from pytensor_fastpath.rewrites.framework.origins import nearest_names
from pytensor_fastpath.rewrites.framework.remarks import Fired

_log = logging.getLogger("pymc.fastpath")

# The work on this many entries of a matrix, over all draws, takes as long as new rewrites.
_LEAST_FIXED = 2**26
# A fused loop computes these faster than it reads their results from memory.
_CHEAP = (
    *(ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Abs, ps.Sqr, ps.Maximum, ps.Minimum),
    *(ps.LogicalComparison, ps.BinaryBitOp, ps.UnaryBitOp, ps.Switch, ps.Cast, ps.Second),
)


class _Derived(NamedTuple):
    """What is known of a variable that depends on the data alone."""

    source_size: int  # the size of the largest array that the variable is made from
    is_cheap: bool  # whether only cheap Ops lead to it from arrays of about that size


def _size(x: Variable) -> int:
    shape = getattr(x.type, "shape", ())
    if None not in shape:
        return prod(shape)
    # With one unknown length, as from `unique`, `Hoist` checks the size after computing it.
    return costs.NEVER_KEPT if len(varying_axes(x)) > 1 else 0


def _expands(x: Variable, derived: _Derived) -> bool:
    return _size(x) >= costs.ALWAYS_KEPT and _size(x) > 2 * derived.source_size


def is_cheap(node: Apply) -> bool:
    scalar_op = getattr(node.op, "scalar_op", None) if isinstance(node.op, Elemwise) else None
    is_square = isinstance(scalar_op, ps.Pow) and scalar_value(node.inputs[1]) == 2
    return is_square or isinstance(scalar_op, _CHEAP) or isinstance(node.op, DimShuffle | Alloc)


def _derived_from_data(fgraph: FunctionGraph) -> dict[Variable, _Derived]:
    derived: dict[Variable, _Derived] = {}
    unfolded: set[Variable] = set()  # results of constants that stock has chosen not to fold
    for node in fgraph.toposort():
        if isinstance(node.op, FixedData):
            derived[node.outputs[0]] = _Derived(node.op.value.size, True)
            continue
        other_inputs = [x for x in node.inputs if x not in derived]
        if not all(x in unfolded or isinstance(x, Constant) for x in other_inputs):
            continue
        is_builtin = type(node.op).__module__.startswith("pytensor")
        if not (is_builtin or node.op.do_constant_folding(fgraph, node)):
            continue  # a user's Op that asks to run every time
        if len(other_inputs) == len(node.inputs):
            unfolded.update(node.outputs)
            continue
        derived_inputs = {x: derived[x] for x in node.inputs if x in derived}
        sizes = [facts.source_size for facts in derived_inputs.values()]
        sizes += [x.data.size for x in other_inputs if isinstance(x, pt.TensorConstant)]
        stays_cheap = is_cheap(node) and all(
            facts.is_cheap or not _expands(x, facts) for x, facts in derived_inputs.items()
        )
        derived.update(dict.fromkeys(node.outputs, _Derived(max(sizes), stays_cheap)))
    return derived


def repays_fixing(outputs: list[Variable], draws: int) -> bool:
    """Whether a large matrix is computed from the fixed data alone, or is data of mostly zeros."""
    for x in _derived_from_data(FunctionGraph(outputs=outputs, clone=False)):
        if _size(x) * draws < _LEAST_FIXED or len(varying_axes(x)) < 2 or x.owner.op.view_map:
            continue
        op = x.owner.op
        if not isinstance(op, FixedData) or np.count_nonzero(op.value) < op.value.size / 2:
            return True
    return False


def _worth_keeping(x: Variable, derived: _Derived, readers: list[Apply]) -> bool:
    if not isinstance(x.type, DenseTensorType):
        return False
    if not _expands(x, derived):
        return True
    is_streamed = all(isinstance(node.op, Elemwise | DimShuffle | CAReduce) for node in readers)
    return _size(x) < costs.NEVER_KEPT and not (derived.is_cheap and is_streamed)


def _frontier(
    fgraph: FunctionGraph, derived: dict[Variable, _Derived]
) -> dict[Variable, list[Apply]]:
    """The arrays to keep, and the nodes that will still read each on every call."""
    kept: dict[Variable, list[Apply]] = {}
    hoisted: set[Apply] = set()
    for node in reversed(fgraph.toposort()):
        if node.outputs[0] not in derived:
            continue
        readers = {x: [c for c, _ in fgraph.clients[x] if c not in hoisted] for x in node.outputs}
        needed = {x: nodes for x, nodes in readers.items() if nodes}
        if all(_worth_keeping(x, derived[x], nodes) for x, nodes in needed.items()):
            hoisted.add(node)
            kept |= needed
    return kept


def _evaluated(variables: list[Variable]) -> list[Any]:
    """Evaluates in Python, to spare a compile. The rewrites stay on for stability and memory."""
    data = [x for x in ancestors(variables) if isinstance(op_of(x), FixedData)]
    computed = [x for x in variables if x not in data]
    values = {x: x.owner.op.value for x in data}
    if computed:
        inputs = [x.type() for x in data]
        outputs = substitute(computed, dict(zip(data, inputs, strict=True)))
        with remarks.suppress_remarks(), np.errstate(all="ignore"):
            function = pytensor.function(
                [pytensor.In(x, borrow=True, mutable=False) for x in inputs],
                [pytensor.Out(x, borrow=True) for x in outputs],
                mode=Mode("py", "fast_run").excluding("fusion", "inplace", "BlasOpt"),
                on_unused_input="ignore",
            )
            values |= zip(computed, function(*values.values()), strict=True)
    return [np.asarray(values[x], x.dtype) for x in variables]


def _stabilise(fgraph: FunctionGraph) -> dict[Variable, _Derived]:
    """`exp(data) * exp(x)` must become one `exp` before its first factor is computed."""
    while True:
        derived = _derived_from_data(fgraph)
        readers = {c for x in derived for c, _ in fgraph.clients[x]}
        nodes = (node for node in reversed(fgraph.toposort()) if node in readers)
        if not (stable := late_stabilisations(fgraph, (node.outputs[0] for node in nodes))):
            return derived
        fgraph.replace_all(list(stable.items()), reason="fastpath_hoist_data")


class Hoist(GraphRewriter):
    """Runs on the stabilised graph, before the rules that look at constants."""

    def apply(self, fgraph: FunctionGraph) -> None:
        if not any(isinstance(node.op, FixedData) for node in fgraph.apply_nodes):
            return
        derived = _stabilise(fgraph)
        kept = _frontier(fgraph, derived)
        try:
            values = dict(zip(kept, _evaluated(list(kept)), strict=True))
        except Exception as error:  # the graph raises that itself, if and when it reaches the node
            _log.info("Nothing is computed ahead from the data, as that raises %r", error)
            return
        # Only now are the sizes known that depend on values, as that of `repeat(x, counts)`.
        for x in list(kept):
            if values[x].size >= max(costs.NEVER_KEPT, 2 * derived[x].source_size + 1):
                del kept[x], values[x]
        computed = [x for x in kept if not op_of(x).view_map]
        if computed and fgraph in remarks.BY_GRAPH:
            computed.sort(key=lambda x: -values[x].nbytes)
            stored = sum(values[x].nbytes for x in computed)
            remarks.BY_GRAPH[fgraph].remarks.append(hoisting_remark(computed, stored))
        names = [next(iter(nearest_names([x])), None) for x in kept]
        for (x, readers), value, name in zip(kept.items(), values.values(), names, strict=True):
            hidden = x if isinstance(op_of(x), FixedData) else FixedData(value, name)()
            constant = pt.TensorConstant(hidden.type, value, name=name)
            for reader, place in list(fgraph.clients.get(x, ())):
                if reader in readers:
                    new = constant if _may_read_as_constant(reader, value, derived) else hidden
                    fgraph.change_node_input(reader, place, new, reason="fastpath_hoist_data")


class Release(GraphRewriter):
    """Makes constants of the data that is still hidden, now that nothing more is folded."""

    def apply(self, fgraph: FunctionGraph) -> None:
        hidden = [node.outputs[0] for node in fgraph.toposort() if isinstance(node.op, FixedData)]
        constants = [(x, pt.TensorConstant(x.type, x.owner.op.value)) for x in hidden]
        fgraph.replace_all(constants, reason="fastpath_release_data")


def _may_read_as_constant(reader: Apply, value: Any, derived: dict[Variable, _Derived]) -> bool:
    """False where stock would compile the value in, or fold an array that is too large to keep."""
    folds = bool(reader.outputs) and reader.outputs[0] in derived
    # An einsum or its gradient takes a constant as an argument, and the product rules look for it.
    compiles_in = isinstance(reader.op, HasInnerGraph) and not isinstance(reader.op, OpFromGraph)
    return value.size > 1 and not folds and not compiles_in


def hoisting_remark(computed: list[Variable], stored: int | None) -> remarks.Remark:
    what = f"{len(computed)} results depend" if len(computed) > 1 else "a result depends"
    message = f"{what} on the data alone, and will be computed once for the run"
    outcome = Fired([], message, computed[:2], stored, stored)
    return remarks.make_remark("data", "hoist_data", outcome, computed[0])
