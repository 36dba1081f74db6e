"""One-hot matrices that the graph computes from labels."""

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.tensor.extra_ops import to_one_hot

from tests.helpers import (
    assert_same,
    check,
    compiled,
    largest_array,
    like,
    our_ops,
    reasons,
    with_gradient,
)

N, K = 40, 13


def by_eq(i, k=K):
    return pt.eq(i[:, None], pt.arange(k))


def by_eye(i, k=K):
    return pt.eye(k)[i]


ENCODINGS = {
    "eye": by_eye,
    "eye, whole slice": lambda i: pt.eye(K)[i, :],
    "eye, by column": lambda i: pt.eye(K)[:, i].T,
    "eye, wide and shifted": lambda i: pt.eye(K + 2, K, -1)[i],
    "eye, int8": lambda i: pt.eye(K, dtype="int8")[i],
    "eye, cast": lambda i: pt.eye(K).astype("float32")[i],
    "eye, dropped level": lambda i: pt.eye(K + 1)[i, 1:],
    "eye, dropped after": lambda i: pt.eye(K + 1)[i][:, 1:],
    "eye, dropped before": lambda i: pt.eye(K + 1)[:, :-1][i],
    "NumPy's eye": lambda i: pt.as_tensor(np.eye(K))[i],
    "NumPy's eye, shuffled": lambda i: pt.as_tensor(np.eye(K + 1)[::-1, 1:])[i],
    "take": lambda i: pt.take(pt.eye(K), i, axis=0),
    "eq": by_eq,
    "eq, swapped": lambda i: pt.eq(np.arange(K), i[:, None]),
    "eq, transposed": lambda i: pt.eq(i, pt.arange(K)[:, None]).T,
    "eq, from one": lambda i: pt.eq(i[:, None], pt.arange(1, K + 1)),
    "eq, float levels": lambda i: pt.eq(i[:, None], np.arange(K, dtype=float)),
    "eq, cast": lambda i: by_eq(i).astype("float64"),
    "eq, times one": lambda i: 1.0 * by_eq(i),
    "eq, where": lambda i: pt.where(by_eq(i), 1.0, 0.0),
    "to_one_hot": lambda i: to_one_hot(i, K),
    "to_one_hot, bool": lambda i: to_one_hot(i, K, "bool"),
    "row scale": lambda i: by_eq(i) * pt.cos(i)[:, None],
    "column scale": lambda i: -by_eye(i) / np.arange(1.0, K + 1),
    "joined": lambda i: pt.concatenate([by_eye(i % 4, 4), pt.cos(i)[:, None], by_eq(i, K - 5)], 1),
}

# Each takes an N by K matrix. The shape is that of the other operand.
SPELLINGS = {
    "dot": (pt.dot, (K,)),
    "matmul": (lambda a, x: a @ x, (K, 3)),
    "batch": (lambda a, x: a @ x, (2, K, 3)),
    "dot with a batch": (pt.dot, (2, K, 3)),
    "matvec": (pt.matvec, (2, K)),
    "transposed": (lambda a, x: a.T @ x, (N, 2)),
    "on the right": (lambda a, x: x @ a, (N,)),
    "on the right, transposed": (lambda a, x: x @ a.T, (2, 3, K)),
    "tensordot": (lambda a, x: pt.tensordot(x, a, [[1], [1]]), (2, K, 3)),
    "einsum": (lambda a, x: pt.einsum("nk,k->n", a, x), (K,)),
    "einsum, batch": (lambda a, x: pt.einsum("bk,nk->bn", x, a), (2, K)),
    "multiply, sum": (lambda a, x: (a * x).sum(1), (K,)),
    "multiply, mean": (lambda a, x: (x[:, None] * a).mean(0), (N,)),
    "multiply, sum all": (lambda a, x: (a * x * np.arange(N)[:, None] / N).sum(), (K,)),
    "divide, sum": (lambda a, x: (a / (2 + x**2)).sum(1, keepdims=True), (K,)),
    "multiply by a matrix": (lambda a, x: (a[:, :, None] * x).sum(1), (K, 3)),
    "multiply by a batch": (lambda a, x: (a * x[:, None, :]).sum(-1), (2, K)),
}


@pytest.fixture
def labels(rng):
    return rng.integers(K, size=N)


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("name", ENCODINGS)
def test_encodings(name, static, labels, rng):
    weights = rng.normal(size=K)
    i, w = like(labels, static), like(weights, static)
    fn = check({i: labels, w: weights}, with_gradient(ENCODINGS[name](i) @ w, w))
    assert {"Gather", "ScatterAdd"} <= our_ops(fn)
    assert largest_array(fn) <= N


