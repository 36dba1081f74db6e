import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.sampling.jax import get_jaxified_graph
from pytensor.compile.mode import Mode
from pytensor.ifelse import ifelse
from pytensor.raise_op import Assert
from pytensor.scan.op import Scan
from pytensor.scan.utils import until
from pytensor.scan.views import reduce
from scipy.special import erfcx
from threadpoolctl import threadpool_limits

import pytensor_fastpath as fastpath
from tests.helpers import (
    MODES,
    assert_same,
    check,
    compiled,
    fused_nodes,
    largest_array,
    like,
    nodes,
    our_ops,
    with_gradient,
)


def scan(*arguments, **options):
    return pytensor.scan(*arguments, **options, return_updates=False)


def scans(fn):
    return [node for node in nodes(fn.maker.fgraph) if isinstance(node.op, Scan)]


def data(rng, static=True, n=7):
    arrays = rng.normal(size=(n, 3)), rng.normal(size=n), rng.normal(size=3)
    return {like(x, static): x for x in arrays}


def two_outputs(X, y, w):
    first, second = scan(lambda x, t: (x * w * t, pt.exp(x @ w)), [X, y])
    return first.sum(0) * second.mean() + second[:3]


SPELLINGS = {
    "sum": lambda X, y, w: scan(
        lambda x, t, w: t * pt.softplus(x @ w), [X, y], non_sequences=[w]
    ).sum(0),
    "mean": lambda X, y, w: scan(lambda x, t: pt.outer(pt.tanh(x * w), x) * t, [X, y]).mean(0),
    "all axes": lambda X, y, w: scan(lambda x, t: pt.sin(x * w + t), [X, y]).sum(),
    "map": lambda X, y, w: pytensor.map(
        lambda x, t: (x * w).max() + t, [X, y], return_updates=False
    ),
    "two outputs": two_outputs,
    "total": lambda X, y, w: scan(lambda x, t, s: s + pt.sin(x * w) * t, [X, y], [w**2])[-1],
    "falling total": lambda X, y, w: scan(lambda x, t, s: s - x @ w + t, [X, y], [pt.zeros(())])[
        -1
    ],
    "reduce": lambda X, y, w: reduce(
        lambda x, t, s: pt.exp(x @ w) * t + s, [X, y], pt.zeros(()), return_updates=False
    ),
    "backwards": lambda X, y, w: scan(lambda x, t: x * w * t, [X, y], go_backwards=True),
    "n_steps": lambda X, y, w: scan(
        lambda x, t: x * w * t, [X, y], n_steps=4, go_backwards=True
    ).sum(0),
    "part of the last": lambda X, y, w: scan(lambda x, t, s: s + x * t, [X, y], [w])[-1, 0],
    "then by row": lambda X, y, w: (scan(lambda x, t: pt.exp(x * t), [X, y]) * w).max(1).sum(),
    "shortest": lambda X, y, w: scan(lambda x, t: x * w * t, [X, y[:5]]).sum(0),
    "by index": lambda X, y, w: scan(
        lambda i: X[i] @ w * y[i] + X[i, 1], [pt.arange(X.shape[0])]
    ).sum(),
    "invariant": lambda X, y, w: scan(lambda x: w * X.sum() * y.sum(), [X]).sum(0),
    "shapes": lambda X, y, w: scan(
        lambda x, t: pt.concatenate([x * w, [t]]).reshape((2, -1)).mean(1), [X, y]
    ).sum(0),
    "solve": lambda X, y, w: scan(
        lambda x, t: pt.linalg.solve(pt.eye(3) + pt.outer(x, x), w) * t, [X, y]
    ).sum(0),
    "logp": lambda X, y, w: scan(
        lambda x, t: pm.logp(pm.Normal.dist(x @ w, pt.exp(w[0])), t), [X, y]
    ).sum(),
}


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_scan_is_left_in_value_or_gradient(spelling, static, rng):
    values = data(rng, static)
    assert not scans(check(values, with_gradient(SPELLINGS[spelling](*values), *values)))


