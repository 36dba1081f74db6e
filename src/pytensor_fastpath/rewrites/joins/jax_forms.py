"""The join Ops in JAX, by sorting."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.ops.relations.levels import first_matches
from pytensor_fastpath.rewrites.joins.ops import EqualPairs, FirstMatches, sorted_matches


@jax_funcify.register(FirstMatches)
def _first_matches(op: FirstMatches, **kwargs: Any) -> Callable[..., Any]:
    def both_sides(a: Any, b: Any) -> Any:
        matches = first_matches(jnp, jnp.concatenate([a, b]), jnp.asarray(b)).astype(int)
        return matches[: len(a)], matches[len(a) :]

    return both_sides


@jax_funcify.register(EqualPairs)
def _equal_pairs(op: EqualPairs, **kwargs: Any) -> Callable[..., Any]:
    if (size := op.size) is None:
        raise NotImplementedError(
            "JAX cannot return a length that depends on the data: call equal_pairs(a, b, size=...)"
        )

    def equal_pairs(a: Any, b: Any) -> Any:
        if len(a) == 0 or len(b) == 0:
            return jnp.zeros(size, int), jnp.zeros(size, int)
        order, starts, counts = sorted_matches(jnp, jnp.asarray(a), jnp.asarray(b))
        ends, places = counts.astype(int).cumsum(), jnp.arange(size)
        rows = jnp.searchsorted(ends, places, side="right")
        columns = order[(starts + counts - ends)[rows] + places]
        return tuple(jnp.where(places < ends[-1], x, 0).astype(int) for x in (rows, columns))

    return equal_pairs
