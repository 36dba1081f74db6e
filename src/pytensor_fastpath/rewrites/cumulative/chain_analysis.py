"""Splits a constant mask into chains, along which running sums give its product. NumPy alone.

A chain is a list of columns. Each row of the mask is the union of prefixes of a few chains.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pytensor_fastpath.blocks import Array

_SAMPLED_ROWS = 9
# A mask has no chains if its neighbouring rows differ in over this * (rows + columns) entries.
_MAX_CHANGES = 12


@dataclass(frozen=True)
class ChainPlan:
    """The chains, concatenated. A place is an index into that concatenation."""

    sources: Array  # the column at each place
    continues: Array  # false at the first place of a chain
    targets: Array  # for each row, the last place of each of its prefixes, padded with -1

    @property
    def size(self) -> int:
        return 2 * self.sources.size + self.targets.size


def find_chains(mask: Array) -> ChainPlan | None:
    """Orders the rows so that each column is true over only a run or two. None if that fails.

    Such an order exists for risk sets, within strata or with delayed entry, bands and groups.
    """
    n, m = mask.shape
    packed = np.zeros((n, -(-m // 64) * 8), "uint8")
    packed[:, : -(-m // 8)] = np.packbits(mask, axis=1)
    whole_rows = packed.view(f"V{packed.shape[1]}").ravel()
    _, firsts, distinct_of_row = np.unique(whole_rows, return_index=True, return_inverse=True)
    limit = _MAX_CHANGES * (n + m)
    if not mask.any() or _estimated_changes(packed[firsts].view("uint64")) > limit:
        return None
    words, best = packed.view("uint64"), None
    for order in _orders(mask, words, np.sort(firsts)):
        changes = _changes(words[order])
        if best is None or changes < best[0]:
            best = changes, order
        if changes <= 2 * m:
            break
    if best is None or best[0] > limit:
        return None
    order = best[1]
    edges = np.diff(np.ascontiguousarray(mask[order]), axis=0, prepend=False, append=False)
    places, columns = np.divmod(np.flatnonzero(edges), m)
    by_column = np.argsort(columns, kind="stable")
    runs = places[by_column].reshape(-1, 2)
    plan = _chain_runs(columns[by_column][::2], runs[:, 0], runs[:, 1], len(order))
    place_of = np.empty(n, "int64")
    place_of[order] = np.arange(len(order))
    return ChainPlan(plan.sources, plan.continues, plan.targets[place_of[firsts[distinct_of_row]]])


def _popcount(words: Array) -> Array:
    return np.bitwise_count(words).sum(-1, dtype="int64")


def _changes(words: Array) -> int:
    """Twice the number of runs in all columns."""
    return int(_popcount(words[1:] ^ words[:-1]).sum() + _popcount(words[0]) + _popcount(words[-1]))


def _estimated_changes(words: Array) -> float:
    """Estimates `_changes` in the best order of rows, from a sample's nearest neighbours."""
    if len(words) < 2:
        return 0
    sample = words[:: -(-len(words) // _SAMPLED_ROWS)]
    distances = [np.partition(_popcount(words ^ row), 1)[1] for row in sample]
    return len(words) * float(np.median(distances))


def _orders(mask: Array, words: Array, rows: Array) -> Iterator[Array]:
    """Candidate orders of the distinct rows. Those that are cheap to find come first."""
    yield rows
    counts = _popcount(words[rows])
    # Within a stratum rows nest, so the tallest column of a row identifies its stratum.
    tallest_first = np.argsort(-np.count_nonzero(mask, axis=0), kind="stable")
    strata = mask[rows].take(tallest_first, axis=1).argmax(axis=1)
    yield rows[np.lexsort((counts, strata))]
    by_count = rows[np.argsort(counts, kind="stable")]
    yield by_count[_nearest_neighbour_path(words[by_count], np.sort(counts))]


def _nearest_neighbour_path(words: Array, counts: Array) -> Array:
    """A greedy path from row 0. Rows differ by at least their sorted `counts`, which prunes it."""
    path, is_unvisited = [0], np.arange(len(words)) > 0
    for _ in range(len(words) - 1):
        current, reach = path[-1], 2
        while True:
            low, high = counts.searchsorted((counts[current] - reach, counts[current] + reach + 1))
            near = low + is_unvisited[low:high].nonzero()[0]
            distances = _popcount(words[near] ^ words[current])
            if near.size and distances.min() <= reach:
                break
            reach = int(distances.min()) if near.size else 4 * reach
        path.append(near[distances.argmin()])
        is_unvisited[path[-1]] = False
    return np.array(path)


def _chain_runs(columns: Array, starts: Array, stops: Array, n: int) -> ChainPlan:
    """A centred interval tree, for columns that are true from a start to a stop among n rows.

    The runs through a centre row form two chains: by start for the rows before it, and by stop for
    the rows after it. So no term is ever subtracted from a sum, which would lose digits.
    """
    chains: list[tuple[Array, Array, Array]] = []  # columns, rows, and how many each row takes
    stack = [np.arange(len(columns))]
    while stack:
        runs = stack.pop()
        low, length = starts[runs].min(), stops[runs].max() - starts[runs].min()
        opened, closed = (np.bincount(x[runs] - low, minlength=length + 1) for x in (starts, stops))
        depths = np.cumsum(opened - closed)
        deepest = np.flatnonzero(depths == depths.max())
        centre = low + deepest[len(deepest) // 2]
        before, after = stops[runs] <= centre, starts[runs] > centre
        stack += [side for side in (runs[before], runs[after]) if side.size]
        runs = runs[~(before | after)]
        first, last = starts[runs].min(), stops[runs].max()
        if first < centre:
            chain = runs[np.argsort(starts[runs], kind="stable")]
            rows = np.arange(first, centre + 1)
            chains.append((columns[chain], rows, starts[chain].searchsorted(rows, "right")))
        if (rows := np.arange(centre + (first < centre), last)).size:
            chain = runs[np.argsort(-stops[runs], kind="stable")]
            chains.append((columns[chain], rows, (-stops[chain]).searchsorted(-rows)))
    return _packed(chains, n)


def _packed(chains: list[tuple[Array, Array, Array]], n: int) -> ChainPlan:
    sources = np.concatenate([chain for chain, _, _ in chains])
    beginnings = np.cumsum([0] + [len(chain) for chain, _, _ in chains[:-1]])
    continues = np.ones(len(sources), bool)
    continues[beginnings] = False
    filled = np.zeros(n, "int64")
    width = np.bincount(np.concatenate([rows for _, rows, _ in chains])).max()
    targets = np.full((n, width), -1, "int32")
    for beginning, (_, rows, counts) in zip(beginnings, chains, strict=True):
        targets[rows, filled[rows]] = beginning + counts - 1
        filled[rows] += 1
    return ChainPlan(sources.astype("int32"), continues, targets)
