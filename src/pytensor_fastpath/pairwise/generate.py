"""Makes the loop for a formula, in the kernel language.

Columns are taken in blocks, whose operands are copied so that vectors run along them. For each tile
of a few rows, the stages run in turn and hand their values on in scratch tiles: sums over many
features, then the formula pair by pair, then the sums that keep many features. Few features need no
stage of their own, and stay in registers. `long_rows` has those stages for few rows.
"""

from functools import cache
from itertools import count

from pytensor_fastpath.backends import language, vector_math, vectors
from pytensor_fastpath.backends.specialise import Program, specialise_source
from pytensor_fastpath.pairwise import algebra, costs, kernels, long_rows
from pytensor_fastpath.pairwise.emit import (
    COMBINE,
    Loop,
    LoopAlongFeatures,
    TileIndex,
    block,
    number,
)
from pytensor_fastpath.pairwise.kernels import ROWS
from pytensor_fastpath.pairwise.layout import MISMATCH, NO_PAIRS, Layout, Place
from pytensor_fastpath.pairwise.terms import (
    IDENTITIES,
    OVER_FEATURES,
    PACKED,
    PAIR,
    RUNS,
    Target,
    Term,
    as_number,
    feature_leaves,
    walk,
)

_NAMESPACE = {**vars(language), **vars(vectors), **vars(vector_math), **vars(kernels)}
_TILE = "i, rows, first, count, {}, pitch"
_COLUMNS = "for j in range(0, count, lanes)"
# The rows of a tile whose sums are in registers at once. The next such group finds its columns in
# the first-level cache.
_GROUP = [TileIndex(f"(g + {r})", f"row{r}") for r in range(vectors.ACCUMULATORS)]
_LANE_NUMBERS = ["lane_numbers = workspace(MAX_LANES)", "count_from(0, MAX_LANES, lane_numbers)"]
# A narrower block would spend its time adding up the lanes of its rows' sums.
_NARROWEST, _NARROWEST_FOR_ROW_SUMS, _WIDEST_TO_MIRROR = 32, 128, 64


@cache
def generate(layout: Layout) -> Program:
    source = "\n".join(_Generator(layout).function())
    return specialise_source(source, _NAMESPACE, **vector_math.constants(layout.dtype))


def _by_groups(lines: list[str]) -> list[str]:
    rows = [f"{at.row} = min(i + {at.r}, n - 1)" for at in _GROUP]
    return block(f"for g in range(0, {ROWS}, {len(_GROUP)})", rows + lines)


def _length(place: Place) -> str:
    return f"x{place[0]}.shape[{place[1]}]"


