"""Convolutions: sums of slices where taps or results are few, and else kernels or FFTs."""

from functools import reduce
from math import prod
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.tensor.signal.conv import Convolve1d, Convolve2d
from scipy.fft import next_fast_len

from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import (
    batches_as_declared,
    translates,
)
from pytensor_fastpath.compiler.frontend.fourier import inverse_real_fft, real_fft
from pytensor_fastpath.compiler.frontend.stacks import call_on_stacks, swapped
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    UNKNOWN,
    fixed,
    hint,
    require_at_most,
    require_supported,
)
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.lengths import Length, Shape
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.library.convolutions import (
    convolve,
    correlate_by_results,
    correlate_by_taps,
)
from pytensor_fastpath.compiler.runtime.programs import specialise
from pytensor_fastpath.dtypes import FLOATS

_ALL, _REVERSED = slice(None), slice(None, None, -1)


@translates(Convolve1d, Convolve2d, is_batched=True)
def _convolution(node: Apply, op: Any, a: Value, b: Value, is_full: Value) -> Value:
    require_supported((dtype := node.outputs[0].dtype) in FLOATS, "it multiplies integers")
    require_supported(is_full.size == 1, "a size or a bound is unknown")
    require_at_most(1, prod(a.shape[-op.ndim :] + b.shape[-op.ndim :]))
    batches_as_declared(node, a, b, is_full)
    full = bool(static_int(is_full))
    operands = v.cast(a, dtype), v.cast(b, dtype)
    taps, series = sorted(operands, key=lambda x: prod(x.shape[-op.ndim :]))
    if op.ndim == 2:
        return _of_images(series, taps, full, may_transform=op.method != "direct")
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
        series = _padded(series, -1, last, last)

    def term(lag: int) -> Value:
        window = v.take_along(series, -1, last - lag, series.shape[-1] - lag)
        product = v.mul(window, v.take_along(taps, -1, lag, lag + 1))
        if not is_full:
            return product
        # An infinite tap times the padding would be NaN. As unsigned, a negative index is large.
        positions = v.cast(v.arange(n + last, -lag), "uint64")
        return v.select(v.compare("lt", positions, n), product, 0)

    return reduce(v.add, map(term, range(last + 1)))


def _by_result(series: Value, taps: Value, results: int) -> Value:
    flipped = v.take_along(taps, -1, None, None, -1)
    windows = (v.take_along(series, -1, n, n + taps.shape[-1]) for n in range(results))
    products = (v.mul(window, flipped) for window in windows)
    return v.join([v.reduce("add", x, [x.ndim - 1]) for x in products], -1)


def _of_images(image: Value, taps: Value, is_full: bool, may_transform: bool) -> Value:
    pairs = list(zip(image.shape[-2:], taps.shape[-2:], strict=True))
    rows, columns = shape = tuple(n + k - 1 if is_full else n - k + 1 for n, k in pairs)
    for n in shape:
        require_at_most(1, n)
    height, width = taps.shape[-2:]
    pitch = columns + width - 1
    # Both kernels work on whole rows of the padded image, and each starts its passes at some cost.
    by_taps = height * width * (rows * pitch + 32)
    by_results = rows * columns * (height * pitch + 64)
    pixels = (rows + height - 1) * pitch
    if may_transform and min(by_taps, by_results) > costs.MOST_TERMS_PER_PIXEL * (pixels + 512):
        return _by_fft(image, taps, shape if is_full else image.shape[-2:], shape)
    if is_full:
        image = _padded(_padded(image, -1, width - 1, width - 1), -2, height - 1, height - 1)
    flipped = v.take(taps, *[_ALL] * (taps.ndim - 2), _REVERSED, _REVERSED)
    if by_taps <= by_results:
        kernel, results = specialise(correlate_by_taps), ((rows, pitch), image.dtype)
        [wide] = call_on_stacks(kernel, 2, [image, flipped], results)
        return v.take_along(wide, -1, 0, columns)
    is_tap = v.broadcast(v.compare("lt", v.arange(pitch), width), (height, pitch))
    arrays = [v.cast(x, "float64") for x in (image, _padded(flipped, -1, 0, columns - 1))]
    kernel, arrays = specialise(correlate_by_results), [*arrays, is_tap, v.constant(width)]
    [sums] = call_on_stacks(kernel, 2, v.align_ranks(arrays), (shape, "float64"))
    return v.cast(sums, image.dtype)


def _padded(x: Value, axis: int, before: Length, after: Length) -> Value:
    def zeros(length: Length) -> Value:
        return v.zeros((*x.shape[:axis], length, *x.shape[axis:][1:]), x.dtype)

    return v.join([zeros(before), x, zeros(after)], axis)


def _fast_length(n: Length) -> Length:
    """The next length with small factors alone. One version serves all that round up to it."""
    if n is UNKNOWN:
        return n
    fast = next_fast_len(hint(n), real=True)
    return fast if 4 * fast < 5 * n and n <= fast else fixed(n)


def _by_fft(image: Value, taps: Value, needed: Shape, shape: Shape) -> Value:
    """The result is the end of the first `needed` rows and columns of a circular convolution."""
    if v.is_empty(image) or v.is_empty(taps):
        return v.zeros((*v.common_shape(image.shape[:-2], taps.shape[:-2]), *shape), image.dtype)
    height, width = taps.shape[-2:]
    if height > 1 and (width == 1 or needed[0] > needed[1]):  # the longer axis gets the real FFT
        return swapped(_by_fft(swapped(image), swapped(taps), needed[::-1], shape[::-1]))
    lengths = list(map(_fast_length, needed[1:] if height == 1 else needed))

    def spectrum(x: Value) -> Value:
        return real_fft(_padded(x, -1, 0, lengths[-1] - x.shape[-1]), lengths)

    a, b = spectrum(image), spectrum(v.div(taps, prod(lengths)))
    real, imaginary = (v.take_along(b, -1, n, n + 1) for n in range(2))
    turned = v.mul(v.take_along(a, -1, None, None, -1), [-1, 1])  # a times i
    product = v.add(v.mul(a, real), v.mul(turned, imaginary))
    parts = (slice(end - n, end) for end, n in zip(needed, shape, strict=True))
    return v.take(inverse_real_fft(product, lengths), *[_ALL] * (image.ndim - 2), *parts)
