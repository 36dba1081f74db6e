"""A few weighted rows with the means and covariances of many, by QR. NumPy alone.

A sum of polynomials of degree two is the same over both sets of rows. In a group with `k` columns,
the new rows are the `k + 1` corners of a simplex, as in the unscented transform.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert

from pytensor_fastpath.blocks import Array, row_blocks
from pytensor_fastpath.rewrites.likelihoods.groups import RowGroups

# A corner is rounded relative to its columns' size, and a residual that is this much smaller
# magnifies that to about 1e-10. In the data's own rows such errors average out, or never arise.
_CANCELLATION = 1e-5


class Columns(NamedTuple):
    values: Sequence[Array]
    dimension: int  # this many leading columns keep their covariances, the rest only their means
    quadratic: int  # this many leading columns are multiplied with each other
    responses: list[int]  # the quadratic columns from which a fit by the others may be subtracted


class Simplices:
    """The rows that replace each group. A group keeps its rows if small, or if digits are lost."""

    def __init__(self, groups: RowGroups, columns: Columns) -> None:
        self._counts, self._columns = groups.counts, columns
        self._order, self._starts = groups.sorted_rows(), groups.counts.cumsum() - groups.counts
        size = columns.dimension + 1
        large = np.flatnonzero(groups.counts > size)
        corners = np.empty((len(large), size, len(columns.values)))
        is_accurate = np.zeros(len(large), bool)
        # Groups of about one size are factorised in one call, padded with zeros.
        classes = np.log2(groups.counts[large]).astype("int8")
        for size_class in np.unique(classes).tolist():
            members = np.flatnonzero(classes == size_class)
            for block in row_blocks(len(members), 2**size_class * len(columns.values)):
                batch = members[block]
                with np.errstate(all="ignore"):
                    corners[batch], is_accurate[batch] = self._simplices(large[batch])
        self._corners = corners[is_accurate].reshape(-1, len(columns.values))
        self.sizes = groups.counts.copy()  # how many rows stand for each group
        self.sizes[large[is_accurate]] = size

    def weighted_rows(self) -> tuple[Array, Array, Array]:
        """For each new row: an original row of its group, its values in the columns, a weight."""
        shifts = self._starts - (self.sizes.cumsum() - self.sizes)
        rows = self._order[shifts.repeat(self.sizes) + np.arange(self.sizes.sum())]
        table = self._read(rows).T
        table[(self.sizes < self._counts).repeat(self.sizes)] = self._corners
        return rows, table, (self._counts / self.sizes).repeat(self.sizes)

    def _simplices(self, batch: Array) -> tuple[Array, Array]:
        """The corners for these groups, and whether they can be trusted."""
        counts, dimension = self._counts[batch, None], self._columns.dimension
        # Centring on the group's first row gives a constant column its exact mean.
        centres = self._read(self._order[self._starts[batch]]).T
        centres = centres + sum(x.sum(1) for x in self._centred(batch, centres)) / counts
        sums, norms = np.zeros((2, *centres.shape))
        factors = np.zeros((len(batch), 0, dimension))
        for block in self._centred(batch, centres):
            sums += block.sum(1)
            norms = np.hypot(norms, np.hypot.reduce(block, axis=1))
            if dimension:
                factors = np.linalg.qr(np.hstack([factors, block[..., :dimension]]), mode="r")
        means, deviations = centres + sums / counts, norms / np.sqrt(counts)
        factors /= np.sqrt(counts)[..., None]
        corners = means[:, None].repeat(dimension + 1, axis=1)
        # Helmert's basis is orthonormal, and orthogonal to a column of ones.
        corners[..., :dimension] += np.sqrt(dimension + 1) * helmert(dimension + 1).T @ factors

        sizes = np.hypot(means, deviations)
        cancels = deviations < _CANCELLATION * sizes
        if responses := self._columns.responses:
            scaled = np.nan_to_num(factors / sizes[:, None, :dimension])
            cancels[:, responses] |= _fits_closely(
                scaled[..., : self._columns.quadratic], responses
            )
        is_finite = np.isfinite(corners).all((1, 2)) & np.isfinite(sizes).all(1)
        return corners, is_finite & ~(cancels & (deviations > 0)).any(1)

    def _centred(self, batch: Array, centres: Array) -> Iterator[Array]:
        """Yields blocks of the rows minus their centres, with the axes group, row and column."""
        counts, starts = self._counts[batch, None], self._starts[batch, None]
        # Each block is factorised together with the R so far, so a short block would waste time.
        for block in row_blocks(counts.max(), len(batch) * min(centres.shape[1], 16)):
            places = np.arange(block.start, block.stop)
            values = self._read(self._order[starts + np.minimum(places, counts - 1)])
            values -= centres.T[..., None]
            values[:, places >= counts] = 0
            yield np.moveaxis(values, 0, -1)

    def _read(self, rows: Array) -> Array:
        rows = rows.astype(np.intp)
        return np.array([column[rows] for column in self._columns.values], "float64")


def _fits_closely(factors: Array, responses: list[int]) -> Array:
    """Whether a response's least-squares residual is far smaller than the terms that make it up.

    `factors` are the R of columns scaled to size one. The ridge discounts collinear predictors.
    """
    ridge = _CANCELLATION**2 * np.eye(factors.shape[-1])
    # A column of the inverse is, up to a factor, the coefficients of that column's residual.
    coefficients = np.linalg.inv(factors.swapaxes(1, 2) @ factors + ridge)[..., responses]
    residuals = np.linalg.norm(factors @ coefficients, axis=1)
    return residuals < _CANCELLATION * np.linalg.norm(coefficients, axis=1)
