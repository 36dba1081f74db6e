"""Takes a lengthscale out of the distances within a set of data, before they are differentiated."""

from math import prod

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import Output
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from pytensor_fastpath.graphs.walks import Walk
from pytensor_fastpath.rewrites.analysis.spellings import is_dot
from pytensor_fastpath.rewrites.framework.factors import factorise
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.framework.values import is_data, is_known, value_of
from pytensor_fastpath.rewrites.pairwise import costs
from pytensor_fastpath.rewrites.pairwise.functions import sqdist

# Squares of data and of scales in this range neither overflow nor underflow.
_SMALLEST, _LARGEST = 1e-100, 1e100


def factored_out(node: Apply, context: Context) -> Variable | None:
    """A covariance's distances as a multiple of its data's, or for a grid, a sum of multiples."""
    [out], x = node.outputs, node.inputs[0]
    if node.inputs != [x, x] or out.dtype != "float64" or node.op != sqdist(x).owner.op:
        return None
    factors = factorise(x)
    points = [y for y in factors.above if y.type.broadcastable == x.type.broadcastable]
    if len(points) != 1 or x.type.shape[0] == 1 or not context.walked(is_data, points[0]):
        return None
    [data], scales = points, factors.without(points[0])
    if any(y.ndim and y.type.shape[0] != 1 for y in scales) or context.walked(is_data, x):
        return None
    if (x.type.shape[0] or 0) ** 2 >= costs.HUGE or not context.walked(_is_stored, out, context):
        return None
    values = value_of(data) if context.walked(is_known, data) else None
    if values is not None and not _SMALLEST < abs(values.astype(float)).max(initial=0) < _LARGEST:
        return None
    scale = scales.times(pt.ones((1, 1), "float64"))
    data = data.astype("float64")
    if scale.type.shape[1] == 1:
        return pt.sqr(scale) * sqdist(data)
    if values is None or scale.type.shape[1] is None or not _is_a_grid(values):
        return None
    columns = range(values.shape[1])
    return pt.add(*(pt.sqr(scale[0, k]) * sqdist(data[:, k : k + 1]) for k in columns))


def _is_a_grid(points: np.ndarray) -> bool:
    """Whether the points fill much of the grid that their coordinates span."""
    return prod(len(np.unique(column)) for column in points.T) <= 4 * len(points)


def _is_stored(x: Variable, context: Context) -> Walk[bool]:
    """Whether a formula of `x` goes whole into an Op that no loop over pairs takes in."""
    for client in context.clients(x):
        if isinstance(client.op, Elemwise | DimShuffle):
            if (yield client.outputs[0], context):
                return True
        elif not (isinstance(client.op, CAReduce | Output) or is_dot(client)):
            return True
    return False
