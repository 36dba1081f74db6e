"""`eq(a[:, None], b)`, as vectors of keys and as an operand of products."""

from dataclasses import dataclass
from functools import reduce

from pytensor.graph.basic import Variable

from pytensor_fastpath.graphs.patterns import shape_of
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.ops.relations import costs
from pytensor_fastpath.ops.relations.hashing import combined
from pytensor_fastpath.rewrites.analysis.comparisons import comparisons_of
from pytensor_fastpath.rewrites.analysis.describe import describe
from pytensor_fastpath.rewrites.analysis.one_hot import as_one_hot
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use
from pytensor_fastpath.rewrites.analysis.relation import Relation
from pytensor_fastpath.rewrites.framework.remarks import Declined
from pytensor_fastpath.rewrites.joins.ops import FirstMatches, key_dtype

Keys = tuple[Variable, ...]  # the rows' keys, then the columns' keys


@dataclass(frozen=True)
class GroupMask(Operand):
    """Entry (i, j) is 1 where rows[i] == columns[j], and both are in range(size)."""

    rows: Variable
    columns: Variable
    size: Variable | int

    @property
    def summary(self) -> str:
        return Relation("eq", ()).summary

    def times(self, x: Variable, axis: int) -> Variable:
        return Gather(axis)(ScatterAdd(axis)(x, self.columns, self.size), self.rows, self.size)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return GroupMask(self.columns, self.rows, self.size).times(x, axis)


def _groups(a: Variable, b: Variable) -> GroupMask:
    """Labels a key by its first match on the shorter side, so a transpose shares the labels."""
    n, m = (x.type.shape[0] or 0 for x in (a, b))
    if n < m:
        columns, rows = FirstMatches()(b, a)
        return GroupMask(rows, columns, shape_of(a)[0])
    rows, columns = FirstMatches()(a, b)
    return GroupMask(rows, columns, shape_of(b)[0])


def _on_both_keys(first: Keys, second: Keys) -> Keys:
    p, q = _groups(*first), _groups(*second)
    return combined(p.rows, q.rows, q.size, -1), combined(p.columns, q.columns, q.size, -2)


def as_groups(relation: Relation) -> GroupMask | None:
    if relation.comparison != "eq":
        return None
    keys = relation.keys
    return _groups(*(_on_both_keys(keys[:2], keys[2:]) if keys[2:] else keys))


def as_keys(mask: Variable) -> Relation | Declined | None:
    """The keys along the first and the second varying axis of a mask, through transposes."""
    pairs: list[Keys] = []
    comparisons = comparisons_of(mask) or ()
    if any(comparison.name != "eq" for comparison in comparisons):
        return None
    for a, b in (comparison.keys for comparison in comparisons):
        if (dtype := key_dtype(a.dtype, b.dtype)) is None:
            return Declined(
                f"{a.dtype} and {b.dtype} keys have no exact common dtype",
                "cast both to int64",
                [a, b],
            )
        if any(n is not None and n <= costs.MIN_KEYS for n in (*a.type.shape, *b.type.shape)):
            return Declined("with so few keys on a side, comparing beats looking up", None, [a, b])
        pairs.append((a.astype(dtype), b.astype(dtype)))
    if not pairs:
        return None
    return Relation("eq", pairs[0] + (reduce(_on_both_keys, pairs[1:]) if pairs[1:] else ()))


def as_matches(matrix: Variable, use: Use) -> Operand | Declined | None:
    # Against consecutive levels, the keys are the labels already.
    return None if describe(matrix, use, as_one_hot) else as_keys(matrix)
