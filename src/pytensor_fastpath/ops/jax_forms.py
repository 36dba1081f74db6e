"""The Ops of this folder in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.fg import FunctionGraph
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.ops.precision import FullPrecision
from pytensor_fastpath.ops.rerun import RerunUnlessFinite, mended
from pytensor_fastpath.ops.running_sum import RunningSum


def at_full_precision(form: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps any JAX form of ours that holds a matrix product: see `FullPrecision`."""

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


@jax_funcify.register(RerunUnlessFinite)
def _rerun(op: RerunUnlessFinite, **kwargs: Any) -> Callable[..., Any]:
    safe = jax_funcify(FunctionGraph(*op.safe.graph(), clone=False))

    def rerun(fast: Any, *operands: Any) -> Any:
        def again() -> Any:
            return mended(jnp, fast, safe(*operands)[0].astype(fast.dtype))

        return jax.lax.cond(jnp.isfinite(fast).all(), lambda: fast, again)

    return rerun
