"""The tiled schedule against NumPy, on nests that are written by hand."""

import numpy as np
import pytest

from pytensor_fastpath.compiler.ir.expressions import Buffer, Op, cast, constant, load, select
from pytensor_fastpath.compiler.ir.kernels import Kernel, Result, argument
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.printer import show
from pytensor_fastpath.compiler.ir.statements import Builder
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.schedule.tiled import schedule
from pytensor_fastpath.compiler.schedule.tiled.nest import (
    COLUMN,
    INNER,
    ROW,
    Limits,
    Nest,
    Output,
    reduced,
)
from tests.compiler.common import loaded
from tests.helpers import assert_same, run_python

MACHINES = {"avx512": Machine(64, 32), "avx2": Machine(32, 16), "sse": Machine(16, 16)}
# Empty; short of a vector; past a tile, a block and a chunk; and few long rows on either side.
SHAPES = [(0, 3, 2), (3, 0, 2), (2, 3, 0), (1, 1, 1), (9, 17, 3), (139, 275, 130)]
SHAPES += [(3, 40, 1100), (40, 2, 37)]


class Matrices:
    """A kernel of x, of shape (rows, inner), and y, of shape (columns, inner)."""

    def __init__(self, dtype="float64", inner=None):
        self.dtype, self.arguments = dtype, [argument(name, dtype, 2) for name in "xy"]
        (self.rows, own), (self.columns, _) = (a.lengths for a in self.arguments)
        self.inner = own if inner is None else constant(inner)
        self.x, self.y = (
            load(a.buffer, index * self.inner + INNER)
            for a, index in zip(self.arguments, (ROW, COLUMN), strict=True)
        )
        self.product = reduced(Op.ADD, self.x * self.y, self.inner)

    def output(self, value, kept, op=None):
        axes = {"i": (ROW, self.rows), "j": (COLUMN, self.columns), "k": (INNER, self.inner)}
        offset = constant(0)
        for index, length in map(axes.get, kept):
            offset = offset * length + index
        result = Result(Buffer("out", self.dtype), tuple(axes[a][1] for a in kept))
        return Output(result, offset, value, op, self.inner if "k" in kept else None)

    def kernel(self, outputs, machine=MACHINES["avx512"], **options):
        code = Builder()
        nest = Nest(self.rows, self.columns, outputs, Limits(6, 16, 12), **options)
        schedule.emit(code, nest, machine)
        return Kernel(self.arguments, [output.result for output in outputs], code.body)


def operands(rng, n, m, d, dtype="float64"):
    return [(rng.normal(size=(rows, d)) / max(d, 1) ** 0.25).astype(dtype) for rows in (n, m)]


@pytest.mark.parametrize(
    "machine, dtype, inner",
    [
        ("avx512", "float64", None),
        ("avx512", "float32", None),
        ("avx512", "float64", 3),
        ("avx2", "float32", 3),
        ("sse", "float64", None),
    ],
)
def test_every_kind_of_output(machine, dtype, inner, rng):
    a = Matrices(dtype, inner)
    z = table.call("tanh", a.product)
    outputs = [a.output(z, "ij"), *(a.output(z * z, kept, Op.ADD) for kept in ("", "i", "j"))]
    outputs += [a.output(z, "i", Op.MAXIMUM), a.output(z, "j", Op.MINIMUM)]
    outputs += [a.output(z * a.y, "ik", Op.ADD), a.output(z * a.x, "jk", Op.ADD)]
    outputs += [a.output(z * a.x * a.y, "k", Op.ADD)]
    kernel = loaded(a.kernel(outputs, MACHINES[machine]))
    for n, m, d in SHAPES:
        given = operands(rng, n, m, inner or d, dtype)
        x, y = (v.astype("float64") for v in given)
        z = np.tanh(x @ y.T)
        expected = [z, (z * z).sum(), (z * z).sum(1), (z * z).sum(0)]
        expected += [z.max(1, initial=-np.inf), z.min(0, initial=np.inf)]
        expected += [z @ y, z.T @ x, (z @ y * x).sum(0)]
        assert_same(kernel(*given), [v.astype(dtype) for v in expected])


