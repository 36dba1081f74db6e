"""Runs LLVM in a thread. It releases the GIL, so Python can meanwhile rewrite graphs."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from threading import Thread

from pytensor_fastpath.compiler.codegen import threads
from pytensor_fastpath.scopes import set_within

# LLVM is called some thirty times for a module, and each return waits this long for the GIL.
# With Python's default of 5 ms, the waits would take longer than the work.
_SWITCH_SECONDS = 2e-4

_latest: list[Thread] = []
_tasks: ContextVar[list[Callable[[], None]]] = ContextVar("fastpath_tasks_meanwhile")


def _run(work: Callable[[], bytes], earlier: list[Thread], results: list[bytes]) -> None:
    for thread in earlier:
        thread.join()
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    with suppress(Exception):
        results.append(work())
    sys.setswitchinterval(usual)


def started(work: Callable[[], bytes]) -> Callable[[], bytes]:
    """A function that waits for the result. If the thread has failed, it does the work itself."""
    if threads.free_cores() < 2:  # taking turns on one core is slower than no thread
        return work
    results: list[bytes] = []
    thread = Thread(target=_run, args=(work, list(_latest), results), name="fastpath compiler")
    try:
        thread.start()
    except RuntimeError:  # the process may have no more threads
        return work
    _latest[:] = [thread]

    def result() -> bytes:
        thread.join()
        return results[0] if results else work()

    return result


@contextmanager
def meanwhile(task: Callable[[], None]) -> Iterator[None]:
    """Runs the task while LLVM compiles the block's first kernel, or else at the block's end."""
    context, errors = copy_context(), list[BaseException]()

    def attempt() -> None:
        try:
            context.run(task)
        except BaseException as error:  # which the compiler would take for a fault of its own
            errors.append(error)

    with set_within(_tasks, waiting := [attempt]):
        yield
    if waiting:
        attempt()
    if errors:
        raise errors.pop()


def overlapped(work: Callable[[], bytes]) -> bytes:
    """Does the work, and beside it any task that `meanwhile` holds."""
    if not (waiting := _tasks.get([])):
        return work()
    result = started(work)
    waiting.pop()()
    return result()


def _finish() -> None:
    """A process that is forked during a compile would find llvmlite's lock taken for good."""
    for thread in _latest:
        thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish)
