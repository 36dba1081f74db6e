"""A node that the compiler does not translate is called from native code, which then goes on."""

import pickle
import signal
from unittest.mock import patch

import numba
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import wrap_py
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch import numba_funcify

from pytensor_fastpath.compiler.foreign import clocks
from pytensor_fastpath.compiler.frontend import fallback
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from tests.data.test_nutpie import SHORT, log_density
from tests.fusion.common import check_fused, fused, left_to_stock
from tests.helpers import MODES, literal, run_python

pytestmark = pytest.mark.compiles
ROWS = np.random.default_rng(0).normal(size=(40, 3))
rows, start = pt.dmatrix("rows"), pt.dvector("start")


class Numpy(Op):
    """A user's Op that says nothing about its shapes."""

    def __init__(self, function, ndim=1, slope=None):
        self.function, self.ndim, self.slope, self.calls = function, ndim, slope, 0

    def make_node(self, *inputs):
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=[None] * self.ndim)])

    def perform(self, node, inputs, outputs):
        self.calls += 1
        outputs[0][0] = self.function(*inputs)

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * Numpy(self.slope)(*inputs)]

    L_op = pullback if pytensor.__version__ < "3" else Op.L_op


class Shaped(Numpy):
    def infer_shape(self, *arguments):
        return [arguments[-1][0]]


class Batchable(Numpy):
    gufunc_signature = "(n)->(m)"


class Jitted(Op):
    __props__ = ()
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = _checked_roll(inputs[0])


def _checked_roll(x):
    if x[0] > 50:
        raise OverflowError("it is too large")
    return x[::-1]


numba_funcify.register(Jitted, lambda op, **unused: numba.njit(_checked_roll))


def scanned(step, *outputs):
    return pytensor.scan(step, [rows], list(outputs or [start]), return_updates=False)


def without_interpreting():
    return patch.object(Subgraph, "function", side_effect=AssertionError)


@pytest.mark.parametrize("op", [Numpy, Shaped])
def test_in_a_scan_with_its_gradient(op):
    states = scanned(
        lambda row, state: 0.5 * op(np.tanh, 1, lambda x: np.cosh(x) ** -2)(state + row)
    )
    outputs = [states, *pt.grad((states**2).sum(), [rows, start])]
    fn = check_fused({rows: ROWS, start: ROWS[0]}, outputs)
    expected = literal([rows, start], outputs)(ROWS[:7, :2], ROWS[0, :2])
    with without_interpreting():
        for got, right in zip(fn(ROWS[:7, :2], ROWS[0, :2]), expected, strict=True):
            np.testing.assert_allclose(got, right)


def test_a_wrapped_function_in_a_scan():
    op = wrap_py([pt.dvector], [pt.dvector])(lambda x: np.cumsum(x) / 4)
    with without_interpreting():
        check_fused({rows: ROWS, start: ROWS[0]}, [scanned(lambda row, state: op(state + row))])


def test_on_numba_an_op_without_shapes_may_stand_in_a_branch():
    def step(row, state):
        return pytensor.ifelse(row[0] > 0, Numpy(np.cumsum)(state) / 4, state + row)

    with without_interpreting():
        check_fused({rows: ROWS, start: ROWS[0]}, [scanned(step)])


def test_only_an_op_without_shapes_is_run_once_more():
    ops = Numpy(np.sin), Shaped(np.cos)
    fn = fused([rows, start], [scanned(lambda row, state: ops[0](ops[1](state + row)))])
    fn(ROWS, ROWS[0]), fn(ROWS, ROWS[1])
    assert [op.calls for op in ops] == [81, 81]  # the second leads up to the first


SHAPES = {
    "longer": (lambda x: np.append(x, 1), 1),
    "a list": (lambda x: [1, x[0]], 1),
    "a number": (lambda x: float(x[0]), 0),
    "transposed": (lambda x: np.outer(x[:2], x).T, 2),
    "its own input": (lambda x: x, 1),
}


