"""All pairs of equal keys, beside pandas and Polars. Stock would need a terabyte."""

import numpy as np
import pandas as pd
import polars as pl
import pytensor.tensor as pt
from timing import compiled_call, heading, labels, microseconds, row

N = 10**6
CASES = {"a modest range": 1, "a wide range": 2**40 + 1}


def run(backends):
    heading(
        "Joins of a million keys a side, milliseconds",
        "keys",
        "backend",
        "plugin",
        "pandas",
        "Polars",
    )
    a, b = pt.lvectors("a", "b")
    for name, spacing in CASES.items():
        keys = [labels(n, 5 * N) * spacing for n in (N, N + 1)]
        frames = [{"key": side, "place": np.arange(len(side))} for side in keys]
        by_pandas, by_polars = (
            [module.DataFrame(frame) for frame in frames] for module in (pd, pl)
        )
        for backend in (backend for backend in backends if backend != "jax"):
            calls = [
                compiled_call(
                    lambda keys=keys: ([a, b], pt.eq(a[:, None], b).nonzero(), keys), backend, True
                ),
                lambda sides=by_pandas: pd.merge(*sides, on="key"),
                lambda sides=by_polars: sides[0].join(sides[1], on="key"),
            ]
            assert len(calls[0]()[0]) == len(calls[1]()) == len(calls[2]())
            row(name, backend, *(time / 1000 for time in microseconds(calls, rounds=3)))
