"""Scans that end on a condition, and series that do."""

import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan import until

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from tests.fusion.common import kernels, left_to_stock
from tests.helpers import assert_same, compiled, like, literal, reasons, with_gradient

backends = pytest.mark.parametrize("mode", ["numba", "cvm"])


def scan(step, sequences, start, *parameters, **options):
    return pytensor.scan(step, sequences, start, list(parameters), return_updates=False, **options)


def newton(a, y):
    def step(x, a):
        return (new := (x + a / x) / 2), until(abs(new - x).max() < 1e-9)

    return scan(step, None, [a + pt.abs(y[:3])], a, n_steps=1000)


def first_passage(a, y):
    def step(y, level, a):
        return [level + pt.abs(y), pt.sin(level * a)], until(level > a)

    return pt.add(*scan(step, [y], [a / 9, None], a))


def two_taps(a, y):
    def step(u, v, a):
        return u * a / (1 + a) + v, until(v > a)

    return scan(step, None, [{"initial": pt.abs(y[:2]), "taps": [-2, -1]}], a, n_steps=12)


USES = {
    "last": lambda x, *wrt: [x[-1]],
    "last two": lambda x, *wrt: [x[-2:]],
    "all": lambda x, *wrt: [x, x.shape[0]],
    "gradient": lambda x, *wrt: with_gradient(x[-1], *wrt),
}


@backends
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("loop", [newton, first_passage, two_taps])
def test_a_scan_stops_where_stocks_does(loop, use, mode, rng):
    values = rng.normal(size=60)
    inputs = [pt.dscalar(), like(values)]
    outputs = USES[use](loop(*inputs), *inputs)
    fn = compiled(inputs, outputs, mode)
    with fastpath.disabled():
        expected = compiled(inputs, outputs)
    assert "Scan" not in left_to_stock(fn)
    # From the first step to none, for which PyTensor 2's gradient raises.
    for limit in (1e-3, 2.0, 7.5, 30.0, *[1e6] * (compat.VERSION >= (3,))):
        assert_same(fn(limit, values), expected(limit, values), 1e-9)


def test_a_scan_whose_last_state_is_read_runs_once():
    a, y = pt.dscalar(), pt.vector(shape=(60,))
    assert len(kernels(compiled([a, y], [newton(a, y)[-1]], "numba"))) == 1


def test_a_large_or_random_scan_is_not_run_twice():
    x = pt.vector(shape=(3000,))
    large = scan(lambda x: (pt.tanh(x), until(x[0] < 0.1)), None, [x], n_steps=9)
    assert "keeps its steps" in reasons(large, "numba")

    def step(level, generator):
        generator, change = pt.random.normal(rng=generator).owner.outputs
        return [level + change, generator], until(level > 1)

    walk, _ = scan(step, None, [x[0], pytensor.shared(np.random.default_rng(0))], n_steps=9)
    assert "keeps its steps" in reasons(walk, "numba")


def test_a_bad_index_that_decides_where_a_scan_stops_raises():
    i, limits = pt.lscalar(), pt.vector(shape=(3,))
    counts = scan(lambda n, x, i: (n + 1, until(n > x[n + i])), None, [i * 0], limits, i, n_steps=9)
    fn = compiled([i, limits], [counts[-1]], "numba")
    assert fn(0, [5.0, 0.0, 0.0]) == [2]
    with pytest.raises(IndexError):
        fn(2, [5.0, 0.0, 9.0])


def _student_t(x, nu):
    return mpmath.betainc(nu / 2, 0.5, 0, nu / (nu + x * x), regularized=True) / 2


TAILS = {
    "gamma": (
        lambda a: pm.Gamma.dist(a, 1),
        lambda x, a: mpmath.gammainc(a, 0, x, regularized=True),
        [1e-8, 1e-3, 0.3, 1, 2.5, 7, 12, 30, 0.02],
    ),
    "beta": (
        lambda a: pm.Beta.dist(a, 3),
        lambda x, a: mpmath.betainc(a, 3, 0, x, regularized=True),
        [1e-12, 1e-4, 0.05, 0.3, 0.5, 0.7, 0.9, 0.99, 0.999],
    ),
    "student t": (
        lambda a: pm.StudentT.dist(a, 0, sigma=1),
        _student_t,
        [-500, -100, -40, -9, -4, -2, -1, -0.3, -0.01],
    ),
}


@backends
@pytest.mark.parametrize("name", TAILS)
def test_the_gradient_of_a_tail_is_a_series_in_the_kernel(name, mode):
    (distribution, exact, points), a, x = TAILS[name], pt.dvector(), pt.dvector()
    log_tail = pm.logcdf(distribution(a), x)
    fn = compiled([a, x], [log_tail, pt.grad(log_tail.sum(), a)], mode)
    assert not left_to_stock(fn)
    shapes, points = (grid.ravel() for grid in np.meshgrid([0.4, 3.0, 25.0], points))
    with mpmath.workdps(40):
        tails = [lambda a, x=x: mpmath.log(exact(mpmath.mpf(x), a)) for x in points]
        values = [float(f(mpmath.mpf(a))) for f, a in zip(tails, shapes, strict=True)]
        slopes = [float(mpmath.diff(f, a)) for f, a in zip(tails, shapes, strict=True)]
    got = fn(shapes, points)
    np.testing.assert_allclose(got[0], values, 1e-10, 1e-14)
    if name == "gamma" and compat.VERSION < (3,):  # whose series ends too soon in the tail
        slopes = literal([a, x], pt.grad(log_tail.sum(), a))(shapes, points)
    np.testing.assert_allclose(got[1], slopes, 1e-5, 1e-9)  # stock's series stop at about this


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_a_running_sum_that_decides_when_to_stop(backend):
    x = pt.dvector()
    sums = pytensor.scan(
        lambda a, s: (s + a, until(s > 3)), [x], [pt.zeros(())], return_updates=False
    )
    assert_same(compiled([x], [sums], backend)(np.ones(9)), [np.arange(1.0, 6)])
    assert compiled([x], [sums[-1]], backend)(np.ones(9)) == [5]
    slopes = [pt.grad(sums[-1], x)]
    assert_same(compiled([x], slopes, backend)(np.ones(9)), literal([x], slopes)(np.ones(9)))
