"""Reads a mask as a relation between rows: the comparisons of keys that must all hold."""

from dataclasses import dataclass, replace

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import ARange, Eye

from pytensor_fastpath.dtypes import FLOATS, INTEGERS
from pytensor_fastpath.graphs.patterns import (
    op_of,
    scalar_op_of,
    scalar_value,
    squeezed,
    uncast,
    unshuffled,
    varying_axes,
)
from pytensor_fastpath.ops.relations.ops import CONVERSE
from pytensor_fastpath.rewrites.framework.factors import as_selection

_NAMES = {ps.EQ: "eq", ps.NEQ: "neq", ps.GE: "ge", ps.GT: "gt", ps.LE: "le", ps.LT: "lt"}
_OPPOSITE = {"eq": "neq", "neq": "eq", "ge": "lt", "lt": "ge", "gt": "le", "le": "gt"}


@dataclass(frozen=True)
class Comparison:
    """Holds at (i, j) where name(rows[i], columns[j]). A band is two of these."""

    name: str
    rows: Variable
    columns: Variable
    by_gap: bool = False  # the graph compares rows[i] - columns[j] with zero

    @property
    def T(self) -> "Comparison":
        return Comparison(CONVERSE.get(self.name, self.name), self.columns, self.rows, self.by_gap)

    @property
    def keys(self) -> tuple[Variable, Variable]:
        """Keys to compare directly. As inf - inf is NaN, one of two equal infinities turns NaN."""
        if not self.by_gap or self.is_strict:
            return self.rows, self.columns
        infinity = -np.inf if self.name == "ge" else np.inf
        return _without(self.rows, infinity), _without(self.columns, -infinity)

    @property
    def is_order(self) -> bool:
        return self.name not in ("eq", "neq")

    @property
    def is_strict(self) -> bool:
        return self.name in ("gt", "lt")

    @property
    def is_whole(self) -> bool:
        """Whether the keys are integers. With a NaN, `a < b` and `a >= b` are both false."""
        return self.rows.dtype in INTEGERS and self.columns.dtype in INTEGERS


def comparisons_of(mask: Variable) -> list[Comparison] | None:
    """The comparisons between the mask's two varying axes whose conjunction it is, or None."""
    comparisons: list[Comparison] = []
    queue = [(mask, False)]
    seen = set(queue)
    for x, transposed in queue:
        source, axes = unshuffled(x)
        if len(axes) != 2:
            return None
        transposed ^= axes[0] > axes[1]
        if (operands := _conjuncts(source)) is not None:
            parts = dict.fromkeys((part, transposed) for part in operands)
            queue += [part for part in parts if part not in seen]
            seen.update(parts)
        elif leaves := _compared(source) or _negated(source):
            comparisons += [comparison.T if transposed else comparison for comparison in leaves]
        else:
            return None
    return comparisons


def _conjuncts(x: Variable) -> list[Variable] | None:
    """The operands whose conjunction is `x`. The caller checks that each is a mask."""
    if isinstance(scalar_op_of(x), ps.AND | ps.Mul | ps.Cast):
        operands = list(x.owner.inputs)
    elif not (operands := list(as_selection(x) or ())):
        return None
    operands = [operand for operand in operands if scalar_value(operand) != 1]
    return operands if all(varying_axes(y) == varying_axes(x) for y in operands) else None


def _negated(x: Variable) -> list[Comparison] | None:
    """`~mask` and `1 - mask`, as in `triu` and `1 - eye(n)`."""
    op = scalar_op_of(x)
    subtracts = isinstance(op, ps.Sub) and scalar_value(x.owner.inputs[0]) == 1
    if not (subtracts or (isinstance(op, ps.Invert) and x.dtype == "bool")):
        return None
    mask = uncast(x.owner.inputs[-1])
    if isinstance(op_of(mask), Eye):
        n, m, diagonal = mask.owner.inputs
        return [Comparison("neq", _positions(n) + diagonal, _positions(m))]
    return opposite(_compared(mask) or [])


def opposite(comparisons: list[Comparison]) -> list[Comparison] | None:
    """The relation that holds just where this one does not, if it is a comparison too."""
    match comparisons:
        case [comparison] if comparison.is_whole or not comparison.is_order:
            return [replace(comparison, name=_OPPOSITE[comparison.name])]
    return None


def _positions(length: Variable) -> Variable:
    """1, 2, ..., length. JAX refuses an `arange` whose length is not a constant."""
    return pt.ones((length,), "int64").cumsum()


def _sides(x: Variable) -> tuple[Variable, Variable, bool] | None:
    """The two vectors that a binary Op broadcasts, and whether the first indexes columns."""
    first, second = map(varying_axes, x.owner.inputs)
    if len(first) != 1 or len(second) != 1 or first == second:
        return None
    a, b = map(squeezed, x.owner.inputs)
    return a, b, first > second


def _compared(x: Variable) -> list[Comparison] | None:
    if (name := _NAMES.get(type(scalar_op_of(x)))) is None:
        return None
    if sides := _sides(x):
        comparison = Comparison(name, *sides[:2])
        return [comparison.T if sides[2] else comparison]
    gaps, limit = x.owner.inputs
    if varying_axes(limit):
        name, gaps, limit = CONVERSE.get(name, name), limit, gaps
    return _compared_gaps(name, gaps, scalar_value(limit)) if name in CONVERSE else None


def _compared_gaps(name: str, gaps: Variable, limit: float | None) -> list[Comparison] | None:
    """`a[:, None] - b > limit` as `a[:, None] > b + limit`, if that is exact."""
    is_band = isinstance(scalar_op_of(gaps), ps.Abs) and name in ("le", "lt")
    gaps = gaps.owner.inputs[0] if is_band else gaps
    if limit is None or not isinstance(scalar_op_of(gaps), ps.Sub) or not (sides := _sides(gaps)):
        return None
    a, b, transposed = sides
    if is_counting(a) and is_counting(b) and abs(limit) < 2**31 and limit == int(limit):
        comparisons = [Comparison(name, a, b + np.int64(limit))]
        comparisons += [Comparison(CONVERSE[name], a, b - np.int64(limit))] * is_band
    elif gaps.dtype in FLOATS and limit == 0 and name != "eq" and not is_band:
        comparisons = [Comparison(name, a, b, by_gap=True)]
    else:
        return None
    return [comparison.T for comparison in comparisons] if transposed else comparisons


def _without(keys: Variable, value: float) -> Variable:
    if keys.dtype not in FLOATS:
        return keys
    return pt.switch(pt.eq(keys, value), np.array(np.nan, keys.dtype), keys)


def is_counting(x: Variable) -> bool:
    """Whether `x` is an `arange` in steps of 1."""
    is_range = isinstance(op_of(x), ARange) and x.dtype in ("int32", "int64")
    return is_range and scalar_value(x.owner.inputs[2]) == 1