@pytest.mark.parametrize("encode", [by_eye, by_eq])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, encode, labels, rng):
    product, shape = SPELLINGS[name]
    values = rng.normal(size=shape)
    i, x = like(labels), like(values)
    fn = check({i: labels, x: values}, with_gradient(product(encode(i), x), x))
    assert our_ops(fn)
    assert largest_array(fn) < N * K


def test_on_each_backend(backend, labels, rng):
    vector, matrix = rng.normal(size=K), rng.normal(size=(K, 3)).astype("float32")
    i, w, W = like(labels), like(vector), like(matrix)
    outputs = [*with_gradient(by_eye(i) @ w, w), *with_gradient(by_eq(i) @ W, W)]
    fn = check({i: labels, w: vector, W: matrix}, outputs, backend)
    assert our_ops(fn) == {"Gather", "ScatterAdd", "WrapLabels"}


def test_size_from_a_shape(any_backend, labels, rng):
    i, w = pt.lvector(), pt.dvector()
    out = by_eq(i, w.shape[0]) @ w + by_eye(i, w.shape[0]) @ w
    fn = check({i: labels, w: rng.normal(size=K)}, with_gradient(out, w), any_backend)
    assert "Gather" in our_ops(fn)


@pytest.mark.parametrize("encode", [by_eye, by_eq, lambda i, k: to_one_hot(i, k)])
@pytest.mark.parametrize("product", [pt.dot, lambda a, w: (a * w).sum(1)])
def test_a_huge_matrix_is_never_built(encode, product):
    k = 300_000
    i, w = pt.vector(shape=(k,), dtype="int64"), pt.vector(shape=(k,))
    out = product(encode(i, k), w)
    value, gradient = compiled([i, w], [out, pt.grad(out.sum(), w)])(np.arange(k) // 2, np.ones(k))
    assert_same([value, gradient], [np.ones(k), 2.0 * (np.arange(k) < k // 2)])


def test_where_hides_infinities():
    i, w = pt.lvector(), pt.dvector()
    values = {i: np.array([0, 2, 7]), w: np.array([1, np.inf, 3])}
    assert our_ops(check(values, [pt.where(by_eq(i, 3), w, 0).sum(1)])) == {"Gather"}


def test_counts(labels):
    i = pt.lvector()
    assert our_ops(check({i: labels}, [by_eq(i).sum(0)])) == {"ScatterAdd"}


@pytest.mark.parametrize("product", [pt.dot, pt.matmul])
@pytest.mark.parametrize("encode", [by_eye, lambda i: pt.eq(i[..., None], pt.arange(K)) * 1.0])
@pytest.mark.parametrize("shape", [(K,), (K, 2)])
def test_a_batch_of_labels(product, encode, shape, labels, rng):
    batch, values = labels.reshape(5, 8), rng.normal(size=shape)
    i, w = like(batch), like(values)
    fn = check({i: batch, w: values}, with_gradient(product(encode(i), w), w))
    assert {"Gather", "ScatterAdd"} <= our_ops(fn)
    assert largest_array(fn) < N * K


def test_a_batch_of_labels_on_each_backend(backend, labels, rng):
    batch, values = labels.reshape(5, 8), rng.normal(size=(K, 2))
    i, w = like(batch), like(values)
    fn = check({i: batch, w: values}, with_gradient(by_eye(i) @ w, w), backend)
    assert {"Gather", "ScatterAdd"} <= our_ops(fn)


def test_labels_out_of_range(any_backend):
    i, f, w = pt.lvector(), pt.dvector(), pt.dvector()
    masked = by_eq(i, 3) @ w
    outputs = [masked, pt.grad(masked.sum(), w), by_eq(f, 3) @ w]
    got = compiled([i, f, w], outputs, any_backend)(
        [0, 3, -1], [1.0, 1.5, np.nan, np.inf, -0.0], [10.0, 20, 30]
    )
    assert_same(got, [[10.0, 0, 0], [1.0, 0, 0], [20.0, 0, 0, 0, 10]])


@pytest.mark.parametrize("encode", [by_eye, to_one_hot])
def test_indexing_wraps_and_raises(encode, raising_backend):
    i, w = pt.lvector(), pt.dvector()
    fn = compiled([i, w], encode(i, 3) @ w, raising_backend)
    weights = [10.0, 20, 30]
    assert fn([-1, -3], weights).tolist() == [30, 10]
    assert fn(np.zeros(0, int), weights).shape == (0,)
    for bad in (3, -4, 2**62):
        with pytest.raises(IndexError, match="out of bounds"):
            fn([0, bad], weights)
    for length in (2, 4):
        with pytest.raises(ValueError, match="Shape mismatch"):
            fn([0], np.ones(length))


def test_jax_treats_bad_labels_as_stock_does():
    i, w = pt.vector(shape=(4,), dtype="int64"), pt.dvector()
    fn = compiled([i, w], [by_eye(i, 3) @ w, to_one_hot(i, 3) @ w], "jax")
    assert_same(fn([3, -1, -5, 1], [10.0, 20, 30]), [[30.0, 30, 10, 20], [0.0, 30, 0, 20]])
    with pytest.raises(ValueError, match="Shape mismatch"):
        fn([0, 0, 0, 0], [1.0, 2])


def test_joined_blocks_check_the_length(labels):
    i, w = pt.lvector(), pt.dvector()
    fn = compiled([i, w], ENCODINGS["joined"](i) @ w)
    for length in (K - 1, K + 1, 3):
        with pytest.raises(ValueError):
            fn(labels, np.ones(length))


def test_joined_with_a_block_of_unknown_width(labels, rng):
    i, X, w = pt.lvector(), pt.dmatrix(), pt.dvector()
    values = {i: labels, X: rng.normal(size=(N, 2)), w: rng.normal(size=2 * K + 2)}
    out = pt.concatenate([by_eye(i), X, by_eq(i)], axis=1) @ w
    assert "Gather" in our_ops(check(values, with_gradient(out, w)))


def test_integer_products(any_backend):
    i = pt.lvector()
    flags, small, huge = pt.vector(dtype="bool"), pt.bvector(), pt.lvector()
    outputs = [by_eq(i, 2).T @ flags, by_eq(i, 2).T @ small, by_eq(i, 2).T @ huge]
    outputs.append((by_eq(i, 2) * small[:, None]).sum(0))
    got = compiled([i, flags, small, huge], outputs, any_backend)(
        [0, 0, 1], [True, True, False], np.int8([100, 100, 1]), [2**53, 1, 5]
    )
    assert_same(got, [[True, False], np.int8([-56, 1]), [2**53 + 1, 5], [200, 1]])


NEAR_MISSES = {
    "table with a 2": lambda i, w: pt.as_tensor(2 * np.eye(K))[i] @ w,
    "table with two ones": lambda i, w: pt.as_tensor(np.eye(K) + np.eye(K, k=-1))[i] @ w,
    "reversed levels": lambda i, w: pt.eye(K)[i, ::-1] @ w,
    "sets in ones": lambda i, w: (2 * pt.ones((N, K)))[pt.arange(N), i].set(1) @ w,
    "sets other rows": lambda i, w: pt.zeros((N, K))[i, i].set(1) @ w,
    "a full second factor": lambda i, w: (by_eq(i) * pt.cos(i[:, None] * w)).sum(1),
    "where, else one": lambda i, w: pt.where(by_eq(i), w, 1).sum(1),
    "where with a row factor": lambda i, w: pt.where(by_eq(i + 1), w / i[:, None], 0).sum(1),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_their_answer(name, labels, rng):
    i, w = like(labels), pt.dvector()
    fn = check({i: labels, w: rng.normal(size=K)}, [NEAR_MISSES[name](i, w)])
    assert not our_ops(fn) & {"Gather", "ScatterAdd"}


@pytest.mark.parametrize("levels", [2 * np.arange(K), pt.arange(0.5, K)])
def test_levels_that_do_not_count_up_are_keys_not_labels(levels, labels, rng):
    i, w = like(labels), pt.dvector()
    fn = check({i: labels, w: rng.normal(size=K)}, [pt.eq(i[:, None], levels) @ w])
    assert "RelationProduct" in our_ops(fn)


def test_declines_complex_numbers():
    assert "complex128" in reasons(by_eye(pt.lvector()) @ pt.zvector())


def test_declines_two_blocks_of_unknown_width():
    joined = pt.concatenate([pt.dmatrix(), by_eye(pt.lvector()), pt.dmatrix()], axis=1)
    assert "specify_shape" in reasons(joined @ pt.dvector())


def test_a_scaled_condition_still_hides_an_infinity():
    i, keep, x = pt.lvector(), pt.vector(dtype="bool"), pt.dvector()
    mask = pt.eq(i[:, None], pt.arange(3)) * keep[:, None]
    values = {i: np.array([0, 1, 1]), keep: np.array([1, 0, 1], bool), x: np.array([1, np.inf, 2])}
    check(values, [pt.where(mask, x[:, None], 0).sum(0)])
