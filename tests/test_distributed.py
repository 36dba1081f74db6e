import pytest
from distributed import Client, LocalCluster


def sample_chain(seed):
    """Builds and samples a model on a worker, which never imports the plugin itself."""
    import sys

    import numpy as np
    import pymc as pm

    labels = np.arange(900) % 30
    with pm.Model() as model:
        pm.Normal("y", np.eye(30)[labels] @ pm.Flat("level", shape=30), observed=labels)
        options = {"progressbar": False, "compute_convergence_checks": False}
        result = pm.sample(50, tune=100, chains=1, random_seed=seed, nuts_sampler="pymc", **options)
    rules = {remark.rule for remark in sys.modules["pytensor_fastpath"].explain(model).fired}
    return rules, abs(
        result.posterior["level"].mean(("chain", "draw")).values - np.arange(30)
    ).max()


@pytest.mark.compiles
def test_workers_that_preload_the_plugin_get_the_rewrites():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=1, preload=["pytensor_fastpath"], **options) as cluster,
        Client(cluster) as client,
    ):
        for rules, error in client.gather(client.map(sample_chain, [1, 2])):
            assert "sparse_constant_product" in rules
            assert error < 0.2
