"""Sums over a table of counts that is mostly zeros, with a rate for each row times each column.

An example is the piecewise-exponential survival model, with a count for each person and interval.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import walk
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import (
    op_of,
    operands_of,
    scalar_op_of,
    scalar_value,
    squeezed,
    substitute,
    uncast,
    varying_axes,
)
from pytensor_fastpath.ops.labels.ops import ScatterAdd
from pytensor_fastpath.rewrites.analysis.entries import entries
from pytensor_fastpath.rewrites.analysis.operand import Dense
from pytensor_fastpath.rewrites.analysis.terms import Summand, is_matrix, terms_of
from pytensor_fastpath.rewrites.analysis.termwise import weighted
from pytensor_fastpath.rewrites.framework.factors import Factors
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.products import costs
from pytensor_fastpath.rewrites.products.analysis import Array

# A constant in an exponent, such as a log-exposure, becomes a factor only up to this magnitude.
_LARGEST_OFFSET = 50


def _is_table(x: Variable) -> bool:
    shape = x.type.shape
    return x.ndim == 2 and is_matrix(x) and None not in shape and prod(shape) >= costs.MIN_TABLE


def _leaves(formula: Variable) -> list[Variable]:
    """The matrices, vectors and scalars that an elementwise formula of a matrix reads."""

    def operands(x: Variable) -> list[Variable] | None:
        return x.owner.inputs if is_matrix(x) and isinstance(op_of(x), Elemwise) else None

    return [x for x in walk([formula], operands) if operands(x) is None]


def _exceptions(values: Array) -> tuple[Array, Array] | None:
    """For a matrix that is mostly 0 or mostly 1: that value, and a mask of the other entries."""
    for usual in (0, 1):
        if (values[:: -(-len(values) // 32)] == usual).mean() > 0.5:
            differs = values != usual
            if differs.mean() <= costs.TABLE_SHARE:
                return np.full((1, 1), usual, values.dtype), differs
    return None


def _split_exponential(x: Variable) -> Summand | None:
    """exp(a[:, None] + b + constant) as three factors, shifted so that none overflows alone."""
    if not isinstance(scalar_op_of(x), ps.Exp):
        return None
    exponent = x.owner.inputs[0]
    parts = exponent.owner.inputs if isinstance(scalar_op_of(exponent), ps.Add) else [exponent]
    offsets = [y for y in parts if is_matrix(y)]
    if not all(
        isinstance(y, Constant) and np.abs(y.data).max() <= _LARGEST_OFFSET for y in offsets
    ):
        return None
    zero = pt.zeros((1, 1), x.dtype)
    rows = pt.add(zero, *(y for y in parts if 1 not in varying_axes(y)))
    columns = pt.add(zero, *(y for y in parts if varying_axes(y) == (1,)))
    largest = columns.max(keepdims=True)
    shift = pt.switch(pt.isinf(largest), 0, largest)
    constants = [pt.constant(np.exp(y.data.astype(x.dtype))) for y in offsets]
    return Summand(Factors((pt.exp(rows + shift), pt.exp(columns - shift), *constants)))


@dataclass(frozen=True)
class Separable:
    """A constant matrix times a term that holds only vectors and scalars."""

    matrix: Array
    term: Summand

    def vector(self, axis: int, dtype: str) -> Variable:
        """The product of the term's vectors along an axis. Scalars count with the columns."""
        term = self.term.along(axis) * (self.term.along() if axis else Summand())
        return term.times(pt.ones((self.matrix.shape[axis],), dtype))


def _as_separable(term: Summand, shape: tuple[int, ...], dtype: str) -> Separable | None:
    """The term as a `Separable`, if it is one. A mask `product != 0` splits by factor too."""
    queue, matrix, rest = [term], np.ones(shape, dtype), Summand()
    for part in queue:
        pairs = part.along(0, 1)
        rest *= _without_matrices(part)
        for x in pairs.factors.above:
            if isinstance(x, Constant):
                matrix = matrix * x.data
            elif split := _split_exponential(x):
                queue.append(split)
            else:
                return None
        if pairs.where or pairs.factors.below:
            return None
        for mask in pairs.unless:
            if (zeros := _zeros_of(mask, dtype)) is None:
                return None
            matrix = np.where(zeros.matrix == 0, 0, matrix)
            rest *= Summand(where=tuple(zeros.term.factors.above))
    return Separable(matrix.astype(dtype), rest) if np.isfinite(matrix).all() else None


def _without_matrices(term: Summand) -> Summand:
    def keep(x: Variable) -> bool:
        return not is_matrix(x)

    masks = (tuple(filter(keep, masks)) for masks in (term.where, term.unless))
    return Summand(term.factors.where(keep), *masks)


def _as_product(x: Variable, dtype: str) -> Separable | None:
    match terms_of(x):
        case [Summand(_, (), ()) as term] if _is_table(x):
            return _as_separable(term, x.type.shape, dtype)
    return None


def _zeros_of(mask: Variable, dtype: str) -> Separable | None:
    """The product in `eq(product, 0)`."""
    tests = [x for x in operands_of(mask, ps.AND | ps.Mul | ps.Cast) if scalar_value(x) != 1]
    if len(tests) != 1 or not isinstance(scalar_op_of(tests[0]), ps.EQ):
        return None
    x, zero = tests[0].owner.inputs
    return _as_product(x, dtype) if scalar_value(zero) == 0 else None


