"""Keeps compiled kernels on disk. A folder that cannot be read or written is simply no cache."""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import pytensor

# Room for some thousands of kernels.
MOST_BYTES = 2**28
# How much this process may still write before it measures the folder again.
_allowance = 0


def folder() -> Path:
    """The cache lies within Numba's folder, so that `pytensor-cache clear` removes it."""
    return Path(pytensor.config.base_compiledir, "numba", "fastpath")


def holds(name: str) -> bool:
    return os.path.exists(folder() / name)


def cached(name: str, make: Callable[[], Any]) -> Any:
    path = folder() / name
    with suppress(OSError):
        stored = path.read_bytes()
        if sha256(stored[32:]).digest() == stored[:32]:  # damaged code must never run
            with suppress(OSError):
                path.touch()  # so that it is among the last to be evicted
            return pickle.loads(stored[32:])
    stored = pickle.dumps(value := make())
    with suppress(OSError):
        _write(path, sha256(stored).digest() + stored)
    return value


def _write(path: Path, content: bytes) -> None:
    global _allowance
    path.parent.mkdir(parents=True, exist_ok=True)
    if (_allowance := _allowance - len(content)) < 0:
        _allowance = MOST_BYTES // 8
        _evict(MOST_BYTES - _allowance - len(content))
    draft = path.with_name(uuid4().hex)  # as another process may be reading `path`
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _evict(room: int) -> None:
    """Keeps the most recently used files that fit. Another process may be doing the same."""
    files = []
    for entry in os.scandir(folder()):
        with suppress(OSError):
            files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            with suppress(OSError):
                os.unlink(path)
