"""The value and gradient of `(x.cumsum(0) * w).sum()`, spelled as a cumsum or as a triangle."""

from functools import partial

import numba
import numpy as np
import pytensor.tensor as pt
from timing import assert_agree, compiled_call, heading, microseconds, normal, row


def by_cumsum(x):
    return x.cumsum(0)


def by_triangle(x):
    return pt.tril(pt.ones((x.type.shape[0],) * 2)) @ x


CASES = {
    "cumsum, 100,000": (by_cumsum, (100_000,)),
    "cumsum, 1000 x 100": (by_cumsum, (1000, 100)),
    "cumsum, 20,000 x 5": (by_cumsum, (20_000, 5)),
    "tril(ones), 1000": (by_triangle, (1000,)),
}


def graph(summed, *values):
    x, w = (pt.tensor(shape=value.shape) for value in values)
    cost = (summed(x) * w).sum()
    return [x, w], [cost, pt.grad(cost, x)], values


def by_numpy(x, w):
    return np.vdot(x.cumsum(0), w), w[::-1].cumsum(0)[::-1]


@numba.njit(fastmath=True)
def by_loop(x, w):
    """One pass, from the identity sum(cumsum(x) * w) = sum(x * gradient)."""
    gradient, cost = np.empty_like(w), 0.0
    if w.ndim == 1:
        total = 0.0
        for i in range(len(w) - 1, -1, -1):
            total += w[i]
            gradient[i] = total
            cost += total * x[i]
    else:
        totals = np.zeros(w.shape[1])
        for i in range(len(w) - 1, -1, -1):
            for j in range(w.shape[1]):
                totals[j] += w[i, j]
                gradient[i, j] = totals[j]
                cost += totals[j] * x[i, j]
    return cost, gradient


def run(backends):
    columns = ("graph", "backend", "stock", "plugin", "NumPy", "hand-written loop")
    heading("Running sums: value and gradient, microseconds", *columns)
    for name, (summed, shape) in CASES.items():
        values = normal(*shape), normal(*shape) + 1
        for backend in backends:
            build = partial(graph, summed, *values)
            calls = [compiled_call(build, backend, plugin) for plugin in (False, True)]
            calls += [partial(by_numpy, *values), partial(by_loop, *values)]
            assert_agree(calls)
            row(name, backend, *microseconds(calls))
