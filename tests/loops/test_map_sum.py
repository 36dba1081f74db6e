import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from tests.helpers import MODES, assert_same, compiled, like, literal
from tests.loops.test_scans import scans


@pytest.mark.parametrize("static", [True, False])
def test_nested_data_and_results_with_gradients(static, any_backend, rng):
    if compat.VERSION < (3,) and any_backend == "jax" and not static:
        pytest.skip("this gradient slices the integer total's trace by a length that JAX traces")
    arrays = rng.normal(size=(9, 3)), rng.normal(size=9), rng.normal(size=3)
    X, y, w = (like(x, static) for x in arrays)
    calls = []

    def step(row):
        calls.append(row)
        residual = row["x"] @ w - row["more"][0]
        return {"loss": residual**2, "parts": [pt.outer(row["x"], row["x"]), (residual > 0,)]}

    sums = fastpath.map_sum(step, {"x": X, "more": (y,)})
    assert len(calls) == 1
    outputs = [sums["loss"], sums["parts"][0], sums["parts"][1][0], pt.grad(sums["loss"], w)]
    fn = compiled([X, y, w], outputs, any_backend)
    assert not scans(fn)
    a, b, c = arrays
    residuals = a @ c - b
    expected = [residuals @ residuals, a.T @ a, (residuals > 0).sum(), 2 * residuals @ a]
    assert_same(fn(*arrays), expected)
    assert_same(literal([X, y, w], outputs)(*arrays), expected)


def test_no_rows_give_zeros(any_backend):
    X = pt.fmatrix()
    fn = compiled([X], fastpath.map_sum(pt.exp, X), any_backend)
    assert_same([fn(np.ones((0, 2), "float32"))], [np.zeros(2, "float32")])


def test_a_generator_comes_back_advanced(any_backend):
    def draw(mean, state):
        following, value = pt.random.normal(mean, size=(2,), rng=state).owner.outputs
        return value, following

    generator = pytensor.shared(np.random.default_rng(0))
    total, last = fastpath.map_sum(draw, np.arange(100.0), generator)
    fn = pytensor.function([], total, updates={generator: last}, mode=MODES[any_backend])
    first, second = np.array(fn()), np.array(fn())
    assert (first != second).all()
    np.testing.assert_allclose(first, 4950, atol=50)
    if any_backend != "jax":
        np.testing.assert_allclose(
            first, 4950 + np.random.default_rng(0).normal(size=(100, 2)).sum(0)
        )


def test_unequal_lengths_raise(any_backend):
    with pytest.raises(ValueError, match=r"lengths \[2, 3\]"):
        fastpath.map_sum(sum, [np.ones(2), np.ones(3)])
    a, b = pt.dvectors("a", "b")
    fn = compiled([a, b], fastpath.map_sum(sum, [a, b]), any_backend)
    with pytest.raises(
        (ValueError, AssertionError), match=None if any_backend == "jax" else "equally long"
    ):
        fn(np.ones(2), np.ones(3))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((pt.exp, [1.0, 2.0]), "a row for each step"),
        ((pt.exp, {}), "a row for each step"),
        ((lambda x: None, np.ones(2)), "must return a tensor"),
        ((pt.exp, np.ones(2), np.random.default_rng()), "PyTensor generator"),
        ((lambda x, rng: x, np.ones(2), pytensor.shared(np.random.default_rng())), "next_rng"),
        ((pt.random.normal, np.ones(2)), "does not advance"),
    ],
)
def test_map_sum_names_what_is_wrong(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastpath.map_sum(*arguments)


def test_a_shape_that_the_values_give():
    starts, x = pt.lvector(), pt.dvector()
    total = fastpath.map_sum(lambda ends: x[ends[0] : ends[1]], (starts, starts + 2))
    assert compiled([starts, x], total)([0, 1], [1.0, 2, 4]).tolist() == [3, 6]
