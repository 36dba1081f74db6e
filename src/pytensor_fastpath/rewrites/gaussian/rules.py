"""A Cholesky factor gets a cheap pullback, and a kernel is evaluated once per distinct entry."""

from collections.abc import Iterator

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.blockwise import Blockwise

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import (
    core_op_of,
    static_bytes,
    substitute,
    unshuffled,
    varying_axes,
)
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, graph_rule, rule
from pytensor_fastpath.rewrites.framework.values import is_known
from pytensor_fastpath.rewrites.gaussian import costs
from pytensor_fastpath.rewrites.gaussian.cotangents import Cotangent, pullbacks, views
from pytensor_fastpath.rewrites.gaussian.entries import Entries, GradientSums, NotApplicable
from pytensor_fastpath.rewrites.gaussian.labelling import Labelling, labelled, triangle
from pytensor_fastpath.rewrites.gaussian.ops import (
    Factorise,
    FactoriseToeplitz,
    FactorPullback,
    SumByLabel,
    ToeplitzPullback,
)
from pytensor_fastpath.rewrites.gaussian.precisions import dense_factorisations, sparse_determinant


def _is_large_factor(x: Variable) -> bool:
    if not isinstance(core_op_of(x), compat.Cholesky):
        return False
    return all(n is None or n >= max(costs.MIN_ROWS, 2) for n in x.type.shape[-2:])


def _refusal(factor: Variable) -> Declined | None:
    if factor.owner.inputs[0].dtype != "float64":
        return Declined("the covariance is not float64", None, [factor])
    if len(varying_axes(factor)) > 2:
        return Declined("it is a batch of covariances", "factorise each on its own", [factor])
    return None


def _as_lower(x: Variable, factor: Variable) -> Variable:
    """Drops the batch axes of `x`, and transposes it if stock's factor is an upper one."""
    axes = [x.ndim - 2, x.ndim - 1]
    return x.dimshuffle(axes if core_op_of(factor).lower else axes[::-1])


def _like_factor(upper: Variable, factor: Variable) -> Variable:
    """The inverse of `_as_lower(x, factor).T`."""
    axes = [1, 0] if core_op_of(factor).lower else [0, 1]
    return upper.dimshuffle(*"x" * (factor.ndim - 2), *axes)


@rule("gaussian", tracks=[Blockwise, compat.Cholesky], stages=[Stage.BEFORE_SCANS])
def cholesky_pullback(node: Apply, context: Context) -> Outcome:
    """Stock's product and two solves with the whole factor -> its factorisation run backwards"""
    factor = node.outputs[0]
    if not _is_large_factor(factor) or not (cotangents := dict(pullbacks(node, context))):
        return None
    if refusal := _refusal(factor):
        return refusal
    upper, gradients = _as_lower(factor, factor).T, []
    for stock_cotangent in cotangents.values():
        cotangent = Cotangent()
        cotangent.add(_as_lower(stock_cotangent, factor), (0, 1))
        gradients.append(_like_factor(FactorPullback()(upper, *cotangent.operands(upper)), factor))
    message = "the gradient through a Cholesky factor takes a sixth of the arithmetic"
    return Fired(gradients, message, [factor], replaces=list(cotangents))


@rule("gaussian", tracks=[Blockwise, compat.Cholesky], stages=[Stage.CANONICAL])
def native_cholesky(node: Apply, context: Context) -> Outcome:
    """cholesky(K) -> a direct call of LAPACK, as the `Factorise` that later rules match"""
    factor = node.outputs[0]
    if not _is_large_factor(factor) or _refusal(factor) or context.walked(is_known, factor):
        return None
    return Fired([_like_factor(Factorise()(_as_lower(node.inputs[0], factor)), factor)])


@graph_rule("gaussian", Stage.CANONICAL)
def distinct_entries(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """cholesky(f(distances)) -> cholesky(f(distinct distances)[labels]), or a Toeplitz solver"""
    for node in dense_factorisations(context):
        try:
            outcome: Fired | Declined = _by_label(node, context)
        except NotApplicable as reason:
            message = f"a covariance is evaluated for every pair: {reason}"
            outcome = Declined(message, None, node.inputs)
        yield node.outputs[0], outcome


def _by_label(node: Apply, context: Context) -> Fired:
    [matrix], [upper] = node.inputs, node.outputs
    n = matrix.type.shape[0]
    if n is None or matrix.type.shape != (n, n):
        raise NotApplicable("its size may change")
    if n * n >= costs.MAX_SORTED:
        raise NotApplicable("its constants are too large to compare")
    entries = Entries(n, context, *triangle(n))
    values = entries.of(matrix, ("i", "j"))
    clients = (client for view in views(upper, context) for client in context.clients(view))
    gradients = {
        client.outputs[0]: pt.dvector()
        for client in clients
        if isinstance(client.op, FactorPullback) and unshuffled(client.inputs[0]) == (upper, (0, 1))
    }
    sums = GradientSums(entries)
    sums.follow(gradients)
    most_labels = costs.MAX_DISTINCT_SHARE * n * (n + 1) / 2
    labelling = labelled(entries.keys(), n, entries.is_continuous, most_labels)
    if labelling is None or values.ndim != 1:
        raise NotApplicable("few of its distances repeat")
    actual = {x: pt.constant(array[..., labelling.first]) for x, array in entries.constants.items()}
    [values] = substitute([values], actual)
    values = pt.specify_shape(values, len(labelling.first))
    suits_schur = context.backend is not Backend.JAX or (
        n >= costs.MIN_JAX_TOEPLITZ and not context.is_on_gpu
    )
    is_toeplitz = labelling.is_toeplitz and suits_schur
    factorise = _toeplitz_factor if is_toeplitz else _labelled_factor
    new_upper, totals = factorise(values, labelling, [x.owner for x in gradients])
    actual |= zip(gradients.values(), totals, strict=True)
    results = substitute(list(sums.results.values()), actual)
    message = f"the covariance is evaluated at {len(labelling.first)} distinct entries"
    if is_toeplitz:
        message += ", and factorised as a Toeplitz matrix in quadratic time"
    # Later variables go first, so that replacing an earlier one also updates their new graphs.
    return Fired(
        [*results[::-1], new_upper],
        message,
        [matrix],
        static_bytes(matrix),
        static_bytes(values),
        [*reversed(sums.results), upper],
    )


def _labelled_factor(
    values: Variable, labelling: Labelling, pullbacks: list[Apply]
) -> tuple[Variable, list[Variable]]:
    labels, size = pt.constant(labelling.labels), pt.constant(np.int64(len(labelling.first)))
    totals = [SumByLabel()(node.outputs[0], labels, size) for node in pullbacks]
    return Factorise()(values, labels), totals


def _toeplitz_factor(
    values: Variable, labelling: Labelling, pullbacks: list[Apply]
) -> tuple[Variable, list[Variable]]:
    upper, reflections = FactoriseToeplitz()(values)
    return upper, [ToeplitzPullback()(upper, reflections, *node.inputs[1:]) for node in pullbacks]


RULES = [cholesky_pullback, native_cholesky, sparse_determinant, distinct_entries]
