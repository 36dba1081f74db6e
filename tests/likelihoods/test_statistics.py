from fractions import Fraction

import numpy as np
import pytensor.tensor as pt
import pytest

from tests.helpers import assert_same, compiled, like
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
    "an ill-conditioned basis": lambda a, b, s: normal(
        Y, np.vander(np.linspace(0, 1, N), 16) @ a, s
    ),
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


_OUTLIER = np.r_[1e12, X[1:, 0]]
# A column, a response, and the intercept and slope that fit it.
CLOSE_FITS = {
    "a far response": (X[:, 0], 1e9 + 2 * X[:, 0] + Y, 1e9, 2),
    "a far column": (1e9 + X[:, 0], 2 * X[:, 0] + Y, -2e9, 2),
    "both far": (1e6 + X[:, 0], 4 * (1e6 + X[:, 0]) - 5 + 1e-3 * Y, -5, 4),
    "a good fit by a fairly far column": (5e4 + X[:, 0], 2 * X[:, 0] + 1e-4 * Y, -1e5, 2),
    "an outlier": (_OUTLIER, 2 * _OUTLIER + Y, 0, 2),
    "an outlier that hides the rest": (_OUTLIER**3, 2 * _OUTLIER**3 + Y, 0, 2),
    "almost no noise": (X[:, 0], 2 * X[:, 0] + 1e-10 * Y, 0, 2),
    "no noise": (X[:, 0], 2 * X[:, 0], 0, 2),
}


def exact_squares(x, y, intercept, slope):
    """The sum of squared residuals, and its derivatives by the intercept and by the slope."""
    x, y = (np.array([Fraction(entry) for entry in column]) for column in (x, y))
    residuals = y - Fraction(intercept) - slope * x
    return [float(v) for v in (residuals @ residuals, -2 * residuals.sum(), -2 * residuals @ x)]


@pytest.mark.parametrize("case", CLOSE_FITS)
def test_a_close_fit_keeps_its_digits(case):
    x, y, *at = CLOSE_FITS[case]
    b = like(np.zeros(2))
    total = ((y - (b[0] + b[1] * x)) ** 2).sum()
    value, gradient = compiled([b], [total, pt.grad(total, b)])(at)
    # The rounding of the fitted values is the formula's own.
    squares, *slopes = exact_squares(x, y - (at[0] + at[1] * x), 0, 0)
    np.testing.assert_allclose([value, *gradient], [squares, *slopes], rtol=1e-10)


def test_a_response_that_is_multiplied_keeps_its_digits():
    y, b = 2 * _OUTLIER + Y, like(np.zeros(2))
    got = compiled([b], ((b[0] * y - b[1] * _OUTLIER) ** 2).sum())([1, 2])
    assert got == pytest.approx(exact_squares(_OUTLIER, y, 0, 2)[0], rel=1e-12)


def test_a_linear_sum_far_from_the_origin_keeps_its_digits():
    y, a = 1e9 + Y, like(np.zeros(2))
    got = compiled([a], (y - a[TREATED]).sum())([1e9, 1e9])
    assert got == pytest.approx((y - 1e9).sum(), rel=1e-12)


def test_only_a_group_that_would_lose_digits_keeps_its_rows(backend):
    centres = np.where(np.arange(16) == 4, 1e9, A)
    y = centres[GROUP] + np.where(GROUP == 5, 1e-9, 1) * Y + 2 * (GROUP != 4) * X[:, 0]
    slopes = 2.0 * (np.arange(16) != 4)
    a, b = like(centres), like(slopes)
    squares = (y - (a[GROUP] + b[GROUP] * X[:, 0])) ** 2
    fn = compiled([a, b], pt.zeros(16)[GROUP].inc(squares), backend)
    expected = np.bincount(GROUP, (y - (centres[GROUP] + slopes[GROUP] * X[:, 0])) ** 2, 16)
    got = np.asarray(fn(centres, slopes))
    np.testing.assert_allclose(np.delete(got, 5), np.delete(expected, 5), rtol=1e-11)
    # A backend may round `a + b * x` otherwise than NumPy.
    np.testing.assert_allclose(got[5], expected[5], rtol=1e-6)
    assert "sufficient_statistics" in fired(fn)
    assert np.isin(GROUP, [4, 5]).sum() < longest_axis(fn) < N / 4


def test_statistics_just_short_of_the_limit_are_accurate():
    x, y = X[:, 0], 5e4 + 2 * X[:, 0] + Y
    b = like(np.zeros(2))
    total = ((y - b[0] - b[1] * x) ** 2).sum()
    fn = compiled([b], [total, pt.grad(total, b)])
    value, gradient = fn([5e4 + 0.25, 2])
    assert fired(fn)
    assert_same([np.r_[value, gradient]], [exact_squares(x, y, 5e4 + 0.25, 2)], rtol=1e-10)


def test_a_collinear_design_is_not_taken_for_the_response():
    design = pt.constant(np.c_[X, 2 * X, np.ones(N)])

    def value_and_gradient(a):
        residuals = Y - design @ a
        return (residuals**2).sum(), design.T @ residuals[:, None]

    assert longest_axis(checked(value_and_gradient, A[:7], gradient=False)) < 100
