"""The Ops themselves: kernels against dense NumPy, gradients, shapes and batching."""

import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import Rop, hessian
from pytensor.graph.replace import vectorize_graph

import pytensor_fastpath as fastpath
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.rewrites.products.ops import MaskDot, SparseDot
from tests.helpers import assert_same, compiled, our_ops, run_python

_rng = np.random.default_rng(0)
LABELS, WEIGHTS = _rng.integers(-1, 6, size=(23, 2)), _rng.normal(size=(23, 2))
MATRIX = ((LABELS[:, :, None] == np.arange(5)) * WEIGHTS[:, :, None]).sum(1)

# Each Op along an axis, with the dense matrix that it stands for.
MAPS = {
    "gather": (lambda x, axis: Gather(axis)(x, LABELS, 5, pt.constant(WEIGHTS)), MATRIX),
    "scatter": (lambda x, axis: ScatterAdd(axis)(x, LABELS, 5, pt.constant(WEIGHTS)), MATRIX.T),
    "sparse": (lambda x, axis: SparseDot(axis).apply(MATRIX, x), MATRIX),
    "mask": (lambda x, axis: MaskDot(axis)(x, pt.constant(MATRIX > 0)), 1.0 * (MATRIX > 0)),
}


@pytest.mark.parametrize("name", MAPS)
def test_kernels(name, any_backend, rng):
    apply, matrix = MAPS[name]
    middle, last = pt.dtensor3(), pt.fmatrix()
    outputs = [apply(last, 1)] + ([] if name == "mask" else [apply(middle, 1)])
    fn = compiled([last, middle], outputs, any_backend)
    for outer, inner in ((2, 3), (0, 1), (1, 0)):
        a = rng.normal(size=(outer, matrix.shape[1])).astype("float32")
        b = rng.normal(size=(outer, matrix.shape[1], inner))
        expected = [(a @ matrix.T).astype("float32"), matrix @ b]
        assert_same(fn(a, b), expected[: len(outputs)])
    with pytest.raises(ValueError, match="Shape mismatch"):
        fn(np.ones((1, 7), "float32"), np.ones((1, 7, 1)))


@pytest.mark.parametrize("name", MAPS)
def test_derivatives_shapes_and_batching(name, rng):
    apply, matrix = MAPS[name]
    x, batch = pt.dvector(), pt.dmatrix()
    out = apply(x, 0)
    cost = (out**2).sum() / 2
    batched = vectorize_graph(out, {x: batch})
    assert type(batched.owner.op) is type(out.owner.op)
    outputs = [pt.grad(cost, x), hessian(cost, x), batched]
    outputs.append(Rop(out, x, 2 * x, use_op_rop_implementation=True))
    v, vs = rng.normal(size=matrix.shape[1]), rng.normal(size=(3, matrix.shape[1]))
    gram = matrix.T @ matrix
    assert_same(
        compiled([x, batch], outputs)(v, vs), [gram @ v, gram, vs @ matrix.T, 2 * matrix @ v]
    )
    shape = compiled([x], out.shape)
    assert not our_ops(shape)
    assert shape(v) == len(matrix)


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float32"])
@pytest.mark.parametrize(("size", "layers"), [(0, 1), (5, 1), (5, 14)])
def test_labels_of_any_width_and_dtype(size, layers, dtype, raising_backend, rng):
    labels = rng.integers(-1, 7, size=(23, layers)).astype("uint64")
    matrix = (labels[:, :, None] == np.arange(size, dtype="uint64")).sum(1)
    i, x = pt.matrix(dtype="uint64", shape=labels.shape), pt.vector(dtype=dtype)
    taken = Gather(0)(x, i, size)
    fn = compiled([i, x], [taken, ScatterAdd(0)(taken, i, size)], raising_backend)
    values = rng.integers(100, size=size)
    expected = matrix @ values, matrix.T @ matrix @ values
    assert_same(fn(labels, values.astype(dtype)), [y.astype(dtype) for y in expected])


def test_a_size_that_is_computed_from_the_labels(raising_backend):
    i, x = pt.lvector(), pt.dvector()
    fn = compiled(
        [i, x], fastpath.gather(fastpath.scatter_add(x, i, i.max() + 1), i), raising_backend
    )
    assert_same([fn([4, 0, 4], [1.0, 2, 4]), fn([1, 1], [1.0, 2])], [[5.0, 2, 5], [3.0, 3]])
    with pytest.raises(IndexError):
        fn([-3, 0], [1.0, 2])


def test_batched_labels(any_backend, rng):
    i, batch, x = pt.lvector(), pt.lmatrix(), pt.vector(shape=(4,))
    sums = fastpath.scatter_add(fastpath.gather(x, i), i, 4)
    labels, values = rng.integers(4, size=(2, 6)), rng.normal(size=4)
    got = compiled([batch, x], [vectorize_graph(sums, {i: batch})], any_backend)(labels, values)
    assert_same(got, [[np.bincount(row, minlength=4) * values for row in labels]])


