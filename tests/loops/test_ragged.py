"""Scans whose steps sum over a range of their own length."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.scan.op import Scan

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from tests.fusion.common import left_to_stock
from tests.helpers import check, fused_nodes, like, with_gradient

LENGTHS = np.array([3, 1, 5, 2, 5, 4])
STEPS = {
    "sum": lambda n, a, w: pt.sin(a * pt.arange(n)).sum() * w[0],
    "logsumexp": lambda n, a, w: pt.logsumexp(pt.gammaln(a**2 + pt.arange(n, 2 * n)) * w[1]),
    "unstable": lambda n, a, w: pt.log(pt.exp(900 * w[0] ** 2 + a * pt.arange(n)).sum()) / 900,
    "mean": lambda n, a, w: pt.cos(pt.arange(n)[:, None] * a * w).mean(0).sum(),
    "extremes": lambda n, a, w: (a * pt.arange(n) - 9).max() + (w[0] * pt.arange(1, n + 1)).min(),
    "fractions": lambda n, a, w: (a * w[:, None] / pt.arange(0.5, n + 0.2)).sum(0).sum(),
    "softmax": lambda n, a, w: (pt.special.softmax(a * pt.arange(n), axis=0) ** 2).sum() * w[0],
}


def scanned(step, lengths, x, w):
    sequences = [pt.as_tensor(lengths), x]
    return pytensor.scan(step, sequences, non_sequences=[w], return_updates=False)


def operands(rng, rows=6):
    return {like(x): x for x in (rng.normal(size=rows), rng.uniform(0.5, 0.8, 3))}


@pytest.mark.parametrize("name", STEPS)
def test_ranges_are_padded(name, rng):
    x, w = values = operands(rng)
    fn = check(values, with_gradient(scanned(STEPS[name], LENGTHS, x, w), x, w), rtol=1e-9)
    keeps_gradient = name == "softmax" and compat.VERSION < (3,)  # it is an Op of its own there
    assert sum(isinstance(node.op, Scan) for node in fused_nodes(fn)) == keeps_gradient


@pytest.mark.compiles
def test_a_padded_scan_is_one_kernel(rng):
    x, w = values = operands(rng)
    outputs = with_gradient(scanned(STEPS["logsumexp"], LENGTHS, x, w), x, w)
    assert not left_to_stock(check(values, outputs, "numba", 1e-9))


def test_a_range_over_a_row_of_open_length_needs_no_padding(rng):
    X = like(rows := rng.normal(size=(4, 3)), static=False)
    steps = pytensor.scan(lambda row: row * pt.arange(row.shape[0]), [X], return_updates=False)
    assert not any(isinstance(node.op, Scan) for node in fused_nodes(check({X: rows}, [steps])))


@pytest.mark.parametrize(
    ("reason", "step", "lengths"),
    [
        ("empty", STEPS["sum"], [3, 0, 2]),
        ("too much", STEPS["sum"], [1] * 30 + [500]),
        ("fixed data", lambda n, a, w: (pt.arange(n + (a > 0)) * a).sum(), LENGTHS),
        ("fixed data", lambda n, a, w: (pt.arange(0, n, 2) * a).sum(), LENGTHS),
        ("reads a range", lambda n, a, w: (pt.arange(n) * a).cumsum().sum(), LENGTHS),
        ("reads a range", lambda n, a, w: (pt.arange(n) * a)[::-1][0], LENGTHS),
        (
            "reads a range",
            lambda n, a, w: pt.sin(pt.arange(n)[:, None] * a + pt.arange(n)).sum(),
            LENGTHS,
        ),
    ],
)
def test_what_is_not_padded(reason, step, lengths, rng):
    x, w = values = operands(rng, len(lengths))
    fn = check(values, [scanned(step, lengths, x, w) * w[0]])
    assert any(reason in remark.message for remark in fastpath.explain(fn).declined)
