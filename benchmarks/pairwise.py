"""Distance matrices and sums over pairs, beside `cdist`, KeOps and `jax.jit`; and peak memory."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytensor.tensor as pt
from scipy.spatial.distance import cdist
from timing import assert_agree, compiled_call, heading, microseconds, normal, row

# Stock is not run where its array of differences would take more bytes than this.
STOCK_LIMIT = 2e9


def squared(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def gaussian(x, y, exp):
    return exp(-squared(x, y) / (2 * x.shape[1])).sum()


def clouds(n, d):
    return normal(n, d), normal(n + 1, d)[1:]


def distances(n, d):
    x, y = pt.matrix(shape=(n, d)), pt.matrix(shape=(n, d))
    return [x, y], [squared(x, y)], clouds(n, d)


def gaussian_sum(n, d):
    x, y = pt.matrix(shape=(n, d)), pt.matrix(shape=(n, d))
    total = gaussian(x, y, pt.exp)
    return [x, y], [total, pt.grad(total, x)], clouds(n, d)


def by_jax(function, values):
    import jax

    jax.config.update("jax_enable_x64", True)
    jitted, on_device = jax.jit(function), [jax.numpy.asarray(value) for value in values]
    return lambda: jax.block_until_ready(jitted(*on_device))


def by_keops(x, y):
    import pykeops
    from pykeops.numpy import Genred

    pykeops.set_verbose(False)
    d = x.shape[1]
    kernel = "Exp(s * SqDist(x, y))"
    both = Genred(
        f"Concat({kernel}, {kernel} * (y - x))",
        [f"x = Vi({d})", f"y = Vj({d})", "s = Pm(1)"],
        axis=1,
    )

    def call():
        sums = both(x, y, np.array([-0.5 / d]), backend="CPU")
        return sums[:, 0].sum(), sums[:, 1:] / d

    return call


def added_megabytes(n, backend, plugin):
    """By the first call, in a fresh process. Numba and JAX compile during it."""
    if not plugin and 8 * 3 * n * n > STOCK_LIMIT:
        return "not run"
    return float(subprocess.check_output([sys.executable, __file__, str(n), backend, str(plugin)]))


def run(backends):
    import jax

    heading(
        "Distance matrices, microseconds",
        "points x features",
        "backend",
        "stock",
        "plugin",
        "cdist",
        "jax.jit",
    )
    for n, d in ((1000, 3), (500, 768)):
        peers = [
            partial(lambda x, y: [cdist(x, y, "sqeuclidean")], *clouds(n, d)),
            by_jax(lambda x, y: [squared(x, y)], clouds(n, d)),
        ]
        for backend in backends:
            calls = [compiled_call(partial(distances, n, d), backend, on) for on in (0, 1)] + peers
            assert_agree(calls)
            row(f"{n} x {d}", backend, *microseconds(calls, rounds=3))
    heading(
        "Gaussian sums: value and gradient, microseconds",
        "points x features",
        "backend",
        "stock",
        "plugin",
        "KeOps",
        "jax.jit",
    )
    for n, d in ((1000, 3), (500, 64)):
        peers = [
            by_keops(*clouds(n, d)),
            by_jax(jax.value_and_grad(partial(gaussian, exp=jax.numpy.exp)), clouds(n, d)),
        ]
        for backend in backends:
            calls = [
                compiled_call(partial(gaussian_sum, n, d), backend, on) for on in (0, 1)
            ] + peers
            assert_agree(calls)
            row(f"{n} x {d}", backend, *microseconds(calls, rounds=3))
    heading(
        "Gaussian sums in 3 dimensions: peak megabytes added",
        "points",
        "backend",
        "stock",
        "plugin",
    )
    for n in (2000, 20_000):
        for backend in backends:
            row(f"{n:,}", backend, *(added_megabytes(n, backend, plugin) for plugin in (0, 1)))


if __name__ == "__main__":
    first_call = compiled_call(
        partial(gaussian_sum, int(sys.argv[1]), 3), sys.argv[2], sys.argv[3] == "1"
    )
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")

    def kilobytes():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    before = kilobytes()
    first_call()
    print((kilobytes() - before) / 1000)
