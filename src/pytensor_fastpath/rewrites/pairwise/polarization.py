"""Finds the distances of `pm.gp`: `clip(|x|² + |y|² - 2 x @ y.T, 0, inf)`."""

from math import inf

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape

from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of, scalar_value
from pytensor_fastpath.rewrites.analysis.spellings import is_dot
from pytensor_fastpath.rewrites.framework.factors import factorise


def is_clip_at_zero(node: Apply) -> bool:
    is_clip = isinstance(getattr(node.op, "scalar_op", None), ps.Clip)
    return is_clip and [scalar_value(bound) for bound in node.inputs[1:]] == [0, inf]


def as_points(total: Variable) -> tuple[Variable, Variable] | None:
    """The two sets of points, if `total` is the polarization identity for them."""
    summands = _summands(total)
    if total.ndim != 2 or len(summands) != 3:
        return None
    for product in summands:
        factors = factorise(product)
        matrices = [x for x in factors.above if x.owner is not None and is_dot(x.owner)]
        if (
            len(factors) != 2
            or not matrices
            or [scalar_value(x) for x in factors.without(matrices[0]).above] != [-2]
        ):
            continue
        x, right = matrices[0].owner.inputs
        if getattr(op_of(right), "new_order", None) not in ((1, 0), [1, 0]):
            return None
        y = right.owner.inputs[0]
        norms = {_norms(other) for other in summands if other is not product}
        return (x, y) if norms == {(x, 0), (y, 1)} else None
    return None


def _summands(total: Variable) -> list[Variable]:
    """The terms of nested sums, or just enough of them to show that there are more than three."""
    parts = [total]
    while len(parts) <= 3 and (sums := [x for x in parts if isinstance(scalar_op_of(x), ps.Add)]):
        parts.remove(sums[0])
        parts += sums[0].owner.inputs
    return parts


def _norms(x: Variable) -> tuple[Variable, int] | None:
    """The points whose squared norms `x` holds, and the axis along which it holds them."""
    if x.type.shape.count(1) != 1 or not isinstance(op_of(x), Reshape | DimShuffle):
        return None
    sums = x.owner.inputs[0]
    if not isinstance(op_of(sums), Sum) or sums.ndim != 1 or tuple(sums.owner.op.axis) != (1,):
        return None
    squares = sums.owner.inputs[0]
    op = scalar_op_of(squares)
    if isinstance(op, ps.Sqr) or (
        isinstance(op, ps.Pow) and scalar_value(squares.owner.inputs[1]) == 2
    ):
        return squares.owner.inputs[0], 1 - x.type.shape.index(1)
    return None
