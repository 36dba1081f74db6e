"""Triangles, changepoints and risk sets, as operands: all are `rows[:, None] >= columns`."""

from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import infer_static_shape

from pytensor_fastpath.dtypes import FLOATS, NUMBERS
from pytensor_fastpath.graphs.patterns import static_bytes
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.ops.relations import costs as relation_costs
from pytensor_fastpath.ops.running_sum import RunningSum
from pytensor_fastpath.rewrites.analysis import costs
from pytensor_fastpath.rewrites.analysis.comparisons import comparisons_of, is_counting
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use
from pytensor_fastpath.rewrites.analysis.relation import Relation
from pytensor_fastpath.rewrites.cumulative.analysis import find_staircase
from pytensor_fastpath.rewrites.cumulative.chains import allows_scales, with_scales
from pytensor_fastpath.rewrites.framework.remarks import Declined

_TOO_SMALL = Declined("the matrix is too small for a running sum to be faster")


@dataclass(frozen=True)
class Staircase(Operand):
    """Entry (i, j) is 1 where rows[i] >= columns[j], and both are in range(size)."""

    rows: Variable
    columns: Variable
    size: Variable | int

    @property
    def summary(self) -> str:
        return "is a triangle, changepoints or risk sets, so a running sum is taken"

    @property
    def stored_bytes(self) -> int | None:
        rows, columns = static_bytes(self.rows), static_bytes(self.columns)
        return None if rows is None or columns is None else rows + columns

    def times(self, x: Variable, axis: int) -> Variable:
        by_level = ScatterAdd(axis)(x, self.columns, self.size)
        return Gather(axis)(RunningSum(axis)(by_level), self.rows, self.size)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        by_level = ScatterAdd(axis)(x, self.rows, self.size)
        return Gather(axis)(RunningSum(axis, reverse=True)(by_level), self.columns, self.size)


def as_constant_steps(matrix: Variable, use: Use) -> Operand | Declined | None:
    if not isinstance(matrix, Constant) or matrix.data.size < costs.TINY_MATRIX:
        return None
    values = matrix.data.squeeze()
    # An upper triangle is analysed as its transpose. A plain triangle then needs no labels, and a
    # gradient's transposed matrix is the same memory, so it shares the analysis.
    transposed = bool(values[0, -1] != 0 and values[-1, 0] == 0)
    values = values.T if transposed else values
    if (levels := use.context.analysed(find_staircase, values)) is None:
        return None
    if not allows_scales(use, levels.row_scales, levels.column_scales):
        return None
    prices = costs.prices(use.context.backend, use.vectors)
    if prices.layer * (sum(values.shape) + 2 * levels.size) + 3 * prices.node > values.size:
        return _TOO_SMALL
    steps: Operand = Staircase(pt.constant(levels.rows), pt.constant(levels.columns), levels.size)
    steps = with_scales(steps, levels.row_scales, levels.column_scales)
    return steps.T if transposed else steps


def as_compared_steps(matrix: Variable, use: Use) -> Operand | Declined | None:
    comparisons = comparisons_of(matrix) or []
    if len(comparisons) != 1 or not (comparison := comparisons[0]).is_order:
        return None
    transposed = comparison.name in ("le", "lt")
    comparison = comparison.T if transposed else comparison
    (a, b), strict = comparison.keys, comparison.is_strict
    dtype = ps.upcast(a.dtype, b.dtype)
    if dtype not in NUMBERS or "uint64" in (a.dtype, b.dtype):
        return None
    lengths = [n for n in (*a.type.shape, *b.type.shape) if n is not None]
    if is_counting(a) and is_counting(b):
        steps: Operand = _steps_by_counting(a.astype("int64"), b, strict)
    elif any(n < relation_costs.MIN_SIDE_TO_SORT for n in lengths) or (
        len(lengths) == 2 and lengths[0] * lengths[1] < relation_costs.MIN_PAIRS
    ):
        # If the keys are constant, `staircase_product` still tries before this is reported.
        return Declined("with so few values on a side, comparing beats sorting")
    else:
        steps = Relation("gt" if strict else "ge", (a.astype(dtype), b.astype(dtype)))
    return steps.T if transposed else steps


def _length(vector: Variable) -> Variable | int:
    """A plain number if it can be inferred, since the bounds of `tril` are not folded yet."""
    [length], [known] = infer_static_shape([vector.shape[0]])
    return length if known is None else known


def _steps_by_counting(a: Variable, b: Variable, strict: bool) -> Staircase:
    first, size = b.owner.inputs[0].astype("int64"), _length(b)
    return Staircase(pt.minimum(a - first - int(strict), size - 1), b - first, size)


def as_sorted_steps(relation: Relation) -> Operand | None:
    if relation.comparison in ("ge", "gt"):
        a, b = relation.keys
        return _steps_by_sorting(a, b, relation.comparison == "gt")
    converse = None if relation.comparison == "eq" else as_sorted_steps(relation.T)
    return converse and converse.T


def _steps_by_sorting(a: Variable, b: Variable, strict: bool) -> Staircase:
    """Levels are places in the sorted values of the shorter side. NaN sorts last."""
    n, k = a.type.shape[0], b.type.shape[0]
    if n is not None and (k is None or n < k):
        ordered, size = pt.sort(a), n
        rows = pt.searchsorted(ordered, a, "left")
        columns = pt.searchsorted(ordered, b, "right" if strict else "left")
    else:
        ordered, size = pt.sort(b), _length(b)
        rows = pt.searchsorted(ordered, a, "left" if strict else "right") - 1
        columns = pt.searchsorted(ordered, b, "left")
    if a.dtype in FLOATS:
        rows = pt.switch(pt.isnan(a), np.int64(-1), rows)
    return Staircase(rows, columns, size)
