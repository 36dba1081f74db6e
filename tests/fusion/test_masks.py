"""Lengths that values decide."""

import itertools

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from tests.fusion.common import check_fused, kernels, left_to_stock
from tests.helpers import assert_same, check, compiled, like, literal, with_gradient

PLACES = {"TruePlaces"}
CHOICES = {
    "a number is set": lambda x: x[x > 0].set(2.0),
    "a parameter is added": lambda x: x[x[:, 0] > 0].inc(x[0]),
    "a formula is set": lambda x: x[x > 0].set(pt.exp(x[x > 0]) * x[0, 0]),
    "by nonzero": lambda x: x[:, (m := (x[0] > 0).nonzero()[0])].set(x[:, m] ** 2),
    "a sum": lambda x: ((x[x > 0] - x[0, 0]) ** 2).sum(),
}
BY_PLACES = {
    "entries": lambda x: x[x > 0].cumsum(),
    "of three axes": lambda x: (y := x.reshape((3, 3, 6)))[:, x[:3] > 0].set(
        y[::-1, x[:3] > 0] ** 2
    ),
    "rows": lambda x: x[x[:, 0] > 0, 1:] * x[0, 0],
    "beside an index": lambda x: x[2, x[0] > 0],
    "written": lambda x: x[x > 0].set(x[x > 0][::-1]),
    "added": lambda x: x[:, x[0] > 0].inc(x[::-1, x[0] > 0][:, ::-1]),
    "repeated": lambda x: pt.repeat(x, (9 * x[0]).clip(0, 9).astype("int64"), 1),
}


@pytest.mark.parametrize("backend", ["numba", "cvm"])
@pytest.mark.parametrize("name", CHOICES)
def test_a_choice_needs_no_length(name, backend, rng):
    x = like(value := rng.normal(size=(9, 6)))
    fn = check({x: value}, with_gradient(CHOICES[name](x), x), backend)
    assert not left_to_stock(fn) and len(kernels(fn)) == 1


def test_a_hidden_nan_goes_nowhere():
    x = pt.vector()
    outputs = with_gradient(x[x > 0].set(-x[x > 0] * x[x > 0]), x)
    check({x: np.array([np.nan, -np.inf, 2])}, outputs, "numba")


def test_a_dear_formula_skips_the_hidden_entries_of_a_large_array(rng):
    x = like(value := rng.normal(size=5000))
    for out in (x[x > 2].set(pt.log(x[x > 2])), x[x > 2].sum()):
        assert left_to_stock(check({x: value}, [out], "numba")) == PLACES


def test_a_mean_under_a_mask_in_a_scan(rng):
    def step(x, state):
        return state / 2 + pt.exp(x[x > 0]).mean() + x[:, x[0] > -1].mean(1)

    rows = like(value := rng.normal(size=(20, 3, 9)))
    states = pytensor.scan(step, rows, pt.zeros(3, "float64"), return_updates=False)
    check_fused({rows: value}, [states])


def test_a_choice_in_a_scan(rng):
    x = like(value := rng.normal(size=(9, 6)))

    def step(row, state):
        return state[row > 0].set(pt.tanh(state[row > 0])) + row[state > 0].sum()

    states = pytensor.scan(step, [x], [x[0]], return_updates=False)
    assert not left_to_stock(check({x: value}, [states], "numba"))


@pytest.mark.parametrize("backend", ["numba", "cvm"])
@pytest.mark.parametrize("name", BY_PLACES)
def test_a_length_ends_a_kernel(name, backend, rng):
    x = like(value := rng.normal(size=(9, 6)))
    outputs = with_gradient(BY_PLACES[name](x), x)
    fn = check({x: value}, outputs, backend)
    assert left_to_stock(fn) == ({"RepeatedEntries"} if name == "repeated" else PLACES)
    assert_same(fn(-abs(value)), literal([x], outputs)(-abs(value)))


def test_a_mask_of_the_wrong_length_raises_on_c():
    x, mask = pt.vector(), pt.vector(dtype="bool")
    for out in (x[mask], x[mask].set(0), x[mask].sum()):
        fn = compiled([x, mask], [out], "cvm")
        for n in (2, 4):
            with pytest.raises(IndexError, match="did not match"):
                fn(np.ones(3), np.zeros(n, bool))


def test_a_lone_mask_packs_the_entries_at_once(rng):
    vector, mask = pt.fvector(), pt.vector(dtype="bool")
    fn = compiled([vector, mask], [vector[mask]], "cvm")
    assert left_to_stock(fn) == PLACES and not kernels(fn)
    for length, share in itertools.product([0, 7, 8, 203], [0, 0.5, 0.95, 1]):
        entries, flags = rng.random(2 * length, "float32")[::-2], rng.random(length) < share
        np.testing.assert_array_equal(fn(entries, flags)[0], entries[flags], strict=True)


def test_nonzero(rng):
    x = pt.tensor3()
    fn = compiled([x], list((2 * x).nonzero()), "numba")
    assert left_to_stock(fn) == PLACES
    for shape, share in [((2, 2, 128), 1), ((3, 50, 61), 0.002), ((3, 0, 2), 1), ((3, 4, 5), 0.5)]:
        value = np.where(rng.random(shape) < share, np.nan, -0.0)
        assert_same(fn(value), value.nonzero())


@pytest.mark.parametrize("wanted", [(False, False, False), (False, True, False), (True,) * 3])
def test_unique(wanted, rng):
    x, value = pt.matrix(), rng.integers(9, size=(30, 2)) / 2
    value[[3, 8], 1] = np.nan
    outputs = pt.unique(x, *wanted) if any(wanted) else [pt.unique(x)]
    fn = check({x: value}, list(outputs), "numba")
    assert left_to_stock(fn) == PLACES
    assert [len(y) for y in fn(value[:0])] == [0] * len(outputs)


def test_bad_counts_raise():
    x, counts = pt.vector(), pt.lvector()
    fn = compiled([x, counts], [pt.repeat(x, counts)], "numba")
    assert fn([1, 2], [2])[0].tolist() == [1, 1, 2, 2]
    assert fn([1, 2, 3], [6, 0, 1])[0].tolist() == [1] * 6 + [3]
    for bad in ([1, -1], [1, 1, 1], [], [2**62, 2**62]):
        with pytest.raises(ValueError):
            fn([1, 2], np.array(bad, "int64"))


def test_a_size_that_is_computed_from_an_array(rng):
    labels = like(value := rng.integers(7, size=70))
    outputs = [pt.bincount(labels), labels[: labels[3]] * 2, pt.arange((labels > 2).sum())]
    fn = check_fused({labels: value}, outputs)
    assert len(kernels(fn)) == 2
    assert_same(fn(value // 2), literal([labels], outputs)(value // 2))
    assert not any(x.refuses for n in kernels(fn) for x in n.op.program(n).versions.values())


def test_a_hidden_entry_is_not_divided():
    x = pt.lvector(shape=(3,))
    fn = check({x: np.array([0, 2, -3])}, [x[x > 0].set(7 // x[x > 0])], "cvm")
    assert left_to_stock(fn) == PLACES


def test_on_c_values_of_length_one_broadcast_under_a_mask():
    x, y = pt.matrix(), pt.vector()
    outputs = [x[x > 0].set(y), x[x[:, 0] > 0].inc(y), x[0][x[0] > 0].set(y)]
    check({x: np.array([[1.0, 2, -3], [-4, 5, 6]]), y: np.array([7.0])}, outputs, "cvm")
