"""What stock makes stable stays stable in every place that a rule rewrites."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from tests.fuzz.excuses import EXCUSES
from tests.fuzz.extremes import FORMULAS, PLACES
from tests.fuzz.oracle import Reference, difference
from tests.helpers import compiled, like, our_ops


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize(
    ("family", "place"), [(family, place) for family in PLACES for place in PLACES[family]]
)
def test_every_formula_in_every_place(family, place, static):
    shape = (3, 2) if family == "loops" else (70, 70)
    X, w = like(np.ones(shape), static), like(np.ones(shape[1]), static)
    # One place of each family takes them all; the fuzzer draws the others.
    step = 1 if (place, static) in (("product", True), ("outer", True)) else 6
    for name, (formula, arguments) in list(FORMULAS.items())[::step]:
        out = PLACES[family][place](formula, X, w)
        outputs = [out, pt.grad(out.sum(), w)]
        ours = compiled([X, w], outputs)
        with fastpath.disabled():
            stock = compiled([X, w], outputs)
        for at in arguments:
            reference = Reference(stock, [np.full(shape, float(at)), np.ones(shape[1])])
            with np.errstate(all="ignore"):
                results = ours(*reference.arguments), reference.results
            assert difference(*results, reference, EXCUSES) is None, (name, at)


def test_a_bernoulli_density_in_chunks(any_backend):
    X, w = pt.dmatrix(), pt.dvector()
    steps = pytensor.scan(
        lambda x: pm.logp(pm.Bernoulli.dist(logit_p=(x * w).max()), 0), [X], return_updates=False
    )
    fn = compiled([X, w], steps.sum(), any_backend)
    assert any_backend == "jax" or "Chunked" in our_ops(fn)  # XLA needs no chunks for narrow steps
    np.testing.assert_allclose(fn(np.full((3, 2), 40.0), np.ones(2)), -120)


def test_the_gradient_of_a_summed_softplus(any_backend):
    X, w = pt.matrix(shape=(3, 2)), pt.vector(shape=(2,))
    total = pytensor.scan(lambda x: pt.log(1 + pt.exp(x @ w)), [X], return_updates=False).sum()
    fn = compiled([X, w], pt.grad(total, w), any_backend)
    np.testing.assert_allclose(fn(np.full((3, 2), 400.0), np.ones(2)), [1200, 1200])


def test_a_product_of_exponentials_stays_joined_in_a_gradient():
    X, w = pt.dmatrix(), pt.dvector()
    z = (X[:, None] * pt.outer(w, w)[None]).mean(-1)
    total = (pt.exp(z) * pt.exp(-0.999 * z)).sum()
    fn = compiled([X, w], [total, pt.grad(total, w)])
    assert "PairMap" in our_ops(fn)
    np.testing.assert_allclose(fn(np.full((70, 70), 800.0), np.ones(70))[1], 112 * np.exp(0.8))


def test_a_square_in_chunks_is_no_general_power():
    X, w = pt.dmatrix(), pt.dvector()
    total = pytensor.scan(lambda x: ((x - w) ** 2).sum(), [X], return_updates=False).sum()
    [op] = [
        n.op for n in compiled([X, w], total).maker.fgraph.apply_nodes if "Chunked" in str(n.op)
    ]
    assert "pow" not in pytensor.dprint(op.fn, file="str").lower()


@pytest.mark.parametrize("power", [-2.5, -1.5, 1.5, 2.5, -3, 3])
def test_special_values_of_a_power(power):
    base = np.array([-0.0, 0, -np.inf, np.inf, np.nan, -2, 2])
    s, t = pt.dvector(), pt.dvector()
    fn = compiled([s, t], ((s[:, None] * t) ** power).sum(1))
    assert our_ops(fn) == {"PairMap"}
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(fn(base, np.ones(2)), 2 * base**power)


# Each joins a scan's result `y` to an outside array `c` that has a row for each step.
ACROSS_A_SCAN = {
    "log_add_exp": (lambda y, c: pt.log(pt.exp(y) + pt.exp(c)), 800),
    "logistic": (lambda y, c: c * pt.exp(y) / (1 + pt.exp(y)), 800),
    "product": (lambda y, c: pt.exp(y) * pt.exp(-799 * c), 800),
    "softmax": (lambda y, c: pt.log(pt.exp(y) / pt.exp(y).sum(1, keepdims=True)) * c, 800),
    "log_sum_exp": (lambda y, c: pt.log(pt.exp(y).sum(1)) * c[:, 0], 800),
    "log_erfc": (lambda y, c: pt.log(pt.erfc(y)) * c, 40),
}


@pytest.mark.parametrize("name", ACROSS_A_SCAN)
def test_a_formula_that_a_scan_cannot_take_in_whole(name):
    formula, at = ACROSS_A_SCAN[name]
    X, c, w = pt.dmatrix(), pt.dmatrix(), pt.dvector()
    y = pytensor.scan(lambda x: (x * w).mean() * w, [X], return_updates=False)
    value = formula(y, c)
    for output in (value, pt.grad(value.sum(), w)):
        ours = compiled([X, c, w], [output])
        # Under the gradient of log(erfc) the scan stays, as stock could not stabilise it otherwise.
        assert "Chunked" in our_ops(ours) or (name == "log_erfc" and output is not value)
        with fastpath.disabled():
            stock = compiled([X, c, w], [output])
        reference = Reference(stock, [np.full((3, 2), float(at)), np.ones((3, 2)), np.ones(2)])
        with np.errstate(all="ignore"):
            results = ours(*reference.arguments), reference.results
        assert difference(*results, reference, EXCUSES) is None
