"""Matrices that may change between calls."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.rewrites.products.ops import MaskDot
from tests.helpers import assert_same, check, compiled, our_ops, reasons, with_gradient


@pytest.mark.parametrize("native", ["python", "c", "numba"])
def test_every_shape_layout_and_density(native, rng):
    mask, x = pt.matrix(dtype="bool"), pt.dvector()
    fn = compiled([mask, x], mask @ x, native)
    assert our_ops(fn) == {"MaskDot"}
    for shape in [(0, 3), (3, 0), (1, 1), (1500, 3), (40, 20), (3, 64), (70, 131), (2, 33)]:
        for share in (0.01, 0.6):
            base = rng.random(shape) < share
            for values in (base, np.asfortranarray(base), base[::-1, ::2]):
                vector = rng.normal(size=values.shape[1])
                assert_same([fn(values, vector)], [values @ vector])
    with pytest.raises(ValueError, match="Shape mismatch"):
        fn(np.ones((2, 3), bool), np.ones(4))


@pytest.mark.parametrize("native", ["c", "numba"])
@pytest.mark.parametrize("vectors, dtype", [(2, "float32"), (5, "float64")])
def test_several_vectors_and_no_masked_nan(vectors, dtype, native, rng):
    mask, x = pt.matrix(dtype="bool"), pt.tensor(dtype=dtype, shape=(vectors, None))
    fn = compiled([mask, x], MaskDot(1)(x, mask.T), native)
    for shape in [(131, 70), (2100, 3), (3, 2100), (5, 5)]:
        base, values = rng.random(shape) < 0.3, rng.normal(size=(vectors, shape[0])).astype(dtype)
        base[0] = False
        expected = values @ base
        values[:, 0] = np.nan
        for layout in "CF":
            assert_same([fn(base.copy(layout), values)], [expected])


@pytest.mark.parametrize(
    ("product", "shape"),
    [
        (lambda m, x: m.astype("float32") @ x, (70,)),
        (lambda m, x: (m * 1.0) @ x, (70, 3)),
        (lambda m, x: x @ m, (2, 50)),
        (lambda m, x: (m * x).sum(1), (70,)),
        (lambda m, x: pt.where(m, x, 0).sum(1), (70,)),
        (lambda m, x: pt.einsum("ij,j->i", m, x), (70,)),
    ],
)
def test_spellings(product, shape, rng):
    mask, x = pytensor.shared(rng.random((50, 70)) < 0.1), pt.tensor(shape=shape)
    fn = check({x: rng.normal(size=shape)}, with_gradient(product(mask, x), x))
    assert our_ops(fn) == {"MaskDot"}


def test_new_values_are_used():
    mask, x = pytensor.shared(np.eye(3, dtype=bool)), pt.dvector()
    fn = compiled([x], mask @ x)
    mask.set_value(np.ones((2, 3), bool))
    assert fn([1.0, 2, 3]).tolist() == [6, 6]


def test_declines_floats_and_says_so():
    data = pytensor.shared(np.eye(200), name="D")
    x = pt.dvector()
    assert not our_ops(compiled([x], data @ x))
    assert "'D' is pm.Data or a shared variable, so it may change" in reasons(data @ x)


def test_dense_data_is_no_near_miss(rng):
    assert not reasons(pytensor.shared(rng.normal(size=(200, 200))) @ pt.dvector())


def test_declines_many_vectors():
    assert "many vectors" in reasons(pt.matrix(dtype="bool") @ pt.dmatrix())


def test_leaves_jax_integers_and_computed_masks_alone():
    mask, x, counts = pt.matrix(dtype="bool"), pt.dvector(), pt.lvector()
    assert not our_ops(compiled([mask, x], mask @ x, "jax"))
    assert not our_ops(compiled([mask, counts], mask @ counts))
    assert not our_ops(compiled([mask, x], (~mask * x).sum(1)))
