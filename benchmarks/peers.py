"""From a model's source to its posterior: PyMC off and on, beside stanli, NumPyro and tinygp.

Each runs in a fresh process with an empty cache, and draws two chains of 1000 after warm-up.
"""

import argparse
import time

import numpy as np
from timing import heading, in_fresh_processes, row

STAN = {
    "pooled means": """
        data { int n; vector[n] y; vector[n] error; }
        parameters { real mean; real<lower=0> spread; vector[n] z; }
        model {
          mean ~ normal(0, 5); spread ~ normal(0, 5); z ~ std_normal();
          y ~ normal(mean + spread * z, error);
        }""",
    "multilevel logistic": """
        data { int n; int k; matrix[n, 5] X; array[n] int group; array[n] int y; }
        parameters { real mean; real<lower=0> spread; vector[k] z; vector[5] slopes; }
        model {
          mean ~ normal(0, 5); spread ~ normal(0, 5); z ~ normal(mean, spread);
          slopes ~ std_normal(); y ~ bernoulli_logit_glm(X, z[group], slopes);
        }""",
    "multilevel normal": """
        data { int n; int k; matrix[n, 5] X; array[n] int group; vector[n] y; }
        parameters {
          real mean; real<lower=0> spread; vector[k] z; vector[5] slopes; real<lower=0> noise;
        }
        model {
          mean ~ normal(0, 5); spread ~ normal(0, 5); z ~ normal(mean, spread);
          slopes ~ std_normal(); noise ~ exponential(1);
          y ~ normal_id_glm(X, z[group], slopes, noise);
        }""",
    "negative binomial": """
        data { int n; matrix[n, 5] X; array[n] int y; }
        parameters { real mean; real<lower=0> spread; vector[5] slopes; }
        model {
          mean ~ normal(0, 5); spread ~ normal(0, 5); slopes ~ std_normal();
          y ~ neg_binomial_2_log_glm(X, mean, slopes, spread);
        }""",
    "Gaussian process": """
        data { int n; array[n] real x; vector[n] y; }
        parameters { real mean; real<lower=0> spread; real<lower=0> length; real<lower=0> noise; }
        model {
          mean ~ normal(0, 5); spread ~ normal(0, 5); length ~ gamma(4, 4); noise ~ exponential(1);
          matrix[n, n] K = add_diag(gp_exp_quad_cov(x, spread, length), square(noise));
          y ~ multi_normal_cholesky(rep_vector(mean, n), cholesky_decompose(K));
        }""",
}
# Its dense covariance would take hours, so only the plugin and NumPyro with tinygp sample it.
IN_TIME = "Matern process at 2,000 times"


def simulated(name):
    rng = np.random.default_rng(0)
    if name == "pooled means":
        return {"n": 10, "y": rng.normal(3, 8, 10), "error": rng.uniform(5, 10, 10)}
    if name == "Gaussian process":
        x = rng.uniform(0, 10, 100)
        return {"n": 100, "x": x, "y": np.sin(2 * x) + rng.normal(0, 0.3, 100)}
    if name == IN_TIME:
        x = np.sort(rng.uniform(0, 200, 2000))
        return {"n": 2000, "x": x, "y": np.sin(2 * x) + rng.normal(0, 0.3, 2000)}
    n, k = (12_000, 400) if name == "multilevel normal" else (5000, 50)
    X, group = rng.normal(size=(n, 5)), rng.integers(k, size=n)
    effects = X @ rng.normal(0, 0.4, 5)
    if name == "negative binomial":
        return {"n": n, "X": X, "y": rng.poisson(rng.gamma(3, np.exp(1 + effects) / 3))}
    effects += rng.normal(size=k)[group]
    y = rng.normal(effects) if name == "multilevel normal" else rng.logistic(effects) > 0
    return {"n": n, "k": k, "X": X, "group": group + 1, "y": 1 * y}


