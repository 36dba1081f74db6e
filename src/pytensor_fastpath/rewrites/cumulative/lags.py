"""Toeplitz matrices, whose entry (i, j) is a function of the lag i - j, as operands."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Eye
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pytensor_fastpath import compat
from pytensor_fastpath.blocks import Array
from pytensor_fastpath.dtypes import FLOATS, INTEGERS
from pytensor_fastpath.graphs.patterns import scalar_value, squeezed, static_bytes, varying_axes
from pytensor_fastpath.graphs.walks import Walk
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use
from pytensor_fastpath.rewrites.analysis.terms import Summand, is_matrix, terms_of
from pytensor_fastpath.rewrites.analysis.termwise import without_empty_rows, without_thin_product
from pytensor_fastpath.rewrites.cumulative import costs
from pytensor_fastpath.rewrites.cumulative.chains import is_small
from pytensor_fastpath.rewrites.cumulative.ops import Convolution, diagonal_sums, flipped
from pytensor_fastpath.rewrites.framework.remarks import Declined
from pytensor_fastpath.rewrites.framework.rule import Context

# Whole numbers below this size have exact differences, even in float32.
_EXACT = 2**23
# With fewer diagonals, a constant matrix is left to the sparse products.
_FEWEST_DIAGONALS = 4


@dataclass(frozen=True)
class Toeplitz(Operand):
    """Entry (i, j) is weights[i - j - first], or zero beyond their ends."""

    weights: Variable
    first: int
    shape: tuple[int, int]

    @property
    def summary(self) -> str:
        return "depends on the lag i - j alone, so it is applied as a convolution"

    @property
    def stored_bytes(self) -> int | None:
        return static_bytes(self.weights)

    def times(self, x: Variable, axis: int) -> Variable:
        x = pt.specify_shape(x, [self.shape[1] if d == axis else None for d in range(x.ndim)])
        return Convolution(axis, self.first, self.shape[0])(x, self.weights)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        first = 1 - self.first - self.weights.type.shape[0]
        return Toeplitz(flipped(self.weights), first, self.shape[::-1]).times(x, axis)

    def occupied(self, axis: int) -> Variable | None:
        lags = self.first, self.first + self.weights.type.shape[0] - 1
        least, most = (-lags[1], -lags[0]) if axis else lags
        places = np.arange(self.shape[axis])
        is_occupied = (least <= places) & (places < most + self.shape[1 - axis])
        return None if is_occupied.all() else pt.constant(is_occupied)


def _diagonals(values: Array) -> Array | None:
    """The value of each diagonal, from top right to bottom left. None unless each is constant."""
    for rows in (values[:2], values):
        if not np.array_equal(rows[1:, 1:], rows[:-1, :-1], equal_nan=rows.dtype.kind == "f"):
            return None
    return np.concatenate([values[0, :0:-1], values[:, 0]])


def _paired_grids(node: Apply) -> list[Variable] | None:
    """If the node subtracts or compares two even grids, returns its operands at each lag."""
    sides = list(map(varying_axes, node.inputs))
    if sorted(sides) != [(0,), (1,)] or not all(isinstance(x, Constant) for x in node.inputs):
        return None
    if not isinstance(node.op.scalar_op, ps.Sub | ps.LogicalComparison):
        return None
    vectors = [x.data.ravel() for x in node.inputs]
    values = np.concatenate(vectors).astype(float)
    steps = np.concatenate([np.diff(v.astype(float)) for v in vectors])
    if not (np.abs(values) < _EXACT).all() or (values % 1).any() or len(set(steps)) != 1:
        return None
    n, m = (len(vectors[sides.index((axis,))]) for axis in (0, 1))
    lags = np.arange(1 - m, n)
    picks = np.maximum(lags, 0), np.maximum(-lags, 0)
    return [pt.constant(v[picks[side[0]]]) for v, side in zip(vectors, sides, strict=True)]


def _folded(op: Any, inputs: list[Variable]) -> Variable:
    """Applies the Op, and folds constants at once, so that lags where a mask is zero can go."""
    result = op(*inputs)
    scalar_op = op.scalar_op
    if not all(isinstance(x, Constant) for x in inputs):
        return result
    if isinstance(scalar_op, ps.Cast):
        return pt.constant(inputs[0].data.astype(result.dtype))
    name, arity, _ = getattr(scalar_op, "nfunc_spec", None) or ("", 0, 0)
    if arity != len(inputs) or not hasattr(np, name):
        return result
    with np.errstate(all="ignore"):
        return pt.constant(getattr(np, name)(*(x.data for x in inputs)).astype(result.dtype))


def _by_lag(x: Variable, context: Context) -> Walk[Variable | None]:
    """The vector of a Toeplitz matrix's values at each lag, or a scalar."""
    if not varying_axes(x):
        return squeezed(x)
    if x.ndim != 2 or not is_matrix(x) or 0 in x.type.shape:
        return None
    if isinstance(x, Constant):
        values = context.analysed(_diagonals, x.data)
        return None if values is None else pt.constant(values)
    if (node := x.owner) is None or len(node.outputs) > 1:
        return None
    if isinstance(node.op, Eye) and None not in (numbers := list(map(scalar_value, node.inputs))):
        n, m, diagonal = numbers
        return pt.constant((np.arange(1 - m, n) == -diagonal).astype(x.dtype))
    if isinstance(node.op, DimShuffle):
        values = yield node.inputs[0], context
        if values is None or values.ndim == 0 or tuple(node.op.new_order) != (1, 0):
            return None
        is_constant = isinstance(values, Constant)
        return pt.constant(values.data[::-1].copy()) if is_constant else values[::-1]
    if isinstance(node.op, compat.INDEX_READS) and _has_2d_index(node):
        index = yield node.inputs[1], context
        return None if index is None or index.ndim == 0 else node.inputs[0][index]
    if not isinstance(node.op, Elemwise):
        return None
    if (operands := _paired_grids(node)) is None:
        operands = []
        for operand in node.inputs:
            if (values := (yield operand, context)) is None:
                return None
            operands.append(values)
    return _folded(node.op, operands)


