"""The switch that every pass reads when a graph is rewritten."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import pytensor

from pytensor_fastpath import compat

_WORDS = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}


def _initial_state() -> bool:
    if setting := os.environ.get("PYTENSOR_FASTPATH", "").strip():
        if setting.lower() not in _WORDS:
            raise ValueError(f"PYTENSOR_FASTPATH must be 0 or 1, not {setting!r}")
        return _WORDS[setting.lower()]
    if compat.VERSION in compat.TESTED_VERSIONS:
        return True
    tested = " and ".join(f"{major}.{minor}" for major, minor in compat.TESTED_VERSIONS)
    warnings.warn(
        f"pytensor-fastpath is tested with PyTensor {tested}, not {pytensor.__version__}, so it "
        "stays off. To force it on, set PYTENSOR_FASTPATH=1 or call pytensor_fastpath.enable().",
        stacklevel=2,
    )
    return False


_enabled = _AT_IMPORT = _initial_state()


def enable() -> None:
    """Apply the rewrites to every graph compiled from now on."""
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


def load_ipython_extension(shell: object) -> None:
    """`%load_ext pytensor_fastpath` leaves the switch as a first import does."""
    global _enabled
    _enabled = _AT_IMPORT


def unload_ipython_extension(shell: object) -> None:
    disable()