def test_a_running_total_whose_steps_are_used_is_a_cumsum(rng):
    values = data(rng)
    X, _, w = values
    assert not scans(check(values, [scan(lambda x, s: s + x * w, [X], [w])]))


@pytest.mark.parametrize("static", [True, False])
def test_large_steps_go_in_chunks(static, any_backend, rng):
    points, scales = rng.normal(size=(1500, 30)), rng.normal(size=30)
    X, w = like(points, static), like(scales, static)
    squares, peaks = scan(lambda x: (pt.tanh(pt.outer(x, x * w)), pt.outer(x, w).max(1).sum()), [X])
    fn = compiled([X, w], [squares.sum(0), peaks], any_backend)
    assert "Chunked" in our_ops(fn)
    products = points[:, :, None] * (points * scales)[:, None]
    assert_same(
        fn(points, scales), [np.tanh(products).sum(0), (points[:, :, None] * scales).max(2).sum(1)]
    )


def test_gradients_store_no_steps(backend, rng):
    points, scales = rng.normal(size=(1500, 30)), rng.normal(size=30)
    X, w = like(points), like(scales)
    total = (0.5 * scan(lambda x: pt.tanh(pt.outer(x, x * w)), [X])).sum(1).sum()
    fn = compiled([X, w], [total, pt.grad(total, w)], backend)
    assert largest_array(fn) <= points.size
    products = points[:, :, None] * points[:, None]
    steps = np.tanh(products * scales)
    assert_same(fn(points, scales), [steps.sum() / 2, ((1 - steps**2) * products).sum((0, 1)) / 2])


LOOKUPS = {
    "row": lambda u, s, g: u[g].sum(0),
    "column": lambda u, s, g: u[:3, g, 1],
    "two labels": lambda u, s, g: u[g, -g],
    "labels apart": lambda u, s, g: u[g, :2, g % 3],
    "in turn": lambda u, s, g: u[g][1],
    "several": lambda u, s, g: u[pt.stack([g, 2, g]), 1].sum(0),
    "twice": lambda u, s, g: u[g, 0] * u[-g, 1],
    "the same entry": lambda u, s, g: u[3, 1] * g,
    "scaled": lambda u, s, g: (pt.exp(u) * s).T[:, 1, g],
}


def lookups(rng, name):
    table, labels = rng.normal(size=(40, 41, 3)), rng.integers(-39, 40, size=50)
    values = {like(x): x for x in (table, rng.normal(size=()), labels)}
    u, s, groups = values
    steps = scan(
        lambda g, u, s: pt.sin(LOOKUPS[name](u, s, g)).sum(), [groups], non_sequences=[u, s]
    )
    total = steps.sum() * s
    return values, [total, *pt.grad(total, [u, s])]


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_gradient_of_a_lookup_makes_no_table_for_each_step(name, rng):
    fn = check(*lookups(rng, name))
    assert not scans(fn)
    assert "Chunked" not in our_ops(fn)
    assert largest_array(fn) <= 50 * 41 * 3


@pytest.mark.parametrize("name", ["row", "labels apart"])
def test_lookups_on_each_backend(name, backend, rng):
    check(*lookups(rng, name), backend)


@pytest.mark.slow("numba")
def test_large_lookups_are_not_copied(raising_backend, rng):
    k, R, T = pt.lvector(), pt.dmatrix(), pt.dtensor3()
    steps = scan(lambda k, r: T[k] @ r, [k, R])
    fn = compiled([k, R, T], [steps.sum(0), steps.max(1)], raising_backend)
    assert "Stepwise" in our_ops(fn)
    for count, size in ((5, 3), (5, 70), (1, 70), (0, 70)):
        values = rng.integers(4, size=count), rng.random((count, size)), rng.random((4, size, size))
        products = np.einsum("sij,sj->si", values[2][values[0]], values[1])
        assert_same(fn(*values), [products.sum(0), products.max(1)])


