"""Interleaved accesses: each lane reads or writes a few neighbours, such as a row of a matrix.

One short vector for each lane and a transpose cost a third of what single entries do.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from pytensor_fastpath.compiler.ir.expressions import Expr, Op, apply
from pytensor_fastpath.compiler.ir.vectors import across_lanes, shuffle

T = TypeVar("T")


def runs(accesses: Iterable[tuple[Hashable, Expr, T]], lanes: int) -> Iterator[list[T]]:
    """The accesses of one group whose offsets are neighbours, in runs of 1, 2, 4 … `lanes`."""
    rows: dict[Hashable, list[tuple[int, T]]] = defaultdict(list)
    for group, offset, access in accesses:
        is_shifted = offset.op is Op.ADD and offset.args[1].op is Op.CONSTANT
        base, shift = (offset.args[0], offset.args[1].value) if is_shifted else (offset, 0)
        rows[group, base].append((shift, access))
    for row in rows.values():
        row.sort(key=lambda pair: pair[0])
        while row:
            first, width = row[0][0], lanes
            while [shift for shift, _ in row[:width]] != list(range(first, first + width)):
                width //= 2
            yield [access for _, access in row[:width]]
            del row[:width]


def columns(rows: Sequence[Expr]) -> list[Expr]:
    """Transposes: takes one short vector for each lane, and gives one vector for each column."""
    vectors = list(rows)
    while vectors[0].lanes < len(rows):
        vectors = [shuffle(pair, range(2 * pair[0].lanes)) for pair in _pairs(vectors)]
    for _ in range(len(vectors).bit_length() - 1):
        halves = range(0, 2 * len(rows), 2), range(1, 2 * len(rows), 2)
        vectors = [shuffle(pair, half) for half in halves for pair in _pairs(vectors)]
    return vectors


def rows(columns: Sequence[Expr]) -> list[Expr]:
    """The inverse of `columns`."""
    vectors, width, lanes = list(columns), len(columns), columns[0].lanes
    zipped = [n + lanes * second for n in range(lanes) for second in (0, 1)]
    for _ in range(width.bit_length() - 1):
        pairs = zip(vectors[: width // 2], vectors[width // 2 :], strict=True)
        vectors = [
            shuffle(pair, half) for pair in pairs for half in (zipped[:lanes], zipped[lanes:])
        ]
    return [shuffle([x], range(n, n + width)) for x in vectors for n in range(0, lanes, width)]


def across_columns(op: Op, columns: Sequence[Expr]) -> Expr:
    """Reduces the lanes of each column, to a vector with one entry for each."""
    vectors, lanes = list(columns), columns[0].lanes
    halves = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    if len(vectors) == 1:
        return across_lanes(op, vectors[0])
    while len(vectors) > 1:
        vectors = [apply(op, *(shuffle(pair, half) for half in halves)) for pair in _pairs(vectors)]
    [x] = vectors
    while x.lanes > len(columns):
        x = apply(op, *(shuffle([x], range(first, x.lanes, 2)) for first in (0, 1)))
    return x


def _pairs(vectors: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
    return zip(vectors[::2], vectors[1::2], strict=True)
