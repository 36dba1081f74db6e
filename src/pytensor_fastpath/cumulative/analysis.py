"""Finds the running sum in a constant matrix. Knows no graphs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

_SAMPLE = 32


@dataclass(frozen=True)
class Staircase:
    """Entry (i, j) is nonzero just where rows[i] >= columns[j]. Levels run from 0 to `size` - 1."""

    rows: Array
    columns: Array
    size: int
    row_scales: Array | None  # the nonzero entries, by row or by column, unless all are 1
    column_scales: Array | None


def find_staircase(matrix: Array) -> Staircase | None:
    """Succeeds if, of any two rows, one's nonzeros include the other's; in any order, with ties."""
    n, k = matrix.shape
    if not _is_nested(matrix[:: -(-n // _SAMPLE), :: -(-k // _SAMPLE)]):
        return None
    mask = matrix != 0
    # Columns that more rows take come first, and columns that are alike share a level.
    heights, columns, widths = np.unique(
        -np.count_nonzero(mask, axis=0), return_inverse=True, return_counts=True
    )
    rows = np.searchsorted(np.cumsum(widths), np.count_nonzero(mask, axis=1), "right") - 1
    label = np.min_scalar_type(-len(heights) - 1)
    rows, columns = rows.astype(label), columns.astype(label)
    if not mask.any() or not np.array_equal(mask, rows[:, None] >= columns):
        return None
    if matrix.dtype == bool or np.array_equal(matrix, mask):
        return Staircase(rows, columns, len(heights), None, None)
    by_row, by_column = matrix[:, columns.argmin()], matrix[rows.argmax()]
    if np.isfinite(by_row).all() and np.array_equal(matrix, mask * by_row[:, None]):
        return Staircase(rows, columns, len(heights), by_row.copy(), None)
    if np.isfinite(by_column).all() and np.array_equal(matrix, mask * by_column):
        return Staircase(rows, columns, len(heights), None, by_column.copy())
    return None


def _is_nested(sample: Array) -> bool:
    """The quick exit, for a dense matrix above all: its rows nest, but hold many values."""
    mask = sample != 0
    ordered = mask[np.argsort(mask.sum(axis=1))]
    few_values = len(np.unique(sample)) <= max(sample.shape) + 1
    return few_values and bool((ordered[1:] >= ordered[:-1]).all())
