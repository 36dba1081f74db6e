"""What a graph does with a Cholesky factor, and whether another order of its rows would do."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import ExtractDiag
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.random.basic import NormalRV
from pytensor.tensor.shape import Shape, Shape_i

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import (
    core_op_of,
    is_zeros,
    op_name,
    op_of,
    scalar_op_of,
    scalar_value,
    varying_axes,
)
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.series.formulas import NotASeries

_REAL = ("float", "int", "uint", "bool")


class FactorUse(NamedTuple):
    """The factor's diagonal if there is no operand, and else its product or solve with that."""

    result: Variable
    operand: Variable | None = None
    axis: int = -1  # of the result and the operand, along the times, and counted from the end
    solves: bool = False


def views(x: Variable, axis: int, context: Context) -> dict[Variable, int]:
    """`x` and its transposes, each with where that axis went. Axes are counted from the end."""
    found = {x: axis}
    for client in context.clients(x):
        if isinstance(client.op, DimShuffle) and x.ndim + axis in client.op.new_order:
            [view] = client.outputs
            found |= views(view, client.op.new_order.index(x.ndim + axis) - view.ndim, context)
    return found


def readers(found: dict[Variable, int], context: Context) -> Iterator[tuple[Apply, int, int]]:
    """The nodes that read the values of these views, with the input's position and its axis."""
    for view, axis in found.items():
        for client, position in context.fgraph.clients[view]:
            is_view = isinstance(client.op, DimShuffle) and client.outputs[0] in found
            if not is_view and not isinstance(client.op, Shape | Shape_i):
                yield client, position, axis


def uses_of(factor: Variable, context: Context) -> list[FactorUse]:
    found = views(factor, -2 if core_op_of(factor).lower else -1, context)
    return [_use(found, *reader) for reader in readers(found, context)]


def _use(found: dict[Variable, int], node: Apply, position: int, rows: int) -> FactorUse:
    op, view = getattr(node.op, "core_op", node.op), node.inputs[position]
    others = [x for x in node.inputs if x not in found]
    if varying_axes(view) == (view.ndim - 2, view.ndim - 1):
        if isinstance(op, ExtractDiag) and op.offset == 0:
            if {op.axis1, op.axis2} == {view.ndim - 2, view.ndim - 1}:
                return FactorUse(node.outputs[0])
        elif len(others) == 1 and getattr(others[0], "dtype", "complex").startswith(_REAL):
            if isinstance(op, Dot) and rows == position - 2 and others[0].ndim == view.ndim:
                return FactorUse(node.outputs[0], others[0], rows)
            is_solve = isinstance(op, compat.SolveTriangular) and (position, rows) == (0, -2)
            if is_solve and op.lower and not op.unit_diagonal:
                return FactorUse(node.outputs[0], others[0], -op.b_ndim, solves=True)
    raise NotASeries(f"its whole factor is read by {op_name(op)}")


class _Permuted(enum.Enum):
    """Results that depend on the order of the rows, while a reduction of them does not."""

    WHITENED = enum.auto()  # its products with others of its kind have the same sum
    DIAGONAL = ps.Mul
    TERMS = ps.Add
    SIGNS = ps.AND


def _varying(node: Apply, axis: int) -> list[Variable]:
    return [x for x in node.inputs if x.type.shape[axis] != 1]


def _scales(node: Apply, x: Variable, axis: int) -> bool:
    """Whether the node multiplies all entries of `x` along the axis by the same number."""
    scalar_op = scalar_op_of(node.outputs[0]) if node.outputs else None
    is_quotient = isinstance(scalar_op, ps.TrueDiv) and node.inputs[0] is x
    return (is_quotient or isinstance(scalar_op, ps.Mul | ps.Neg)) and _varying(node, axis) == [x]


def _multiples(x: Variable, axis: int, context: Context) -> dict[Variable, int]:
    found = views(x, axis, context)
    for node, position, place in list(readers(found, context)):
        if _scales(node, node.inputs[position], place):
            found |= _multiples(node.outputs[0], place, context)
    return found


def suits_any_order(uses: Sequence[FactorUse], context: Context) -> bool:
    """Whether the graph's law would be the same with the factor of the sorted times."""
    if products := [use.operand for use in uses if use.operand is not None and not use.solves]:
        return len(uses) == 1 and _is_white_noise(products[0], context)
    whitened: dict[Variable, int] = {}
    for use in uses:
        whitened |= _multiples(use.result, use.axis, context) if use.solves else {}

    def is_reduced(x: Variable, axis: int, kind: _Permuted) -> bool:
        found = readers(views(x, axis, context), context)
        return all(reduces(node, node.inputs[k], axis, kind) for node, k, axis in found)

    def reduces(node: Apply, x: Variable, axis: int, kind: _Permuted) -> bool:
        if isinstance(op := getattr(node.op, "core_op", node.op), CAReduce):
            is_across = op is node.op and (op.axis is None or x.ndim + axis in op.axis)
            return is_across and type(op.scalar_op) is kind.value
        if isinstance(op, Dot):
            return list(map(whitened.get, node.inputs)) == [-1, -2]
        if len(node.outputs) != 1 or (scalar_op := scalar_op_of(node.outputs[0])) is None:
            return False
        last = scalar_value(node.inputs[-1])
        is_square = isinstance(scalar_op, ps.Sqr) or (isinstance(scalar_op, ps.Pow) and last == 2)
        are_whitened = list(map(whitened.get, _varying(node, axis))) == [axis, axis]
        is_product = are_whitened and isinstance(scalar_op, ps.Mul)
        after = kind
        match kind, scalar_op:
            case _Permuted.WHITENED | _Permuted.TERMS, _ if _scales(node, x, axis):
                pass
            case _Permuted.WHITENED, _ if is_square or is_product:
                after = _Permuted.TERMS
            case _Permuted.DIAGONAL, _ if is_square:
                pass
            case (_Permuted.DIAGONAL, ps.Log()) | (_Permuted.TERMS, ps.Add() | ps.Sub()):
                after = _Permuted.TERMS
            case _Permuted.DIAGONAL, ps.GT() if last == 0:
                after = _Permuted.SIGNS
            case _:
                return False
        return is_reduced(node.outputs[0], axis, after)

    return all(
        is_reduced(use.result, use.axis, _Permuted.WHITENED if use.solves else _Permuted.DIAGONAL)
        for use in uses
    )


def _is_white_noise(x: Variable, context: Context) -> bool:
    """Whether it is a fresh draw of centred normals of one variance, which nothing else reads."""
    while len(context.clients(x)) == 1 and isinstance(op_of(x), DimShuffle):
        x = x.owner.inputs[0]
    if len(context.clients(x)) != 1 or type(op_of(x)) is not NormalRV:
        return False
    *_, mean, sigma = x.owner.inputs
    return (is_zeros(mean) or scalar_value(mean) == 0) and not varying_axes(sigma)
