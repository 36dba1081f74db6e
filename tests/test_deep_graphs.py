"""Rewriting takes time in proportion to the graph, even if each step reads the last one twice.

A walk that forgets where it has been would never end on these.
"""

import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.basic import SequentialGraphRewriter

import pytensor_fastpath as fastpath
from pytensor_fastpath.activation import POSITIONS, RULES
from pytensor_fastpath.graphs.walks import walked
from pytensor_fastpath.rewrites.framework.passes import RulePass
from tests.helpers import MODES, assert_same, like, literal

# Stock's own canonical form of some of these graphs is exponentially large.
OUR_PASSES = Mode("py", SequentialGraphRewriter(*(RulePass(stage, RULES) for stage in POSITIONS)))


def repeated(step, x, times=40):
    for n in range(times):
        x = step(x, n)
    return x


def scan(step, *sequences, **options):
    return pytensor.scan(step, list(sequences), return_updates=False, **options)


def gaps(v):
    return v[:, None] - v


def euler(u, n):
    return u + 0.01 * u * (1 - u)


def doubled(u, n):
    return u + u


GRAPHS = {
    "matrix": lambda A, v, k: repeated(euler, A).sum(),
    "pairs": lambda A, v, k: repeated(euler, pt.exp(-(gaps(v) ** 2))).sum(),
    "features": lambda A, v, k: repeated(lambda u, n: u * pt.cos(u), A[:, None] + A).sum(),
    "factors": lambda A, v, k: repeated(
        lambda u, n: (u * v) * (u / v), pt.cos(gaps(v) / 1e9)
    ).sum(),
    "masks": lambda A, v, k: repeated(
        lambda u, n: (u * pt.tri(20, k=n % 9) + u * pt.tri(20, k=-n).T) / 3, pt.exp(gaps(v)), 25
    ).sum(),
    "conjunctions": lambda A, v, k: repeated(lambda m, n: m & m.T, pt.eq(k[:, None], k)) @ v,
    "clipped sums": lambda A, v, k: pt.clip(repeated(doubled, A), 0, np.inf),
    "constants": lambda A, v, k: repeated(euler, gaps(pt.linspace(0, 0.1, 20))) @ v,
    "counts": lambda A, v, k: (pt.exp(gaps(v)) * repeated(doubled, pt.arange(v.shape[0]))).sum(),
    "sequences": lambda A, v, k: scan(lambda r, s: r * s, A, repeated(euler, pt.ones_like(A) / 2)),
    "steps": lambda A, v, k: scan(lambda r: repeated(doubled, r), A).sum(0),
    "totals": lambda A, v, k: scan(lambda r, s: repeated(doubled, r) + s, A, outputs_info=[v])[-1],
    "step counts": lambda A, v, k: scan(
        pt.sin, A, n_steps=repeated(lambda m, n: pt.minimum(m, m), A.shape[0])
    ).sum(),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_formula_that_reuses_its_terms(name, rng):
    arrays = rng.random((20, 20)), rng.random(20), rng.integers(5, size=20)
    values = {like(x, static=False): x for x in arrays}
    inputs, arrays, out = list(values), list(values.values()), GRAPHS[name](*values)
    got = pytensor.function(inputs, [out], mode=OUR_PASSES, on_unused_input="ignore")(*arrays)
    assert_same(got, literal(inputs, [out])(*arrays), rtol=1e-3 if name == "factors" else None)


def test_the_gradient_of_a_residual_network():
    h, W, bias = pt.dmatrix(), pt.dmatrix(), pt.dvector()
    cost = (repeated(lambda h, n: h + pt.tanh(h @ W + bias), h, 20) ** 2).sum()
    assert not fastpath.explain(pt.grad(cost, bias), MODES["python"]).fired


def test_a_walk_is_not_limited_by_the_stack():
    def fibonacci(n):
        return n if n < 2 else ((yield (n - 1,)) + (yield (n - 2,))) % 1000

    assert walked(fibonacci, 30) == 40
    assert (
        walked(fibonacci, 1500 * (sys.getrecursionlimit() // 100) + 30) == 40
    )  # the period is 1500
