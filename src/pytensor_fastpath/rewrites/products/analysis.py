"""Splits a constant matrix into parts that are cheap to multiply by. Works on NumPy arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from pytensor_fastpath.rewrites.analysis import costs as linear_costs
from pytensor_fastpath.rewrites.products import costs

Array = np.ndarray[Any, Any]

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 63, 256
# A column's offset may be at most this many times an entry, or the entry minus the offset.
_OFFSET_LIMIT = 16


@dataclass(frozen=True)
class Layers:
    """A sparse matrix in ELLPACK form: each row's columns, padded with the matrix's width."""

    labels: Array
    weights: Array | None


@dataclass(frozen=True)
class Plan:
    """matrix = (units * scales) + weighted + dense + offsets, of which any may be missing."""

    shape: tuple[int, int]
    units: Layers | Any | None  # entries that are all 1: `Layers`, or a CSR array if too ragged
    scales: Array | None  # a factor for each column of `units`
    weighted: Layers | Any | None
    dense_columns: Array
    dense: Array
    offsets: Array | None  # added to every entry of a column
    # For each column: 1 if every entry has the sign of entry - offset, -1 if none has, else NaN.
    # An infinite sum over those differences is multiplied by this, to get the right sign.
    signs: Array
    offsets_refused: bool  # some column was left dense, because its offset would cancel

    @property
    def is_binary(self) -> bool:
        return self.scales is None and self.weighted is None and self.skips_zeros

    @property
    def skips_zeros(self) -> bool:
        return self.offsets is None and self.dense_columns.size == 0

    @property
    def nbytes(self) -> int:
        arrays = [self.scales, self.dense, self.offsets]
        for part in (self.units, self.weighted):
            if isinstance(part, Layers):
                arrays += [part.labels, part.weights]
            elif part is not None:
                arrays += [part.indptr, part.indices, part.data]
        return sum(array.nbytes for array in arrays if array is not None)

    def cost(self, prices: linear_costs.Prices) -> float:
        """The time of a product, in units of one entry of a dense matrix."""
        rows = self.shape[0]
        total: float = self.dense.size + rows * (self.offsets is not None)
        for part in (self.units, self.weighted):
            if isinstance(part, Layers):
                total += prices.layer * part.labels.size
            elif part is not None:
                total += prices.entry * part.nnz + prices.row * rows
        extras = (self.units, self.scales, self.weighted, self.offsets)
        nodes = sum(part is not None for part in extras) + 2 * (self.dense.size > 0)
        return float(total + prices.node * nodes)


def analyse(matrix: Array, entries_only: bool) -> Plan | None:
    """Plan a product with `matrix`, in time linear in its size; None if a sample looks dense.

    With `entries_only`, the plan touches nonzero entries alone: no offsets and no dense columns.
    """
    n, k = matrix.shape
    if background_share(matrix, entries_only) < 0.45:
        return None

    offsets = _backgrounds(matrix[_sampled_rows(n)], entries_only)
    differs = matrix != offsets
    dense = np.zeros(k, bool)
    if not entries_only:
        dense = np.count_nonzero(differs, axis=0) > costs.DENSE_COLUMN * n
        differs[:, dense] = False
    row, column = _nonzero(differs)
    values = matrix[row, column]
    if values.dtype == "float16":  # which SciPy's sparse matrices refuse
        values = values.astype("float32")
    if not entries_only:  # differences from an offset must not wrap or round
        values, offsets = values.astype("float64"), offsets.astype("float64")
    refused, signs = np.zeros(k, bool), np.ones(k)
    if offsets.any():
        refused[column[_would_cancel(values, offsets[column])]] = True
        dense |= refused
        agrees = (values > offsets[column]) == (values > 0)
        signs[column[~agrees]] = -1
        signs[np.intersect1d(column[agrees], column[~agrees])] = np.nan
        values = values - offsets[column]

    scales = np.ones(k, values.dtype)
    if not entries_only:
        scales[column] = values
        scales[~np.isfinite(scales)] = 1
    is_unit = np.ones(k, bool)
    is_unit[column[values != scales[column]]] = False

    parts = []
    for columns, weights in ((is_unit, None), (~is_unit, values)):
        keep = (columns & ~dense)[column]
        used = np.bincount(column[keep], minlength=k) > 0
        widest = np.bincount(row[keep], minlength=1).max()
        if not entries_only and used.sum() <= costs.LAYER_IN_DENSE_COLUMNS * widest:
            dense, keep = dense | used, np.zeros_like(keep)
        parts.append(
            _pack(row[keep], column[keep], None if weights is None else weights[keep], n, k)
        )

    offsets[dense], scales[dense | ~is_unit], signs[dense] = 0, 1, 1
    return Plan(
        shape=(n, k),
        units=parts[0],
        scales=scales if (scales != 1).any() else None,
        weighted=parts[1],
        dense_columns=np.flatnonzero(dense),
        dense=np.asfortranarray(matrix[:, dense]),  # BLAS streams long columns fastest
        offsets=offsets if offsets.any() else None,
        signs=signs,
        offsets_refused=bool(refused.any()),
    )


def background_share(matrix: Array, zero: bool) -> float:
    """Estimates the share of entries that are zero or, unless `zero`, their column's mode."""
    n, k = matrix.shape
    sample = matrix[np.ix_(_sampled_rows(n), np.arange(0, k, -(-k // _SAMPLED_COLUMNS)))]
    return float((sample == _backgrounds(sample, zero)).mean())


def usual_values(matrix: Array) -> Array:
    return _backgrounds(matrix[_sampled_rows(len(matrix))], zero=False).astype("float64")


def _sampled_rows(n: int) -> Array:
    return np.random.default_rng(0).choice(n, min(n, _SAMPLED_ROWS), replace=False)


def _backgrounds(sample: Array, zero: bool) -> Array:
    """Each column's usual value: that of the majority, if there is one, else zero."""
    if zero:
        return np.zeros(sample.shape[1], sample.dtype)
    median = np.sort(sample, axis=0)[len(sample) // 2]
    usual = (2 * np.count_nonzero(sample == median, axis=0) > len(sample)) & np.isfinite(median)
    return np.where(usual, median, 0).astype(sample.dtype)


def _would_cancel(values: Array, offsets: Array) -> Array:
    """Which entries would lose digits as an offset plus a difference."""
    with np.errstate(all="ignore"):
        differences = values - offsets
        smaller = np.minimum(np.abs(values), np.abs(differences))
        overflows = np.isfinite(values) & ~np.isfinite(differences)
        return (np.abs(offsets) / _OFFSET_LIMIT > smaller) | overflows


def _nonzero(mask: Array) -> tuple[Array, Array]:
    """As `np.nonzero`, but in memory order, which is many times faster."""
    if mask.flags.f_contiguous:
        return np.divmod(np.flatnonzero(mask.T), mask.shape[0])[::-1]
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


def _pack(row: Array, column: Array, weights: Array | None, n: int, k: int) -> Layers | Any | None:
    if row.size == 0:
        return None
    values = np.ones(row.size, "int8") if weights is None else weights
    matrix = sparse.csr_array((values, (row, column)), (n, k))
    counts = np.diff(matrix.indptr)
    width, prices = int(counts.max()), linear_costs.NATIVE_VECTOR
    if (
        width > costs.MAX_LAYERS
        or prices.layer * n * width > prices.entry * row.size + prices.row * n
    ):
        return matrix
    filled = np.arange(width) < counts[:, None]
    labels = np.full((n, width), k, np.min_scalar_type(k))
    labels[filled] = matrix.indices
    if weights is None:
        return Layers(labels, None)
    padded = np.zeros((n, width), weights.dtype)
    padded[filled] = matrix.data
    return Layers(labels, padded)
