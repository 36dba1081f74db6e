"""Products that read only the selected columns of a matrix, in the kernel language.

`columns` is `matrix.T.ravel()`. If many are selected, BLAS gets the matrix itself, since a call
should then be no slower than without the copy.
"""

from typing import Any

from pytensor_fastpath.compiler.library.axis_kernels import MISMATCH
from pytensor_fastpath.compiler.library.products import add_multiple, times_vector
from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    flat,
    result,
    simd_range,
)


class P(KernelParams):
    greatest_share: float  # of the columns, beyond which BLAS multiplies them all


def _are_few(selector: Array) -> Any:
    count = 0
    for j in simd_range(selector.size):
        count += 1 if selector[j] != 0 else 0
    return count <= P.greatest_share * selector.size


def sum_of_columns(x: Array, matrix: Array, columns: Array) -> None:
    """`matrix @ x`"""
    if x.size != matrix.shape[1]:
        raise ValueError(MISMATCH)
    weights, lines = flat(x), flat(columns).reshape(matrix.T.shape)
    out = result(0, matrix.shape[0])
    if _are_few(weights):
        clear(out)
        for j in range(weights.size):
            if weights[j] != 0:
                add_multiple(weights[j], lines[j], out)
    else:
        times_vector(matrix, weights, out)


def _dot(a: Array, b: Array) -> Any:
    total = a.dtype(0)
    for i in simd_range(a.size):
        total += a[i] * b[i]
    return total


def dots_with_columns(x: Array, matrix: Array, columns: Array, selector: Array) -> None:
    """`where(selector, x @ matrix, 0)`"""
    if x.size != matrix.shape[0] or selector.size != matrix.shape[1]:
        raise ValueError(MISMATCH)
    vector, kept, lines = flat(x), flat(selector), flat(columns).reshape(matrix.T.shape)
    out = result(0, kept.size)
    if _are_few(kept):
        for j in range(out.size):
            out[j] = _dot(lines[j], vector) if kept[j] != 0 else x.dtype(0)
    else:
        times_vector(matrix.T, vector, out)
        for j in simd_range(out.size):
            out[j] = out[j] if kept[j] != 0 else x.dtype(0)
