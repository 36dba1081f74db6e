"""The renderer and the threads."""

import multiprocessing
import operator
import os
import sys

import numpy as np
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.compiler.codegen import threads
from pytensor_fastpath.compiler.ir import expressions as ex
from pytensor_fastpath.compiler.ir.expressions import Buffer, Op, constant, load
from pytensor_fastpath.compiler.ir.kernels import Kernel, Result, argument
from pytensor_fastpath.compiler.ir.statements import Builder, Error
from pytensor_fastpath.compiler.schedule import arrays, interrupts, reductions
from tests.compiler.common import computed, loaded
from tests.fusion.common import check_native
from tests.fuzz.campaign import bounds_checks
from tests.helpers import check, run_python

DTYPES = ("bool", "int8", "uint8", "int32", "int64", "uint64", "float32", "float64")
OPERATIONS = {
    **{Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply},
    **{Op.LT: operator.lt, Op.LE: operator.le, Op.EQ: operator.eq, Op.NEQ: operator.ne},
    **{Op.MAXIMUM: np.maximum, Op.MINIMUM: np.minimum},
}


def edges(dtype):
    if dtype[0] == "f":
        return np.array([0, 1.5, -2, np.inf, -np.inf, np.nan], dtype)
    return np.array([0, 1, 5, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_operations_are_numpys(dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)))
    with np.errstate(all="ignore"):
        expected = [function(a, b) for function in OPERATIONS.values()]

    def build(x, y):
        return [
            arrays.elementwise(lambda p, q, op=op: ex.apply(op, p, q), known.dtype.name, x, y)
            for op, known in zip(OPERATIONS, expected, strict=True)
        ]

    np.testing.assert_equal(computed(build, a, b), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_are_numpys(dtype):
    x = np.array([0, 1, 2.7, 100, -3 if dtype[0] == "i" else 3]).astype(dtype)
    got = computed(
        lambda x: [arrays.elementwise(lambda a, t=t: ex.cast(a, t), t, x) for t in DTYPES], x
    )
    np.testing.assert_equal(got, [x.astype(t) for t in DTYPES])


def row_sums(is_strided):
    x, code, sums = argument("x", "float64", 2, is_strided), Builder(), Buffer("sums", "float64")
    steps = x.strides or (x.lengths[1], 1)
    with code.loop("i", 0, x.lengths[0]) as i:
        total = code.variable("total", constant(0, "float64"))
        with code.loop("j", 0, x.lengths[1]) as j:
            code.assign(total, total + load(x.buffer, i * steps[0] + j * steps[1]))
        code.require(total >= 0, Error(ArithmeticError, "a sum is negative"))
        code.store(sums, i, total)
    return Kernel([x], [Result(sums, x.lengths[:1])], code.body)


@pytest.mark.parametrize("is_strided", [False, True])
def test_arguments_of_any_length_and_layout(is_strided, rng):
    kernel, x = loaded(row_sums(is_strided)), rng.random((6, 9))
    for view in (x, x.T, x[::-1, ::2], x[:0], x[:, :0], np.broadcast_to(x[0], (3, 9))):
        np.testing.assert_allclose(kernel(view)[0], view.sum(1))
    with pytest.raises(ArithmeticError, match="a sum is negative"):
        kernel(-x)


def test_a_load_after_a_store_sees_it():
    code, out = Builder(), Buffer("out", "int64")
    code.store(out, 0, 1)
    with code.repeat_while(load(out) < 100):
        with code.when(ex.equal(load(out) % 2, 0)):
            code.store(out, 0, load(out) + 1)
        with code.otherwise():
            code.store(out, 0, load(out) * 2)
    assert loaded(Kernel([], [Result(out, ())], code.body))() == [126]


def test_too_much_scratch_memory_is_an_error():
    code, out = Builder(), Buffer("out", "float64")
    code.store(out, 0, load(code.allocate("scratch", "float64", 2**57, is_zeroed=True)))
    with pytest.raises(MemoryError, match="allocate its memory"):
        loaded(Kernel([], [Result(out, ())], code.body))()


def test_the_least_of_the_thread_settings_holds(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr("os.environ", {"OMP_NUM_THREADS": "6,2", "MKL_NUM_THREADS": "x"})
    assert threads.default_limit() == 6
    with monkeypatch.context() as patch:
        patch.setattr("multiprocessing.parent_process", object)
        assert threads.default_limit() == 1
    monkeypatch.setattr(multiprocessing.current_process(), "name", "SpawnProcess-1")
    assert threads.default_limit() == 1


LONG_KERNEL = """
    import os, signal, threading
    import numpy as np
    from tests.compiler.common import loaded, scheduled
    from tests.compiler.test_flat import exp, mapped, poisson, total

    rng = np.random.default_rng(0)
"""


def test_threads_forks_and_other_threads_give_the_same_bits():
    code = """
    values = rng.normal(size=50), rng.integers(50, size=10**6), rng.random(10**6)
    kernel = loaded(scheduled(poisson, *values))
    show = lambda: print(np.concatenate(kernel(*values)).tobytes().hex(), flush=True)
    show()
    (other := threading.Thread(target=show)).start()
    other.join()
    if not os.fork():
        show()
        os._exit(0)
    os.wait()
    """
    outputs = [
        run_python(LONG_KERNEL + code, OMP_NUM_THREADS=n, OPENBLAS_NUM_THREADS=n) for n in "12"
    ]
    lines = "\n".join(outputs).split()
    assert len(lines) == 6 and len(set(lines)) == 1


@pytest.mark.skipif(os.cpu_count() < 2 or sys.platform != "linux", reason="it counts threads")
def test_one_pool_serves_every_thread_and_honours_its_limits():
    code = """
    import threadpoolctl
    from pytensor_fastpath.compiler.codegen import threads

    values = rng.normal(size=50), rng.integers(50, size=10**6), rng.random(10**6)
    kernel = loaded(scheduled(poisson, *values))

    def report():
        before = len(os.listdir("/proc/self/task"))
        for _ in range(5):
            kernel(*values)
        print(len(os.listdir("/proc/self/task")) - before, flush=True)

    def in_a_fork():
        if not os.fork():
            report()
            os._exit(0)
        os.wait()

    with threadpoolctl.threadpool_limits(1, "fastpath"):
        report()
    (other := threading.Thread(target=report)).start()
    other.join()
    for chains in (1, 2):
        with threads.shared(2, chains):
            in_a_fork()
    """
    printed = run_python(LONG_KERNEL + code, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2")
    assert printed.split() == ["0", "1", "1", "0"]


def test_an_interrupt_ends_a_long_kernel():
    code = """
    values = np.zeros((10**7, 1)), np.zeros((1, 10**7))  # which would take days
    kernel = loaded(scheduled(lambda a, b: [total(exp(mapped(lambda p, q: p * q, a, b)))], *values))
    program = kernel.args[0]
    program.linked(program.version_for(values, False), program.address)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        kernel(*values)
    except KeyboardInterrupt:
        print("interrupted")
    """
    assert run_python(LONG_KERNEL + code) == "interrupted"


INTERRUPTED_SCAN = """
    import os, signal, threading
    import pytensor, pytensor.tensor as pt, pytensor_fastpath

    def last(step, start, steps):
        return pytensor.scan(step, outputs_info=[start], n_steps=steps, return_updates=False)[-1]

    start, step = pt.dscalar(), lambda h: pt.sin(h) + 1
    fn = pytensor.function([start], {endless}, mode="NUMBA")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        fn(0.0)
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.compiles
@pytest.mark.parametrize(
    "endless", ["last(step, start, 10**12)", "last(lambda h: last(step, h, 1000), start, 10**9)"]
)
def test_an_interrupt_ends_a_fused_scan(endless):
    assert run_python(INTERRUPTED_SCAN.format(endless=endless)) == "interrupted"


def test_a_loop_that_is_cut_for_interrupts_takes_every_step(monkeypatch, rng):
    monkeypatch.setattr(interrupts, "WORK_BETWEEN_SIGNALS", 50)
    x = rng.normal(size=(101, 203))

    def build(x):
        return [reductions.running(x, Op.ADD, 0), reductions.reduced(x, Op.ADD, [1])]

    for got, expected in zip(computed(build, x), [x.cumsum(0), x.sum(1)[:, None]], strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-12)


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_kernels_of_the_same_inputs_keep_their_own_output_dtypes(backend, rng):
    x = pt.fvector(shape=(700,))
    values = {x: rng.integers(100, size=700).astype("float32")}
    for dtype in ("float64", "float32", "int16"):
        fn = check(values, [(x.max() - x).astype(dtype)], backend)
        assert [type(node.op).__name__ for node in fn.maker.fgraph.apply_nodes] == ["FusedLoops"]
        assert fn(values[x])[0].dtype == dtype


@pytest.mark.parametrize("length", [2, 4, 8])
def test_a_small_array_is_filled_from_its_end(length):
    """The first half waits for a sum, so it is stored last. Bounds checks would part the stores."""
    x = pt.tensor(shape=(length,))
    joined = pt.concatenate([x * x + x.sum(), x - 2])
    with bounds_checks(False):
        check_native({x: np.linspace(-1, 0.5, length)}, [pt.tanh(joined)])
