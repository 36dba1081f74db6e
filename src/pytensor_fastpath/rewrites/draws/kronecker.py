"""Draws from a normal whose covariance is a Kronecker product plus noise, as on a GP's grid."""

from functools import reduce
from math import prod

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Eye

from pytensor_fastpath.graphs.patterns import op_name, op_of, scalar_op_of, scalar_value, unshuffled

# Both costs are cubic. That of a small `eigh` has up to this many times the constant of Cholesky.
_EIGH_PER_CHOLESKY = 150
# With fewer rows, one Cholesky factor takes no longer than the calls for several small matrices.
_LEAST_ROWS = 128


def _factors_of(x: Variable) -> list[Variable]:
    if x.owner is None or op_name(x.owner.op) != "KroneckerProduct":
        return [x]
    return [factor for operand in x.owner.inputs for factor in _factors_of(operand)]


def _is_identity(x: Variable) -> bool:
    return type(op_of(x)) is Eye and scalar_value(x.owner.inputs[2]) == 0


def _multiple_of_identity(x: Variable) -> Variable | None:
    """The scalar `s`, if `x` is `s * eye(n)`."""
    if _is_identity(x):
        return pt.ones((), x.dtype)
    if isinstance(scalar_op_of(x), ps.Mul) and len(x.owner.inputs) == 2:
        for scale, matrix in (x.owner.inputs, x.owner.inputs[::-1]):
            if _is_identity(matrix) and scale.type.shape == (1, 1):
                return scale[0, 0]
    return None


def as_noisy_kronecker(cov: Variable) -> tuple[list[Variable], Variable] | None:
    """The factors and the variance of `kron(*factors) + variance * eye(n)`, if they save work."""
    if any(n != 1 for n in cov.type.shape[:-2]):
        return None
    cov, axes = unshuffled(cov) if cov.ndim > 2 else (cov, (0, 1))
    if cov.ndim != 2 or list(axes) != sorted(axes):
        return None
    readings = [(cov, pt.zeros((), cov.dtype))]
    terms = cov.owner.inputs if isinstance(scalar_op_of(cov), ps.Add) else []
    if len(terms) == 2 and terms[0].type.shape == terms[1].type.shape:
        readings = [(x, _multiple_of_identity(y)) for x, y in (terms, terms[::-1])]
    for product, variance in readings:
        factors = _factors_of(product)
        sides = [x.type.shape[0] for x in factors]
        is_square = all(x.type.shape == (n, n) for x, n in zip(factors, sides, strict=True))
        is_double = all(x.dtype == "float64" for x in factors)
        if variance is not None and is_square and is_double and None not in sides:
            is_cheaper = _EIGH_PER_CHOLESKY * sum(n**3 for n in sides) < prod(sides) ** 3
            return (factors, variance) if is_cheaper and prod(sides) >= _LEAST_ROWS else None
    return None


def correlated(noise: Variable, factors: list[Variable], variance: Variable) -> Variable:
    """Gives standard normals that covariance. All are NaN if it has a negative eigenvalue."""
    # LAPACK gets no NaN, for which PyTensor's `eigh` may raise where a draw does not.
    finite = [pt.where(pt.isnan(x) | pt.isinf(x), 0, x) for x in factors]
    values, vectors = zip(*map(pt.linalg.eigh, finite), strict=True)
    spectrum = reduce(lambda a, b: pt.outer(a, b).ravel(), values) + variance
    rounding = noise.shape[-1] * np.finfo("float64").eps * spectrum.max()
    is_valid = pt.all([spectrum.min() >= -rounding, *map(_are_equal, factors, finite)])
    scales = pt.where(is_valid, pt.sqrt(pt.maximum(spectrum, 0)), np.nan)
    grid = (noise * scales).reshape([-1, *(x.type.shape[0] for x in factors)])
    for basis in vectors:  # each product moves its axis to the end
        grid = pt.tensordot(grid, basis, [[1], [1]])
    return grid.reshape(noise.shape, ndim=noise.ndim)


def _are_equal(x: Variable, y: Variable) -> Variable:
    return pt.eq(x, y).all()
