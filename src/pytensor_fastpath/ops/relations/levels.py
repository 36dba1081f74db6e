"""Replaces keys by levels, in NumPy or JAX: integers that compare alike, or -1 for no match."""

from collections.abc import Sequence
from typing import Any

from pytensor_fastpath.ops.relations.hashing import combined


def first_matches(xp: Any, a: Any, b: Any) -> Any:
    if len(b) == 0:
        return xp.full(len(a), -1)
    order = xp.argsort(b, stable=True)
    candidates = order[xp.minimum(xp.searchsorted(b[order], a), len(b) - 1)]
    return xp.where(b[candidates] == a, candidates, -1)


def _equal_levels(xp: Any, a: Any, b: Any) -> tuple[Any, Any]:
    matches = first_matches(xp, xp.concatenate([a, b]), min(a, b, key=len)).astype(int)
    return matches[: len(a)], matches[len(a) :]


def single_keys(xp: Any, a: Any, b: Any, *second: Any) -> tuple[Any, Any]:
    """Merges two pairs of keys into one pair, which is equal just where both are."""
    if not second:
        return a, b
    sides = zip(_equal_levels(xp, a, b), _equal_levels(xp, *second), (-1, -2), strict=True)
    size = min(len(a), len(b))
    left, right = (combined(p, q, size, unmatched) for p, q, unmatched in sides)
    return left, right


def _ordered_levels(xp: Any, greater: Any, lesser: Any, strict: bool) -> tuple[Any, Any]:
    sorts_lesser = len(lesser) <= len(greater)
    ordered = xp.sort(lesser if sorts_lesser else greater)

    def ranks(keys: Any, counts_ties: bool, shift: int) -> Any:
        rank = xp.searchsorted(ordered, keys, side="right" if counts_ties else "left")
        return xp.where(keys == keys, rank - shift, -1)

    return (
        ranks(greater, sorts_lesser and not strict, int(sorts_lesser)),
        ranks(lesser, strict and not sorts_lesser, 0),
    )


def levels(xp: Any, comparison: str, keys: Sequence[Any]) -> tuple[Any, Any]:
    """The levels of the rows and of the columns. No level exceeds the shorter side's length."""
    a, b = single_keys(xp, *keys)
    if comparison == "eq":
        return _equal_levels(xp, a, b)
    if comparison in ("ge", "gt"):
        return _ordered_levels(xp, a, b, comparison == "gt")
    columns, rows = _ordered_levels(xp, b, a, comparison == "lt")
    return rows, columns


def running_totals(xp: Any, comparison: str, by_level: Any) -> Any:
    """Turns the sum at each level into the sum over all levels that a row at that level takes."""
    if comparison == "eq":
        return by_level
    step = 1 if comparison in ("ge", "gt") else -1
    return xp.cumsum(by_level[::step], 0)[::step]


def chains(xp: Any, comparison: str, keys: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The outputs of `SortIntoChains`."""
    n, m = len(keys[0]), len(keys[1])
    strata = ranks = xp.zeros(n, int), xp.zeros(m, int)
    if equal := keys if comparison == "eq" else keys[2:]:
        strata = levels(xp, "eq", equal)
    if comparison != "eq":
        ranks = levels(xp, comparison, keys[:2])
    size = min(n, m) + 1
    rows, columns = (
        combined(stratum, size - 1 - level if comparison in ("le", "lt") else level, size, -size)
        for stratum, level in (
            (xp.where(rank < 0, -1, stratum), rank.astype(int))
            for stratum, rank in zip(strata, ranks, strict=True)
        )
    )
    sources = xp.argsort(columns, stable=True)
    codes = xp.concatenate([xp.array([-2 * size]), columns[sources]])
    last = xp.searchsorted(codes, rows, side="right") - 1
    has_columns = (rows >= 0) & (codes[last] // size == rows // size)
    return sources, codes[1:] // size == codes[:-1] // size, xp.where(has_columns, last - 1, -1)
