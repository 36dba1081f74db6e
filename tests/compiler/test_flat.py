import numpy as np
import pytest

from pytensor_fastpath.compiler.ir import statements as st
from pytensor_fastpath.compiler.ir.expressions import Op, select
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.printer import show
from pytensor_fastpath.compiler.schedule import arrays, indexing, reductions
from pytensor_fastpath.compiler.schedule.recurrences import Loop
from tests.compiler.common import MACHINES, computed, loaded, scheduled


def mapped(function, *operands, dtype="float64"):
    return arrays.elementwise(function, dtype, *operands)


def exp(x):
    return mapped(lambda a: table.call("exp", a), x)


def total(x, *axes):
    return reductions.reduced(x, Op.ADD, axes or range(len(x.shape)))


def statements(kernel, kind):
    return [s for s in st.nested(kernel.body) if isinstance(s, kind)]


def loops_over(kernel, length):
    return [s for s in statements(kernel, st.For) if s.stop.value == length]


def largest_scratch(kernel):
    return max((s.size.value for s in statements(kernel, st.Allocate)), default=0)


def poisson(effects, labels, counts):
    labels = indexing.checked(labels, effects.shape[0])
    eta = indexing.gathered(effects, [labels])
    slope = mapped(lambda y, mean: y - mean, counts, exp(eta))
    value = total(mapped(lambda y, a, mean: y * a - mean, counts, eta, exp(eta)))
    return value, indexing.scattered(mapped(lambda a: a * 0, effects), [labels], slope, Op.ADD)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("rows", [1, 3, 8, 13, 1003])
def test_gather_formula_sum_and_scatter(machine, rows, rng):
    effects, labels, counts = rng.normal(size=5), rng.integers(-5, 5, rows), rng.random(rows)
    value, slope = computed(poisson, effects, labels, counts, machine=machine)
    eta = effects[labels]
    np.testing.assert_allclose(value, (counts * eta - np.exp(eta)).sum())
    np.testing.assert_allclose(slope, np.bincount(labels % 5, counts - np.exp(eta), 5))


def test_a_value_and_its_gradient_share_a_loop_and_store_no_rows():
    def regression(b, x):
        mean = exp(mapped(lambda p, q: p * q, b, x))
        return total(mean), total(mapped(lambda p, q: p * q, mean, x))

    kernel = scheduled(regression, np.ones(1), np.ones(5000))
    assert len(loops_over(kernel, 5000)) == 1 and largest_scratch(kernel) < 100


def test_a_short_axis_stays_in_registers(rng):
    def softmax_sums(x):
        return [total(mapped(lambda a, b: a / b, exp(x), total(exp(x), 1)), 0)]

    x = rng.normal(size=(1000, 4))
    kernel = scheduled(softmax_sums, x)
    assert len(loops_over(kernel, 1000)) == 1 and largest_scratch(kernel) < 100
    expected = (np.exp(x) / np.exp(x).sum(1, keepdims=True)).sum(0, keepdims=True)
    np.testing.assert_allclose(loaded(kernel)(x)[0], expected)


def test_only_a_costly_value_is_kept_for_a_later_loop():
    def normalised(x):
        return [mapped(lambda a, b: a / b, x, total(x))]

    x = np.ones(5000)
    assert largest_scratch(scheduled(lambda x: normalised(exp(x)), x)) == 5000
    assert largest_scratch(scheduled(lambda x: normalised(mapped(lambda a: a + 1, x)), x)) < 100


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("shape", [(17, 50), (50, 17), (3, 301), (14, 15, 16)])
def test_reductions_along_every_axis_at_once(machine, shape, rng):
    def build(x):
        ops = (Op.ADD, Op.MAXIMUM)
        return [reductions.reduced(x, op, [n]) for n in range(len(shape)) for op in ops]

    x = -rng.random(shape)
    expected = [f(x, n, keepdims=True) for n in range(len(shape)) for f in (np.sum, np.max)]
    for a, b in zip(computed(build, x, machine=machine), expected, strict=True):
        np.testing.assert_allclose(a, b)


@pytest.mark.parametrize("last", [1.0, -1.0])
def test_a_check_of_all_rows_needs_no_loop_of_its_own(last):
    def build(x):
        holds = reductions.reduced(mapped(lambda a: a > 0, x, dtype="bool"), Op.AND, [0])
        return [total(mapped(lambda flag, a: select(flag, a, 7), holds, x))]

    x = np.r_[np.ones(999), last]
    kernel = scheduled(build, x)
    assert len(loops_over(kernel, 1000)) == 1
    assert loaded(kernel)(x)[0] == (1000 if last > 0 else 7000)


def test_a_recurrence_swaps_its_states_at_once():
    def fibonacci(start):
        loop = Loop(start.formula, 10)
        a, b = loop.carry(start), loop.carry(start)
        loop.update(a, b)
        loop.update(b, mapped(lambda p, q: p + q, a, b))
        return loop.collect(a, 4), loop.last(a)

    history, last = computed(fibonacci, np.ones(()))
    assert history.tolist() == [13, 21, 34, 55] and last == 89


def test_only_long_loops_release_the_gil_and_use_threads():
    short, long = (scheduled(lambda x: [total(exp(x))], np.empty(n)) for n in (1000, 10**6))
    assert not statements(short, st.ReleaseGil | st.Parallel)
    assert statements(long, st.ReleaseGil) and statements(long, st.Parallel)


def test_a_kernel_can_be_read():
    text = show(scheduled(lambda x: [total(exp(x))], np.empty(64), machine="avx512"))
    assert text.startswith("kernel(x0: float64[x0.length0]) -> (y0: float64[1])")
    assert "for i in range(0, 64, 8):" in text and "exp(x0[i :+8])" in text
