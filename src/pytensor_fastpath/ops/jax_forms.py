"""The running sum in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.ops.running_sum import RunningSum


@jax_funcify.register(RunningSum)
def _running_sum(op: RunningSum, **kwargs: Any) -> Callable[..., Any]:
    def running_sum(x: Any) -> Any:
        return jax.lax.cumsum(jnp.asarray(x), op.axis, reverse=op.reverse)

    return running_sum
