"""Fourier transforms by NumPy's loops. A last axis holds a real and perhaps an imaginary part."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    c_call,
    check_signals,
    result,
)


class FourierParams(KernelParams):
    routine: str
    is_forward: bool
    parts: int  # of each entry of the result


def _address_of(values: Any, dtype: Any) -> Any:
    array = np.empty(len(values), dtype)
    for n in range(len(values)):
        array[n] = values[n]
    return array.address  # type: ignore[attr-defined]


def _transform_rows(x: Array, out: Array) -> None:
    """Calls the loop as a ufunc does. It cuts or pads each row, and scales the result by 1."""
    size = x.dtype.itemsize
    steps = x.strides[0] * size, 0, out.strides[0] * size, x.strides[1] * size
    c_call(
        FourierParams.routine,
        _address_of((x.address, _address_of((1.0,), x.dtype), out.address), np.int64),
        _address_of((x.shape[0], x.shape[1], out.shape[1]), np.int64),
        _address_of(steps + (out.strides[1] * size,), np.int64),  # noqa: RUF005
        _address_of((FourierParams.is_forward,), np.uint8),
    )


def transform(source: Array, length: Array) -> None:
    """Transforms the second of four axes, which then has this length."""
    x = np.ascontiguousarray(source)
    out = result(0, (x.shape[0], length.item(), x.shape[2], FourierParams.parts))
    if x.shape[2] == 1:
        _transform_rows(x[:, :, 0, 0], out[:, :, 0, 0])
    else:
        for m in range(x.shape[0]):
            _transform_rows(x[m, :, :, 0].T, out[m, :, :, 0].T)
            check_signals()
