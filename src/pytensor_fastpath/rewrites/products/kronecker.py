"""Constant matrices whose every row is a Kronecker product, as a tensor-product basis is."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.rewrites.analysis.headroom import with_headroom
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use
from pytensor_fastpath.rewrites.products import costs
from pytensor_fastpath.rewrites.products.analysis import Array

# How many ulp an entry may be from its factors' product, which holds four entries' rounding errors.
_ULP = 12
_ROWS_AT_ONCE = 256


def _factors_of(rows: Array, width: int) -> tuple[Array, Array] | None:
    """Factorises each row by pivoting on its largest entry. None if the product is not exact."""
    blocks, row = rows.reshape(len(rows), -1, width), np.arange(len(rows))
    a, b = np.divmod(abs(rows).argmax(1), width)
    pivots = blocks[row, a, b][:, None]
    left, right = blocks[row, :, b], blocks[row, a] / np.where(pivots, pivots, 1)
    error = abs(left[:, :, None] * right[:, None] - blocks)
    return (left, right) if (error <= _ULP * np.finfo(rows.dtype).eps * abs(blocks)).all() else None


def find_factors(matrix: Array) -> tuple[Array, Array] | None:
    """Matrices with matrix[i] == kron(left[i], right[i]). Each width is tried on 3 rows first."""
    n, k = matrix.shape
    widths = [w for w in range(2, k) if k % w == 0 and costs.KRONECKER_SAVING * (w + k // w) <= k]
    tried = matrix[[n // 5, n // 2, n - 1]] if widths else matrix
    with np.errstate(all="ignore"):
        for width in sorted(widths, key=lambda w: w + k // w):
            # Two products of four entries rule out most widths, however long the rows are.
            one, other = tried[:, 0] * tried[:, width + 1], tried[:, 1] * tried[:, width]
            if (abs(one - other) > 1e-3 * abs(one)).any() or _factors_of(tried, width) is None:
                continue
            parts = []
            for first in range(0, n, _ROWS_AT_ONCE):
                if (part := _factors_of(matrix[first : first + _ROWS_AT_ONCE], width)) is None:
                    return None
                parts.append(part)
            left, right = map(np.concatenate, zip(*parts, strict=True))
            return left, right
    return None


@dataclass(frozen=True)
class RowKronecker(Operand):
    """Entry (i, a * width + b) is left[i, a] * right[i, b]. It multiplies one vector."""

    left: Array
    right: Array

    @property
    def summary(self) -> str:
        sizes = f"{self.left.shape[1]} by {self.right.shape[1]}"
        return f"is a tensor-product basis of {sizes} functions, so only its two factors are read"

    @property
    def stored_bytes(self) -> int:
        return self.left.nbytes + self.right.nbytes

    def _constants(self, x: Variable) -> list[Variable]:
        return [pt.constant(side.astype(x.dtype, copy=False)) for side in (self.left, self.right)]

    def times(self, x: Variable, axis: int) -> Variable:
        (left, right), shape = self._constants(x), (self.left.shape[1], self.right.shape[1])
        weights = pt.specify_shape(x, shape[0] * shape[1]).reshape(shape)
        return with_headroom(lambda w: (pt.dot(left, w) * right).sum(1, x.dtype), weights)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        left, right = self._constants(x)
        return pt.dot(left.T, right * pt.specify_shape(x, len(self.left))[:, None]).ravel()


def as_row_kronecker(matrix: Variable, use: Use) -> Operand | None:
    if not isinstance(matrix, Constant) or matrix.data.size < costs.MIN_KRONECKER:
        return None
    is_plain = use.vectors == 1 and not (use.binary_only or use.skips_zeros)
    # The factors are exact only to the matrix's own precision.
    if not is_plain or matrix.dtype != use.dtype or use.dtype not in FLOATS:
        return None
    values = matrix.data.squeeze()
    for transposed in (False, True) if values.flags.c_contiguous else (True, False):
        if factors := use.context.analysed(find_factors, values.T if transposed else values):
            return RowKronecker(*factors).T if transposed else RowKronecker(*factors)
    return None
