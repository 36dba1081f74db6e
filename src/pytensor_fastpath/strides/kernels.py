"""Products of operands with any strides, in the kernel language (docs/kernels.md)."""

from typing import Any

import numpy as np

from pytensor_fastpath.backends.language import Array, Constants, flat, matmul, simd_range

MISMATCH = "Shape mismatch in a matrix product: the operands' lengths differ"

# Under this length, starting a loop over a row costs more than copying it.
SHORT_ROW = 8


class Given(Constants):
    rows: int  # the axis of an operand's rows: 1 in a batch, else 0
    vector: bool  # whether the right operand is one


def _direction(stride: int, worthwhile: bool) -> int:
    return -1 if stride < 0 and worthwhile else 1


def product(a: Array, b: Array) -> Array:
    """Run BLAS on forward views, so that a flip costs a copy of the smaller array it touches."""
    m = a.shape[Given.rows]
    k = a.shape[Given.rows + 1]
    n = b.shape[Given.rows + 1]
    if b.shape[Given.rows] != k or (Given.rows and a.shape[0] != b.shape[0]):
        raise ValueError(MISMATCH)
    rows = _direction(a.strides[Given.rows], k >= n)
    columns = _direction(b.strides[Given.rows + 1], k >= m)
    inner = _direction(a.strides[Given.rows + 1] if m >= n else b.strides[Given.rows], True)
    if Given.rows:
        batch = matmul(a[:, ::rows, ::inner], b[:, ::inner, ::columns])
        return _packed(batch[:, ::rows, ::columns])
    else:
        return _packed(matmul(a[::rows, ::inner], b[::inner, ::columns])[::rows, ::columns])


def _packed(x: Array) -> Array:
    """A contiguous result. NumPy's own copy is slow on the short rows that are usual here."""
    if x.flags.c_contiguous:
        return np.ascontiguousarray(x)
    out = np.empty(x.shape, x.dtype)
    if Given.rows:
        for i in range(x.shape[0]):
            _copy(x[i], out[i])
    else:
        _copy(x, out)
    return out


def _copy(x: Array, out: Array) -> None:
    if x.shape[1] < SHORT_ROW:
        for j in range(x.shape[1]):
            for i in range(x.shape[0]):
                out[i, j] = x[i, j]
    else:
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                out[i, j] = x[i, j]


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
    out = product(a, flat(b).reshape((b.size, 1)) if Given.vector else b)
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
