"""Convolutions: sums of slices where taps or results are few, and else calls of a kernel."""

from functools import partial, reduce
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.tensor.signal.conv import Convolve1d

from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import (
    batches_as_declared,
    translates,
)
from pytensor_fastpath.compiler.frontend.stacks import call_on_stacks
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    fixed,
    require_at_most,
    require_supported,
)
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise
from pytensor_fastpath.compiler.library.convolutions import convolve
from pytensor_fastpath.compiler.runtime.programs import specialise
from pytensor_fastpath.dtypes import FLOATS


@translates(Convolve1d, is_batched=True)
def _convolution(node: Apply, op: Any, a: Value, b: Value, is_full: Value) -> Value:
    require_supported((dtype := node.outputs[0].dtype) in FLOATS, "it multiplies integers")
    require_supported(is_full.size == 1, "a size or a bound is unknown")
    require_at_most(1, a.shape[-1] * b.shape[-1])
    batches_as_declared(node, a, b, is_full)
    full = bool(static_int(is_full))
    taps, series = sorted((v.cast(a, dtype), v.cast(b, dtype)), key=lambda x: x.shape[-1])
    if type(n := taps.shape[-1]) is int and n <= costs.MOST_TAPS:
        return _by_tap(series, taps, full)
    results = series.shape[-1] + (n - 1 if full else 1 - n)
    if not full and results <= costs.MOST_TAPS:
        return _by_result(series, taps, fixed(results))
    source = specialise(convolve, is_full=full)
    return call_on_stacks(source, 1, [series, taps], ((results,), dtype))[0]


def _by_tap(series: Value, taps: Value, is_full: bool) -> Value:
    n, last = series.shape[-1], taps.shape[-1] - 1
    if is_full:
        padding = v.zeros((*series.shape[:-1], last), series.dtype)
        series = v.join([padding, series, padding], -1)

    def term(lag: int) -> Value:
        window = v.take_along(series, -1, last - lag, series.shape[-1] - lag)
        product = elementwise("mul", window, v.take_along(taps, -1, lag, lag + 1))
        if not is_full:
            return product
        # An infinite tap times the padding would be NaN. As unsigned, a negative index is large.
        positions = v.cast(v.arange(n + last, -lag), "uint64")
        return elementwise("select", v.compare("lt", positions, n), product, 0)

    return reduce(partial(elementwise, "add"), map(term, range(last + 1)))


def _by_result(series: Value, taps: Value, results: int) -> Value:
    flipped = v.take_along(taps, -1, None, None, -1)
    windows = (v.take_along(series, -1, n, n + taps.shape[-1]) for n in range(results))
    products = (elementwise("mul", window, flipped) for window in windows)
    return v.join([v.reduce("add", x, [x.ndim - 1]) for x in products], -1)
