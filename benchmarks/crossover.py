"""The measurements behind the rules' thresholds.

The first table forces each rule to fire, around the size at which it starts to. The second gives
the prices in `products/costs.py`: the time of a product and its transpose, per label or per stored
entry, over stock's time per entry of a dense matrix that fits in the cache.
"""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import pytensor.tensor as pt
from pairwise import gaussian_sum
from scipy import sparse
from timing import compiled_call, heading, labels, microseconds, normal, row

from pytensor_fastpath.cumulative import steps
from pytensor_fastpath.joins import masks
from pytensor_fastpath.pairwise import costs
from pytensor_fastpath.products.ops import Gather, ScatterAdd, SparseDot

N, K = 4000, 40


def csr(entries):
    columns = labels(N * entries, K)
    return sparse.csr_array((normal(N * entries), columns, np.arange(N + 1) * entries), (N, K))


def forms():
    dense, layers = normal(N, K), labels(2 * N, K).reshape(N, 2).astype("uint8")
    short, long, op = csr(1), csr(9), SparseDot(0)
    return [
        lambda x, g: [x[:1] + 1, g[:1] + 1],  # the call alone
        lambda x, g: [pt.dot(dense, x), pt.dot(dense.T, g)],
        lambda x, g: [Gather(0)(x, layers, K), ScatterAdd(0)(g, layers, K)],
        lambda x, g: [op.apply(short, x), op.apply(short.T, g)],
        lambda x, g: [op.apply(long, x), op.apply(long.T, g)],
    ]


def call(form, vectors, backend):
    values = [normal(K, *vectors), normal(N, *vectors)]
    inputs = [pt.tensor(shape=value.shape) for value in values]
    return compiled_call(lambda: (inputs, form(*inputs), values), backend, plugin=False)


def product(compare, n, k):
    values = [labels(n, 100) * 7919, labels(k, 100) * 7919, normal(k)]
    a, b, x = inputs = [pt.tensor(dtype=value.dtype.name, shape=value.shape) for value in values]
    out = compare(a[:, None], b) @ x
    return inputs, [out, pt.grad((out**2).sum(), x)], values


def outer_sum(formula, n, k):
    a, b = pt.vector(shape=(n,)), pt.vector(shape=(k,))
    total = pt.log1p(formula(a[:, None] - b).sum(1)).sum()
    return [a, b], [total, pt.grad(total, b)], [normal(n), normal(k) + 1]


def gaussian(gaps):
    return pt.exp(-(gaps**2))


GUARDS = [
    *((steps, "MIN_SIDE_TO_SORT"), (steps, "MIN_PAIRS"), (costs, "MIN_WORK")),
    *((costs, "MIN_JAX_PAIRS"), (costs, "MIN_NUMBA_PAIRS")),
    *((masks, "NATIVE_LOOKUP"), (masks, "JAX_LOOKUP")),
]
SIZES = {
    "sorting": (partial(product, pt.ge), [(2000, 64), (2000, 256), (128, 128), (512, 512)]),
    "join": (partial(product, pt.eq), [(2000, 8), (2000, 256), (16, 16), (512, 512)]),
    "distances": (gaussian_sum, [(16, 3), (40, 3), (16, 16)]),
    "exp of gaps": (partial(outer_sum, gaussian), [(32, 32), (64, 64), (2000, 3)]),
    "squared gaps": (partial(outer_sum, pt.sqr), [(64, 64), (2000, 3), (500, 500)]),
}


def forced(backends):
    heading("Speed-up of a rule that is made to fire", "rule", "size", *backends)
    with ExitStack() as lifted:
        for guard in GUARDS:
            lifted.enter_context(patch.object(*guard, 0))
        for name, (build, sizes) in SIZES.items():
            for size in sizes:
                pairs = (
                    [compiled_call(partial(build, *size), b, on) for on in (0, 1)] for b in backends
                )
                ratios = (
                    np.divide(*microseconds(calls, rounds=3, seconds=0.02)) for calls in pairs
                )
                row(name, "{} x {}".format(*size), *ratios)


def run(backends):
    forced(backends)
    heading("Prices, in dense entries", "backend", "vectors", "layer", "entry", "row")
    for backend in backends:
        for vectors in ((), (4,), (64,)):
            idle, *times = microseconds([call(form, vectors, backend) for form in forms()])
            dense, layers, short, long = ((time - idle) / N for time in times)
            unit, entry = dense / K, (long - short) / 8
            prices = (layers / 2 / unit, entry / unit, (short - entry) / unit)
            row(backend, str(vectors[0] if vectors else 1), *prices)
