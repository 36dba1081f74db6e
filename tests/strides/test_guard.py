"""Products of operands in every layout."""

import itertools
import pickle

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.blas import Gemv

import pytensor_fastpath as fastpath
from pytensor_fastpath import compat
from tests.helpers import (
    MODES,
    assert_same,
    check,
    compiled,
    like,
    our_ops,
    run_python,
    with_gradient,
)

pytestmark = pytest.mark.compiles

UNFUSED = MODES["c"].excluding("fusion")
LAYOUTS = [
    lambda x: x,
    np.asfortranarray,
    lambda x: x[::-1],
    lambda x: x[..., ::-1],
    lambda x: np.flip(x),
    lambda x: np.flip(np.asfortranarray(x), max(x.ndim - 2, 0)),
    lambda x: np.repeat(x, 2, -1)[..., ::-2],
    lambda x: np.broadcast_to(x[:1], x.shape),
    lambda x: np.broadcast_to(x[..., :1], x.shape)[::-1],
]

# Each product, with the shapes of its operands.
PRODUCTS = {
    "gemv": (lambda a, b, z: a @ b, lambda m, k, n: [(m, k), (k,), (1,)]),
    "gemv, updating": (lambda a, b, z: 2 * z - 3 * (b @ a), lambda m, k, n: [(k, m), (k,), (m,)]),
    "dot22": (lambda a, b, z: a @ b, lambda m, k, n: [(m, k), (k, n), (1,)]),
    "scaled": (lambda a, b, z: 3 * (a @ b), lambda m, k, n: [(m, k), (k, n), (1,)]),
    "gemm": (lambda a, b, z: 2 * z - 3 * (a @ b), lambda m, k, n: [(m, k), (k, n), (m, n)]),
    "batched": (lambda a, b, z: a @ b, lambda m, k, n: [(2, m, k), (2, k, n), (1,)]),
    "ger": (lambda a, b, z: z + a[:, None] @ b[None], lambda m, k, n: [(m,), (n,), (m, n)]),
}
SIZES = [(5, 7, 2), (2, 3, 6), (1, 1, 1), (0, 3, 2), (3, 0, 2)]


def guarded(fn):
    return "StrideGuard" in our_ops(fn, guards=True)


@pytest.mark.parametrize(
    ("name", "dtype", "native"),
    [
        *((name, "float64", "c") for name in PRODUCTS),
        ("gemm", "float32", "c"),
        ("dot22", "float32", "numba"),
        ("batched", "float64", "numba"),
    ],
)
def test_every_layout(name, dtype, native, rng):
    product, shapes = PRODUCTS[name]
    inputs = [pt.tensor(dtype=dtype, shape=(None,) * len(shape)) for shape in shapes(2, 2, 2)]
    fn = compiled(inputs, product(*inputs), native)
    if name != "ger":  # 3.4 has no such Op
        assert guarded(fn) == (native == "c")  # a fused kernel takes any strides by itself
    for size, first, second in itertools.product(SIZES, LAYOUTS, LAYOUTS):
        a, b, z = (rng.normal(size=shape).astype(dtype) for shape in shapes(*size))
        # Numba compiles anew for each layout type, so there all operands are strided.
        values = [first(a), second(b), z[::-1]]
        if native == "numba" and any(v.flags.forc or not v.flags.writeable for v in values[:2]):
            continue
        before = [value.copy() for value in values]
        assert_same([fn(*values)], [product(*before)])
        np.testing.assert_equal(values, before)


@pytest.mark.parametrize("name", ["gemv", "dot22", "gemm", "batched"])
def test_wrong_lengths_raise(name):
    product, shapes = PRODUCTS[name]
    inputs = [pt.tensor(shape=(None,) * len(shape)) for shape in shapes(2, 2, 2)]
    a, b, z = np.ones(shapes(3, 4, 2)[0]), *map(np.ones, shapes(3, 5, 2)[1:])
    with pytest.raises(ValueError, match=r"(?i)mismatch|not aligned"):
        compiled(inputs, product(*inputs), "c")(np.broadcast_to(a[:1], a.shape)[..., ::-1], b, z)


@pytest.mark.parametrize("op", [compat.CGemv, Gemv])
@pytest.mark.parametrize("inplace", [False, True])
def test_gemv_built_by_hand(op, inplace, rng):
    if op is compat.CGemv and not pytensor.config.blas__ldflags:
        pytest.skip("CGemv needs a BLAS")
    y, a, x = pt.dvector(), pt.dmatrix(), pt.dvector()
    out = op(inplace=inplace)(y, 1.0, a, x, 0.5)
    inputs = [pytensor.In(y, mutable=inplace), a, x]
    fn = pytensor.function(inputs, out, mode=UNFUSED, accept_inplace=True)
    assert guarded(fn)
    assert fn(np.zeros(2), np.broadcast_to([1.0, 2, 3], (2, 3)), [1, 10, 100]).tolist() == [321] * 2
    matrix, vector = rng.normal(size=(1000, 100)).T[::-1], rng.normal(size=1000)
    assert matrix.strides == (-8, 800)
    assert_same([fn(np.ones(100), matrix, vector)], [0.5 + matrix @ vector])
    loaded = pickle.loads(pickle.dumps(fn))
    assert_same([loaded(np.ones(100), matrix, vector)], [0.5 + matrix @ vector])


def test_flips_in_the_graph_and_aliased_operands(backend, rng):
    values = rng.normal(size=(6, 6))
    a = like(values)
    out = pt.exp(a)[::-1] @ a[:, ::-1] + a
    check({a: values}, with_gradient(out, a), backend)


def test_without_a_blas():
    code = """
        import numpy as np, pytensor, pytensor.tensor as pt, pytensor_fastpath
        a, b, x = pt.dmatrix(), pt.dmatrix(), pt.dvector()
        fn = pytensor.function([a, b, x], [a @ x, a @ b], mode=pytensor.compile.Mode("cvm"))
        m = np.arange(6.0).reshape(2, 3)
        for v in (m, m[::-1], np.broadcast_to(m[0], (2, 3))):
            np.testing.assert_equal(fn(v, m.T, m[1]), [v @ m[1], v @ m.T])
        print(*(type(node.op).__name__ for node in fn.vm.nodes))
    """
    flags = f"blas__ldflags=,base_compiledir={pytensor.config.base_compiledir}"
    assert run_python(code, PYTENSOR_FLAGS=flags) == "FusedLoops"


def test_reports_itself():
    [remark] = fastpath.explain(pt.dmatrix()[::-1] @ np.ones((3, 2)), UNFUSED)
    assert (remark.family, remark.fired) == ("strides", True)


def test_no_guard_where_none_is_needed(rng):
    a, b = pt.dmatrix(), pt.dmatrix()
    assert not fastpath.explain(
        pt.exp(a).T @ rng.normal(size=(4, 3)), MODES["c"].excluding("fusion")
    )
    remarks = fastpath.explain(pt.lmatrix() @ pt.lmatrix(), MODES["c"])
    assert {remark.family for remark in remarks} == {"fusion"}
    assert not fastpath.explain(a @ b, "JAX")
    assert not fastpath.explain(a @ b, MODES["python"])
