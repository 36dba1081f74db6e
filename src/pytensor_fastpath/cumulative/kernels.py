"""Running sums in either direction, in the kernel language (docs/kernels.md)."""

from typing import Any

import numpy as np

from pytensor_fastpath.backends.language import Array, Constants, fold, simd_range

MISMATCH = "Shape mismatch in the gradient of a cumulative product"


class Given(Constants):
    axis: int
    ndim: int
    inner: int  # the product of the later axes; 0 if not known at compile time
    dtype: Any
    accumulator: Any


def _mend_first_zero(x: Array, products: Array, g: Array, out: Array, c: int) -> None:
    """A column's first zero gets the gradient of the products without it; later ones get none."""
    n = x.shape[0]
    seen = False
    for i in range(n):
        if x[i, c] != 0:
            continue
        total = np.float64(0)
        if not seen:
            product = np.float64(products[i - 1, c]) if i else 1.0
            total = product * g[i, c]
            for j in range(i + 1, n):
                product *= x[j, c]
                total += product * g[j, c]
        seen = True
        out[i, c] = total


def cumprod_gradient(x: Array, products: Array, g: Array) -> Array:
    for d in range(Given.ndim):
        if g.shape[d] != x.shape[d] or products.shape[d] != x.shape[d]:
            raise ValueError(MISMATCH)
    factors = fold(x, Given.axis)
    values = fold(products, Given.axis)
    weights = fold(g, Given.axis)
    n = factors.shape[1]
    inner = Given.inner if Given.inner else factors.shape[2]
    out = np.empty(factors.shape, Given.dtype)
    totals = np.empty(inner, np.float64)
    for o in range(factors.shape[0]):
        zeros = np.int64(0)
        for c in range(inner):
            totals[c] = 0
        for step in range(n):
            i = np.uint64(n - 1 - step)
            for c in simd_range(inner):
                totals[c] += np.float64(values[o, i, c]) * weights[o, i, c]
                out[o, i, c] = totals[c] / factors[o, i, c]
                zeros += np.int64(factors[o, i, c] == 0)
        for c in range(inner if zeros else 0):
            _mend_first_zero(factors[o], values[o], weights[o], out[o], c)
    return out.reshape(x.shape)
