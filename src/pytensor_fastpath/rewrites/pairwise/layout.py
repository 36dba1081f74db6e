"""The shapes in a formula: where each length comes from, and which must agree."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pytensor_fastpath.rewrites.pairwise import costs
from pytensor_fastpath.rewrites.pairwise.values import (
    EQ,
    FEATURE_MAX,
    OVER_FEATURES,
    PACKED,
    RUNS,
    PairValue,
    Target,
    feature_leaves,
    leaf,
    spelled,
    substituted,
    walk,
)

MISMATCH = "Shape mismatch in a computation over pairs: the {} differ in number"
NO_PAIRS = "zero-size array to a reduction that has no identity"
NAMES = {"i": "rows", "j": "columns", "k": "features"}

Place = tuple[int, int]  # an input, and one of its axes


class Layout:
    """The targets of one node, whose leaves are the numbers of its inputs."""

    def __init__(
        self,
        targets: Sequence[Target],
        dtype: str,
        shapes: Sequence[Sequence[Any]],
        twins: Sequence[int],
    ) -> None:
        self.targets, self.dtype, self.shapes = targets, dtype, shapes
        self.twins = twins  # for each input, the first that is the same variable
        self.terms = walk(target.term for target in targets)
        self.leaves = sorted((t for t in self.terms if t.leaf), key=lambda t: t.leaf)
        self.axes = [part.leaf.axes for part in self.leaves]
        self.axes += [RUNS] * (len(shapes) - len(self.axes))
        # A formula may hold several sets of features, each with a number of its own.
        self.summands = [term.args[0] for term in self.terms if term.op in OVER_FEATURES]
        self.summands += [target.term for target in targets if "k" in target.kept]

    @cached_property
    def text(self) -> str:
        return spelled(self.targets)

    @cached_property
    def compared(self) -> set[PairValue]:
        """The terms whose every bit counts, as a maximum is found again by equality."""
        roots = [target.term for target in self.targets if target.reduction != "sum"]
        return set(walk(roots + [t for t in self.terms if t.op in (EQ, FEATURE_MAX)]))

    def by_variable(self, term: PairValue) -> PairValue:
        """The term with one source for all inputs that are the same variable."""
        sources = {p: leaf(self.twins[p.leaf.source], p.leaf.axes) for p in self.leaves}
        return substituted(term, sources.get)

    def places(self, axis: str, summand: PairValue | None = None) -> list[Place]:
        """The input axes along i, j or a summand's k. Those of static length come first."""
        parts = feature_leaves(summand) if summand and axis == "k" else self.leaves
        matches = [(n, axes.index(axis)) for n, axes, _ in (p.leaf for p in parts) if axis in axes]
        return sorted(matches, key=lambda place: self.shapes[place[0]][place[1]] is None)

    def agreements(self) -> list[tuple[str, tuple[Place, ...]]]:
        """The sets of places whose lengths must be equal, each with its error message."""
        groups = [(axis, self.places(axis)) for axis in "ij"]
        groups += [("k", self.places("k", summand)) for summand in self.summands]
        return list(
            dict.fromkeys((MISMATCH.format(NAMES[a]), tuple(places)) for a, places in groups)
        )

    def non_empty(self) -> list[Place]:
        """The places whose length must not be zero."""
        strict = [target for target in self.targets if target.needs_pairs]
        sets = [self.places(axis) for target in strict for axis in "ij" if axis not in target.kept]
        sets += [self.places("k", t.args[0]) for t in self.terms if t.op == FEATURE_MAX]
        return [places[0] for places in sets]

    def check(self, shapes: Sequence[Sequence[int]]) -> None:
        for message, places in self.agreements():
            if len(lengths := {shapes[n][axis] for n, axis in places}) > 1:
                raise ValueError(f"{message}: {' and '.join(map(str, sorted(lengths)))}")
        if any(shapes[n][axis] == 0 for n, axis in self.non_empty()):
            raise ValueError(NO_PAIRS)

    def length(
        self, shapes: Sequence[Sequence[Any]], axis: str, summand: PairValue | None = None
    ) -> Any:
        n, place = self.places(axis, summand)[0]
        return shapes[n][place]

    def unrolled(self, summand: PairValue) -> int:
        """The number of features, if they are few enough to need no loop. Otherwise 0."""
        count = self.length(self.shapes, "k", summand)
        return count if count is not None and count <= costs.UNROLLED_FEATURES else 0

    def output_shapes(self, shapes: Sequence[Sequence[Any]], packed: Any = None) -> list[Any]:
        return [
            tuple(
                packed if a == PACKED else self.length(shapes, a, target.term) for a in target.kept
            )
            for target in self.targets
        ]
