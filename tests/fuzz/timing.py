"""Reports each loss of time or memory, on random graphs and on random models' predictive draws.

python -m tests.fuzz.timing --graphs 100 --models 100 [--backend numba] [--families joins]
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pymc as pm

import pytensor_fastpath as fastpath
from pytensor_fastpath.rewrites.framework import remarks
from tests.fuzz import campaign, densities, models
from tests.fuzz.graphs import FAMILIES, Builder, finished
from tests.fuzz.measuring import best_seconds, finish, peak_bytes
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
LEAST_BYTES = 4 * 2**20  # the allocator's own habits vary by less
# Half of the models have laws that are drawn by rejection, or by a choice among components.
INDIRECT = ("inflated", "truncated", "mixture")


class PlainBuilder(Builder):
    """Valid inputs of one graph, so that sizes unknown at compile time share its machine code."""

    most_steps, has_oddities = 2000, False

    def __init__(self, seed, families, features, static):
        super().__init__(seed, families, static)
        self.non_finite = self.faulty = False
        self.features = features


class Subject(NamedTuple):
    description: str
    compile: Callable
    arguments: list


class Costs(NamedTuple):
    """Each pair is stock's and then the plugin's."""

    seconds: tuple
    bytes: tuple
    rules: list

    def losses(self):
        (off, on), (off_bytes, on_bytes) = self.seconds, self.bytes
        if off < LEAST_RATIO * on and on - off > LEAST_SECONDS:
            yield f"{off / on:.2f}x the speed of {off * 1e6:.0f} us"
        if off_bytes < LEAST_RATIO * on_bytes and on_bytes - off_bytes > LEAST_BYTES:
            yield f"{on_bytes >> 20} MB for {off_bytes >> 20} MB"


def graphs(seeds, options):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for n, m, d in rng.permutation(SIZES)[: options.sizes].tolist():
            layout = rng.choice(list(LAYOUTS))
            builder = PlainBuilder(seed, options.families, d, options.static)
            if case := finished(builder, seed, n, m, stages=1):
                yield Subject(
                    f"{case}, {d} features, {layout} layout",
                    partial(compiled, list(case.values), case.outputs, options.backend),
                    [LAYOUTS[layout](x) if np.ndim(x) else x for x in case.values.values()],
                )


def predictive_draws(seeds, backend):
    """A model's initial point stands in for a draw from its posterior."""
    for seed in seeds:
        try:
            with fastpath.disabled(), densities.interpreting():
                model, story = models.build(seed, INDIRECT if seed % 2 else models.KINDS)
                values = model.replace_rvs_by_values(model.free_RVs)
                point = model.compile_fn(values, inputs=model.value_vars)(model.initial_point(0))
        except Exception:  # errors are the other campaigns' matter
            continue
        drawing = partial(compiled, backend=backend, function=partial(pm.compile, random_seed=0))
        prior = partial(drawing, [], model.basic_RVs)
        yield Subject(f"prior draws of model {seed} ({story})", prior, [])
        if model.observed_RVs:
            posterior = partial(drawing, model.free_RVs, model.observed_RVs)
            yield Subject(f"posterior draws of model {seed} ({story})", posterior, point)


def measured(subject):
    """None if no rule fires, or if a side fails, as on a flat prior or a wild draw."""
    calls = []
    try:
        for state in (nullcontext(), fastpath.disabled()):
            with state, remarks.collecting() as found:
                function = subject.compile()
            if not calls and not (rules := {remark.rule for remark in found if remark.fired}):
                return None
            calls.insert(0, partial(function, *map(np.asarray, subject.arguments)))
            finish(calls[0])
            function.trust_input = True
        peaks = tuple(map(peak_bytes, calls))
        off, on = best_seconds(calls, 3)
        if off < LEAST_RATIO * on:
            off, on = np.minimum((off, on), best_seconds(calls, 15))
    except MemoryError:
        raise
    except Exception:
        return None
    return Costs((off, on), peaks, sorted(rules))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=100)
    parser.add_argument("--models", type=int, default=100)
    parser.add_argument("--backend", choices=("numba", "cvm", "jax"), default="numba")
    parser.add_argument("--seed", type=int, default=0, help="of the first graph and model")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--sizes", type=int, default=4, help="how many to draw for each graph")
    parser.add_argument("--static", action="store_true", help="declare the shapes")
    options = parser.parse_args()
    subjects = chain(
        graphs(range(options.seed, options.seed + options.graphs), options),
        predictive_draws(range(options.seed, options.seed + options.models), options.backend),
    )
    ratios, losses, skipped = [], 0, 0
    with campaign.bounds_checks(False), campaign.quietly():
        for subject in subjects:
            if (costs := measured(subject)) is None:
                skipped += 1
                continue
            ratios.append(np.divide(*costs.seconds))
            for loss in costs.losses():
                losses += 1
                print(f"{loss}: {subject.description}, {costs.rules}", flush=True)
    mean = np.exp(np.mean(np.log(ratios))) if ratios else np.nan
    print(f"{len(ratios)} timings, {skipped} skipped, geometric mean {mean:.2f}x, {losses} losses")
    return bool(losses) or not ratios


if __name__ == "__main__":
    sys.exit(main())
