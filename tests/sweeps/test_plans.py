"""A plan finds the log ratios of a loop over the entries, by the cheapest method that fits."""

from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.op import Op
from scipy import sparse

from pytensor_fastpath.integrations.sweeps import steps
from tests.sweeps.common import BINARY, CATEGORICAL, check_ratios, method_of, pm, step_for

pytestmark = pytest.mark.compiles

N = 24
Y, X = np.random.default_rng(0).normal(size=N), np.random.default_rng(1).normal(size=(9, N))
RING = np.roll(np.eye(N), 1, 0) + np.roll(np.eye(N), -1, 0)
CASES = {}


def case(step_class, method, falls_back=False, **options):
    return lambda build: CASES.update(
        {build.__name__: (build, step_class, method, falls_back, options)}
    )


def bits(shape=N):
    return pm.Bernoulli("z", 0.4, shape=shape)


def observe(mean, shape=N):
    pm.Normal("y", mean, 2, observed=np.resize(Y, shape))


@case(CATEGORICAL, 1)
def mixture():
    z = pm.Categorical("z", pm.Dirichlet("w", [1, 2, 3]), shape=N)
    pm.Normal("y", pm.Normal("m", [-1, 0, 1])[z], pm.Gamma("s", [2, 3, 4], 1)[z], observed=Y)


@case(BINARY, 1)
def repeated_visits_and_impossible_absences():
    site = pm.Data("site", np.arange(3 * N) % N)
    z = pm.Bernoulli("z", 0.5, shape=N, initval=np.ones(N, int))
    pm.Bernoulli("y", pm.Beta("p", 2, 2) * z[site], observed=np.resize(Y > 1, 3 * N))


@case(pm.Metropolis, 1, scaling=4)
def counts_whose_proposals_fail_a_check():
    pm.Binomial("y", pm.Poisson("z", 2, shape=N), 0.3, observed=np.arange(N) % 2)


@case(pm.Metropolis, 1, scaling=3)
def labels_whose_proposals_are_bad_indices():
    observe(pm.Normal("m", [-1, 0, 1])[pm.DiscreteUniform("z", 0, 2, shape=N)])


@case(pm.Metropolis, 1, scaling=4)
def a_check_within_a_mixture():
    z = pm.Poisson("z", 2, shape=N)
    pm.ZeroInflatedBinomial("y", psi=0.5, n=z, p=0.3, observed=np.arange(N) % 2)


@case(pm.Metropolis, 1, falls_back=True, scaling=2)
def a_failed_check_that_spoils_a_component_for_all():
    parts = [pm.Normal.dist(0, pm.Normal("z", 2, 2, shape=N)), pm.Normal.dist(0, 1, shape=N)]
    pm.Mixture("y", [0.1, 0.9], parts, observed=Y)


@case(pm.Metropolis, 1)
def rows_of_a_multivariate_law():
    z = pm.HalfNormal("z", shape=N)
    pm.MvNormal("y", z[:, None] * [1, 2], cov=[[2, 1], [1, 2]], observed=X[:2].T)


@case(CATEGORICAL, 2)
def markov_chain():
    z = pm.Categorical("z", np.ones(3) / 3, shape=N)
    moves = pm.Dirichlet("moves", np.eye(3) + 1)
    pm.Potential("chain", pm.logp(pm.Categorical.dist(moves[z[:-1]]), z[1:]))


@case(BINARY, 2)
def ising_lattice():
    spin = 2 * bits((4, 6)) - 1
    energy = (spin[1:] * spin[:-1]).sum() - (spin[:, 1:] * spin[:, :-1]).sum() / 3
    pm.Potential("field", -pm.HalfNormal("heat") * energy)


@case(BINARY, 3)
def quadratic_form_of_a_network():
    z = bits()
    pm.Potential("field", z @ (RING @ z) / 2)


