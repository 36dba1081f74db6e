"""Products with a matrix that is mostly zeros become gathers, scatters and sparse loops."""

from pytensor.graph.basic import Apply
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.math import Sum

from pytensor_fastpath.linear.spellings import PRODUCT_OPS, rewrite_product
from pytensor_fastpath.patterns import static_bytes
from pytensor_fastpath.products.batched import as_reshaped_one_hot, batched_gather, batched_scatter
from pytensor_fastpath.products.constant import as_sparse_constant
from pytensor_fastpath.products.mutable import as_mask
from pytensor_fastpath.products.one_hot import as_one_hot
from pytensor_fastpath.remarks import Fired, Outcome
from pytensor_fastpath.rule import Context, Stage, rule

# Before `eye(k)` is folded, and again for what canonicalize brings to light.
_BEFORE_FOLDING = (Stage.MODEL, Stage.EARLY, Stage.LATE)


@rule("products", tracks=PRODUCT_OPS, stages=_BEFORE_FOLDING)
def one_hot_product(node: Apply, context: Context) -> Outcome:
    """eye(k)[i] @ x -> x[i], and eye(k)[i].T @ x -> sums of x by label"""
    return rewrite_product(
        node, context, lambda x, use: as_one_hot(x, use) or as_reshaped_one_hot(x, use)
    )


@rule("products", tracks=[Blockwise, Sum], stages=_BEFORE_FOLDING)
def batched_one_hot_product(node: Apply, context: Context) -> Outcome:
    """eye(k)[i] @ x -> x[i] for labels of two or more axes, and its gradient"""
    if (found := batched_gather(node) or batched_scatter(node)) is None:
        return None
    result, one_hot, encoded = found
    return Fired([result], one_hot.summary, [encoded], static_bytes(encoded))


# Early too, since stock's own rule for selection matrices drops the check of x's length.
@rule("products", tracks=PRODUCT_OPS, stages=[Stage.EARLY, Stage.LATE])
def sparse_constant_product(node: Apply, context: Context) -> Outcome:
    """constant @ x -> gathers + sparse product + dense columns @ x + offsets . x"""
    return rewrite_product(node, context, as_sparse_constant)


@rule("products", tracks=PRODUCT_OPS, stages=[Stage.LATE])
def mutable_product(node: Apply, context: Context) -> Outcome:
    """mask.astype(float) @ x -> sums of x where the mask holds"""
    return rewrite_product(node, context, as_mask)


RULES = [one_hot_product, batched_one_hot_product, sparse_constant_product, mutable_product]
