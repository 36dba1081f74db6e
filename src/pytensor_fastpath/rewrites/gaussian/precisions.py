"""The determinant of a sparse matrix that is written as a dense one, and its gradient."""

from collections.abc import Iterator
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import AllocDiag
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum

from pytensor_fastpath.blocks import Array
from pytensor_fastpath.graphs.patterns import (
    is_zeros,
    op_name,
    op_of,
    scalar_op_of,
    squeezed,
    static_bytes,
)
from pytensor_fastpath.graphs.walks import Walk, each
from pytensor_fastpath.rewrites.analysis.spellings import is_dot
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, graph_rule
from pytensor_fastpath.rewrites.framework.values import is_known, value_of
from pytensor_fastpath.rewrites.gaussian import costs, determinants
from pytensor_fastpath.rewrites.gaussian.elimination import factor_pattern
from pytensor_fastpath.rewrites.gaussian.entries import (
    Entries,
    NotApplicable,
    Roles,
    takes_diagonal,
)
from pytensor_fastpath.rewrites.gaussian.ops import Factorise
from pytensor_fastpath.rewrites.gaussian.sparse_ops import FactoriseSparse, SelectedInverse

_MATRIX = ("i", "j")


def _pattern(x: Variable, context: Context) -> Walk[Array]:
    """Where `x` may be nonzero, in an array that broadcasts to its shape."""
    op, scalar_op, everywhere = op_of(x), scalar_op_of(x), np.ones((1,) * x.ndim, bool)
    if is_zeros(x):
        return ~everywhere
    if sum(n != 1 for n in x.type.shape) != 2 or None in x.type.shape:
        return everywhere
    if context.walked(is_known, x):
        return value_of(x) != 0
    if isinstance(op, AllocDiag) and x.ndim == 2:
        return np.eye(x.type.shape[0], k=op.offset, dtype=bool)
    if isinstance(op, DimShuffle) and x.ndim == x.owner.inputs[0].ndim == 2:
        return (yield x.owner.inputs[0], context).transpose(op.new_order)
    if isinstance(scalar_op, ps.TrueDiv | ps.Neg | ps.Cast):
        return (yield x.owner.inputs[0], context)
    if isinstance(scalar_op, ps.Mul | ps.Add | ps.Sub):
        combine = np.logical_and if isinstance(scalar_op, ps.Mul) else np.logical_or
        return reduce(combine, (yield from each(x.owner.inputs, context)))
    if isinstance(scalar_op, ps.Switch):
        condition, first, second = yield from each(x.owner.inputs, context)
        return (condition & first) | second
    return everywhere


class _SparseEntries(Entries):
    """Compresses to a pattern's nonzeros. `gradients` holds the pullbacks, already compressed."""

    def __init__(self, pattern: Array, context: Context) -> None:
        super().__init__(len(pattern), context, *np.nonzero(pattern))
        self.gradients: dict[Variable, dict[Roles, Variable]] = {}

    def placeholder(self, values: Array) -> Variable:
        return pt.constant(values)

    def _compressed(self, x: Variable, roles: Roles) -> Walk[Variable]:
        if x in self.gradients:
            return self.gradients[x][roles]
        if [role for role in roles if role] in (["i"], ["j"]):
            return squeezed(x)[self.rows if "i" in roles else self.columns]
        if x.owner and is_dot(x.owner) and x.ndim == 2 and x.owner.inputs[0].type.shape[1] == 1:
            left, right = x.owner.inputs
            return (yield left, (roles[0], None)) * (yield right, (None, roles[1]))
        return (yield from super()._compressed(x, roles))


def dense_factorisations(context: Context) -> Iterator[Apply]:
    """The `Factorise` nodes without labels that are still in the graph when their turn comes."""
    for node in context.fgraph.toposort():
        is_dense = isinstance(node.op, Factorise) and len(node.inputs) == 1
        if is_dense and node in context.fgraph.apply_nodes:
            yield node


