"""Products with a matrix that is mostly zeros become gathers, scatters and sparse loops."""

from math import prod

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph, Output
from pytensor.tensor.basic import AllocDiag
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import All, Dot, Sum
from pytensor.tensor.rewriting.basic import topo_unconditional_constant_folding
from pytensor.tensor.subtensor import AdvancedSubtensor
from pytensor.tensor.type import TensorType

from pytensor_fastpath import compat
from pytensor_fastpath.blocks import is_arange
from pytensor_fastpath.graphs.patterns import scalar_op_of, static_bytes, unshuffled
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.rewrites.analysis.one_hot import as_one_hot
from pytensor_fastpath.rewrites.analysis.spellings import PRODUCT_OPS, rewrite_product
from pytensor_fastpath.rewrites.framework.gradients import gradients_of
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import AROUND_FOLDING, Context, Stage, rule
from pytensor_fastpath.rewrites.products import costs
from pytensor_fastpath.rewrites.products.batched import (
    as_reshaped_one_hot,
    batched_gather,
    batched_scatter,
)
from pytensor_fastpath.rewrites.products.collisions import spread_collisions
from pytensor_fastpath.rewrites.products.constant import as_sparse_constant
from pytensor_fastpath.rewrites.products.filled import entries_of_outer_product, is_diagonal
from pytensor_fastpath.rewrites.products.kronecker import as_row_kronecker
from pytensor_fastpath.rewrites.products.mutable import as_mask
from pytensor_fastpath.rewrites.products.selection import selected_product
from pytensor_fastpath.rewrites.products.sparse_types import sparse_matrix_product
from pytensor_fastpath.rewrites.products.sums import as_sparse_sum
from pytensor_fastpath.rewrites.products.tables import all_nonnegative, table_product, table_sum


@rule("products", tracks=PRODUCT_OPS, stages=AROUND_FOLDING)
def one_hot_product(node: Apply, context: Context) -> Outcome:
    """eye(k)[i] @ x -> x[i], and eye(k)[i].T @ x -> sums of x by label"""
    return rewrite_product(
        node, context, lambda x, use: as_one_hot(x, use) or as_reshaped_one_hot(x, use)
    )


@rule("products", tracks=[Blockwise, Sum], stages=AROUND_FOLDING)
def batched_one_hot_product(node: Apply, context: Context) -> Outcome:
    """eye(k)[i] @ x -> x[i] for labels of two or more axes, and its gradient"""
    if (rewritten := batched_gather(node) or batched_scatter(node)) is None:
        return None
    result, one_hot, encoded = rewritten
    return Fired([result], f"the array {one_hot.summary}", [encoded], static_bytes(encoded))


# It also runs before folding, since stock's rule for selection matrices drops x's length check.
@rule("products", tracks=PRODUCT_OPS, stages=[Stage.BEFORE_FOLDING, Stage.CANONICAL])
def sparse_constant_product(node: Apply, context: Context) -> Outcome:
    """constant @ x -> gathers + sparse product + dense columns @ x + offsets . x"""
    return rewrite_product(node, context, as_sparse_constant)


@rule("products", tracks=PRODUCT_OPS, stages=AROUND_FOLDING)
def sparse_sum_product(node: Apply, context: Context) -> Outcome:
    """(D - a * W) @ x -> D @ x - a * (W @ x), if each is sparse, one-hot or filled in by index"""
    return rewrite_product(node, context, as_sparse_sum)


@rule("products", tracks=[AdvancedSubtensor, AllocDiag], stages=[Stage.CANONICAL])
def outer_product_entries(node: Apply, context: Context) -> Outcome:
    """outer(u, v)[i, j] -> u[i] * v[j]: the gradient of the values that are filled in"""
    if isinstance(node.op, AdvancedSubtensor):
        reads = [(node, node.inputs[0], compat.indices_of(node))]
    else:
        gradients = gradients_of(node, context) if is_diagonal(node.outputs[0]) else []
        reads = [(gradient, gradient.inputs[-1], []) for gradient in gradients]
    for read, grid, index in reads:
        if (result := entries_of_outer_product(grid, index)) is not None:
            message = "only the entries that are read are computed"
            return Fired([result], message, [grid], static_bytes(grid), replaces=read.outputs)
    return None


