"""Each kind of node in a kernel, and each reason to leave one to stock."""

from collections import Counter

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions import dist_math
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.raise_op import Assert
from pytensor.tensor.blas import Gemv
from pytensor.tensor.rewriting.basic import topo_constant_folding

from pytensor_fastpath.compiler.frontend import translation
from pytensor_fastpath.rewrites.cumulative.ops import CumprodGradient
from tests.fusion.common import check_fused, fused, kernels, left_to_stock, refusals
from tests.fuzz import campaign, programs, rare_programs
from tests.helpers import compiled, foreign_sort, like, with_gradient

ROWS = np.array([2, 0, -1, 2, 59])
MASK = np.arange(240).reshape(60, 4) % 3 == 0
FORMULAS = {
    "broadcast": lambda x: pt.exp(x) * x[0] - x[:, :1],
    "sum": lambda x: x.sum(0) * x.mean(),
    "maximum of negatives": lambda x: (-pt.exp(x)).max(1) + (-pt.exp(x)).max(),
    "softmax": lambda x: pt.special.softmax(x, axis=1) + pt.special.log_softmax(x, axis=0),
    "slices": lambda x: x[::-2, 1:] * x[1::2, :-1],
    "reshape": lambda x: pt.tanh(x.T.reshape((6, -1))),
    "gather": lambda x: x[ROWS] * x[ROWS, [0, 1, 2, 3, 0]][:, None],
    "one from each row": lambda x: x[np.arange(60), np.arange(60) % 4],
    "scatter": lambda x: x[ROWS].inc(x[:5] ** 2),
    "mask": lambda x: x[MASK[:, 0]].sum() * x[MASK].set(x[::-1][MASK] ** 2),
    "patch": lambda x: x[3:9, 1].set(x[0, 0]),
    "join": lambda x: pt.concatenate([x, pt.exp(x[:, :2])], axis=1),
    "thin product": lambda x: x @ x[0] + (x @ x[:4])[:, 1],
    "running sums": lambda x: pt.cumsum(x, axis=0) + pt.cumsum(x, axis=1),
    "diagonal": lambda x: pt.diagonal(x, 1),
}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_with_its_gradient(name, dtype, rng):
    x = like(value := rng.normal(size=(60, 4)).astype(dtype))
    outputs = with_gradient(FORMULAS[name](x), x)
    # On 2.38 a join's gradient picks its lengths by an index, until that is folded.
    outputs = rewrite_graph(outputs, include=(), custom_rewrite=topo_constant_folding)
    assert len(kernels(check_fused({x: value}, outputs, 1e-4 * (dtype == "float32")))) == 1


@pytest.mark.parametrize(
    ("fault", "seed"),
    [(programs.fault, n) for n in range(25)] + [(rare_programs.fault, n) for n in range(10)],
)
def test_random_programs_agree(fault, seed):
    with campaign.bounds_checks(campaign.checks_bounds(seed)), campaign.quietly():
        assert fault(seed, Counter()) is None


def test_an_inner_graph_outlasts_its_entry_in_the_cache(monkeypatch):
    def forgetting(*arguments, original=translation.translated):
        translation._bodies.clear()
        return original(*arguments)

    monkeypatch.setattr(translation, "translated", forgetting)
    x = pt.vector()
    check_fused({x: np.arange(3.0)}, [OpFromGraph([x], [pt.sin(x)])(x) + 1])


def test_any_layout_of_an_input(rng):
    x, wide = pt.matrix(shape=(60, 4)), rng.normal(size=(120, 8))
    for value in (wide[::-2, 1::2], np.asfortranarray(wide[:60, :4]), wide[:1, :4].repeat(60, 0)):
        check_fused({x: value}, [pt.exp(x).sum(0)])


