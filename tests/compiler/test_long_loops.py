"""Narrow columns, labels in runs and pipelined steps."""

import numpy as np
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.ir import storage
from pytensor_fastpath.compiler.ir.printer import show
from tests.fusion.common import check_native, kernels
from tests.helpers import like

N = 2**14 + 3
_rng = np.random.default_rng(0)
MIXED = np.c_[_rng.normal(size=N), _rng.integers(2, size=N), _rng.integers(999, size=N) / 4]


def loops(formula, value):
    """Checks a formula of one array against its literal graph, and returns its kernel as text."""
    x = like(value)
    [node] = kernels(check_native({x: value}, formula(x)))
    return show(node.op.program(node).kernel_for([value], host().machine))


@pytest.mark.parametrize(
    ("last", "dtype"),
    [
        *((-128.0, "int8"), (128.0, "float32"), (-0.0, "float32"), (np.inf, "float32")),
        *((0.1, "float64"), (2.0**-140, "float64"), (1e300, "float64"), (2.0**24 + 1, "float64")),
        *((255, "uint8"), (256, "uint16"), (-1, "int32"), (2**16, "int32"), (2**31, "int64")),
    ],
)
def test_a_column_keeps_its_bits(last, dtype):
    column = np.ones(70_000, type(last))
    column[-1] = last
    assert storage.narrowest(column) == dtype


@pytest.mark.parametrize("matrix", [MIXED, np.asfortranarray(MIXED), MIXED[::-1]])
def test_a_thin_matrix_is_read_by_narrow_columns(matrix):
    def formula(b):
        total = pt.softplus(matrix @ b + matrix[:, 1] * b[0]).sum()
        return [total, pt.grad(total, b)]

    text = loops(formula, np.array([0.5, -1, 0.01]))
    assert "float64(array" in text
    assert "prefetch" in text


def test_narrow_constants_serve_any_reader():
    counts = MIXED[:, 1:].astype("int64")

    def formula(b):
        chosen = pt.as_tensor(MIXED)[:, b[0].astype("int64")]
        wide = pt.exp(b[:, None] * np.arange(60) / 99)
        return [chosen, MIXED @ wide, pt.sort(MIXED[:, 2] * b[1]), counts * b[1:].astype("int64")]

    loops(formula, np.array([1.0, -3, 300]))


@pytest.mark.parametrize("part", [slice(None), slice(3, None), slice(-5), slice(None, None, -1)])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_labels_in_runs(part, dtype):
    labels = np.random.default_rng(1).integers(9, size=80).repeat(8)
    x = MIXED[: len(labels), :1].astype(dtype)

    def formula(w):
        terms = pt.tanh(w[labels] * x)
        return [pt.grad(terms[part].sum(), w), terms[part], w[labels].set(terms)]

    text = loops(formula, np.linspace(-1, 1, 63, dtype=dtype).reshape(9, 7))
    assert "& -8" in text


@pytest.mark.parametrize("rows", [512, 515, 300_001])
def test_a_pipelined_step_sees_each_row_once(rows):
    labels = np.arange(rows) % 7

    def formula(x):
        terms = pt.softplus(x * x[labels])
        return [terms, pt.grad(terms.sum(), x), (x * terms).sum()]

    x = np.random.default_rng(2).normal(size=rows)
    x[[8, -1]] = 900, -900
    assert "ahead" in loops(formula, x)
