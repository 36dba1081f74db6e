"""Reads a constant matrix as the time that has passed along chains of columns. NumPy alone."""

import numpy as np

from pytensor_fastpath.blocks import Array
from pytensor_fastpath.rewrites.cumulative.chain_analysis import ChainPlan, find_chains

# Each difference was rounded once, and is compared with a sum of two others.
_ULPS = 4
_ROWS_AT_ONCE = 64


def find_histories(mask: Array, elapsed: Array) -> ChainPlan | None:
    """Chains in which each row has one prefix. Columns of the same rows go from old to new."""
    if (plan := find_chains(mask)) is None or plan.targets.shape[1] != 1:
        return None
    rows = _shortest_rows(plan)
    ages = elapsed[rows, plan.sources].astype(float)
    order = np.lexsort((-ages * (-1 if ages.sum() < 0 else 1), plan.targets[rows, 0]))
    return ChainPlan(plan.sources[order], plan.continues, plan.targets)


def _shortest_rows(plan: ChainPlan) -> Array:
    """For each place, the row with the shortest prefix that holds that place."""
    rows = np.argsort(plan.targets[:, 0], kind="stable")
    return rows[plan.targets[rows, 0].searchsorted(np.arange(len(plan.sources)))]


def find_gaps(values: Array, plan: ChainPlan) -> tuple[Array, Array] | None:
    """Each row's offset and each place's gap, or None if the gaps differ in sign or do not fit.

    Within rounding, an entry must be its row's offset plus the gaps from its column on to the
    row's last place.
    """
    targets, sources, rows = plan.targets[:, 0], plan.sources, _shortest_rows(plan)
    places = np.arange(len(sources))
    beginnings = np.maximum.accumulate(np.where(plan.continues, 0, places))
    tolerance = _ULPS * np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0
    with np.errstate(all="ignore"):
        gaps = values[rows, np.roll(sources, 1)].astype(float) - values[rows, sources]
        gaps = np.where(plan.continues, gaps, 0)
        offsets = np.where(targets < 0, 0, values[np.arange(len(values)), sources[targets]])
        if not np.isfinite(np.r_[gaps, offsets]).all() or gaps.min() < 0 < gaps.max():
            return None
        for start in range(0, len(values), _ROWS_AT_ONCE):
            last = targets[start : start + _ROWS_AT_ONCE, None]
            entries = values[start : start + _ROWS_AT_ONCE].take(sources, axis=1).astype(float)
            is_in_prefix = (places[1:] <= last) & (places[1:] > beginnings[last])
            errors = np.abs(entries[:, :-1] - entries[:, 1:] - gaps[1:])
            if (is_in_prefix & ~(errors <= tolerance * np.abs(entries[:, :-1]))).any():
                return None
    return offsets.astype(float), gaps
