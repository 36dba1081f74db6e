"""Functions that our linker runs behave as those of PyTensor's linkers."""

import copy
import pickle
import threading
from unittest.mock import patch

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import Elemwise

import pytensor_fastpath as fastpath
from pytensor_fastpath.link import steps
from tests.helpers import MODES, foreign_sort, run_python

X = np.linspace(0, 1, 7)


@pytest.fixture(params=["cvm", "numba"])
def mode(request):
    return MODES[request.param]


def is_ours(fn):
    return type(fn.vm).__module__.startswith("pytensor_fastpath")


class Twice(Op):
    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        if (inputs[0] < 0).any():
            raise ArithmeticError("it is negative")
        outputs[0][0] = 2 * inputs[0]


@pytest.mark.compiles
@pytest.mark.smoke
def test_neither_numba_nor_a_c_compiler_runs():
    printed = run_python("""
        import sys, numpy as np, pytensor, pytensor.tensor as pt, pytensor_fastpath
        from pytensor.link.c.cmodule import GCC_compiler
        from pytensor.link.numba.linker import NumbaLinker
        GCC_compiler.compile_str = NumbaLinker.jit_compile = None
        x = pt.dvector()
        print(pytensor.function([x], pt.grad(pt.logsumexp(x), x))(np.zeros(4)))
    """)
    assert printed == "[0.25 0.25 0.25 0.25]"


def test_the_switch_and_a_tag_leave_it_to_stock(mode):
    x, mode = pt.dvector(), pytensor.compile.get_mode(mode)
    assert is_ours(pytensor.function([x], pt.exp(x).sum(), mode=mode))
    own = pytensor.function([x], pt.exp(x).sum(), mode=mode.excluding("fastpath_linker"))
    assert not is_ours(own) and own(X) == pytest.approx(np.exp(X).sum())
    with fastpath.disabled():
        assert is_ours(pytensor.function([x], pt.exp(x).sum(), mode=fastpath.mode(mode)))
        assert not is_ours(pytensor.function([x], x, mode=mode))


def test_updates_and_givens(mode):
    total, x, y, scale = pytensor.shared(np.zeros(7)), pt.dvector(), pt.dvector(), pt.dscalar()
    fn = pytensor.function(
        [x, scale],
        [total.sum(), x],
        updates={total: total + scale * y},
        givens={y: pt.sqrt(x)},
        mode=mode,
    )
    assert is_ours(fn) and fn(X, 2.0)[0] == 0
    before, same = fn(X, 3.0)
    assert before == pytest.approx(2 * np.sqrt(X).sum()) and not np.shares_memory(same, X)
    np.testing.assert_allclose(total.get_value(), 5 * np.sqrt(X))
    total.set_value(np.ones(2))
    assert fn(X[:2], 2.0)[0] == 2


def test_a_result_is_not_overwritten_by_the_next_call(mode):
    x = pt.dvector()
    fn = pytensor.function([x], [pt.exp(x), Twice()(pt.exp(x)), foreign_sort(x)], mode=mode)
    first = fn(X)
    fn(X + 1)
    np.testing.assert_allclose(first, [np.exp(X), 2 * np.exp(X), X])


def test_trusted_input_of_another_kind(mode):
    x, scale = pt.dvector(), pt.dscalar()
    fn = pytensor.function([x, scale], (x * scale).sum(), mode=mode, trust_input=True)
    assert fn(np.arange(4), 2.0) == fn([1.0, 5.0], np.float64(2)) == 12
    with pytest.raises(TypeError, match="number of axes"):
        fn(np.eye(2), 2.0)


def test_copies_and_pickles(mode):
    weights, other, x = pytensor.shared(X), pytensor.shared(2 * X), pt.dvector()
    fn = pytensor.function([x], Twice()(x * weights).sum(), mode=mode)
    for twin in (fn.copy(), copy.copy(fn), copy.deepcopy(fn), pickle.loads(pickle.dumps(fn))):
        assert is_ours(twin) and twin(X) == pytest.approx(2 * X @ X)
    assert fn.copy(swap={weights: other})(X) == pytest.approx(4 * X @ X)


def test_a_profile_counts_the_calls(mode):
    x, profile = pt.dvector(), pytensor.compile.ProfileStats(atexit_print=False)
    fn = pytensor.function([x], pt.exp(x).sum(), mode=mode, profile=profile)
    assert [fn(X), fn(X)] == pytest.approx([np.exp(X).sum()] * 2) and profile.fct_callcount == 2


def test_an_error_names_its_node(mode):
    x = pt.dvector()
    fn = pytensor.function([x], pt.exp(Twice()(x - 1)), mode=mode)
    verbose = pytensor.config.change_flags(exception_verbosity="high")
    with verbose, pytest.raises(ArithmeticError) as raised:
        fn(X)
    assert "Apply node that caused the error: Twice" in "".join(
        [str(raised.value), *getattr(raised.value, "__notes__", ())]
    )
    np.testing.assert_allclose(fn(X + 1), np.exp(2 * X))


@pytest.mark.compiles
def test_numba_code_can_call_it():
    x = pt.dvector()
    inner = pytensor.function([x], pt.exp(x).sum(), mode="NUMBA").vm.jit_fn
    assert numba.njit(lambda x: inner(x)[0].item() + 1)(X) == pytest.approx(np.exp(X).sum() + 1)


def test_a_long_run_has_its_foreign_nodes_compiled(mode, monkeypatch):
    monkeypatch.setattr(steps, "_CALLS_PER_NODE", 3)
    x, calls = pt.dvector(), pytensor.shared(0)
    moduli = abs(x + 1j)
    with patch.object(Elemwise, "perform", autospec=True, side_effect=Elemwise.perform) as perform:
        fn = pytensor.function([x], Twice()(moduli).sum(), updates={calls: calls + 1}, mode=mode)
        for n in range(20):
            perform.reset_mock()
            assert fn(X / (1 + n)) == pytest.approx(2 * np.hypot(X / (1 + n), 1).sum())
    assert not perform.called and calls.get_value() == 20


def test_threads_may_share_a_program(mode):
    x, found = pt.dvector(), {}
    fn = pytensor.function([x], pt.exp(x).cumsum(), mode=mode)

    def call(own, n):
        found[n] = [own(np.zeros(n))[-1] for _ in range(200)]

    threads = [threading.Thread(target=call, args=(fn.copy(), n)) for n in (3, 60, 700, 20_000)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert {n: set(sums) for n, sums in found.items()} == {n: {n} for n in (3, 60, 700, 20_000)}


@pytest.mark.skipif(pytensor.__version__ >= "3", reason="only PyTensor 2 has the option")
@pytest.mark.filterwarnings("ignore:output_subset")
def test_a_subset_of_the_outputs(mode):
    x = pt.dvector()
    for second in (pt.exp(x), foreign_sort(pt.exp(x))):
        fn = pytensor.function([x], [x.sum(), second], mode=mode)
        np.testing.assert_allclose(fn(X, output_subset=[1]), [np.exp(X)])
