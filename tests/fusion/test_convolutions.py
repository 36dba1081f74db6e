import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.tensor.signal import convolve1d, convolve2d
from pytensor.tensor.signal.conv import Convolve1d

from pytensor_fastpath import compat
from tests.fusion.common import check_fused, fused, kernels, left_to_stock, refusals
from tests.helpers import assert_same, check, compiled, like, literal, with_gradient

SHAPES = [((70,), (5,)), ((3,), (70,)), ((9,), (9,)), ((70,), (1,))]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("mode", ["valid", "full"])
def test_with_its_gradient(shapes, mode, rng):
    values = {like(x): x for x in (rng.normal(size=shape) for shape in shapes)}
    fn = check_fused(values, with_gradient(convolve1d(*values, mode), *values))
    assert len(kernels(fn)) == 1


@pytest.mark.parametrize("backend", ["cvm", "numba"])
@pytest.mark.parametrize("mode", ["valid", "full", "same"])
def test_agrees_with_numpy(mode, backend, rng):
    arrays = rng.normal(size=70), rng.normal(size=5).astype("float32")
    inputs = list(map(like, arrays))
    fn = compiled(inputs, [pt.tanh(convolve1d(*inputs, mode))], backend)
    assert not left_to_stock(fn)
    assert_same(fn(*arrays), [np.tanh(np.convolve(*arrays, mode))])


@pytest.mark.parametrize("mode", ["valid", "full"])
def test_batches_broadcast(mode, rng):
    arrays = rng.normal(size=(4, 1, 40)), rng.normal(size=(3, 6))
    inputs = list(map(like, arrays))
    outputs = with_gradient(convolve1d(*inputs, mode), *inputs)
    fn = compiled(inputs, outputs, "cvm")
    assert not left_to_stock(fn)
    assert_same(fn(*arrays), literal(inputs, outputs)(*arrays))


def test_an_infinite_tap_reaches_only_its_own_results():
    arrays = np.ones(70), np.array([1, np.inf, 1])
    inputs = list(map(like, arrays))
    [got] = fused(inputs, [convolve1d(*inputs)])(*arrays)
    assert got.tolist() == [1, *[np.inf] * 70, 1]


@pytest.mark.parametrize("mode", ["valid", "full"])
def test_open_lengths(mode, rng):
    a, b = pt.vector(), pt.vector()
    outputs = with_gradient(convolve1d(a, b[::-1], mode), a, b)
    fn, expected = fused([a, b], outputs), literal([a, b], outputs)
    assert not left_to_stock(fn)
    for lengths in [(200, 61), (2100, 1030), (50, 120), (64, 64), (100, 3)]:
        arrays = [rng.normal(size=n) for n in lengths]
        assert_same(fn(*arrays), expected(*arrays))


@pytest.mark.parametrize("mode", ["valid", "full"])
def test_long_batches(mode, rng):
    series, taps = (rng.normal(size=shape).astype("float32") for shape in [(2, 1, 90), (3, 27)])
    series[0, 0, 40] = taps[1, 9] = np.inf
    inputs = like(series), like(taps)
    fn = compiled(inputs, [convolve1d(*inputs, mode)], "cvm")
    assert not left_to_stock(fn)
    assert_same(fn(series, taps), [[[np.convolve(x, y, mode) for y in taps] for [x] in series]])


def test_integers_stay_stocks():
    inputs = [pt.lvector(), pt.lvector()]
    assert "multiplies integers" in refusals(inputs, [Convolve1d()(*inputs, np.True_)])


@pytest.mark.parametrize("mode", ["valid", "full"])
def test_images_of_any_shape(mode, rng):
    a, b = pt.matrix(), pt.matrix()
    outputs = with_gradient(convolve2d(a, b.T, mode) / 30, a, b)
    fn, expected = compiled([a, b], outputs, "numba"), literal([a, b], outputs)
    assert not left_to_stock(fn)
    shapes = [(50, 49, 3, 4), (1, 1, 1, 1), (2, 3, 9, 5), (90, 70, 40, 37), (2000, 2, 1, 700)]
    for shape in shapes:
        arrays = rng.normal(size=shape[:2]), rng.normal(size=shape[2:])
        assert_same(fn(*arrays), expected(*arrays), 1e-9)
    assert not any(x.refuses for n in kernels(fn) for x in n.op.program(n).versions.values())
    if mode == "valid":
        with pytest.raises(ValueError):
            fn(np.ones((3, 9)), np.ones((4, 4)))


@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
def test_images_with_a_boundary(boundary, rng):
    if boundary == "symm" and compat.VERSION < (3,):
        pytest.skip("this PyTensor mirrors in a scan whose slices vary in length")
    values = {like(x, static=False): x for x in (rng.normal(size=s) for s in [(9, 8), (3, 4)])}
    fn = check(values, with_gradient(convolve2d(*values, "same", boundary), *values), "numba")
    assert not left_to_stock(fn)


@pytest.mark.parametrize("size", [3, 30, 58])
def test_batches_of_images(size, rng):
    arrays = (rng.random(s).astype("float32") for s in [(2, 1, 60, 61), (3, size, size)])
    values = {like(x): x for x in arrays}
    assert not left_to_stock(check(values, [convolve2d(*values, "valid")], "numba"))


@pytest.mark.parametrize("size", [3, 30, 58])
def test_a_direct_convolution_keeps_an_infinite_pixel_to_its_own_results(size):
    image, taps = np.ones((60, 60)), np.ones((size, size))
    image[1, -1] = np.inf
    inputs = like(image), like(taps)
    [got] = compiled(inputs, [convolve2d(*inputs, "valid", method="direct")], "numba")(image, taps)
    expected = np.full(got.shape, size**2.0)
    expected[:2, -1] = np.inf
    np.testing.assert_array_equal(got, expected)
