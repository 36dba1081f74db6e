"""Kernels that are written in the subset of Python, and the setting that checks their bounds."""

import numpy as np
import pytest

from pytensor_fastpath.compiler.ir.kernels import Signature
from pytensor_fastpath.compiler.runtime.programs import program_of, specialise
from pytensor_fastpath.compiler.subset.language import KernelParams, result, simd_range
from pytensor_fastpath.link.launching import run


class Params(KernelParams):
    shift: int


def call(kernel, results, *arguments, **params):
    signature = Signature(tuple((x.dtype.name, x.ndim) for x in arguments), tuple(results))
    return run(program_of(specialise(kernel, **params), signature), *arguments)


def collatz_steps(n):
    steps = 0
    while True:
        if n == 1:
            return steps
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1


def control_flow(starts):
    out = result(0, starts.size)
    for k in range(starts.size - 1, -1, -1):
        out[k] = -1
        if starts[k] < 0:
            raise ArithmeticError("a start is negative")
        if starts[k] == 0 or starts[k] > 99:
            continue
        out[k] = collatz_steps(starts[k])


def test_control_flow_is_pythons():
    starts = np.array([1, 0, 27, 100, 6])
    assert call(control_flow, [("int64", 1)], starts)[0].tolist() == [0, -1, 111, -1, 8]
    with pytest.raises(ArithmeticError, match="a start is negative"):
        call(control_flow, [("int64", 1)], -starts)


def positive_sums(x):
    out = result(0, x.shape[0])
    for i in range(x.shape[0]):
        row, total = np.ascontiguousarray(x[i]), 0.0
        for j in simd_range(row.size):
            total += row[j] if row[j] > 0 else 0.0
        out[i] = total


@pytest.mark.parametrize("columns", [0, 1, 7, 8, 37])
def test_a_vector_loop_takes_any_length_and_layout(columns, rng):
    x = rng.normal(size=(3, columns))
    for view in (x, np.asfortranarray(x), x[::-1, ::-1]):
        [got] = call(positive_sums, [("float64", 1)], view)
        np.testing.assert_allclose(got, view.clip(0).sum(1))


def shifted_read(x):
    result(0, ())[()] = x[Params.shift]


def shifted_write(x):
    result(0, x.size)[Params.shift] = 1


@pytest.mark.parametrize("shift", [-1, 4])
@pytest.mark.parametrize(("kernel", "ndim"), [(shifted_read, 0), (shifted_write, 1)])
def test_the_debug_setting_finds_an_access_out_of_bounds(kernel, ndim, shift, monkeypatch):
    monkeypatch.setenv("PYTENSOR_FASTPATH_CHECK_BOUNDS", "1")
    assert call(kernel, [("float64", ndim)], np.ones(4), shift=3)[0].flat[-1] == 1
    with pytest.raises(Exception, match="outside one of its buffers"):
        call(kernel, [("float64", ndim)], np.ones(4), shift=shift)


def with_a_comprehension(x):
    result(0, ())[()] = sum([2 * n for n in range(3)])


def test_what_is_not_in_the_subset_is_named():
    with pytest.raises(NotImplementedError, match=r"not in the kernel language: \[2 \* n for n"):
        call(with_a_comprehension, [("float64", 0)], np.ones(1))
