"""Applies stock's stabilising rewrites to a formula before it is hidden inside one of our Ops."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of, substitute

# Every formula that stock makes stable holds one of these.
_EXPONENTIALS = (ps.Exp, ps.Expm1, ps.Log, ps.Log1p, ps.Sigmoid, ps.Softplus, ps.Erf, ps.Erfc)
# Stabilising rewrites that stock runs as late as `specialize`. The first five run only there, and
# can make new work for the others. A PyTensor version may lack some of them.
_LATE = (
    *("local_mul_exp_to_exp_add", "local_div_exp_to_mul_exp", "local_mul_pow_to_pow_add"),
    *("local_exp_log_nan_switch", "local_log_sqrt"),
    *("local_exp_log", "local_log_sqrt_sqr", "local_log1p", "local_expm1", "local_log_add_exp"),
    *("local_log1p_plusminus_exp", "local_reciprocal_1_plus_exp", "local_log_div"),
)


def stabilised(outputs: list[Variable], inputs: Sequence[Variable], *later: str) -> list[Variable]:
    """A new graph from `inputs` to `outputs`, as stock would compile it on its own."""
    if not any(isinstance(scalar_op_of(x), _EXPONENTIALS) for x in ancestors(outputs, inputs)):
        return outputs
    return _rewritten(outputs, inputs, ("canonicalize", "stabilize", *later))


def with_constants_merged(outputs: list[Variable], inputs: Sequence[Variable]) -> list[Variable]:
    """Canonicalizes the graph, so that stock has no cause to multiply out `(a + b) * x` later.

    Stock does so if it can then merge constants, which gives NaN where x is infinite and a is zero.
    """
    products = (x for x in ancestors(outputs, inputs) if _is_one_of(x, ps.Mul | ps.TrueDiv))
    if not any(_is_one_of(y, ps.Add | ps.Sub) for x in products for y in x.owner.inputs):
        return outputs
    return _rewritten(outputs, inputs, ["canonicalize"], "local_greedy_distributor")


def _is_one_of(x: Variable, op_types: Any) -> bool:
    return isinstance(scalar_op_of(x), op_types)


def _rewritten(
    outputs: list[Variable], inputs: Sequence[Variable], include: Sequence[str], *exclude: str
) -> list[Variable]:
    copies = {x: x.type() for x in inputs}
    graph = FunctionGraph(outputs=substitute(outputs, copies), copy_inputs=False)
    rewrite_graph(graph, include=include, exclude=("fastpath_model", *exclude))
    return substitute(graph.outputs, {copy: x for x, copy in copies.items()})


@cache
def _late_rewrites() -> list[Any]:
    return [optdb["specialize"][name] for name in _LATE if name in optdb["specialize"]]


def _with_exponentials_exposed(node: Apply) -> Apply:
    """Rewrites a factor `exp(x)[:, None]` as `exp(x[:, None])`, as `specialize` would."""
    exposed = {}
    for x in node.inputs if isinstance(node.op.scalar_op, ps.Mul) else ():
        if isinstance(op_of(x), DimShuffle) and isinstance(scalar_op_of(x.owner.inputs[0]), ps.Exp):
            exposed[x] = pt.exp(x.owner.op(x.owner.inputs[0].owner.inputs[0]))
    inputs = [exposed.get(x, x) for x in node.inputs]
    patterns = [x.type.broadcastable for x in inputs if isinstance(scalar_op_of(x), ps.Exp)]
    # exp(row) * exp(column) stays a product, which is far cheaper than an `exp` for each pair.
    is_joined = exposed and len(patterns) > 1 and len(set(patterns)) == 1
    return node.op.make_node(*inputs) if is_joined else node


def late_stabilisations(
    fgraph: FunctionGraph, variables: Iterable[Variable]
) -> dict[Variable, Variable]:
    """Maps each variable that a late rewrite would stabilise to its replacement, in order."""
    replacements = {}
    for x in variables:
        if x.owner is None or not isinstance(x.owner.op, Elemwise) or len(x.owner.outputs) > 1:
            continue
        node = _with_exponentials_exposed(x.owner)
        results = (rewrite.transform(fgraph, node) for rewrite in _late_rewrites())
        if (new := next(filter(None, results), None)) and x.type.is_super(new[0].type):
            replacements[x] = new[0]
    return replacements


def specialised(outputs: list[Variable], inputs: Sequence[Variable]) -> list[Variable]:
    """As `stabilised`, and specialized too, for a graph that stock's passes will never see."""
    return stabilised(outputs, inputs, "specialize")
