"""Choices by index, conversions of indices, and other small Ops."""

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.tensor.basic import permute_row_elements
from pytensor.tensor.reshape import join_dims, split_dims

from tests.fusion.common import check_fused, fused, left_to_stock, refusals
from tests.helpers import assert_same, check, compiled, like, with_gradient


def test_choose(rng):
    index, choices = rng.integers(-5, 8, size=(60, 1), dtype="int8"), rng.normal(size=(3, 4))
    i, x = like(index), like(choices)
    outputs = [pt.choose(i, x, "wrap"), pt.choose(i, x, "clip"), pt.choose(i % 3, x)]
    check_fused({i: index, x: choices}, outputs)
    with pytest.raises(ValueError, match="invalid entry"):
        fused([i, x], [pt.choose(i, x)])(index, choices)
    assert "uint64" in refusals([i, x], [pt.choose(i.astype("uint64"), x)])


def test_choose_from_a_list(rng):
    values = {like(x): x for x in (rng.integers(2, size=9), *rng.normal(size=(2, 9)))}
    index, *choices = values
    assert not left_to_stock(check(values, [pt.choose(index, choices)], "numba"))


@pytest.mark.parametrize("order", "CF")
def test_ravel_and_unravel(order, rng):
    places, lengths = rng.integers(60, size=(7, 9)), np.array([3, 4, 5])
    i, shape = like(places), like(lengths)
    parts = pt.unravel_index(i, shape, order)
    back = pt.ravel_multi_index(parts, shape, order=order)
    moved = [
        pt.ravel_multi_index([i - 9, i, i[0]], shape, mode, order) for mode in ("wrap", "clip")
    ]
    fn = check_fused({i: places, shape: lengths}, [*parts, back, *moved])
    for bad in ((places + 30, lengths), (-places, lengths), (places, [3, 0, 5])):
        with pytest.raises(ValueError):
            fn(*bad)
    with pytest.raises(ValueError, match="invalid entry"):
        fused([i], [pt.ravel_multi_index([i, i], (60, 9))])(places)


def test_permuted_rows(rng):
    arrays = rng.normal(size=(4, 6)), rng.random((4, 6)).argsort()
    x, order = values = {like(a): a for a in arrays}
    outputs = [permute_row_elements(x, order), permute_row_elements(x[0], order, True)]
    fn = check_fused(values, [*outputs, pt.inverse_permutation(order)])
    with pytest.raises(IndexError):
        fn(arrays[0], arrays[1] + 1)


def test_the_gradient_of_a_product_with_zeros(rng):
    value = rng.normal(size=(5, 60))
    value[1, 7] = value[2, [3, 9]] = value[3] = 0
    x = like(value)
    check_fused({x: value}, with_gradient(x.prod(1) + x[:, :3].prod(1), x))


@pytest.mark.parametrize("dtype", ["int64", "int8", "uint8"])
def test_integers_by_any_divisor(dtype):
    numbers = np.array([np.iinfo(dtype).min, -7, -2, -1, 0, 1, 2, 7, np.iinfo(dtype).max]).astype(
        dtype
    )
    a, b = pt.col(dtype=dtype), pt.vector(dtype=dtype)
    on_numba, on_c = (compiled([a, b], [a // b, a % b], mode) for mode in ("numba", "cvm"))
    assert not left_to_stock(on_numba) and not left_to_stock(on_c)
    with np.errstate(all="ignore"):
        assert_same(on_numba(numbers[:, None], numbers), np.divmod(numbers[:, None], numbers))
    assert_same(on_c(numbers[:, None], numbers[-3:]), np.divmod(numbers[:, None], numbers[-3:]))
    with pytest.raises(ZeroDivisionError):
        on_c(numbers[:, None], numbers)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_running_sums_and_products_along_long_rows(dtype, rng):
    x = like(value := rng.choice([-1, 1], size=(3, 70, 90)).astype(dtype), static=False)
    check_fused({x: value}, [x.cumsum(2), x[0, ::-1].T.cumprod(1), x.cumprod(2)])


def test_ranges_of_whole_floats_and_joined_axes(rng):
    x = like(value := rng.normal(size=(6, 4)), static=False)
    ramp = pt.arange(2.0, x.shape[0] + 2, 1.0)
    check_fused({x: value}, [ramp, join_dims(x), split_dims(x, (2, 3))])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_range_of_fractions(dtype):
    stop, step = pt.scalar(), pt.scalar()
    ramp = pt.arange(0.3, stop, step, dtype=dtype)
    fn = check_fused({stop: np.array(7.0), step: np.array(0.1)}, [ramp])
    assert_same(fn(-2, -0.7) + fn(-2, 1), [np.arange(0.3, -2, x, dtype) for x in (-0.7, 1)])
    for bad in ((np.nan, 1), (np.inf, 1), (1, 0)):
        with pytest.raises(ValueError):
            fn(*bad)


def test_an_increment_that_ignores_duplicates(rng):
    x, i = values = {like(a): a for a in (rng.normal(size=9), rng.integers(-9, 9, size=60))}
    check_fused(values, [pt.inc_subtensor(x[i], i / 2, ignore_duplicates=True)])


def test_an_einsum_of_open_lengths_to_a_scalar(rng):
    values = {like(a, static=False): a for a in (rng.normal(size=s) for s in [(5, 3), 3, 5])}
    check_fused(values, [pt.einsum("ij,j,i", *values)])
