"""Running sums, their flips, and the gradient of cumprod."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph

import pytensor_fastpath as fastpath
from pytensor_fastpath.ops.running_sum import RunningSum
from pytensor_fastpath.rewrites.cumulative.flips import reversing_slice
from tests.helpers import (
    assert_same,
    check,
    compiled,
    like,
    nodes,
    our_ops,
    reasons,
    with_gradient,
)


def flips(fn):
    found = nodes(fn.maker.fgraph)
    return [node for node in found if any(reversing_slice(node, axis) for axis in range(3))]


def from_the_end(x, axis):
    return np.flip(np.flip(x, axis).cumsum(axis), axis)


SUMS = {
    "first axis": lambda x: x.cumsum(0),
    "last axis": lambda x: x.cumsum(-1),
    "no axis": lambda x: x.cumsum(),
    "nested": lambda x: x.cumsum(0).cumsum(0),
    "nested across": lambda x: x.cumsum(0).cumsum(1),
    "between functions": lambda x: pt.tanh(pt.exp(x).cumsum(1) * np.arange(5.0)).T,
    "sliced": lambda x: x[1:].cumsum(0)[:-1],
    "user's flips": lambda x: x[::-1].cumsum(0)[::-1],
    "pt.flip": lambda x: pt.flip(pt.flip(x, 1).cumsum(1), 1),
    "reverse_cumsum": lambda x: fastpath.reverse_cumsum(x, 1),
}


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("name", SUMS)
def test_no_flip_survives(name, static, rng):
    values = rng.normal(size=(4, 5))
    x = like(values, static)
    fn = check({x: values}, with_gradient(SUMS[name](x), x))
    assert "RunningSum" in our_ops(fn)
    assert not flips(fn)


@pytest.mark.parametrize("name", [name for name in SUMS if "flip" not in name])
def test_no_flip_survives_canonicalize(name, rng):
    values = rng.normal(size=(4, 5))
    x = like(values)
    outputs = rewrite_graph(with_gradient(SUMS[name](x), x), include=["canonicalize"], clone=False)
    assert not flips(check({x: values}, outputs))


def test_on_each_backend(backend, rng):
    values = rng.normal(size=(70, 3))
    x = like(values)
    fn = check({x: values}, with_gradient(pt.exp(x).cumsum(0), x), backend)
    assert "RunningSum" in our_ops(fn)
    assert not flips(fn)


@pytest.mark.parametrize(
    "build",
    [lambda x: x[::-1].cumsum(), lambda x: x.cumsum()[::-1], lambda x: x[::-2].cumsum()[::-1]],
)
def test_one_flip_is_left_alone(build):
    x = pt.dvector()
    assert not our_ops(check({x: np.arange(5.0)}, [build(x)]))


def test_flips_around_a_function():
    x = pt.dvector()
    out = pt.exp(x[::-1]).cumsum()[::-1]
    assert not flips(check({x: np.arange(5.0)}, [out]))
    check({x: np.arange(5.0)}, with_gradient(out, x))


def test_sums_that_are_also_used_unflipped():
    x = pt.dvector()
    sums = x[::-1].cumsum()
    check({x: np.arange(5.0)}, [sums[::-1], 2 * sums, sums[-1], sums[3:0:-1]])


def test_narrow_integers_are_left_to_stock():
    assert "no kernel for bool" in reasons(pt.vector(dtype="bool").cumsum(), "c")
    x = pt.bvector()
    assert not our_ops(compiled([x], x[::-1].cumsum()[::-1]))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.slow("numba")
def test_kernels_on_any_layout(axis, any_backend, rng):
    x = pt.dmatrix()
    fn = compiled([x], [RunningSum(axis)(x), fastpath.reverse_cumsum(x, axis)], any_backend)
    for shape in [(0, 2), (2, 0), (1, 1), (67, 134)]:
        base = rng.normal(size=shape)
        for values in (base, base[::-1, ::2], np.asfortranarray(base)[1:]):
            before = values.copy()
            got = fn(values)
            assert_same(got, [before.cumsum(axis), from_the_end(before, axis)])
            assert all(np.asarray(out).flags.forc for out in got)  # in C or Fortran order
            np.testing.assert_array_equal(values, before)


@pytest.mark.slow("numba")
def test_other_dtypes(any_backend, rng):
    x, counts = pt.ftensor3(), pt.bvector()
    outputs = [fastpath.reverse_cumsum(2 * x, 1), fastpath.reverse_cumsum(counts)]
    fn = compiled([x, counts], outputs, any_backend)
    values = rng.normal(size=(2, 4, 3)).astype("float32")
    expected = [from_the_end(2 * values, 1), np.int8([-56, 100])]
    assert_same(fn(values, np.int8([100, 100])), expected)


def test_a_temporary_that_is_needed_is_not_overwritten():
    x = pt.dvector()
    doubled = 2 * x
    check({x: np.arange(3.0)}, [doubled, fastpath.reverse_cumsum(doubled)], "c")


def test_no_digits_are_lost(any_backend):
    x = pt.dvector()
    fn = compiled([x], x[::-1].cumsum()[::-1], any_backend)
    for n in (3, 200):
        for first in (1e16, np.inf):
            got = np.asarray(fn(np.r_[first, np.ones(n - 1)]))
            assert got[1:].tolist() == list(range(n - 1, 0, -1))
            assert got[0] == pytest.approx(first)


def test_derivatives_shape_and_batching(rng):
    x, batch = pt.dvector(), pt.dmatrix()
    out, upper = fastpath.reverse_cumsum(x), np.triu(np.ones((4, 4)))
    outputs = [pytensor.gradient.hessian((out**2).sum() / 2, x), vectorize_graph(out, {x: batch})]
    values = rng.normal(size=(2, 4))
    assert_same(
        compiled([x, batch], outputs)(values[0], values), [upper.T @ upper, values @ upper.T]
    )
    assert not our_ops(compiled([x], out.shape))


def test_bad_arguments():
    with pytest.raises(TypeError, match="bool"):
        fastpath.reverse_cumsum([True])
    with pytest.raises(ValueError, match="axis"):
        fastpath.reverse_cumsum([1.0], 1)


def test_cumprod_gradient_at_zeros(any_backend):
    x = pt.dvector()
    fn = compiled([x], pt.grad(x.cumprod().sum(), x), any_backend)
    points = [[2.0, 0, 4], [2.0, 3, 0], [0.0, 0, 4], [2.0, 3, 4]]
    assert_same(map(fn, points), [[1.0, 10, 0], [4.0, 2, 6], [1.0, 0, 0], [16.0, 10, 6]])
    assert not flips(fn)


@pytest.mark.parametrize("canonical", [False, True])
@pytest.mark.parametrize(("axis", "native"), [(0, "c"), (1, "python"), (None, "python")])
@pytest.mark.parametrize("before", [lambda x: x, lambda x: 1 - x])
def test_cumprod_gradient_against_differences(before, axis, native, canonical, rng):
    values, weights = rng.integers(3, size=(4, 5)).astype(float), rng.normal(size=(4, 5))
    x = like(values)
    cost = (pt.cumprod(before(x), axis).reshape((4, 5)) * weights).sum()
    gradient = pt.grad(cost, x)
    gradient = rewrite_graph(gradient, clone=True) if canonical else gradient
    [x_in] = pytensor.graph.traversal.explicit_graph_inputs([gradient])
    got = compiled([x_in], gradient, native)(values)

    def exact(v):
        return (np.cumprod(before(v), axis).reshape(4, 5) * weights).sum()

    # The cost is linear in each entry, so a difference is exact.
    steps = np.eye(20).reshape(20, 4, 5)
    assert_same([got.ravel()], [[exact(values + step) - exact(values) for step in steps]])


def test_cumprod_under_a_log_survives_underflow():
    x = pt.dvector()
    gradient = pt.grad(pt.log(x.cumprod()).sum(), x)
    with fastpath.disabled():
        expected = compiled([x], gradient)(np.full(3, 1e-200))
    assert_same([compiled([x], gradient)(np.full(3, 1e-200))], [expected])


@pytest.mark.parametrize("dtype", ["bool", "int8", "complex128"])
def test_a_nested_sum_without_a_kernel_is_left_alone(dtype):
    value = np.full(5, 20).astype(dtype)
    x = like(value)
    out = x[::-1].cumsum().real.astype("float64").cumsum()[::-1]
    check({x: value}, [out])


@pytest.mark.parametrize("length", [1, 5])
def test_a_flipped_sum_of_a_repeated_value_is_turned_once(length):
    x = pt.dscalar()
    check({x: 2.0}, [pt.full(length, x)[::-1].cumsum()[::-1]])
