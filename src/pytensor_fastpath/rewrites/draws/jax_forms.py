"""The Ops of this family in JAX."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from pytensor.link.jax.dispatch.basic import jax_funcify

from pytensor_fastpath.rewrites.draws.ops import CovarianceRoot


@jax_funcify.register(CovarianceRoot)
def _covariance_root(op: CovarianceRoot, **kwargs: Any) -> Callable[..., Any]:
    def covariance_root(matrix: Any) -> Any:
        factor = jnp.linalg.cholesky(matrix, symmetrize_input=False)
        values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
        return jnp.where(jnp.isnan(factor).any(), vectors * jnp.sqrt(abs(values)), factor)

    return covariance_root
