import numpy as np
import pytensor.tensor as pt
import pytest

from tests.fusion.common import check_fused, fused, left_to_stock, refusals
from tests.helpers import assert_same, like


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


def test_what_stays_stocks():
    x, counts = pt.vector(), pt.lvector()
    assert "a long Argmax" in refusals([x], [x.argmax()])
    assert "sorter" in refusals([x, counts], [pt.searchsorted(x, x, sorter=counts)])
    assert "unknown" in refusals([x, counts], [pt.repeat(x, counts)])
