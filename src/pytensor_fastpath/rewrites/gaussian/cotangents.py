"""Finds stock's pullback of a Cholesky factor, and reads the cotangent that goes into it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.basic import AllocDiag, ARange, ExtractDiag
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import IncSubtensor

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import (
    core_op_of,
    is_zeros,
    op_of,
    scalar_op_of,
    scalar_value,
    shape_of,
    uncast,
    unshuffled,
    varying_axes,
)
from pytensor_fastpath.rewrites.analysis.spellings import is_dot
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.gaussian import costs

# The axes of a variable that hold the factor's rows and columns. Its other axes are summed over.
Axes = tuple[int, int]


def views(x: Variable, context: Context) -> list[Variable]:
    """`x`, and every variable in the graph that only transposes it or adds axes to it."""
    shuffles = [x]
    for view in shuffles:
        shuffles += [c.outputs[0] for c in context.clients(view) if isinstance(c.op, DimShuffle)]
    return shuffles


def pullbacks(node: Apply, context: Context) -> Iterator[tuple[Variable, Variable]]:
    """Each gradient that differentiating a `Cholesky` node has made, with its cotangent."""
    [matrix], [factor] = node.inputs, node.outputs
    for view in views(factor, context):
        for product in context.clients(view):
            if not is_dot(product) or product.inputs[0] is not view:
                continue
            cotangent = product.inputs[1]
            if not core_op_of(factor).lower and isinstance(op_of(cotangent), DimShuffle):
                cotangent = cotangent.owner.inputs[0]
            if cotangent.type.broadcastable != factor.type.broadcastable:
                continue
            if not (candidates := _differences_after_solves(product.outputs[0], context)):
                continue
            expected = pt.grad(None, matrix, known_grads={factor: cotangent})
            yield from ((x, cotangent) for x in candidates if compat.is_same_graph(x, expected))


def _differences_after_solves(product: Variable, context: Context) -> list[Variable]:
    def successors(x: Variable) -> list[Variable]:
        if ends_pullback(x):
            return []
        types = (Elemwise, DimShuffle, compat.SolveTriangular)
        nodes = [c for c in context.clients(x) if isinstance(getattr(c.op, "core_op", c.op), types)]
        return [c.outputs[0] for c in nodes]

    def ends_pullback(x: Variable) -> bool:
        """Stock's pullback ends in `tril(s + s.T) - diag(s)`, where `s` is a solve."""
        for scalar_type in (ps.Sub, ps.Mul, ps.Add):
            if not isinstance(scalar_op_of(x), scalar_type):
                return False
            x = x.owner.inputs[0]
        return isinstance(core_op_of(x), compat.SolveTriangular)

    return list(filter(ends_pullback, walk([product], successors)))


@dataclass
class Cotangent:
    """The lower triangle of a sum of diagonals, products `left.T @ right` and dense matrices.

    The pullback reads no other entries, so a `tril` is dropped.
    """

    diagonals: list[Variable] = field(default_factory=list)
    products: list[tuple[Variable, Variable]] = field(default_factory=list)
    transposes: list[Variable] = field(default_factory=list)  # the dense matrices, transposed

    def operands(self, upper: Variable) -> list[Variable]:
        """The inputs of `FactorPullback` that follow `upper`."""
        n = shape_of(upper)[0]
        ranks = [left.type.shape[0] for left, _ in self.products]
        is_thin = None not in ranks and sum(ranks) <= costs.MAX_RANK
        dense = self.transposes + [right.T @ left for left, right in self.products if not is_thin]
        thin = self.products if ranks and is_thin else [(pt.zeros((0, n), "float64"),) * 2]
        parts = [
            pt.add(*self.diagonals, pt.zeros((n,), "float64")),
            *map(pt.concatenate, zip(*thin, strict=True)),
            *([pt.add(*dense, pt.zeros((), "float64"))] if dense else []),
        ]
        return [x.astype("float64") for x in parts]

    def add(self, x: Variable, axes: Axes) -> None:
        stack = [(x, axes, 1)]
        while stack:
            x, axes, sign = stack.pop()
            if parts := _summands(x, axes):
                stack += [(part, its_axes, sign * its_sign) for part, its_axes, its_sign in parts]
            elif not is_zeros(x):
                self._add_term(x, axes, sign)

    def _add_term(self, x: Variable, axes: Axes, sign: int) -> None:
        has_matrix_axes_last = sorted(axes) == [x.ndim - 2, x.ndim - 1]
        if (diagonal := _diagonal(x, axes)) is not None:
            self.diagonals.append(sign * diagonal.sum(tuple(range(diagonal.ndim - 1))))
        elif x.owner is not None and is_dot(x.owner) and has_matrix_axes_last:
            a, b = x.owner.inputs
            sides = [_as_rows(side, x) for side in (a.mT, b)]
            left, right = sides if axes[0] < axes[1] else sides[::-1]
            self.products.append((sign * left, right))
        else:
            total = x.sum([axis for axis in range(x.ndim) if axis not in axes])
            self.transposes.append(sign * (total.T if axes[0] < axes[1] else total))


