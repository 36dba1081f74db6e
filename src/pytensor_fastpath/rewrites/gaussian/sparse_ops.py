"""A sparse Cholesky factor and the entries of the inverse on its pattern, with their kernels.

Both Ops take the stored entries, and the constant `starts` and `rows` of a `FactorPattern`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from scipy import linalg

from pytensor_fastpath.compiler.library.factorisations import fill_with_nan
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.compiler.subset.language import Array, flat, result
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.gaussian.ops import upper_factor


def factorise(entries: Array, starts: Array, rows: Array) -> None:
    """Left-looking Cholesky. A finished column is linked into the list of its next nonzero row."""
    n, index = starts.size - 1, flat(rows)
    factor, column = result(0, entries.size), np.empty(n, np.float64)
    heads, links, cursors = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.int64)
    for j in range(n):
        heads[j] = -1
    for j in range(n):
        for p in range(starts[j], starts[j + 1]):
            column[index[p]] = entries[p]
        k = heads[j]
        while k >= 0:
            next_column, weight = links[k], factor[cursors[k]]
            for p in range(cursors[k], starts[k + 1]):
                column[index[p]] -= weight * factor[p]
            _link_column(k, cursors[k] + 1, starts, index, heads, links, cursors)
            k = next_column
        if not column[j] > 0.0:
            fill_with_nan(factor)
            return
        root = np.sqrt(column[j])
        factor[starts[j]] = root
        for p in range(starts[j] + 1, starts[j + 1]):
            factor[p] = column[index[p]] / root
        _link_column(j, starts[j] + 1, starts, index, heads, links, cursors)


def _link_column(
    k: Any, place: Any, starts: Array, rows: Array, heads: Array, links: Array, cursors: Array
) -> None:
    if place < starts[k + 1]:
        cursors[k], links[k], heads[rows[place]] = place, heads[rows[place]], k


def selected_inverse(factor: Array, starts: Array, rows: Array) -> None:
    """Takahashi's recurrence, from the last column to the first."""
    n, index = starts.size - 1, flat(rows)
    inverse = result(0, factor.size)
    column, sums = np.zeros(n, np.float64), np.zeros(n, np.float64)
    for j in range(n - 1, -1, -1):
        start, end, root = starts[j], starts[j + 1], factor[starts[j]]
        for p in range(start + 1, end):
            column[index[p]], sums[index[p]] = factor[p] / root, 0.0
        for p in range(start + 1, end):
            k = index[p]
            weight = column[k]
            total = inverse[starts[k]] * weight
            for q in range(starts[k] + 1, starts[k + 1]):
                sums[index[q]] += inverse[q] * weight
                total += inverse[q] * column[index[q]]
            sums[k] += total
        diagonal = 1.0 / root / root
        for p in range(start + 1, end):
            inverse[p] = -sums[index[p]]
            diagonal += column[index[p]] * sums[index[p]]
            column[index[p]] = 0.0
        inverse[start] = diagonal


class _OnPattern(NativeOp):
    __props__ = ()

    def make_node(self, entries: Variable, starts: Variable, rows: Variable) -> Apply:
        return Apply(self, [entries, starts, rows], [entries.type()])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [shapes[0]]

    def dense_reference(self, lower: Any) -> Any:
        raise NotImplementedError

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        entries, starts, rows = inputs
        n = len(starts) - 1
        lower, places = np.zeros((n, n)), (rows, np.repeat(np.arange(n), np.diff(starts)))
        lower[places] = entries
        outputs[0][0] = self.dense_reference(lower)[places]


class FactoriseSparse(_OnPattern):
    """All entries are NaN unless the matrix is positive definite."""

    def dense_reference(self, lower: Any) -> Any:
        return upper_factor(lower).T

    def source(self, node: Apply) -> KernelSource:
        return specialise(factorise)


class SelectedInverse(_OnPattern):
    def dense_reference(self, lower: Any) -> Any:
        return linalg.lapack.dpotri(lower, lower=True)[0]

    def source(self, node: Apply) -> KernelSource:
        return specialise(selected_inverse)