def with_pymc():
    import nutpie  # noqa: F401 (no side's imports are timed)
    import pymc as pm

    def fit(name, n, y, error=None, k=None, X=None, group=None, x=None):
        with pm.Model():
            mean, spread = pm.Normal("mean", 0, 5), pm.HalfNormal("spread", 5)
            if name == "pooled means":
                pm.Normal("y", mean + spread * pm.Normal("z", shape=n), error, observed=y)
            elif name.startswith("multilevel"):
                z, slopes = pm.Normal("z", mean, spread, shape=k), pm.Normal("slopes", shape=5)
                effects = z[group - 1] + X @ slopes
                if name == "multilevel normal":
                    pm.Normal("y", effects, pm.Exponential("noise", 1), observed=y)
                else:
                    pm.Bernoulli("y", logit_p=effects, observed=y)
            elif name == "negative binomial":
                rate = pm.math.exp(mean + X @ pm.Normal("slopes", shape=5))
                pm.NegativeBinomial("y", rate, spread, observed=y)
            else:
                family = pm.gp.cov.Matern32 if name == IN_TIME else pm.gp.cov.ExpQuad
                kernel = spread**2 * family(1, pm.Gamma("length", 4, 4))
                gp = pm.gp.Marginal(mean_func=pm.gp.mean.Constant(mean), cov_func=kernel)
                gp.marginal_likelihood("y", x[:, None], y, pm.Exponential("noise", 1))
            quiet = {"progressbar": False, "compute_convergence_checks": False}
            trace = pm.sample(tune=1000, chains=2, cores=2, random_seed=0, **quiet)
        return trace.posterior["spread"].values

    return fit


def with_stanli():
    import stanli

    def fit(name, **data):
        model = stanli.Model(stan_code=STAN[name], data=data, fast_math=True)
        return model.sample(chains=2, refresh=0).draws("spread")

    return fit


def with_numpyro():
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro import sample
    from numpyro.infer import MCMC, NUTS
    from tinygp import GaussianProcess
    from tinygp.kernels.quasisep import Matern32

    numpyro.set_host_device_count(2)
    numpyro.enable_x64()

    def model(name, n, y, error=None, k=None, X=None, group=None, x=None):
        mean, spread = sample("mean", dist.Normal(0, 5)), sample("spread", dist.HalfNormal(5))
        if name == "pooled means":
            law = dist.Normal(mean + spread * sample("z", dist.Normal().expand([n])), error)
        elif name.startswith("multilevel"):
            z = sample("z", dist.Normal(mean, spread).expand([k]))
            slopes = sample("slopes", dist.Normal().expand([5]))
            effects = z[group - 1] + X @ slopes
            if name == "multilevel normal":
                law = dist.Normal(effects, sample("noise", dist.Exponential(1)))
            else:
                law = dist.Bernoulli(logits=effects)
        elif name == IN_TIME:
            kernel = Matern32(sample("length", dist.Gamma(4, 4)), spread)
            noise = sample("noise", dist.Exponential(1)) ** 2
            law = GaussianProcess(
                kernel, x, diag=noise, mean=mean, assume_sorted=True
            ).numpyro_dist()
        elif name == "negative binomial":
            rate = jax.numpy.exp(mean + X @ sample("slopes", dist.Normal().expand([5])))
            law = dist.NegativeBinomial2(rate, spread)
        else:
            gaps = (x[:, None] - x) / sample("length", dist.Gamma(4, 4))
            noise = sample("noise", dist.Exponential(1)) ** 2 * np.eye(n)
            law = dist.MultivariateNormal(mean, spread**2 * jax.numpy.exp(-(gaps**2) / 2) + noise)
        sample("y", law, obs=y)

    def fit(name, **data):
        kernel = NUTS(lambda: model(name, **data))
        run = MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=2, progress_bar=False)
        run.run(jax.random.key(0))
        return np.asarray(run.get_samples(group_by_chain=True)["spread"])

    return fit


def measure(name, library):
    """The seconds, and the posterior mean and effective sample size of one parameter."""
    fit, data = globals()[f"with_{library}"](), simulated(name)
    start = time.perf_counter()
    draws = fit(name, **data)
    seconds = time.perf_counter() - start
    import arviz

    return [seconds, float(draws.mean()), float(arviz.ess(draws))]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    sides = [("0", "pymc"), ("1", "pymc"), ("0", "stanli"), ("0", "numpyro")]
    heading("Seconds (effective draws)", "model", "stock", "plugin", "stanli", "NumPyro")
    for name in (*STAN, IN_TIME):
        run = sides if name in STAN else sides[1::2]
        found = {side: in_fresh_processes(side[0], "peers", name, side[1])[0] for side in run}
        means = [mean for _, mean, _ in found.values()]
        np.testing.assert_allclose(means, np.mean(means), rtol=0.15)
        cells = {side: f"{seconds:.2f} ({ess:.0f})" for side, (seconds, _, ess) in found.items()}
        row(name, *(cells.get(side, "not run") for side in sides))


if __name__ == "__main__":
    main()
