"""Each remedy that `explain` offers, when applied, makes the rule fire."""

import ast
from pathlib import Path

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pytensor_fastpath as fastpath
from tests.helpers import MODES, compiled, our_ops

LABELS = np.arange(1000) % 100
DUMMIES = np.eye(100)[LABELS]
w, mask, a = pt.dvector(), pt.matrix(dtype="bool"), pt.lvector()
X, Y, unsigned = pt.dmatrix(), pt.dmatrix(), pt.vector(dtype="uint64")
ONE_HOT, GAPS = pt.eye(100)[a], X[:, None] - X
t, TIMES, LAGS = pt.vector(shape=(300,)), np.arange(300.0) * 7 % 300, np.arange(300)
DECAY, DELAY = pt.exp(-w[0] * (t[:, None] - t)), 1 / (w[0] + (LAGS[:, None] - LAGS) ** 2)
COVARIANCES = pt.tensor(shape=(2, 20, 20))


def at_risk(times):
    return ((times - 40 < times[:, None]) & (times[:, None] <= times)) @ t


def batched_sum(sets):
    return pt.exp(-((sets[:, :, None] - sets[:, None]) ** 2).sum(-1)).sum(2)


def factor_gradient(covariance):
    return pt.grad(pt.sin(pt.linalg.cholesky(covariance)).sum(), covariance)


def log_determinant(kernels):
    lags = abs(LAGS[:, None] - LAGS)
    covariance = sum(pt.exp(-lags * w[k] ** 2) for k in range(kernels)) + np.eye(len(LAGS))
    return pt.log(pt.linalg.cholesky(covariance).diagonal()).sum()


# By the remedy's first words: the backend, the graph that gets it, and those that follow it.
REMEDIES = {
    "subtract each column's": ("numba", (1e9 + DUMMIES) @ w, [DUMMIES @ w + 1e9 * w.sum()]),
    "make it a plain array": ("numba", pytensor.shared(DUMMIES) @ w, [DUMMIES @ w]),
    "if they are at most": ("numba", mask @ X, [mask @ pt.specify_shape(X, (None, 4))]),
    "fix them with": (
        "numba",
        pt.concatenate([ONE_HOT, X, Y], 1) @ w,
        [
            pt.concatenate([ONE_HOT, pt.specify_shape(X, (None, 2)), Y], 1) @ w,
            ONE_HOT @ w[:100] + X @ w[100:102] + Y @ w[102:],
        ],
    ),
    "cast both": (
        "numba",
        pt.eq(a[:, None], unsigned) @ w,
        [pt.eq(a[:, None], unsigned.astype("int64")) @ w],
    ),
    "cast to int64": (
        "numba",
        a.astype("int8").cumsum(),
        [a.astype("int8").astype("int64").cumsum()],
    ),
    "sum over the features": (
        "numba",
        (GAPS**2)[a].sum(-1),
        [(GAPS**2).sum(-1)[a], ((X[a][:, None] - X) ** 2).sum(-1)],
    ),
    "give the points": (
        "numba",
        batched_sum(pt.dtensor3()),
        [batched_sum(pt.tensor(shape=(3, 50, 4)))],
    ),
    "mask it by": ("numba", pt.tril(DECAY) @ t, [pt.where(t[:, None] > t, DECAY, 0) @ t]),
    "make the times": ("numba", at_risk(t), [at_risk(TIMES)]),
    "declare the operand's": ("numba", DELAY @ X, [DELAY @ pt.specify_shape(X, (None, 2))]),
    "factorise each": ("numba", factor_gradient(COVARIANCES), [factor_gradient(COVARIANCES[0])]),
    "add up fewer": ("numba", log_determinant(10), [log_determinant(2)]),
}


@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_remedy_works(remedy):
    backend, before, afters = REMEDIES[remedy]
    [remark, *_] = fastpath.explain(before, MODES[backend]).declined
    assert remark.remedy.startswith(remedy)
    for after in afters:
        assert remark.family in [r.family for r in fastpath.explain(after, MODES[backend]).fired]


@pytest.mark.parametrize("backend", ["jax"])
def test_the_remedy_for_pairs_on_jax(backend):
    [remark] = fastpath.explain(list(pt.eq(a[:, None], a).nonzero()), MODES[backend]).declined
    assert remark.remedy.startswith("call fastpath.equal_pairs")
    fn = compiled([a], fastpath.equal_pairs(a, a, size=2), backend)
    assert our_ops(fn) and np.array(fn([5, 7])).tolist() == [[0, 1], [0, 1]]


def test_no_remedy_is_offered_that_would_not_help():
    small = np.eye(20)[LABELS[:60] % 20]
    for matrix in (1e9 + small, pytensor.shared(small)):
        assert not any(remark.remedy for remark in fastpath.explain(matrix @ w, MODES["numba"]))


def test_every_remedy_is_tried_here():
    sources = Path(fastpath.__file__).parent.rglob("*.py")
    calls = (x for path in sources for x in ast.walk(ast.parse(path.read_text())))
    refusals = (x for x in calls if isinstance(x, ast.Call) and ast.unparse(x.func) == "Declined")
    given = (x.args[1] for x in refusals if x.args[1:])
    given = (x.body if isinstance(x, ast.IfExp) else x for x in given)
    starts = (x.values[0] if isinstance(x, ast.JoinedStr) else x for x in given)
    remedies = [x.value for x in starts if isinstance(x, ast.Constant) and x.value]
    assert len(remedies) == len(REMEDIES) + 1
    assert all(text.startswith((*REMEDIES, "call fastpath.equal_pairs")) for text in remedies)