def test_declines_lookups_known_to_be_large():
    T = pt.tensor3(shape=(4, 70, 70))
    total = scan(lambda k, r: T[k] @ r, [pt.lvector(), pt.dmatrix()])
    assert "picks a large array" in fastpath.explain(total)[0].message


def test_a_lookup_takes_any_number_of_steps(rng):
    u, groups, table = pt.dmatrix(), pt.lvector(), rng.normal(size=(4, 3))
    total = scan(lambda g, u: (u[g] ** 2).sum(), [groups], non_sequences=[u]).sum()
    fn = compiled([u, groups], [pt.grad(total, u)])
    for labels in (np.arange(0), np.array([2]), np.array([2, 0, 2])):
        assert_same(fn(table, labels), [2 * table * np.bincount(labels, minlength=4)[:, None]])


@pytest.mark.slow("numba")
def test_a_step_may_slice_its_own_row_beside_a_label(any_backend, rng):
    values = {like(x): x for x in (rng.normal(size=(7, 3, 4, 5)), rng.integers(-3, 3, size=7))}
    X, labels = values
    steps = scan(lambda x, g: x[g, 1:3, g] @ x[:2, pt.stack([g, 1, g]), 0], [X, labels])
    assert not scans(check(values, with_gradient(steps, X), any_backend))


def test_a_step_that_writes_out_of_bounds_raises():
    labels = pt.lvector()
    counts = scan(lambda g: pt.zeros(3)[g].inc(1.0), [labels]).sum(0)
    fn = compiled([labels], counts, "numba")
    assert_same([fn([2, -1, 0])], [np.array([1.0, 0, 2])])
    with pytest.raises(IndexError):
        fn([3])


def test_jax_stores_no_steps_in_reverse_mode():
    X, w = pt.matrix(shape=(20_000, 50)), pt.vector(shape=(50,))
    fn = get_jaxified_graph([X, w], [scan(lambda x: pt.sin(pt.outer(x, w).cumsum(1)), [X]).sum()])
    gradient = jax.jit(jax.grad(lambda w, X: fn(X, w)[0])).lower(np.ones(50), np.ones((20_000, 50)))
    assert gradient.compile().memory_analysis().temp_size_in_bytes < 20_000 * 2500


def test_no_steps_sum_to_zeros_of_the_steps_shape(any_backend):
    X = pt.dmatrix()
    fn = compiled([X], scan(lambda x: pt.exp(pt.outer(x, x)), [X]).sum(0), any_backend)
    assert_same([fn(np.ones((0, 3)))], [np.zeros((3, 3))])


def test_too_many_steps_and_bad_indices_still_raise(raising_backend):
    x, n = pt.dvector(), pt.lscalar()
    with pytest.raises((ValueError, AssertionError)):
        compiled([x, n], scan(pt.exp, [x], n_steps=n).sum(), raising_backend)(np.ones(3), 4)
    with pytest.raises(IndexError):
        compiled([x, n], scan(lambda i: x[i], [pt.arange(n)]).sum(), raising_backend)(np.ones(3), 4)


@pytest.mark.parametrize("dtype", ["int8", "bool", "float32"])
def test_sums_keep_their_dtype(dtype):
    value = np.full((300, 2), 100).astype(dtype)
    X = like(value)
    total = scan(lambda x, s: s + x, [X], [pt.zeros(2, dtype)])[-1]
    check({X: value}, [scan(lambda x: x * x, [X]).sum(0), total])


