"""Spells out the Ops that hide a computation over pairs: products, softmax, argmax and the like."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.special import LogSoftmax, Softmax

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import along
from pytensor_fastpath.rewrites.analysis.spellings import is_dot
from pytensor_fastpath.rewrites.framework.gradients import gradients_of
from pytensor_fastpath.rewrites.framework.rule import Backend, Context
from pytensor_fastpath.rewrites.pairwise import costs
from pytensor_fastpath.rewrites.pairwise.contractions import (
    FormulaOf,
    contracted,
    feature_letters,
    matrix_product,
    unrolled,
)
from pytensor_fastpath.rewrites.pairwise.operands import PairFormula, size_of
from pytensor_fastpath.rewrites.pairwise.values import PACKED, PAIR, has_features, leaves

OPAQUE = (
    OpFromGraph,
    Softmax,
    LogSoftmax,
    *compat.SOFTMAX_GRADIENT,
    Blockwise,
    Dot,
    Argmax,
    Shape,
    Shape_i,
)


def inlined(node: Apply, formula_of: FormulaOf, context: Context) -> dict[Variable, Variable]:
    """Replacements for the node's gradients and then for its outputs, if there are any."""
    op, [x, *_], out = node.op, node.inputs, node.outputs[0]
    if isinstance(op, Shape | Shape_i):
        return _shape(node, formula_of(x))
    if isinstance(op, compat.SOFTMAX_GRADIENT):
        weighted = x * node.inputs[1]
        return {out: weighted - weighted.sum(node.op.axis, keepdims=True) * node.inputs[1]}
    if isinstance(op, (Softmax, LogSoftmax, *compat.LOGSUMEXP)):
        return _exponentials(node, context)
    if isinstance(op, Argmax):
        return _argmax(node, formula_of(x), context)
    if is_dot(node):
        return _batched_product(node) or matrix_product(node, formula_of, context)
    if isinstance(op, Einsum):
        return _einsum(node, formula_of, context)
    if isinstance(op, compat.FUSIBLE_GRAPHS):
        return dict(zip(node.outputs, compat.inline_ofg_node(node), strict=True))
    return {}


def _shape(node: Apply, formula: PairFormula | None) -> dict[Variable, Variable]:
    if formula is None or PACKED in formula.roles:
        return {}
    lengths = [
        pt.as_tensor(formula.lengths[role] if role else 1).astype("int64") for role in formula.roles
    ]
    return {
        node.outputs[0]: lengths[node.op.i] if isinstance(node.op, Shape_i) else pt.stack(lengths)
    }


def _argmax(node: Apply, formula: PairFormula | None, context: Context) -> dict[Variable, Variable]:
    """`argmax` as two reductions: the least index that holds the maximum, or a NaN."""
    [x], [out] = node.inputs, node.outputs
    if formula is None or set(formula.axes) != PAIR or x.dtype not in FLOATS:
        return {}
    least = costs.MIN_ARGMAX_PAIRS if has_features(formula.term) else costs.MIN_NUMBA_PAIRS
    is_stored = any(part.axes == PAIR for part in leaves([formula.term]))
    if is_stored or (size_of(formula, "ij") or costs.HUGE) < least:
        return {}
    axes = sorted(range(x.ndim) if node.op.axis is None else node.op.axis)
    roles = "".join(filter(None, (formula.roles[axis] for axis in axes)))
    if context.backend is Backend.JAX and size_of(formula, roles) is None:
        return {}  # JAX has no `arange` of an unknown length
    dtype = x.dtype if (size_of(formula, roles) or 2**24) < 2**24 else "float64"
    places = pt.zeros((), dtype)
    for role in roles:
        n = formula.lengths[role]
        counts = pt.constant(np.arange(n)) if isinstance(n, int) else pt.arange(n)
        counts = along(counts.astype(dtype), formula.roles.index(role), x.ndim)
        places = counts if role == roles[0] else places * pt.cast(n, dtype) + counts
    is_largest = pt.eq(x, x.max(axes, keepdims=True)) | pt.isnan(x)
    return {out: -pt.switch(is_largest, -places, -np.inf).max(axes).astype(out.dtype)}


def _batched_product(node: Apply) -> dict[Variable, Variable]:
    """A stack of matrices times vectors, as `differences ** 2 @ weights` is."""
    out = node.outputs[0]
    if isinstance(node.op, Dot) or out.dtype not in FLOATS:
        return {}
    a, b = node.inputs
    if (a.type.shape[-1] == 1) != (b.type.shape[-2] == 1):
        return {}  # a product would broadcast where this raises
    if b.type.shape[-1] == 1:
        return {out: (a * b.mT).sum(-1, keepdims=True)}
    return {out: (a.mT * b).sum(-2, keepdims=True)} if a.type.shape[-2] == 1 else {}


def _exponentials(node: Apply, context: Context) -> dict[Variable, Variable]:
    [x], [out], axis = node.inputs, node.outputs, node.op.axis
    largest = compat.max_or_minus_infinity(x, axis)
    powers = pt.exp(x - largest)
    total = powers.sum(axis, keepdims=True)
    if isinstance(node.op, Softmax):
        return {out: powers / total}
    if isinstance(node.op, LogSoftmax):
        return {out: x - largest - pt.log(total)}
    # Where the maximum is infinite, stock gives the whole cotangent to each entry that equals it.
    shares = pt.switch(pt.eq(x, largest), 1, powers)
    whole = pt.switch(pt.isinf(largest), 1, total)
    new = {
        g.outputs[0]: shares * (pt.expand_dims(g.inputs[-1], axis) / whole)
        for g in gradients_of(node, context)
    }
    return new | {out: pt.switch(pt.isinf(largest), largest, pt.log(total) + largest).squeeze(axis)}


def _subscripts(node: Apply) -> tuple[list[str], str]:
    """An einsum's letters for each operand and for the result, with no ellipsis."""
    left, arrow, result = node.op.subscripts.replace(" ", "").partition("->")
    words = left.split(",")
    hidden = [x.ndim - len(w.replace("...", "")) for x, w in zip(node.inputs, words, strict=True)]
    batch = "0123456789"[: max(hidden)]
    if not arrow:
        result = "..." + "".join(c for c in sorted(left) if c.isalpha() and left.count(c) == 1)
    words = [w.replace("...", batch[len(batch) - n :]) for w, n in zip(words, hidden, strict=True)]
    return words, result.replace("...", batch)


def _einsum(node: Apply, formula_of: FormulaOf, context: Context) -> dict[Variable, Variable]:
    words, result = _subscripts(node)
    letters = set("".join(words))
    if any(len(set(word)) < len(word) for word in words):
        return {}
    if any(1 in x.type.shape for x in node.inputs):
        return {}
    operands, new = list(zip(node.inputs, words, strict=True)), {}
    contract: Callable[..., Variable | None]
    if len(letters) <= 3 and any(len(word) == len(letters) for word in words):
        contract = contracted
    elif features := feature_letters(operands, formula_of, context):
        contract = partial(unrolled, features=features)
    else:
        return {}
    for gradient in gradients_of(node, context):
        if len(gradient.outputs) != len(operands):
            return {}
        for n, (old, (x, word)) in enumerate(zip(gradient.outputs, operands, strict=True)):
            others = [*operands[:n], *operands[n + 1 :], (gradient.inputs[-1], result)]
            if not set(word) <= set("".join(w for _, w in others)):
                others.append((pt.ones_like(x), word))
            new[old] = contract(others, word, old.dtype)
    new[node.outputs[0]] = contract(operands, result, node.outputs[0].dtype)
    return {} if any(x is None for x in new.values()) else new
