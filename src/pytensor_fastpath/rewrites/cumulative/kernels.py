"""Recurrences and convolutions, in the kernel language (docs/internals/compiler.md)."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.frontend.language import (
    Array,
    KernelParams,
    check_signals,
    flat,
    fold,
    result,
    simd_range,
)
from pytensor_fastpath.ops.axis_kernels import folded_result, narrow, zeros_for
from pytensor_fastpath.ops.running_sum_kernels import position

MISMATCH = "Shape mismatch in the gradient of a cumulative product"
UNEQUAL_STEPS = "Shape mismatch in a recurrence: there must be one decay for each step"


class AxisParams(KernelParams):
    axis: int
    inner: int  # the product of the later axes; 0 if not known at compile time
    reverse: bool
    first: int  # the lag of a convolution's first weight
    length: int  # of its result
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
            _mend_first_zero(factors[o], values[o], weights[o], out[o], c)


def _decayed(total: Any, decay: Any) -> Any:
    """A decay of zero forgets even an infinity."""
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


def _by_weight(x: Array, weights: Array, first: Any, inner: int, totals: Array) -> None:
    """Adds a shifted copy of x for each weight."""
    for tap in range(weights.size):
        shift = (first + tap) * inner
        start = max(shift, 0)
        stop = min(x.size + shift, totals.size)
        if start < stop:
            weight = np.float64(weights[tap])
            source = x[start - shift : stop - shift]
            target = totals[start:stop]
            for i in simd_range(stop - start):
                target[i] += weight * source[i]


def _by_row(x: Array, flipped: Array, first: Any, totals: Array) -> None:
    """A dot product for each row."""
    for i in range(totals.size):
        shift = i - first - flipped.size + 1
        start = max(shift, 0)
        stop = min(flipped.size + shift, x.size)
        if start < stop:
            source = x[start:stop]
            weights = flipped[start - shift : stop - shift]
            total = np.float64(0)
            for j in simd_range(stop - start):
                total += np.float64(weights[j]) * source[j]
            totals[i] = total


def convolution(x: Array, weights: Array) -> None:
    source = fold(x, AxisParams.axis, AxisParams.inner)
    n = np.int64(AxisParams.length)
    lag = np.int64(AxisParams.first)
    taps = flat(weights)
    flipped = flat(taps[::-1])
    out = folded_result(x, n)
    totals = zeros_for(out)
    for o in range(source.shape[0]):
        check_signals()
        if source.shape[2] == 1 and taps.size > n:
            _by_row(flat(source[o]), flipped, lag, flat(totals[o]))
        else:
            _by_weight(flat(source[o]), taps, lag, source.shape[2], flat(totals[o]))
    narrow(totals, out)
