"""Convolutions of any length."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    check_signals,
    clear,
    flat,
    muladd,
    result,
    simd_range,
)

# The taps that stay in registers, and the results that stay in the cache, during one pass.
_TAPS, _RESULTS = 8, 1024
# Fewer results than this do not fill a vector loop, so each is taken as a dot product.
_FEW_RESULTS = 16
# A pass of this many terms is worth a check for Ctrl-C.
_LONG_PASS = 2**14


class ConvolutionParams(KernelParams):
    is_full: bool  # some results have taps that lie outside the series


def _entries(x: Array, count: int) -> Any:
    return (x[0],) + _entries(x[1:], count - 1) if count else ()  # noqa: RUF005


def _add_edge(
    series: Array, taps: Array, dilation: Any, start: int, stop: int, first: int, out: Array
) -> None:
    """Adds the entries from `start` to `stop`, where some taps lie outside the series."""
    for k in range(taps.size if start < stop else 0):
        weight, lag = taps[k], k * dilation
        for t in simd_range(max(start, lag), min(stop, series.size + lag)):
            out[t - first] += weight * series[t - lag]


def _add_taps(
    series: Array, taps: Array, width: int, dilation: Any, first: int, out: Array
) -> None:
    """Adds the full convolution with the first `width` taps, from its entry `first` on."""
    reach = (width - 1) * dilation
    start, stop = max(first, 0), min(first + out.size, series.size + reach)
    weights = _entries(taps, width)
    for t in simd_range(max(start, reach), min(stop, series.size)):
        total = weights[0] * series[t]
        for k in range(1, width):
            total = muladd(weights[k], series[t - k * dilation], total)
        out[t - first] += total
    if ConvolutionParams.is_full and width > 1:
        _add_edge(series, taps[:width], dilation, start, min(stop, reach), first, out)
        _add_edge(series, taps[:width], dilation, max(start, series.size, reach), stop, first, out)


def _add_convolution(series: Array, taps: Array, dilation: Any, first: Any, out: Array) -> None:
    """out[i] += the sum of taps[k] * series[first + i - k * dilation], over the series' entries."""
    n = taps.size
    for start in range(0, out.size, _RESULTS):
        part = out[start : min(start + _RESULTS, out.size)]
        for k in range(0, n - n % _TAPS, _TAPS):
            _add_taps(series, taps[k:], _TAPS, dilation, first + start - k * dilation, part)
        for k in range(n - n % _TAPS, n):
            _add_taps(series, taps[k:], 1, dilation, first + start - k * dilation, part)


def _dot_products(series: Array, flipped_taps: Array, first: Any, out: Array) -> None:
    for i in range(out.size):
        shift = first + i - flipped_taps.size + 1
        total = out[i]
        for t in simd_range(max(shift, 0), min(flipped_taps.size + shift, series.size)):
            total += flipped_taps[t - shift] * series[t]
        out[i] = total


def convolve(series: Array, taps: Array) -> None:
    """Convolves two stacks of vectors. There is at least one tap, and a series is no shorter."""
    count, n = taps.shape
    first = 0 if ConvolutionParams.is_full else n - 1
    out = clear(result(0, (count, series.shape[1] + n - 1 - 2 * first)))
    for m in range(count):
        _add_convolution(flat(series[m]), taps[m], 1, first, out[m])


def convolve_columns(series: Array, taps: Array, first: Array, length: Array) -> None:
    """`length` rows of the full convolution down each matrix of a stack, from row `first` on."""
    count, _, columns = series.shape
    out = clear(result(0, (count, length.item(), columns)))
    for m in range(count):
        check_signals()
        source, target = flat(series[m]), flat(out[m])
        if columns == 1 and target.size < min(_FEW_RESULTS, taps.size):
            _dot_products(source, flat(taps[::-1]), first.item(), target)
        else:
            _add_convolution(source, taps, columns, first.item() * columns, target)


# The two kernels below slide a filter over each image of a stack, without flipping it or crossing
# an edge. They read an image as one long vector, so that a narrow one fills the lanes too.


def _offsets(rows: Any, columns: Any, pitch: Any) -> Array:
    """Where each entry of a window lies in an image whose rows are `pitch` long."""
    offsets = np.empty(rows * columns, np.int64)
    for i in range(rows):
        for j in range(columns):
            offsets[i * columns + j] = i * pitch + j
    return offsets


def _add_pixels(pixels: Array, taps: Array, offsets: Array, count: int, out: Array) -> None:
    weights, places = _entries(taps, count), _entries(offsets, count)
    for t in simd_range(out.size):
        total = out[t]
        for k in range(count):
            total = muladd(weights[k], pixels[t + places[k]], total)
        out[t] = total


def correlate_by_taps(images: Array, filters: Array) -> None:
    """The result's rows are as long as the image's. Their surplus entries mean nothing."""
    count, rows, pitch = images.shape
    _, height, width = filters.shape
    out = clear(result(0, (count, rows - height + 1, pitch)))
    offsets = _offsets(height, width, pitch)
    n, end = offsets.size, out[0].size - width + 1
    for m in range(count):
        pixels, taps, totals = flat(images[m]), flat(filters[m]), flat(out[m])
        for start in range(0, end, _RESULTS):
            part = totals[start : min(start + _RESULTS, end)]
            for k in range(0, n - n % _TAPS, _TAPS):
                _add_pixels(pixels[start:], taps[k:], offsets[k:], _TAPS, part)
            for k in range(n - n % _TAPS, n):
                _add_pixels(pixels[start:], taps[k:], offsets[k:], 1, part)
            if n * part.size > _LONG_PASS:
                check_signals()


def correlate_by_results(images: Array, filters: Array, is_tap: Array, width: Array) -> None:
    """The filters come padded to the images' width, and `is_tap` is false in the padding."""
    count, rows, pitch = images.shape
    out = result(0, (count, rows - filters.shape[1] + 1, pitch - width.item() + 1))
    offsets, is_inside = _offsets(out.shape[1], out.shape[2], pitch), flat(is_tap[0])
    last = offsets.size - 1
    for m in range(count):
        pixels, taps, totals = flat(images[m]), flat(filters[m]), flat(out[m])
        for first in range(0, offsets.size, 4):
            n = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
            places = offsets[n[0]], offsets[n[1]], offsets[n[2]], offsets[n[3]]
            a, b, c, d = 0.0, 0.0, 0.0, 0.0
            for t in simd_range(taps.size - pitch + width.item()):
                a += taps[t] * (pixels[t + places[0]] if is_inside[t] else 0.0)
                b += taps[t] * (pixels[t + places[1]] if is_inside[t] else 0.0)
                c += taps[t] * (pixels[t + places[2]] if is_inside[t] else 0.0)
                d += taps[t] * (pixels[t + places[3]] if is_inside[t] else 0.0)
            totals[n[0]], totals[n[1]], totals[n[2]], totals[n[3]] = a, b, c, d
            if taps.size > _LONG_PASS:
                check_signals()
