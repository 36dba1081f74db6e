"""Makes PyTensor's rewriters let go of Ops that hold data.

Each rewriter remembers, for good, every Op that it has been offered. Stock's Ops are small, but
some of ours hold a model's constants, which would then outlive their function.
"""

import gc

from pytensor.graph.rewriting.basic import OpToRewriterTracker

# Finding the rewriters takes some milliseconds, so wait until this much can be freed.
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


def release_held() -> None:
    """Clears the rewriters' caches of Ops. It runs after a graph's last rewrite."""
    global _held_bytes
    if _held_bytes >= _LEAST_BYTES:
        _held_bytes = 0
        for tracker in gc.get_referrers(OpToRewriterTracker):
            if isinstance(tracker, OpToRewriterTracker) and hasattr(tracker, "get_trackers"):
                tracker.get_trackers.cache_clear()
