"""The switch, the modes, the tags and the version guard."""

import pickle
import textwrap

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.basic import equal_computations
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.elemwise import Elemwise

import pytensor_fastpath as fastpath
from tests.helpers import MODES, check, compiled, our_ops, run_python

PYTHON = MODES["python"]
i, w = pt.lvector("i"), pt.dvector("w")
PRODUCT = pt.eye(5)[i] @ w


def fires(mode=PYTHON):
    return bool(our_ops(pytensor.function([i, w], PRODUCT, mode=mode)))


def test_the_switch():
    assert fastpath.is_enabled() and fires()
    fastpath.disable()
    assert not fastpath.is_enabled() and not fires()
    with fastpath.disabled():
        pass
    assert not fastpath.is_enabled()
    fastpath.enable()
    with pytest.raises(KeyError), fastpath.disabled():
        assert not fires()
        raise KeyError
    assert fires()


def test_mode_overrides_the_switch_but_not_the_tags():
    fastpath.disable()
    forced = fastpath.mode(PYTHON)
    assert fires(forced)
    assert fires(pickle.loads(pickle.dumps(forced)))
    assert fires(fastpath.mode("JAX"))
    assert not fires(forced.excluding("fastpath"))
    assert not fires()


def test_mode_says_what_it_takes():
    with pytest.raises(TypeError, match="Mode or the name"):
        fastpath.mode(3)


@pytest.mark.parametrize("tag", ["fastpath", "fastpath_products", "fastpath_one_hot_product"])
def test_tags_exclude(tag):
    assert not fires(PYTHON.excluding(tag))


@pytest.mark.parametrize(
    "mode",
    [
        "FAST_COMPILE",
        Mode("numba", None),
        Mode("numba", "fast_compile"),
        get_mode("FAST_COMPILE").including("fastpath"),
        fastpath.mode("FAST_COMPILE"),
    ],
)
def test_nothing_fires_without_fast_run(mode):
    assert not fires(mode)


@pytest.mark.parametrize("name", ["PYTORCH", "MLX"])
def test_nothing_fires_on_other_backends(name):
    assert not fastpath.explain(PRODUCT, name)


def test_a_graph_with_nothing_to_rewrite_is_unchanged(backend, rng):
    cost = pt.tanh(rng.normal(size=(300, 40)) @ w).sum() + (w[:, None] * w).prod(0).max()

    def rewritten():
        fgraph = FunctionGraph([w], [cost, pt.grad(cost, w)])
        mode = get_mode(MODES[backend]).excluding("inplace", "fastpath_strides", "fastpath_fusion")
        mode.optimizer.rewrite(fgraph)
        return fgraph.outputs, fgraph.inputs

    ours, our_inputs = rewritten()
    with fastpath.disabled():
        stock, stock_inputs = rewritten()
    assert equal_computations(ours, stock, our_inputs, stock_inputs)


def test_fires_inside_a_scan(backend):
    steps = pytensor.scan(
        lambda x, i: pt.tanh(pt.eye(3)[i] @ x),
        outputs_info=[w],
        non_sequences=[i],
        n_steps=2,
        return_updates=False,
        mode=MODES[backend],
    )
    fn = compiled([i, w], steps[-1], backend)
    np.testing.assert_allclose(fn([1, 2, 0], [1.0, 2, 3]), np.tanh(np.tanh([3, 1, 2])))


def test_import_is_light():
    code = "import sys, pytensor_fastpath; print({'pymc', 'jax', 'numba'} & set(sys.modules))"
    assert run_python(code) == "set()"


STATE = """
    import warnings, pytensor
    pytensor.__version__ = {version}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import pytensor_fastpath as fastpath
    print(fastpath.is_enabled(), sum("stays off" in str(w.message) for w in caught))
"""
# The same layout of PyTensor, under a number that was never tested.
NEWER = "pytensor.__version__[0] + '.99.0'"


@pytest.mark.parametrize(
    ("version", "setting", "expected"),
    [("pytensor.__version__", "0", "False 0"), (NEWER, "", "False 1"), (NEWER, "1", "True 0")],
)
def test_environment_and_version_guard(version, setting, expected):
    assert run_python(STATE.format(version=version), PYTENSOR_FASTPATH=setting) == expected


def test_an_old_numba_keeps_it_off():
    code = "import numba; numba.__version__ = '0.58.1'\n" + textwrap.dedent(STATE)
    assert run_python(code.format(version="pytensor.__version__")) == "False 1"


def test_a_pytensor_that_it_cannot_import_is_left_working():
    printed = run_python("""
        import warnings, pytensor, pytensor.tensor as pt
        pytensor.__version__ = "3.1.0"
        del pytensor.tensor.blas.BatchedDot
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import pytensor_fastpath as fastpath
        with fastpath.disabled():
            print(fastpath.is_enabled(), sum("stays off" in str(w.message) for w in caught))
        print((pt.eye(3)[pt.as_tensor([1])] @ pt.arange(3.0)).eval(mode="FAST_COMPILE"))
        for call in (fastpath.enable, fastpath.mode):
            try:
                call()
            except RuntimeError as error:
                print("not 3.1.0" in str(error))
    """)
    assert printed.split() == ["False", "1", "[1.]", "True", "True"]


def test_an_elementwise_op_with_several_outputs_is_passed_over():
    a, b = ps.float64(), ps.float64()
    both = Elemwise(ps.Composite([a, b], [a + b, a / b]))
    x = pt.vector(shape=(70,))
    sums, quotients = both(x[:, None], x)
    outputs = [pt.exp(sums).sum(), quotients.sum(), pt.grad(pt.gammainc(x[:3], 2.0).sum(), x)]
    assert "RunningSum" in our_ops(
        check({x: np.linspace(1, 2, 70)}, [*outputs, x[::-1].cumsum()[::-1]])
    )


def test_the_numba_forms_can_be_imported_first():
    """As by a process that unpickles a kernel."""
    code = "import pytensor_fastpath.link.numba_call, sys; print(*sys.modules)"
    assert "pytensor_fastpath.rewrites.loops.numba_forms" in run_python(code).split()
