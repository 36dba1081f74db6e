"""Times random graphs with the plugin off and on, in odd sizes and layouts, and reports any loss.

python -m tests.fuzz.timing --graphs 100 [--backend numba] [--families joins]
"""

import argparse
import os
import sys
import time
import warnings
from contextlib import nullcontext

import numpy as np

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.framework import remarks
from tests.fuzz.graphs import FAMILIES, Builder, finished
from tests.helpers import compiled

# Rows, columns and features.
SIZES = (
    *((4, 5, 2), (30, 30, 3), (300, 300, 3), (3, 4, 5000), (2, 2000, 300), (2000, 2, 300)),
    *((2, 100_000, 2), (100_000, 2, 2), (20, 10_000, 8), (10_000, 70, 1)),
)
# The same entries, laid out otherwise in memory.
LAYOUTS = {
    "C": lambda x: x,
    "Fortran": np.asfortranarray,
    "every other": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
}
# A loss is a ratio under this, and more time than a call's own overhead varies by.
LEAST_RATIO, LEAST_SECONDS = 0.8, 3e-6


class PlainBuilder(Builder):
    """Valid inputs of one graph, so that sizes unknown at compile time share its machine code."""

    most_steps, has_oddities = 2000, False

    def __init__(self, seed, families, features, static):
        super().__init__(seed, families, static)
        self.non_finite = self.faulty = False
        self.features = features


def best_seconds(calls, rounds):
    best = [np.inf] * len(calls)
    for _ in range(rounds):
        for n, call in enumerate(calls):
            deadline = time.perf_counter() + 0.02
            while (start := time.perf_counter()) < deadline:
                [np.asarray(x) for x in call()]  # which waits for JAX
                best[n] = min(best[n], time.perf_counter() - start)
    return best


def timed(case, backend, layout):
    """Stock's seconds, the plugin's and the rules that fired; None if none did or stock fails."""
    calls, values = [], [LAYOUTS[layout](x) if np.ndim(x) else x for x in case.values.values()]
    for state in (nullcontext(), fastpath.disabled()):
        with state, remarks.collecting() as found:
            function = compiled(list(case.values), case.outputs, backend)
        if not calls and not (rules := {remark.rule for remark in found if remark.fired}):
            return None
        try:
            function(*values)
        except Exception:  # errors are the other campaign's matter
            return None
        function.trust_input = True
        calls.insert(0, lambda function=function: function(*values))
    off, on = best_seconds(calls, 3)
    if off < LEAST_RATIO * on:
        off, on = np.minimum((off, on), best_seconds(calls, 15))
    return off, on, sorted(rules)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=100)
    parser.add_argument("--backend", choices=("numba", "cvm", "jax"), default="numba")
    parser.add_argument("--seed", type=int, default=0, help="of the first graph")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--sizes", type=int, default=4, help="how many to draw for each graph")
    parser.add_argument("--static", action="store_true", help="declare the shapes")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["PYTENSOR_FASTPATH_CHECK_BOUNDS"] = "0"
    ratios, losses = [], 0
    for seed in range(arguments.seed, arguments.seed + arguments.graphs):
        rng = np.random.default_rng(seed)
        for n, m, d in rng.permutation(SIZES)[: arguments.sizes].tolist():
            layout = rng.choice(list(LAYOUTS))
            builder = PlainBuilder(seed, arguments.families, d, arguments.static)
            case = finished(builder, seed, n, m, stages=1)
            if case is None or (result := timed(case, arguments.backend, layout)) is None:
                continue
            off, on, rules = result
            ratios.append(off / on)
            if off < LEAST_RATIO * on and on - off > LEAST_SECONDS:
                losses += 1
                what = f"{case}, {d} features, {layout} layout, {rules}"
                print(f"{off / on:.2f}x of {off * 1e6:.0f} us: {what}")
    mean = np.exp(np.mean(np.log(ratios))) if ratios else np.nan
    print(f"{len(ratios)} timings, geometric mean {mean:.2f}x, {losses} losses")
    return bool(losses)


if __name__ == "__main__":
    sys.exit(main())
