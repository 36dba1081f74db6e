"""What holds for kernels of every family."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

import pytensor_fastpath as fastpath
from tests.helpers import our_ops, run_python


@pytest.mark.compiles
@pytest.mark.smoke
def test_one_module_for_the_whole_graph(rng):
    x, w, i = pt.matrix(shape=(70, 3)), pt.dvector(), pt.lvector()
    cost = pt.log1p(1e-20 * ((x[:, None] - x) ** 2).sum(-1)).sum()
    fn = pytensor.function([x, w, i], [cost, pt.eye(5)[i] @ w], mode=Mode("c", "fast_run"))
    points = rng.normal(size=(70, 3))
    assert our_ops(fn) >= {"PairMap", "Gather"}
    expected = 1e-20 * ((points[:, None] - points) ** 2).sum()
    np.testing.assert_allclose(fn(points, np.ones(5), [3])[0], expected)


INTERRUPTED = """
    import signal, numpy as np, pytensor, pytensor.tensor as pt
    from tests.helpers import compiled
    x = pt.dvector()
    steps = pytensor.scan(lambda t: pt.sin(x * t).max(), [x], return_updates=False)
    for out in (pt.exp(x[:, None] * x).sum(), steps.sum()):
        fn = compiled([x], out, {backend!r})
        fn(np.zeros(3))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            fn(np.zeros(10**7))  # which would take days
        except KeyboardInterrupt:
            print(fn(np.zeros(2)))
"""


@pytest.mark.parametrize("backend", ["c", "numba"])
@pytest.mark.slow("numba")
def test_ctrl_c_ends_a_long_call(backend):
    assert run_python(INTERRUPTED.format(backend=backend)).split() == ["4.0", "0.0"]


def test_nothing_fires_without_a_compiler():
    i, w = pt.lvector(), pt.dvector()
    with pytensor.config.change_flags(cxx="", mode=Mode("vm", "fast_run")):
        assert "C++ compiler" in str(fastpath.explain(pt.eye(5)[i] @ w))
        canonical = pytensor.graph.rewrite_graph(pt.eye(5)[i] @ w)
        assert "Gather" not in pytensor.dprint(canonical, file="str")
