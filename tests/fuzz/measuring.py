"""The time and the memory that a call takes."""

import ctypes
import re
import time
from pathlib import Path

import numpy as np

_PROCESS = Path("/proc/self")


def finish(call):
    """Taking the results as arrays waits for JAX."""
    return [np.asarray(x) for x in call()]


def best_seconds(calls, rounds):
    best = [np.inf] * len(calls)
    for _ in range(rounds):
        for n, call in enumerate(calls):
            deadline = time.perf_counter() + 0.02
            while (start := time.perf_counter()) < deadline:
                finish(call)
                best[n] = min(best[n], time.perf_counter() - start)
    return best


def _resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", (_PROCESS / "status").read_text())[1])


def peak_bytes(call):
    """How far the call raises the resident memory, on Linux with glibc.

    Kernels call `malloc`, which `tracemalloc` does not see.
    """
    ctypes.CDLL(None).malloc_trim(0)  # the call could otherwise reuse freed pages unseen
    (_PROCESS / "clear_refs").write_text("5")  # this lowers the recorded peak to the present use
    before = _resident_bytes("VmRSS")
    finish(call)
    return max(_resident_bytes("VmHWM") - before, 0)
