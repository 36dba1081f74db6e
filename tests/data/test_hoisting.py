"""What a function that PyMC compiles within a run holds."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import pytensor_fastpath as fastpath
from pytensor_fastpath.integrations import runs
from tests.helpers import (
    MODES,
    assert_same,
    compiled,
    largest_array,
    no_new_machine_code,
    nodes,
    our_ops,
)


class Counted(Op):
    """The sine, which counts its calls."""

    calls = 0

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        self.calls += 1
        outputs[0][0] = np.sin(inputs[0])


def regression(mean, size, **data):
    with pm.Model() as model:
        held = {name: pm.Data(name, value) for name, value in data.items()}
        centre = mean(pm.Normal("b", shape=size), **held)
        pm.Normal(
            "y", centre, observed=pm.Data("seen", np.cos(np.arange(len(next(iter(data.values()))))))
        )
    return model


def in_a_run(model, backend="python"):
    with runs.running(runs.data_for_a_run(model)) as run:
        function = model.logp_dlogp_function(ravel_inputs=True, mode=MODES[backend])
        run.endings.clear()  # so that it stays as it is during the run
    return function._pytensor_function


def checked(model, backend="python"):
    """The run's function, once it agrees with stock's."""
    with fastpath.disabled():
        stock = model.logp_dlogp_function(ravel_inputs=True, mode=MODES["python"])
    function, point = in_a_run(model, backend), np.linspace(0.1, 1, model.initial_point()["b"].size)
    assert_same(function(point), stock._pytensor_function(point))
    return function


def scalar_ops(function):
    return {type(getattr(n.op, "scalar_op", None)).__name__ for n in nodes(function.maker.fgraph)}


def design(seed, n=900, k=60):
    rng = np.random.default_rng(seed)
    return {"D": np.eye(k)[rng.integers(k, size=n)], "t": rng.random(n)}


def mixed(b, D, t):
    waves = pt.sin((t - t.mean())[:, None] * np.arange(1.0, 61))
    return (D + waves) @ b / t.std() + D @ b**2


@pytest.mark.parametrize("backend", ["python", "cvm", "numba", "jax"])
@pytest.mark.slow("cvm")
def test_data_is_computed_with_once_and_seen_by_the_rules(backend):
    function = checked(regression(mixed, 60, **design(0)), backend)
    assert "Gather" in our_ops(function) and "FixedData" not in our_ops(function)
    assert "sin" not in pytensor.dprint(function, file="str").lower()
    assert {"hoist_data", "sparse_constant_product"} <= {r.rule for r in fastpath.explain(function)}


def test_a_users_op_runs_once_unless_it_refuses_to_be_folded():
    op = Counted()
    model = regression(lambda b, t: op(t) * b, 1, t=np.arange(5.0))
    function, op.calls = in_a_run(model), 0
    function(np.ones(1))
    assert op.calls == 0
    op.do_constant_folding = lambda fgraph, node: False
    function, op.calls = in_a_run(model), 0
    function(np.ones(1))
    assert op.calls == 1


@pytest.mark.smoke
@pytest.mark.compiles
def test_other_data_of_another_size_has_the_same_code():
    model = regression(mixed, 60, **design(0))
    checked(model, "numba")
    for seed, n in [(1, 900), (2, 1111), (3, 777), (4, 2001)]:
        pm.set_data(design(seed, n) | {"seen": np.random.default_rng(seed).random(n)}, model)
        with no_new_machine_code():
            checked(model, "numba")


@pytest.mark.compiles
def test_an_edit_of_a_prior_has_the_same_code():
    def model(centre, scale):
        with pm.Model() as built:
            pm.Normal("y", pm.StudentT("b", 4, mu=centre, sigma=scale), observed=np.arange(9.0))
        return built

    checked(model(0.3, 2.5), "numba")
    with no_new_machine_code():
        checked(model(-7.0, 11.0), "numba")


PAIRS = {
    "cheap": lambda b, t: pt.exp(-abs(t[:, None] - t) * b).sum(1),
    "one-hot": lambda b, t: pt.eye(400)[(t * 400).astype("int64")] @ (b * np.arange(400)),
    "reduced": lambda b, t: pt.exp(-((t[:, None] - t) ** 2)).sum(1) * b,
    "keys": lambda b, t: (t[:, None] >= t) @ (b * t),
}


@pytest.mark.parametrize("name", PAIRS)
def test_no_array_of_pairs_is_kept(name):
    function = checked(regression(PAIRS[name], 1, t=np.random.default_rng(0).random(400)))
    assert largest_array(function) <= 400
    assert name != "reduced" or "PairMap" not in our_ops(function)
    assert name != "keys" or "RunningSum" in our_ops(function)


def test_a_huge_array_is_streamed_even_if_it_is_dear():
    model = regression(lambda b, t: pt.sin(t[:, None] * t) @ (b * t), 1, t=np.linspace(0, 1, 10**5))
    assert largest_array(in_a_run(model)) == 10**5


def test_a_huge_array_of_a_length_that_depends_on_values_is_not_kept():
    def mean(b, t):
        return (b * pt.sin(pt.arange(t.max()))).mean() * t

    model = regression(mean, 1, t=np.array([1.0, 2**23]))
    assert largest_array(in_a_run(model)) < 10


def test_a_formula_across_data_and_parameters_stays_stable():
    checked(regression(lambda b, t: pt.exp(t) * pt.exp(-t - b), 1, t=np.arange(800.0, 803)))
    checked(regression(lambda b, t: pt.log(pt.exp(t) + pt.exp(b)), 1, t=np.arange(800.0, 803)))


def test_errors_are_stocks():
    model = regression(lambda b, t, i: b * t[i], 1, t=np.ones(3), i=np.array([0, 1, 7]))
    with pytest.raises(IndexError):
        in_a_run(model)(np.ones(1))
    model = regression(lambda b, t, u: b * t * u, 3, t=np.ones(3), u=np.ones(1))
    with pytest.raises(ValueError, match="broadcasting not allowed"):
        in_a_run(model)(np.ones(3))


def test_a_length_of_one_is_no_obstacle():
    model = regression(lambda b, X: pt.exp(X) @ b, 1, X=np.arange(5.0)[:, None])
    assert "Exp" not in scalar_ops(checked(model))


def test_data_with_an_update_and_other_shared_variables_stay_live():
    scale = pytensor.shared(np.ones(3))
    model = regression(lambda b, t: b * pt.exp(t) * pt.sqrt(scale), 1, t=np.ones(3))
    model["t"].default_update = model["t"] + 1
    assert {scale, model["t"]} <= set(in_a_run(model).get_shared())


def test_a_plain_function_never_sees_the_data():
    model = regression(lambda b, t: b * t, 1, t=np.ones(3))
    x = pt.dvector()
    with runs.running(runs.data_for_a_run(model)):
        function = compiled([x], x * pt.exp(model["t"]))
    pm.set_data({"t": np.zeros(2)}, model)
    assert function(np.ones(2)).tolist() == [1, 1]


def test_the_mode_may_exclude_it():
    model = regression(lambda b, t: b * pt.exp(t), 1, t=np.arange(3.0))
    for tag in ("fastpath", "fastpath_data"):
        assert not fastpath.explain(model, MODES["python"].excluding(tag)).fired
    assert fastpath.explain(model).fired[0].message.startswith("For 'seen', 't': 2 results depend")


def test_an_einsum_shows_its_data_to_the_product_rules():
    """It is also how `pymc.dims` spells a product."""
    model = regression(
        lambda b, D: pt.einsum("ij,j->i", D, b), 90, D=np.eye(90)[np.arange(200) % 90]
    )
    assert largest_array(checked(model)) < 1000


def test_named_dimensions():
    dims = pytest.importorskip("pymc.dims")
    with pm.Model(coords={"row": range(5), "k": range(2)}) as model:
        X = dims.Data("X", np.arange(10.0).reshape(5, 2) / 9, dims=("row", "k"))
        centre = dims.math.exp(X).dot(dims.Normal("b", dims="k"))
        dims.Normal("y", centre, observed=dims.Data("seen", np.ones(5), dims="row"))
    assert "Exp" not in scalar_ops(checked(model))
