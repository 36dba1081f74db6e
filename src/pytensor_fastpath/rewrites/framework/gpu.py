"""What differs when JAX runs on a GPU, or on any other device that is not a CPU.

The rules are priced for a CPU. A GPU runs the unrewritten graph in one or two launches, and most
cheaper algorithms need more. So there a rule is worth firing only if it saves memory, removes a
loop, spreads out colliding adds, or mends a NaN that valid inputs give in stock.
"""

from collections.abc import Sequence
from math import inf, prod

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.math import Dot
from pytensor.tensor.type import TensorType

from pytensor_fastpath.graphs.patterns import core_op_of
from pytensor_fastpath.ops import devices
from pytensor_fastpath.ops.precision import FullPrecision
from pytensor_fastpath.rewrites.framework.survey import inferred_shape


def has_room_for(fgraph: FunctionGraph) -> bool:
    """Whether every matrix that the graph computes is known to be of a modest size."""
    most_bytes = devices.most_bytes()
    for x in fgraph.variables:
        if x.owner is None or x.owner.op.view_map or not isinstance(x.type, TensorType):
            continue
        shape = inferred_shape(x, fgraph)
        size = prod(inf if n is None else n for n in shape) * np.dtype(x.dtype).itemsize
        if len(shape) > 1 and size > most_bytes:
            return False
    return True


def keep_digits(variables: Sequence[Variable], fgraph: FunctionGraph, reason: str) -> None:
    """Wraps each float32 matrix product among the variables in `FullPrecision`."""
    for x in variables:
        is_product = isinstance(core_op_of(x), Dot | Einsum)
        if x in fgraph.variables and is_product and x.dtype == "float32":
            inputs = [operand.type() for operand in x.owner.inputs]
            product = FullPrecision(inputs, x.owner.op.make_node(*inputs).outputs)
            fgraph.replace(x, product(*x.owner.inputs), reason=reason)
