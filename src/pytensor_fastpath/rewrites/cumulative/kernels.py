"""Recurrences and `cumprod`'s gradient, in the kernel language (docs/internals/compiler.md)."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.axis_kernels import folded_result
from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    fold,
    result,
    simd_range,
)
from pytensor_fastpath.ops.running_sum_kernels import position

MISMATCH = "Shape mismatch in the gradient of a cumulative product"
UNEQUAL_STEPS = "Shape mismatch in a recurrence: there must be one decay for each step"


class AxisParams(KernelParams):
    axis: int
    inner: int  # the product of the later axes; 0 if not known at compile time
    reverse: bool
    dtype: Any
    accumulator: Any


def _gradient_at_zeros(x: Array, products: Array, g: Array, out: Array, c: int) -> None:
    """A column's first zero gets the gradient of the products without it; later ones get none."""
    n = x.shape[0]
    is_past_first_zero = False
    for i in range(n):
        if x[i, c] != 0:
            continue
        total = np.float64(0)
        if not is_past_first_zero:
            product = np.float64(products[i - 1, c]) if i else 1.0
            total = product * g[i, c]
            for j in range(i + 1, n):
                product *= x[j, c]
                total += product * g[j, c]
        is_past_first_zero = True
        out[i, c] = total


def cumprod_gradient(x: Array, products: Array, g: Array) -> None:
    for d in range(x.ndim):
        if g.shape[d] != x.shape[d] or products.shape[d] != x.shape[d]:
            raise ValueError(MISMATCH)
    factors = fold(x, AxisParams.axis, AxisParams.inner)
    values = fold(products, AxisParams.axis, AxisParams.inner)
    weights = fold(g, AxisParams.axis, AxisParams.inner)
    n = factors.shape[1]
    inner = factors.shape[2]
    out = folded_result(x, n)
    totals = np.empty(inner, np.float64)
    for o in range(factors.shape[0]):
        zeros = np.int64(0)
        for c in range(inner):
            totals[c] = 0
        for step in range(n):
            i = n - 1 - step
            for c in simd_range(inner):
                totals[c] += np.float64(values[o, i, c]) * weights[o, i, c]
                out[o, i, c] = totals[c] / factors[o, i, c]
                zeros += np.int64(factors[o, i, c] == 0)
        for c in range(inner if zeros else 0):
            _gradient_at_zeros(factors[o], values[o], weights[o], out[o], c)


def _decayed(total: Any, decay: Any) -> Any:
    """A decay of zero gives zero, even if the total is infinite."""
    return total * AxisParams.accumulator(decay) if decay != 0 else AxisParams.accumulator(0)


def recurrence(x: Array, decays: Array) -> None:
    n = x.shape[AxisParams.axis]
    if decays.size != n:
        raise ValueError(UNEQUAL_STEPS)
    source = fold(x, AxisParams.axis, AxisParams.inner)
    inner = source.shape[2]
    out = folded_result(x, n)
    totals = np.zeros(inner, AxisParams.accumulator)
    for o in range(source.shape[0] if n else 0):
        total = AxisParams.accumulator(0)
        for step in range(n):
            i = position(step, n)
            link = position(max(step - 1, 0), n) if AxisParams.reverse else i
            decay = AxisParams.accumulator(decays[link]) if step else AxisParams.accumulator(0)
            if AxisParams.inner == 1:
                total = _decayed(total, decay) + source[o, i, 0]
                out[o, i, 0] = total
            else:
                for c in simd_range(inner):
                    totals[c] = _decayed(totals[c], decay) + source[o, i, c]
                    out[o, i, c] = totals[c]


def running_max(x: Array, continues: Array) -> None:
    if continues.size != x.size:
        raise ValueError(UNEQUAL_STEPS)
    out = result(0, x.size)
    largest = np.float64(x[0]) if x.size else np.float64(0)
    for i in range(x.size):
        is_kept = continues[i] and (largest >= x[i] or largest != largest)
        largest = largest if is_kept else np.float64(x[i])
        out[i] = largest
