"""Products with the matrices of `pytensor.sparse`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
from scipy import sparse

from tests.fusion.common import left_to_stock
from tests.helpers import assert_same, check, compiled, like, literal, our_ops, with_gradient

DENSE = np.arange(42.0).reshape(6, 7) % 5 * (np.arange(42).reshape(6, 7) % 3 == 0) / 9


def products(matrix, x):
    terms = ps.dot(x[:, 1:], matrix), ps.structured_dot(matrix, x.T), ps.structured_dot(x, matrix.T)
    return [ps.dot(matrix, x[0]), *(y for term in terms for y in with_gradient(term, x))]


@pytest.mark.parametrize("backend", ["numba", "cvm"])
@pytest.mark.parametrize("scale", [1, 0])
def test_a_constant_matrix(scale, backend, rng):
    x = like(value := rng.normal(size=(3, 7)))
    matrix = ps.as_sparse_variable(sparse.csc_matrix(scale * DENSE))
    assert not left_to_stock(check({x: value}, products(matrix, x), backend))


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix])
def test_a_shared_matrix(layout, rng):
    x, matrix = pt.matrix(dtype="float32"), pytensor.shared(layout(DENSE))
    value, outputs = rng.normal(size=(3, 7)).astype("float32"), products(matrix, x)
    fn = check({x: value}, outputs, "numba", rtol=1e-5)
    assert left_to_stock(fn) - {"VariableSparseDot"} == {"CSMProperties"}
    matrix.set_value(layout(DENSE[1:, 1:]))
    assert_same(fn(value[:, 1:]), literal([x], outputs)(value[:, 1:]), rtol=1e-5)
    with pytest.raises(ValueError):
        fn(value)
    for part, bad in (("indices", 7), ("indices", -1), ("indptr", 99)):
        getattr(broken := layout(DENSE), part)[1] = bad
        matrix.set_value(broken)
        with pytest.raises(ValueError, match="out of range"):
            fn(value)


def test_integers_are_left_alone():
    x = pt.lvector()
    assert not our_ops(compiled([x], [ps.dot(sparse.csr_matrix(DENSE.astype(int)), x)], "cvm"))


def test_a_car_prior_is_one_kernel(rng):
    ring, point = np.roll(np.eye(9), 1, 0), (0.3, rng.normal(size=9))

    def density(layout):
        with pm.Model() as model:
            pm.CAR("field", np.zeros(9), layout(ring + ring.T), pm.Beta("a", 2, 2), 1.0)
        return compiled(model.value_vars, [model.logp(), model.dlogp()], "numba")

    fn = density(sparse.csr_matrix)
    assert not left_to_stock(fn)
    assert_same(fn(*point), density(np.array)(*point))