def _has_2d_index(node: Apply) -> bool:
    """Whether the node reads or writes `vector[matrix of integers]`."""
    index = node.inputs[-1]
    is_single = node.inputs[0].ndim == 1 and len(compat.indices_of(node)) == 1
    return is_single and getattr(index, "dtype", None) in INTEGERS and index.ndim == 2


def _support(term: Summand, size: int) -> Array:
    """Whether the term may be nonzero at each lag."""

    def nonzero(x: Variable) -> Any:
        if isinstance(x, Constant):
            return x.data != 0
        if x.owner is None or not isinstance(x.owner.op, Elemwise):
            return True
        match x.owner.op.scalar_op, x.owner.inputs:
            case ps.Mul(), operands:
                return reduce(np.logical_and, map(nonzero, operands))
            case ps.TrueDiv() | ps.Neg(), [operand, *_]:
                return nonzero(operand)
            case ps.Switch(), [Constant() as mask, inside, outside]:
                return np.where(mask.data, nonzero(inside), nonzero(outside))
        return True

    masks = [nonzero(x) for x in (*term.factors.above, *term.where)]
    masks += [x.data == 0 for x in term.unless if isinstance(x, Constant)]
    return reduce(np.logical_and, masks, np.ones(size, bool))


@dataclass(frozen=True)
class Lags:
    context: Context

    def is_function_of_lag(self, x: Variable) -> bool:
        return self.context.walked(_by_lag, x, self.context) is not None

    def _weights(self, term: Summand, shape: tuple[int, int]) -> tuple[Summand, slice] | None:
        """The term at each lag, and the stretch of lags outside which it is zero."""
        if not all(map(self.is_function_of_lag, term.variables)):
            return None
        term = term.map(lambda x: self.context.walked(_by_lag, x, self.context))
        places = np.flatnonzero(_support(term, sum(shape) - 1))
        return (term, slice(int(places[0]), int(places[-1]) + 1)) if places.size else None

    def as_toeplitz(self, term: Summand, matrix: Variable, use: Use) -> Operand | Declined | None:
        n, m = shape = matrix.type.shape
        if None in shape or is_small(matrix) or not term.variables:
            return None
        if (weighted := self._weights(term, shape)) is None:
            return None
        by_lag, span = weighted
        taps = span.stop - span.start
        if all(isinstance(x, Constant) for x in term.variables):
            filled = _support(by_lag, n + m - 1).sum()
            if filled < max(_FEWEST_DIAGONALS, taps / 4) or taps > max(n, m) / 2:
                return None  # a sparse or a dense product is as fast
        if use.vectors is None or use.vectors * min(taps, m) > costs.CONVOLVED_VECTORS * m:
            return Declined(
                "the matrix depends on the lag alone, but may multiply so many vectors at once "
                "that BLAS is as fast as a convolution",
                "declare the operand's shape" if use.vectors is None else None,
            )
        weights = by_lag.times(pt.ones((n + m - 1,), use.dtype))[span]
        return Toeplitz(pt.specify_shape(weights, taps), span.start + 1 - m, shape)

    def scattered(self, node: Apply) -> Variable | None:
        """Rewrites `vector[lags].inc(matrix)` to add the sums of the matrix's diagonals."""
        if node.op.set_instead_of_inc or node.op.ignore_duplicates or not _has_2d_index(node):
            return None
        vector, matrix, *_, index = node.inputs
        if matrix.type.shape != index.type.shape or None in index.type.shape or is_small(index):
            return None
        labels = self.context.walked(_by_lag, index, self.context)
        if matrix.dtype not in FLOATS or labels is None or labels.ndim == 0:
            return None
        for term in terms_of(matrix, self.is_function_of_lag):
            if (by_diagonal := self._diagonal_sums(term, matrix)) is None:
                return None
            sums, span = by_diagonal
            vector = vector[labels[span]].inc(sums)
        return None if vector is node.inputs[0] else vector

    def _diagonal_sums(self, term: Summand, matrix: Variable) -> tuple[Variable, slice] | None:
        (term, thin), shape = without_thin_product(term), matrix.type.shape
        if (weighted := self._weights(term.along(0, 1), shape)) is None:
            return None
        by_lag, span = weighted
        sides = [side.T for side in thin] if thin else [pt.ones((k,)) for k in shape]
        u, v = (
            term.along(axis).times(pt.specify_shape(x, (..., shape[axis])).astype(matrix.dtype))
            for axis, x in enumerate(sides)
        )
        first, count = span.start + 1 - shape[1], span.stop - span.start
        band = Toeplitz(pt.ones((count,)), first, shape)
        u, v = without_empty_rows(band, u, u.ndim - 1), without_empty_rows(band.T, v, v.ndim - 1)
        sums = diagonal_sums(u, v, first=first, count=count)
        return (by_lag.map(lambda x: x[span] if x.ndim else x) * term.along()).times(sums), span
