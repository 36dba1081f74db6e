"""One function may be called from several threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from pytensor_fastpath.link import steps
from tests.helpers import MODES, run_python

pytestmark = pytest.mark.compiles


class Calling(Op):
    """Passes its input on, after a call of a function."""

    def __init__(self, function):
        self.function = function

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        self.function()
        outputs[0][0] = inputs[0].copy()


def in_threads(call, count=4):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(call, range(count)))


@pytest.fixture(autouse=True)
def no_forced_switches():
    """Those can part a call from its arguments within PyTensor itself."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(100)
    yield
    sys.setswitchinterval(before)


def pause():
    threading.Event().wait(1e-4)


@pytest.mark.parametrize("calls_before_stock", [1, 10**6])
@pytest.mark.parametrize("mode", ["cvm", "numba"])
def test_calls_and_updates_do_not_mix(mode, calls_before_stock, monkeypatch):
    monkeypatch.setattr(steps, "_CALLS_PER_NODE", calls_before_stock)
    x, calls = pt.dvector(), pytensor.shared(0)
    middle = Calling(pause)(x + calls * 0.0) if calls_before_stock > 1 else pt.unique(x)[0]
    fn = pytensor.function([x], (middle * x).sum(), updates={calls: calls + 1}, mode=MODES[mode])
    found = in_threads(lambda k: {float(fn(np.full(5, k + 0.0))) for _ in range(20)})
    assert found == [{5.0 * k * k} for k in range(4)] and calls.get_value() == 80


@pytest.mark.parametrize("mode", ["cvm", "numba", "stock cvm"])
@pytest.mark.parametrize("middle", [pt.sin, pt.neg, lambda x: x[::-1].cumsum()])
def test_long_kernels_do_not_mix(middle, mode):
    x = pt.dvector()
    fn = pytensor.function([x], (middle(pt.exp(x)) * x).sum(), mode=MODES[mode])
    arguments = [np.full(200_000, k + 1.0) for k in range(4)]
    expected = [{float(fn(value))} for value in arguments]
    assert in_threads(lambda k: {float(fn(arguments[k])) for _ in range(20)}) == expected


def test_the_results_leave_with_the_call():
    x = pt.dvector()
    fn = pytensor.function([x], [x.sum(), pt.exp(x).sum()])
    fn.input_storage[0].data = np.zeros(3)
    assert fn.vm() == [0, 3]


def test_a_draw_waits_for_the_lock_of_its_generator():
    generator = pytensor.shared(bits := np.random.default_rng(0), borrow=True)
    following, draw = pt.random.normal(size=3, rng=generator).owner.outputs
    fn = pytensor.function([], pt.exp(draw), updates={generator: following})
    fn()
    with ThreadPoolExecutor(1) as pool:
        with bits.bit_generator.lock:
            drawn = pool.submit(fn)
            threading.Event().wait(0.05)
            assert not drawn.done()
        expected = np.exp(np.random.default_rng(0).normal(size=6)[3:])
        np.testing.assert_allclose(drawn.result(), expected)


@pytest.mark.skipif(sys.version_info < (3, 13), reason="it has no `_interpreters`")
def test_nested_kernels_after_a_subinterpreter():
    assert (
        run_python("""
        import _interpreters, numpy as np, pytensor, pytensor.tensor as pt, pytensor_fastpath
        x = pt.dvector()
        z = pt.exp(pt.sin(x))
        fn = pytensor.function([x], pt.log(pt.exp(-((z[:, None] - z) ** 2)).sum(1)).sum())
        expected = fn(points := np.linspace(0, 1, 30_000))
        _interpreters.destroy(_interpreters.create())
        print(fn(points) == expected)
    """)
        == "True"
    )
