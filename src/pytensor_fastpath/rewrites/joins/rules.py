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
from pytensor_fastpath.graphs.patterns import (
    is_zeros,
    op_of,
    scalar_op_of,
    shape_of,
    static_bytes,
    uncast,
    varying_axes,
)
from pytensor_fastpath.graphs.walks import Walk
from pytensor_fastpath.ops.labels.ops import ScatterAdd
from pytensor_fastpath.ops.relations.ops import RelationCount, RelationProduct
from pytensor_fastpath.rewrites.analysis.entries import entries
from pytensor_fastpath.rewrites.analysis.relation import Relation, labelled_once
from pytensor_fastpath.rewrites.analysis.spellings import PRODUCT_OPS, rewrite_product
from pytensor_fastpath.rewrites.framework.factors import factorise
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import AROUND_FOLDING, Backend, Context, rule
from pytensor_fastpath.rewrites.joins.masks import as_groups, as_keys, as_matches
from pytensor_fastpath.rewrites.joins.ops import EqualPairs

_LISTED = "the matching pairs are listed by a join, in place of comparing all pairs"
Pairs = tuple[Variable, Variable, tuple[Variable, ...]]  # rows, columns, and the mask's shape


@rule("joins", tracks=PRODUCT_OPS, stages=AROUND_FOLDING)
def join_product(node: Apply, context: Context) -> Outcome:
    """eq(a[:, None], b) @ x -> the sums of x by key, looked up for a"""
    return rewrite_product(node, context, as_matches)


@rule("joins", tracks=[AnyOf], stages=AROUND_FOLDING)
def any_match(node: Apply, context: Context) -> Outcome:
    """eq(a[:, None], b).any(1) -> whether a look-up of a in b succeeds"""
    [mask], axes = node.inputs, node.op.axis
    keys = as_keys(uncast(mask)) if mask.ndim == 2 and axes != () else None
    if not isinstance(keys, Relation):
        return keys
    has_match = RelationCount("eq", "bool")(*(keys.T if axes == (0,) else keys).keys)
    result = has_match if node.outputs[0].ndim else has_match.any()
    message = "each key is looked up, in place of comparing all pairs"
    return Fired([result], message, [mask], static_bytes(mask), keys.stored_bytes)


@rule("joins", tracks=[RelationProduct, RelationCount], stages=AROUND_FOLDING)
def group_keys(node: Apply, context: Context) -> Outcome:
    """A product with equal keys -> sums by label, if the keys are constant or long"""
    return labelled_once(node, context, as_groups)


def _pairs(index: Sequence[Variable], context: Context) -> Pairs | Declined | None:
    """The pairs that an index selects, if it is a mask of equal keys or that mask's `nonzero`."""
    is_two_arrays = len(index) == 2 and isinstance(index[0], Variable)
    if is_two_arrays and isinstance(op_of(index[0]), EqualPairs):
        return (index[0], index[1], ()) if index[0].owner.outputs == list(index) else None
    if len(index) != 1 or getattr(index[0], "ndim", None) != 2 or index[0].dtype != "bool":
        return None
    if not isinstance(keys := as_keys(index[0]), Relation):
        return keys
    if context.backend is Backend.JAX:
        return Declined(
            "JAX cannot return a length that depends on the data",
            "call fastpath.equal_pairs(a, b, size=...)",
            index,
        )
    rows, columns = EqualPairs()(*keys.keys)
    return rows, columns, tuple(side.shape[0] for side in keys.keys[:2])


@rule("joins", tracks=[Nonzero], stages=AROUND_FOLDING)
def nonzero_matches(node: Apply, context: Context) -> Outcome:
    """nonzero(eq(a[:, None], b)) -> equal_pairs(a, b)"""
    mask = uncast(node.inputs[0])
    if not isinstance(pairs := _pairs([mask], context), tuple):
        return pairs
    return Fired(pairs[:2], _LISTED, [mask], static_bytes(mask))


@rule("joins", tracks=[AdvancedSubtensor], stages=AROUND_FOLDING)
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


def _at_pairs(x: Variable, context: Context) -> Walk[tuple[Variable, Pairs] | None]:
    """If the matrix `x` is nonzero only at a join's pairs, returns those values and the pairs."""
    if isinstance(op_of(x), AdvancedIncSubtensor) and is_zeros(x.owner.inputs[0]):
        pairs = _pairs(compat.indices_of(x.owner), context)
        values = x.owner.inputs[1]
        if not isinstance(pairs, tuple) or pairs[0].owner.op.size is not None:
            return None
        return pt.broadcast_to(values.astype(x.dtype), pairs[0].shape), pairs
    if isinstance(op_of(x), DimShuffle) and tuple(op_of(x).new_order) == (1, 0):
        if (term := (yield x.owner.inputs[0], context)) is None:
            return None
        values, (rows, columns, lengths) = term
        return values, (columns, rows, lengths[::-1])
    if isinstance(scalar_op_of(x), ps.Add):
        terms: list[tuple[Variable, Pairs]] = []
        for operand in x.owner.inputs:
            term = yield operand, context
            if term is None or (terms and not equal_computations([term[1][0]], [terms[0][1][0]])):
                return None
            terms.append(term)
        return pt.add(*(values for values, _ in terms)), terms[0][1]
    for factor, others in factorise(x).splits():
        if factor is not x and (term := (yield factor, context)):
            return others.map(partial(_entries_of, term[1])).times(term[0]), term[1]
    return None


@rule("joins", tracks=[Sum], stages=AROUND_FOLDING)
def scatter_by_matches(node: Apply, context: Context) -> Outcome:
    """(zeros[mask].inc(g) * h).sum(1) -> sums of g * h[mask] by row: the gradient of x[mask]"""
    [x], [out], axes = node.inputs, node.outputs, node.op.axis
    if varying_axes(x) != (0, 1) or x.ndim != 2 or x.dtype not in FLOATS or axes == ():
        return None
    if (nonzeros := context.walked(_at_pairs, x, context)) is None:
        return None
    values, pairs = nonzeros
    if out.ndim:
        places = pairs[1 - axes[0]]
        values = ScatterAdd(0)(values, places, shape_of(x)[1 - axes[0]])
    result = (values if out.ndim else values.sum()).astype(out.dtype)
    return Fired([result], "the sum runs over the matching pairs alone", [x], static_bytes(x))


RULES = [join_product, any_match, group_keys, nonzero_matches, index_by_matches, scatter_by_matches]