@case(BINARY, 2)
def sparse_matrix():
    from pytensor.sparse import as_sparse, structured_dot

    pairs = as_sparse(sparse.csr_matrix(np.repeat(np.eye(N // 2), 2, 1)))
    observe(structured_dot(pairs, 1.5 * bits()[:, None])[:, 0], N // 2)


@case(BINARY, 3)
def totals_by_group():
    observe(pm.Deterministic("total", pt.zeros(8)[np.arange(N) % 8].inc(bits())), 8)


@case(BINARY, "turns")
def an_index_that_is_a_parameter():
    observe(bits()[pm.DiscreteUniform("pick", 0, N - 1, shape=5)] + pt.arange(5), 5)


@case(BINARY, "turns")
def spike_and_slab():
    observe(pm.Data("X", X) @ (bits() * pm.Normal("b", 1, shape=N)), 9)


@case(BINARY, "turns")
def indicators_of_unequal_groups():
    observe(np.tile(X, 2) @ (bits()[np.arange(2 * N) % 17] * np.resize(Y, 2 * N)), 9)


@case(CATEGORICAL, "turns")
def blocks_of_a_network():
    z, (i, j) = pm.Categorical("z", [0.2, 0.3, 0.5], shape=N), np.triu_indices(N, 1)
    affinity = pm.Normal("affinity", X[:3, :3] / 3)
    pm.Bernoulli("links", pt.sigmoid(affinity[z[:, None], z] + Y), observed=X.T @ X > 0)
    observe(affinity[z[i[5:]], z[j[5:]]], len(i) - 5)


@case(pm.Metropolis, "turns", scaling=2)
def pairs_and_a_total():
    z = pm.DiscreteUniform("z", 0, 2, shape=N)
    observe(pt.constant(X[:3, :3])[z[1:], z[:-1]], N - 1)
    pm.Poisson("total", z.sum(), observed=20)


@case(BINARY, "turns")
def latent_features():
    observe(bits((12, 2)).T @ X[:5, :12].T, (2, 5))


@case(BINARY, "turns", transit_p=1.0)
def rates_that_return_to_zero():
    z = pm.Bernoulli("z", 0.01, shape=N, initval=np.ones(N, int))
    pm.Poisson("y", abs(X) @ z, observed=np.zeros(9, int))


@case(CATEGORICAL, "turns", order=list(range(N))[::-1])
def counts_of_labels():
    counts = pt.eq(pm.Categorical("z", [0.2, 0.3, 0.5], shape=N)[:, None], np.arange(3)).sum(0)
    pm.Potential("urn", pt.gammaln(counts + 20))


@case(pm.Metropolis, "turns", scaling=2)
def running_total_of_table_entries():
    observe(pt.constant([0.0, 0.1, -0.2])[pm.DiscreteUniform("z", 0, 2, shape=N)].cumsum())


@case(pm.Metropolis, "turns")
def correlated_prior():
    observe(pm.MvNormal("z", cov=X.T @ X + np.eye(N)))


@case(BINARY, 2)
def markov_chain_as_a_scan():
    def term(previous, current, stay):
        return pm.logp(pm.Bernoulli.dist(pt.where(previous, stay, 1 - stay)), current)

    z, stay = bits(), pm.Beta("stay", 3, 2)
    pm.Potential("chain", pytensor.scan(term, [z[:-1], z[1:]], None, [stay], return_updates=False))


@case(BINARY, "turns")
def a_scan_with_a_state():
    z, start = bits(), pt.zeros((), "float64")
    observe(pytensor.scan(lambda x, level: pt.tanh(level + x), z, start, return_updates=False))


@case(BINARY, "turns")
def probabilities_that_round_to_one():
    pm.Bernoulli("y", logit_p=50 + X @ bits(), observed=Y[:9] > 0)


@case(BINARY, 1)
def named_dimensions():
    dims = pytest.importorskip("pymc.dims")
    pm.modelcontext(None).add_coords({"row": range(N), "kind": range(3)})
    z = dims.as_xtensor(bits(), dims=["row"])
    mean = dims.Normal("m", dims="kind").isel(kind=z)
    dims.Normal("y", mean, observed=dims.as_xtensor(Y, dims=["row"]))


@case(BINARY, None)
def a_length_that_the_entries_decide():
    pm.Potential("chosen", pt.constant(Y)[bits() > 0].sum())


@case(BINARY, "turns", transit_p=1.0)
def a_sum_that_one_term_dominates():
    z = pm.Bernoulli("z", 0.01, shape=N, initval=np.ones(N, int))
    observe(pt.exp(50.0 * z).sum() ** 0.02, 1)


@case(BINARY, "turns", transit_p=1.0)
def a_sum_that_one_weight_dominates():
    z = pm.Bernoulli("z", 0.01, shape=N, initval=np.ones(N, int))
    observe(pt.tanh((z * np.r_[1e15, Y[1:]]).sum() / 5), 1)


@case(BINARY, "turns", transit_p=1.0)
def a_product_with_weights_that_decay():
    z = pm.Bernoulli("z", 0.01, shape=N, initval=np.ones(N, int))
    weights = pm.Data("weights", np.exp(-0.5 * (np.arange(N) - np.arange(9)[:, None]) ** 2))
    observe(pt.log(weights @ z + 1e-200) / 10, 9)


def bits_and_sizes(sizes):
    z = pm.Bernoulli("z", 0.01, shape=N, initval=np.ones(N, int))
    return z, pm.Flat("sizes", shape=N, initval=sizes)


@case(BINARY, "turns", falls_back=True, transit_p=1.0)
def a_predictor_that_one_parameter_dominates():
    z, sizes = bits_and_sizes(np.r_[1e14, Y[1:]])
    observe(pt.tanh(X @ (z * sizes) / 5), 9)


@case(BINARY, "turns", falls_back=True, transit_p=1.0)
def a_product_with_parameters_that_span_many_orders():
    z, sizes = bits_and_sizes(np.r_[1e30, Y[1:]])
    observe(pt.tanh(z @ (sizes[:, None] * X.T) / 5), 9)


@case(BINARY, "turns", transit_p=1.0)
def parameters_that_make_up_for_the_units_of_the_data():
    z, sizes = bits_and_sizes(Y / (units := np.logspace(0, 9, N)))
    observe((X * units) @ (z * sizes), 9)


@case(BINARY, "turns", transit_p=0.3)
def a_tiny_parameter_among_many_that_remain():
    observe(X @ ((1 + bits()) * pm.Flat("sizes", shape=N, initval=np.r_[1e-30, Y[1:]])), 9)


@case(BINARY, "turns")
def single_precision():
    observe(X.astype("float32") @ bits().astype("float32"), 9)


class Doubled(Op):
    itypes = otypes = (pt.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]


@case(BINARY, None)
def an_op_of_the_users():
    observe(Doubled()(pt.cast(bits(), "float64")))


@case(BINARY, None)
def a_noisy_density():
    noise = pt.random.normal(size=N, rng=pytensor.shared(np.random.default_rng(0)))
    pm.Potential("noisy", bits() * noise)


@pytest.mark.parametrize("name", CASES)
def test_log_ratios(name):
    build, step_class, method, falls_back, options = CASES[name]
    with pm.Model() as model:
        build()
    step, point = step_for(model, step_class, rng=1, **options), model.initial_point()
    assert method_of(step, point) == method
    if method is not None:
        with patch.object(steps, "one_by_one", wraps=steps.one_by_one) as slow:
            check_ratios(model, step, point)
        assert slow.called == falls_back


@pytest.mark.parametrize("step_class", [CATEGORICAL, pm.Metropolis])
def test_several_variables_in_one_step(step_class):
    with pm.Model(coords={"row": range(N)}, check_bounds=False) as model:
        z = pm.Categorical("z", [0.2, 0.3, 0.5], dims="row")
        observe(
            z * (pm.Normal if step_class is pm.Metropolis else pm.Bernoulli)("x", 0.5, dims="row")
        )
    step, point = step_for(model, step_class, "zx", blocked=True, rng=1), model.initial_point()
    assert method_of(step, point) == 2
    check_ratios(model, step, point)


def test_an_infinity_is_not_hidden_by_a_matrixs_zeros():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.5, shape=N, initval=np.ones(N, int))
        observe(np.eye(N)[::-1] @ pt.log(z + np.arange(N) % 2.0))
    step, point = step_for(model, BINARY, rng=1), model.initial_point()
    assert method_of(step, point) == 1
    check_ratios(model, step, point)


def test_a_bad_index_that_is_possible_raises():
    with pm.Model() as model:
        observe(pm.Normal("m", shape=3)[pm.Poisson("z", 2, shape=N)])
    with pytest.raises(IndexError):
        step_for(model, pm.Metropolis, rng=1).step(model.initial_point())
