import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.tensor.signal import convolve1d

from tests.fusion.common import check_fused, fused, kernels, left_to_stock, refusals
from tests.helpers import assert_same, compiled, like, literal, with_gradient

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


@pytest.mark.parametrize(
    ("reason", "taps", "dtype", "mode"),
    [
        ("a long convolution", 30, "float64", "valid"),
        ("a long convolution", 69, "float64", "full"),
        ("multiplies integers", 3, "int64", "valid"),
    ],
)
def test_what_stays_stocks(reason, taps, dtype, mode):
    inputs = [pt.vector(shape=(n,), dtype=dtype) for n in (70, taps)]
    assert reason in refusals(inputs, [convolve1d(*inputs, mode)])
