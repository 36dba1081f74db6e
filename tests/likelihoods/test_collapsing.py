import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pytensor_fastpath.rewrites.likelihoods import groups
from tests.helpers import compiled, like
from tests.likelihoods.common import N, checked, fired, longest_axis

_rng = np.random.default_rng(3)
GROUP, ANSWER = _rng.integers(-2, 3, size=N), _rng.integers(3, size=N)
X = _rng.integers(3, size=(N, 2)) / 2
A, B, W = _rng.normal(size=5), _rng.normal(size=2), _rng.normal(size=(5, 3))


def eta(a, b):
    return a[GROUP] + X @ b


def ordered(a, b, w):
    below = pt.sigmoid(w[0].cumsum()[:2] - eta(a, b)[:, None])
    padded = pt.concatenate([pt.zeros((N, 1)), below, pt.ones((N, 1))], axis=1)
    return pt.sin(pt.take_along_axis(padded[:, 1:] - padded[:, :-1], ANSWER[:, None], 1)).sum()


SPELLINGS = {
    "logistic": lambda a, b, w: pt.switch(ANSWER, -pt.softplus(eta(a, b)), eta(a, b)).sum(),
    "mean": lambda a, b, w: pt.exp(a[GROUP] * X[:, 0] + b[0]).mean(),
    "inner product": lambda a, b, w: X[:, 1] @ pt.tanh(eta(a, b)),
    "rows last": lambda a, b, w: pt.cos(w[:, :2] @ X.T + w.T[0, GROUP]).sum(),
    "two indices": lambda a, b, w: pt.sin(w[GROUP, ANSWER] * X[:, 0]).sum(),
    "dummies": lambda a, b, w: pt.sin(np.eye(50)[GROUP] @ pt.tile(a, 10) + X @ b).sum(),
    "softmax": lambda a, b, w: pt.special.log_softmax(w[GROUP] * X[:, :1], axis=1)[
        np.arange(N), ANSWER
    ].sum(),
    "mixture": lambda a, b, w: pt.logsumexp(w[0] * eta(a, b)[:, None], axis=1).sum(),
    "two parts": lambda a, b, w: pt.logaddexp(eta(a, b), w[0, ANSWER]).sum(),
    "ordered": ordered,
    "checked": lambda a, b, w: pt.switch(pt.all(eta(a, b) < 9), pt.exp(eta(a, b)), -np.inf).sum(),
    "asserted": lambda a, b, w: pytensor.raise_op.Assert()(pt.exp(eta(a, b)), b[0] < 9).sum(),
    "normalised": lambda a, b, w: pt.sin(eta(a, b) / pt.exp(eta(a, b)).sum()).sum(),
    "scattered": lambda a, b, w: pt.sin(a[ANSWER].inc(pt.tanh(eta(a, b)) / 99)).sum(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_identical_rows_are_counted(spelling):
    fn = checked(SPELLINGS[spelling], A, B, W)
    assert longest_axis(fn) < N / 4


def test_on_each_backend(backend):
    def formula(*parameters):
        return SPELLINGS["logistic"](*parameters) + ordered(*parameters)

    fn = checked(formula, A, B, W, backend=backend)
    assert fired(fn) == {"collapse_rows"} and longest_axis(fn) < N / 4


def test_float32_stays_float32():
    x = X[:, 0].astype("float32")
    fn = checked(lambda a: pt.exp(a[GROUP] * x).sum(), A.astype("float32"), rtol=1e-4)
    assert fired(fn) == {"collapse_rows"}


def test_a_row_that_is_needed_stays_whole():
    def formula(a, b):
        return pt.gammaln(pt.exp(pt.sin(eta(a, b)))).sum(), eta(a, b)

    assert "collapse_rows" in fired(checked(formula, A, B))


DECLINED = {
    "distinct rows": lambda a, b: pt.sin(a[GROUP] + np.arange(N) * b[0]).sum(),
    "few rows": lambda a, b: pt.sin(a[GROUP[:100]]).sum(),
    "a parameter for each row": lambda a, b: pt.sin(a[GROUP] * pt.tile(b, N // 2)).sum(),
    "rows in order": lambda a, b: pt.sin(eta(a, b).cumsum()).sum(),
    "neighbouring rows": lambda a, b: pt.sin(pt.diff(eta(a, b))).sum(),
    "a softmax over the rows": lambda a, b: pt.sin(pt.special.softmax(eta(a, b), axis=0)).sum(),
    "a product": lambda a, b: pt.prod(1 + eta(a, b) / N),
    "an integer sum": lambda a, b: (eta(a, b) > 0).sum(),
    "rows that are set": lambda a, b: a[ANSWER].set(eta(a, b)).sum(),
    "all rows needed": lambda a, b: (pt.sin(eta(a, b)).sum(), pt.sin(eta(a, b))),
    "mutable data": lambda a, b: pt.sin(a[pytensor.shared(GROUP, shape=(N,))]).sum(),
}


@pytest.mark.parametrize("case", DECLINED)
def test_declines(case):
    assert fired(checked(DECLINED[case], A, B, gradient=False)) <= {"tabulate_terms"}


def test_an_unused_group_and_a_discarded_branch_add_no_nan():
    def formula(a):
        return pt.switch(ANSWER > 0, pt.log(a[ANSWER]), 0).sum()

    fn = checked(formula, [-1, 2, 3, np.nan], gradient=False)
    assert fired(fn) and np.isfinite(fn([-1, 2, 3, np.nan])).all()
    assert fn([1, 0, 1, 1]) == [-np.inf]  # a row that pads the others has no weight of zero


def test_one_failing_row_fails_the_check():
    x = np.r_[np.ones(N - 1), -1]
    s = pt.dscalar()
    fn = compiled([s], pt.switch(pt.all(s * x > -2), pt.exp(s * x), -np.inf).sum())
    assert fired(fn) and np.isfinite(fn(1)) and fn(3) == -np.inf


def test_a_bad_index_still_raises():
    a = like(A, static=False)
    fn = compiled([a], pt.sin(a[np.r_[ANSWER, 5]]).sum())
    assert fired(fn)
    with pytest.raises(IndexError):
        fn(A)


def test_rows_are_compared_bit_for_bit(monkeypatch):
    column = np.tile([0.0, -0.0, np.nan, 1.0, 1 + 2e-16], 100)[:, None]
    assert groups.identical_rows([column], 500).counts.tolist() == [100] * 5
    monkeypatch.setattr(groups, "_hashes", lambda tables, rows: np.zeros(len(column[rows])))
    assert groups.identical_rows([column], 500) is None
