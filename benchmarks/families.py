"""One graph from each family, plugin against stock."""

from functools import partial

import cumulative
import loops
import numpy as np
import pairwise
import pytensor.tensor as pt
from products import Design
from timing import assert_agree, compiled_call, heading, labels, microseconds, normal, row


def matching_sums():
    values = labels(2000, 800) * 7919, labels(2001, 800) * 7919, normal(2001)
    a, b, v = inputs = [pt.tensor(dtype=x.dtype.name, shape=x.shape) for x in values]
    cost = ((pt.eq(a[:, None], b) @ v) ** 2).sum()
    return inputs, [cost, pt.grad(cost, v)], values


GRAPHS = {
    "dummies @ b, 12,000 x 400": Design(12_000, 0, [400]).as_written,
    "cumsum, 1000 x 100": partial(
        cumulative.graph, cumulative.by_cumsum, normal(1000, 100), normal(1000, 100) + 1
    ),
    "tril(ones) @ x, 1000": partial(
        cumulative.graph, cumulative.by_triangle, normal(1000), normal(1000) + 1
    ),
    "Gaussian sum, 500 points x 64": partial(pairwise.gaussian_sum, 500, 64),
    "eq(a[:, None], b) @ v, 2000 keys": matching_sums,
    "summed scan, 5000 x 50": partial(loops.graph, loops.by_scan),
    "dense X @ b, 12,000 x 50": Design(12_000, 50, []).as_written,
}


def run(backends):
    heading("Speed-up of value and gradient", "graph", *backends)
    for name, build in GRAPHS.items():
        ratios = []
        for backend in backends:
            calls = [compiled_call(build, backend, plugin) for plugin in (False, True)]
            assert_agree(calls)
            ratios.append(np.divide(*microseconds(calls)))
        row(name, *ratios)
