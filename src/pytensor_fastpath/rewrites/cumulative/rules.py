"""Running sums lose their flips, get fast kernels, and replace the matrices that spell them."""

from dataclasses import replace

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.subtensor import AdvancedIncSubtensor, IncSubtensor, Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import REVERSED, op_of, static_bytes
from pytensor_fastpath.ops.relations.ops import RelationCount, RelationProduct
from pytensor_fastpath.ops.running_sum import RunningSum
from pytensor_fastpath.rewrites.analysis.relation import labelled_once
from pytensor_fastpath.rewrites.analysis.spellings import PRODUCT_OPS, rewrite_product
from pytensor_fastpath.rewrites.analysis.termwise import rewrite_terms
from pytensor_fastpath.rewrites.cumulative import log_sums
from pytensor_fastpath.rewrites.cumulative.chains import (
    TOO_FEW,
    Chains,
    as_compared_chains,
    as_constant_chains,
    is_small,
)
from pytensor_fastpath.rewrites.cumulative.decays import as_decay
from pytensor_fastpath.rewrites.cumulative.flips import (
    flip,
    mirrored,
    reversing_slice,
    running_sum_of,
    sliced,
)
from pytensor_fastpath.rewrites.cumulative.lags import Lags
from pytensor_fastpath.rewrites.cumulative.ops import CumprodGradient
from pytensor_fastpath.rewrites.cumulative.staircases import (
    as_compared_steps,
    as_constant_steps,
    as_sorted_steps,
)
from pytensor_fastpath.rewrites.framework.factors import Factors, factorise
from pytensor_fastpath.rewrites.framework.gradients import gradients_of
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import AROUND_FOLDING, Context, Stage, rule

_COMPILE_STAGES = (Stage.BEFORE_FOLDING, Stage.CANONICAL)


class _ReversedSums(set[Variable]):
    """The running sums whose direction this pass has changed."""


@rule("cumulative", tracks=PRODUCT_OPS, stages=AROUND_FOLDING)
def comparison_product(node: Apply, context: Context) -> Outcome:
    """(a[:, None] >= b) @ x -> cumsum(x in the order of b)[rank of a], and so for tril(ones)"""
    return rewrite_product(node, context, as_compared_steps)


@rule("cumulative", tracks=[RelationProduct, RelationCount], stages=AROUND_FOLDING)
def sort_keys(node: Apply, context: Context) -> Outcome:
    """A product with a comparison -> a running sum over ranks, if the keys are constant or long"""
    return labelled_once(node, context, as_sorted_steps)


@rule("cumulative", tracks=PRODUCT_OPS, stages=_COMPILE_STAGES)
def staircase_product(node: Apply, context: Context) -> Outcome:
    """constant @ x -> a running sum, if the constant is a triangle, changepoints or risk sets"""
    return rewrite_product(node, context, as_constant_steps)


@rule("cumulative", tracks=PRODUCT_OPS, stages=AROUND_FOLDING)
def stratified_product(node: Apply, context: Context) -> Outcome:
    """(eq(s[:, None], s) & (t >= t[:, None])) @ x -> running sums within each stratum"""
    return rewrite_product(node, context, as_compared_chains)


@rule("cumulative", tracks=PRODUCT_OPS, stages=_COMPILE_STAGES)
def interval_product(node: Apply, context: Context) -> Outcome:
    """constant mask @ x -> running sums, for strata, delayed entry or windows"""
    return rewrite_product(node, context, as_constant_chains)


@rule("cumulative", tracks=[Elemwise, *compat.LOGSUMEXP], stages=AROUND_FOLDING)
def masked_logsumexp(node: Apply, context: Context) -> Outcome:
    """logsumexp(where(t >= t[:, None], x, -inf), 1) -> a stable running sum in the order of t"""
    if (reduced := log_sums.reduced_matrix(node)) is None:
        return None
    (x, axis), [out] = reduced, node.outputs
    if (masked := log_sums.as_masked(x, axis)) is None:
        return None
    if is_small(x):
        return replace(TOO_FEW, operands=[x])
    if not isinstance(chains := log_sums.chains_of(masked, axis), Chains):
        return chains and replace(chains, operands=[x])
    values = masked.values.astype(out.dtype).copy()  # a new variable, for `pt.grad` below
    result = log_sums.log_sums(chains, values)
    replacements: dict[Variable, Variable] = {}
    for gradient in gradients_of(node, context) if isinstance(node.op, compat.LOGSUMEXP) else ():
        if not (sums := log_sums.column_sums(gradient.outputs[0], masked, axis, context)):
            return Declined("the gradient is needed for each pair, not just for each column")
        by_column = pt.grad(None, values, known_grads={result: gradient.inputs[-1]})
        replacements.update((old, by_column.astype(old.dtype)) for old in sums)
    replacements[out] = result
    message = "the logsumexp is over risk sets or groups, so stable running sums are taken"
    sizes = static_bytes(x), chains.stored_bytes
    return Fired(list(replacements.values()), message, [x], *sizes, replaces=list(replacements))


@rule("cumulative", tracks=PRODUCT_OPS, stages=[Stage.CANONICAL])
def decay_product(node: Apply, context: Context) -> Outcome:
    """tril(r ** (i - j)) @ x -> y[i] = r * y[i - 1] + x[i], and so for exp(-r * (t_i - t_j))"""
    return rewrite_terms(node, context, as_decay)