DECLINED = {
    "may stop early": lambda y: scan(lambda t: (t, until(t > 0)), [y]).sum(),
    "several earlier steps": lambda y: scan(
        lambda t, a, b: a + b + t, [y], [{"initial": y[:2], "taps": [-2, -1]}]
    )[-1],
    "depends on the one before": lambda y: scan(lambda t, s: 0.5 * s + t, [y], [y[0]])[-1],
    "other than by adding": lambda y: scan(lambda t, s: s + t * s, [y], [y[0]])[-1],
    "only some of the steps": lambda y: scan(lambda r: r.cumsum(), [pt.outer(y, y)])[1],
    "only some": lambda y: scan(lambda t, s: s + t * y, [y], [y])[-2:],
    "truncated": lambda y: pt.grad(
        scan(lambda t: pt.sin(t * y), [y], truncate_gradient=2)[-1].sum(), y
    ),
    "must not run": lambda y: scan(lambda t: ifelse(t > 0, t, -t), [y]).sum(),
    "shape differs": lambda y: scan(lambda i: y[:i].sum(), [pt.arange(7)]).sum(),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_declines(reason, rng):
    values = data(rng)
    out = DECLINED[reason](list(values)[1])
    assert scans(check(values, [out]))
    assert any(reason in remark.message for remark in fastpath.explain(out))


@pytest.mark.filterwarnings("ignore:The `mode` argument")
def test_a_scan_keeps_a_mode_of_its_own():
    x, base = pt.dvector(), Mode("py", "fast_run")

    def total(mode):
        return scan(lambda t: Assert()(t, t > 0) * 2, [x], mode=mode).sum()

    assert compiled([x], total(base.including("local_remove_all_assert")))([1.0, -4]) == -6
    assert "a mode of its own" in fastpath.explain(total(base.excluding("fastpath")))[0].message
    assert not scans(compiled([x], total(base)))


def test_a_branch_that_is_not_taken_does_not_run():
    i, x = pt.lvector(), pt.dvector()
    total = scan(lambda k: ifelse(k < x.shape[0], x[k], x[0] * 0), [i]).sum()
    assert compiled([i, x], total, "c")([0, 99, 1], [1.0, 2]) == 3


def test_draws_stay_the_same_and_are_not_stored(any_backend):
    def total_and_function():
        generator, means = pytensor.shared(np.random.default_rng(3)), pt.matrix(shape=(50, 4))

        def draw(mean, state):
            following, value = pt.random.normal(mean, rng=state).owner.outputs
            return value, following

        draws, last = scan(draw, [means], [None, generator])
        fn = pytensor.function(
            [means], draws.sum(0), updates={generator: last}, mode=MODES[any_backend]
        )
        return [np.array(fn(np.ones((50, 4)))) for _ in range(2)], fn

    with fastpath.disabled():
        expected, _ = total_and_function()
    got, fn = total_and_function()
    assert_same(got, expected)
    assert [n.op.info.n_nit_sot for n in fused_nodes(fn) if isinstance(n.op, Scan)] == [0]


@pytest.mark.parametrize("inner", ["all", "earlier"])
@pytest.mark.parametrize("backend", ["c", "numba"])
def test_lennard_jones_as_nested_scans(inner, backend, rng):
    points = rng.normal(size=(12, 3)) * 3
    x = like(points)

    def pair(a, b):
        r2 = ((a - b) ** 2).sum()
        return 4 * (r2**-6 - r2**-3)

    def row(i):
        if inner == "earlier":
            return scan(lambda b: pair(x[i], b), [x[:i]]).sum()
        return scan(lambda j: pt.switch(j < i, pair(x[i], x[j]), 0), [pt.arange(12)]).sum()

    fn = compiled([x], scan(row, [pt.arange(1, 12)]).sum(), backend)
    assert len(scans(fn)) == (inner == "earlier")
    np.testing.assert_allclose(
        fn(points), sum(pair(points[i], points[j]) for i in range(12) for j in range(i))
    )


def test_a_bad_parameter_spoils_only_its_own_step():
    scales = pt.dvector()
    steps = scan(lambda s: pm.logp(pm.Normal.dist(0, s), 0.0), [scales])
    got = pm.pytensorf.compile([scales], steps, mode=MODES["python"])([1, -1, 1.0])
    np.testing.assert_allclose(got, [-0.91893853, -np.inf, -0.91893853])
    with pytest.raises(pm.logprob.utils.ParameterValueError):
        compiled([scales], steps)([1, -1, 1.0])


def test_no_steps_of_a_reshape_or_a_recurrence(raising_backend):
    T, x = pt.dtensor3(), pt.dvector()
    errors = scan(lambda t, s: (s / 2 + t, (s - t) ** 2), [x], [pt.ones(()), None])[1]
    fn = compiled([T, x], [scan(lambda r: r.ravel(), [T]).sum(), errors.sum()], raising_backend)
    assert fn(np.ones((0, 3, 4)), np.ones(0)) == [0, 0]
    assert fn(np.ones((2, 3, 4)), np.zeros(2)) == [24, 1.25]


STEPS_ON_LENGTHS = {
    "roll": lambda r: pt.roll(r[0], 1) * r,
    "argmax": lambda r: r.ravel()[r.argmax()],
    "convolve": lambda r: pt.signal.convolve1d(r[0], r[1]),
    "determinant": lambda r: pt.linalg.slogdet(r)[1],
    "stack": lambda r: pt.stack([r[0, 0], 2.0]) ** 2,
}


@pytest.mark.parametrize("step", STEPS_ON_LENGTHS)
@pytest.mark.parametrize("backend", ["python", "jax"])
def test_steps_that_compute_with_lengths(step, backend, rng):
    value = rng.normal(size=(7, 3, 3))
    T = like(value)
    check({T: value}, with_gradient(scan(STEPS_ON_LENGTHS[step], [T]).sum(), T), backend)


def test_the_gradient_of_fewer_steps_than_rows(rng):
    values = {like(x, False): x for x in (rng.normal(size=(7, 3)), rng.normal(size=(3, 2)))}
    X, W = values
    check(values, with_gradient(scan(lambda r: r @ W, [X], n_steps=4).sum(0), X, W))


@pytest.mark.parametrize("backend", ["numba"])
def test_chunks_are_a_loop_of_the_kernel(backend, rng):
    X, w = pt.dmatrix(), pt.dvector()
    steps = pytensor.scan(lambda row: pt.tanh(row * w).max() * row, [X], return_updates=False)
    fn = compiled([X, w], [steps.sum(0), steps[:, 0]], backend)
    assert "Chunked" in our_ops(fn) and len(fn.maker.fgraph.apply_nodes) == 1
    chunk = 2**19 // 64
    for count in (0, 3, chunk, 3 * chunk, 2 * chunk + 77):
        rows, weights = rng.normal(size=(count, 64)), rng.normal(size=64)
        expected = np.tanh(rows * weights).max(1, keepdims=True) * rows
        with threadpool_limits(2, "fastpath"):
            assert_same(fn(rows, weights), [expected.sum(0), expected[:, 0]])


def test_fewer_steps_than_a_sequence_of_open_length_has_rows(any_backend):
    x = pt.dvector()
    doubled = pytensor.scan(lambda a: a * 2, [x], n_steps=5, return_updates=False)
    np.testing.assert_allclose(compiled([x], doubled.sum(), any_backend)(np.arange(7.0)), 20)


@pytest.mark.parametrize("ending", [lambda s: s * 3, lambda s: s / 0.4])
def test_the_gradient_of_log_erfc_of_a_result_stays_finite(ending):
    X = pt.tensor(shape=(3, 2))
    y = pytensor.scan(lambda row: ending(row.sum()), [X], return_updates=False)
    rows = np.array([[0.2, 0.3], [4, 5], [20, 30]])
    got = compiled([X], pt.grad(pt.log(pt.erfc(y)).sum(), y), "numba")(rows)
    slopes = -2 / np.sqrt(np.pi) / erfcx(ending(rows.sum(1)))
    np.testing.assert_allclose(got, slopes, rtol=1e-8)
