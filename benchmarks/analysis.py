"""A whole analysis of published models, stage by stage, with the plugin off and on.

FOLDER is the `models` folder of ricardoV94/pymc-model-catalogue. Each side runs in a fresh process
with an empty cache, and with --warm once more on the cache that it left.
"""

import argparse
import runpy
import time
from pathlib import Path

import numpy as np
import pymc as pm
from timing import heading, off_and_on, row

STAGES = ("prior predictive", "start", "draws", "log-likelihood", "posterior predictive")
# One of each kind that stock samples within minutes, and the smallest.
MODELS = """
    eight_schools_noncentered GLM_negative_binomial_regression election88_hierarchical_logistic
    sr14_correlated_varying_effects GLM_ordinal_regression frailty_weibull_aft
    stochastic_volatility gp_marginal_matern52 hsgp_basic_1d
    dp_mix_old_faithful
"""


def timed(function, *arguments, **options):
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def measure(path, sampler):
    """The seconds of each stage. The start is what `pm.sample` takes beyond its draws."""
    model, _ = runpy.run_path(path)["build_model"]()
    quiet = {"progressbar": False, "random_seed": 0}
    chains = {"chains": 2, "cores": 2, "nuts_sampler": sampler, "compute_convergence_checks": False}
    with model:
        _, prior = timed(pm.sample_prior_predictive, random_seed=0)
        trace, sample = timed(pm.sample, **chains, **quiet)
        _, likelihood = timed(pm.compute_log_likelihood, trace, progressbar=False)
        _, predictive = timed(pm.sample_posterior_predictive, trace, **quiet)
    draws = float(trace.posterior.attrs["sampling_time"])
    return [prior, sample - draws, draws, likelihood, predictive]


def report(title, names, seconds):
    """`seconds` is by model, side and stage."""
    seconds = np.concatenate([seconds, seconds.sum(-1, keepdims=True)], -1)
    heading(f"{title}: seconds, off and on", "model", *STAGES, "whole")
    for name, (stock, ours) in zip(names, seconds, strict=True):
        row(f"`{name}`", *(f"{a:.1f}, {b:.1f}" for a, b in zip(stock, ours, strict=True)))
    ratios = seconds[:, 0] / seconds[:, 1]
    row("times faster, geometric mean", *np.exp(np.log(ratios).mean(0)))
    row("times faster, least", *ratios.min(0))


def draw(names, seconds, path):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.2 + 0.42 * len(names)), layout="constrained")
    axes = figure.subplots()
    places, bars = np.arange(len(names))[:, None] + [-0.19, 0.19], seconds.reshape(-1, len(STAGES))
    for stage, width, end in zip(STAGES, bars.T, bars.cumsum(1).T, strict=True):
        drawn = axes.barh(places.ravel(), width, 0.34, end - width, label=stage)
    totals = zip(["off", "on"] * len(names), bars.sum(1), strict=True)
    axes.bar_label(drawn, [f"{side}, {total:.1f} s" for side, total in totals], padding=3, size=8)
    axes.set_yticks(range(len(names)), names, size=8)
    axes.set(xlabel="seconds from an empty cache", xlim=(0, 1.16 * bars.sum(1).max()))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(STAGES), fontsize=8, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=MODELS.split())
    parser.add_argument("--sampler", choices=["nutpie", "pymc"], default="nutpie")
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_intermixed_args()
    paths = [str((arguments.folder / f"{name}.py").resolve()) for name in arguments.names]
    runs = 1 + arguments.warm
    seconds = np.array([off_and_on("analysis", x, arguments.sampler, runs=runs) for x in paths])
    for run, title in enumerate(["Empty cache", "Warm cache"][:runs]):
        report(title, arguments.names, seconds[:, :, run])
    if arguments.plot:
        draw(arguments.names, seconds[:, :, 0], arguments.plot)


if __name__ == "__main__":
    main()
