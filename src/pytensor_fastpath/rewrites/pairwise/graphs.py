"""Formulas over pairs as graphs of stock's Ops on arrays of three axes, and the way back.

Such a graph is what a pickle holds, and what runs where a loop over tiles would not.
"""

from collections.abc import Callable, Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import ARange
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from pytensor_fastpath.compiler.frontend.scalars import name_of, scalar_op_named
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.graphs.patterns import op_of
from pytensor_fastpath.rewrites.pairwise import values as p
from pytensor_fastpath.rewrites.pairwise.values import PairValue


def arranged(leaf: p.Leaf, axes: str) -> Variable:
    """A leaf's variable over `axes`, broadcasting along those that it lacks."""
    order = [leaf.axes.index(axis) if axis in leaf.axes else "x" for axis in axes]
    return leaf.source if leaf.axes == axes else leaf.source.dimshuffle(order)


def as_graph(
    roots: Sequence[PairValue], inputs: Sequence[Variable], length: Callable[[str], Any], dtype: str
) -> list[Variable]:
    """The roots as variables. A leaf's source indexes `inputs`; a packed leaf reads a matrix."""
    variables: dict[PairValue, Variable] = {}
    for x in p.walk(roots):
        args = [variables[arg] for arg in x.args]
        match x.op:
            case o.Placeholder(p.Leaf(number, axes)):
                source = p.Leaf(inputs[number].astype(dtype), axes.replace(p.PACKED, "ij"))
                new = arranged(source, "ijk")
            case o.Literal():
                new = pt.constant([[[x.value]]], dtype=dtype)
            case o.Ramp():
                [axis] = x.axes
                new = arranged(p.Leaf(pt.arange(length(axis), dtype=dtype), axis), "ijk")
            case o.Reduce(combine):
                total = args[0].sum(2, dtype) if combine == "add" else args[0].max(2)
                new = total.dimshuffle(0, 1, "x")
            case o.Map("cast"):
                new = args[0].astype(dtype)
            case o.Map("to_single"):
                new = args[0].astype("float32").astype(dtype)
            case o.Map(function):
                new = Elemwise(scalar_op_named(function))(*args)
        variables[x] = new
    return [variables[x] for x in roots]


def from_graph(outputs: Sequence[Variable], leaves: dict[Variable, PairValue]) -> list[PairValue]:
    """The inverse of `as_graph`, for a graph whose inputs have the formula's own dtype."""
    terms = dict(leaves)

    def value_of(x: Variable) -> PairValue:
        return p.constant(x.data.item()) if isinstance(x, Constant) else terms[x]

    for node in toposort(outputs):
        op, [out], first = node.op, node.outputs, node.inputs[0]
        if isinstance(op, DimShuffle) and isinstance(op_of(first), ARange):
            terms[out] = p.COLUMN if op.new_order[0] == "x" else p.ROW
        elif out.ndim < (3 if isinstance(op, Elemwise | DimShuffle) else 2):
            continue  # this node only builds the range of a row or column index
        elif isinstance(op, DimShuffle):
            terms[out] = terms[first]
        elif isinstance(op, CAReduce):
            terms[out] = PairValue(o.Reduce(name_of(op.scalar_op), (2,)), value_of(first))
        elif (name := name_of(op.scalar_op)) != "cast":
            terms[out] = PairValue(o.Map(name), *map(value_of, node.inputs))
        elif (first.dtype, out.dtype) == ("float64", "float32"):
            terms[out] = PairValue(p.SINGLE, value_of(first))
        else:
            terms[out] = p.as_number(value_of(first))
    return list(map(value_of, outputs))
