"""Finds the gradient of a node in a graph that has been differentiated."""

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply

from pytensor_fastpath import compat
from pytensor_fastpath.rewrites.framework.rule import Context


def gradients_of(node: Apply, context: Context) -> list[Apply]:
    """The nodes that PyTensor made by differentiating an `OpFromGraph` with one output."""
    return [
        client
        for client in dict.fromkeys(context.clients(node.outputs[0]))
        if isinstance(client.op, OpFromGraph)
        and client.inputs[:-1] == node.inputs + node.outputs
        and compat.is_gradient_of(client, node)
    ]
