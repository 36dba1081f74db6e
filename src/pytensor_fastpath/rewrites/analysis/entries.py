"""Takes the entries of a broadcast at listed pairs, without building it."""

from functools import cache

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of


def entries(
    grid: Variable, rows: Variable, columns: Variable, lengths: tuple[Variable, ...] = ()
) -> Variable:
    """`grid[rows, columns]`. If `lengths` are given, the grid's first two axes must have them."""

    @cache
    def take(x: Variable, i: int | None, j: int | None) -> Variable:
        """`x` at the pairs: a first axis, which may broadcast, replaces its axes i and j."""
        rest = [axis for axis in range(x.ndim) if axis not in (i, j)]
        taken = {a: n for n, a in enumerate((i, j)) if a is not None and x.type.shape[a] != 1}
        op = op_of(x)
        if len(taken) == 2 and i is not None and j is not None:
            inputs = x.owner.inputs if x.owner else []
            if isinstance(scalar_op_of(x), ps.Second) and all(
                inputs[1].type.shape[a] != 1 or inputs[0].type.shape[a] == 1 for a in rest
            ):
                return take(inputs[1], i, j)
            if isinstance(op, Elemwise) and len(x.owner.outputs) == 1:
                return op(*(take(operand, i, j) for operand in inputs))
            if isinstance(op, SpecifyShape):
                return take(inputs[0], i, j)
            if isinstance(op, Alloc):
                value = take(pt.atleast_Nd(inputs[0], n=x.ndim), i, j)
                return pt.alloc(value, rows.shape[0], *(inputs[1 + axis] for axis in rest))
            if isinstance(op, DimShuffle) and not op.drop:
                inner = op.new_order[i], op.new_order[j]
                kept = [axis for axis in range(inputs[0].ndim) if axis not in inner]
                order = [
                    "x" if op.new_order[a] == "x" else 1 + kept.index(op.new_order[a]) for a in rest
                ]
                return take(inputs[0], *inner).dimshuffle([0, *order])
            if isinstance(op, Join) and (join := compat.join_parts(x.owner))[0] in rest:
                parts = [for_every_pair(take(part, i, j)) for part in join[1]]
                return pt.concatenate(parts, 1 + rest.index(join[0]))
            if (
                isinstance(op, Subtensor)
                and len(index := compat.indices_of(x.owner)) == 1
                and not isinstance(index[0], slice)
            ):
                return take(inputs[0], i + 1, j + 1)[:, index[0]]
        x = x.dimshuffle([*taken, *rest])
        if not taken:
            return x[None]
        if lengths:
            x = pt.specify_shape(x, [*(lengths[n] for n in taken.values()), *[None] * len(rest)])
        return x[tuple((rows, columns)[n] for n in taken.values())]

    def for_every_pair(x: Variable) -> Variable:
        return pt.broadcast_to(x, (rows.shape[0], *x.shape[1:])) if x.type.shape[0] == 1 else x

    return for_every_pair(take(grid, 0, 1))
