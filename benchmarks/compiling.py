"""Seconds from a built graph to its first result, each in a fresh process."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import loops
import pairwise
from products import Design
from timing import compiled_call, heading, row

GRAPHS = {
    "one-hot, 12,000 x 400": lambda: Design(12_000, 0, [400]).as_written,
    "Gaussian sum, 500 x 64": lambda: partial(pairwise.gaussian_sum, 500, 64),
    "summed scan": lambda: partial(loops.graph, loops.by_scan),
    "dense, 12,000 x 50": lambda: Design(12_000, 50, []).as_written,
}


def first_call(name, backend, plugin):
    build = GRAPHS[name]()
    start = time.perf_counter()
    compiled_call(build, backend, plugin)()
    return time.perf_counter() - start


def cold_and_cached(name, backend, plugin):
    with tempfile.TemporaryDirectory() as cache:
        flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}"
        command = [sys.executable, "-W", "ignore", __file__, name, backend, str(int(plugin))]
        environment = os.environ | {"PYTENSOR_FLAGS": flags}
        times = [float(subprocess.check_output(command, env=environment)) for _ in range(2)]
    return times


def run(backends):
    columns = ("graph", "backend", "stock cold", "stock cached", "plugin cold", "plugin cached")
    heading("Compiling, seconds", *columns)
    for name in GRAPHS:
        for backend in backends:
            times = (t for plugin in (False, True) for t in cold_and_cached(name, backend, plugin))
            row(name, backend, *times)


if __name__ == "__main__":
    print(first_call(sys.argv[1], sys.argv[2], sys.argv[3] == "1"))