class _Generator:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.targets = layout, dict(enumerate(layout.targets))
        self.tiles: dict[Term, str] = {}
        self.numbers = count()
        self.setup: list[str] = []
        self.starts: list[str] = []  # of each block
        self.looped_sums = [
            t for t in layout.terms if t.op in OVER_FEATURES and self._loops(t.args[0])
        ]
        self.looped_targets = {
            n: s for n, s in self.targets.items() if "k" in s.kept and self._loops(s.term)
        }
        self.mirrors = bool(self.looped_sums) and all(
            target.kept == "ij" and algebra.is_symmetric(layout.by_variable(target.term))
            for target in layout.targets
        )

    def _loop(self, axis: str) -> Loop:
        return Loop(self.layout, dict(self.tiles), axis, self.numbers)

    def _along_features(self) -> LoopAlongFeatures:
        return LoopAlongFeatures(self.layout, dict(self.tiles), "k", self.numbers)

    def _is_long(self, summand: Term) -> str:
        """The test for long rows. It is a constant where the shapes decide."""
        known = self.layout.has_long_rows(summand)
        return f"long{self.layout.places('k', summand)[0][0]}" if known is None else str(known)

    def _by_length(self, summand: Term, long: list[str], tiled: list[str]) -> list[str]:
        return [*block(f"if {self._is_long(summand)}", long), *block("else", tiled)]

    def _loops(self, summand: Term) -> bool:
        return not self.layout.unrolled(summand)

    def _features(self, summand: Term) -> str:
        return f"d{self.layout.places('k', summand)[0][0]}"

    def _scratch(self, name: str, rows: object) -> str:
        self.setup.append(f"{name} = workspace({rows} * pitch)")
        return name

    def _tile(self, term: Term) -> str:
        return self._scratch(f"tile{len(self.setup)}", ROWS)

    def function(self) -> list[str]:
        per_block, per_tile = self._operands()
        results, flushes, writes = self._results()
        tile = [*per_tile, *self._stages(), *writes]
        if self.looped_sums or self.looped_targets:
            tile.append("check_signals()")
        else:
            flushes.append("check_signals()")
        tiles = block(
            f"for i in range(top, min(top + CHUNK, n), {ROWS})",
            [f"rows = min({ROWS}, n - i)", *tile],
        )
        chunks = block(
            f"for top in range({'first' if self.mirrors else 0}, n, CHUNK)", tiles + flushes
        )
        blocks = [
            "count = min(width, m - first)",
            "count_from(first, count + MAX_LANES - 1, columns)",
        ]
        body = [
            *self._lengths(),
            *self.setup,
            *block("for first in range(0, m, width)", [*blocks, *per_block, *self.starts, *chunks]),
            f"return {', '.join(results)}",
        ]
        return block(
            f"def pair_map({', '.join(f'x{n}' for n in range(len(self.layout.axes)))})", body
        )

    def _lengths(self) -> list[str]:
        layout, lines = self.layout, []
        for message, (first, *others) in layout.agreements():
            if differ := " or ".join(f"{_length(first)} != {_length(other)}" for other in others):
                lines += block(f"if {differ}", [f"raise ValueError({message!r})"])
        for place in layout.non_empty():
            lines += block(f"if {_length(place)} == 0", [f"raise ValueError({NO_PAIRS!r})"])
        lines += [f"{name} = {_length(layout.places(axis)[0])}" for name, axis in ("ni", "mj")]
        lines.append(f"few = min(n, m) < {costs.FEW_ROWS}")
        featured = {n: axes for n, axes in enumerate(layout.axes) if "k" in axes}
        for n, axes in featured.items():
            known = layout.shapes[n][-1]
            lines.append(f"d{n} = {_length((n, len(axes) - 1)) if known is None else known}")
            lines.append(f"long{n} = d{n} >= max(MAX_LANES, 2 * min(n, m)) and few")
        panels = " + ".join(f"d{n}" for n, axes in featured.items() if "j" in axes) or "0"
        by_row = any("j" not in target.kept for target in self.looped_targets.values())
        least = _NARROWEST_FOR_ROW_SUMS if by_row else _NARROWEST
        most = _WIDEST_TO_MIRROR if self.mirrors else kernels.WIDEST
        return [
            *lines,
            f"width = block_width({panels}, {least}, {most})",
            "pitch = min(width, m + MAX_LANES - 1 - (m + MAX_LANES - 1) % MAX_LANES) + MAX_LANES",
            "columns = workspace(pitch)",
            "spare = workspace(MAX_LANES)",
            "lanes = lane_count(columns)",
            *(_LANE_NUMBERS if any(self._is_long(s) != "False" for s in layout.summands) else []),
            *([f"offsets = run_offsets(x{len(layout.axes) - 1})"] if RUNS in layout.axes else []),
        ]

    def _operands(self) -> tuple[list[str], list[str]]:
        """What copies the operands for a block of columns, and for a tile."""
        per_block, per_tile = [], []
        for n, part in enumerate(self.layout.leaves):
            axes = part.payload.axes
            if axes not in ("jk", "ij"):
                self.setup.append(f"flat{n} = flat(x{n})")
            if axes == "j":
                per_block.append(f"copy(flat{n}, first, count, {self._scratch(f'block{n}', 1)}, 0)")
            elif axes == "jk":
                long = self._is_long(part)
                panel = self._scratch(f"block{n}", f"(0 if {long} else d{n})")
                pack = f"pack_features(x{n}, first, count, {panel}, pitch)"
                per_block += block(f"if not {long}", [pack])
                if any(self._is_long(summand) != "False" for summand in self.layout.summands):
                    rows = f"m if {long} else 0" if self._loops(part) else "m"
                    self.setup.append(f"flat{n} = flat(x{n}[0 : ({rows})])")
            elif part.axes == PAIR:
                self.tiles[part] = self._tile(part)
                tile = _TILE.format(self.tiles[part])
                per_tile.append(
                    f"read_tile(x{n}, {tile})"
                    if axes == "ij"
                    else f"read_runs(flat{n}, {self._runs}, {tile})"
                )
            if axes == PACKED:
                self.setup += block(
                    f"if flat{n}.size != offsets[n]",
                    [f"raise ValueError({MISMATCH.format('pairs')!r})"],
                )
        return per_block, per_tile

    @property
    def _runs(self) -> str:
        return f"x{len(self.layout.axes) - 1}, offsets"

    def _results(self) -> tuple[list[str], list[str], list[str]]:
        """The returned expressions, what ends a chunk of rows, and what ends a tile."""
        results, flushes, writes = [], [], []
        for n, target in self.targets.items():
            out = f"out{n}"
            features = self._features(target.term) if "k" in target.kept else "1"
            shape = [
                {"i": "n", "j": "m", "k": features, PACKED: "offsets[n]"}[a] for a in target.kept
            ]
            as_tuple = f"({''.join(f'{length}, ' for length in shape)})"
            if target.is_stored:
                dtype = "bool_" if target.dtype == "bool" else target.dtype
                self.setup.append(f"{out} = np.empty({as_tuple}, np.{dtype})")
                tile = _TILE.format(self._scratch(f"sums{n}", ROWS))
                writes.append(
                    f"write_tile({out}, {tile})"
                    if target.kept == "ij"
                    else f"write_runs({out}, {self._runs}, {tile})"
                )
                if self.mirrors:
                    writes += block("if i >= first + count", [f"mirror_tile({out}, {tile})"])
                results.append(out)
                continue
            identity = {"sum": "0.0", "max": "-INFINITY", "min": "INFINITY"}[target.reduction]
            self.setup.append(f"{out} = filled({' * '.join(shape) or 1}, {identity})")
            results.append(f"{out}.reshape({as_tuple})")
            if "j" in target.kept:
                if "k" in target.kept:
                    features = f"(0 if {self._is_long(target.term)} else {features})"
                sums = self._scratch(f"sums{n}", features)
                if target.reduction == "sum":
                    flushes.append(f"add_columns({out}, {features}, first, count, {sums}, pitch)")
                else:
                    self.starts.append(f"copy({out}, first, count, {sums}, 0)")
                    flushes.append(f"copy({sums}, 0, count, {out}, first)")
        return results, flushes, writes

    def _carried(self, summands: list[Term]) -> list[Term]:
        """What a loop over features reads that does not vary by feature, and is yet to be made."""
        found = walk(summands, stop=lambda term: "k" not in term.axes)
        return [
            t
            for t in found
            if "k" not in t.axes and t.args and "j" in t.axes and t not in self.tiles
        ]

    def _stages(self) -> list[str]:
        lines = []
        roots = [target.term for target in self.layout.targets]
        skip = [g for g in _common_guards(roots) if not set(walk([g])) & set(self.looped_sums)]
        skips = (
            skip
            and self.looped_sums
            and not any(s.is_stored or s.reduction != "sum" for s in self.layout.targets)
        )
        search = self._search(algebra.all_of(skip)) if skips else None
        for term in self.looped_sums:
            if carried := self._carried([term.args[0]]):
                lines += self._pair_stage({}, carried)
            [summand], tile = term.args, self._tile(term)
            long = long_rows.feature_stage(
                self._along_features(), term, self._features(summand), tile
            )
            lines += self._by_length(summand, long, self._feature_stage(term, tile))
            self.tiles[term] = tile
        direct = {n: target for n, target in self.targets.items() if n not in self.looped_targets}
        lines += self._pair_stage(
            direct, self._carried([s.term for s in self.looped_targets.values()])
        )
        groups: dict[frozenset[Term], dict[int, Target]] = {}
        for n, target in self.looped_targets.items():
            groups.setdefault(frozenset(feature_leaves(target.term)), {})[n] = target
        for group in groups.values():
            summand = next(iter(group.values())).term
            if self._is_long(summand) != "False":
                self.setup += [f"line{n} = workspace(LINE + MAX_LANES)" for n in group]
            long = long_rows.keeping_stage(self._along_features(), group, self._features(summand))
            lines += self._by_length(summand, long, self._keeping_stage(group))
        return [*search, *block("if live", lines)] if search else lines

    def _search(self, guard: Term) -> list[str]:
        """Whether the mask leaves any pair of the tile."""
        loop = self._loop("j")
        loop.inside.append(f"live = live or any_lane({loop.value(guard, TileIndex())})")
        row = ["row = i + r", *loop.before, *block(_COLUMNS, loop.inside)]
        return ["live = False", *block("for r in range(rows)", row)]

    def _feature_stage(self, term: Term, tile: str) -> list[str]:
        """One sum over many features, for all rows of the tile at once."""
        [summand], reduction = term.args, term.op.removeprefix("feature_")
        loop, d, start = self._loop("k"), self._features(summand), number(IDENTITIES[reduction])
        places = [(f"{tile}, {at.r} * pitch + j", f"sum_{at.row}") for at in _GROUP]
        for at, (_, s) in zip(_GROUP, places, strict=True):
            loop.inside.append(f"{s} = {loop.accumulated(s, summand, at, reduction)}")
        add = [f"{s} = {COMBINE[reduction].format(s, f'load({place})')}" for place, s in places]
        column = [
            *loop.before,
            *(f"{s} = {start}" for _, s in places),
            *block(f"for k in range(low, min(low + CHUNK, {d}))", loop.inside),
            *block("if low > 0", add),
            *(f"store({place}, {s})" for place, s in places),
        ]
        return block(
            f"for low in range(0, max({d}, 1), CHUNK)", block(_COLUMNS, _by_groups(column))
        )

    def _pair_stage(self, targets: dict[int, Target], carried: list[Term]) -> list[str]:
        """The formula, one row of the tile at a time."""
        loop = self._loop("j")
        stores = {f"sums{n}": target.term for n, target in targets.items() if target.is_stored}
        for term in carried:
            self.tiles[term] = self._tile(term)
            stores[self.tiles[term]] = as_number(term)
        reduced = {n: target for n, target in targets.items() if not target.is_stored}
        sums_only = all(target.reduction == "sum" for target in reduced.values())
        guards = _common_guards([*stores.values(), *(s.term for s in reduced.values())])
        guard = loop.value(algebra.all_of(guards), TileIndex()) if guards and sums_only else None
        head, loop.inside = loop.inside, []
        after = []
        for n, target in reduced.items():
            for k in range(self.layout.unrolled(target.term) if "k" in target.kept else 1):
                after += self._reduce(loop, n, target, [TileIndex(k=str(k))])
        for tile, term in stores.items():
            loop.inside.append(f"store({tile}, r * pitch + j, {loop.value(term, TileIndex())})")
        body, (saving, restoring) = loop.inside, self._without_spare_lanes(loop)
        if guard:
            zeros = [f"store({tile}, r * pitch + j, {number(0.0)})" for tile in stores]
            body = [*block(f"if any_lane({guard})", body), *block("else", zeros)]
        row = [
            "row = i + r",
            *loop.before,
            *block(_COLUMNS, saving + head + body),
            *restoring,
            *after,
        ]
        return block("for r in range(rows)", row) if targets or carried else []

    def _keeping_stage(self, targets: dict[int, Target]) -> list[str]:
        """Sums over rows or columns for each of many features. The edges go row by row."""
        features = self._features(next(iter(targets.values())).term)

        def sums(rows: list[TileIndex], columns: str, is_edge: bool) -> list[str]:
            loop = self._loop("j")
            after = [line for n, s in targets.items() for line in self._reduce(loop, n, s, rows)]
            saving, restoring = self._without_spare_lanes(loop) if is_edge else ([], [])
            inside = block(f"for j in range({columns}, lanes)", saving + loop.inside)
            body = [*loop.before, *inside, *restoring, *after]
            return block(f"for k in range({features})", body if is_edge else _by_groups(body))

        edges = ["row = i + r", *sums([TileIndex()], "full, count", True)]
        return [
            f"full = count - count % lanes if rows == {ROWS} else 0",
            *block("if full > 0", sums(_GROUP, "0, full", False)),
            *block("for r in range(rows if full < count else 0)", edges),
        ]

    def _without_spare_lanes(self, loop: Loop) -> tuple[list[str], list[str]]:
        """What starts each step of the loop and what follows it, to undo what the lanes past the
        last column add to its totals. Masking every step would take a tenth of the time."""
        if not loop.totals:
            return [], []
        saved = f"saved{len(self.setup)}"
        self.setup.append(f"{saved} = workspace({len(loop.totals)} * MAX_LANES)")
        places = {total: f"{saved}, {n} * MAX_LANES" for n, total in enumerate(loop.totals)}
        saves = [f"store({place}, {total})" for total, place in places.items()]
        restores = [
            f"{total} = select(real, {total}, load({place}))" for total, place in places.items()
        ]
        real = "real = load(columns, count - count % lanes) < first + count"
        return block("if j + lanes > count", saves), block(
            "if count % lanes > 0", [real, *restores]
        )

    def _reduce(self, loop: Loop, n: int, target: Target, rows: list[TileIndex]) -> list[str]:
        """Take the target's term in, for each of the rows. Returns what must follow the loop."""

        k = rows[0].k
        if "j" in target.kept:  # the lanes past the last column are never read
            place = f"sums{n}, {f'{k} * pitch + j' if 'k' in target.kept else 'j'}"
            total = loop.assign(f"load({place})")
            for at in rows:
                total = loop.assign(loop.accumulated(total, target.term, at, target.reduction))
            loop.inside.append(f"store({place}, {total})")
            return []
        after = []
        for at in rows:
            total = f"total{next(self.numbers)}"
            loop.before.append(f"{total} = {number(IDENTITIES[target.reduction])}")
            loop.inside.append(
                f"{total} = {loop.accumulated(total, target.term, at, target.reduction)}"
            )
            loop.totals.append(total)
            place = {"": "0", "i": at.row, "k": k}.get(
                target.kept
            ) or f"{at.row} * {self._features(target.term)} + {k}"
            out, sign = f"out{n}[np.uint64({place})]", 1.0 if target.reduction == "max" else -1.0
            if target.reduction == "sum":
                after.append(f"{out} += lane_sum({total})")
            else:
                after.append(f"{out} = extreme_lane({total}, {out}, {sign}, spare)")
        return after


def _common_guards(roots: list[Term]) -> list[Term]:
    """The masks outside which all the terms are zero, and that are worth a test."""
    guards = algebra.guards(roots)
    first = guards[roots[0]] if roots else ()
    return [
        g for g in first if g is not algebra.OFF_DIAGONAL and all(g in guards[r] for r in roots)
    ]
