"""The parts into which a nest is cut for threads.

The parts of one round have no row or column in common that they reduce to, so only totals need
private copies. With reductions to both, the rounds are the diagonals of a square of parts.
"""

from typing import NamedTuple

from pytensor_fastpath.compiler.ir.expressions import (
    INDEX,
    Expr,
    Op,
    apply,
    cast,
    constant,
    maximum,
    minimum,
    select,
)
from pytensor_fastpath.compiler.schedule.parallel import PART_WORK, part_count
from pytensor_fastpath.compiler.schedule.tiled.nest import COLUMN, ROW, Nest

# Each part packs its columns' operands again, so it needs this many rows to be worthwhile.
_PART_ROWS = 384


class Split(NamedTuple):
    """The number of parts along each axis: the same, or one of them is 1."""

    rows: Expr
    columns: Expr

    @property
    def rounds(self) -> Expr:
        return minimum(self.rows, self.columns)

    @property
    def parts(self) -> Expr:
        return maximum(self.rows, self.columns)


def split(nest: Nest, work: Expr, width: Expr) -> Split:
    one, wanted = constant(1), part_count(work)
    rows = minimum(wanted, maximum(nest.rows // _PART_ROWS, 1))
    columns = minimum(wanted, maximum(nest.columns // width, 1))
    offsets = [output.offset for output in nest.outputs if output.op]
    to_rows, to_columns = (any(x.varies_with(axis) for x in offsets) for axis in (ROW, COLUMN))
    if to_rows and to_columns:
        root = cast(apply(Op.SQRT, cast(work // PART_WORK, "float64")), INDEX)
        most = minimum(rows, columns)
        side = select((wanted < 4) | (most < 2), 1, minimum(root, most))
        return Split(side, side)
    if to_rows:
        return Split(rows, one)
    if to_columns or nest.is_symmetric:
        return Split(one, columns)
    return Split(select(rows > columns, rows, 1), select(rows > columns, 1, columns))
