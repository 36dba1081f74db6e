import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.scalar import GammaLn, Psi

from tests.likelihoods.common import N, checked, fired

_rng = np.random.default_rng(5)
X, COUNT, GROUP = _rng.normal(size=N), _rng.poisson(4, size=N), _rng.integers(5, size=N)
A = 1 + _rng.random(6)


def counts(a):
    return (pt.gammaln(COUNT + a[0]) - pt.gammaln(COUNT + 1) - pt.exp(a[1] * X)).sum()


def shapes(a):
    return (a[GROUP] * pt.sin(a[0] * X) - pt.gammaln(a[GROUP])).sum()


@pytest.mark.parametrize("formula", [counts, shapes])
def test_special_functions_leave_the_rows(formula):
    fn = checked(formula, A)
    nodes = fn.maker.fgraph.apply_nodes
    special = [n for n in nodes if isinstance(getattr(n.op, "scalar_op", None), GammaLn | Psi)]
    assert len(special) == 2 and all(n.outputs[0].type.shape[0] < N / 8 for n in special)


def test_on_each_backend(backend):
    assert fired(checked(lambda a: counts(a) + shapes(a), A, backend=backend)) == {"tabulate_terms"}


def test_a_pointwise_result_stays_whole():
    fn = checked(lambda a: pt.gammaln(COUNT + a[0])[None] * X, A, gradient=False)
    assert fired(fn) == {"tabulate_terms"}


def test_an_unused_group_adds_no_nan():
    a = np.r_[A[:5], np.nan]
    fn = checked(shapes, a)
    assert fired(fn) and all(np.isfinite(x).all() for x in fn(a))


def test_stock_stabilises_first():
    fn = checked(lambda a: pt.exp(a[GROUP]) * pt.exp(X - a[0]), A, gradient=False)
    assert np.isfinite(fn(A + 1000)).all()


@pytest.mark.parametrize("values", [2**16, 2**18])
def test_a_table_must_fit_the_cache(values):
    repeated = np.arange(4 * values) % values
    fn = checked(lambda a: pt.gammaln(repeated + a[0]), A, gradient=False)
    assert bool(fired(fn)) == (values == 2**16)


DECLINED = {
    "distinct values": lambda a: pt.gammaln(X**2 + a[0]),
    "few rows": lambda a: pt.gammaln(COUNT[:100] + a[0]),
    "cheaper than a look-up": lambda a: (COUNT + a[0]) * X,
    "a parameter for each row": lambda a: pt.gammaln(COUNT + pt.tile(a, N // 6)),
}


@pytest.mark.parametrize("case", DECLINED)
def test_declines(case):
    assert not fired(checked(DECLINED[case], A, gradient=False))
