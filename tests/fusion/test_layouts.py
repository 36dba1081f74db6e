"""A kernel reads a large argument where it lies, by a version that is compiled for its strides."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.ir.printer import show
from pytensor_fastpath.link.launching import run
from tests.fusion.common import check_fused, fused, kernels
from tests.helpers import assert_same, compiled, like, literal

LAYOUTS = {
    "fortran": np.asfortranarray,
    "every other": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "rolled axes": lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0),
}


def program(fn):
    [node] = kernels(fn)
    return node.op.program(node)


@pytest.mark.parametrize("shape", [(37, 61), (203, 5), (9, 1, 14, 13), (1025,)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same(layout, shape, rng):
    x = like(value := LAYOUTS[layout](rng.normal(size=shape)))
    shares = x * x / (x * x).sum(0, keepdims=True)
    outputs = [x.sum(), shares, x.max(-1), (2 * x).ravel() + 1, x[np.array([3, 0, 3])] + 1]
    check_fused({x: value}, outputs)


@pytest.mark.parametrize(("backend", "keeps_order"), [("cvm", True), ("stock numba", False)])
def test_a_fortran_argument_is_not_copied(backend, keeps_order, rng):
    x = like(value := np.asfortranarray(rng.normal(size=(300, 20))))
    fn = compiled([x], [(x * x).sum(0), 2 * x + 1], backend)
    for given in (value, value, np.ascontiguousarray(value), value):
        sums, line = fn(given)
        assert_same([sums, line], [(value**2).sum(0), 2 * value + 1])
    assert len(program(fn).versions) == 2
    assert "fastpath_copy" not in show(program(fn).kernel_for([value], host().machine))
    assert line.flags.f_contiguous == keeps_order and line.flags.c_contiguous != keeps_order


def test_a_shared_matrix_may_change_its_order(rng):
    table = np.asfortranarray(rng.normal(size=(2000, 10)))
    X, b = pytensor.shared(table, shape=table.shape), like(weights := rng.normal(size=10))
    fn = compiled([b], [pt.tanh(X @ b).sum()], "cvm")
    for value in (table, np.ascontiguousarray(table + 1)):
        X.set_value(value)
        assert fn(weights) == pytest.approx([np.tanh(value @ weights).sum()])


def test_a_small_argument_is_copied(rng):
    x = like(small := rng.normal(size=(20, 9)).T)
    fn = check_fused({x: small}, [(x * x).sum(0)])
    fn(np.ascontiguousarray(small))
    assert len(program(fn).versions) == 1


def test_the_versions_are_few_however_many_the_layouts(rng):
    x, values = pt.vector(shape=(600,)), rng.normal(size=600 * 40)
    squares = program(fused([x], [(x * x).sum()]))
    views = [values[::step][:600] for step in range(1, 41)]
    with ThreadPoolExecutor(2) as pool:
        got = [result for [result] in pool.map(partial(run, squares), views)]
    np.testing.assert_allclose(got, [view @ view for view in views])
    assert len(squares.versions) < 20


def test_a_stride_that_is_no_multiple_of_an_entry(rng):
    records = np.zeros(600, [("value", "float64"), ("label", "int32")])
    records["value"] = rng.normal(size=600)
    x = like(values := records["value"])
    assert_same(run(program(fused([x], [(x * x).sum()])), values), [values @ values])


def test_a_wrong_shape_in_another_layout_is_refused():
    x = pt.matrix(shape=(30, 40))
    with pytest.raises(AssertionError, match="shape differs"):
        run(program(fused([x], [(x * x).sum()])), np.ones((40, 29)).T)


def test_an_interrupt_while_a_version_compiles_reaches_the_caller(monkeypatch, rng):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    x = like(value := rng.normal(size=(30, 40)).T)
    fn = fused([x], [(x * x).sum()])
    fn(np.ascontiguousarray(value))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pytensor_fastpath.compiler.codegen.loading.compiled", interrupted)
        fn(value)
    assert_same(fn(value), literal([x], [(x * x).sum()])(value))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32"])
@pytest.mark.parametrize("size", [31, 64, 65, 1001])
def test_narrow_integers_in_many_lanes(dtype, size, rng):
    x = like(value := rng.integers(2, size=size).astype(dtype))
    outputs = [(x > 1).any(), (x < 2).all(), (x * x).max(), x + x, pt.eq(x, 0)]
    check_fused({x: value}, outputs)
    check_fused({x: value}, [x.sum(dtype=dtype, acc_dtype=dtype)])
