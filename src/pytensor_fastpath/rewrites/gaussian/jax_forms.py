"""The JAX forms of the Gaussian Ops. A name that starts with `d_` holds a cotangent."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from pytensor.graph.basic import Apply
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.ops.jax_forms import at_full_precision
from pytensor_fastpath.rewrites.gaussian.ops import (
    Factorise,
    FactoriseToeplitz,
    FactorPullback,
    SumByLabel,
    ToeplitzPullback,
    TriangularSolve,
)
from pytensor_fastpath.rewrites.gaussian.sparse_ops import FactoriseSparse, SelectedInverse

Form = Callable[..., Any]


@jax_funcify.register(Factorise)
def _factorise(op: Factorise, node: Apply, **kwargs: Any) -> Form:
    def factorise(source: Any, *labels: Any) -> Any:
        if labels:
            source = jnp.asarray(source).at[labels[0]].get(mode="promise_in_bounds")
        return lax.linalg.cholesky(source, symmetrize_input=False).T

    return factorise


@jax_funcify.register(TriangularSolve)
def _triangular_solve(op: TriangularSolve, node: Apply, **kwargs: Any) -> Form:
    side = "N" if op.is_transposed else "T"
    return lambda upper, rows: solve_triangular(upper, rows.T, side).T


@jax_funcify.register(FactorPullback)
def _factor_pullback(op: FactorPullback, node: Apply, **kwargs: Any) -> Form:
    def pullback(upper: Any, diagonal: Any, left: Any, right: Any, *dense: Any) -> Any:
        inner = jnp.diag(diagonal * upper.diagonal()) + (upper @ left.T) @ right
        for matrix in dense:
            inner += upper @ jnp.triu(matrix).T
        inner = jnp.where(jnp.tri(len(upper), dtype=bool), inner, inner.T)
        half = lax.linalg.triangular_solve(upper.T, inner, lower=True)
        symmetric = lax.linalg.triangular_solve(
            upper.T, half, left_side=True, lower=True, transpose_a=True
        )
        return (jnp.triu(symmetric + symmetric.T) - jnp.diag(symmetric.diagonal())) / 2

    return at_full_precision(pullback)


@jax_funcify.register(SumByLabel)
def _sum_by_label(op: SumByLabel, node: Apply, **kwargs: Any) -> Form:
    def sum_by_label(matrix: Any, labels: Any, size: Any) -> Any:
        return (
            jnp.zeros(node.outputs[0].type.shape).at[labels].add(matrix, mode="promise_in_bounds")
        )

    return sum_by_label


@jax_funcify.register(FactoriseSparse)
@jax_funcify.register(SelectedInverse)
def _on_pattern(op: Any, node: Apply, **kwargs: Any) -> Form:
    """Uses dense matrices, since JAX meets these Ops only in a graph rewritten for another mode."""

    def on_pattern(entries: Any, starts: Any, rows: Any) -> Any:
        columns = jnp.searchsorted(starts, jnp.arange(len(rows)), side="right") - 1
        lower = jnp.zeros((len(starts) - 1,) * 2).at[rows, columns].set(entries)
        if isinstance(op, SelectedInverse):
            return cho_solve((lower, True), jnp.eye(len(lower)))[rows, columns]
        return lax.linalg.cholesky(lower, symmetrize_input=False)[rows, columns]

    return on_pattern


def _shifted(x: Any, by: int) -> Any:
    """Shifts `x` one place to the right (1) or the left (-1), and fills the gap with a zero."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(by, -by, 0)])


@jax_funcify.register(FactoriseToeplitz)
def _factorise_toeplitz(op: FactoriseToeplitz, node: Apply, **kwargs: Any) -> Form:
    def factorise(column: Any) -> Any:
        places = jnp.arange(len(column))

        def step(state: Any, j: Any) -> Any:
            previous, generator = state
            rho = generator[j] / previous[j - 1]
            cosine = jnp.sqrt((1 - rho) * (1 + rho))
            moved = _shifted(previous, 1)
            row = jnp.where(places == j, moved * cosine, (moved - rho * generator) / cosine)
            generator = jnp.where(places > j, cosine * generator - rho * row, 0)
            return (row, generator), (row, rho)

        top = column / jnp.sqrt(column[0])
        _, (rows, rhos) = lax.scan(step, (top, jnp.where(places > 0, top, 0)), places[1:])
        is_definite = (column[0] > 0) & (abs(rhos) < 1).all()
        upper = jnp.where(is_definite, jnp.concatenate([top[None], rows]), jnp.nan)
        return upper, jnp.pad(rhos, (1, 0))

    return factorise


@jax_funcify.register(ToeplitzPullback)
def _toeplitz_pullback(op: ToeplitzPullback, node: Apply, **kwargs: Any) -> Form:
    def pullback(upper: Any, rhos: Any, diagonal: Any, left: Any, right: Any, *dense: Any) -> Any:
        places = jnp.arange(len(upper))
        upper, rhos, diagonal, left, right = map(jnp.asarray, (upper, rhos, diagonal, left, right))

        def cotangent(j: Any) -> Any:
            row = (right[:, j, None] * left).sum(0) + sum(jnp.asarray(x)[j] for x in dense)
            return jnp.where(places >= j, row, 0) + jnp.where(places == j, diagonal[j], 0)

        def step(state: Any, j: Any) -> Any:
            carried, generator, d_generator = state
            rho, row, d_row = rhos[j], upper[j], carried + cotangent(j)
            cosine = jnp.sqrt((1 - rho) * (1 + rho))
            d_angle = (d_row * generator + d_generator * row).sum()
            d_ratio = jnp.where(places == j, -d_angle / cosine**2 / upper[j - 1, j - 1], 0)
            d_previous = (d_row - rho * d_generator) / cosine
            return (
                _shifted(d_previous - d_ratio * rho, -1),
                (generator + rho * row) / cosine,
                cosine * d_generator - rho * d_previous + d_ratio,
            ), None

        zeros = jnp.zeros(len(upper))
        (carried, _, d_generator), _ = lax.scan(step, (zeros,) * 3, places[:0:-1])
        by_lag = (carried + cotangent(0) + d_generator) / upper[0, 0]
        return by_lag.at[0].set((by_lag[0] - by_lag[1:] @ upper[0, 1:] / upper[0, 0]) / 2)

    return at_full_precision(pullback)
