"""The relation Ops in JAX, which knows the keys' lengths as it traces."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.ops.labels import jax_forms as labels  # a module: it may be mid-import
from pytensor_fastpath.ops.relations import costs, levels
from pytensor_fastpath.ops.relations.ops import (
    RelationCount,
    RelationProduct,
    SortIntoChains,
    check_lengths,
)


def _mask_if_small(comparison: str, keys: Sequence[Any]) -> Any:
    """The boolean matrix, if comparing all pairs is faster than sorting the keys."""
    a, b, *second = map(jnp.asarray, keys)
    if len(a) * len(b) > costs.JAX_SEARCH * (len(a) + len(b)):
        return None
    mask = getattr(operator, comparison)(a[:, None], b)
    return mask & (second[0][:, None] == second[1]) if second else mask


def _by_levels(comparison: str, keys: Sequence[Any], x: Any, axis: int) -> Any:
    rows, columns = levels.levels(jnp, comparison, list(map(jnp.asarray, keys)))
    size = min(len(rows), len(columns)) + 1

    def apply(x: Any, copies: int) -> Any:
        by_level = labels.add_by_label(x, columns, size, copies)
        return labels.take_by_label(levels.running_totals(jnp, comparison, by_level), rows, copies)

    return labels.accurately(apply, x, axis, max(len(rows), len(columns)), size)


@jax_funcify.register(RelationProduct)
def _relation_product(op: RelationProduct, **kwargs: Any) -> Callable[..., Any]:
    def relation_product(x: Any, *keys: Any) -> Any:
        check_lengths(keys, x.shape[op.axis])
        if (mask := _mask_if_small(op.comparison, keys)) is None:
            return _by_levels(op.comparison, keys, x, op.axis)
        selected = jnp.where(mask, jnp.moveaxis(x, op.axis, -1)[..., None, :], 0)
        return jnp.moveaxis(selected.sum(-1, dtype=x.dtype), -1, op.axis)

    return relation_product


@jax_funcify.register(RelationCount)
def _relation_count(op: RelationCount, **kwargs: Any) -> Callable[..., Any]:
    def relation_count(*keys: Any) -> Any:
        check_lengths(keys, len(keys[1]))
        if (mask := _mask_if_small(op.comparison, keys)) is None:
            counts = _by_levels(op.comparison, keys, jnp.ones(len(keys[1]), int), 0)
        else:
            counts = mask.any(1) if op.dtype == "bool" else mask.sum(1)
        return counts.astype(jax.dtypes.canonicalize_dtype(op.dtype))

    return relation_count


@jax_funcify.register(SortIntoChains)
def _sort_into_chains(op: SortIntoChains, **kwargs: Any) -> Callable[..., Any]:
    def sort_into_chains(*keys: Any) -> Any:
        check_lengths(keys, len(keys[1]))
        sources, continues, targets = levels.chains(
            jnp, op.comparison, list(map(jnp.asarray, keys))
        )
        return sources.astype(int), continues, targets.astype(int)

    return sort_into_chains
