import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from tests.helpers import (
    assert_same,
    check,
    compiled,
    largest_array,
    like,
    most_axes,
    our_ops,
    reasons,
    with_gradient,
)

LIMITS = np.iinfo("int64")
KEYS = {
    "example": ([3, 1, 1], [3, 3]),
    "negative": ([-5, 0, 7, -5], [7, -5, -5, 9]),
    "huge": ([LIMITS.min, LIMITS.max, 2**53 + 1, 0], [2**53, LIMITS.max, LIMITS.min, 2**53 + 1]),
    "at the edge": ([LIMITS.min, LIMITS.max], [LIMITS.max, LIMITS.max - 1]),
    "all equal": ([4] * 5, [4] * 7),
    "no match": ([1, 2], [3]),
    "none left": ([], [1]),
    "none right": ([1], []),
    "hashed": (np.arange(600) % 250 * 2**40, np.arange(500)[::-1] % 300 * 2**40),
}
FLOAT_KEYS = (
    [np.nan, -0.0, 1.5, np.inf, 0.0, 1],
    [0.0, np.nan, np.inf, 1.5, -0.0, -np.inf, np.nan],
)


def equal(a, b):
    return pt.eq(a[:, None], b[None, :])


def cases(dtype):
    found = [FLOAT_KEYS] if dtype == "float64" else KEYS.values()
    return [(np.array(a, dtype), np.array(b, dtype)) for a, b in found]


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_pairs_come_in_the_order_of_nonzero(dtype, raising_backend):
    a, b = pt.vector(dtype=dtype), pt.vector(dtype=dtype)
    fn = compiled([a, b], equal(a, b).nonzero(), raising_backend)
    assert our_ops(fn) == {"EqualPairs"}
    for left, right in cases(dtype):
        assert_same(fn(left, right), np.nonzero(left[:, None] == right))
        assert_same(fn(right[::-1], left[::2]), np.nonzero(right[::-1, None] == left[::2]))


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_a_size_cuts_or_pads(dtype, any_backend):
    a, b = pt.vector(dtype=dtype), pt.vector(dtype=dtype)
    fn = compiled([a, b], fastpath.equal_pairs(a, b, size=6), any_backend)
    for left, right in cases(dtype):
        pairs = np.nonzero(left[:, None] == right)
        assert_same(fn(left, right), [np.r_[x, np.zeros(6, int)][:6] for x in pairs])


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_sums_counts_and_look_ups(dtype, any_backend, rng):
    a, b, v = pt.vector(dtype=dtype), pt.vector(dtype=dtype), pt.dvector()
    mask = equal(a, b)
    outputs = [mask @ v, pt.grad(((mask @ v) ** 2).sum(), v), mask.sum(0), mask.any(1)]
    fn = compiled([a, b, v], outputs, any_backend)
    assert most_axes(fn) == 1
    for left, right in cases(dtype):
        m, x = left[:, None] == right, rng.normal(size=len(right))
        assert_same(fn(left, right, x), [m @ x, 2 * m.T @ (m @ x), m.sum(0), m.any(1)])


def keyed(rng, static=True, dtypes=("int64", "int64")):
    arrays = [rng.integers(30, size=n).astype(t) for n, t in zip((50, 60), dtypes, strict=True)]
    arrays += [rng.normal(size=50), rng.normal(size=60)]
    return {like(x, static): x for x in arrays}


SUMS = {
    "left": lambda m, u, v: u @ m * v,
    "transposed": lambda m, u, v: m.T.astype("float64") @ u * v,
    "multiplied": lambda m, u, v: (m * v).sum(1) * u,
    "both": lambda m, u, v: (m * v * u[:, None]).sum(),
    "where": lambda m, u, v: pt.where(m, v, 0).sum(1) * u,
    "mean of matches": lambda m, u, v: (m @ v) / (1 + m.sum(1)) + u,
    "matrix": lambda m, u, v: m @ pt.stack([v, v**2], 1) * u[:, None],
    "any": lambda m, u, v: (m.any(0) * v).sum() + (m.any(1) * u).sum() + m.any(),
    "index": lambda m, u, v: (u[:, None] * v)[m],
    "index by nonzero": lambda m, u, v: pt.exp(u[:, None] - v)[m.nonzero()],
    "index transposed": lambda m, u, v: (u[:, None] + v).T[m.T],
    "index of a broadcast": lambda m, u, v: pt.broadcast_to(v, m.shape)[m] * u.sum(),
}


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("spelling", SUMS)
def test_no_spelling_builds_the_mask_in_value_or_gradient(spelling, static, rng):
    values = keyed(rng, static)
    a, b, u, v = values
    fn = check(values, with_gradient(SUMS[spelling](equal(a, b), u, v), u, v))
    assert our_ops(fn) & {"RelationProduct", "RelationCount", "EqualPairs"}
    assert largest_array(fn) < 50 * 60
    assert spelling == "matrix" or most_axes(fn) == 1


