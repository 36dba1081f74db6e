"""The measurement behind each threshold in a `costs.py`.

A row is a size near the threshold, with the speed-up over stock when the threshold is least and
when it is huge. `python benchmarks/crossover.py [BACKEND ...] NAME ...` takes only those.
"""

import sys
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import rewrite_graph
from pytensor.scan.utils import until
from pytensor.tensor.sort import SortOp
from scipy.linalg import block_diag
from timing import compiled_call, heading, labels, microseconds, normal, row

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.data.fixing import Fixed, with_fixed_data
from pytensor_fastpath.rewrites.data.open_rows import most_open_rows, with_open_rows
from pytensor_fastpath.rewrites.pairwise.ops import _layout

NATIVE, NUMBA, C, JAX = ("numba", "c"), ("numba",), ("c",), ("jax",)
ALL = (*NATIVE, *JAX)
HUGE = 2**30


def graph(formula, *values, static=True, gradient=False):
    shapes = (x.shape if static else (None,) * x.ndim for x in values)
    inputs = [pt.tensor(dtype=x.dtype.name, shape=s) for x, s in zip(values, shapes, strict=True)]
    outputs = formula(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if gradient:
        outputs.append(pt.grad(pt.sqrt(1 + outputs[0] ** 2).sum(), inputs[-1]))
    return inputs, outputs, values


def ragged(shortest, longest):
    lengths = np.where(np.arange(1000) % 100, shortest, longest)

    def totals(x):
        def step(n, a):
            return (1 / (a**2 + pt.arange(n) + 1)).sum()

        return pytensor.scan(step, [pt.as_tensor(lengths), x], return_updates=False)

    return graph(totals, normal(1000))


def keys(n, m):
    return labels(n, 10**6) * 7919, labels(m + 1, 10**6)[1:] * 7919


def compared(compare, n, m, **options):
    return graph(lambda a, b, x: compare(a[:, None], b) @ x, *keys(n, m), normal(m), **options)


def counted(compare, n, m, **options):
    return graph(lambda a, b: compare(a[:, None], b).sum(1), *keys(n, m), **options)


def listed(n, m):
    return graph(lambda a, b: pt.eq(a[:, None], b).nonzero(), *keys(n, m), static=False)


def squared(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def clouds(formula, n, m, d, **options):
    return graph(formula, normal(n, d), normal(m + 1, d)[1:], **options)


def gaussian(x, y):
    return pt.exp(-squared(x, y) / 99).sum(1)


def soft_minimum(x, y):
    return pt.logsumexp(-squared(x, y), axis=1)


def transformed(n, d):
    def total(x, y, A):
        return pt.exp(-(((x[:, None] - y) @ A) ** 2).sum(-1) / 99).sum(1)

    return graph(total, normal(n, d), normal(n + 1, d)[1:], normal(d, d), gradient=True)


def gaps(function, n, m):
    return graph(lambda a, b: function(a[:, None] - b).sum(1), normal(n), normal(m), gradient=True)


def mixture(n, k):
    def density(weights, y, means):
        return pt.logsumexp(pt.log(weights) - squared(y, means), axis=1)

    return graph(density, np.exp(normal(n, k)), normal(n, 2), normal(k, 2), gradient=True)


def kept_in_a_run(formula, n):
    """As PyMC compiles it within a run."""
    t, scale = pytensor.shared(normal(n)), pt.dscalar()
    data = {t: Fixed(t.get_value(), is_length=False)}
    outputs = [(formula(t[:, None] - t) * scale).max(1)]
    fixed = fastpath.is_enabled() and with_fixed_data(outputs, data)
    return [scale], fixed or outputs, [np.array(0.5)]


def open_in_a_run(rows, columns, distinct, iterations=1000):
    """A logistic regression, as nutpie's log-density is compiled."""
    X = pytensor.shared(normal(distinct, columns)[np.arange(rows) % distinct])
    b, data = pt.tensor(shape=(columns,)), {X: Fixed(X.get_value(), is_length=False)}
    cost = pt.softplus(X @ b).sum()
    outputs = [cost, pt.grad(cost, b)]
    if fastpath.is_enabled():
        most_rows = most_open_rows(iterations)
        outputs = with_open_rows(outputs, data, most_rows) or with_fixed_data(outputs, data)
    return [b], outputs, [normal(columns)]


def band(n, width):
    index = np.nonzero(np.tri(n, k=width) - np.tri(n))
    return clouds(lambda x, y: pt.exp(-squared(x, y))[index], n, n, 3, gradient=True)


def folded_kernel(n):
    t = pt.as_tensor(normal(n))
    return graph(lambda x: pt.exp(-((t[:, None] - t) ** 2)) @ x, normal(n))


def design(matrix):
    return graph(lambda x: pt.dot(matrix, x), normal(matrix.shape[1]), gradient=True)


def factors(rows, count, levels):
    return design(np.hstack([np.eye(levels)[labels(rows + n, levels)[n:]] for n in range(count)]))


def filled_columns(percent):
    columns = normal(4000, 20) * (labels(80_000, 100).reshape(4000, 20) < percent)
    return design(np.c_[np.eye(100)[labels(4000, 100)], columns])


def tensor_basis(rows, p, q):
    return design((normal(rows, p, 1) * normal(rows, 1, q)).reshape(rows, -1))


def folded_basis(rows):
    waves = [
        pt.sin(pt.as_tensor(normal(rows, 1) + n) * k.ravel())
        for n, k in enumerate(np.indices((30, 30)))
    ]
    return graph(lambda x: (pt.ones((rows, 900)) * waves[0] * waves[1]) @ x, normal(900))


def risk_sets(n, m):
    def formula(a, b, x):
        return pt.logsumexp(pt.where(b >= a[:, None], x, -np.inf), axis=1)

    return graph(formula, normal(n), np.r_[9, normal(m - 1)], normal(m), gradient=True)


def delays(n, vectors=1):
    lag = np.arange(n)[:, None] - np.arange(n)
    return graph(lambda r, x: 1 / (1 + r * lag**2) @ x, np.array(0.5), normal(n, vectors))


def count_table(n, k, percent):
    counts, exposure = labels(n * k, 100).reshape(n, k) < percent, np.exp(normal(n, k))

    def formula(a, b):
        rate = exposure * pt.outer(pt.exp(a), pt.exp(b))
        return (counts * pt.log(rate) - rate).sum()

    return graph(formula, normal(n), normal(k), gradient=True)


def masked(vectors):
    return graph(lambda mask, x: mask @ x, normal(300, 300) > 0, normal(300, vectors))


def selected(n, k, percent):
    X = normal(n, k)
    return graph(lambda used, b: X @ (used * b), labels(k, 100) < percent, normal(k), gradient=True)


def scanned(step, *sequences):
    return pytensor.scan(step, list(sequences), return_updates=False).sum(0)


def long_steps(count, size):
    def total(A, w):
        return scanned(lambda a: pt.tanh(w - a).max(), A)

    return graph(total, normal(count, size), normal(size))


def lookups(size):
    def total(k, R, T):
        return scanned(lambda k, r: T[k] @ r, k, R)

    return graph(total, labels(1000, 5), normal(1000, size), normal(5, size, size), static=False)


def process(times, draws=1):
    """A latent Gaussian process, differentiated by its lengthscale."""
    lags = abs(times[:, None] - times)

    def draw(noise, scale):
        return pt.linalg.cholesky(1 / (1 + lags / scale**2) + np.eye(len(lags))) @ noise

    return graph(draw, normal(len(times), draws), np.array(3.0), gradient=True)


def series(n, terms, is_fixed=False):
    """A sum of exponential kernels on an even grid, where the dense factor is at its fastest."""
    lags = abs(np.arange(n)[:, None] - np.arange(n)) / 5

    def density(seen, scales):
        kernel = sum(pt.exp(-lags / scales[k] ** 2) for k in range(terms))
        factor = pt.linalg.cholesky(kernel + np.eye(n))
        whitened = pt.linalg.solve_triangular(factor, seen, lower=True)
        return rewrite_graph(whitened @ whitened / 2 + pt.log(factor.diagonal()).sum())

    if is_fixed:
        return graph(lambda x: x * density(normal(n), pt.ones(terms)), normal(1))
    return graph(density, normal(n), 1.0 + np.arange(terms), gradient=True)


def many_series(n, count, is_fixed=False):
    """Series that share an exponential kernel, whose length scale may be a constant."""
    lags = abs(np.arange(n)[:, None] - np.arange(n)) / 5

    def total(noise, scale):
        kernel = pt.exp(-pt.constant(lags) / (1.0 if is_fixed else scale[0] ** 2))
        drawn = pt.linalg.cholesky(kernel + np.eye(n)) @ noise
        return rewrite_graph(scale[0] * (drawn**2).sum())

    return graph(total, normal(n, count), np.ones(1), gradient=True)


def scattered_process(n, draws=1):
    return process(normal(n), draws)


def process_with_gaps(n, slots):
    return process(np.random.default_rng(0).choice(slots, n, replace=False) / slots)


def repeated_rows(rows, distinct, columns=2):
    """A logistic regression."""
    x = normal(distinct, columns)[np.arange(rows) % distinct]
    return graph(lambda b: pt.softplus(x @ b).sum(), normal(columns), gradient=True)


def least_squares(rows, columns):
    x, y = normal(rows, columns), normal(rows)
    return graph(lambda b: ((y - x @ b) ** 2).sum(), normal(columns), gradient=True)


def by_group(name, rows):
    x, group, function = normal(rows), labels(rows, 20), getattr(pt, name)
    return graph(lambda a: (function(a[group]) * x).max(), 1 + normal(20) ** 2)


def multilevel(rows, groups, small=20):
    """A logistic regression with two crossed factors."""
    x, group, other = normal(rows), labels(rows, groups), np.arange(rows) % small

    def formula(a, b):
        return pt.softplus(a[group] + b[other] + x).sum()

    return graph(formula, normal(groups), normal(small), gradient=True)


def many_counts(rows):
    x, y = normal(rows), labels(rows, rows // 2)
    return graph(lambda a: pt.sin(pt.gammaln(y + a[0]) * x).sum(), np.ones(1), gradient=True)


def factorised(n):
    def whitened(b, a):
        factor = pt.linalg.cholesky(pt.exp(a) * np.eye(n) + 0.1)
        return pt.linalg.solve_triangular(factor, b, lower=True, b_ndim=1)

    return graph(whitened, normal(n), normal(n), gradient=True)


def solved(n):
    return graph(
        lambda b, a: pt.linalg.solve(a, b), normal(n), normal(n, n) + 5 * np.eye(n), gradient=True
    )


def exponentials(*shape):
    return graph(pt.linalg.expm, normal(*shape, shape[-1]))


def pseudo_inverses(*shape):
    return graph(pt.linalg.pinv, normal(*shape, shape[-1]))


def lyapunov(*shape):
    return graph(lambda a: pt.linalg.solve_continuous_lyapunov(a, a), normal(*shape, shape[-1]))


def convolved(n, taps):
    return graph(
        lambda x, w: pt.signal.convolve1d(x, w, "valid"), normal(n), normal(taps), gradient=True
    )


def blurred(n, taps):
    return graph(lambda x, w: pt.signal.convolve2d(x, w, "valid"), normal(n, n), normal(taps, taps))


def best_in_each_row(*shape):
    return graph(lambda x: x.argmax(1), normal(*shape))


def square_product(n):
    return graph(lambda a, b: pt.sin(a @ b), normal(n, n), normal(n, n), gradient=True)


def running(*shape):
    return graph(lambda x: x.cumsum(0), normal(*shape), gradient=True)


def recurrence(step, size):
    def last(x, start):
        states = pytensor.scan(step, [x], [start], return_updates=False)
        return states[-1]

    return graph(last, normal(200), normal(size))


def one_change(size):
    return recurrence(lambda x, state: state[3].set(pt.tanh(state[3] + x)), size)


class OwnSort(SortOp):
    """The compiler does not translate a subclass."""


def foreign_sort(x):
    node = pt.sort(x).owner
    return OwnSort(*node.op._props())(*node.inputs)


def stock_scan(size):
    def step(x, state):
        return pt.exp(-((state - pt.unique(state)[0]) ** 2)) / pt.exp(state).sum() + x

    return recurrence(step, size)


def kept_steps(size):
    def states(start):
        def step(state):
            return pt.exp(-(state[::-1] ** 2)) / pt.exp(state).sum(), until(state[0] > 9)

        return pytensor.scan(step, None, [start], n_steps=200, return_updates=False)

    return graph(states, normal(size))


def banded_precision(n, width):
    band = 1.0 * (abs(np.arange(n)[:, None] - np.arange(n)) <= width)

    def log_determinant(a):
        return pt.log(pt.linalg.cholesky(a * band + n * np.eye(n)).diagonal()).sum()

    return graph(log_determinant, np.array(0.5), gradient=True)


def few_lookups(n):
    return graph(lambda i, x: pt.exp(x[i]).sum(), labels(20, n), normal(2 * n)[::2])


def one_write(n):
    return graph(lambda a, x: foreign_sort(x)[3].set(pt.exp(a)), np.array(0.5), np.arange(n) / n)


unknown = partial(partial, static=False)
with_gradient = partial(partial, gradient=True)

# By the threshold's name: the backends that it bears on, a graph, and sizes on either side of it.
CROSSOVERS = {
    "ops.relations.LOOKUP": (
        NATIVE,
        unknown(counted, pt.eq),
        [(50_000, 24), (96, 50_000), (96, 96)],
    ),
    "ops.relations.SEARCH": (
        NATIVE,
        unknown(compared, pt.ge),
        [(20_000, 80), (320, 20_000), (320, 320)],
    ),
    "ops.relations.JAX_SEARCH": (
        JAX,
        unknown(counted, pt.eq),
        [(20_000, 24), (96, 20_000), (96, 96)],
    ),
    "ops.relations.LOOKUP_FOR_PAIRS": (
        NATIVE,
        listed,
        [(3, 50_000), (12, 50_000), (50_000, 3)],
    ),
    "ops.relations.LONG_SIDE": (
        NATIVE,
        with_gradient(compared, pt.eq),
        [(200, 200), (800, 800)],
    ),
    "ops.relations.MIN_KEYS": (ALL, partial(counted, pt.eq), [(50_000, 4), (50_000, 16)]),
    "ops.relations.MIN_SIDE_TO_SORT": (
        ALL,
        partial(counted, pt.ge),
        [(20_000, 32), (20_000, 128)],
    ),
    "ops.relations.MIN_PAIRS": (ALL, partial(compared, pt.ge), [(64, 64), (256, 256)]),
    "pairwise.MIN_WORK": (NATIVE, with_gradient(clouds, gaussian), [(32, 32, 2), (48, 48, 3)]),
    "pairwise.MIN_PAIRS": (ALL, with_gradient(clouds, gaussian), [(16, 16, 32), (64, 64, 3)]),
    "pairwise.FEWEST_PAIRS": (ALL, with_gradient(clouds, gaussian), [(2, 2, 20_000), (8, 8, 2000)]),
    "pairwise.MIN_JAX_PAIRS": (JAX, partial(gaps, pt.exp), [(50, 50), (100, 100)]),
    "pairwise.MIN_NUMBA_PAIRS": (NUMBA, partial(gaps, pt.sqr), [(500, 500), (2000, 2000)]),
    "pairwise.MIN_TILED_PAIRS": (
        NATIVE,
        partial(gaps, pt.exp),
        [(128, 128), (724, 724), (2800, 2800)],
    ),
    "pairwise.MIN_TANH": (NATIVE, lambda n: graph(pt.tanh, normal(n, n)), [(128,), (512,)]),
    "pairwise.UNROLLED_FEATURES": (
        NATIVE,
        partial(clouds, gaussian),
        [(300, 300, 4), (300, 300, 9)],
    ),
    "pairwise.SHORT_SIDE": (NATIVE, partial(gaps, pt.exp), [(4000, 32), (4000, 128)]),
    "pairwise.MIN_INDEXED_SHARE": (NATIVE, band, [(400, 40), (400, 160)]),
    "pairwise.KEPT_PAIRS": (
        NATIVE,
        partial(clouds, soft_minimum),
        [(300, 300, 32), (999, 999, 32)],
    ),
    "pairwise.CACHED_PAIRS": (NATIVE, mixture, [(400, 20), (5000, 20)]),
    "pairwise.HUGE": (NATIVE, folded_kernel, [(2000,), (4000,)]),
    "pairwise.MIN_FEATURES_FOR_BLAS": (
        NATIVE,
        partial(clouds, lambda x, y: ((x[:, None] * y) ** 2).sum(-1)),
        [(400, 400, 8), (400, 400, 32)],
    ),
    "pairwise.FEW_ROWS": (NATIVE, partial(clouds, squared), [(8, 500, 500), (32, 500, 500)]),
    "pairwise.LONG_ROW": (NATIVE, with_gradient(clouds, gaussian), [(4, 2000, 20), (4, 2000, 200)]),
    "pairwise.JAX_FEW_ROWS": (JAX, partial(clouds, squared), [(8, 2000, 99), (32, 2000, 99)]),
    "pairwise.MAX_TRANSFORMED": (NATIVE, transformed, [(300, 3), (300, 6), (300, 10)]),
    "pairwise.MIN_ARGMAX_PAIRS": (
        ALL,
        partial(clouds, lambda x, y: squared(x, y).argmin(1)),
        [(100, 100, 3), (300, 300, 3), (20_000, 4, 3), (1000, 300, 50)],
    ),
    "series.POINTS_PER_STATE": (ALL, series, [(32, 2), (128, 2), (128, 8), (512, 8)]),
    "series.MIN_CONSTANT_POINTS": (ALL, partial(many_series, is_fixed=True), [(100, 1), (1000, 1)]),
    "series.JAX_MANY_SERIES": (JAX, many_series, [(64, 16), (64, 64)]),
    "series.JAX_MAX_POINTS": (JAX, many_series, [(100, 300), (2000, 600)]),
    "series.JAX_POINTS_PER_SERIES": (JAX, many_series, [(100, 300), (600, 30)]),
    "series.MAX_FOLDED": (NUMBA, partial(series, is_fixed=True), [(500, 1), (6000, 1)]),
    "series.MAX_STATES": (NATIVE, series, [(400, 2), (400, 6), (400, 12)]),
    "gaussian.MIN_ROWS": (ALL, scattered_process, [(3,), (6,), (24,)]),
    "gaussian.WIDE_BLOCKS": (NATIVE, scattered_process, [(100,), (400,), (1500,)]),
    "gaussian.MAX_RANK": (NATIVE, scattered_process, [(200, 2), (200, 8)]),
    "gaussian.MAX_DISTINCT_SHARE": (ALL, process_with_gaps, [(128, 2**12), (128, 2**15)]),
    "gaussian.MAX_SORTED": (NUMBA, process_with_gaps, [(2000, 2**12)]),
    "gaussian.MIN_JAX_TOEPLITZ": (JAX, lambda n: process(np.arange(n) / n), [(32,), (128,)]),
    "gaussian.MIN_SPARSE_ROWS": (NATIVE, banded_precision, [(14, 1), (24, 1), (48, 1)]),
    "gaussian.MAX_SPARSE_SHARE": (NATIVE, banded_precision, [(200, 5), (200, 15), (200, 40)]),
    "cumulative.MIN_SIDE": (ALL, risk_sets, [(2000, 16), (16, 2000), (2000, 40), (40, 2000)]),
    "cumulative.MIN_PAIRS": (ALL, delays, [(45,), (100,)]),
    "cumulative.CONVOLVED_VECTORS": (ALL, delays, [(500, 4), (500, 8), (500, 32)]),
    "products.MIN_TABLE": (ALL, count_table, [(100, 10, 5), (250, 20, 5)]),
    "products.TABLE_SHARE": (ALL, count_table, [(2000, 20, 18), (2000, 20, 40)]),
    "products.DENSE_COLUMN": (NATIVE, filled_columns, [(12,), (50,)]),
    "products.LAYER_IN_DENSE_COLUMNS": (
        NATIVE,
        lambda levels: design(block_diag(*[np.ones((20_000 // levels, 1))] * levels)),
        [(3,), (8,)],
    ),
    "products.MAX_LAYERS": (NATIVE, factors, [(2000, 8, 30), (2000, 20, 30)]),
    "analysis.TINY_MATRIX": (NATIVE, factors, [(32, 1, 16), (64, 1, 32)]),
    "products.MIN_KRONECKER": (ALL, tensor_basis, [(200, 12, 12), (900, 12, 12), (65, 40, 40)]),
    "products.KRONECKER_SAVING": (ALL, tensor_basis, [(2000, 7, 7), (900, 10, 10), (400, 6, 40)]),
    "products.NEVER_FOLDED": (NATIVE, folded_basis, [(2000,), (20_000,)]),
    "products.MASK_MAX_VECTORS": (NATIVE, masked, [(4,), (16,)]),
    "products.SELECTED_SHARE": (NATIVE, selected, [(300, 200, 25), (5000, 1000, 25)]),
    "products.MAX_SELECTED": (NUMBA, selected, [(300, 200, 5), (8000, 8000, 5)]),
    "data.ALWAYS_KEPT": (NATIVE, partial(kept_in_a_run, abs), [(45,), (180,)]),
    "data.NEVER_KEPT": (NATIVE, partial(kept_in_a_run, pt.sin), [(2000,), (4000,)]),
    "data.MOST_OPEN_ROWS": (NATIVE, open_in_a_run, [(512, 2, 512), (2048, 2, 2048)]),
    "data.MOST_OPEN_ENTRIES": (NATIVE, open_in_a_run, [(512, 8, 512), (512, 32, 512)]),
    "data.MOST_OPEN_VISITS": (NATIVE, open_in_a_run, [(512, 2, 512, 2000), (512, 2, 512, 8000)]),
    "data.FEW_ROWS": (NATIVE, open_in_a_run, [(128, 2, 8), (512, 2, 8)]),
    "likelihoods.MIN_ROWS": (ALL, repeated_rows, [(128, 8), (512, 8)]),
    "likelihoods.SAVING": (ALL, repeated_rows, [(8000, 4000), (8000, 6500)]),
    "likelihoods.MAX_COLUMNS": (ALL, least_squares, [(2000, 128), (2000, 512)]),
    "likelihoods.MAX_FACTORISED": (NUMBA, least_squares, [(20_000, 200)]),
    "likelihoods.LOOKUP": (ALL, by_group, [("log", 20_000), ("erfc", 20_000)]),
    "likelihoods.MAX_TABLE_ENTRIES": (ALL, many_counts, [(100_000,), (1_000_000,)]),
    "likelihoods.MIN_SORTED_LOOKUPS": (NATIVE, multilevel, [(4000, 50), (16_000, 50)]),
    "likelihoods.MIN_SORTED_SHARE": (NATIVE, multilevel, [(20_000, 3000, 2000), (20_000, 50)]),
    "likelihoods.CACHED_ENTRIES": (NATIVE, multilevel, [(20_000, 1400, 10_000)]),
    "compiler.frontend.LARGEST_FACTOR": (NATIVE, factorised, [(2,), (6,), (10,)]),
    "compiler.frontend.LARGEST_SQUARE": (NATIVE, square_product, [(53,), (96,)]),
    "compiler.frontend.LARGEST_LU": (NATIVE, solved, [(2,), (4,), (6,)]),
    "compiler.frontend.LARGEST_EXPONENTIAL": (NATIVE, exponentials, [(6,), (64, 18), (64, 30)]),
    "compiler.frontend.FEWEST_ROTATED": (NATIVE, pseudo_inverses, [(2, 3), (8, 3), (64, 3)]),
    "compiler.frontend.LARGEST_ROTATED": (NATIVE, pseudo_inverses, [(64, 8), (64, 16)]),
    "compiler.frontend.MOST_SYLVESTER_UNKNOWNS": (NATIVE, lyapunov, [(64, 3), (64, 5), (64, 7)]),
    "compiler.frontend.LONGEST_ARGMAX": (NATIVE, best_in_each_row, [(100, 1000), (10, 10_000)]),
    "compiler.frontend.MOST_TAPS": (NATIVE, convolved, [(10, 3), (1000, 24), (1000, 64)]),
    "compiler.frontend.MOST_TERMS_PER_PIXEL": (NATIVE, blurred, [(300, 13), (300, 21)]),
    "compiler.frontend.LARGEST_RUNNING_SUM": (NATIVE, running, [(200, 40), (2000, 40)]),
    "compiler.frontend.MOST_COPIED_PER_CHANGE": (NATIVE, one_change, [(64,), (512,)]),
    "fusion.PER_KERNEL": (NUMBA, stock_scan, [(8,), (50,), (200,)]),
    "fusion.PER_ARRAY": (NUMBA, stock_scan, [(2,), (8,)]),
    "fusion.PER_FUNCTION": (NUMBA, stock_scan, [(20,), (80,)]),
    "compiler.frontend.LEAST_READ_IN_PLACE": (NATIVE, few_lookups, [(250,), (2000,)]),
    "fusion.MOST_RECOUNTED": (NATIVE, kept_steps, [(8,), (64,), (512,)]),
    "fusion.LARGE": (NATIVE, one_write, [(2000,), (50_000,)]),
    "loops.CHUNK_ENTRIES": (ALL, long_steps, [(2000, 100), (2000, 2000)]),
    "loops.SMALL_STEP": (NATIVE, long_steps, [(200_000, 4), (200_000, 16)]),
    "loops.JAX_UNCHUNKED_STEP": (JAX, long_steps, [(100_000, 12), (30_000, 64)]),
    "loops.MOST_PADDING": (NATIVE, ragged, [(300, 1200), (300, 2400)]),
    "loops.ENTRIES_PER_STEP": (NATIVE, ragged, [(2, 100), (2, 400)]),
    "loops.MAX_COPIED": (NUMBA, lookups, [(8,), (23,)]),
    "loops.MAX_COPIED_ON_C": (C, lookups, [(32,), (128,)]),
}


def extremes(name):
    """With a saving of 1 or less, the rows would be collapsed again and again."""
    return 1.01 if name == "likelihoods.SAVING" else 0, HUGE


def costs_of(name):
    """The module that holds a threshold, and its name there."""
    family, threshold = name.rsplit(".", 1)
    floor = "" if "." in family else "rewrites."
    return import_module(f"pytensor_fastpath.{floor}{family}.costs"), threshold


@contextmanager
def moved(name, value):
    """Sets a threshold, and forgets the choices that were cached under another value."""
    _layout.cache_clear()
    try:
        with patch.object(*costs_of(name), value):
            yield
    finally:
        _layout.cache_clear()


def speed_ups(name, build, backend):
    calls = [compiled_call(build, backend, plugin=False)]
    for value in extremes(name):
        with moved(name, value):
            calls.append(compiled_call(build, backend, plugin=True))
            calls[-1]()  # kernels and JAX read the threshold in the first call
    stock, *ours = microseconds(calls, rounds=3, seconds=0.02)
    return f"{getattr(*costs_of(name)):g}", *(stock / time for time in ours)


def run(backends, names=CROSSOVERS):
    heading(
        "Speed-ups around each threshold", "threshold", "size", "backend", "is", "least", "huge"
    )
    for name in names:
        wanted, build, sizes = CROSSOVERS[name]
        for size in sizes:
            for backend in filter(backends.__contains__, wanted):
                figures = speed_ups(name, partial(build, *size), backend)
                row(name, " x ".join(map(str, size)), backend, *figures)


if __name__ == "__main__":
    run([x for x in sys.argv if x in ALL] or ALL, [x for x in sys.argv[1:] if x not in ALL])
