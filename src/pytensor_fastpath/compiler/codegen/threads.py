"""How many threads a kernel may use."""

import ctypes
import multiprocessing
import os
import threading

# Those that BLAS reads, and Numba's.
_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


def allowed() -> int:
    """One in a worker process, whose siblings are the other chains."""
    # A spawned worker has its name, but no parent yet, while it imports the main module.
    if multiprocessing.parent_process() or multiprocessing.current_process().name != "MainProcess":
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = (os.environ.get(name, "").partition(",")[0] for name in _SETTINGS)
    return min([cores or 1, *(int(n) for n in limits if n.isdigit() and int(n))])


def configure(main_thread_address: int, threads_address: int) -> None:
    """Sets the globals of runtime.ll, now and after each fork."""

    def update(threads: int) -> None:
        ctypes.c_ulong.from_address(main_thread_address).value = threading.main_thread().ident or 0
        ctypes.c_int64.from_address(threads_address).value = threads

    update(allowed())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: update(1))
