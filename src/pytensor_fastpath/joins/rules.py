"""Masks of equal keys become joins."""

from collections.abc import Sequence
from functools import partial

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Any as AnyOf
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.joins.entries import entries
from pytensor_fastpath.joins.masks import Matches, as_keys, as_matches
from pytensor_fastpath.joins.ops import EqualPairs, FirstMatches
from pytensor_fastpath.linear.factors import factorise
from pytensor_fastpath.linear.spellings import PRODUCT_OPS, rewrite_product
from pytensor_fastpath.patterns import (
    is_zeros,
    op_of,
    scalar_op_of,
    shape_of,
    static_bytes,
    uncast,
    varying_axes,
)
from pytensor_fastpath.products.ops import ScatterAdd
from pytensor_fastpath.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rule import BEFORE_FOLDING, Backend, Context, rule

_LISTED = "equal pairs, listed by a join"
Pairs = tuple[Variable, Variable, tuple[Variable, ...]]  # rows, columns, and the mask's shape


@rule("joins", tracks=PRODUCT_OPS, stages=BEFORE_FOLDING)
def join_product(node: Apply, context: Context) -> Outcome:
    """eq(a[:, None], b) @ x -> the sums of x by key, looked up for a"""
    return rewrite_product(node, context, as_matches)


@rule("joins", tracks=[AnyOf], stages=BEFORE_FOLDING)
def any_match(node: Apply, context: Context) -> Outcome:
    """eq(a[:, None], b).any(1) -> whether a look-up of a in b succeeds"""
    [mask], axes = node.inputs, node.op.axis
    keys = as_keys(uncast(mask), context.backend) if mask.ndim == 2 and axes != () else None
    if not isinstance(keys, Matches):
        return keys
    sides = [keys.rows, keys.columns][:: -1 if axes == (0,) else 1]
    found = FirstMatches()(*sides)[0] >= 0
    result = found if node.outputs[0].ndim else found.any()
    return Fired([result], "a join: look-ups", [mask], static_bytes(mask), keys.stored_bytes)


def _pairs(index: Sequence[Variable], context: Context) -> Pairs | Declined | None:
    """The pairs that an index lists: it is a mask of equal keys, or its `nonzero`."""
    is_two_arrays = len(index) == 2 and isinstance(index[0], Variable)
    if is_two_arrays and isinstance(op_of(index[0]), EqualPairs):
        return (index[0], index[1], ()) if index[0].owner.outputs == list(index) else None
    if len(index) != 1 or getattr(index[0], "ndim", None) != 2 or index[0].dtype != "bool":
        return None
    if not isinstance(keys := as_keys(index[0], context.backend), Matches):
        return keys
    if context.backend is Backend.JAX:
        return Declined(
            "JAX cannot return a length that depends on the data",
            "call fastpath.equal_pairs(a, b, size=...)",
            index,
        )
    rows, columns = EqualPairs()(keys.rows, keys.columns)
    return rows, columns, (keys.rows.shape[0], keys.columns.shape[0])


@rule("joins", tracks=[Nonzero], stages=BEFORE_FOLDING)
def nonzero_matches(node: Apply, context: Context) -> Outcome:
    """nonzero(eq(a[:, None], b)) -> equal_pairs(a, b)"""
    mask = uncast(node.inputs[0])
    if not isinstance(pairs := _pairs([mask], context), tuple):
        return pairs
    return Fired(pairs[:2], _LISTED, [mask], static_bytes(mask))


@rule("joins", tracks=[AdvancedSubtensor], stages=BEFORE_FOLDING)
def index_by_matches(node: Apply, context: Context) -> Outcome:
    """f(u[:, None], v)[eq(a[:, None], b)] -> f(u[i], v[j]), for i, j = equal_pairs(a, b)"""
    grid = node.inputs[0]
    if not isinstance(pairs := _pairs(compat.indices_of(node), context), tuple):
        return pairs
    if 1 in grid.type.shape[:2]:
        return None
    result = entries(grid, *pairs)
    if op_of(result) == node.op and result.owner.inputs == node.inputs:
        return None
    return Fired([result], _LISTED, [grid], static_bytes(grid))


def _entries_of(pairs: Pairs, x: Variable) -> Variable:
    return entries(pt.atleast_2d(x), *pairs)


def _at_pairs(x: Variable, context: Context) -> tuple[Variable, Pairs] | None:
    """If the matrix `x` is zero but at the pairs of a join: its values there, and those pairs."""
    if isinstance(op_of(x), AdvancedIncSubtensor) and is_zeros(x.owner.inputs[0]):
        pairs = _pairs(compat.indices_of(x.owner), context)
        values = x.owner.inputs[1]
        if not isinstance(pairs, tuple) or pairs[0].owner.op.size is not None:
            return None
        return pt.broadcast_to(values.astype(x.dtype), pairs[0].shape), pairs
    if isinstance(op_of(x), DimShuffle) and tuple(op_of(x).new_order) == (1, 0):
        if (term := _at_pairs(x.owner.inputs[0], context)) is None:
            return None
        values, (rows, columns, lengths) = term
        return values, (columns, rows, lengths[::-1])
    if isinstance(scalar_op_of(x), ps.Add):
        found = [_at_pairs(operand, context) for operand in x.owner.inputs]
        terms = [term for term in found if term is not None]
        same = len(terms) == len(found) and all(
            equal_computations([t[1][0]], [terms[0][1][0]]) for t in terms
        )
        return (pt.add(*(values for values, _ in terms)), terms[0][1]) if same else None
    for factor, others in factorise(x).splits():
        if factor is not x and (term := _at_pairs(factor, context)):
            return others.map(partial(_entries_of, term[1])).times(term[0]), term[1]
    return None


@rule("joins", tracks=[Sum], stages=BEFORE_FOLDING)
def scatter_by_matches(node: Apply, context: Context) -> Outcome:
    """(zeros[mask].inc(g) * h).sum(1) -> sums of g * h[mask] by row: the gradient of the above"""
    [x], [out], axes = node.inputs, node.outputs, node.op.axis
    if varying_axes(x) != (0, 1) or x.ndim != 2 or x.dtype not in FLOATS or axes == ():
        return None
    if (found := _at_pairs(x, context)) is None:
        return None
    values, pairs = found
    if out.ndim:
        places = pairs[1 - axes[0]]
        values = ScatterAdd(0)(values, places, shape_of(x)[1 - axes[0]])
    result = (values if out.ndim else values.sum()).astype(out.dtype)
    return Fired([result], "sums over the pairs of a join", [x], static_bytes(x))


RULES = [join_product, any_match, nonzero_matches, index_by_matches, scatter_by_matches]
