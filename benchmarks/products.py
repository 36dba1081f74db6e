"""Least squares with a design matrix: the value and the gradient."""

from functools import partial

import numpy as np
import pytensor.tensor as pt
import tabmat
from scipy import sparse
from timing import assert_agree, compiled_call, heading, labels, microseconds, normal, row


class Design:
    """Dense columns beside the dummies of some factors."""

    def __init__(self, n, dense, levels):
        self.dense, self.y = normal(n, dense), normal(n)
        self.factors = [(labels(n, k), k) for k in levels]
        self.matrix = np.hstack([self.dense, *(np.eye(k)[i] for i, k in self.factors)])
        self.start = normal(self.matrix.shape[1])

    def _graph(self, mean):
        b = pt.vector(shape=self.start.shape)
        cost = ((mean(b) - self.y) ** 2).sum()
        return [b], [cost, pt.grad(cost, b)], [self.start]

    def as_written(self):
        return self._graph(lambda b: self.matrix @ b)

    def indexed(self):
        def mean(b):
            first = self.dense.shape[1]
            total = self.dense @ b[:first] if first else 0
            for i, k in self.factors:
                total, first = total + b[first : first + k][i], first + k
            return total

        return self._graph(mean)

    def _by_hand(self, times, transposed_times):
        residual = times(self.start) - self.y
        return residual @ residual, 2 * transposed_times(residual)

    def scipy(self):
        matrix = sparse.csr_array(self.matrix)
        return partial(self._by_hand, matrix.dot, matrix.T.dot)

    def tabmat(self):
        blocks = [tabmat.DenseMatrix(np.asfortranarray(self.dense))] if self.dense.size else []
        blocks += [tabmat.CategoricalMatrix(i) for i, _ in self.factors]
        matrix = tabmat.SplitMatrix(blocks) if len(blocks) > 1 else blocks[0]
        return partial(self._by_hand, matrix.matvec, matrix.transpose_matvec)


DESIGNS = {
    "one-hot, 12,000 x 400": (12_000, 0, [400]),
    "one-hot, 100,000 x 300": (100_000, 0, [300]),
    "mixed, 50,000 x 263": (50_000, 5, [8, 50, 200]),
}


def run(backends):
    columns = ("design", "backend", "stock", "plugin", "hand-indexed", "SciPy CSR", "tabmat")
    heading("Products: value and gradient, microseconds", *columns)
    for name, arguments in DESIGNS.items():
        design = Design(*arguments)
        peers = [design.scipy(), design.tabmat()]
        for backend in backends:
            calls = [compiled_call(design.as_written, backend, on) for on in (False, True)]
            calls += [compiled_call(design.indexed, backend, False), *peers]
            assert_agree(calls)
            row(name, backend, *microseconds(calls))
