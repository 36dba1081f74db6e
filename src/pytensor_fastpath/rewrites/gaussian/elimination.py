"""Orders a sparse symmetric matrix, and finds the pattern of its Cholesky factor. NumPy alone."""

from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu

from pytensor_fastpath.blocks import Array


class FactorPattern(NamedTuple):
    """The reordered factor is stored by columns, each of which begins with its diagonal entry."""

    starts: Array  # where each column starts in `rows`, and then where the last ends
    rows: Array
    places: Array  # the index into `rows` of each entry of the matrix, or of its mirror image


def _minimum_degree_ranks(rows: Array, columns: Array, n: int) -> Array:
    """SciPy gives an ordering only with a factor, so this asks for the cheapest incomplete LU."""
    dominant = sparse.csc_array((np.where(rows == columns, 2.0 * n, -1), (rows, columns)), (n, n))
    options = {"SymmetricMode": True}
    factors = spilu(dominant, 1, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)
    return factors.perm_c.astype("int64")


def factor_pattern(rows: Array, columns: Array, n: int, most_work: float) -> FactorPattern | None:
    """Takes a symmetric pattern with its diagonal. None if over `most_work` products are due."""
    ranks = _minimum_degree_ranks(rows.astype("int32"), columns.astype("int32"), n)
    low, high = np.sort([ranks[rows], ranks[columns]], axis=0)
    rows_by_column = [set[int]() for _ in range(n)]
    for column, row in zip(low.tolist(), high.tolist(), strict=True):
        rows_by_column[column].add(row)
    ordered, work = [], 0
    for column_rows in rows_by_column:
        ordered.append(column := sorted(column_rows))
        if (work := work + len(column) ** 2) > most_work:
            return None
        if column[1:]:  # a column's parent in the elimination tree inherits its rows
            rows_by_column[column[1]].update(column[2:])
    counts = np.array(list(map(len, ordered)))
    factor_rows = np.fromiter(chain.from_iterable(ordered), "int64")
    places = np.searchsorted(np.repeat(np.arange(n), counts) * n + factor_rows, low * n + high)
    return FactorPattern(np.r_[0, counts.cumsum()], factor_rows.astype("int32"), places)
