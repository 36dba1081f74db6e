from fractions import Fraction

import numpy as np
import pytensor.tensor as pt
import pytest

from tests.helpers import compiled, like
from tests.likelihoods.common import N, checked, fired, longest_axis

_rng = np.random.default_rng(4)
X, Y, COUNT = _rng.normal(size=(N, 3)), _rng.normal(size=N), _rng.poisson(900, size=N)
# Groups of every size, down to a single row.
GROUP = np.minimum(_rng.geometric(0.4, size=N), 15) - 1
TREATED = _rng.integers(2, size=N)
A, B, S = _rng.normal(size=16), _rng.normal(size=3), 1.5


def normal(y, mean, sigma):
    return (-0.5 * ((y - mean) / sigma) ** 2 - pt.log(sigma)).sum()


def multivariate(a, b, s):
    lower = pt.tril(a[:9].reshape((3, 3))) + 3 * np.eye(3)
    return (pt.linalg.solve_triangular(lower, X - b, lower=True, b_ndim=1) ** 2).sum()


SPELLINGS = {
    "regression": lambda a, b, s: normal(Y, a[0] + X @ b, s),
    "by column": lambda a, b, s: normal(Y, b[0] * X[:, 0] + b[1] * X[:, 1] ** 2, s),
    "by a sum": lambda a, b, s: normal(Y, (X * b).sum(1), s),
    "an inner product": lambda a, b, s: (Y - X @ b) @ (Y - X @ b),
    "collinear": lambda a, b, s: normal(Y, np.c_[X, 2 * X, np.ones(N)] @ a[:7], s),
    "several outcomes": lambda a, b, s: normal(X, Y[:, None] * b, s),
    "varying intercepts": lambda a, b, s: normal(Y, a[GROUP] + X @ b, s),
    "varying slopes and scales": lambda a, b, s: normal(Y, a[GROUP] * X[:, 0], pt.exp(a)[GROUP]),
    "dummies": lambda a, b, s: normal(Y, np.eye(16)[GROUP] @ a, s),
    "an interaction": lambda a, b, s: normal(Y, b[0] * X[:, 0] * X[:, 1], s),
    "with a treatment": lambda a, b, s: normal(Y, (b[0] + b[1] * X[:, 0]) * TREATED, s),
    "integers": lambda a, b, s: normal(COUNT, X @ b, s),
    "Poisson": lambda a, b, s: (COUNT * a[GROUP] - pt.exp(a[GROUP]) - pt.gammaln(COUNT + 1)).sum(),
    "gamma": lambda a, b, s: ((s - 1) * np.log(Y**2) - b[0] * Y**2 - pt.gammaln(s)).sum(),
    "multivariate": multivariate,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_few_rows_stand_for_all(spelling):
    fn = checked(SPELLINGS[spelling], A, B, S)
    assert "sufficient_statistics" in fired(fn) and longest_axis(fn) < N / 8


def test_on_each_backend(backend):
    fn = checked(SPELLINGS["varying intercepts"], A, B, S, backend=backend)
    assert fired(fn) == {"sufficient_statistics"} and longest_axis(fn) < N / 8


DECLINED = {
    "cubic": lambda b, s: ((Y - X @ b) ** 2 * X[:, 0]).sum(),
    "heavy tails": lambda b, s: pt.log1p((Y - X @ b) ** 2).sum(),
    "a scale for each row": lambda b, s: normal(Y, X @ b, s + Y**2),
    "a switch on the residual": lambda b, s: pt.switch(X @ b > Y, X @ b - Y, 0).sum(),
    "the largest": lambda b, s: ((Y - X @ b) ** 2).max(),
    "infinite data": lambda b, s: normal(np.r_[np.inf, Y[1:]], X @ b, s),
    "means that overflow": lambda b, s: ((1e308 - 1e300 * Y**2) * (b[0] * 1e-300) - s).sum(),
    "float32": lambda b, s: ((Y.astype("float32") - s.astype("float32")) ** 2).sum(),
    "groups of two": lambda b, s: normal(Y, pt.tile(b, 200)[np.arange(N) // 2], s),
}


@pytest.mark.parametrize("case", DECLINED)
def test_declines(case):
    assert not fired(checked(DECLINED[case], B, S, gradient=False, rtol=1e-5))


def test_a_close_fit_far_from_the_origin_keeps_its_digits():
    """From `X'X` the sum of squares would have no correct digit."""
    x = 1e6 + X[:, 0]
    y = 3 * x - 5 + 1e-3 * Y
    b = like(np.zeros(2))
    total = ((y - b[0] - b[1] * x) ** 2).sum()
    fn = compiled([b], total)
    exact = sum((Fraction(v) + 5 - 3 * Fraction(u)) ** 2 for u, v in zip(x, y, strict=True))
    assert fired(fn) and fn([-5, 3]) == pytest.approx(float(exact), rel=1e-6)
