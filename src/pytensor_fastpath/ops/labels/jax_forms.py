"""Gather and scatter-add in JAX. Samplers differentiate them, so gradients must be accurate."""

from collections.abc import Callable
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.compiler.library.axis_kernels import MISMATCH
from pytensor_fastpath.graphs.patterns import scalar_value
from pytensor_fastpath.ops import devices
from pytensor_fastpath.ops.labels.collisions import copies_on_gpu
from pytensor_fastpath.ops.labels.ops import BAD_LABEL, Gather, ScatterAdd, WrapLabels

# Without float64, a scatter adds into several copies of its result, each of about this many terms.
_BLOCK = 256


def _static_size(op: Gather | ScatterAdd, node: Apply, size: Any) -> int:
    static_size = scalar_value(node.inputs[2]) if op.size is None else op.size
    if static_size is None and isinstance(size, jax.core.Tracer):
        raise NotImplementedError("JAX needs the number of categories at compile time")
    return int(size if static_size is None else static_size)


def check_length(x: Any, axis: int, expected: int) -> None:
    if x.shape[axis] != expected:
        raise ValueError(f"{MISMATCH}: {x.shape[axis]}, not {expected}")


def _column(values: Any, like: Any) -> Any:
    return values.reshape(values.shape + (1,) * (like.ndim - 1))


def accurately(apply: Callable[[Any, int], Any], x: Any, axis: int, n: int, k: int) -> Any:
    """Runs `apply(x, copies)` along the first axis. The sums are spread over copies of the result,
    where a GPU's adds would collide or float32 would lose its digits."""
    x = jnp.moveaxis(jnp.asarray(x), axis, 0)
    copies = copies_on_gpu(n, k, k * prod(x.shape[1:])) if devices.is_gpu() else 1
    if x.dtype != jnp.float32:
        result = apply(x, copies)
    elif jax.config.jax_enable_x64:
        result = apply(x.astype(jnp.float64), copies).astype(jnp.float32)
    else:
        result = apply(x, max(copies, min(n // _BLOCK, 4 * n // (k + 1))))
    return jnp.moveaxis(result, 0, axis)


def _slots(labels: Any, k: int, copies: int) -> Any:
    """Indices into `copies` runs of k + 1 slots. The last slot of each takes invalid labels."""
    numpy = np if isinstance(labels, np.ndarray) else jnp  # XLA folds constants slowly
    labels = labels.astype(jax.dtypes.canonicalize_dtype(np.int64))
    slots = numpy.where((labels >= 0) & (labels < k), labels, k)
    if copies > 1:
        slots = slots + (k + 1) * (numpy.arange(len(labels)) % copies)
    return slots.astype(np.int32) if copies * (k + 1) < 2**31 else slots


def take_by_label(x: Any, labels: Any, copies: int) -> Any:
    k = len(x)
    if copies == 1:
        return x.at[_slots(labels, k, 1)].get(mode="fill", fill_value=0)
    padded = jnp.concatenate([x, jnp.zeros((1, *x.shape[1:]), x.dtype)])
    tiled = jnp.tile(padded, (copies,) + (1,) * (x.ndim - 1))
    return tiled.at[_slots(labels, k, copies)].get(mode="promise_in_bounds")


def add_by_label(x: Any, labels: Any, k: int, copies: int) -> Any:
    slots = _slots(labels, k, copies)
    if copies == 1:
        return jnp.zeros((k, *x.shape[1:]), x.dtype).at[slots].add(x, mode="drop")
    sums = jnp.zeros((copies * (k + 1), *x.shape[1:]), x.dtype).at[slots].add(x)
    return sums.reshape(copies, k + 1, *x.shape[1:]).sum(0, dtype=x.dtype)[:k]


def _nan_if_invalid(slots: Any, k: int, dtype: Any) -> Any:
    """NaN if a label is invalid, else 0. It is multiplied in, so that the gradient is NaN too."""
    return jnp.where((slots == k).any(), jnp.nan, 0).astype(dtype)


def _take_or_nan(x: Any, labels: Any, copies: int) -> Any:
    slots = _slots(labels, len(x), 1)
    spare = x.sum(0, keepdims=True) * _nan_if_invalid(slots, len(x), x.dtype)
    return take_by_label(jnp.concatenate([x, spare]), slots, copies)


def _add_or_nan(x: Any, labels: Any, k: int, copies: int) -> Any:
    slots = _slots(labels, k, 1)
    sums = add_by_label(x, slots, k + 1, copies)
    return sums[:k] + sums[k] * _nan_if_invalid(slots, k, x.dtype)


def _may_be_invalid(labels: Any, k: int) -> bool:
    return not isinstance(labels, np.ndarray) or bool((_slots(labels, k, 1) == k).any())


def _layers(labels: Any, weights: Any) -> list[tuple[Any, Any]]:
    if labels.ndim == 1:
        return [(labels, weights)]
    return [
        (labels[:, n], None if weights is None else weights[:, n]) for n in range(labels.shape[1])
    ]


def scaled(x: Any, weights: Any) -> Any:
    return x if weights is None else x * _column(weights, x)


@jax_funcify.register(WrapLabels)
def _wrap_labels(op: WrapLabels, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    def wrap_labels(labels: Any, size: Any) -> Any:
        from_end = jnp.asarray(labels) < 0  # before the cast, which makes a huge uint64 negative
        labels = jnp.asarray(labels).astype(jax.dtypes.canonicalize_dtype(np.int64))
        if op.clamps and labels.size and scalar_value(node.inputs[1]) == 0:
            raise IndexError(BAD_LABEL)  # there is nothing to clamp to
        wrapped = jnp.where(from_end, labels + size, labels)
        return jnp.clip(wrapped, 0, size - 1) if op.clamps else wrapped

    return wrap_labels


@jax_funcify.register(Gather)
def _gather(op: Gather, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    def gather(x: Any, labels: Any, size: Any, weights: Any = None) -> Any:
        is_traced = op.size is None and isinstance(size, jax.core.Tracer)
        k = x.shape[op.axis] if is_traced else _static_size(op, node, size)
        check_length(x, op.axis, k)
        if op.strict and k == 0 and len(labels):
            raise IndexError(BAD_LABEL)

        def apply(x: Any, copies: int) -> Any:
            if op.strict and _may_be_invalid(labels, k):
                return _take_or_nan(x, labels, copies)
            if k == 0:
                return jnp.zeros((len(labels), *x.shape[1:]), x.dtype)
            first, *rest = (
                scaled(take_by_label(x, i, copies), w) for i, w in _layers(labels, weights)
            )
            return sum(rest, first)

        return accurately(apply, x, op.axis, len(labels), k)

    return gather


@jax_funcify.register(ScatterAdd)
def _scatter_add(op: ScatterAdd, node: Apply, **kwargs: Any) -> Callable[..., Any]:
    def scatter_add(x: Any, labels: Any, size: Any, weights: Any = None) -> Any:
        k = _static_size(op, node, size)
        check_length(x, op.axis, len(labels))

        def apply(x: Any, copies: int) -> Any:
            if op.strict and _may_be_invalid(labels, k):
                return _add_or_nan(x, labels, k, copies)
            first, *rest = (
                add_by_label(scaled(x, w), i, k, copies) for i, w in _layers(labels, weights)
            )
            return sum(rest, first)

        return accurately(apply, x, op.axis, len(labels), k)

    return scatter_add
