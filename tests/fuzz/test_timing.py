import ctypes
import platform

import pytest

from tests.fuzz import timing
from tests.fuzz.measuring import finish, peak_bytes

MB = 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs Linux and glibc")
def test_the_peak_counts_what_native_code_takes_and_frees_in_that_call_alone():
    library = ctypes.CDLL(None)
    library.malloc.restype = ctypes.c_void_p

    def taking(size):
        ctypes.memset(block := library.malloc(size), 1, size)
        library.free(ctypes.c_void_p(block))
        return []

    assert peak_bytes(lambda: taking(64 * MB)) > 60 * MB
    assert peak_bytes(lambda: taking(MB)) < 8 * MB


@pytest.mark.parametrize(
    ("seconds", "peaks", "losses"),
    [((1, 1.1), (0, MB), 0), ((1, 2), (MB, MB), 1), ((2, 1), (MB, 9 * MB), 1)],
)
def test_a_loss_of_either_time_or_memory_is_reported(seconds, peaks, losses):
    assert len(list(timing.Costs(seconds, peaks, []).losses())) == losses


def test_a_model_gives_predictive_draws():
    _, posterior = timing.predictive_draws([1], "python")
    function = posterior.compile()
    first, second = (finish(lambda: function(*posterior.arguments))[0] for _ in range(2))
    assert (first != second).any()
