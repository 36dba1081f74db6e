"""XLA fuses by itself, so JAX meets a kernel only in a graph that another mode has rewritten."""

from collections.abc import Callable
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.link.graph_op import GraphOp


@jax_funcify.register(GraphOp)
def _subgraph(op: GraphOp, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    inputs, outputs = op.subgraph_of(node).graph()
    function = jax_funcify(FunctionGraph(inputs, outputs, clone=False))
    clear_flags = [False] * (len(node.outputs) - len(outputs))  # see `Leniency`

    def subgraph(*args: Any) -> Any:
        results = [*function(*args[: len(inputs)]), *clear_flags]
        return results if len(results) > 1 else results[0]

    return subgraph
