"""Makes PyTensor's rewriters let go of Ops that hold data.

Each rewriter remembers, for good, every Op that it has been offered. Stock's Ops are small, but
some of ours hold a model's constants, which would then outlive their function.
"""

import gc
from contextlib import suppress
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

from pytensor.graph.rewriting.basic import OpToRewriterTracker

# Clearing slows the next compile, so it waits until this much can be freed.
_LEAST_BYTES = 2**20

_held_bytes = _total_bytes = 0


def note_held(size: int) -> None:
    """Records that a new Op holds `size` bytes of data."""
    global _held_bytes, _total_bytes
    _held_bytes += size
    _total_bytes += size


def total_held() -> int:
    """The bytes that all Ops so far were made with."""
    return _total_bytes


@cache
def _trackers() -> WeakSet[OpToRewriterTracker]:
    """Searching all objects takes some hundredths of a second, so later trackers add themselves."""
    referrers = gc.get_referrers(OpToRewriterTracker)
    trackers = WeakSet(x for x in referrers if isinstance(x, OpToRewriterTracker))
    initialise = OpToRewriterTracker.__init__

    @wraps(initialise)
    def noted(self: Any, *args: Any, **options: Any) -> None:
        initialise(self, *args, **options)
        trackers.add(self)

    OpToRewriterTracker.__init__ = noted
    return trackers


def release_held() -> None:
    """Clears the rewriters' caches of Ops. It runs after a graph's last rewrite."""
    global _held_bytes
    if _held_bytes >= _LEAST_BYTES:
        _held_bytes = 0
        with suppress(RuntimeError):  # another thread has added one, and will release in its turn
            for tracker in list(_trackers()):
                if hasattr(tracker, "get_trackers"):
                    tracker.get_trackers.cache_clear()
