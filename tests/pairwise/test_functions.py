"""A formula over pairs takes any function of the compiler's table, and is stored as a graph."""

import pickle
import pickletools

import numpy as np
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.rewrites.pairwise.ops import PairMap
from tests.helpers import assert_same, check, compiled, largest_array, like, literal, our_ops

N, M = 70, 80
FUNCTIONS = {
    "erfcx": pt.erfcx,
    "gammaln": pt.gammaln,
    "digamma": lambda d: pt.psi(1 + d),
    "log1mexp": lambda d: pt.log1mexp(-d),
    "remainder": lambda d: d % 0.7 * pt.sign(d - 2) + pt.round(d, "half_away_from_zero"),
    "bessel": lambda d: pt.i0(d / 9),
    "betainc": lambda d: pt.betainc(2.0, 3.0, pt.exp(-d)),
}


def points(rng, dtype="float64"):
    arrays = (rng.normal(size=(n, 2)).astype(dtype) for n in (N, M))
    return {like(x): x for x in arrays}


def distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


@pytest.mark.parametrize("backend", ["python", "numba"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_sum_and_its_gradient_store_no_pairs(name, backend, rng):
    x, y = values = points(rng)
    total = FUNCTIONS[name](distances(x, y)).sum()
    assert largest_array(check(values, [total, pt.grad(total, x)], backend, 1e-9)) < N * M


@pytest.mark.parametrize("backend", ["jax"])
def test_jax_takes_the_functions_that_it_has(backend, rng):
    x, y = values = points(rng)
    total = pt.gammaln(distances(x, y)).sum()
    assert largest_array(check(values, [total, pt.grad(total, x)], backend, 1e-9)) < N * M


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_pickle_holds_stocks_ops_and_no_ir(dtype, rng):
    x, y = values = points(rng, dtype)
    d, gaps = distances(x, y), abs(x[:, None] - y).max(-1)
    outputs = [
        pt.tril(1 / d, -1).sum(),
        pt.grad(pt.exp(-d).min(0).sum(), x),
        (d * (1 - pt.eye(N, M, dtype=dtype)) + (gaps.astype("float32") > 1)).max(1),
        distances(x, x)[np.triu_indices(N, 1)],
    ]
    fn = compiled([x, y], outputs)
    assert "PairMap" in our_ops(fn)
    for op in (node.op for node in fn.maker.fgraph.apply_nodes if type(node.op) is PairMap):
        stored = pickle.dumps(op)
        names = {text for _, text, _ in pickletools.genops(stored)}
        assert not any("compiler.ir" in str(name) or name == "PairValue" for name in names)
        assert pickle.loads(stored) == op or dtype == "float32"
    arrays = values.values()
    assert_same(pickle.loads(pickle.dumps(fn))(*arrays), literal([x, y], outputs)(*arrays))
