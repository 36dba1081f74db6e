"""Tensor-product bases."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from tests.helpers import check, compiled, largest_array, like, with_gradient


def basis(rng, n=400, p=12, q=15, dtype="float64"):
    left, right = rng.normal(size=(n, p, 1)).astype(dtype), rng.normal(size=(n, 1, q)).astype(dtype)
    left[3], right[5, 0, 2], left[7] = 0, 0, left[7] * 1e-30
    return (left * right).reshape(n, -1)


def is_taken_apart(matrix, x, product=pt.dot, backend="python"):
    weights = like(x, static=x.ndim > 1)
    fn = check({weights: x}, with_gradient(product(matrix, weights) / 99, weights), backend)
    return largest_array(fn) < matrix.size


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_value_and_gradient_read_only_the_factors(dtype, rng):
    assert is_taken_apart(basis(rng, dtype=dtype), rng.normal(size=180).astype(dtype))


def test_on_each_backend(backend, rng):
    assert is_taken_apart(basis(rng), rng.normal(size=180), backend=backend)


@pytest.mark.parametrize(
    "product",
    [lambda A, x: x @ A.T.copy(), lambda A, x: (pt.as_tensor(A) * pt.exp(x / 9)) @ x],
    ids=["transposed", "scaled"],
)
def test_spellings(product, rng):
    weights = like(x := rng.normal(size=180))
    assert largest_array(check({weights: x}, [product(basis(rng), weights)])) < 400 * 180


@pytest.mark.parametrize("entry", [lambda x: x * (1 + 1e-13), lambda x: np.inf, lambda x: np.nan])
def test_one_other_entry_rules_it_out(entry, rng):
    matrix = basis(rng)
    matrix[300, 17] = entry(matrix[300, 17])
    assert not is_taken_apart(matrix, rng.normal(size=180))


def test_declines_small_or_narrow_bases_many_vectors_and_mixed_precision(rng):
    assert not is_taken_apart(basis(rng, n=100), rng.normal(size=180))
    assert not is_taken_apart(basis(rng, p=2, q=90), rng.normal(size=180))
    assert not is_taken_apart(basis(rng), rng.normal(size=(180, 2)))
    assert not is_taken_apart(basis(rng, dtype="float32"), rng.normal(size=180))


def test_a_wrong_length_raises(rng):
    x = pt.dvector()
    with pytest.raises((ValueError, AssertionError)):
        compiled([x], basis(rng) @ x)(np.ones(360))


def test_a_two_dimensional_hilbert_space_gp(rng):
    with pm.Model() as model:
        covariance = pm.gp.cov.ExpQuad(2, ls=pm.HalfNormal("length"))
        f = pm.gp.HSGP([12, 15], c=1.5, cov_func=covariance).prior(
            "f", pm.Data("X", rng.random((400, 2)))
        )
        pm.Normal("y", f, observed=np.zeros(400))
    frozen = fastpath.freeze(model, everything=True)
    assert "kronecker_rows_product" in [remark.rule for remark in fastpath.explain(frozen)]
    assert "tensor-product basis of 15 by 12" in " ".join(
        r.message for r in fastpath.explain(model)
    )
