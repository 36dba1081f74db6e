"""Constant matrices."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy.interpolate import BSpline

import pytensor_fastpath as fastpath
from tests.helpers import (
    MODES,
    assert_same,
    check,
    compiled,
    largest_array,
    like,
    our_ops,
    reasons,
    with_gradient,
)
from tests.products.test_one_hot import SPELLINGS, K, N

ROWS = 2000


def dummies(k, seed=0, rows=ROWS):
    return np.eye(k)[np.random.default_rng([k, seed]).integers(k, size=rows)]


def normal(k):
    return np.random.default_rng(k).normal(size=(ROWS, k))


def centred(matrix):
    return matrix - matrix.mean(0)


def ragged():
    share = np.where(np.arange(ROWS) % 100 == 0, 0.5, 0.004)[:, None]
    return normal(300) * (np.random.default_rng(1).random((ROWS, 300)) < share)


def spline():
    knots = np.pad(np.linspace(0, 1, 198), 3, "edge")
    return BSpline.design_matrix(np.linspace(0, 1, ROWS), knots, 3).toarray()


def everything():
    return np.c_[normal(2), centred(dummies(200)), dummies(150, 1) * normal(1), np.ones(ROWS)]


# Each matrix, with what it should be found to be.
MATRICES = {
    "float": (lambda: dummies(100), "1 dummy-coded factor"),
    "bool": (lambda: dummies(100) > 0, "1 dummy-coded factor"),
    "uint8": (lambda: dummies(100).astype("uint8"), "1 dummy-coded factor"),
    "float32": (lambda: dummies(100).astype("float32"), "1 dummy-coded factor"),
    "Fortran order": (lambda: np.asfortranarray(dummies(100)), "1 dummy-coded factor"),
    "strided": (lambda: dummies(200)[::-1, ::2], "1 dummy-coded factor"),
    "wide": (lambda: dummies(100).T, "1 dummy-coded factor"),
    "dropped level": (lambda: dummies(100)[:, 1:], "1 dummy-coded factor"),
    "unused column": (lambda: np.c_[dummies(100), np.zeros(ROWS)], "1 dummy-coded factor"),
    "factors": (lambda: np.c_[dummies(100), dummies(50), dummies(20)], "3 dummy-coded factors"),
    "covariate": (lambda: dummies(100) * normal(1), "1 slope or spline weight"),
    "dense columns": (
        lambda: np.c_[normal(3), dummies(100)],
        "1 dummy-coded factor + 3 dense columns",
    ),
    "spline": (spline, "4 slope or spline weights"),
    "ragged": (ragged, "scattered values"),
    "ragged ones": (lambda: ragged() != 0, "scattered values"),
    "centred": (lambda: centred(dummies(100)), "dummy-coded factor + column offsets"),
    "standardised": (lambda: centred(dummies(100)) / 0.1, "dummy-coded factor + column offsets"),
    "centred, float32": (lambda: centred(dummies(100)).astype("float32"), "column offsets"),
    "centred and wide": (lambda: centred(dummies(400, rows=300)), "column offsets"),
    "everything": (everything, "slope or spline weight + 2 dense columns + column offsets"),
}


@pytest.mark.parametrize("vectors", [(), (3,)])
@pytest.mark.parametrize("name", MATRICES)
def test_structures(name, vectors, rng):
    build, summary = MATRICES[name]
    matrix = build()
    values = rng.normal(size=(matrix.shape[1], *vectors))
    x = like(values)
    outputs = with_gradient(pt.dot(matrix, x), x)
    assert largest_array(check({x: values}, outputs)) < matrix.size / 10
    remarks = fastpath.explain(outputs, MODES["python"].excluding("fastpath_likelihoods")).fired
    assert len(remarks) == 2
    assert summary in remarks[0].message
    assert remarks[0].bytes_after < remarks[0].bytes_before == matrix.nbytes


@pytest.mark.parametrize("build", [everything, pytest.param(ragged, marks=pytest.mark.slow)])
def test_on_each_backend(build, backend, rng):
    matrix = build()
    values = rng.normal(size=matrix.shape[1])
    x = like(values)
    fn = check({x: values}, with_gradient(matrix @ x, x), backend)
    assert largest_array(fn) < matrix.size / 10


@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "multiply, sum all"])
def test_spellings(name, rng):
    matrix = np.c_[normal(1), centred(dummies(200))]
    product, shape = SPELLINGS[name]
    values = rng.normal(size=[{N: ROWS, K: 201}.get(length, length) for length in shape])
    x = like(values)
    fn = check({x: values}, with_gradient(product(pt.as_tensor(matrix), x), x))
    assert largest_array(fn) < matrix.size / 10


def test_a_matrix_that_folding_makes(rng):
    matrix, x = pt.as_tensor(dummies(100)), pt.dvector()
    out = pt.concatenate([matrix - matrix.mean(0), pt.ones((ROWS, 1))], axis=1) @ x
    assert largest_array(check({x: rng.normal(size=101)}, with_gradient(out, x))) <= ROWS


def test_float32_stays_float32(rng):
    x = pt.fvector()
    out = everything().astype("float32") @ x
    assert our_ops(check({x: rng.normal(size=353).astype("float32")}, with_gradient(out, x)))


@pytest.mark.parametrize("matrix", [dummies(100), everything(), ragged(), dummies(3, rows=9)])
def test_a_wrong_length_raises(matrix):
    x = pt.dvector()
    for product, length in ((matrix @ x, matrix.shape[1]), (x @ matrix, len(matrix))):
        fn = compiled([x], product)
        for wrong in (1, length - 1, length + 1):
            with pytest.raises(ValueError):
                fn(np.ones(wrong))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (200, 300)])
def test_no_entries(shape):
    x = pt.dvector()
    check({x: np.ones(shape[1])}, with_gradient(pt.dot(np.zeros(shape), x), x))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("build", [lambda: dummies(100), everything])
def test_non_finite_entries_propagate(build, rng):
    matrix = build()
    matrix[3, 10], matrix[5, 20], matrix[7, 30] = np.nan, np.inf, -np.inf
    x, g = pt.dvector(), pt.dvector()
    values = {x: rng.normal(size=matrix.shape[1]), g: rng.normal(size=ROWS)}
    assert our_ops(check(values, [matrix @ x, g @ matrix]))


@pytest.mark.parametrize(("usual", "rare"), [(1e9, 1e9 + 1), (1e9, 1.0), (1.0, 1e-9)])
def test_declines_offsets_that_would_cancel(usual, rare):
    x = pt.dvector()
    out = np.where(dummies(100), rare, usual) @ x
    assert not our_ops(compiled([x], out))
    assert "lose digits" in reasons(out)


def test_one_such_column_is_left_dense():
    column = np.where(np.arange(ROWS) == 7, 1.0, 1e17)
    x = pt.dvector()
    fn = compiled([x], np.c_[column, dummies(100)] @ x)
    assert our_ops(fn)
    assert fn(np.ones(101))[7] == 2


def test_a_dense_matrix_is_no_near_miss():
    assert not fastpath.explain(normal(50) @ pt.dvector()).declined


@pytest.mark.parametrize("matrix", [dummies(5, rows=300)[:, 1:], normal(50) * (normal(50) > 0.8)])
def test_declines_what_is_small_or_full(matrix):
    assert "too small or too full" in reasons(matrix @ pt.dvector())


def test_many_vectors_and_jax_need_a_sparser_matrix():
    matrix = dummies(10, rows=20_000)
    assert not reasons(matrix @ pt.dvector())
    assert reasons(matrix @ pt.dmatrix())
    assert reasons(matrix @ pt.dvector(), "jax")


def test_one_row_of_the_product_is_left_to_stock():
    x = pt.dvector()
    assert not our_ops(check({x: np.ones(100)}, [pt.dot(dummies(100), x)[3]]))


@pytest.mark.slow("numba", "c")
def test_integer_products(any_backend):
    matrix = np.int64([[1, 0, 0, 0], [0, 0, 3, 0], [0, 1, 0, 1], [0, 0, 0, 0]])
    huge, small, flags = pt.lvector(), pt.bvector(), pt.vector(dtype="bool")
    outputs = [matrix @ huge, matrix.astype("int8") @ small, (matrix > 0) @ flags]
    values = [np.int64([2**53 + 1, 2**53, 2, 1]), np.int8([1, 99, 99, 99]), np.ones(4, bool)]
    got = compiled([huge, small, flags], outputs, any_backend)(*values)
    assert_same(got, [[2**53 + 1, 6, 2**53 + 1, 0], np.int8([1, 41, -58, 0]), [True] * 3 + [False]])


def test_a_narrow_product_still_wraps_before_its_sum():
    x = pt.bvector()
    check({x: np.full(100, 100, "int8")}, [(dummies(100).astype("int8") * 3 * x).sum(1)])


def test_a_narrowing_cast_is_kept():
    x = pt.dvector()
    check({x: np.ones(100)}, [pt.as_tensor(1.5 * dummies(100)).astype("int8") @ x])


@pytest.mark.parametrize("seed", range(12))
def test_random_mixtures(seed):
    rng = np.random.default_rng(seed)
    blocks = []
    for _ in range(rng.integers(1, 5)):
        block = dummies(int(rng.choice([2, 30, 150])), seed)[:, rng.integers(2) :]
        block = block * [1, -2.5, normal(1)][rng.integers(3)]
        blocks.append(centred(block) if rng.random() < 0.4 else block)
    matrix = rng.permutation(np.hstack([dummies(400), *blocks]), axis=1)
    x = pt.dvector()
    assert our_ops(check({x: rng.normal(size=matrix.shape[1])}, with_gradient(matrix @ x, x)))


@pytest.mark.parametrize("rows", [12, 3000])
def test_a_float16_matrix(rows, rng):
    slopes = np.eye(40)[rng.integers(40, size=rows)] * rng.normal(size=(rows, 1))
    w = pt.vector(shape=(40,))
    check({w: rng.normal(size=40)}, with_gradient(pt.dot(slopes.astype("float16"), w), w))
