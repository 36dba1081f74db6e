"""`eq(a[:, None], b)`, as two vectors of keys and as an operand of products."""

from dataclasses import dataclass
from functools import reduce

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pytensor_fastpath.joins.ops import FirstMatches, key_dtype
from pytensor_fastpath.linear.operand import Operand, Use
from pytensor_fastpath.patterns import scalar_op_of, squeezed, unshuffled, varying_axes
from pytensor_fastpath.products.one_hot import as_encoding
from pytensor_fastpath.products.ops import Gather, ScatterAdd
from pytensor_fastpath.remarks import Declined
from pytensor_fastpath.rule import Backend

# A look-up costs as much as this many comparisons. JAX sorts, which costs more.
# `benchmarks/crossover.py` measures it.
NATIVE_LOOKUP, JAX_LOOKUP = 8, 32


@dataclass(frozen=True)
class Matches(Operand):
    """Entry (i, j) is 1 where rows[i] == columns[j]."""

    rows: Variable
    columns: Variable

    @property
    def summary(self) -> str:
        return "a join: sums by key, and look-ups"

    @property
    def stored_bytes(self) -> int | None:
        n, m = self.rows.type.shape[0], self.columns.type.shape[0]
        return None if n is None or m is None else 8 * (n + m)

    def times(self, x: Variable, axis: int) -> Variable:
        rows, columns = FirstMatches()(self.rows, self.columns)
        return self._through_groups(x, axis, columns, rows)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return self._through_groups(x, axis, *FirstMatches()(self.rows, self.columns))

    def _through_groups(self, x: Variable, axis: int, into: Variable, out_of: Variable) -> Variable:
        size = self.columns.type.shape[0] or self.columns.shape[0]
        return Gather(axis)(ScatterAdd(axis)(x, into, size), out_of, size)


def _on_both_keys(first: Matches, second: Matches) -> Matches:
    """One key that numbers the combinations. Each side has its own for "matches nothing"."""
    (a, b), (c, d) = (FirstMatches()(keys.rows, keys.columns) for keys in (first, second))
    size = b.shape[0]
    return Matches(
        pt.switch((a < 0) | (c < 0), -1, a * size + c),
        pt.switch((b < 0) | (d < 0), -2, b * size + d),
    )


def as_keys(mask: Variable, backend: Backend | None) -> Matches | Declined | None:
    """The keys along the first and the second varying axis of a mask, through transposes."""
    source, axes = unshuffled(mask)
    if (
        len(axes) == 2
        and source.dtype == "bool"
        and isinstance(scalar_op_of(source), ps.AND | ps.Mul)
    ):
        found = [as_keys(part, backend) for part in source.owner.inputs]
        parts = [part for part in found if isinstance(part, Matches)]
        if len(parts) < len(found):
            return None
        both = reduce(_on_both_keys, parts)
        return both if axes[0] < axes[1] else Matches(both.columns, both.rows)
    if len(axes) != 2 or not isinstance(scalar_op_of(source), ps.EQ):
        return None
    sides = sorted(source.owner.inputs, key=varying_axes, reverse=axes[0] > axes[1])
    if any(len(varying_axes(side)) != 1 for side in sides):
        return None
    a, b = map(squeezed, sides)
    if key_dtype(a.dtype, b.dtype) is None:
        return Declined(
            f"{a.dtype} and {b.dtype} keys have no exact common dtype",
            "cast both to one real dtype",
            [a, b],
        )
    price = JAX_LOOKUP if backend is Backend.JAX else NATIVE_LOOKUP
    if sum(price / n for n in (*a.type.shape, *b.type.shape) if n) >= 1:
        return Declined("with so few keys on a side, comparing beats looking up", None, [a, b])
    return Matches(a, b)


def as_matches(matrix: Variable, use: Use) -> Operand | Declined | None:
    # Against consecutive levels, the keys are the labels already.
    return None if as_encoding(matrix) else as_keys(matrix, use.context.backend)
