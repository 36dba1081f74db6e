"""Products with a matrix that is mostly zeros become gathers, scatters and sparse loops."""

from math import prod

import numpy as np
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.rewriting.basic import topo_unconditional_constant_folding
from pytensor.tensor.type import TensorType

from pytensor_fastpath.linear.one_hot import as_one_hot
from pytensor_fastpath.linear.spellings import PRODUCT_OPS, rewrite_product
from pytensor_fastpath.primitives.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.products import costs
from pytensor_fastpath.products.batched import as_reshaped_one_hot, batched_gather, batched_scatter
from pytensor_fastpath.products.constant import as_sparse_constant
from pytensor_fastpath.products.kronecker import as_row_kronecker
from pytensor_fastpath.products.mutable import as_mask
from pytensor_fastpath.rewriting.patterns import scalar_op_of, static_bytes, unshuffled
from pytensor_fastpath.rewriting.remarks import Fired, Outcome
from pytensor_fastpath.rewriting.rule import AROUND_FOLDING, Context, Stage, rule


@rule("products", tracks=PRODUCT_OPS, stages=AROUND_FOLDING)
def one_hot_product(node: Apply, context: Context) -> Outcome:
    """eye(k)[i] @ x -> x[i], and eye(k)[i].T @ x -> sums of x by label"""
    return rewrite_product(
        node, context, lambda x, use: as_one_hot(x, use) or as_reshaped_one_hot(x, use)
    )


@rule("products", tracks=[Blockwise, Sum], stages=AROUND_FOLDING)
def batched_one_hot_product(node: Apply, context: Context) -> Outcome:
    """eye(k)[i] @ x -> x[i] for labels of two or more axes, and its gradient"""
    if (found := batched_gather(node) or batched_scatter(node)) is None:
        return None
    result, one_hot, encoded = found
    return Fired([result], f"the array {one_hot.summary}", [encoded], static_bytes(encoded))


# Early too, since stock's own rule for selection matrices drops the check of x's length.
@rule("products", tracks=PRODUCT_OPS, stages=[Stage.BEFORE_FOLDING, Stage.CANONICAL])
def sparse_constant_product(node: Apply, context: Context) -> Outcome:
    """constant @ x -> gathers + sparse product + dense columns @ x + offsets . x"""
    return rewrite_product(node, context, as_sparse_constant)


@rule("products", tracks=[Dot], stages=[Stage.CANONICAL])
def fold_matrix(node: Apply, context: Context) -> Outcome:
    """Stock folds constants that are built up from `ones` too late for the other rules."""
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


@rule("products", tracks=[Gather, ScatterAdd], stages=[Stage.CANONICAL])
def identity_labels(node: Apply, context: Context) -> Outcome:
    """x[arange(len(x))] -> x"""
    x, labels, _, *weights = node.inputs
    length = x.type.shape[node.op.axis]
    if weights or not isinstance(labels, Constant) or length is None or length != node.op.size:
        return None
    is_identity = labels.data.shape == (length,) and (labels.data == np.arange(length)).all()
    return Fired([x]) if is_identity else None


RULES = [
    one_hot_product,
    batched_one_hot_product,
    sparse_constant_product,
    fold_matrix,
    kronecker_rows_product,
    mutable_product,
    identity_labels,
]
