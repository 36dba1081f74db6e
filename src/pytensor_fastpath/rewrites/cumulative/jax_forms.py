"""The cumulative Ops in JAX."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.dtypes import wide_dtype
from pytensor_fastpath.ops import devices
from pytensor_fastpath.ops.jax_forms import at_full_precision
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

        def with_zeros() -> Any:
            return jnp.where(x == 0, cumprod_gradient_at_zeros(x, g, op.axis, jnp), quotients)

        return jax.lax.cond((x == 0).any(), with_zeros, lambda: quotients)

    return cumprod_gradient


def _prefix_scan(combine: Callable[..., Any], links: Any, terms: Any, reverse: bool = False) -> Any:
    """Scans (link, term) pairs. A GPU takes a tree, as each step of a loop would be a launch."""
    if devices.is_gpu():
        return jax.lax.associative_scan(combine, (links, terms), reverse)[1]

    def step(total: Any, pair: Any) -> Any:
        total = combine((pair[0], total), pair)[1]
        return total, total

    start = jnp.zeros(terms.shape[1:], terms.dtype)
    return jax.lax.scan(step, start, (links, terms), reverse=reverse)[1]


@jax_funcify.register(LinearRecurrence)
def _recurrence(op: LinearRecurrence, **kwargs: Any) -> Callable[..., Any]:
    def combine(before: Any, after: Any) -> Any:
        decay, term = after
        link, total = (jnp.where(decay != 0, x, 0) * decay for x in before)
        return link, total + term

    def recurrence(x: Any, decays: Any) -> Any:
        if x.shape[op.axis] != len(decays):
            raise ValueError(UNEQUAL_STEPS)
        wide = jax.dtypes.canonicalize_dtype(wide_dtype(str(x.dtype)))
        terms = jnp.moveaxis(jnp.asarray(x, wide), op.axis, 0)
        links = jnp.roll(jnp.asarray(decays, wide).at[:1].set(0), -op.reverse)
        links = jnp.expand_dims(links, range(1, terms.ndim))
        totals = _prefix_scan(combine, links, terms, op.reverse)
        return jnp.moveaxis(totals, 0, op.axis).astype(x.dtype)

    return recurrence


@jax_funcify.register(RunningMax)
def _running_max(op: RunningMax, **kwargs: Any) -> Callable[..., Any]:
    def combine(before: Any, after: Any) -> Any:
        continues, value = after
        return before[0] & continues, jnp.where(continues, jnp.maximum(before[1], value), value)

    def running_max(x: Any, continues: Any) -> Any:
        links = jnp.asarray(continues, bool).at[:1].set(False)
        return _prefix_scan(combine, links, jax.lax.stop_gradient(jnp.asarray(x)))

    return running_max


def _windows(x: Any, starts: Any, length: int) -> Any:
    """The slices `x[start : start + length]`, with zeros beyond the ends of `x`."""
    before, after = max(-starts.min(), 0), max(starts.max() + length - len(x), 0)
    x = jnp.pad(x, [(before, after)] + [(0, 0)] * (x.ndim - 1))
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(x, start, length))(starts + before)


@jax_funcify.register(Convolution)
def _convolution(op: Convolution, **kwargs: Any) -> Callable[..., Any]:
    block = max(isqrt(op.length), 1)
    starts = np.arange(0, op.length, block)

    def convolution(x: Any, weights: Any) -> Any:
        """XLA's convolution is slow, so each block of rows is one matrix times a window of x."""
        width = len(weights) + block - 1
        matrix = _windows(jnp.asarray(weights)[::-1], -np.arange(block), width)
        x = jnp.moveaxis(jnp.asarray(x), op.axis, 0)
        windows = _windows(x, starts - op.first - len(weights) + 1, width)
        rows = jnp.einsum("pw,bw...->bp...", matrix, windows)
        rows = rows.reshape(len(starts) * block, *x.shape[1:])
        return jnp.moveaxis(rows[: op.length], 0, op.axis)

    return at_full_precision(convolution)