def table_sum(node: Apply, context: Context) -> Variable | None:
    [x], [out], axes = node.inputs, node.outputs, node.op.axis
    if not _is_table(x) or axes == () or not {x.dtype, out.dtype} <= set(FLOATS):
        return None
    return _checked_sum(x, None if out.ndim == 0 else axes[0], out.dtype, context)


def table_product(node: Apply, context: Context) -> Variable | None:
    """A formula of a table times one vector, which the gradient of `outer` is on PyTensor 2.38."""
    (left, right), [out] = node.inputs, node.outputs
    if out.dtype not in FLOATS or 1 not in out.type.shape:
        return None
    axis = int(out.type.shape[1] == 1)
    table, vector = (left, right.T) if axis else (right, left.T)
    if isinstance(op_of(table), DimShuffle) and table.owner.op.is_transpose:
        table, vector, axis = table.owner.inputs[0], vector.T, 1 - axis
    if not _is_table(table) or scalar_op_of(table) is None or context.will_fold(table):
        return None
    sums = _split_sum(table * vector, axis, out.dtype, context)
    return None if sums is None else sums[:, None] if out.type.shape[1] == 1 else sums[None]


def _checked_sum(x: Variable, axis: int | None, dtype: str, context: Context) -> Variable | None:
    """`_split_sum` inside any check of the parameters, which raises or gives -inf."""
    if isinstance(op_of(x), CheckAndRaise):
        total = _checked_sum(x.owner.inputs[0], axis, dtype, context)
        return None if total is None else x.owner.op(total, *x.owner.inputs[1:])
    if isinstance(scalar_op_of(x), ps.Switch):
        holds, inside, outside = x.owner.inputs
        if not varying_axes(holds) and scalar_value(outside) == -np.inf and _is_table(inside):
            total = _checked_sum(inside, axis, dtype, context)
            return None if total is None else pt.switch(squeezed(holds), total, -np.inf)
    return _split_sum(x, axis, dtype, context)


def _split_sum(x: Variable, axis: int | None, dtype: str, context: Context) -> Variable | None:
    leaves = _leaves(x)
    constants = list(filter(is_matrix, leaves))
    if x.owner is None or not all(isinstance(c, Constant) for c in constants):
        return None
    sparse = {c: split for c in constants if (split := context.analysed(_exceptions, c.data))}
    if not sparse:
        return None
    is_listed = np.logical_or.reduce([differs for _, differs in sparse.values()])
    if not 0 < is_listed.mean() <= costs.TABLE_SHARE:
        return None
    # Every leaf is listed, so that a vector computed from the same counts is not changed too.
    [unlisted_formula] = substitute(
        [x], {y: pt.constant(sparse[y][0]) if y in sparse else y for y in leaves}
    )
    terms = [_as_separable(t, x.type.shape, dtype) for t in terms_of(unlisted_formula)]
    if not all(terms):
        return None
    pairs = list(map(pt.constant, np.nonzero(is_listed)))
    listed = entries(x, pairs[0], pairs[1]).astype(dtype)
    if axis is None:
        total = listed.sum(dtype=dtype)
    else:
        total = ScatterAdd(0)(listed, pairs[1 - axis], x.type.shape[1 - axis])
    for part in filter(None, terms):
        operand = weighted(Dense(pt.constant(np.where(is_listed, 0, part.matrix))), part.term)
        ones = pt.ones((x.type.shape[axis != 0],), dtype)
        sums = (operand.T if axis == 0 else operand).times(ones, 0)
        total += sums.sum(dtype=dtype) if axis is None else sums
    return total


def all_nonnegative(node: Apply) -> Variable | None:
    """`(constant * outer(a, b) >= 0).all()`, by the signs of a and b."""
    test = uncast(node.inputs[0])
    if node.outputs[0].ndim or not isinstance(scalar_op_of(test), ps.GE) or not _is_table(test):
        return None
    x, zero = test.owner.inputs
    if scalar_value(zero) != 0 or x.dtype not in FLOATS or not (product := _as_product(x, x.dtype)):
        return None
    if product.matrix.min() < 0:
        return None
    a, b = (product.vector(axis, x.dtype) for axis in (0, 1))
    corners = pt.stack([a.min(), a.max()])[:, None] * pt.stack([b.min(), b.max()])
    if product.matrix.all():
        return (corners >= 0).all() & pt.eq(a, a).all() & pt.eq(b, b).all()
    is_zero = product.matrix == 0
    mask = pt.constant((~is_zero).astype(x.dtype))
    signs = [[side.astype(x.dtype) for side in (y < 0, y > 0)] for y in (a, b)]
    negatives = signs[0][0] @ (mask @ signs[1][1]) + signs[0][1] @ (mask @ signs[1][0])
    by_zeros = [y * (~is_zero.any(1 - axis)).astype(x.dtype) for axis, y in enumerate((a, b))]
    return pt.eq(negatives, 0) & ~pt.any([pt.isnan(y).any() for y in (corners, *by_zeros)])