@pytest.mark.parametrize("name", SHAPES)
def test_results_of_any_shape_and_layout(name):
    function, ndim = SHAPES[name]
    results = scanned(
        lambda row, state: [state + row, Numpy(*SHAPES[name])(state[::-1])], start, None
    )
    fn = fused([rows, start], [results[1]])
    states = np.cumsum([ROWS[0], *ROWS[:-1]], 0)
    with without_interpreting():
        np.testing.assert_allclose(fn(ROWS, ROWS[0])[0], [function(x[::-1]) for x in states])


def test_in_a_batch():
    op = Batchable(lambda x: np.append(np.sort(x), x.sum()))
    batch = pt.blockwise.Blockwise(op)(pt.exp(rows)).sum(0)
    check_fused({rows: ROWS}, [batch])
    short = pt.dmatrix(shape=(4, 3))
    assert left_to_stock(fused([short], [pt.blockwise.Blockwise(op)(short)])) == {"Blockwise"}


def test_the_op_may_keep_and_change_its_inputs():
    seen = []

    def keep(x):
        seen.append(x)
        x[0] = 0
        return x

    fn = fused([rows, start], [scanned(lambda row, state: state + Shaped(keep)(row))])
    fn(given := ROWS.copy(), ROWS[0])
    np.testing.assert_array_equal(given, ROWS)
    np.testing.assert_array_equal(np.array(seen)[:, 1:], ROWS[:, 1:])


@pytest.mark.parametrize("order", "CF")
def test_a_large_operand_is_copied_once_for_all_steps(order, rng):
    seen, table = [], pt.dmatrix()
    op = Numpy(lambda table, x: seen.append(table) or table[:3, :3] @ x)
    states = scanned(lambda row, state: pt.tanh(op(table, op(table * row[0], state))))
    fn = fused([table, rows, start], [states])
    for _ in range(2):
        values = np.asarray(rng.normal(size=(50, 50)), order=order), ROWS, ROWS[0]
        expected = literal([table, rows, start], [states])(*values)
        with without_interpreting():
            np.testing.assert_allclose(fn(*values), expected)
        assert len(set(map(id, seen[-2 * len(ROWS) :]))) == 1 + len(ROWS)


@pytest.mark.parametrize("ndim", [1, 2])
def test_shapes_that_values_decide(ndim, monkeypatch):
    """The second matrix has as many entries as the first."""
    monkeypatch.setattr(Subgraph, "function", lambda self, *_: literal(*self.graph()))
    lengths = [[2, 5], [(2, 3), (3, 2)]][ndim - 1]
    op = Numpy(lambda x: np.ones(lengths[int(x[0] > 0)]), ndim)
    outputs = scanned(
        lambda row, state: [state + op(row).sum(0).max(), op(start + 0 * row)], start, None
    )
    fn = fused([rows, start], outputs)
    for values in ((abs(ROWS), abs(ROWS[0])), (ROWS, -abs(ROWS[0])), (ROWS, abs(ROWS[0]))):
        for got, right in zip(fn(*values), literal([rows, start], outputs)(*values), strict=True):
            np.testing.assert_allclose(got, right, strict=True)


POSITIVE = Batchable(lambda x: x[x > 0])
UNREAD = {
    "summed": lambda: scanned(lambda row, state: state + POSITIVE(row).sum()),
    "counted": lambda: scanned(lambda row, state: state + POSITIVE(row).size),
    "as ones": lambda: scanned(lambda row, state: state + pt.ones_like(POSITIVE(row)).sum()),
    "collected": lambda: scanned(lambda row: POSITIVE(start + 1e-9 * row), None),
    "in a batch": lambda: pt.blockwise.Blockwise(POSITIVE)(start + 1e-9 * rows).sum(1),
    "counted in a batch": lambda: pt.blockwise.Blockwise(POSITIVE)(start + 1e-9 * rows).shape,
    "in an inner graph": lambda: OpFromGraph([start], [POSITIVE(start)])(start),
}


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("name", UNREAD)
def test_a_probed_shape_is_confirmed_even_if_no_entry_is_read(name, sign, monkeypatch):
    monkeypatch.setattr(Subgraph, "function", lambda self, *_: literal(*self.graph()))
    fn, reference = (make([rows, start], [UNREAD[name]()]) for make in (fused, literal))
    for values in ((sign * abs(ROWS), sign * abs(ROWS[0])), (ROWS, ROWS[0])):
        np.testing.assert_allclose(fn(*values)[0], reference(*values)[0], strict=True)


