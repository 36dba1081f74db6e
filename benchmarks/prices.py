"""The prices in `linear/costs.py`: the time of a product and its transpose, per label or per
stored entry, over stock's time per entry of a dense matrix that fits in the cache."""

import numpy as np
import pytensor.tensor as pt
from scipy import sparse
from timing import compiled_call, heading, labels, microseconds, normal, row

from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.rewrites.products.ops import SparseDot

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


def run(backends):
    heading("Prices, in dense entries", "backend", "vectors", "layer", "entry", "row")
    for backend in backends:
        for vectors in ((), (4,), (64,)):
            idle, *times = microseconds([call(form, vectors, backend) for form in forms()])
            dense, layers, short, long = ((time - idle) / N for time in times)
            unit, entry = dense / K, (long - short) / 8
            prices = (layers / 2 / unit, entry / unit, (short - entry) / unit)
            row(backend, str(vectors[0] if vectors else 1), *prices)
