"""One graph from each family, plugin against stock. Draws the README's plot."""

from functools import partial
from pathlib import Path

import cumulative
import loops
import numpy as np
import pairwise
import pytensor.tensor as pt
from products import Design
from timing import assert_agree, compiled_call, heading, labels, microseconds, normal, row

PLOT = Path(__file__).parent.parent / "docs" / "speed-ups.svg"


def matching_sums():
    values = labels(2000, 800) * 7919, labels(2001, 800) * 7919, normal(2001)
    a, b, v = inputs = [pt.tensor(dtype=x.dtype.name, shape=x.shape) for x in values]
    cost = ((pt.eq(a[:, None], b) @ v) ** 2).sum()
    return inputs, [cost, pt.grad(cost, v)], values


GRAPHS = {
    "dummies @ b, 12,000 x 400": Design(12_000, 0, [400]).as_written,
    "cumsum, 1000 x 100": partial(
        cumulative.graph, cumulative.by_cumsum, normal(1000, 100), normal(1000, 100) + 1
    ),
    "tril(ones) @ x, 1000": partial(
        cumulative.graph, cumulative.by_triangle, normal(1000), normal(1000) + 1
    ),
    "Gaussian sum, 500 points x 64": partial(pairwise.gaussian_sum, 500, 64),
    "eq(a[:, None], b) @ v, 2000 keys": matching_sums,
    "summed scan, 5000 x 50": partial(loops.graph, loops.by_scan),
    "dense X @ b, 12,000 x 50": Design(12_000, 50, []).as_written,
}


def draw(ratios, backends):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes, places, height = figure.subplots(), np.arange(len(GRAPHS)), 0.8 / len(backends)
    for n, backend in enumerate(backends):
        bars = axes.barh(places + n * height, ratios[:, n] - 1, height, left=1, label=backend)
        axes.bar_label(
            bars, [f"{x:,.0f}" if x > 10 else f"{x:.1f}" for x in ratios[:, n]], padding=2, size=7
        )
    axes.set(xscale="log", xlabel="times faster than stock PyTensor, value and gradient")
    axes.set_yticks(places + 0.4 - height / 2, GRAPHS)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(PLOT, metadata={"Date": None})


def run(backends):
    heading("Speed-up of value and gradient", "graph", *backends)
    ratios = []
    for name, build in GRAPHS.items():
        ratios.append([])
        for backend in backends:
            calls = [compiled_call(build, backend, plugin) for plugin in (False, True)]
            assert_agree(calls)
            ratios[-1].append(np.divide(*microseconds(calls)))
        row(name, *ratios[-1])
    draw(np.array(ratios), backends)
