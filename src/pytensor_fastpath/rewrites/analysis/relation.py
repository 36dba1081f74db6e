"""A comparison of two vectors of keys, as an operand of products."""

from collections.abc import Callable
from dataclasses import dataclass

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.graphs.patterns import shape_of, static_bytes
from pytensor_fastpath.ops.relations import costs
from pytensor_fastpath.ops.relations.ops import CONVERSE, RelationCount, RelationProduct, exchanged
from pytensor_fastpath.rewrites.analysis.operand import Operand
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Context


@dataclass(frozen=True)
class Relation(Operand):
    """Entry (i, j) is 1 where comparison(keys[0][i], keys[1][j]), and keys[2:] are equal."""

    comparison: str
    keys: tuple[Variable, ...]

    @property
    def summary(self) -> str:
        if self.comparison == "eq":
            return "compares keys for equality, so values are summed by key and looked up"
        return "compares two vectors by size, so one is sorted and a running sum is taken"

    @property
    def stored_bytes(self) -> int | None:
        sizes = list(map(static_bytes, self.keys))
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def T(self) -> "Relation":
        return Relation(CONVERSE[self.comparison], exchanged(self.keys))

    def times(self, x: Variable, axis: int) -> Variable:
        return RelationProduct(axis, self.comparison)(x, *self.keys)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return self.T.times(x, axis)

    def row_sums(self, ones: Variable) -> Variable:
        return RelationCount(self.comparison, ones.dtype)(*self.keys)


def labelled_once(
    node: Apply, context: Context, label: Callable[[Relation], Operand | None]
) -> Outcome:
    """Labels the keys in a node apart, for a gradient to share, if they are many or constant."""
    counts = isinstance(node.op, RelationCount)
    keys = tuple(node.inputs if counts else node.inputs[1:])
    is_long = all((side.type.shape[0] or 0) >= costs.LONG_SIDE for side in keys)
    if not (is_long or all(map(context.will_fold, keys))):
        return None
    if (operand := label(Relation(node.op.comparison, keys))) is None:
        return None
    if counts:
        sums = operand.times(pt.ones(shape_of(keys[1]), "int64"), 0)
        return Fired([sums.astype(node.op.dtype)])
    return Fired([operand.times(node.inputs[0], node.op.axis)])