def test_a_gradient_that_reads_only_a_probed_shape():
    states = scanned(lambda row, state: 0.5 * state + Numpy(np.sin, 1, np.cos)(state + row).sum())
    with without_interpreting():
        check_fused({rows: ROWS, start: ROWS[0]}, pt.grad(states[-1, 0], [rows, start]))


def test_calls_that_no_kernel_serves_come_to_be_compiled(monkeypatch):
    monkeypatch.setattr(fallback, "_MOST_INTERPRETED_CALLS", 2)
    c = pt.dscalar()
    fn = fused([c, start, rows], [pytensor.ifelse(c > 0, start + 1, rows.sum(0))])
    with patch.object(Subgraph, "function", autospec=True, side_effect=Subgraph.function) as made:
        for _ in range(2):
            np.testing.assert_allclose(fn(1, np.ones(5), ROWS)[0], np.full(5, 2))
            np.testing.assert_allclose(fn(0, np.ones(5), ROWS)[0], ROWS.sum(0))
    assert ["Numba" in str(call.args[1].linker) for call in made.call_args_list] == [False, True]


class Unusual(Exception):
    pass


def fail_above_two(x):
    if x.max() > 2:
        raise Unusual("above two")
    return x


@pytest.mark.parametrize("mode", ["cvm", "numba"])
@pytest.mark.parametrize("op", [Numpy, Shaped])
def test_an_exception_arrives_as_itself(op, mode):
    total = scanned(lambda row, state: op(fail_above_two)(state * row))[-1]
    fn = pytensor.function([rows, start], total, mode=MODES[mode])
    for first in (3, 1.5):  # in the first step, which a probe runs, and in a later one
        with pytest.raises(Unusual, match="above two"):
            fn(np.full((9, 2), first), np.ones(2))
    np.testing.assert_array_equal(fn(np.ones((9, 2)), np.ones(2)), [1, 1])


def test_a_result_with_other_axes_is_named():
    fn = fused([rows, start], [scanned(lambda row, state: Shaped(np.diag)(state + row))])
    with pytest.raises(TypeError, match="must give an array with 1 axes"):
        fn(ROWS, ROWS[0])


def test_ctrl_c_ends_the_loop(interruptible):
    op = Shaped(lambda x: (op.calls == 5 and signal.raise_signal(signal.SIGINT)) or x)
    fn = fused([rows, start], [scanned(lambda row, state: op(state + row))])
    with pytest.raises(KeyboardInterrupt):
        fn(ROWS, ROWS[0])
    assert op.calls == 5


def test_a_probe_uses_up_no_draws():
    def draws():
        generator = pytensor.shared(np.random.default_rng(0))
        following, noise = pt.random.normal(size=(30, 2), rng=generator).owner.outputs
        states = pytensor.scan(lambda e, x: op(x + e), noise, np.zeros(2), return_updates=False)
        return pytensor.function([], states[-1], updates={generator: following})()

    op = Numpy(np.positive)
    np.testing.assert_allclose(draws(), np.random.default_rng(0).normal(size=(30, 2)).sum(0))


def test_a_numba_form_is_called_in_place_of_python():
    fn = fused([rows, start], [scanned(lambda row, state: Jitted()(state + row))])
    expected = literal([rows, start], scanned(lambda row, state: (state + row)[::-1]))(
        ROWS, ROWS[0]
    )
    np.testing.assert_allclose(fn(ROWS, ROWS[0])[0], expected)
    with patch.object(Jitted, "perform", side_effect=AssertionError):
        np.testing.assert_allclose(fn(ROWS, ROWS[0])[0], expected)
    with pytest.raises(OverflowError, match="too large"):
        fn(ROWS + 10, ROWS[0])