def test_public_functions(any_backend, rng):
    i, x = pt.bvector(), pt.dmatrix()
    taken = fastpath.gather(x, i, axis=-1)
    outputs = [taken, fastpath.scatter_add(taken, i, 200, axis=1), pt.grad(taken.sum(), x)]
    labels, values = np.int8([3, -1, 3]), rng.normal(size=(200, 2)).T
    counts = np.bincount([3, 199, 3]) * np.ones((2, 1))
    got = compiled([i, x], outputs, any_backend)(labels, values)
    assert_same(got, [values[:, labels], values * counts, counts])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_bad_label_gives_nan_in_jax(dtype):
    import jax

    i, x = pt.lvector(), pt.vector(dtype=dtype, shape=(3,))
    taken, sums = fastpath.gather(x, i), fastpath.scatter_add(x, i, 3)
    gradients = [pt.grad(out.sum(), x) for out in (taken, sums)]
    fn = compiled([i, x], [taken, sums, *gradients], "jax")
    values, nan = np.array([1, 2, 4], dtype), np.nan
    cases = {-1: [[1, 4, 1], [5, 0, 2], [2, 0, 1], [1, 1, 1]]}
    cases[3] = cases[-4] = [[1, nan, 1], [nan] * 3, [nan] * 3, [1, nan, 1]]
    for label, expected in cases.items():
        labels = np.array([0, label, 0])
        np.testing.assert_array_equal(fn(labels, values), expected)
        # Samplers take the gradient with JAX.
        for n in (0, 1):
            gradient = jax.grad(lambda x, i, n: fn.vm.jit_fn(i, x)[n].sum())(values, labels, n)
            np.testing.assert_array_equal(gradient, expected[2 + n])


def test_a_bad_label_gives_nan_in_its_own_batch_in_jax():
    i, batch, x = pt.vector(dtype="uint64"), pt.matrix(dtype="uint64"), pt.vector(shape=(2,))
    outputs = vectorize_graph([fastpath.gather(x, i), fastpath.scatter_add(x, i, 2)], {i: batch})
    got = compiled([batch, x], outputs, "jax")(np.uint64([[1, 1], [0, 2**64 - 1]]), [1.0, 2.0])
    np.testing.assert_array_equal(got, [[[2, 2], [1, np.nan]], [[0, 3], [np.nan, np.nan]]])


def test_integers_and_rewrites_clamp_or_drop_in_jax():
    i, n, x = pt.lvector(), pt.vector(dtype="int64", shape=(3,)), pt.vector(shape=(3,))
    outputs = [fastpath.gather(n, i), fastpath.scatter_add(n, i, 3), pt.eye(3)[i] @ x]
    fn = compiled([i, n, x], outputs, "jax")
    np.testing.assert_array_equal(
        fn([0, 7, 0], [1, 2, 4], [1.0, 2.0, 4.0]), [[1, 4, 1], [5, 0, 0], [1, 4, 1]]
    )


def test_no_label_is_valid_for_an_empty_table(any_backend):
    i = pt.vector(dtype="int64", shape=(2,))
    with pytest.raises(IndexError):
        compiled([i], fastpath.gather(np.zeros(0), i), any_backend)([0, 0])


def test_an_unsigned_label_does_not_wrap(raising_backend):
    i, x = pt.vector(dtype="uint64"), pt.dvector()
    with pytest.raises(IndexError):
        compiled([i, x], fastpath.gather(x, i), raising_backend)(np.uint64([2**64 - 1]), [1.0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fastpath.gather([1.0], [0.5]), TypeError, "vector of integers"),
        (lambda: fastpath.gather([1.0], [[0]]), TypeError, "vector of integers"),
        (lambda: fastpath.gather([1j], [0]), TypeError, "complex128"),
        (lambda: fastpath.gather([1.0], [0], axis=1), ValueError, "axis"),
        (lambda: fastpath.scatter_add([1.0], [0], 2.5), TypeError, "integer scalar"),
        (lambda: fastpath.scatter_add([1.0], [0], -1), ValueError, "negative"),
        (lambda: fastpath.scatter_add([1.0], [0, 1], 2), ValueError, "2 labels"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_float32_scatter_keeps_its_digits(any_backend):
    i, x = pt.lvector(), pt.fvector()
    fn = compiled([i, x], fastpath.scatter_add(x, i, 2), any_backend)
    got = fn(np.zeros(10**6, int), np.full(10**6, 0.1, "float32"))
    assert_same([got], [np.float32([1e5, 0])], rtol=1e-6)


def test_float32_keeps_its_digits_in_jax_without_float64():
    code = """
        import jax, numpy as np, pytensor, pytensor.tensor as pt, pytensor_fastpath as fastpath
        i, x = np.zeros(10**6, int), pt.vector()
        scatter = pytensor.function([x], fastpath.scatter_add(x, i, 2), mode="JAX")
        gather = pytensor.function([x], fastpath.gather(x, i), mode="JAX").vm.jit_fn
        assert not jax.config.jax_enable_x64
        gradient = jax.grad(lambda x: 0.1 * gather(x)[0].sum())(np.ones(2, "float32"))
        print(scatter(np.full(10**6, 0.1, "float32"))[0], gradient[0])
    """
    sums = run_python(code, PYTENSOR_FLAGS="floatX=float32").split()
    np.testing.assert_allclose(np.float64(sums), 1e5, rtol=1e-5)


def test_a_function_loads_where_the_plugin_is_not_imported(tmp_path):
    i, w = pt.lvector(), pt.dvector()
    fn = pytensor.function([i, w], pt.eye(3)[i] @ w, mode="NUMBA")
    (tmp_path / "fn").write_bytes(pickle.dumps(fn))
    code = f"""
        import pickle, warnings
        warnings.filterwarnings("error", "Numba will use object mode")
        print(pickle.load(open({str(tmp_path / "fn")!r}, "rb"))([2], [1.0, 2, 3]))
    """
    assert run_python(code) == "[3.]"
