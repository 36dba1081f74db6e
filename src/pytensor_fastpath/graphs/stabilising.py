"""Applies stock's stabilising rewrites to a formula before it goes where they cannot see it."""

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
# These run in `specialize`: the first five there alone, the others again on what those leave.
# Each PyTensor version has most of them.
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
    """Stock takes constants that it can merge for a gain from multiplying out `(a + b) * x`.

    Where x is infinite and a is zero, that turns an infinity into NaN.
    """
    products = (x for x in ancestors(outputs, inputs) if _is_one_of(x, ps.Mul | ps.TrueDiv))
    if not any(_is_one_of(y, ps.Add | ps.Sub) for x in products for y in x.owner.inputs):
        return outputs
    return _rewritten(outputs, inputs, ["canonicalize"], "local_greedy_distributor")


def _is_one_of(x: Variable, kinds: Any) -> bool:
    return isinstance(scalar_op_of(x), kinds)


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
    """In a product, `exp(x)[:, None]` as `exp(x[:, None])`, which `specialize` would make of it."""
    exposed = {}
    for x in node.inputs if isinstance(node.op.scalar_op, ps.Mul) else ():
        if isinstance(op_of(x), DimShuffle) and isinstance(scalar_op_of(x.owner.inputs[0]), ps.Exp):
            exposed[x] = pt.exp(x.owner.op(x.owner.inputs[0].owner.inputs[0]))
    inputs = [exposed.get(x, x) for x in node.inputs]
    patterns = [x.type.broadcastable for x in inputs if isinstance(scalar_op_of(x), ps.Exp)]
    # Those of a row and of a column stay apart: their product is far cheaper than an `exp`.
    is_joined = exposed and len(patterns) > 1 and len(set(patterns)) == 1
    return node.op.make_node(*inputs) if is_joined else node


def late_stabilisations(
    fgraph: FunctionGraph, variables: Iterable[Variable]
) -> dict[Variable, Variable]:
    """What `specialize` would yet put in place of some of the variables, in their order."""
    found = {}
    for x in variables:
        if x.owner is None or not isinstance(x.owner.op, Elemwise) or len(x.owner.outputs) > 1:
            continue
        node = _with_exponentials_exposed(x.owner)
        results = (rewrite.transform(fgraph, node) for rewrite in _late_rewrites())
        if (new := next(filter(None, results), None)) and x.type.is_super(new[0].type):
            found[x] = new[0]
    return found


def specialised(outputs: list[Variable], inputs: Sequence[Variable]) -> list[Variable]:
    """As `stabilised`, with the rewrites of `specialize` too, which would else never see it."""
    return stabilised(outputs, inputs, "specialize")