@graph_rule("gaussian", Stage.CANONICAL)
def sparse_determinant(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """logdet(cholesky(Q)) -> that of a sparse factor, whose gradient is the selected inverse"""
    for node in dense_factorisations(context) if context.backend is not Backend.JAX else ():
        n = (matrix := node.inputs[0]).type.shape[0]
        if n is None or n < costs.MIN_SPARSE_ROWS or matrix.type.shape != (n, n):
            continue
        lower = np.tril(np.broadcast_to(context.walked(_pattern, matrix, context), (n, n)))
        if lower.mean() > costs.MAX_SPARSE_SHARE / 2:
            continue
        pattern = lower | lower.T | np.eye(n, dtype=bool)
        try:
            yield node.outputs[0], _as_sparse(node, pattern, context)
        except NotApplicable as reason:
            message = f"a sparse matrix is factorised as a dense one: {reason}"
            yield node.outputs[0], Declined(message, None, [matrix])


def _as_sparse(node: Apply, pattern: Array, context: Context) -> Fired:
    diagonals, pullbacks = determinants.readers(node.outputs[0], context)
    entries, n = _SparseEntries(pattern, context), len(pattern)
    rows, columns = entries.rows, entries.columns
    if (fill := factor_pattern(rows, columns, n, costs.most_sparse_work(n))) is None:
        raise NotApplicable("its factor is not sparse")
    values = pt.broadcast_to(entries.of(node.inputs[0], _MATRIX), rows.shape)
    lower = np.flatnonzero(rows >= columns)
    stored = pt.zeros(fill.rows.shape, "float64")[fill.places[lower]].set(values[lower])
    structure = pt.constant(fill.starts), pt.constant(fill.rows)
    factor = FactoriseSparse()(pt.specify_shape(stored, fill.rows.shape), *structure)
    diagonal = factor[fill.starts[:-1]]
    inverse = SelectedInverse()(factor, *structure)[fill.places]
    # The pullback is upper triangular, and the factor's determinant is the root of the matrix's.
    weights = (rows < columns) + (rows == columns) / 2
    for pullback in pullbacks:
        gradient = (pullback.inputs[1] * diagonals[0])[0] * inverse
        sides = {_MATRIX: weights, _MATRIX[::-1]: 1 - weights}
        entries.gradients[pullback.outputs[0]] = {k: gradient * w for k, w in sides.items()}
    sums = _gradient_sums(entries, pattern)
    message = f"a sparse matrix has a factor of {len(fill.rows)} entries, and no dense inverse"
    # Later variables go first, so that replacing an earlier one also updates their new graphs.
    replacements = dict(reversed(sums.items())) | dict.fromkeys(diagonals, diagonal)
    sizes = static_bytes(node.inputs[0]), static_bytes(factor)
    return Fired(list(replacements.values()), message, node.inputs, *sizes, list(replacements))


def _gradient_sums(entries: _SparseEntries, pattern: Array) -> dict[Variable, Variable]:
    """Maps each sum that the graph takes of the matrix's gradient to a sum over the pattern."""
    context, reached, sums = entries.context, set(entries.gradients), {}
    for node in context.fgraph.toposort():
        if reached.isdisjoint(node.inputs):
            continue
        x, out = node.inputs[-1], node.outputs[0]
        if isinstance(node.op, Elemwise | DimShuffle) and out.type.shape == pattern.shape:
            reached.update(node.outputs)
        elif takes_diagonal(node):
            sums[out] = entries.of(x, _MATRIX)[np.flatnonzero(entries.rows == entries.columns)]
        elif (
            isinstance(node.op, Sum) and not (context.walked(_pattern, x, context) > pattern).any()
        ):
            terms = entries.of(x, _MATRIX)
            places = entries.columns if node.op.axis == (0,) else entries.rows
            total = pt.zeros(entries.n, terms.dtype)[places].inc(terms) if out.ndim else terms.sum()
            sums[out] = total.astype(out.dtype)
        else:
            raise NotApplicable(f"{op_name(node.op)} needs its whole gradient")
    if not reached.isdisjoint(context.fgraph.outputs):
        raise NotApplicable("the output is its whole gradient")
    return sums
