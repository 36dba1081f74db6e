"""A summed scan over 5000 rows of 50, with its gradient, beside `jax.lax.scan` and by hand."""

from functools import partial

import pytensor
import pytensor.tensor as pt
from pairwise import by_jax
from timing import assert_agree, compiled_call, heading, microseconds, normal, row

VALUES = normal(5000, 50), normal(50)


def by_scan(X, w):
    return pytensor.scan(lambda x: pt.softplus(x @ w), [X], return_updates=False).sum()


def by_hand(X, w):
    return pt.softplus(X @ w).sum()


def graph(summed):
    X, w = (pt.tensor(shape=value.shape) for value in VALUES)
    total = summed(X, w)
    return [X, w], [total, pt.grad(total, w)], VALUES


def run(backends):
    import jax

    def by_lax(X, w):
        return jax.lax.scan(lambda total, x: (total + jax.nn.softplus(x @ w), None), 0.0, X)[0]

    heading(
        "A summed scan: value and gradient, microseconds",
        "backend",
        "stock",
        "plugin",
        "vectorised by hand",
        "jax.lax.scan",
    )
    for backend in backends:
        forms = ((by_scan, False), (by_scan, True), (by_hand, False))
        calls = [compiled_call(partial(graph, summed), backend, on) for summed, on in forms]
        calls.append(by_jax(jax.value_and_grad(by_lax, 1), VALUES))
        assert_agree(calls)
        row(backend, *microseconds(calls))
