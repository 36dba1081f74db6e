"""The stages over features for few long rows, where vectors run along the features.

Copying a block of columns pays only if many rows use it, and a tile only if it is full.
"""

from pytensor_fastpath.pairwise.emit import COMBINE, LoopAlongFeatures, TileIndex, block, number
from pytensor_fastpath.pairwise.terms import IDENTITIES, Target, Term


def _for_each_pair(lines: list[str]) -> list[str]:
    """A column's features stay in the cache for all rows of the tile."""
    return block("for j in range(count)", block("for r in range(rows)", ["row = i + r", *lines]))


def feature_stage(loop: LoopAlongFeatures, term: Term, d: str, tile: str) -> list[str]:
    """One sum over the features. The last vector overlaps the one before, and is masked."""
    [summand], reduction = term.args, term.op.removeprefix("feature_")
    start, combine = number(IDENTITIES[reduction]), COMBINE[reduction].format
    for total, k in (("even", "k"), ("odd", "k + lanes")):
        loop.inside.append(
            f"{total} = {loop.accumulated(total, summand, TileIndex(k=k), reduction)}"
        )
    whole, loop.inside = loop.inside, ["last = min(k, " + d + " - lanes)"]
    value = loop.value(summand, TileIndex(k="last"))
    unseen = f"select(load(lane_numbers, 0) >= Given.dtype(k - last), {value}, {start})"
    both = combine("even", "odd")
    chunk = [
        f"high = min(low + CHUNK * lanes, {d})",
        "paired = high - (high - low) % (2 * lanes)",
        f"even = {start}",
        f"odd = {start}",
        *block("for k in range(low, paired, 2 * lanes)", whole),
        *block(
            "for k in range(paired, high, lanes)", [*loop.inside, f"odd = {combine('odd', unseen)}"]
        ),
        f"result += lane_sum({both})"
        if reduction == "sum"
        else f"result = extreme_lane({both}, result, 1.0, spare)",
    ]
    return _for_each_pair(
        [
            *loop.before,
            f"result = np.float64({'0.0' if reduction == 'sum' else '-INFINITY'})",
            *block(f"for low in range(0, {d}, CHUNK * lanes)", chunk),
            f"{tile}[np.uint64(r * pitch + j)] = result",
        ]
    )


def keeping_stage(loop: LoopAlongFeatures, targets: dict[int, Target], d: str) -> list[str]:
    """Sums over rows or columns for each feature. A pair's terms pass through `line{n}`."""
    loop.inside.append("last = min(k, high - lanes)")
    additions = []
    for n, target in targets.items():
        value = loop.value(target.term, TileIndex(k="last"))
        loop.inside.append(f"store(line{n}, last - low + lanes, {value})")
        point = {"k": "0", "ik": "row", "jk": "(first + j)"}[target.kept]
        additions.append(f"add_to(out{n}, {point} * {d} + low, line{n}, lanes, high - low)")
    chunk = [
        f"high = min(low + LINE, {d})",
        *block("for k in range(low, high, lanes)", loop.inside),
        *additions,
    ]
    return _for_each_pair([*loop.before, *block(f"for low in range(0, {d}, LINE)", chunk)])
