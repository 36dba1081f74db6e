"""Prints terms as statements on vectors, in the kernel language."""

from collections.abc import Iterator
from typing import NamedTuple

from pytensor_fastpath.backends.vectors import LIBRARY
from pytensor_fastpath.pairwise.costs import VECTOR_CALLS
from pytensor_fastpath.pairwise.layout import Layout
from pytensor_fastpath.pairwise.terms import CONDITIONS, OVER_FEATURES, Term

_SPELLINGS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "neq": "{} != {}"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}"},
    **{"sqr": "{0} * {0}", "abs": "magnitude({})", "sqrt": "root({})"},
    **{"switch": "select({}, {}, {})", "number": "select({}, 1.0, 0.0)"},
    **{name: f"vector_{name}({{}}, {{}})" for name in ("maximum", "minimum")},
    **{name: f"lanewise_{name}({', '.join(['{}'] * n)})" for name, n in LIBRARY.items()},
    **{name: f"vector_{name}({{}})" for name in VECTOR_CALLS},
}
COMBINE = {"sum": "{} + {}", "max": _SPELLINGS["maximum"], "min": _SPELLINGS["minimum"]}


def number(value: float) -> str:
    text = repr(value).replace("inf", "INFINITY").replace("nan", "NOT_A_NUMBER")
    return f"splat(Given.dtype({text}))"


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines or ["pass"]]


def block(header: str, lines: list[str]) -> list[str]:
    return [f"{header}:", *indented(lines)]


class TileIndex(NamedTuple):
    """A row of the tile, that row's number in the inputs, and a feature. The column is `j`."""

    r: str = "r"
    row: str = "row"
    k: str = "k"


class Loop:
    """The statements of one loop over `axis`. What does not vary along it goes before it."""

    def __init__(
        self, layout: Layout, tiles: dict[Term, str], axis: str, numbers: Iterator[int]
    ) -> None:
        self._numbers = numbers  # shared, since Numba gives a name one type in a whole function
        self.layout, self.axis = layout, axis
        self.tiles = tiles  # the terms that an earlier loop left in a tile
        self.before: list[str] = []
        self.inside: list[str] = []
        self.totals: list[str] = []  # the names that it accumulates in
        self._names: dict[tuple[Term, str, str], str] = {}

    def assign(self, expression: str, varies: bool = True) -> str:
        name = f"v{next(self._numbers)}"
        (self.inside if varies else self.before).append(f"{name} = {expression}")
        return name

    def value(self, term: Term, at: TileIndex) -> str:
        key = (term, at.r * ("i" in term.axes or term in self.tiles), at.k * ("k" in term.axes))
        if key not in self._names:
            self._names[key] = self.assign(self._expression(term, at), self.axis in term.axes)
        return self._names[key]

    def accumulated(self, total: str, term: Term, at: TileIndex, reduction: str = "sum") -> str:
        """An expression for `total` with the term taken in."""
        if reduction == "sum" and term.op in ("mul", "sqr") and term not in self.tiles:
            return (
                f"fused({self.value(term.args[0], at)}, {self.value(term.args[-1], at)}, {total})"
            )
        return COMBINE[reduction].format(total, self.value(term, at))

    def _expression(self, term: Term, at: TileIndex) -> str:
        if term in self.tiles:
            column = "j" if "j" in term.axes else "0"  # or it stands before the loop over j
            loaded = f"load({self.tiles[term]}, {at.r} * pitch + {column})"
            return f"{loaded} != 0.0" if term.op in CONDITIONS else loaded
        if term.op == "constant":
            return number(float(term.payload))
        if term.op == "index":
            return "load(columns, j)" if term.payload == "j" else f"splat(Given.dtype({at.row}))"
        if term.op == "leaf":
            return self._leaf(term.payload.source, term.payload.axes, at)
        if term.op in OVER_FEATURES:
            return self._unrolled(term, at)
        args = [self.value(arg, at) for arg in term.args]
        if term.op == "single":
            return f"to_single({args[0]})" if self.layout.dtype == "float64" else args[0]
        return _SPELLINGS[term.op].format(*args)

    def _leaf(self, n: int, axes: str, at: TileIndex) -> str:
        if "j" in axes:
            return f"load(block{n}, {f'{at.k} * pitch + j' if 'k' in axes else 'j'})"
        offset = {"": "0", "i": at.row, "k": at.k, "ik": f"{at.row} * d{n} + {at.k}"}[axes]
        return f"spread(flat{n}, {offset})"

    def _unrolled(self, term: Term, at: TileIndex) -> str:
        [summand], reduction = term.args, term.op.removeprefix("feature_")
        total = self.value(summand, at._replace(k="0"))
        for k in range(1, self.layout.unrolled(summand)):
            step = self.accumulated(total, summand, at._replace(k=str(k)), reduction)
            total = self.assign(step, self.axis in term.axes)
        return total


class LoopAlongFeatures(Loop):
    """A loop for one pair, with a run of its features in the lanes, read where they lie."""

    def _expression(self, term: Term, at: TileIndex) -> str:
        if term in self.tiles:
            value = f"spread({self.tiles[term]}, {at.r} * pitch + j)"
            return f"{value} != 0.0" if term.op in CONDITIONS else value
        if term.op == "index" and term.payload == "j":
            return "spread(columns, j)"
        if term.op == "leaf" and "k" in (axes := term.payload.axes):
            n, point = term.payload.source, {"k": "0", "ik": at.row, "jk": "(first + j)"}[axes]
            is_unrolled = at.k.isdigit()  # a sum over a few other features, the same in all lanes
            return f"{'spread' if is_unrolled else 'load'}(flat{n}, {point} * d{n} + {at.k})"
        if term.op == "leaf" and term.payload.axes == "j":
            return f"spread(block{term.payload.source}, j)"
        return super()._expression(term, at)
