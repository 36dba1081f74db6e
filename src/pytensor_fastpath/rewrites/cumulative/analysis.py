"""Recognises a constant matrix whose product is a running sum. NumPy alone."""

from dataclasses import dataclass

import numpy as np

from pytensor_fastpath.blocks import Array

_SAMPLE = 32


@dataclass(frozen=True)
class StaircaseLevels:
    """Entry (i, j) is nonzero just where rows[i] >= columns[j]. Levels run from 0 to `size` - 1."""

    rows: Array
    columns: Array
    size: int
    row_scales: Array | None  # each row's nonzero value; None if the rows are not scaled
    column_scales: Array | None


def find_staircase(matrix: Array) -> StaircaseLevels | None:
    """Succeeds if, of any two rows, one's nonzeros include the other's; in any order, with ties."""
    if not (has_few_values(matrix) and _is_nested(_sample(matrix))):
        return None
    mask = matrix != 0
    # Columns with more nonzeros come first, and columns with equally many share a level.
    heights, columns, widths = np.unique(
        -np.count_nonzero(mask, axis=0), return_inverse=True, return_counts=True
    )
    rows = np.searchsorted(np.cumsum(widths), np.count_nonzero(mask, axis=1), "right") - 1
    level_dtype = np.min_scalar_type(-len(heights) - 1)
    rows, columns = rows.astype(level_dtype), columns.astype(level_dtype)
    if not mask.any() or not np.array_equal(mask, rows[:, None] >= columns):
        return None
    scales = find_scales(matrix, mask)
    return None if scales is None else StaircaseLevels(rows, columns, len(heights), *scales)


def find_scales(matrix: Array, mask: Array) -> tuple[Array | None, Array | None] | None:
    """The row scales or column scales that turn the mask into the matrix. None if neither do."""
    if matrix.dtype == bool or np.array_equal(matrix, mask):
        return None, None
    for axis in (1, 0):
        scales = np.take_along_axis(matrix, mask.argmax(axis, keepdims=True), axis)
        if np.isfinite(scales).all() and np.array_equal(matrix, mask * scales):
            return (scales.ravel(), None) if axis else (None, scales.ravel())
    return None


def _sample(matrix: Array) -> Array:
    n, k = matrix.shape
    return matrix[:: -(-n // _SAMPLE), :: -(-k // _SAMPLE)]


def has_few_values(matrix: Array) -> bool:
    """Whether a sample could be of a scaled mask. This rules out most dense matrices quickly."""
    sample = _sample(matrix)
    return len(np.unique(sample)) <= max(sample.shape) + 1


def _is_nested(sample: Array) -> bool:
    mask = sample != 0
    ordered = mask[np.argsort(mask.sum(axis=1))]
    return bool((ordered[1:] >= ordered[:-1]).all())
