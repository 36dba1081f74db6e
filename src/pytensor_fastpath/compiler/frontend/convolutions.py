"""A convolution with few taps, or with few results, as sums of slices."""

from functools import partial, reduce
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.tensor.signal.conv import Convolve1d

from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import (
    batches_as_declared,
    translates,
)
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    fixed,
    require_at_most,
    require_supported,
)
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise
from pytensor_fastpath.dtypes import FLOATS


@translates(Convolve1d, is_batched=True)
def _convolution(node: Apply, op: Any, a: Value, b: Value, is_full: Value) -> Value:
    require_supported((dtype := node.outputs[0].dtype) in FLOATS, "it multiplies integers")
    require_supported(
        is_full.data is not None and is_full.size == 1, "a size or a bound is unknown"
    )
    require_at_most(1, a.shape[-1] * b.shape[-1])
    batches_as_declared(node, a, b, is_full)
    taps, series = sorted((v.cast(a, dtype), v.cast(b, dtype)), key=lambda x: x.shape[-1])
    if taps.shape[-1] <= costs.MOST_TAPS:
        return _by_tap(series, taps, is_full.data.item())
    results = series.shape[-1] - taps.shape[-1] + 1
    is_short = not is_full.data and results <= costs.MOST_TAPS
    require_supported(is_short, "it holds a long convolution")
    return _by_result(series, taps, fixed(results))


def _by_tap(series: Value, taps: Value, is_full: bool) -> Value:
    n, last = series.shape[-1], fixed(taps.shape[-1]) - 1
    if is_full:
        padding = v.zeros((*series.shape[:-1], last), series.dtype)
        series = v.join([padding, series, padding], -1)

    def term(lag: int) -> Value:
        window = v.take_along(series, -1, last - lag, series.shape[-1] - lag)
        product = elementwise("mul", window, v.take_along(taps, -1, lag, lag + 1))
        if not is_full:
            return product
        # An infinite tap times the padding would be NaN. As unsigned, a negative place is large.
        places = v.cast(v.arange(n + last, -lag), "uint64")
        return elementwise("select", v.compare("lt", places, n), product, 0)

    return reduce(partial(elementwise, "add"), map(term, range(last + 1)))


def _by_result(series: Value, taps: Value, results: int) -> Value:
    flipped = v.take_along(taps, -1, None, None, -1)
    windows = (v.take_along(series, -1, n, n + taps.shape[-1]) for n in range(results))
    products = (elementwise("mul", window, flipped) for window in windows)
    return v.join([v.reduce("add", x, [x.ndim - 1]) for x in products], -1)
