"""Rewrites a product with a matrix, or a sum over it, one term of the matrix at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.math import Sum

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import along, shape_of, static_bytes, unshuffled
from pytensor_fastpath.rewrites.analysis.headroom import may_shrink, with_headroom
from pytensor_fastpath.rewrites.analysis.operand import Derived, Operand, Use, summed
from pytensor_fastpath.rewrites.analysis.spellings import is_dot, rewrite_product
from pytensor_fastpath.rewrites.analysis.terms import Summand, is_matrix, terms_of
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Context

# Given the part of a term that varies along both axes, and the whole matrix, describes that part.
TermRecogniser = Callable[[Summand, Variable, Use], Operand | Declined | None]


@dataclass(frozen=True)
class Weighted(Derived):
    """scale * diag(rows) @ base @ diag(columns), where each weight may hold masks."""

    rows: Summand
    columns: Summand
    scale: Summand

    def times(self, x: Variable, axis: int) -> Variable:
        rows, columns = (
            term.map(lambda y: along(y, axis, x.ndim)) for term in (self.rows, self.columns)
        )
        after = rows * self.scale
        result = with_headroom(
            lambda y: after.times(self.base.times(y, axis)),
            columns.times(x),
            may_shrink(after.factors),
        )
        return without_empty_rows(self, result, axis) if rows.variables else result

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return Weighted(self.base.T, self.columns, self.rows, self.scale).times(x, axis)

    def occupied(self, axis: int) -> Variable | None:
        return self.base.occupied(axis)


def without_empty_rows(operand: Operand, x: Variable, axis: int) -> Variable:
    """Zeroes `x` in the operand's empty rows, where a `where` would hide even an infinity."""
    if (occupied := operand.occupied(0)) is None:
        return x
    return pt.switch(along(occupied, axis, x.ndim), x, pt.zeros((), x.dtype))


def weighted(base: Operand, term: Summand) -> Weighted:
    """`base` times the term's vectors and scalars."""
    return Weighted(base, term.along(0), term.along(1), term.along())


def without_thin_product(term: Summand) -> tuple[Summand, tuple[Variable, Variable] | None]:
    """Takes out a factor `u @ v.T` of few columns, which the gradient of a product has."""
    for factor in term.factors.above:
        source, axes = unshuffled(factor)
        if source.owner and is_dot(source.owner) and source.ndim == 2 == len(axes):
            u, v = source.owner.inputs[0], source.owner.inputs[1].T
            rest = replace(term, factors=term.factors.without(factor))
            return rest, (u, v) if axes == (0, 1) else (v, u)
    return term, None


def rewrite_terms(
    node: Apply,
    context: Context,
    recognise: TermRecogniser,
    stays_whole: Callable[[Variable], bool] = lambda x: False,
) -> Outcome:
    """Replace a product or a sum, if `recognise` describes each term of its matrix."""

    def describe(matrix: Variable, use: Use) -> Operand | Declined | None:
        if matrix.ndim != 2 or use.dtype not in FLOATS or use.binary_only or use.skips_zeros:
            return None
        operands: list[Operand] = []
        for term in terms_of(matrix, stays_whole):
            if not isinstance(base := recognise(term.along(0, 1), matrix, use), Operand):
                return base
            operands.append(weighted(base, term))
        return summed(operands) if operands else None

    if isinstance(node.op, Sum) and node.inputs[0].ndim == 2:
        return _rewrite_sum(node, context, recognise, stays_whole)
    return rewrite_product(node, context, describe)


def _rewrite_sum(
    node: Apply,
    context: Context,
    recognise: TermRecogniser,
    stays_whole: Callable[[Variable], bool],
) -> Outcome:
    [matrix], [out], axes = node.inputs, node.outputs, node.op.axis
    if not is_matrix(matrix) or axes == () or not {matrix.dtype, out.dtype} <= set(FLOATS):
        return None
    axis = 1 if out.ndim == 0 else axes[0]
    sums: list[Variable] = []
    for whole in terms_of(matrix, stays_whole):
        term, thin = without_thin_product(whole)
        use = Use(context, out.dtype, thin[0].type.shape[1] if thin else 1)
        if not isinstance(base := recognise(term.along(0, 1), matrix, use), Operand):
            return base and replace(base, operands=[matrix])
        operand = weighted(base, term) if axis else weighted(base, term).T
        if thin:
            kept, added = (side.astype(out.dtype) for side in (thin if axis else thin[::-1]))
            by_row = with_headroom(partial(_thin_sums, operand, kept), added)
            sums.append(without_empty_rows(operand, by_row, 0))
        else:
            sums.append(operand.times(pt.ones((shape_of(matrix)[axis],), out.dtype), 0))
    if not sums:
        return None
    result = pt.add(*sums) if out.ndim else pt.add(*sums).sum(dtype=out.dtype)
    message = f"the matrix {operand.summary}"
    return Fired([result], message, [matrix], static_bytes(matrix), operand.stored_bytes)


def _thin_sums(operand: Operand, kept: Variable, added: Variable) -> Variable:
    return (kept * operand.times(added, 0)).sum(1, dtype=added.dtype)
