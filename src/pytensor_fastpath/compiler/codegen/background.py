"""Runs LLVM in a thread. It releases the GIL, so Python can meanwhile rewrite graphs."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from threading import Event, RLock, Thread

from pytensor_fastpath.compiler.codegen import threads
from pytensor_fastpath.scopes import set_within

# LLVM is called some thirty times for a module, and each return waits this long for the GIL.
# With Python's default of 5 ms, the waits would take longer than the work.
_SWITCH_SECONDS = 2e-4

# A thread holds this while it renders, compiles or loads code.
lock = RLock()
_latest: list[Thread] = []
_tasks: ContextVar[list[Callable[[], None]]] = ContextVar("fastpath_tasks_meanwhile")


def _run(
    work: Callable[[], bytes], earlier: list[Thread], results: list[bytes], has_ended: Event
) -> None:
    for thread in earlier:
        thread.join()
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    short = sys.getswitchinterval()
    try:
        with suppress(Exception):
            results.append(work())
    finally:
        if sys.getswitchinterval() == short:  # else the program has set its own meanwhile
            sys.setswitchinterval(usual)
        has_ended.set()


def started(work: Callable[[], bytes]) -> Callable[[], bytes]:
    """A function that waits for the result. If the thread has failed, it does the work itself."""
    if threads.free_cores() < 2:  # taking turns on one core is slower than no thread
        return work
    results, has_ended = list[bytes](), Event()
    arguments = work, list(_latest), results, has_ended
    thread = Thread(target=_run, args=arguments, name="fastpath compiler")
    try:
        thread.start()
    except RuntimeError:  # the process may have no more threads
        return work
    _latest[:] = [thread]

    def result() -> bytes:
        # Before Python 3.13, Ctrl-C in `join` marks the thread as ended, so no fork or exit waits.
        has_ended.wait()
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


@contextmanager
def _unlocked() -> Iterator[None]:
    depth = 0
    try:
        with suppress(RuntimeError):  # this thread holds the lock no longer
            while True:
                lock.release()
                depth += 1
        yield
    finally:
        for _ in range(depth):
            lock.acquire()


def overlapped(work: Callable[[], bytes]) -> bytes:
    """Does the work, and beside it any task that `meanwhile` holds."""
    if not (waiting := _tasks.get([])):
        return work()
    result = started(work)
    with _unlocked():  # the task may run the model, and so wait for threads that compile
        waiting.pop()()
    return result()


def _finish() -> None:
    """A process that is forked during a compile would find this lock or llvmlite's stuck."""
    lock.acquire()
    for thread in _latest:
        thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish, after_in_parent=lock.release, after_in_child=lock.release)
