"""The switch that every pass reads when a graph is rewritten."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_WORDS = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}

_enabled = False


def requested() -> bool | None:
    """What the environment asks for, if anything."""
    if not (setting := os.environ.get("PYTENSOR_FASTPATH", "").strip()):
        return None
    if setting.lower() not in _WORDS:
        raise ValueError(f"PYTENSOR_FASTPATH must be 0 or 1, not {setting!r}")
    return _WORDS[setting.lower()]


def enable() -> None:
    global _enabled
    _enabled = True


def disable() -> None:
    """Leave graphs compiled from now on to stock PyTensor. Compiled functions do not change."""
    global _enabled
    _enabled = False


def is_enabled() -> bool:
    """Whether a graph compiled now gets the rewrites."""
    return _enabled


@contextmanager
def set_to(state: bool) -> Iterator[None]:
    global _enabled
    previous, _enabled = _enabled, state
    try:
        yield
    finally:
        _enabled = previous


def disabled() -> AbstractContextManager[None]:
    """Switch the rewrites off, for the whole process, until the block ends."""
    return set_to(False)
