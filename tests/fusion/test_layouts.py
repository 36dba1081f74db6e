"""A kernel reads a large argument where it lies, by a version that is compiled for its strides."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.rewrites.fusion.ops import FusedLoops
from tests.fusion.common import check_fused, fused, kernels
from tests.helpers import assert_same, compiled, like, literal

LAYOUTS = {
    "fortran": np.asfortranarray,
    "every other": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "rolled axes": lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0),
}


@pytest.fixture
def versions(monkeypatch):
    """Those that are compiled besides the first. No kernel is found in a cache."""
    found, build, key, salt = [], FusedLoops._version, FusedLoops.cache_key, uuid4().hex

    def noting(op, machine, version=None):
        found.extend([version] if version else [])
        return build(op, machine, version)

    monkeypatch.setattr(FusedLoops, "_version", noting)
    monkeypatch.setattr(FusedLoops, "cache_key", lambda op, node: key(op, node) + salt)
    return found


@pytest.mark.parametrize("shape", [(37, 61), (203, 5), (9, 1, 14, 13), (1025,)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same(layout, shape, rng):
    x = like(value := LAYOUTS[layout](rng.normal(size=shape)))
    shares = x * x / (x * x).sum(0, keepdims=True)
    outputs = [x.sum(), shares, x.max(-1), (2 * x).ravel() + 1, x[np.array([3, 0, 3])] + 1]
    check_fused({x: value}, outputs)


@pytest.mark.parametrize(("backend", "keeps_order"), [("cvm", True), ("numba", False)])
def test_a_fortran_argument_is_not_copied(backend, keeps_order, versions, rng):
    x = like(value := np.asfortranarray(rng.normal(size=(300, 20))))
    fn = compiled([x], [(x * x).sum(0), 2 * x + 1], backend)
    for given in (value, value, np.ascontiguousarray(value), value):
        sums, line = fn(given)
        assert_same([sums, line], [(value**2).sum(0), 2 * value + 1])
    assert [version.strides for version in versions] == [((0, 0, 1), (0, 1, 300))]
    assert line.flags.f_contiguous == keeps_order and line.flags.c_contiguous != keeps_order


def test_a_shared_matrix_may_change_its_order(rng):
    table = np.asfortranarray(rng.normal(size=(2000, 10)))
    X, b = pytensor.shared(table, shape=table.shape), like(weights := rng.normal(size=10))
    fn = compiled([b], [pt.tanh(X @ b).sum()], "cvm")
    for value in (table, np.ascontiguousarray(table + 1)):
        X.set_value(value)
        assert fn(weights) == pytest.approx([np.tanh(value @ weights).sum()])


def test_small_arguments_and_those_of_slow_kernels_are_copied(versions, rng):
    x, y = like(small := rng.normal(size=(20, 9)).T), like(large := rng.normal(size=1200)[::2])
    check_fused({x: small}, [(x * x).sum()])
    check_fused({y: large}, [pt.exp(y[:, None] * y).sum()])
    assert not versions


def test_the_versions_are_few_however_many_the_layouts(versions, rng):
    x, values = pt.vector(shape=(600,)), rng.normal(size=600 * 20)
    [node] = kernels(fused([x], [(x * x).sum()]))
    kernel = node.op.get_params(node)
    views = [values[::step][:600] for step in range(1, 21)]
    with ThreadPoolExecutor(2) as pool:
        got = [result for [result] in pool.map(kernel, views)]
    np.testing.assert_allclose(got, [view @ view for view in views])
    assert len(versions) <= 10


def test_a_stride_that_is_no_multiple_of_an_entry(rng):
    records = np.zeros(600, [("value", "float64"), ("label", "int32")])
    records["value"] = rng.normal(size=600)
    x = like(records["value"])
    [node] = kernels(fused([x], [(x * x).sum()]))
    assert_same(node.op.get_params(node)(records["value"]), [(records["value"] ** 2).sum()])


def test_a_wrong_shape_in_another_layout_is_refused():
    x = pt.matrix(shape=(30, 40))
    [node] = kernels(fused([x], [(x * x).sum()]))
    with pytest.raises(AssertionError, match="shape differs"):
        node.op.get_params(node)(np.ones((40, 29)).T)


def test_an_interrupt_while_a_version_compiles_reaches_the_caller(versions, monkeypatch, rng):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    x = like(value := rng.normal(size=(30, 40)).T)
    fn = fused([x], [(x * x).sum()])
    fn(np.ascontiguousarray(value))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pytensor_fastpath.compiler.schedule.flat.schedule", interrupted)
        fn(value)
    assert_same(fn(value), literal([x], [(x * x).sum()])(value))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32"])
@pytest.mark.parametrize("size", [31, 64, 65, 1001])
def test_narrow_integers_in_many_lanes(dtype, size, rng):
    x = like(value := rng.integers(2, size=size).astype(dtype))
    outputs = [(x > 1).any(), (x < 2).all(), (x * x).max(), x + x, pt.eq(x, 0)]
    check_fused({x: value}, outputs)
    check_fused({x: value}, [x.sum(dtype=dtype, acc_dtype=dtype)])