def _summands(x: Variable, axes: Axes) -> list[tuple[Variable, Axes, int]]:
    """The terms of `x`, each with its axes and its sign. Empty if `x` is not a sum."""
    op, scalar_op = op_of(x), scalar_op_of(x)
    if isinstance(op, DimShuffle) and "x" not in (moved := tuple(op.new_order[a] for a in axes)):
        return [(x.owner.inputs[0], moved, 1)]
    if isinstance(op, Sum) and op.axis is not None and x.dtype == x.owner.inputs[0].dtype:
        kept = [axis for axis in range(x.owner.inputs[0].ndim) if axis not in op.axis]
        return [(x.owner.inputs[0], (kept[axes[0]], kept[axes[1]]), 1)]
    if not isinstance(scalar_op, ps.Add | ps.Neg | ps.Mul):
        return []
    parts = x.owner.inputs
    if isinstance(scalar_op, ps.Mul):
        parts = [part for part in parts if not _is_lower_mask(part, axes)]
        if len(parts) != 1:
            return []
    if any((y.dtype, y.type.broadcastable) != (x.dtype, x.type.broadcastable) for y in parts):
        return []
    return [(part, axes, -1 if isinstance(scalar_op, ps.Neg) else 1) for part in parts]


def _is_lower_mask(x: Variable, axes: Axes) -> bool:
    if not isinstance(scalar_op_of(mask := uncast(x)), ps.GE):
        return False
    return tuple(map(_counted_axis, mask.owner.inputs)) == axes


def _counted_axis(x: Variable) -> int | None:
    """The axis along which `x` holds 0, 1, 2 and so on."""
    if not isinstance(op := op_of(x), DimShuffle):
        return None
    counts = x.owner.inputs[0]
    if not isinstance(core_op_of(counts), ARange) or counts.ndim - 1 not in op.new_order:
        return None
    start, _, step = map(scalar_value, counts.owner.inputs)
    return list(op.new_order).index(counts.ndim - 1) if (start, step) == (0, 1) else None


def _diagonal(x: Variable, axes: Axes) -> Variable | None:
    """If `x` is a diagonal matrix, returns an array whose last axis holds that diagonal."""
    if isinstance(op_of(x), IncSubtensor) and _is_gradient_of_diagonal(x):
        x = x.owner.inputs[1]
    op = op_of(x)
    if isinstance(op, AllocDiag) and op.offset == 0 and {op.axis1, op.axis2} == set(axes):
        return x.owner.inputs[0]
    return None


def _is_gradient_of_diagonal(x: Variable) -> bool:
    """Whether `x` is `zeros_like(matrix)[:n, 0:n].set(diag(g))`, as `ExtractDiag` makes it."""
    zeros, placed = x.owner.inputs[:2]
    if not isinstance(scalar_op_of(zeros), ps.Second) or not isinstance(op_of(placed), AllocDiag):
        return False
    matrix, [values] = zeros.owner.inputs[0], placed.owner.inputs
    if placed.type.broadcastable != x.type.broadcastable or not is_zeros(zeros):
        return False
    index = compat.indices_of(x.owner)
    starts = (0 if s.start is None else scalar_value(s.start) for s in index)
    is_slices = all(isinstance(s, slice) and s.step is None for s in index)
    return is_slices and list(starts) == [0, 0] and _is_as_long_as_diagonal(values, matrix)


def _is_as_long_as_diagonal(values: Variable, matrix: Variable) -> bool:
    """Whether `values` is known to be as long as the diagonal of a square `matrix`."""
    if values.type.shape[-1] is not None:
        return matrix.type.shape[:2] == (values.type.shape[-1],) * 2

    def operands(y: Variable) -> list[Variable]:
        inputs = y.owner.inputs if isinstance(op_of(y), Elemwise) else []
        return [operand for operand in inputs if operand.type.shape[-1] != 1]

    diagonals = (y for y in walk([values], operands) if isinstance(op_of(y), ExtractDiag))
    source = unshuffled(matrix)[0]
    return any(
        y.owner.op.offset == 0 and unshuffled(y.owner.inputs[0])[0] is source for y in diagonals
    )


def _as_rows(side: Variable, product: Variable) -> Variable:
    """An operand of a batched product, with its batch and inner axes merged into rows."""
    shape = [*shape_of(product)[:-2], *shape_of(side)[-2:]]
    if side.type.broadcastable[:-2] != product.type.broadcastable[:-2]:
        side = pt.broadcast_to(side, shape)
    if len(leading := [axis for axis in varying_axes(side) if axis < side.ndim - 1]) < 2:
        return side.dimshuffle(*leading or "x", side.ndim - 1)
    return side.reshape((prod(shape[:-1]), shape[-1]))
