"""The running sum and full precision in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.compile.builders import OpFromGraph
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.ops.precision import FullPrecision
from pytensor_fastpath.ops.running_sum import RunningSum


def at_full_precision(form: Callable[..., Any]) -> Callable[..., Any]:
    """For every JAX form of ours that holds a matrix product: see `FullPrecision`."""

    def precise(*inputs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return form(*inputs)

    return precise


@jax_funcify.register(FullPrecision)
def _full_precision(op: FullPrecision, **kwargs: Any) -> Callable[..., Any]:
    return at_full_precision(jax_funcify.dispatch(OpFromGraph)(op, **kwargs))


@jax_funcify.register(RunningSum)
def _running_sum(op: RunningSum, **kwargs: Any) -> Callable[..., Any]:
    def running_sum(x: Any) -> Any:
        return jax.lax.cumsum(jnp.asarray(x), op.axis, reverse=op.reverse)

    return running_sum
