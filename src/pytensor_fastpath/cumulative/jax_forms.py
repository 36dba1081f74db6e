"""The cumulative Ops in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.cumulative.ops import CumprodGradient, cumprod_gradient_at_zeros


@jax_funcify.register(CumprodGradient)
def _cumprod_gradient(op: CumprodGradient, **kwargs: Any) -> Callable[..., Any]:
    def cumprod_gradient(x: Any, products: Any, g: Any) -> Any:
        x, g = jnp.asarray(x), jnp.asarray(g)
        quotients = jax.lax.cumsum(products * g, op.axis, reverse=True) / jnp.where(x == 0, 1, x)

        def mended() -> Any:
            return jnp.where(x == 0, cumprod_gradient_at_zeros(x, g, op.axis, jnp), quotients)

        return jax.lax.cond((x == 0).any(), mended, lambda: quotients)

    return cumprod_gradient
