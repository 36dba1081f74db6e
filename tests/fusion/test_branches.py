"""`ifelse` runs in a kernel, and only the side that is taken runs."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import graph_replace
from pytensor.raise_op import Assert

from pytensor_fastpath.rewrites.fusion.regions import Partition
from tests.fusion.common import check_fused, fused, kernels
from tests.helpers import MODES
from tests.link.test_foreign_nodes import Numpy, Shaped

ifelse = pytensor.ifelse
c, d, i, x = pt.dscalar("c"), pt.dscalar("d"), pt.lscalar("i"), pt.dvector("x")


def summed(step):
    return pytensor.scan(step, [x], [c], return_updates=False)


CASES = {
    "formulas": lambda: ifelse(c > 0, pt.exp(x), x * x.sum()),
    "a float condition": lambda: ifelse(c * d, x.max(), x.min()),
    "two results": lambda: pt.add(*ifelse(c > 0, [x, x.sum()], [-x, d])),
    "both sides read it": lambda: ifelse(c > 0, (y := x[i]) + 1, y - 1),
    "nested": lambda: ifelse(c > 0, ifelse(d > 0, (y := pt.sin(x)), x), ifelse(d > 0, -x, y * 2)),
    "in turn": lambda: ifelse(ifelse(c > 0, x.sum(), d) > 0, x.cumsum(), x[::-1]),
    "a gradient": lambda: pt.grad(ifelse(c > 0, pt.exp(x).sum(), (x**2).sum()) ** 2, x),
    "in a scan": lambda: summed(lambda t, s: ifelse(t > d, s + pt.exp(t), s * x[i])),
    "its gradient": lambda: pt.grad(summed(lambda t, s: ifelse(t > d, s + t, s * t)).sum(), x),
    "around a scan": lambda: ifelse(d > 0, summed(lambda t, s: s / 2 + t), x),
    "a product": lambda: ifelse(c > 0, (pt.outer(x, x) @ pt.outer(x, x)).sum(0), x),
}


@pytest.mark.parametrize("length", [3, 60])
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_stock(name, length, rng):
    values = {c: 1.5, d: -0.5, i: 1, x: rng.normal(size=length)}
    fn = check_fused(values, [output := CASES[name]()])
    for pair in ((0, 1), (1, 1), (-1, -1), (np.nan, 0)):
        arguments = values | dict(zip((c, d), pair, strict=True))
        expected = output.eval(arguments, on_unused_input="ignore", mode=MODES["python"])
        np.testing.assert_allclose(fn(*arguments.values())[0], expected, 1e-10)


def test_in_a_batch():
    chosen = pt.vectorize(lambda t: ifelse(t > 0, t, c), "()->()")(x)
    np.testing.assert_array_equal(fused([c, x], [chosen])(9, [1, -1, 2]), [[1, 9, 2]])


FAILING = {
    "an index": (lambda: x[i], IndexError),
    "an array of indices": (lambda: x[pt.stack([i, i])].sum(), IndexError),
    "a check": (lambda: Assert()(x.sum(), i < 0), AssertionError),
    "a check of shapes": (lambda: Assert()(x.sum(), x.shape[0] > 9), AssertionError),
    "shapes that do not fit": (lambda: (x[1:] + x).sum(), ValueError),
    "a foreign node": (lambda: Shaped(lambda x: [][0])(x).sum(), IndexError),
}


@pytest.mark.parametrize(
    ("mode", "is_in_scan"), [("cvm", False), ("numba", False), ("numba", True)]
)
@pytest.mark.parametrize("name", FAILING)
def test_the_other_side_does_not_run(name, is_in_scan, mode):
    build, error = FAILING[name]
    if name == "a foreign node" and mode == "numba" and not is_in_scan:
        pytest.skip("outside a scan, a foreign node runs for either side, as in stock's Numba")
    chosen = ifelse(c > 0, build(), c)
    if is_in_scan:
        steps = lambda t, x, i: graph_replace(chosen, {c: t})  # noqa: E731
        chosen = pytensor.scan(steps, [pt.stack([c, c])], None, [x, i], return_updates=False)[-1]
    fn = fused([c, i, x], [chosen]) if mode == "numba" else None
    fn = fn or pytensor.function([c, i, x], [chosen], mode=MODES[mode], on_unused_input="ignore")
    assert fn(-1, 7, np.ones(3)) == [-1]
    with pytest.raises(error):
        fn(1, 7, np.ones(3))


def test_a_foreign_node_is_not_probed_in_a_lazy_branch():
    output = summed(lambda t, s: ifelse(t > 0, Numpy(np.sort)(x * s).sum(), s))
    assert "it holds Numpy" in Partition(FunctionGraph([x, c], [output]), True).refusals.values()


def test_on_c_two_branches_share_only_what_cannot_fail():
    def is_fused(shared):
        outputs = [ifelse(c > 0, shared, c), ifelse(d > 0, shared, d)]
        partition = Partition(FunctionGraph([c, d, i, x], outputs), is_lazy=True)
        return len(partition.members) == len(partition.order)

    assert is_fused(x.sum()) and not is_fused(x[i])


def test_a_side_stays_with_its_ifelse_behind_a_foreign_node():
    output = ifelse(Numpy(np.sum, 0)(x * 2) > 0, x[i] * 2, c)
    fn = fused([c, i, x], [output])
    assert len(kernels(fn)) == 2 and fn(5, 7, -np.ones(3)) == [5]
