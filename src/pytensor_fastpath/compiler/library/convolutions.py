"""Convolutions of any length."""

from typing import Any

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    flat,
    muladd,
    result,
    simd_range,
)

# So many taps stay in registers, and so many results in the cache.
_TAPS, _RESULTS = 8, 1024


class ConvolutionParams(KernelParams):
    is_full: bool


def _entries(x: Array, count: int) -> Any:
    return (x[0],) + _entries(x[1:], count - 1) if count else ()  # noqa: RUF005


def _add_end(series: Array, taps: Array, start: int, stop: int, out: Array, shift: int) -> None:
    """Where some of the taps lie outside the series."""
    for t in range(start, stop):
        total = out[t + shift]
        for k in range(max(t + 1 - series.size, 0), min(t + 1, taps.size)):
            total += taps[k] * series[t - k]
        out[t + shift] = total


def _add(series: Array, taps: Array, width: int, first: int, out: Array) -> None:
    """Adds the full convolution with `width` taps, from its entry `first` on."""
    start, stop = max(first, 0), min(first + out.size, series.size + width - 1)
    weights = _entries(taps, width)
    for t in simd_range(max(start, width - 1), min(stop, series.size)):
        total = weights[0] * series[t]
        for k in range(1, width):
            total = muladd(weights[k], series[t - k], total)
        out[t - first] += total
    if ConvolutionParams.is_full and width > 1:
        _add_end(series, taps[:width], start, min(stop, width - 1), out, -first)
        _add_end(series, taps[:width], max(start, series.size), stop, out, -first)


def convolve(series: Array, taps: Array) -> None:
    """Of two stacks of vectors. There is at least one tap, and a series is no shorter."""
    count, n = taps.shape
    first = 0 if ConvolutionParams.is_full else n - 1
    length = series.shape[1] + n - 1 - 2 * first
    out = clear(result(0, (count, length)))
    for m in range(count):
        own = flat(series[m])
        for start in range(0, length, _RESULTS):
            part = out[m, start : min(start + _RESULTS, length)]
            for k in range(0, n - n % _TAPS, _TAPS):
                _add(own, taps[m, k:], _TAPS, first + start - k, part)
            for k in range(n - n % _TAPS, n):
                _add(own, taps[m, k:], 1, first + start - k, part)
