"""JAX arrays have no strides, so the guard is its stock Op there."""

from collections.abc import Callable
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.rewrites.strides.ops import StrideGuard


@jax_funcify.register(StrideGuard)
def _stride_guard(op: StrideGuard, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    return jax_funcify(op.stock, node=op.stock_node(node), **kwargs)
