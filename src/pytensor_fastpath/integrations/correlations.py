"""Draws the Cholesky factor of an LKJ correlation matrix all at once.

PyMC 6 draws one row in each step of a scan. The rows grow, which no loop of a kernel can follow.
"""

from collections.abc import Callable
from functools import partial
from inspect import signature
from types import ModuleType
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.type_other import NoneTypeT

from pytensor_fastpath import switch
from pytensor_fastpath.integrations.wrapping import require_parameters


def _cholesky_factor(
    stock: Callable[..., Any], n: Variable, eta: Variable, size: Any, rng: Variable
) -> tuple[Variable, Variable]:
    """A row has length 1. Its diagonal entry squared is a beta variate. The rest is isotropic."""
    if not switch.is_enabled():
        return stock(n, eta, size, rng)
    batch = () if size is None or isinstance(getattr(size, "type", None), NoneTypeT) else size
    n = pt.cast(n, "int64")
    rows, columns = pt.arange(1, n)[:, None], pt.arange(n)  # the first row is not random
    shapes = eta + (n - 1 - rows) / 2, rows / 2
    rng, squares = pt.random.beta(*shapes, size=(*batch, n - 1, 1), rng=rng, return_next_rng=True)
    rng, noise = pt.random.normal(size=(*batch, n * (n - 1) // 2), rng=rng, return_next_rng=True)
    places = rows * (rows - 1) // 2 + pt.minimum(columns, rows - 1)
    below = noise[..., places] * (columns < rows)
    scales = pt.sqrt((1 - squares) / (below**2).sum(-1, keepdims=True))
    others = pt.switch(pt.eq(columns, rows), pt.sqrt(squares), below * scales)
    first = pt.broadcast_to(pt.eq(columns, 0), (*batch, 1, n))
    factor = pt.concatenate([first, others], axis=-2).astype(pytensor.config.floatX)
    return rng, pt.specify_shape(factor, (*batch, n, n))


def register(multivariate: ModuleType) -> None:
    stock = multivariate.LKJCorrRV._random_corr_matrix
    if "flat_size" not in signature(stock).parameters:  # PyMC 5 has no scan here
        require_parameters(stock, "n eta size rng")
        multivariate.LKJCorrRV._random_corr_matrix = staticmethod(partial(_cholesky_factor, stock))
