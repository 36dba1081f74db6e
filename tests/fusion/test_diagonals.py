import numpy as np
import pytensor.tensor as pt
import pytest

from tests.fusion.common import check_fused, fused, kernels, left_to_stock
from tests.helpers import assert_same, compiled, like

SHAPES = [(4, 4), (3, 70), (70, 3), (1, 1), (0, 0), (0, 3), (3, 0)]


def filled(matrix, fill):
    result = matrix.copy()
    np.fill_diagonal(result, fill)
    return result


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_with_its_gradient(shape, is_static, rng):
    array = rng.normal(size=shape)
    matrix, fill = like(array) if is_static else pt.matrix(), pt.scalar()
    result = pt.fill_diagonal(matrix, fill)
    outputs = [result, *pt.grad(pt.sin(result).sum(), [matrix, fill])]
    fn = check_fused({matrix: array, fill: 0.5}, outputs)
    assert len(kernels(fn)) == 1
    expected = [filled(array, 0.5), filled(np.cos(array), 0), min(shape) * np.cos(0.5)]
    assert_same(fn(array, 0.5), expected)


def test_a_nan_on_the_diagonal_is_replaced():
    array = filled(np.ones((3, 3), "float32"), np.nan)
    matrix = like(array)
    check_fused({matrix: array}, [pt.exp(pt.fill_diagonal(matrix, np.float32(2)))])


@pytest.mark.parametrize("shape", [(3, 3, 3), (2, 2, 2, 2), (0, 0, 0), (50, 50, 50)], ids=str)
def test_more_axes(shape, rng):
    cube = like(array := rng.normal(size=shape), static=False)
    check_fused({cube: array}, [pt.exp(pt.fill_diagonal(cube, 2.0))])


def test_more_axes_must_have_one_length():
    cube = pt.dtensor3()
    with pytest.raises(ValueError, match="equal length"):
        fused([cube], [pt.exp(pt.fill_diagonal(cube, 2.0))])(np.ones((2, 3, 2)))


@pytest.mark.parametrize(
    ("shape", "offset"), [((4, 4), 1), ((3, 70), -2), ((70, 3), -68), ((70, 3), 3), ((0, 3), 0)]
)
def test_an_offset_with_its_gradient(shape, offset, rng):
    array = rng.normal(size=shape)
    matrix, fill = like(array), pt.scalar()
    result = pt.fill_diagonal_offset(matrix, fill, offset)
    fn = compiled([matrix, fill], [result, *pt.grad(pt.sin(result).sum(), [matrix, fill])], "cvm")
    assert not left_to_stock(fn)
    mask = np.eye(*shape, offset, dtype=bool)
    gradients = np.where(mask, 0, np.cos(array)), mask.sum() * np.cos(0.5)
    assert_same(fn(array, 0.5), [np.where(mask, 0.5, array), *gradients])


@pytest.mark.parametrize("offset", [-6, -1, 2, 6])
def test_an_offset_that_is_an_input_agrees_with_stock(offset, rng):
    matrix, shift = pt.matrix(), pt.lscalar()
    values = {matrix: rng.normal(size=(5, 3)), shift: offset}
    check_fused(values, [pt.exp(pt.fill_diagonal_offset(matrix, 2, shift))])