@pytest.mark.parametrize("index", [[3, 0, 70], [-71], 70])
@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_a_constant_index_out_of_range_raises(index, backend):
    x = pt.vector(shape=(70,))
    labels = pt.constant(index)
    for out in (pt.exp(x[labels]).sum(), pt.exp(x)[labels].inc(x[0]) * 2):
        with pytest.raises(IndexError):
            compiled([x], out, backend)(np.ones(70))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_powers_with_integer_exponents(dtype):
    bases = np.array([0.0, -0.0, 0.6, -0.999, 1, -1, 2, -10, 1.001, np.inf, -np.inf, np.nan], dtype)
    exponents = np.array([0, 1, 2, 3, -1, -2, -7, 33, 400, 4095, 4096, -5001, 2**15 - 1], "int16")
    x, k = like(bases), like(exponents)
    [got] = fused([x, k], [x[:, None] ** k])(bases, exponents)
    with np.errstate(all="ignore"):
        expected = bases[:, None] ** exponents
    np.testing.assert_allclose(got, expected, 1e-12 if dtype == "float64" else 1e-6)
    assert (np.signbit(got) == np.signbit(expected))[:-1].all()


def test_a_discarded_branch_does_not_leak():
    x = like(value := np.tile([-1.0, 0, np.nan, np.inf, 2], 20))
    total = pt.where((x > 0) & (x < 5), pt.log(x) / x, 0).sum()
    assert fused([x], [total])(value) == pytest.approx([10 * np.log(2)])


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_a_bad_index_raises(index):
    x, rows, labels = pt.vector(shape=(5,)), pt.lvector(shape=(100,)), np.arange(100) % 10 - 5
    for out in (pt.exp(x[rows]).sum(), pt.exp(x[rows].inc(1))):
        fn = check_fused({x: np.arange(5.0), rows: labels}, [out])
        with pytest.raises(IndexError, match="out of bounds"):
            fn(np.arange(5.0), np.append(labels[1:], index))


def test_a_check_raises_its_own_error():
    x = pt.vector(shape=(100,))
    fn = fused([x], [Assert("not positive")(pt.log(x).sum(), pt.all(x > 0))])
    assert fn(np.ones(100)) == [0]
    with pytest.raises(AssertionError, match="not positive"):
        fn(np.append(np.ones(99), -1))


@pytest.mark.parametrize("last", [1, -1])
def test_a_check_of_all_rows_switches_the_gradient_too(last, rng):
    x = like(value := np.append(rng.random(99), last))
    cost = pt.switch(pt.all(x > 0), pt.sqr(x), -np.inf).sum()
    check_fused({x: value}, [cost, pt.grad(cost, x)])


@pytest.mark.parametrize("last", [9.0, -9.0, np.nan])
def test_a_small_factorisation_is_lapacks(last):
    a = like(value := np.array([[4, 1, 0], [1, 3, 1], [0, 1, last]]))
    factor = pt.linalg.cholesky(a)
    solved = pt.linalg.solve_triangular(factor, a, lower=True)
    got = fused([a], [factor, solved])(value)
    if last > 0:
        np.testing.assert_allclose(got, [lower := np.linalg.cholesky(value), lower.T], atol=1e-14)
    else:
        assert np.isnan(got[0][2, 2]) and np.isnan(got[1][2]).all()


