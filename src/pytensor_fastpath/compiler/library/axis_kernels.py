"""Helpers for the kernels that work along one axis (docs/internals/compiler.md).

Such a kernel sees `x` as (outer, length, inner): the earlier axes, that axis, and the later ones.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.vectors import copy_vector
from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    flat,
    fold,
    result,
    with_length,
)

MISMATCH = "Shape mismatch in a matrix product: the operand's length differs from the matrix's"


class FoldParams(KernelParams):
    axis: int
    inner: int  # the product of the later axes' lengths; 0 if not known at compile time
    dtype: Any
    accumulator: Any  # the dtype of sums, which is float64 even for float32


def folded_result(x: Array, length: Any) -> Array:
    """Allocates a result shaped like `x` but for `length` along the axis, in three axes."""
    out = result(0, with_length(x.shape, FoldParams.axis, length))
    return fold(out, FoldParams.axis, FoldParams.inner)


def zeros_for(out: Array) -> Array:
    """A zeroed array to accumulate in: `out` itself, unless sums need a wider dtype."""
    is_wide = FoldParams.accumulator == FoldParams.dtype
    return clear(out) if is_wide else np.zeros(out.shape, FoldParams.accumulator)


def narrow(totals: Array, out: Array) -> None:
    """Rounds the array from `zeros_for` into `out`, if the two are not the same array."""
    if FoldParams.accumulator != FoldParams.dtype:
        copy_vector(flat(totals), flat(out))
