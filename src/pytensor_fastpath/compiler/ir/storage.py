"""Finds how a long constant can be stored so that a loop reads less of it."""

import numpy as np

from pytensor_fastpath.blocks import Array, row_blocks

# Labels that repeat in runs of this many, one vector of float64, are read once for each run.
RUN = 8
# Shorter constants are read as they stand, so that their values choose no machine code.
LEAST_IN_RUNS = 512
# A few columns of fewer rows than this stay in the cache, however they are stored.
LEAST_NARROWED = 2**14

_NARROW = {
    "float64": ("int8", "float32"),
    "float32": ("int8",),
    "int32": ("uint8", "uint16"),
    "int64": ("uint8", "uint16", "int32"),
}


def narrowest(column: Array) -> str:
    """The smallest dtype from which every entry comes back bit for bit."""
    fitting = (dtype for dtype in _NARROW.get(column.dtype.name, ()) if _fits(column, dtype))
    return next(fitting, column.dtype.name)


def _fits(column: Array, dtype: str) -> bool:
    parts = (column[rows] for rows in (slice(RUN), *row_blocks(len(column))))
    with np.errstate(all="ignore"):
        return all(_survives(part, part.astype(dtype)) for part in parts)


def _survives(wide: Array, narrow: Array) -> bool:
    bits = f"u{wide.itemsize}"
    if narrow.dtype.kind == "f":  # a process may flush subnormal numbers to zero
        narrow[abs(narrow) < np.finfo(narrow.dtype).tiny] *= 0
    return np.array_equal(narrow.astype(wide.dtype).view(bits), wide.view(bits))


def is_in_runs(labels: Array) -> bool:
    """Whether a long vector consists of runs of `RUN` equal entries."""
    if labels.size < LEAST_IN_RUNS or labels.size % RUN or labels.size not in labels.shape:
        return False
    runs = labels.reshape(-1, RUN)
    parts = (runs[rows] for rows in (slice(RUN), *row_blocks(*runs.shape)))
    return all((part == part[:, :1]).all() for part in parts)
