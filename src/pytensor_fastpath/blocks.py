"""Reads large arrays a block at a time, so that no temporary is as large as they are."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

ENTRIES = 2**16  # in one block


def row_blocks(length: int, width: int = 1) -> Iterator[slice]:
    step = max(ENTRIES // max(width, 1), 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def flat_blocks(array: Array, dtype: Any = None) -> Iterator[Array]:
    """The entries in row-major order. A block is valid only until the next is read."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    blocks = np.nditer(
        array, flags, op_dtypes=dtype, order="C", casting="unsafe", buffersize=ENTRIES
    )
    return map(np.ascontiguousarray, blocks)


def fingerprint(array: Array, dtype: Any = None) -> tuple[Any, ...]:
    """A key that is equal for bitwise equal arrays, cast to `dtype` if given, in any layout."""
    digest = sha256()
    for block in flat_blocks(array, dtype):
        digest.update(block.data)
    return array.shape, np.dtype(dtype or array.dtype), digest.digest()


def is_arange(array: Array, length: int) -> bool:
    """Whether the entries are 0, 1, ... up to `length`."""
    return array.size == length and all(
        np.array_equal(array.flat[rows], np.arange(rows.start, rows.stop))
        for rows in row_blocks(length)
    )
