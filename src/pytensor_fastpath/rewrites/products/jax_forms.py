"""The sparse and boolean products in JAX."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.ops.labels import jax_forms as labels  # a module: it may be mid-import
from pytensor_fastpath.rewrites.products.ops import MaskDot, SparseDot


@jax_funcify.register(SparseDot)
def _sparse_dot(op: SparseDot, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    matrix = op.matrix(*(part.data for part in node.inputs[1:])).tocoo()
    weights = matrix.data if len(node.inputs) == 5 else None

    def sparse_dot(x: Any, *structure: Any) -> Any:
        labels.check_length(x, op.axis, matrix.shape[1])

        def apply(x: Any, copies: int) -> Any:
            entries = labels.scaled(labels.take_by_label(x, matrix.col, copies), weights)
            return labels.add_by_label(entries, matrix.row, matrix.shape[0], copies)

        return labels.accurately(apply, x, op.axis, matrix.nnz, max(matrix.shape))

    return sparse_dot


@jax_funcify.register(MaskDot)
def _mask_dot(op: MaskDot, **kwargs: Any) -> Callable[..., Any]:
    def mask_dot(x: Any, mask: Any) -> Any:
        labels.check_length(x, op.axis, mask.shape[1])
        return jnp.where(mask, x[..., None, :], 0).sum(-1)

    return mask_dot
