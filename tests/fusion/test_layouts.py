"""A kernel copies an input that is not in C order. These are the cases that must not pay that."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from tests.fusion.common import check_fused, fused, kernels, left_to_stock
from tests.helpers import compiled, like


@pytest.fixture
def table(rng):
    return np.asfortranarray(rng.normal(size=(2000, 10)))


def test_a_shared_matrix_is_read_in_its_own_order_and_may_change_it(table, rng):
    X, b = pytensor.shared(table, shape=table.shape), like(weights := rng.normal(size=10))
    fn = compiled([b], [pt.tanh(X @ b).sum()], "cvm")
    [kernel] = kernels(fn)
    assert (10, 2000) in [x.type.shape for x in kernel.inputs]
    for value in (table, np.ascontiguousarray(table + 1)):
        X.set_value(value)
        assert fn(weights) == pytest.approx([np.tanh(value @ weights).sum()])


@pytest.mark.parametrize(
    "lookup", [lambda X: X[:5, 3], lambda X: X[np.array([7, 2, 7])], lambda X: X.T[:, :9]]
)
def test_a_few_entries_are_looked_up_outside(lookup, table):
    X = like(table)
    fn = fused([X], [pt.exp(lookup(X)).sum()])
    assert all(x.ndim < 2 or np.prod(x.type.shape) < 100 for x in kernels(fn)[0].inputs)
    assert fn(table) == pytest.approx([np.exp(lookup(table)).sum()])


def test_a_lookup_joins_a_kernel_that_reads_the_whole_anyway(table):
    X = like(table)
    check_fused({X: table}, [pt.exp(X).sum() + X[:5, 3].sum()])


def test_a_product_with_a_large_argument_stays_blas(table):
    X, b = like(table), pt.vector(shape=(10,))
    assert "Dot" in left_to_stock(fused([X, b], [pt.tanh(pt.dot(X, b)).sum()]))