def test_a_reduction_has_the_same_bits_when_transposed(rng):
    a = Matrices()
    kernel = loaded(a.kernel([a.output(a.product, "ij")]))
    for shape in SHAPES:
        x, y = operands(rng, *shape)
        np.testing.assert_array_equal(kernel(x, y)[0], kernel(y, x)[0].T)


def test_a_reduction_has_the_same_bits_unrolled_or_not(rng):
    a = Matrices(inner=5)
    alone = [a.output(a.product, "ij")]
    beside_exp = [*alone, a.output(table.call("exp", a.product), "i", Op.ADD)]
    unrolled, looped = (a.kernel(outputs, MACHINES["avx2"]) for outputs in (alone, beside_exp))
    assert "for low in" in show(looped)
    assert "for low in" not in show(unrolled)
    x, y = operands(rng, 139, 275, 5)
    np.testing.assert_array_equal(loaded(unrolled)(x, y)[0], loaded(looped)(x, y)[0])


def test_half_of_a_symmetric_result_is_copied(rng):
    a = Matrices()
    kernel = loaded(a.kernel([a.output(a.product, "ij")], is_symmetric=True))
    for n in (1, 63, 64, 203):
        x, y = operands(rng, n, n, 9)
        assert_same(kernel(x, x), [x @ x.T])
    # Only operands that break the promise show which half.
    np.testing.assert_allclose(kernel(x, y)[0][0, -1], x[-1] @ y[0])


def test_vectors_are_skipped_where_a_guard_fails(rng):
    a, below = Matrices(), COLUMN < ROW
    value = select(below, a.product, 0)
    outputs = [a.output(value, "ij"), a.output(value, "i", Op.ADD)]
    kernel = loaded(a.kernel(outputs, guards=lambda _: [below]))
    x, y = operands(rng, 70, 300, 9)
    assert_same(kernel(x, y), [np.tril(x @ y.T, -1), np.tril(x @ y.T, -1).sum(1)])
    # Only a value that breaks the promise shows it.
    unmasked = a.kernel([a.output(a.product, "j", Op.ADD)], guards=lambda _: [below])
    assert not loaded(unmasked)(x, y)[0][80:].any()


def test_lanes_past_the_last_column_add_nothing():
    a = Matrices()
    kernel = loaded(a.kernel([a.output(1 / (cast(COLUMN, "float64") + 1), "", Op.ADD)]))
    for m in (1, 7, 8, 9, 257):
        total = kernel(np.ones((3, 1)), np.ones((m, 1)))
        assert_same(total, [3 * (1 / np.arange(1, m + 1)).sum()])


def test_a_load_along_all_three_axes_is_refused():
    a = Matrices()
    entry = load(a.arguments[0].buffer, ROW + COLUMN + INNER)
    with pytest.raises(ValueError, match="all three axes"):
        a.kernel([a.output(reduced(Op.ADD, entry, a.inner), "ij")])


IN_THREADS = """
    from hashlib import sha256
    from tests.compiler.test_tiled import *
    a, (x, y) = Matrices(), operands(np.random.default_rng(0), 1700, 1900, 40)
    z = x @ y.T
    sums = {"": z.sum(), "i": z.sum(1), "j": z.sum(0)}
    for wanted in (["", "i", "j"], ["", "i"], ["j"], [""]):
        got = loaded(a.kernel([a.output(a.product, kept, Op.ADD) for kept in wanted]))(x, y)
        assert_same(got, [sums[kept] for kept in wanted])
        print(sha256(b"".join(v.tobytes() for v in got)).hexdigest())
"""


def test_the_number_of_threads_changes_no_bit():
    one, several = (
        run_python(IN_THREADS, OMP_NUM_THREADS=n, OPENBLAS_NUM_THREADS=n) for n in ("1", "3")
    )
    assert one == several