GRIDS = {
    "stack": lambda i, j: pt.stack(pt.broadcast_arrays(i[:, None], j[None]), axis=-1),
    "mgrid": lambda i, j: pt.stack(pt.mgrid[0 : i.shape[0], 0 : j.shape[0]]).transpose(1, 2, 0),
    "flat": lambda i, j: i[:, None] * j.shape[0] + j,
}


@pytest.mark.parametrize("grid", GRIDS)
def test_index_grids_are_never_built(grid):
    a, b = pt.lvectors("a", "b")
    out = GRIDS[grid](pt.arange(a.shape[0]), pt.arange(b.shape[0]))[equal(a, b)]
    fn = check({a: np.array([3, 1, 1]), b: np.array([1, 3, 3, 1])}, [out])
    assert len(fn(np.arange(10**6), np.arange(10**6))[0]) == 10**6


@pytest.mark.parametrize(
    "dtypes", [("int8", "uint32"), ("float32", "int64"), ("uint64", "uint8"), ("bool", "int16")]
)
def test_mixed_dtypes(dtypes, rng):
    values = keyed(rng, dtypes=dtypes)
    a, b, _, v = values
    assert "EqualPairs" in our_ops(check(values, [*equal(a, b).nonzero(), equal(a, b) @ v]))


def test_declines_signed_against_uint64(rng):
    a, b, _, v = keyed(rng, dtypes=("int64", "uint64"))
    assert "no exact common dtype" in reasons(equal(a, b) @ v)
    with pytest.raises(TypeError, match="int64 and uint64 keys"):
        fastpath.equal_pairs(a, b)


def test_declines_few_keys():
    a, b = pt.lvector(), pt.vector(dtype="int64", shape=(3,))
    assert "so few keys" in reasons(equal(a, b).any(1))


def test_wrong_lengths_still_raise(raising_backend):
    a, b, v = pt.lvector(), pt.lvector(), pt.dvector()
    for out in (equal(a, b) @ v, (a[:, None] * v)[equal(a, b)]):
        with pytest.raises((ValueError, AssertionError)):
            compiled([a, b, v], out, raising_backend)([1, 2], [2, 1], np.ones(3))


def test_too_many_pairs_raise_at_once(raising_backend):
    a = pt.lvector()
    with pytest.raises(MemoryError, match="would not fit"):
        compiled([a], fastpath.equal_pairs(a, a), raising_backend)(np.zeros(10**6, int))


def test_jax_needs_a_size():
    a, b = pt.lvectors("a", "b")
    assert "size=" in reasons(list(equal(a, b).nonzero()), "jax")
    with pytest.raises(NotImplementedError, match="size="):
        compiled([a, b], fastpath.equal_pairs(a, b), "jax")


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (([[1]], [1]), TypeError, "vectors"),
        (([1], [1], 1.5), TypeError, "plain integer"),
        (([1], [1], -1), ValueError, "negative"),
    ],
)
def test_equal_pairs_names_what_is_wrong(arguments, error, message):
    with pytest.raises(error, match=message):
        fastpath.equal_pairs(*arguments)


def test_a_model_follows_its_keys(backend, rng):
    with pm.Model() as model:
        a, b = (pm.Data(name, rng.integers(200, size=500) * 7919) for name in "ab")
        pm.Normal("y", equal(a, b) @ pm.Normal("v", shape=500), observed=np.ones(500))
    logp = model.observedlogp
    fn, v = (
        compiled(model.value_vars, [logp, pt.grad(logp, model.value_vars[0])], backend),
        rng.normal(size=500),
    )
    assert "RelationProduct" in our_ops(fn)
    pm.set_data({"a": a.get_value()[::-1]}, model)
    mask = a.get_value()[:, None] == b.get_value()
    np.testing.assert_allclose(fn(v)[1], (1 - mask @ v) @ mask)


def test_indices_may_reach_only_part_of_a_grid():
    i, x = pt.lvector(), pt.dvector()
    taken = pt.exp(x[:, None] * x)[equal(i, i).nonzero()]
    check({i: np.array([0, 5, 0]), x: np.arange(5.0)}, with_gradient(taken, x))


def test_two_keys(rng):
    arrays = [rng.choice([0, 1, 2, np.nan], n) for n in (40, 50, 40, 50)]
    values = {like(x): x for x in arrays}
    a, b, c, d = values
    mask = equal(a, b) & equal(d, c).T
    assert most_axes(check(values, [*mask.nonzero(), mask.T.sum(1), mask.any(1)])) == 1
