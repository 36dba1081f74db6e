"""The cumulative Ops in JAX."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.dtypes import wide_dtype
from pytensor_fastpath.rewrites.cumulative.kernels import UNEQUAL_STEPS
from pytensor_fastpath.rewrites.cumulative.ops import (
    Convolution,
    CumprodGradient,
    LinearRecurrence,
    RunningMax,
    cumprod_gradient_at_zeros,
)


@jax_funcify.register(CumprodGradient)
def _cumprod_gradient(op: CumprodGradient, **kwargs: Any) -> Callable[..., Any]:
    def cumprod_gradient(x: Any, products: Any, g: Any) -> Any:
        x, g = jnp.asarray(x), jnp.asarray(g)
        quotients = jax.lax.cumsum(products * g, op.axis, reverse=True) / jnp.where(x == 0, 1, x)

        def mended() -> Any:
            return jnp.where(x == 0, cumprod_gradient_at_zeros(x, g, op.axis, jnp), quotients)

        return jax.lax.cond((x == 0).any(), mended, lambda: quotients)

    return cumprod_gradient


@jax_funcify.register(LinearRecurrence)
def _recurrence(op: LinearRecurrence, **kwargs: Any) -> Callable[..., Any]:
    def step(total: Any, given: Any) -> Any:
        term, decay = given
        total = jnp.where(decay != 0, total, 0) * decay + term
        return total, total

    def recurrence(x: Any, decays: Any) -> Any:
        if x.shape[op.axis] != len(decays):
            raise ValueError(UNEQUAL_STEPS)
        wide = jax.dtypes.canonicalize_dtype(wide_dtype(str(x.dtype)))
        terms = jnp.moveaxis(jnp.asarray(x, wide), op.axis, 0)
        links = jnp.roll(jnp.asarray(decays, wide).at[:1].set(0), -op.reverse)
        start = jnp.zeros(terms.shape[1:], wide)
        _, totals = jax.lax.scan(step, start, (terms, links), reverse=op.reverse)
        return jnp.moveaxis(totals, 0, op.axis).astype(x.dtype)

    return recurrence


@jax_funcify.register(RunningMax)
def _running_max(op: RunningMax, **kwargs: Any) -> Callable[..., Any]:
    def step(largest: Any, given: Any) -> Any:
        value, continues = given
        largest = jnp.where(continues, jnp.maximum(largest, value), value)
        return largest, largest

    def running_max(x: Any, continues: Any) -> Any:
        x = jax.lax.stop_gradient(jnp.asarray(x))
        return jax.lax.scan(step, jnp.array(-jnp.inf, x.dtype), (x, jnp.asarray(continues)))[1]

    return running_max


def _windows(x: Any, starts: Any, length: int) -> Any:
    """Along the first axis, with zeros beyond its ends."""
    before, after = max(-starts.min(), 0), max(starts.max() + length - len(x), 0)
    x = jnp.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1))
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(x, start, length))(starts + before)


@jax_funcify.register(Convolution)
def _convolution(op: Convolution, **kwargs: Any) -> Callable[..., Any]:
    block = max(isqrt(op.length), 1)
    starts = np.arange(0, op.length, block)

    def convolution(x: Any, weights: Any) -> Any:
        """Each block of rows is the same small matrix times a window of x: XLA's own is slow."""
        width = len(weights) + block - 1
        matrix = _windows(jnp.asarray(weights)[::-1], -np.arange(block), width)
        x = jnp.moveaxis(jnp.asarray(x), op.axis, 0)
        windows = _windows(x, starts - op.first - len(weights) + 1, width)
        rows = jnp.einsum("pw,bw...->bp...", matrix, windows)
        rows = rows.reshape(len(starts) * block, *x.shape[1:])
        return jnp.moveaxis(rows[: op.length], 0, op.axis)

    return convolution
