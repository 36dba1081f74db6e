"""A few weighted rows with the means and covariances of many, by QR. Knows no graphs.

A sum of polynomials of degree two is the same over both. In a group with `k` columns, the rows
are the `k + 1` corners of a simplex, as in the unscented transform.
"""

import numpy as np
from scipy.linalg import helmert

from pytensor_fastpath.likelihoods.groups import Array, Groups


class Simplices:
    """The rows that stand for each group. A group that is small enough keeps its own."""

    def __init__(self, groups: Groups, dimension: int) -> None:
        self._counts = groups.counts
        self._order = groups.labels.argsort(kind="stable")
        self._starts = groups.counts.cumsum() - groups.counts
        sizes = np.minimum(groups.counts, dimension + 1)
        self._labels = np.repeat(np.arange(len(sizes)), sizes)
        corners = np.arange(sizes.sum()) - (sizes.cumsum() - sizes)[self._labels]
        self._is_new = (groups.counts > sizes)[self._labels]
        self.rows = self._order[self._starts[self._labels] + corners]  # some of the group's own
        self.weights = (groups.counts / sizes)[self._labels]

    def with_means(self, table: Array) -> Array:
        """For columns that are never multiplied by another."""
        means, _ = self._centred(table)
        return np.where(self._is_new[:, None], means[self._labels], table[self.rows])

    def with_covariances(self, table: Array) -> Array:
        """For the `dimension` others, all at once."""
        means, centred = self._centred(table)
        corners = table.shape[1] + 1
        offsets = np.zeros((len(self.rows), table.shape[1]))
        basis = helmert(corners).T  # orthonormal, and orthogonal to a column of ones
        # Groups of about one size are factorised in one call, padded with zeros.
        classes = np.where(self._counts > corners, np.log2(self._counts).astype(int), -1)
        for size_class in np.unique(classes[classes >= 0]):
            counts, starts = (x[classes == size_class, None] for x in (self._counts, self._starts))
            places = np.arange(counts.max())
            blocks = centred.take(starts + places, axis=0, mode="clip")
            blocks[places >= counts] = 0
            factors = np.linalg.qr(blocks, mode="r") * np.sqrt(corners / counts)[..., None]
            offsets[classes[self._labels] == size_class] = np.concatenate(basis @ factors)
        return np.where(self._is_new[:, None], means[self._labels] + offsets, table[self.rows])

    def _centred(self, table: Array) -> tuple[Array, Array]:
        """The groups' means, and the rows less those, sorted by group."""
        centred = table[self._order].astype("float64", copy=False)
        means = np.zeros((len(self._counts), table.shape[1]))
        for _ in range(2):  # the second pass takes out the rounding of the first
            shift = np.add.reduceat(centred, self._starts) / self._counts[:, None]
            centred -= np.repeat(shift, self._counts, axis=0)
            means += shift
        return means, centred
