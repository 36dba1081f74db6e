"""No kernel leaks, whether it returns or raises."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytensor.tensor as pt
import pytest

from tests.helpers import compiled, run_python
from tests.stored.examples import graph


@pytest.mark.parametrize("backend", ["c", "numba"])
@pytest.mark.slow("c")
def test_thousands_of_calls_leak_nothing(backend):
    inputs, values, outputs = graph()
    # Numba frees nothing when a function raises, with or without us.
    faulty = [np.array([7, 0, 2]), *values[1:]] if backend == "c" else None
    fn = compiled(
        inputs, outputs if backend == "c" else [outputs[n] for n in (0, 5, 7, 10)], backend
    )

    def footprint(calls):
        for n in range(calls):
            if faulty and n % 20 == 0:
                with pytest.raises(IndexError):
                    fn(*faulty)
            fn(*values)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], [sys.getrefcount(x) for x in values]

    fn(*values)
    tracemalloc.start()
    try:
        (before, references), (after, later_references) = footprint(200), footprint(3000)
    finally:
        tracemalloc.stop()
    assert later_references == references
    assert after - before < 3000 * 8


@pytest.mark.parametrize("backend", ["cvm", "numba"])
def test_a_dropped_function_frees_its_constants(backend, rng):
    def compiled_and_dropped():
        x, data = pt.dvector(), pt.constant(rng.normal(size=(3000, 50)))
        assert compiled([x], pt.exp(data @ x).sum(), backend)(np.zeros(50)) == 3000
        return weakref.ref(data.data)

    reference = compiled_and_dropped()
    gc.collect()
    assert reference() is None


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_room_for_steps_that_are_not_taken_is_not_touched():
    """Each of the two scans declares 800 MB."""
    printed = run_python("""
        import numpy as np, pytensor, pytensor.tensor as pt, pytensor_fastpath
        from pytensor.scan import until
        for length, steps in ((10_000, 10_000), (10, 10**7)):
            x = pt.dvector(shape=(length,))
            step = lambda level: (level / 2, until(level.max() < 0.1))
            levels = pytensor.scan(step, None, [x + 1], n_steps=steps, return_updates=False)
            print(pytensor.function([x], levels.sum(0), mode="NUMBA")(np.zeros(length))[0])
        print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) < 700_000)
    """)
    assert printed.split() == ["0.96875", "0.96875", "True"]
