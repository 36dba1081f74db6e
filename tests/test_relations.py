"""Products with a comparison choose their algorithm by the lengths that they meet."""

import operator

import numpy as np
import pytensor.tensor as pt
import pytest

from tests.helpers import assert_same, check, compiled, like, our_ops, with_gradient

SHAPES = [(0, 3), (3, 0), (2, 2100), (1300, 6), (9, 9), (700, 900), (900, 700)]


def keys(rng, n, dtype):
    if dtype == "float64":
        return rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, *range(40)], n)
    return (rng.integers(-20, 20, n) * 99_991).astype(dtype)


@pytest.mark.parametrize(("name", "dtype"), [("eq", "int32"), ("gt", "float64"), ("ge", "int64")])
def test_every_shape(name, dtype, any_backend, rng):
    a, b, x, u = pt.vector(dtype=dtype), pt.vector(dtype=dtype), pt.dvector(), pt.dmatrix()
    mask = getattr(pt, name)(a[:, None], b)
    fn = compiled([a, b, x, u], [mask @ x, mask.T @ u, mask.sum(1)], any_backend)
    assert our_ops(fn) == {"RelationProduct", "RelationCount"}
    for n, m in SHAPES[2::2] if any_backend == "jax" else SHAPES:
        left, right, v, w = (
            keys(rng, n, dtype),
            keys(rng, m, dtype),
            rng.random(m),
            rng.random((n, 2)),
        )
        matrix = getattr(operator, name)(left[:, None], right)
        assert_same(fn(left, right, v, w), [matrix @ v, matrix.T @ w, matrix.sum(1)])


def test_two_keys_of_every_shape(raising_backend, rng):
    a, b, c, d = inputs = [*pt.lvectors(2), *pt.dvectors(2)]
    mask = pt.eq(a[:, None], b) & pt.eq(c[:, None], d)
    fn = compiled(inputs, [mask.any(1), *mask.nonzero()], raising_backend)
    for n, m in SHAPES:
        values = [keys(rng, size, t) for t in ("int64", "float64") for size in (n, m)]
        matrix = (values[0][:, None] == values[1]) & (values[2][:, None] == values[3])
        assert_same(fn(*values), [matrix.any(1), *matrix.nonzero()])
    with pytest.raises(ValueError, match="Shape mismatch"):
        fn([1, 2], [1], [1.0], [1.0])


@pytest.mark.parametrize(("compare", "op"), [(pt.eq, "FirstMatches"), (pt.le, "RunningSum")])
def test_long_sides_are_labelled_once(compare, op, rng):
    values = {
        like(x): x for x in (keys(rng, 400, "int64"), keys(rng, 500, "int64"), rng.random(500))
    }
    a, b, x = values
    found = our_ops(check(values, with_gradient(compare(a[:, None], b) @ x, x)))
    assert op in found and "RelationProduct" not in found