def test_a_numba_form_as_the_first_foreign_call_of_a_process():
    code = """
        import numba, numpy as np, pytensor, pytensor.tensor as pt, pytensor_fastpath
        from pytensor.link.numba.dispatch import numba_funcify

        class Same(pytensor.graph.Op):
            itypes = otypes = (pt.dvector,)
            perform = None
            def infer_shape(self, *arguments): return arguments[-1]

        numba_funcify.register(Same, lambda op, **unused: numba.njit(lambda x: x))
        start = pt.dvector()
        states = pytensor.scan(lambda x: Same()(x + 1), None, start, n_steps=40)[0]
        print(pytensor.function([start], states[-1, 0], mode="NUMBA")([2]))
    """
    assert run_python(code) == "42.0"


def test_a_function_with_a_call_pickles():
    fn = pytensor.function([rows, start], scanned(lambda row, state: Numpy(np.tanh)(state + row)))
    expected = fn(ROWS, ROWS[0])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fn))(ROWS, ROWS[0]), expected)


def test_the_seconds_of_each_foreign_node():
    inner, outer = Shaped(np.sin), Numpy(np.cos)
    fn = pytensor.function([rows, start], outer(scanned(lambda row, x: inner(x + row))[-1]))
    with clocks.timing() as seconds:
        fn(ROWS, ROWS[0])
    assert {node.op for node in seconds} >= {inner, outer} and min(seconds.values()) > 0


def compiled_without_numba(model):
    with patch.object(numba.core.compiler, "compile_extra", side_effect=AssertionError):
        return nutpie.compile_pymc_model(model)


def test_nutpie_calls_python_between_kernels():
    with pm.Model() as model:
        x = pm.Normal("x", pm.Data("centre", np.zeros(3)))
        grown = Numpy(np.exp, 1, np.exp)(x[::-1])
        pm.Potential("pull", -grown.sum())
        pm.Deterministic("positive", Numpy(lambda x: x[x > 0])(x).sum() + 0 * grown)
    compiled = compiled_without_numba(model)
    code, _, gradient = log_density(compiled, ROWS[0])
    assert code == 0
    np.testing.assert_allclose(gradient, -ROWS[0] - np.exp(ROWS[0]))
    posterior = nutpie.sample(compiled.with_data(centre=np.full(3, 2.0)), **SHORT).posterior
    expected = np.maximum(posterior["x"].values, 0).sum(-1)
    np.testing.assert_allclose(posterior["positive"][..., 0], expected)
    assert float(posterior["x"].mean()) == pytest.approx(0.33, abs=0.15)


def test_nutpie_takes_an_exception_for_a_divergence_unless_it_cannot_start():
    with pm.Model() as model:
        x = pm.Normal("x", shape=1)
        shift = pm.Data("shift", 1.0)
        pm.Potential("wall", 1e-9 * Numpy(fail_above_two, 1, np.ones_like)(x + shift))
    compiled = compiled_without_numba(model)
    trace = nutpie.sample(compiled, **SHORT)
    assert trace.posterior["x"].max() <= 1 and trace.sample_stats["diverging"].any()
    # nutpie raises a chain's error at once, so a second chain would run on into the next test.
    with pytest.raises(Unusual, match="above two"):
        nutpie.sample(compiled.with_data(shift=99.0), **SHORT | {"chains": 1})


def test_nutpie_raises_the_exception_of_a_deterministic():
    with pm.Model():
        pm.Deterministic("checked", Numpy(fail_above_two)(pm.Normal("x", 9, shape=1)))
        with pytest.raises(Unusual, match="above two"):
            pm.sample(5, tune=5, chains=1, nuts_sampler="nutpie", progressbar=False)


@pytest.mark.slow
def test_nutpie_runs_numba_forms_without_python():
    with pm.Model() as model:
        x = pm.Normal("x", shape=2)
        pm.Deterministic("turned", pt.exp(Jitted()(x).astype("complex128") * 1j).real)
    compiled = nutpie.compile_pymc_model(model)
    with clocks.timing() as seconds:
        posterior = nutpie.sample(compiled, **SHORT).posterior
    np.testing.assert_allclose(posterior["turned"], np.cos(posterior["x"][..., ::-1]))
    assert not seconds
