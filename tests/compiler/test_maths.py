import platform

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy.special import betainc, expit

from pytensor_fastpath.compiler.ir.maths import table
from tests.compiler import accuracy
from tests.compiler.common import maths
from tests.fusion.common import fused
from tests.helpers import run_python

dtypes = pytest.mark.parametrize("dtype", ["float64", "float32"])
OPERANDS = {
    **dict.fromkeys(("atan2", "fmod", "owens_t", "iv", "ive", "kve", "jv", "remainder"), 2),
    **dict.fromkeys(("gammainc", "gammaincc", "gammaincinv", "gammainccinv"), 2),
    **{"pow": 2, "general_pow": 2, "betainc": 3, "betaincinv": 3, "hyp2f1": 4},
    **{"zeta": 2, "zeta_of_positive": 2},
}


@dtypes
@pytest.mark.parametrize("name", accuracy.FUNCTIONS)
def test_errors_are_within_the_documented_bounds(name, dtype, rng):
    points = accuracy.hard_points(dtype, 40, rng)
    assert accuracy.errors(name, points).max() <= accuracy.FUNCTIONS[name][1]


@dtypes
@pytest.mark.parametrize("name", accuracy.FUNCTIONS)
def test_special_values(name, dtype):
    points = np.r_[accuracy.special_points(dtype), -2, -2.5, -1e30].astype(dtype)
    if name == "lgamma":  # where SciPy differs from the C library, which stock calls
        points = points[(points != -np.inf) & ((points == 0) | ~(abs(points) < 1e-308))]
    got, expected = maths(name, points), accuracy.by_numpy(name, points)
    assert accuracy.ulp(got, expected).max() <= 8
    assert (np.signbit(got) == np.signbit(expected))[(points == 0) & (got == 0)].all()


@dtypes
def test_powers(dtype, rng):
    assert accuracy.power_errors(dtype, 600, rng).max() <= accuracy.POWER_ULP
    special = np.r_[accuracy.special_points(dtype), 2, -2, 0.5, -3, 10].astype(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(special, special))
    with np.errstate(all="ignore"):
        assert accuracy.ulp(maths("pow", x, y), x.astype("float64") ** y).max() <= 2


@dtypes
@pytest.mark.parametrize(
    "exponent", [2, 3, 4, 15, 32, -1, -2, -7, 0.5, 1.5, 2.5, 15.5, -0.5, -1.5, -31.5, 33, -80.5]
)
def test_constant_powers(exponent, dtype, rng):
    assert accuracy.constant_power_errors(exponent, dtype, 100, rng).max() <= accuracy.HALVES_ULP


@pytest.mark.parametrize("exponent", [0.3, 11.9, -15.9, 31.9])
def test_other_constant_powers(exponent, rng):
    assert accuracy.constant_power_errors(exponent, "float64", 700, rng).max() <= accuracy.POWER_ULP


def test_a_constant_power_of_zero_is_one():
    assert (accuracy.constant_powers(accuracy.special_points("float64"), 0) == 1).all()


@pytest.mark.parametrize("name", sorted(set(table.FUNCTIONS) - {"floor_divide", "pow_by_squaring"}))
def test_every_form_has_its_meaning(name, rng):
    points = rng.uniform(0.05, 0.95, (OPERANDS.get(name, 1), 11))
    points += {"acosh": 1, "log1mexp": -1, "ndtri_exp": -1}.get(name, 0)
    points[0] += name.startswith("zeta")
    expected = table.FUNCTIONS[name].meaning(*points)
    np.testing.assert_allclose(maths(name, *points), expected, rtol=1e-13)


def test_a_rare_lane_does_not_change_its_neighbours(rng):
    points = rng.uniform(0.1, 5, 600)
    spoiled = np.where(np.arange(600) % 7, points, np.resize([np.nan, -np.inf, 1e308, -3.0], 600))
    for name in accuracy.FUNCTIONS:
        sign = -1 if name == "log1mexp" else 1
        same = maths(name, sign * points) == maths(name, sign * spoiled)
        assert same[np.arange(600) % 7 > 0].all(), name


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names CPUs of x86")
@pytest.mark.parametrize(("cpu", "features"), [("haswell", "+avx2,+fma"), ("x86-64", "")])
def test_other_cpus_are_as_accurate(cpu, features):
    code = """
        import numpy as np
        from tests.compiler import accuracy

        rng = np.random.default_rng(0)
        points = accuracy.hard_points("float64", 40, rng)
        for name, (_, allowed) in accuracy.FUNCTIONS.items():
            assert accuracy.errors(name, points).max() <= allowed, name
        for p in (-7, -1.5, 15.5):
            assert accuracy.constant_power_errors(p, "float64", 50, rng).max() <= 1.5, p
        print(accuracy.power_errors("float64", 600, rng).max())
    """
    error = run_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    assert float(error) <= accuracy.POWER_ULP


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-12), ("float32", 2e-7)])
def test_the_incomplete_beta_function(dtype, tolerance, rng):
    a, b = np.exp(rng.uniform(-2, 5.5, (2, 20_000)))
    x = np.r_[rng.beta(a, b)[::2], expit(rng.normal(size=10_000) * 12)]
    edges = [0, 1, 0.25, 0.5, 100, 1e-300, 1e30, -1, np.inf, np.nan]
    grid = (points.ravel() for points in np.meshgrid(edges, edges, edges))
    operands = [np.r_[pair].astype(dtype) for pair in zip((a, b, x), grid, strict=True)]
    inputs = [pt.vector(dtype=dtype) for _ in operands]
    [got] = fused(inputs, [pt.betainc(*inputs)])(*operands)
    exact = betainc(*(values.astype("float64") for values in operands))
    np.testing.assert_allclose(got, exact, tolerance, 1e9 * np.finfo(dtype).tiny)
