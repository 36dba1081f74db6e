"""Products with a dense matrix whose columns are switched on by indicators."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.products import costs
from pytensor_fastpath.rewrites.products.ops import SelectedDot
from tests.helpers import assert_same, check, compiled, ops_in, our_ops, reasons, with_gradient

# It is square, so that an exchange of its axes gives wrong numbers and no error.
X = np.random.default_rng(0).normal(size=(131, 131))
used, b = pt.vector("used", dtype="int64", shape=(131,)), pt.vector("b", shape=(131,))


def values(rng, share=0.1):
    return {used: 1 * (rng.random(131) < share), b: rng.normal(size=131)}


def kinds(fn):
    """How many products skip columns, and how many are dense."""
    names = [type(op).__name__ for op in ops_in(fn)]
    dense = sum(name in ("Dot", "Gemv", "CGemv", "Dot22", "Gemm") for name in names)
    return names.count("SelectedDot"), dense


@pytest.mark.parametrize(
    "product",
    [
        lambda: X @ (used * b),
        lambda: (b * used) @ X,
        lambda: X @ (used * b * b[0]),
        lambda: X @ (used.astype("float64") * b),
        lambda: X @ ((used > 0) * b),
        lambda: X @ pt.switch(used, b, 0),
        lambda: X @ pt.where(pt.eq(used, 1), b, 0.0),
        lambda: X @ pt.switch(pt.eq(used, 0), 0, b),
        lambda: X @ ((1.0 - used) * b),
        lambda: (X * used) @ b,
        lambda: (X * used[:, None]) @ b,
        lambda: (X @ b) * used,
        lambda: (X * used * b).sum(1),
        lambda: (X * (used * b)[:, None]).sum(0),
        lambda: X @ (used * b)[:, None],
        lambda: np.asfortranarray(X) @ (used * b),
        lambda: X.astype("float32") @ (used * b),
        lambda: pt.einsum("ij,j->i", X, used * b),
    ],
)
def test_spellings_and_their_gradients(product, rng):
    skipping, dense = kinds(check(values(rng), with_gradient(product(), b)))
    assert skipping >= 2 and not dense


@pytest.mark.parametrize(
    "slopes",
    [
        lambda: pt.concatenate([b[:1], used[1:] * b[1:]]),
        lambda: (used * b)[np.arange(131) // 3],
    ],
    ids=["beside an intercept", "by group"],
)
def test_zeros_that_have_been_rearranged(slopes, rng):
    assert "SelectedDot" in our_ops(check(values(rng), with_gradient(X @ slopes(), b)))


@pytest.mark.parametrize("native", ["c", "numba"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_share_of_columns(native, dtype, rng):
    matrix = rng.normal(size=(517, 35)).astype(dtype)
    mask, x, r = pt.vector(dtype="bool"), pt.vector(dtype=dtype), pt.vector(dtype=dtype)
    fn = compiled([mask, x, r], [matrix @ (mask * x), mask * (r @ matrix)], native)
    assert kinds(fn) == (2, 0)
    for count in (0, 1, 8, 9, 35):
        chosen = (rng.permutation(70) % 35 < count)[::-2]
        slopes, residuals = (rng.normal(size=2 * n).astype(dtype)[::2] for n in (35, 517))
        expected = [matrix @ (chosen * slopes), chosen * (residuals @ matrix)]
        assert_same(fn(chosen, slopes, residuals), expected)
    for lengths in [(34, 34, 517), (35, 35, 516)]:
        with pytest.raises((ValueError, AssertionError), match=r"[Ss]hape|dimension|broadcast"):
            fn(*map(np.ones, lengths, (bool, dtype, dtype)))


@pytest.mark.parametrize("native", ["python", "numba"])
@pytest.mark.parametrize("extreme", [np.nan, np.inf, 1e300, 5e-324])
def test_an_extreme_slope_counts_as_in_stock(native, extreme):
    fn = compiled([used, b], X @ (used * b), native)
    for place in (0, 1):
        chosen, slopes = 1 * (np.arange(131) == 0), np.where(np.arange(131) == place, extreme, 1)
        with np.errstate(invalid="ignore"):
            assert_same([fn(chosen, slopes)], [X @ (chosen * slopes)])


def test_the_matrix_is_copied_once(rng):
    fn = check(values(rng), with_gradient(X @ (used * b), b))
    nodes = [node for node in fn.maker.fgraph.apply_nodes if isinstance(node.op, SelectedDot)]
    first, second = (node.inputs[2].data for node in nodes)
    assert np.shares_memory(first, second) and first.flags.c_contiguous


@pytest.mark.parametrize(
    "outputs",
    [
        lambda y: [used * y, y],
        lambda y: [used * y, y.sum()],
        lambda y: [used * y, (1 - used) * y],
        lambda y: [used / y],
        lambda y: [used[:, None] * y],
        lambda y: [used[::-1] * y, used * y],
        lambda y: [pt.switch(used, 0, y), used * y],
        lambda y: [pt.switch(used, y, -y)],
        lambda y: [used * pt.exp(y) + y],
    ],
)
def test_declines_if_an_entry_that_is_switched_off_is_read(outputs, rng):
    assert not our_ops(check(values(rng), outputs(X @ b)))


@pytest.mark.parametrize(
    "product",
    [
        lambda: X @ (b * b),
        lambda: X @ (np.arange(131) * b),
        lambda: X @ (used[0] * b),
        lambda: X[:, :32] @ (used * b)[:32],
        lambda: X[:100] @ (used * b),
        lambda: X @ (used[:, None] * pt.stack([b, -b], 1)),
        lambda: pytensor.shared(X) @ (used * b),
        lambda: (X > 0) * np.int64(3) @ (used * used),
    ],
)
def test_declines_other_products(product, rng):
    assert "SelectedDot" not in our_ops(check(values(rng), [product()]))


def test_declines_a_matrix_that_is_not_finite():
    assert "not finite" in reasons(np.where(X > 3, np.nan, X) @ (used * b))


def test_declines_a_matrix_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(costs, "MAX_SELECTED", X.size - 1)
    assert "too large" in reasons(X @ (used * b))


def test_leaves_jax_alone():
    assert not our_ops(compiled([used, b], X @ (used * b), "jax"))


@pytest.mark.compiles
def test_a_spike_and_slab_finds_its_predictors(rng):
    with pm.Model():
        effects = pm.Bernoulli("used", 0.05, shape=131) * pm.Normal("size", shape=131)
        seen = rng.normal(2 * X[:, :3].sum(1), 0.3)
        pm.Normal("y", pm.Data("X", X) @ effects, 0.3, observed=seen)
        assert "selected_columns_product" in {x.rule for x in fastpath.explain().fired}
        trace = pm.sample(100, tune=300, chains=1, random_seed=0, progressbar=False)
    assert np.flatnonzero(trace.posterior["used"].values.mean((0, 1)) > 0.5).tolist() == [0, 1, 2]
