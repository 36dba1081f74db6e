from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.compiler.frontend import stacks
from tests.fusion.common import check_fused, fused, left_to_stock, refusals
from tests.helpers import assert_same, check, like, literal, with_gradient


@pytest.mark.parametrize("dtype", ["float64", "int8", "bool"])
def test_argmax_takes_the_first_of_ties_and_of_nans(dtype, rng):
    value = rng.integers(-2, 3, size=(3, 50, 4)).astype(dtype)
    if dtype == "float64":
        value[1, [7, 30], 2:], value[2, 5] = np.nan, -np.inf
    x = like(value)
    check_fused({x: value}, [pt.argmax(x, axis) for axis in (None, 1, -1, (0, 2))])


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_searchsorted(dtype, rng):
    table, keys = pt.vector(dtype=dtype), pt.matrix()
    fn = fused([table, keys], [pt.searchsorted(table, keys, side) for side in ("left", "right")])
    assert not left_to_stock(fn)
    given = rng.integers(-12, 12, size=(50, 3)) / 2
    given[0] = np.nan, np.inf, -np.inf
    for n in (0, 1, 64, 77):
        entries = np.sort(rng.integers(-5, 5, size=n)).astype(dtype)
        if dtype == "float32":
            entries[-2:] = np.nan
        assert_same(fn(entries, given), [entries.searchsorted(given, s) for s in ("left", "right")])


def test_repeats_by_one_count_or_by_constant_counts(rng):
    x = like(value := rng.normal(size=(3, 4)), static=False)
    fn = check_fused({x: value}, [pt.repeat(x, 2, 0), pt.repeat(x, [2, 0, 1, 3], 1)])
    with pytest.raises(ValueError):
        fn(value.T)


@pytest.mark.parametrize("dtype", ["float32", "bool"])
@pytest.mark.parametrize("order", "CF")
def test_a_long_argmax(dtype, order, rng):
    value = rng.integers(-2, 3, size=(2, 1100, 3)).astype(dtype, order)
    value[1, [70, 300], 2] = np.nan
    x = like(value, static=False)
    check_fused({x: value}, [pt.argmax(x, axis) for axis in (None, 1, (0, 1), 2)])


def test_searchsorted_through_a_sorter(rng):
    table = rng.normal(size=60)
    x, order = like(table), like(table.argsort())
    fn = check_fused({x: table, order: table.argsort()}, [pt.searchsorted(x, x / 2, sorter=order)])
    with pytest.raises(ValueError, match="Sorter"):
        fn(table, np.full(60, 60))


@pytest.mark.parametrize("dtype", ["float64", "int8", "bool"])
def test_sorts_along_each_axis(dtype, rng):
    value = rng.integers(-9, 9, size=(3, 50, 2)).astype(dtype)
    if dtype == "float64":
        value[1, [7, 30]], value[2, 5] = np.nan, -np.inf
    x = like(value, static=False)
    outputs = [f(x, axis) for f in (pt.sort, pt.argsort) for axis in (None, 0, 1, -1)]
    fn = check_fused({x: value}, [*outputs, pt.argsort(x, 1, kind="stable")])
    assert_same(fn(value[:, :0]), literal([x], [*outputs, outputs[-2]])(value[:, :0]))


def test_a_sort_in_a_batch_and_in_a_scan_with_its_gradient(rng):
    x = like(value := rng.normal(size=(4, 5, 3)))
    batched = pt.vectorize(lambda y: pt.sort(y, 0), signature="(m,n)->(m,n)")(x)
    steps = pytensor.scan(lambda y, s: pt.sort(y + s), [x], [x[0]], return_updates=False)
    outputs = [batched, *with_gradient(steps, x)]
    assert not left_to_stock(check({x: value}, outputs, "numba"))


def test_without_numpys_routine_a_sort_is_not_translated():
    x = pt.vector()
    with patch.object(stacks, "numpy_address", lambda routine: 0):
        assert "no C routine" in refusals([x], [pt.sort(x)])
