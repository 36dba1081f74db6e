"""Distance matrices for direct use."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.blockwise import Blockwise

from pytensor_fastpath.dtypes import require_numbers
from pytensor_fastpath.rewrites.pairwise.ops import Slot, polynomial_sum
from pytensor_fastpath.rewrites.pairwise.values import SQR, SUB, PairValue, leaf


def sqdist(x: Any, y: Any = None) -> Variable:
    """Squared Euclidean distances between the rows of `x` and those of `y`, by default `x` again.

    Shapes (..., n, d) and (..., m, d) give (..., n, m); leading axes broadcast. It sums exact
    differences, so nearby points far from the origin keep their digits. Integers become float64.
    """
    x = pt.as_tensor(x)
    y = x if y is None else pt.as_tensor(y)
    for name, points in (("x", x), ("y", y)):
        if points.ndim < 2:
            raise TypeError(
                f"{name} must have a row for each point; for one feature, pass {name}[:, None]"
            )
        require_numbers(points, name)
    features = x.type.shape[-1], y.type.shape[-1]
    if None not in features and features[0] != features[1]:
        raise ValueError(f"x has {features[0]} features and y has {features[1]}")
    dtype = "float32" if x.dtype == y.dtype == "float32" else "float64"
    if x.ndim == y.ndim == 2:
        return _matrix(x, y, dtype)
    core = _matrix(pt.matrix(dtype=dtype), pt.matrix(dtype=dtype), dtype)
    return Blockwise(core.owner.op)(x.astype(dtype), y.astype(dtype))


def _matrix(x: Variable, y: Variable, dtype: str) -> Variable:
    difference = PairValue(SUB, leaf(Slot(x), "ik"), leaf(Slot(y), "jk"))
    return polynomial_sum(PairValue(SQR, difference), "ij", dtype)