x, square, count = pt.vector(shape=(70,)), pt.matrix(shape=(300, 300)), pt.lscalar()
REFUSED = {
    "by a mask": x[x > 0],
    "complex128": x * 1j,
    "Sort": foreign_sort(x),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_stays_stocks(reason):
    inputs = list(pytensor.graph.traversal.explicit_graph_inputs([REFUSED[reason]]))
    assert reason in refusals(inputs, [REFUSED[reason]])


def test_kernels_run_on_both_sides_of_a_stock_node(rng):
    out = pt.exp(foreign_sort(pt.tanh(x) * 2)).sum()
    assert len(kernels(check_fused({x: rng.normal(size=70)}, [out], stock=["SortOp"]))) == 2


def test_a_large_array_is_not_copied_for_a_view_or_a_small_change():
    for out in (square[1:].T, foreign_sort(square)[0].inc(1)):
        assert left_to_stock(fused([square], [out])) - {"SortOp"}


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_blas_ignores_what_it_scales_by_zero(beta, rng):
    a, y, scale = (
        like(value := rng.normal(size=(70, 3))),
        np.full(70, 1 / beta if beta else np.nan),
        pt.scalar(),
    )
    outputs = [Gemv(inplace=False)(x, 2.0, a, a[0], factor) for factor in (scale, beta)]
    expected = 2 * value @ value[0] + bool(beta)
    fn = fused([x, a, scale], outputs)
    assert not left_to_stock(fn)
    np.testing.assert_allclose(fn(y, value, beta), [expected, expected])


def test_a_kernel_takes_over_the_check_of_a_specified_shape():
    x = pt.vector()
    fn = check_fused({x: np.ones(3)}, [pt.exp(pt.specify_shape(x, 3)).sum()])
    with pytest.raises(AssertionError, match="shape"):
        fn(np.ones(2))


@pytest.mark.parametrize("width", [2, 3, 4, 7, 8, 11])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_rows_of_any_width_are_gathered_and_scattered(width, dtype, rng):
    a, labels = (
        like(value := rng.normal(size=(61, width)).astype(dtype)),
        rng.integers(61, size=203),
    )
    products = (a[labels] * a[labels[::-1]]).sum(1)
    check_fused({a: value}, [*with_gradient(products, a), a[labels].set(a[labels[::-1]])], 1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_gradient_of_a_running_product_with_zeros(axis, rng):
    a = like(value := rng.normal(size=(60, 20)).round(1))
    check_fused({a: value}, [CumprodGradient(axis)(a, pt.cumprod(a, axis), pt.sin(a) + 1)])


def test_a_shape_that_is_read_early_keeps_its_array_late(rng):
    x = like(values := rng.normal(size=20))
    late = foreign_sort(foreign_sort(x * 2) + 1) * 3
    early = foreign_sort(x + late.shape[0].astype("float64") + late.shape.sum())
    check_fused({x: values}, [late + foreign_sort(early * 2)], stock=["SortOp"])


@pytest.mark.parametrize("size", [1, 1e-310, 1e308, 0, np.inf])
def test_columns_that_share_a_divisor(size, rng):
    divisors = size * rng.uniform(1, 1.5, (600, 1))
    values = rng.uniform(0, 1, (600, 5)) * (size if 0 < size < np.inf else 1)
    x, d = like(values), like(divisors)
    check_fused({x: values, d: divisors}, [(x / d).sum(0)])


def test_a_shared_divisor_is_exact_where_a_rounding_could_jump():
    x, d = like(values := np.full((600, 5), 49.0)), like(divisors := np.full((600, 1), 49.0))
    check_fused({x: values, d: divisors}, [(x / d).sum(0), pt.floor(x / d).sum(0)])


@pytest.mark.parametrize("place", [None, 0, 500, 1000])
def test_any_and_all_stop_once_they_know(place):
    x = like(flags := np.arange(1001) == place)
    check_fused({x: flags}, [x.any()])
    check_fused({x: flags}, [(~x).all()])


class FirstThree(pytensor.graph.Op):
    """It declares its operand's length for its result, as hand-written gradients often do."""

    def make_node(self, x):
        return pytensor.graph.Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0][:3].copy()


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_a_users_op_that_declares_the_wrong_length(backend):
    x = pt.dvector(shape=(5,))
    fn = compiled([x], [pt.exp(FirstThree()(x)).sum()], backend)
    assert kernels(fn)
    np.testing.assert_allclose(fn(np.arange(5.0)), [np.exp([0, 1, 2]).sum()])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_scaled_bessel_functions_of_pymc(dtype):
    values = np.array([-np.inf, -30, -0.5, 0, 1e-20, 2, 1e6, np.inf, np.nan], dtype)
    x = like(values)
    check_fused({x: values}, [dist_math.i0e(x), dist_math.i1e(x)])


def test_an_empty_array_is_reshaped_as_on_numba():
    x, rows = pt.matrix(), pt.lscalar()
    fn = compiled([x, rows], [pt.exp(x).reshape((rows, -1))], "numba")
    for shape, count, expected in (((2, 3), 3, (3, 2)), ((0, 3), 0, (0, 0)), ((0, 3), 2, (2, 0))):
        assert fn(np.ones(shape), count)[0].shape == expected
    with pytest.raises(ValueError, match="reshape"):
        fn(np.ones((2, 3)), 0)
    with pytest.raises(ValueError, match="reshape"):
        compiled([x, rows], [pt.exp(x).reshape((rows, -1)) + 1], "cvm")(np.ones((0, 3)), 0)
