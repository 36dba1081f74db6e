import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.compiler.codegen.targets import host
from pytensor_fastpath.compiler.ir.printer import show
from pytensor_fastpath.rewrites.likelihoods import costs, sorting
from tests.helpers import check, compiled, like
from tests.likelihoods.common import as_sampled, checked, fired, longest_axis

N = 2003
_rng = np.random.default_rng(5)
_SHARES = 1 / np.arange(1, 41) ** 1.5  # from hundreds of rows to one, or none
GROUP = _rng.choice(40, N, p=_SHARES / _SHARES.sum())
ANSWER, X = _rng.integers(3, size=N), _rng.normal(size=(N, 2))
A, B, W = _rng.normal(size=40), _rng.normal(size=2), _rng.normal(size=(40, 3))


@pytest.fixture(autouse=True)
def few_rows_are_enough(monkeypatch):
    monkeypatch.setattr(costs, "MIN_SORTED_LOOKUPS", 1000)


def eta(a, b, group=GROUP):
    return a[group] + X @ b


SPELLINGS = {
    "logistic": lambda a, b, w: pt.switch(ANSWER, -pt.softplus(eta(a, b)), eta(a, b)).sum(),
    "slopes": lambda a, b, w: pt.cos((w[GROUP][:, :2] * X).sum(1) + a[GROUP]).mean(),
    "nested": lambda a, b, w: pt.tanh(eta(a, b) + w[GROUP // 7, 0]).sum(),
    "crossed": lambda a, b, w: X[:, 1] @ pt.tanh(eta(a, b) + w[0][ANSWER]),
    "negative": lambda a, b, w: pt.tanh(eta(a, b, GROUP - 20)).sum(),
    "two indices": lambda a, b, w: pt.tanh(w[GROUP // 4, ANSWER] * X[:, 0]).sum(),
    "rows last": lambda a, b, w: pt.tanh(w.T[:, GROUP] + w[:3, :2] @ X.T).sum(),
    "dummies": lambda a, b, w: pt.tanh(np.eye(40)[GROUP] @ a + X @ b).sum(),
    "softmax": lambda a, b, w: pt.special.log_softmax(w[GROUP] * X[:, :1], axis=1)[
        np.arange(N), ANSWER
    ].sum(),
    "largest": lambda a, b, w: eta(a, b).max() + pt.tanh(eta(a, b)).sum(),
    "normalised": lambda a, b, w: pt.sin(eta(a, b) / pt.exp(eta(a, b)).sum()).sum(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_rows_are_sorted(spelling):
    fn = checked(SPELLINGS[spelling], A, B, W, backend="numba")
    assert longest_axis(fn) > N


def test_a_sorted_factor_is_read_once_for_a_vector():
    fn = checked(lambda a, b: pt.tanh(eta(a, b)).sum(), A, B, backend="numba")
    [node] = fn.maker.fgraph.apply_nodes
    values = [A if x.type.shape == A.shape else B for x in node.inputs]
    text = show(node.op.program(node).kernel_for(values, host().machine))
    assert "run = " in text
    assert "pack(x" not in text


def test_each_row_weighs_one_in_whole_runs():
    codes = _rng.permutation(np.repeat(np.arange(20), np.arange(20)))
    order, weights = sorting._padded_order(sorting._Factor(codes, np.bincount(codes)))
    assert (np.bincount(order, weights) == 1).all()
    assert (np.ptp(codes[order].reshape(-1, 8), axis=1) == 0).all()
    assert weights.min() > 0


def test_an_infinite_term_stays_infinite():
    a, b = like(A), like(B)
    fn = compiled([a, b], [pt.exp(eta(a, b)).sum()], "numba")
    assert "sort_rows" in fired(fn)
    assert fn(np.full(40, 1000.0), B) == [np.inf]


def test_a_bad_label_raises():
    a, b = pt.vector(), like(B)
    fn = compiled([a, b], [pt.tanh(eta(a, b)).sum()], "numba")
    assert "sort_rows" in fired(fn)
    with pytest.raises(IndexError):
        fn(A[: GROUP.max()], B)


def by_row(a, b):
    terms = pt.softplus(eta(a, b))
    return terms.sum(), terms


DECLINED = {
    "terms by row": (by_row, A, B),
    "small groups": (lambda a, b: pt.tanh(eta(a, b, np.arange(N) % 1000)).sum(), A.repeat(25), B),
    "wide levels": (lambda w: pt.tanh(w[GROUP] * X[:, :1]).sum(), W.repeat(5, 1)),
    "float32": (lambda a: pt.tanh(a[GROUP] * X[:, 0].astype("f")).sum(), A.astype("f")),
    "in runs already": (lambda a: pt.tanh(a[GROUP[:250].repeat(8)] * X[3:, 0]).sum(), A),
    "few rows": (lambda a: pt.tanh(a[GROUP[:400]] * X[:400, 0]).sum(), A),
}


@pytest.mark.parametrize("case", DECLINED)
def test_rows_keep_their_order(case):
    assert "sort_rows" not in fired(checked(*DECLINED[case], backend="numba"))


def test_labels_that_may_change_are_not_sorted():
    group = pytensor.shared(GROUP, shape=(N,))
    fn = checked(lambda a, b: pt.tanh(eta(a, b, group)).sum(), A, B, backend="numba")
    assert "sort_rows" not in fired(fn)


def test_python_does_not_sort():
    assert "sort_rows" not in fired(checked(lambda a, b: pt.tanh(eta(a, b)).sum(), A, B))


def test_a_multilevel_model_agrees():
    with pm.Model() as model:
        mean = eta(pm.HalfNormal("spread") * pm.Normal("a", shape=40), pm.Normal("b", shape=2))
        pm.Laplace("y", mean, pm.HalfNormal("k", shape=40)[GROUP], observed=ANSWER)
    joined, outputs, start = as_sampled(model)
    assert "sort_rows" in fired(check({joined: start}, outputs, "numba"))
