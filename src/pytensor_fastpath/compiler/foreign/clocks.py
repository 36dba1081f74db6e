"""Times the foreign nodes that run in Python, for `profile`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from pytensor.graph.basic import Apply

# One dict for each `timing` in progress. While there is none, callers skip `timed`.
running: list[dict[Apply, float]] = []


@contextmanager
def timing() -> Iterator[dict[Apply, float]]:
    """Yields a dict that gathers each node's seconds, from all threads."""
    running.append(seconds := defaultdict[Apply, float](float))
    try:
        yield seconds
    finally:
        running[:] = [other for other in running if other is not seconds]


def list_untimed(nodes: Sequence[Apply]) -> None:
    """Enters nodes that will run as machine code, where no clock sees them."""
    for seconds in running:
        for node in nodes:
            seconds.setdefault(node, 0.0)


def timed(node: Apply, thunk: Callable[[], Any]) -> None:
    start = perf_counter()
    try:
        thunk()
    finally:
        elapsed = perf_counter() - start
        for seconds in running:
            seconds[node] += elapsed
