"""Evaluates a large formula of constants, such as `pm.logp(dist, data).eval()`, in a kernel.

Stock folds such a graph node by node in NumPy, and keeps an array for each node.
"""

from collections.abc import Iterator

import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import Elemwise

from pytensor_fastpath.graphs.patterns import substitute
from pytensor_fastpath.rewrites.framework.passes import FORCED
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, graph_rule
from pytensor_fastpath.rewrites.fusion.regions import size

# Stock folds this many entries, over all nodes, in the time that a kernel takes to compile.
LEAST_ENTRIES = 2**25


def _is_pure(node: Apply) -> bool:
    is_stock = type(node.op).__module__.startswith("pytensor.tensor.")
    return is_stock or isinstance(node.op, CheckAndRaise | ViewOp)


@graph_rule("fusion", Stage.BEFORE_FOLDING)
def fold_in_a_kernel(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """A result that is a large formula of constants -> its value"""
    outputs = list(dict.fromkeys(context.fgraph.outputs))
    are_arrays = all(isinstance(x.type, pt.TensorType) for x in outputs)
    if not context.is_native or not are_arrays:
        return
    nodes = list(toposort(outputs)) if all(map(context.will_fold, outputs)) else []
    entries = sum(size(n.outputs[0], unknown=1) for n in nodes if isinstance(n.op, Elemwise))
    if entries < LEAST_ENTRIES or not all(map(_is_pure, nodes)):
        return
    constants = (x for node in nodes for x in node.inputs if isinstance(x, pt.TensorConstant))
    inputs = {x: x.type() for x in constants if x.data.size > 1}
    if not inputs:
        return
    # The new function must not take this rule again, as it would if its inputs gave only shapes.
    mode = Mode("numba" if context.backend is Backend.NUMBA else "cvm", "fast_run")
    mode = mode.including(FORCED).excluding("fastpath_fold_in_a_kernel")
    function = pytensor.function(list(inputs.values()), substitute(outputs, inputs), mode=mode)
    try:
        values = function(*(x.data for x in inputs))
    except Exception:  # stock's graph raises this when it is called, and not now
        return
    results = [pt.TensorConstant(x.type, value) for x, value in zip(outputs, values, strict=True)]
    yield (
        outputs[0],
        Fired(results, "a formula of constants is folded in a kernel", replaces=outputs),
    )
