"""The first compile and a call of published models' log-density and gradient, off and on.

FOLDER is the `models` folder of ricardoV94/pymc-model-catalogue. Each side runs in a fresh process
with an empty cache.
"""

import argparse
import runpy
import time
from pathlib import Path

import numpy as np
import pytensor
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad
from timing import compiled_call, heading, microseconds, off_and_on, row

import pytensor_fastpath as fastpath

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


def gradient_graph(model, point):
    if fastpath.is_enabled():
        model = fastpath.freeze(model, everything=True)  # as a sampling run does
    variables = sorted(model.value_vars, key=lambda x: x.name)
    [logp], joined = join_nonshared_inputs(point, [model.logp()], variables)
    logp = rewrite_pregrad(logp)
    start = np.concatenate([np.ravel(point[x.name]) for x in variables])
    values = [start + 0.01 * np.random.default_rng(0).normal(size=start.size)]
    return [joined], [logp, pytensor.grad(logp, joined)], values


def measure(path):
    """The microseconds of a call, and the seconds to its first result."""
    with fastpath.disabled():
        model, point = runpy.run_path(path)["build_model"]()
    start = time.perf_counter()
    call = compiled_call(lambda: gradient_graph(model, point), "numba", fastpath.is_enabled())
    call()
    seconds = time.perf_counter() - start
    return [*microseconds([call], rounds=20), seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=MODELS.split())
    arguments = parser.parse_args()
    columns = ["stock, µs", "plugin, µs", "speed-up", "stock compile, s", "plugin compile, s"]
    heading("Published models", "model", *columns)
    ratios = []
    for name in arguments.names:
        [stock], [ours] = off_and_on("catalogue", str((arguments.folder / f"{name}.py").resolve()))
        ratios.append(np.divide(stock, ours))
        row(f"`{name}`", stock[0], ours[0], ratios[-1][0], stock[1], ours[1])
    heading("Times faster than stock", "", "geometric mean", "median", "least", "most")
    labels = "Log-density and gradient", "First compile"
    for label, x in zip(labels, np.transpose(ratios), strict=True):
        row(label, np.exp(np.log(x).mean()), np.median(x), x.min(), x.max())


if __name__ == "__main__":
    main()