@rule("products", tracks=[Sum, Dot] if compat.OUTER_IS_A_DOT else [Sum], stages=[Stage.CANONICAL])
def sparse_table_sum(node: Apply, context: Context) -> Outcome:
    """(y * log(mu) - mu).sum() -> a sum where y is not zero - a @ E @ b, if mu = E * outer(a, b)"""
    rewrite = table_sum if isinstance(node.op, Sum) else table_product
    if (result := rewrite(node, context)) is None:
        return None
    message = "the table is mostly zeros, whose terms add up to a matrix product"
    return Fired([result], message, node.inputs, max(static_bytes(x) or 0 for x in node.inputs))


@rule("products", tracks=[All], stages=[Stage.CANONICAL])
def outer_product_signs(node: Apply, context: Context) -> Outcome:
    """(E * outer(a, b) >= 0).all() -> the same of a few entries: PyMC's check of such a rate"""
    result = all_nonnegative(node)
    return None if result is None else Fired([result])


@rule("products", tracks=[Dot], stages=[Stage.CANONICAL])
def broadcast_outer_product(node: Apply, context: Context) -> Outcome:
    """E * dot(a[:, None], b[None]) -> E * (a[:, None] * b[None]), as PyTensor 3 spells it"""
    (a, b), [out] = node.inputs, node.outputs
    if not compat.OUTER_IS_A_DOT or out.ndim != 2 or (a.type.shape[1], b.type.shape[0]) != (1, 1):
        return None
    # BLAS's rank-one update is better for the matrix itself, or its sum with another.
    readers = (getattr(client.op, "scalar_op", client.op) for client in context.clients(out))
    return None if any(isinstance(x, ps.Add | ps.Sub | Output) for x in readers) else Fired([a * b])


@rule("products", tracks=[Dot], stages=[Stage.CANONICAL])
def fold_matrix(node: Apply, context: Context) -> Outcome:
    """Folds a constant matrix built from `ones`, which stock folds too late for these rules."""
    for matrix, axes in map(unshuffled, node.inputs):
        if len(axes) != 2 or scalar_op_of(matrix) is None or not context.will_fold(matrix):
            continue
        folded = FunctionGraph(outputs=[matrix], clone=True)
        arrays = (x for x in folded.variables if isinstance(x.type, TensorType))
        if all(
            None not in x.type.shape and prod(x.type.shape) < costs.NEVER_FOLDED for x in arrays
        ):
            topo_unconditional_constant_folding.rewrite(folded)
            if isinstance(folded.outputs[0], Constant):
                return Fired(folded.outputs, replaces=[matrix])
    return None


@rule("products", tracks=PRODUCT_OPS, stages=[Stage.CANONICAL])
def kronecker_rows_product(node: Apply, context: Context) -> Outcome:
    """(a[:, :, None] * b[:, None]).reshape(n, -1) @ x -> ((a @ x.reshape(p, q)) * b).sum(1)"""
    return rewrite_product(node, context, as_row_kronecker)


@rule("products", tracks=PRODUCT_OPS, stages=[Stage.CANONICAL])
def mutable_product(node: Apply, context: Context) -> Outcome:
    """mask.astype(float) @ x -> sums of x where the mask holds"""
    return rewrite_product(node, context, as_mask)


# It waits for the likelihood rules, which may first replace the rows with fewer.
@rule("products", tracks=PRODUCT_OPS, stages=[Stage.BEFORE_BLAS])
def selected_columns_product(node: Apply, context: Context) -> Outcome:
    """X @ (used * b) -> a sum of the columns in use, and used * (X.T @ r) -> their products"""
    return selected_product(node, context)


@rule("products", tracks=[Gather, ScatterAdd], stages=[Stage.CANONICAL])
def identity_labels(node: Apply, context: Context) -> Outcome:
    """x[arange(len(x))] -> x"""
    x, labels, _, *weights = node.inputs
    length = x.type.shape[node.op.axis]
    if weights or not isinstance(labels, Constant) or length is None or length != node.op.size:
        return None
    is_identity = labels.ndim == 1 and is_arange(labels.data, length)
    return Fired([x]) if is_identity else None


RULES = [
    one_hot_product,
    batched_one_hot_product,
    sparse_constant_product,
    sparse_sum_product,
    outer_product_entries,
    sparse_table_sum,
    outer_product_signs,
    broadcast_outer_product,
    fold_matrix,
    kronecker_rows_product,
    mutable_product,
    selected_columns_product,
    identity_labels,
    sparse_matrix_product,
    spread_collisions,
]
