"""Products of operands with any strides, in the kernel language (docs/kernels.md)."""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.frontend.language import (
    Array,
    KernelParams,
    flat,
    fold,
    matmul,
    simd_range,
)

MISMATCH = "Shape mismatch in a matrix product: the operands' lengths differ"


class ProductParams(KernelParams):
    rows: int  # the axis of an operand's rows: 1 in a batch, else 0
    vector: bool  # whether the right operand is one


def _direction(stride: int, worthwhile: bool) -> int:
    return -1 if stride < 0 and worthwhile else 1


def product(a: Array, b: Array) -> Array:
    """Run BLAS on forward views, so that a flip costs a pass over the smaller array it touches."""
    m = a.shape[ProductParams.rows]
    k = a.shape[ProductParams.rows + 1]
    n = b.shape[ProductParams.rows + 1]
    if b.shape[ProductParams.rows] != k or (ProductParams.rows and a.shape[0] != b.shape[0]):
        raise ValueError(MISMATCH)
    rows = _direction(a.strides[ProductParams.rows], k >= n)
    columns = _direction(b.strides[ProductParams.rows + 1], k >= m)
    inner = _direction(
        a.strides[ProductParams.rows + 1] if m >= n else b.strides[ProductParams.rows], True
    )
    if ProductParams.rows:
        batch = matmul(a[:, ::rows, ::inner], b[:, ::inner, ::columns])
        return _flipped(batch, rows, columns)
    else:
        return _flipped(matmul(a[::rows, ::inner], b[::inner, ::columns]), rows, columns)


def _flipped(x: Array, rows: int, columns: int) -> Array:
    """Flip in place, so that the result is contiguous."""
    if rows < 0:
        _reverse(fold(x, ProductParams.rows))
    if columns < 0:
        _reverse(fold(x, ProductParams.rows + 1))
    return x


def _reverse(x: Array) -> None:
    # Starting a loop costs more than moving a short row, so those lengths are spelled out.
    width = x.shape[2]
    if width == 1:
        _swap_rows(x, 1)
    elif width == 2:
        _swap_rows(x, 2)
    elif width == 3:
        _swap_rows(x, 3)
    elif width == 4:
        _swap_rows(x, 4)
    else:
        _swap_rows(x, width)


def _swap_rows(x: Array, width: int) -> None:
    for o in range(x.shape[0]):
        for i in range(x.shape[1] // 2):
            opposite = np.uint64(x.shape[1] - 1 - i)
            for j in simd_range(width):
                kept = x[o, i, j]
                x[o, i, j] = x[o, opposite, j]
                x[o, opposite, j] = kept


def _scale(out: Array, alpha: Any) -> None:
    entries = flat(out)
    for i in simd_range(entries.size):
        entries[i] *= alpha


def scaled_product(a: Array, b: Array, alpha: Array) -> Array:
    out = product(a, b)
    _scale(out, alpha.item())
    return out


def updated_product(z: Array, alpha: Array, a: Array, b: Array, beta: Array) -> Array:
    """beta * z + alpha * (a @ b). As in BLAS, a beta of zero means that z is not read."""
    out = product(a, flat(b).reshape((b.size, 1)) if ProductParams.vector else b)
    if z.shape[0] != out.shape[0] or z.size != out.size:
        raise ValueError(MISMATCH)
    if alpha.item() != 1:
        _scale(out, alpha.item())
    factor = beta.item()
    if factor != 0:
        entries = flat(out)
        terms = flat(z)
        for i in simd_range(entries.size):
            entries[i] += factor * terms[i]
    return out.reshape(z.shape)


def rank_one_update(z: Array, alpha: Array, x: Array, y: Array) -> Array:
    if z.shape[0] != x.size or z.shape[1] != y.size:
        raise ValueError(MISMATCH)
    out = np.empty(z.shape, z.dtype)
    for i in range(x.size):
        factor = alpha.item() * x[i]
        for j in range(y.size):
            out[i, j] = z[i, j] + factor * y[j]
    return out
