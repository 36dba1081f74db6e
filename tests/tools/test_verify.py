from unittest.mock import patch

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.model.transform import optimization
from pytensor.compile.ops import wrap_py
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor import xtensor

import pytensor_fastpath as fastpath
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.ops.relations.ops import RelationProduct
from pytensor_fastpath.tools.comparison import difference
from tests.helpers import MODES

PYTHON = MODES["python"]
LABELS = np.arange(600) % 40


def model_with_labels():
    with pm.Model() as model:
        pm.Normal(
            "y",
            pt.eye(40)[pm.Data("i", LABELS)] @ pm.Normal("level", shape=40),
            observed=np.sin(LABELS),
        )
    return model


def test_a_model_agrees_even_while_the_switch_is_off(backend):
    with fastpath.disabled():
        report = fastpath.verify(model_with_labels(), MODES[backend])
        assert not fastpath.is_enabled()
    assert report.agrees and report.gradient_error < 1e-12
    assert min(*report.call_seconds, *report.compile_seconds) > 0
    assert "off and on agree" in repr(report)


def test_a_wrong_gradient_is_reported():
    def wrong(self, node, inputs, outputs):
        outputs[0][0] = np.zeros(40)

    with patch.object(ScatterAdd, "perform", wrong):
        report = fastpath.verify(model_with_labels(), PYTHON)
    assert report.value_error < 1e-12 < 0.1 < report.gradient_error
    assert "DISAGREE" in repr(report)


def test_outputs_take_values_by_variable_or_name():
    i, w = pt.lvector("i"), pt.vector("w", shape=(40,))
    assert fastpath.verify(pt.eye(40)[i] @ w, PYTHON, {"i": LABELS}).agrees
    assert fastpath.verify([i.cumsum()], PYTHON, {i: [1, 2]}).gradient_error is None
    with pytest.raises(ValueError, match=r"pass values= for \[i\]"):
        fastpath.verify(pt.eye(40)[i] @ w)
    with pytest.raises(ValueError, match="values names j"):
        fastpath.verify(w.sum(), values={"j": 1})


def test_a_mended_nan_is_counted_and_no_disagreement():
    x = pt.dvector("x")
    report = fastpath.verify(x.cumprod(), PYTHON, {x: [2.0, 0, 4]})
    assert report.agrees and report.mended == 1


@pytest.mark.skipif(not hasattr(optimization, "freeze_model"), reason="new in PyMC 6")
def test_a_caching_model_is_compiled_afresh():
    frozen = optimization.freeze_model(model_with_labels())
    with fastpath.disabled():
        frozen.logp()
    first, second = (fastpath.explain(frozen) for _ in range(2))
    assert first.fired[0].rule == "one_hot_product" and first == second
    with patch.object(
        ScatterAdd,
        "perform",
        lambda self, node, inputs, outputs: outputs[0].__setitem__(0, np.zeros(40)),
    ):
        assert not fastpath.verify(frozen, PYTHON).agrees


@pytest.mark.parametrize("backend", ["python", "numba", "jax"])
def test_both_sides_draw_the_same_minibatch(backend):
    with pm.Model() as model:
        i, y = pm.Minibatch(LABELS, np.sin(LABELS), batch_size=50)
        pm.Normal("y", pt.eye(40)[i] @ pm.Normal("level", shape=40), observed=y, total_size=600)
    generators = [x for x in graph_inputs([y]) if isinstance(x.type, RandomType)]
    before = [x.get_value().bit_generator.state for x in generators]
    assert fastpath.verify(model, MODES[backend]).agrees
    assert before and before == [x.get_value().bit_generator.state for x in generators]


def distant_kernel():
    x = pt.matrix("x", shape=(40, 1))
    return pm.gp.cov.ExpQuad(1, 1.0)(x), {x: np.linspace(0, 9, 40)[:, None] + 2e6}


@pytest.mark.parametrize("scale", [1, 1e-10])
@pytest.mark.parametrize("mode", [PYTHON, fastpath.mode(PYTHON)], ids=["plain", "forcing"])
def test_stock_is_named_where_it_is_the_inexact_side(mode, scale):
    kernel, values = distant_kernel()
    report = fastpath.verify(kernel * scale, mode, values)
    assert not report.agrees and 1e-5 < report.value_error < 1e-2
    assert "stock's own result" in repr(report)


def test_a_float32_literal_does_not_loosen_the_tolerance():
    with pm.Model() as model:
        pm.Bernoulli("coin", 0.5)
        pm.Normal("y", 2.0 * pm.Uniform("a", 0, 1, shape=3), observed=np.ones(3))
    report = fastpath.verify(model, PYTHON)
    assert report.tolerance == 1e-8 and "No rule fired" in repr(report)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_what_a_cancellation_leaves_is_no_disagreement(dtype):
    dummies, w = np.eye(40)[LABELS], pt.vector("w", shape=(40,), dtype=dtype)
    total = ((dummies - dummies.mean(0)).astype(dtype) @ w).sum()
    report = fastpath.verify(total, PYTHON, {w: 1e9 * np.cos(np.arange(40))})
    assert report.agrees and not report.notes


