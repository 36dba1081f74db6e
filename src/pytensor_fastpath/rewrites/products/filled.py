"""Matrices of zeros into which values are written by index, as operands."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import AllocDiag

from pytensor_fastpath.compiler.library.axis_kernels import MISMATCH
from pytensor_fastpath.dtypes import FLOATS, INTEGERS
from pytensor_fastpath.graphs.patterns import along, op_of, scalar_value, shape_of
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd, WrapLabels
from pytensor_fastpath.rewrites.analysis.entries import entries
from pytensor_fastpath.rewrites.analysis.one_hot import (
    is_length_of,
    is_range,
    shape_of_zeros,
    written_pairs,
)
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use, summed
from pytensor_fastpath.rewrites.analysis.terms import is_matrix, terms_of
from pytensor_fastpath.rewrites.products import costs


@dataclass(frozen=True)
class Filled(Operand):
    """values[k] is added at (rows[k], columns[k]). With no `rows`, each row has one."""

    rows: Variable | None
    columns: Variable
    values: Variable
    shape: tuple[Variable, Variable]

    @property
    def summary(self) -> str:
        return "is filled in by index, so just those entries are multiplied"

    def _scaled(self, x: Variable, axis: int) -> Variable:
        return x * along(self.values.astype(x.dtype), axis, x.ndim)

    def times(self, x: Variable, axis: int) -> Variable:
        x = self._scaled(Gather(axis)(x, self.columns, self.shape[1]), axis)
        return x if self.rows is None else ScatterAdd(axis)(x, self.rows, self.shape[0])

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        if self.rows is None:
            x = pt.specify_shape(x, [self.shape[0] if d == axis else None for d in range(x.ndim)])
        else:
            x = Gather(axis)(x, self.rows, self.shape[0])
        return ScatterAdd(axis)(self._scaled(x, axis), self.columns, self.shape[1])


def _positions(rows: Variable, columns: Variable, shape: tuple[Variable, ...]) -> list[int] | None:
    n, m = map(scalar_value, shape)
    if not (isinstance(rows, Constant) and isinstance(columns, Constant) and n and m):
        return None
    if rows.data.shape != columns.data.shape:
        return None
    return list(rows.data.astype(int) % n * m + columns.data.astype(int) % m)


def is_diagonal(x: Variable) -> bool:
    return isinstance(op_of(x), AllocDiag) and x.owner.op.offset == 0 and x.ndim == 2


def _for_each_row(labels: Variable, rows: Variable, n: Variable) -> Variable:
    """One label for each of n rows. As in indexing, a single label broadcasts."""
    if is_length_of(n, labels):
        return labels
    count = labels.shape[0]
    checked = CheckAndRaise(IndexError, MISMATCH)(labels, pt.eq(count, n) | pt.eq(count, 1))
    return checked[pt.minimum(rows, count - 1)]


def as_filled(matrix: Variable, use: Use) -> Operand | None:
    """`zeros[i, j].set(a)[k, l].inc(b)` and so on, and `diag(a)`."""
    if use.binary_only or use.skips_zeros or matrix.dtype not in (*FLOATS, use.dtype):
        return None
    if is_diagonal(matrix):
        return Diagonal(matrix.owner.inputs[0])
    writes, x = [], matrix
    while pairs := written_pairs(x):
        writes.append((x.owner, *pairs))
        x = x.owner.inputs[0]
    if not writes or (lengths := shape_of_zeros(x)) is None:
        return None
    shape = lengths[0].astype("int64"), lengths[1].astype("int64")
    layers: list[Filled] = []
    seen: set[int] | None = set()  # flat positions so far; None once any is unknown
    for node, rows, columns in reversed(writes):
        is_by_row, flat = is_range(rows, lengths[0]), _positions(rows, columns, shape)
        if not (is_by_row or _are_few(rows, columns, matrix)):
            return None
        columns = _for_each_row(columns, rows, lengths[0]) if is_by_row else columns
        labels = WrapLabels(clamps=False)(columns, shape[1])
        if node.op.set_instead_of_inc or node.op.ignore_duplicates:
            is_new = flat and seen is not None and len(set(flat) - seen) == len(flat)
            if not (is_new or (is_by_row and all(layer.rows is None for layer in layers))):
                return None  # the write may overwrite entries that are not known
            if node.op.set_instead_of_inc and not is_new:
                layers = [_overwritten(layer, labels) for layer in layers]
        seen = None if seen is None or flat is None else seen.union(flat)
        values = node.inputs[1].astype(matrix.dtype)
        wrapped = None if is_by_row else WrapLabels(clamps=False)(rows, shape[0])
        layers.append(Filled(wrapped, labels, values, shape))
    return summed(layers)


def _overwritten(layer: Filled, labels: Variable) -> Filled:
    return replace(layer, columns=pt.switch(pt.eq(layer.columns, labels), -1, layer.columns))


def _are_few(rows: Variable, columns: Variable, matrix: Variable) -> bool:
    """Whether the index vectors are known to be equally long, and to list few of the entries."""
    count, shape = rows.type.shape[0], matrix.type.shape
    if count is None or count != columns.type.shape[0] or None in shape:
        return False
    return bool(count <= costs.TABLE_SHARE * np.prod(shape))


@dataclass(frozen=True)
class Diagonal(Operand):
    values: Variable

    @property
    def summary(self) -> str:
        return "is diagonal, so it scales each entry"

    def times(self, x: Variable, axis: int) -> Variable:
        [length] = shape_of(self.values)
        x = pt.specify_shape(x, [length if d == axis else None for d in range(x.ndim)])
        return x * along(self.values.astype(x.dtype), axis, x.ndim)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return self.times(x, axis)


def entries_of_outer_product(grid: Variable, index: list[Any]) -> Variable | None:
    """`grid[*index]`, or its diagonal if `index` is empty, for a grid computed from vectors."""
    if grid.ndim != 2 or not is_matrix(grid) or None in grid.type.shape or grid.owner is None:
        return None
    index = index or [pt.constant(np.arange(min(grid.type.shape)))] * 2
    are_vectors = [getattr(i, "dtype", None) in INTEGERS and i.ndim == 1 for i in index]
    if are_vectors != [True, True] or not _are_few(index[0], index[1], grid):
        return None
    if any(is_matrix(x) for term in terms_of(grid) for x in term.variables):
        return None
    rows, columns = map(WrapLabels(clamps=True), index, grid.type.shape)
    return entries(grid, rows, columns)
