"""The switch that every pass reads when a graph is rewritten."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_WORDS = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}

_enabled = False
_listeners: list[Callable[[], None]] = []


def requested() -> bool | None:
    """What the environment asks for, if anything."""
    if not (setting := os.environ.get("PYTENSOR_FASTPATH", "").strip()):
        return None
    if setting.lower() not in _WORDS:
        raise ValueError(f"PYTENSOR_FASTPATH must be 0 or 1, not {setting!r}")
    return _WORDS[setting.lower()]


def on_change(listener: Callable[[], None]) -> None:
    """For a hook that cannot afford to read the switch at each call."""
    _listeners.append(listener)


def _set(state: bool) -> None:
    global _enabled
    previous, _enabled = _enabled, state
    for listener in _listeners if state != previous else ():
        listener()


def enable() -> None:
    _set(True)


def disable() -> None:
    """Leave graphs compiled from now on to stock PyTensor. Compiled functions do not change."""
    _set(False)


def is_enabled() -> bool:
    """Whether a graph compiled now gets the rewrites."""
    return _enabled


@contextmanager
def set_to(state: bool) -> Iterator[None]:
    previous = _enabled
    try:
        _set(state)
        yield
    finally:
        _set(previous)


def disabled() -> AbstractContextManager[None]:
    """Switch the rewrites off, for the whole process, until the block ends."""
    return set_to(False)