@pytest.mark.parametrize("on", [np.nan, np.inf, 1.0])
def test_an_infinity_must_stay_the_same(on):
    off = np.array([-np.inf, 1])
    assert difference(np.array([on, 1]), off, [], 1e-16).error == np.inf
    assert difference(off, off, [], 1e-16) == (0, 0, 1, 0, 1)


def test_a_jump_at_a_tie_is_not_taken_for_noise():
    keys, x = np.arange(40) / 7, pt.vector("x", shape=(40,))
    counted = pt.eq(x[:, None], keys) @ np.ones(40)
    with patch.object(
        RelationProduct, "perform", lambda *call: call[3][0].__setitem__(0, np.zeros(40))
    ):
        assert not fastpath.verify(counted, PYTHON, {x: keys}).agrees


def test_nothing_finite_is_no_agreement():
    with pm.Model() as model:
        pm.HalfNormal("y", pm.HalfNormal("scale"), observed=-1.0)
    report = fastpath.verify(model, PYTHON)
    assert not report.agrees and not report.conclusive
    assert "CANNOT BE COMPARED" in repr(report)


def test_a_graph_that_is_already_rewritten_is_noted():
    assert "Both sides hold" in repr(fastpath.verify(model_with_labels().logp(), PYTHON))


def test_a_model_without_a_gradient():
    @wrap_py([pt.dvector], [pt.dscalar])
    def black_box(x):
        return np.asarray(-(x**2).sum())

    with pm.Model() as model:
        mean = pm.Data("dummies", np.eye(40)[LABELS]) @ pm.Normal("level", shape=40)
        pm.Potential("y", black_box(mean))
    frozen = fastpath.freeze(model)
    assert len(fastpath.explain(frozen).fired) == 1
    report = fastpath.verify(frozen, PYTHON, {frozen["level"]: np.ones(40)})
    assert report.agrees and report.gradient_error is None


def test_named_dimensions():
    with pm.Model(coords={"row": range(600), "level": range(40)}) as model:
        dummies = pmd.Data("dummies", np.eye(40)[LABELS], dims=("row", "level"))
        pmd.Potential("y", -(dummies.dot(pmd.Normal("b", dims="level")) ** 2).sum())
    assert "'dummies' is pm.Data" in fastpath.explain(model).declined[0].message
    x = xtensor("x", dims=("row",), shape=(99,))
    assert fastpath.verify(x.cumsum("row"), PYTHON).agrees


def test_other_bad_arguments():
    w = pt.vector(shape=(3,))
    with pytest.raises(TypeError, match="mode must be a Mode or the name of one, not dict"):
        fastpath.verify(w, {w: [1, 2, 3]})
    with pytest.raises(TypeError, match="list of tensors, not a variable of RandomGenerator"):
        fastpath.verify(pytensor.shared(np.random.default_rng(0)))
    with pytest.raises(TypeError, match="not a list with a Model"):
        fastpath.verify([pm.Model()])


@pytest.mark.parametrize("tool", [fastpath.verify, fastpath.freeze])
@pytest.mark.parametrize("target", [np.ones(3), [], "model", None])
def test_the_wrong_kind_of_object(tool, target):
    with pytest.raises(TypeError, match=f"{tool.__name__} takes a PyMC model"):
        tool(target)


def test_an_error_says_which_side_raised_it():
    i, w = pt.lvector("i"), pt.vector("w", shape=(40,))
    with pytest.raises(IndexError, match="with the plugin off"):
        fastpath.verify(pt.eye(40)[i] @ w, PYTHON, {i: [40]})
    broken = patch.object(Gather, "perform", side_effect=ValueError)
    with broken, pytest.raises(ValueError, match="with the plugin on"):
        fastpath.verify(pt.eye(40)[i] @ w, PYTHON, {i: [4]})


@pytest.mark.compiles
def test_a_draw_that_differs_for_a_seed_is_given_to_both_sides():
    cov = np.array([[2.0, 1, 0], [1, 2, 1], [0, 1, 2]])
    draw = pm.MvNormal.dist(np.zeros(3), cov, method="svd")
    result = fastpath.verify(pt.exp(draw * pt.vector(shape=(3,))).sum(), MODES["c"])
    assert result.agrees and "stock's draws" in " ".join(result.notes)


def test_finite_differences_say_when_stocks_gradient_is_the_wrong_one():
    axes = [np.linspace(0, 1, n)[:, None] for n in (14, 12)]
    with pm.Model():
        kernels = [pm.gp.cov.ExpQuad(1, pm.LogNormal(name)) for name in "ab"]
        y = np.sin(np.arange(14 * 12.0))
        pm.gp.MarginalKron(cov_funcs=kernels).marginal_likelihood("y", axes, y, sigma=0.3)
        result = fastpath.verify()
    assert not result.agrees
    assert "agree with the plugin's gradient" in str(result)
