"""A constant relation between rows, as runs of consecutive entries. Works on NumPy arrays."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def find_runs(mask: Array) -> Array | None:
    """Each row's first true column and the one after its last, if all between are true too."""
    counts, starts = np.count_nonzero(mask, axis=1), mask.argmax(axis=1)
    stops = np.where(counts, mask.shape[1] - mask[:, ::-1].argmax(axis=1), starts)
    return np.c_[starts, stops].astype("int64") if (stops - starts == counts).all() else None
