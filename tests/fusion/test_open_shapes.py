"""Lengths that are known only when a function is called."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath.compiler.frontend import graph_programs
from tests.fusion.common import fused, kernels, left_to_stock
from tests.helpers import assert_same, compiled, literal, no_new_machine_code, with_gradient

LENGTHS = (0, 1, 2, 5, 8, 47, 48, 49, 511, 513, 16_385)


def multilevel(a, b, X, labels):
    return pt.softplus(a[labels] + X @ b)


def smoothed(a, b, X, labels):
    def step(row, label, level):
        return pt.tanh(level / 2 + row @ b + a[label])

    return pytensor.scan(step, [X, labels], [a.sum()], return_updates=False)


def nested_scans(a, b, X, labels):
    def along(row, level):
        steps = pytensor.scan(lambda x, s: pt.sin(s + x), [row * b], [level], return_updates=False)
        return steps[-1]

    return pytensor.scan(along, [X], [a.mean()], return_updates=False)


def differences(a, b, X, labels):
    joined = pt.concatenate([X.ravel(), a])
    return (joined[1:] - joined[:-1])[::2].cumsum() / joined.size + pt.logsumexp(b)


def graph(formula):
    inputs = [pt.dvector(), pt.dvector(), pt.dmatrix(), pt.lvector()]
    return inputs, with_gradient(formula(*inputs), *inputs[:2])


def values(rng, rows, columns=3, groups=7):
    labels = rng.integers(groups, size=rows)
    return (
        rng.normal(size=groups),
        rng.normal(size=columns),
        rng.normal(size=(rows, columns)),
        labels,
    )


@pytest.mark.parametrize("formula", [multilevel, smoothed, nested_scans, differences])
def test_one_kernel_serves_every_length(formula, rng):
    inputs, outputs = graph(formula)
    fn, reference = compiled(inputs, outputs, "numba"), literal(inputs, outputs)
    assert not left_to_stock(fn) and len(kernels(fn)) == 1
    has_scan = formula in (smoothed, nested_scans)
    for rows in (1, 5, 49) if has_scan else LENGTHS:
        given = values(rng, rows)
        assert_same(fn(*given), reference(*given), 1e-9)


@pytest.mark.parametrize("backend", ["cvm", "numba", "stock cvm", "stock numba"])
def test_other_long_lengths_find_their_code(backend, rng):
    inputs, outputs = graph(multilevel)
    fn, reference = compiled(inputs, outputs, backend), literal(inputs, outputs)
    fn(*values(rng, 600))
    with no_new_machine_code():
        for rows in (601, 999, 4003):
            assert_same(fn(*(given := values(rng, rows))), reference(*given))


def test_the_number_of_versions_is_bounded(rng, monkeypatch):
    monkeypatch.setattr(graph_programs, "_MOST_VERSIONS", 3)
    x = pt.dmatrix()
    fn = fused([x], [pt.exp(x).sum(0)])
    for shape in [(2, 3), (3, 60), (60, 1), (600, 600), (0, 4), (2, 3)]:
        np.testing.assert_allclose(fn(given := rng.normal(size=shape))[0], np.exp(given).sum(0))
    [node] = kernels(fn)
    assert len(node.op.program(node).versions) == 3


MISMATCHES = {
    "formula": (lambda x, y: pt.exp(x) + y, 5, 6),
    "long formula": (lambda x, y: pt.exp(x) + y, 100, 101),
    "a length of one": (lambda x, y: pt.exp(x) + y, 100, 1),
    "product": (lambda x, y: pt.exp(x) @ y, 100, 99),
    "reshape": (lambda x, y: pt.exp(x).reshape((2, y.size)), 100, 51),
    "write": (lambda x, y: pt.exp(x)[:60].set(y), 100, 59),
    "specified": (lambda x, y: pt.specify_shape(pt.exp(x), y.size), 100, 99),
    "maximum of nothing": (lambda x, y: pt.exp(x).sum() + y.max(), 100, 0),
    "entry": (lambda x, y: pt.exp(x).sum() + y[70], 100, 70),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_lengths_that_do_not_fit_raise_what_stock_raises(name):
    formula, *lengths = MISMATCHES[name]
    inputs, given = [pt.dvector(), pt.dvector()], [np.ones(n) for n in lengths]
    with fastpath.disabled(), pytest.raises((ValueError, IndexError, AssertionError)) as expected:
        literal(inputs, [formula(*inputs)])(*given)
    fn = fused(inputs, [formula(*inputs)])
    assert not left_to_stock(fn)
    with pytest.raises(expected.type):
        fn(*given)
