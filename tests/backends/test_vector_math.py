import platform
from functools import cache

import numpy as np
import pytensor
import pytest
from pytensor.link.c.cmodule import GCC_compiler

from tests.backends import accuracy


@cache
def reference(dtype):
    points = np.r_[
        accuracy.special_points(dtype), accuracy.hard_points(dtype, 300, np.random.default_rng(0))
    ]
    return points, {name: accuracy.by_mpmath(name, points) for name in accuracy.FUNCTIONS}


def check_accuracy(dtype, backend):
    points, exact = reference(dtype)
    for name, got in accuracy.vector_functions(dtype, backend)(points).items():
        errors = accuracy.ulp(got, *exact[name])
        assert errors.max() <= accuracy.FUNCTIONS[name][1], (name, points[errors.argmax()])
        zeros = (points == 0) & (got == 0)
        assert (np.signbit(got) == np.signbit(exact[name][0]))[zeros].all(), name


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("backend", ["c", "numba"])
def test_every_function_is_as_accurate_as_the_manual_says(dtype, backend):
    check_accuracy(dtype, backend)


X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="a flag of x86")


@pytest.mark.compiles
@pytest.mark.parametrize(
    "flags",
    [
        "-ffast-math -ffp-contract=fast -fsingle-precision-constant",
        "-fassociative-math -fno-signed-zeros -freciprocal-math -ffinite-math-only",
        pytest.param("-march=x86-64 -ffast-math", marks=X86),
        pytest.param("-march=native -mno-avx512f -mno-fma", marks=X86),
    ],
)
@pytest.mark.slow("-march=x86-64 -ffast-math", "-march=native -mno-avx512f -mno-fma")
def test_compiler_flags_change_nothing(flags, monkeypatch):
    if "-march" in flags:
        monkeypatch.setattr(GCC_compiler, "march_flags", [])
    with pytensor.config.change_flags(gcc__cxxflags=f"-g0 {flags}"):
        check_accuracy("float64", "c")
