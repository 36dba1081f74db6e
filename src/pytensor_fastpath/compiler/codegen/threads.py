"""How many threads the kernels of a process may use between them. `pool.ll` holds the threads."""

import ctypes
import multiprocessing
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import threadpoolctl

# The environment variables that limit the threads of BLAS and of Numba.
_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_cores() -> int:
    """The cores of this process, but 1 in a worker, as other chains run beside it."""
    # A spawned worker has its name, but no parent yet, while it imports the main module.
    if multiprocessing.parent_process() or multiprocessing.current_process().name != "MainProcess":
        return 1
    return _cores()


def default_limit() -> int:
    """The free cores that the environment allows."""
    limits = (os.environ.get(name, "").partition(",")[0] for name in _SETTINGS)
    return min([free_cores(), *(int(n) for n in limits if n.isdigit() and int(n))])


_limit = ctypes.c_int64(default_limit())  # `attach` replaces this by the pool's variable
_limit_after_fork = 1
_addresses: dict[str, int] = {}


def limit() -> int:
    return _limit.value


def set_limit(threads: int) -> None:
    _limit.value = max(min(threads, _cores()), 1)


@contextmanager
def shared(total: int | None, processes: int) -> Iterator[None]:
    """Holds the kernels to a total, of which each process that is forked gets an equal share."""
    global _limit_after_fork
    before = limit(), _limit_after_fork
    set_limit(limit() if total is None else min(total, limit()))
    _limit_after_fork = limit() // max(processes, 1)
    try:
        yield
    finally:
        _limit.value, _limit_after_fork = before


def attach(addresses: Mapping[str, int]) -> None:
    """Takes over the globals of the runtime, which has just been loaded."""
    global _limit
    _addresses.update(addresses)
    pool_limit = ctypes.c_int64.from_address(addresses["fastpath_thread_limit"])
    pool_limit.value, _limit = limit(), pool_limit
    _name_main_thread()


def _name_main_thread() -> None:
    place = ctypes.c_ulong.from_address(_addresses["fastpath_main_thread"])
    place.value = threading.main_thread().ident or 0


def _after_fork() -> None:
    global _limit_after_fork
    set_limit(_limit_after_fork)
    _limit_after_fork = 1
    if _addresses:
        ctypes.PYFUNCTYPE(None)(_addresses["fastpath_empty_pool"])()
        _name_main_thread()


class _Controller(threadpoolctl.LibController):
    """threadpoolctl finds a pool by its library, and our kernels are loaded by llvmlite's."""

    user_api = internal_api = "fastpath"
    filename_prefixes = ("libllvmlite", "llvmlite")

    def get_num_threads(self) -> int:
        return limit()

    def set_num_threads(self, num_threads: int) -> None:
        set_limit(num_threads)

    def get_version(self) -> None:
        return None


threadpoolctl.register(_Controller)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
