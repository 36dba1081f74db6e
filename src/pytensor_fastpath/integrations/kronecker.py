"""Gives the density of `KroneckerNormal`, and so of `gp.MarginalKron`, its gradient in closed form.

Stock differentiates the eigenvectors of each factor. That divides by differences of eigenvalues,
which for a smooth kernel are rounding errors.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import mul
from types import ModuleType
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pytensor_fastpath import compat, switch
from pytensor_fastpath.integrations.wrapping import require_parameters


def _transformed(x: Variable, matrices: Sequence[Variable]) -> Variable:
    """Multiplies each axis of `x` but the first by its matrix."""
    for matrix in matrices:
        x = pt.tensordot(x, matrix, [[1], [0]])
    return x


def _pullback(inputs: Sequence[Variable], _: Any, cotangents: Sequence[Variable]) -> list[Variable]:
    """With K the covariance and a = solve(K, residual), the gradient of K is (aa' - inv(K)) / 2."""
    residual, sigma, *factors = inputs
    values, vectors = zip(*map(pt.linalg.eigh, factors), strict=True)
    axes = range(len(factors) + 1)  # the first is for the observations
    spectra = [x.dimshuffle([0 if k == n else "x" for k in axes]) for n, x in enumerate(values, 1)]
    weights = cotangents[0].reshape([-1, *[1] * len(factors)])
    precisions = 1 / (reduce(mul, spectra) + sigma**2)
    grid = residual.reshape([weights.shape[0], *(x.shape[0] for x in values)])
    solved = _transformed(grid, vectors) * precisions  # in the basis of the eigenvectors
    weighted, total = weights * solved, weights.sum()
    gradients = [
        -_transformed(weighted, [x.T for x in vectors]).reshape(residual.shape),
        sigma * ((weighted * solved).sum() - total * precisions.sum()),
    ]
    for n, basis in enumerate(vectors, 1):
        scales = reduce(mul, spectra[: n - 1] + spectra[n:], 1)
        others = [k for k in axes if k != n]
        inner = pt.tensordot(weighted * scales, solved, [others, others])
        inner -= total * pt.diag((precisions * scales).sum(others))
        twice = basis @ inner @ basis.T
        gradients.append(pt.tril(twice) - pt.diag(twice.diagonal()) / 2)  # as `eigh` reads it
    return [
        pt.specify_shape(g, x.type.shape).astype(x.dtype)
        for g, x in zip(gradients, inputs, strict=True)
    ]


def _log_density(
    stock: Callable[..., Variable], op: Any, values: Any, *parameters: Variable, **options: Any
) -> Variable:
    [value], (generator, size, mean, sigma, *factors) = values, parameters
    is_plain = mean.ndim <= value.ndim and sigma.ndim == 0 and all(x.ndim == 2 for x in factors)
    if not (switch.is_enabled() and is_plain):
        return stock(op, values, *parameters, **options)
    args = [x if x.dtype.startswith("float") else 1.0 * x for x in (value - mean, sigma, *factors)]
    residual, *rest = inputs = [x.type() for x in args]
    density = stock(op, [residual], generator, size, pt.zeros((), residual.dtype), *rest, **options)
    return compat.with_pullback(inputs, [density], _pullback)(*args)


def register(multivariate: ModuleType) -> None:
    rv_class, densities = multivariate.KroneckerNormalRV, multivariate._logprob
    require_parameters(multivariate.KroneckerNormal.logp, "value rng size mu sigma covs")
    densities.register(rv_class, partial(_log_density, densities.dispatch(rv_class)))
