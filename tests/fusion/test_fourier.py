import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.tensor import fft

from tests.fusion.common import check_fused, left_to_stock, refusals
from tests.helpers import check, like, with_gradient

pytestmark = pytest.mark.filterwarnings("ignore:`axes` should not be `None`")


@pytest.mark.parametrize("shape", [(1, 2), (3, 101), (2, 6, 8), (2, 3, 4, 5)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_there_and_back_with_the_gradient(shape, dtype, rng):
    x = like(value := rng.normal(size=shape).astype(dtype), static=False)
    spectrum = fft.rfft(x, "ortho")
    back = fft.irfft(pt.tanh(spectrum), is_odd=shape[-1] % 2 == 1)
    assert not left_to_stock(check({x: value}, [spectrum, *with_gradient(back, x)], "numba"))


def test_lengths_that_cut_or_pad(rng):
    x, lengths = like(value := rng.normal(size=(2, 5, 6, 2))), pt.vector(dtype="int64", shape=(2,))
    outputs = [fft.rfft_op(x[..., 0], lengths), fft.irfft_op(x, lengths)]
    for given in ([3, 17], [8, 1]):
        fn = check_fused({x: value, lengths: np.array(given)}, outputs)
    with pytest.raises(ValueError):
        fn(value, [3, 0])


def test_a_batch(rng):
    x = like(value := rng.normal(size=(4, 2, 9)))
    spectra = pt.vectorize(fft.rfft, signature="(m,n)->(m,k,c)")(x)
    assert not left_to_stock(check({x: value}, [spectra], "numba"))


def test_integers_are_not_translated():
    x = pt.lmatrix()
    assert "transforms integers" in refusals([x], [fft.rfft_op(x)])