@rule("cumulative", tracks=PRODUCT_OPS, stages=[Stage.CANONICAL])
def toeplitz_product(node: Apply, context: Context) -> Outcome:
    """f(i - j) @ x -> the convolution of x with f(lags)"""
    lags = Lags(context)
    return rewrite_terms(node, context, lags.as_toeplitz, lags.is_function_of_lag)


@rule("cumulative", tracks=[AdvancedIncSubtensor], stages=[Stage.CANONICAL])
def sums_by_lag(node: Apply, context: Context) -> Outcome:
    """zeros[i - j].inc(outer(u, v)) -> the correlation of u and v: the gradient of w[i - j] @ v"""
    if (result := Lags(context).scattered(node)) is None:
        return None
    matrix = node.inputs[1]
    message = "the sums by lag are a correlation of two vectors"
    return Fired([result], message, [matrix], static_bytes(matrix))


@rule("cumulative", tracks=[CumOp, RunningSum], stages=_COMPILE_STAGES, suits_gpu=True)
def flipped_cumsum(node: Apply, context: Context) -> Outcome:
    """cumsum(x[::-1]) -> reverse_cumsum(x)[::-1], if a flip follows that cancels the new one"""
    [x], [out], op = node.inputs, node.outputs, running_sum_of(node)
    if op is None:
        return None
    flips = (reversing_slice(client, op.axis) for client in context.clients(out))
    if not any(sliced_from and sliced_from[0] is out for sliced_from in flips):
        return None
    if (unflipped := mirrored(x, op.axis, context)) is None:
        return None
    # A constant input can always be flipped again, so each sum is reversed only once.
    reversed_sums = context.state(_ReversedSums)
    if out in reversed_sums:
        return None
    reversed_sums.add(sums := RunningSum(op.axis, not op.reverse)(unflipped))
    result = flip(sums, op.axis)
    return Fired(
        [result],
        "a cumulative sum from the end, as in a gradient, runs without reversing twice",
        [x],
    )


@rule("cumulative", tracks=[Subtensor, IncSubtensor], stages=_COMPILE_STAGES, suits_gpu=True)
def cancel_flips(node: Apply, context: Context) -> Outcome:
    """running_sum[::-1][::-1] -> running_sum"""
    flipped = node.inputs[isinstance(node.op, IncSubtensor)]
    if not isinstance(op_of(flipped), Subtensor):
        return None
    sums = flipped.owner.inputs[0]
    if not isinstance(op := op_of(sums), RunningSum):
        return None
    reversal = reversing_slice(node, op.axis)
    length = sums.type.shape[op.axis]
    if reversal is None or mirrored(flipped, op.axis, context) is not sums:
        return None
    index = reversal[1]
    if index[op.axis] == REVERSED:
        return Fired([sliced(sums, index, op.axis, None)])
    entries = None if length is None else range(length)[::-1][index[op.axis]]
    return Fired([sliced(sums, index, op.axis, entries)]) if entries else None


@rule("cumulative", tracks=[Elemwise], stages=_COMPILE_STAGES, suits_gpu=True)
def cumprod_gradient(node: Apply, context: Context) -> Outcome:
    """reverse_cumsum(cumprod(x) * g) / x -> `CumprodGradient`, which is right at zeros too"""
    [out] = node.outputs
    if not isinstance(node.op.scalar_op, ps.TrueDiv) or out.dtype not in FLOATS:
        return None
    numerator, denominator = node.inputs
    above = factorise(numerator)
    for sums in above.above:
        if not (isinstance(op := op_of(sums), RunningSum) and op.reverse):
            continue
        terms, below = factorise(sums.owner.inputs[0]), factorise(denominator)
        for products in terms.above:
            if op_of(products) != CumOp(op.axis, "mul") or products.dtype != sums.dtype:
                continue
            [x] = products.owner.inputs
            if x.type.broadcastable != sums.type.broadcastable:
                continue
            if x is not denominator and x not in below.above:
                continue
            divisors = Factors() if x is denominator else below.without(x)
            if any(products in factorise(factor).above for factor in terms.below):
                return None  # under a log, stock cancels the products even if they underflow
            g = _broadcast(terms.without(products), x)
            gradient = CumprodGradient(op.axis)(x, products, g).astype(out.dtype)
            scale = above.without(sums) * Factors(divisors.below, divisors.above)
            if scale.times(gradient).type.broadcastable != out.type.broadcastable:
                return None
            return Fired(
                [scale.times(gradient)],
                "the gradient of a cumulative product takes one pass, and is right at zeros",
                [x],
            )
    return None


def _broadcast(factors: Factors, like: Variable) -> Variable:
    product = factors.times(pt.ones((1,) * like.ndim, like.dtype))
    fits = product.type.broadcastable == like.type.broadcastable
    return product if fits else pt.second(like, product)


@rule("cumulative", tracks=[CumOp], stages=[Stage.CANONICAL])
def cumsum_kernel(node: Apply, context: Context) -> Outcome:
    """cumsum(x) -> `RunningSum`, whose loop runs at memory speed on any axis"""
    [x], op = node.inputs, running_sum_of(node)
    if node.op.mode != "add" or not context.is_native:
        return None
    if op is None:
        return Declined(f"there is no kernel for {x.dtype}", "cast to int64 or a float", [x])
    return Fired([op(x)], "a cumulative sum runs in a faster loop", [x])


RULES = [
    comparison_product,
    sort_keys,
    staircase_product,
    stratified_product,
    interval_product,
    masked_logsumexp,
    decay_product,
    toeplitz_product,
    sums_by_lag,
    flipped_cumsum,
    cancel_flips,
    cumprod_gradient,
    cumsum_kernel,
]
