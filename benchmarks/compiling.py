"""Seconds from a built graph to its first result, each in a fresh process."""

import time
from functools import partial

import loops
import pairwise
from products import Design
from timing import compiled_call, heading, off_and_on, row

import pytensor_fastpath as fastpath

GRAPHS = {
    "one-hot, 12,000 x 400": lambda: Design(12_000, 0, [400]).as_written,
    "Gaussian sum, 500 x 64": lambda: partial(pairwise.gaussian_sum, 500, 64),
    "summed scan": lambda: partial(loops.graph, loops.by_scan),
    "dense, 12,000 x 50": lambda: Design(12_000, 50, []).as_written,
}


def measure(name, backend):
    build = GRAPHS[name]()
    start = time.perf_counter()
    compiled_call(build, backend, fastpath.is_enabled())()
    return time.perf_counter() - start


def run(backends):
    columns = ("graph", "backend", "stock cold", "stock cached", "plugin cold", "plugin cached")
    heading("Compiling, seconds", *columns)
    for name in GRAPHS:
        for backend in backends:
            stock, ours = off_and_on("compiling", name, backend, runs=2)
            row(name, backend, *stock, *ours)
