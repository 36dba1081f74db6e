"""No kernel leaks, whether it returns or raises."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

from tests.helpers import compiled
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
