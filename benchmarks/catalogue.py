"""Published models with the plugin off and on, each in a fresh process with an empty cache.

FOLDER is the `models` folder of ricardoV94/pymc-model-catalogue. Without --sample this times the
first compile and a call of the log-density with its gradient. Without names it then draws the plot.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad
from timing import compiled_call, heading, microseconds, row

import pytensor_fastpath as fastpath

PLOT = Path(__file__).parent.parent / "docs" / "speed-ups.svg"
# By kind: regression, multilevel, ordinal, survival, time series, GP, spatial, mixtures.
MODELS = """
    GLM_robust_studentt german_credit_lognormal_scale GLM_negative_binomial_regression
    GLM_discrete_choice_mixed_logit bayesian_neural_network_advi
    eight_schools_noncentered item_response_nba election88_hierarchical_logistic
    sr14_correlated_varying_effects probabilistic_matrix_factorization lkj_cholesky_cov_mvnormal
    copula_gaussian
    GLM_ordinal_regression sr11_ordered_logistic_education
    sr09_cat_adoption_censored frailty_weibull_aft frailty_coxph survival_analysis_time_varying
    stochastic_volatility bayesian_var_ireland ode_lotka_volterra_pytensor_scan
    reinforcement_learning_potential
    gp_marginal_matern52 gp_mauna_loa_co2 gp_latent_bernoulli mogp_icm sr16_phylogenetic_regression
    hsgp_hierarchical hsgp_basic_2d_linearized gp_births_hsgp
    nyc_bym_traffic car_scotland_lipcancer gp_log_gaussian_cox malaria_hsgp
    marginalized_gaussian_mixture_model dp_mix_sunspot dependent_density_regression
"""
# One of each kind that stock samples within minutes, and the smallest.
SAMPLED = """
    GLM_negative_binomial_regression eight_schools_noncentered election88_hierarchical_logistic
    GLM_ordinal_regression frailty_weibull_aft stochastic_volatility gp_marginal_matern52
    nyc_bym_traffic dp_mix_sunspot
"""


def gradient_graph(model, point):
    if fastpath.is_enabled():
        model = fastpath.freeze(model, everything=True)  # as a sampling run does
    variables = sorted(model.value_vars, key=lambda x: x.name)
    [logp], joined = join_nonshared_inputs(point, [model.logp()], variables)
    logp = rewrite_pregrad(logp)
    start = np.concatenate([np.ravel(point[x.name]) for x in variables])
    values = [start + 0.01 * np.random.default_rng(0).normal(size=start.size)]
    return [joined], [logp, pytensor.grad(logp, joined)], values


def measure(path, sampler):
    """Seconds, and without a sampler also the microseconds of a call."""
    with fastpath.disabled():
        model, point = runpy.run_path(path)["build_model"]()
    start = time.perf_counter()
    if sampler:
        options = {"progressbar": False, "compute_convergence_checks": False, "random_seed": 0}
        pm.sample(model=model, chains=2, cores=2, nuts_sampler=sampler, **options)
        return [time.perf_counter() - start]
    call = compiled_call(lambda: gradient_graph(model, point), "numba", fastpath.is_enabled())
    call()
    return [time.perf_counter() - start, *microseconds([call], rounds=20)]


def off_and_on(path, sampler):
    for switch in "01":
        with tempfile.TemporaryDirectory() as cache:
            flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}"
            settings = {"PYTENSOR_FLAGS": flags, "PYTENSOR_FASTPATH": switch}
            code = f"import catalogue; print(catalogue.measure({str(path)!r}, {sampler!r}))"
            done = subprocess.run(
                [sys.executable, "-c", code],
                cwd=Path(__file__).parent,
                env={"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", **os.environ, **settings},
                capture_output=True,
                text=True,
            )
        if done.returncode:
            sys.exit(done.stderr)
        yield json.loads(done.stdout.splitlines()[-1])


def draw(names, ratios):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    order = np.argsort(ratios[:, 1])
    figure = Figure(figsize=(7.5, 0.8 + 0.16 * len(names)), layout="constrained")
    axes = figure.subplots()
    for column, label, marker in ((1, "log-density and gradient", "o"), (0, "first compile", "x")):
        axes.plot(ratios[order, column], np.array(names)[order], marker, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times faster than stock PyTensor, on Numba")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params("y", labelsize=8)
    axes.margins(y=0.02)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(PLOT, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="by default some of each kind")
    parser.add_argument("--sample", choices=["nutpie", "pymc"], help="time `pm.sample` instead")
    arguments = parser.parse_intermixed_args()
    names = arguments.names or (SAMPLED if arguments.sample else MODELS).split()
    what = ["s"] if arguments.sample else ["compile, s", "call, µs"]
    columns = [title for x in what for title in (f"stock {x}", f"plugin {x}", "speed-up")]
    heading(f"Published models: {arguments.sample or 'compile and call'}", "model", *columns)
    ratios = []
    for name in names:
        stock, ours = off_and_on((arguments.folder / f"{name}.py").resolve(), arguments.sample)
        ratios.append(np.divide(stock, ours))
        row(f"`{name}`", *np.column_stack([stock, ours, ratios[-1]]).ravel())
    summaries = {"geometric mean": np.exp(np.log(ratios).mean(0)), "median": np.median(ratios, 0)}
    for label, summary in summaries.items():
        row(label, *(cell for ratio in summary for cell in ("", "", ratio)))
    if not arguments.sample and not arguments.names:
        draw(names, np.array(ratios))


if __name__ == "__main__":
    main()
