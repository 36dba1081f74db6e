"""The stages over the inner axis for few long rows, where the lanes run along that axis.

Copying a block of columns pays only if many rows use it, and a tile only if it is full.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from pytensor_fastpath.compiler.ir.expressions import (
    FALSE,
    Buffer,
    Expr,
    Op,
    accumulated,
    apply,
    cast,
    identity,
    load,
    minimum,
    select,
)
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.traversal import substituted
from pytensor_fastpath.compiler.ir.vectors import across_lanes, lane_numbers
from pytensor_fastpath.compiler.schedule.hoisting import hoisting_loop
from pytensor_fastpath.compiler.schedule.lanes import Write, vectorised
from pytensor_fastpath.compiler.schedule.tiled.nest import INNER
from pytensor_fastpath.compiler.schedule.tiled.tile import COUNT, IN_TILE, ROWS, C, R, Tile

_CHUNK = 64  # vectors; a shorter run of a row is too short for the CPU to prefetch


@contextmanager
def _each_entry(tile: Tile) -> Iterator[None]:
    """A column's operands stay in the cache for all rows of the tile."""
    with tile.code.loop(C, 0, COUNT), tile.code.loop(R, 0, ROWS):
        yield


def _in_lanes(tile: Tile, value: Expr) -> Expr:
    return vectorised(substituted(tile.staged([value], False), IN_TILE)[0], INNER, tile.lanes)


def _last_vector(value: Expr, op: Op, start: Expr, length: Expr) -> Expr:
    """It may overlap the one before, and leaves out what lies before `start`."""
    first = minimum(start, length - value.lanes)
    is_new = lane_numbers(value.lanes, "int32") >= cast(start - first, "int32")
    return select(is_new, substituted([value], {INNER: first})[0], identity(op, value.dtype))


@contextmanager
def _each_block(tile: Tile, side: int) -> Iterator[list[tuple[Expr, dict[Expr, Expr]]]]:
    """Square blocks of entries, which share their loads. Each comes with its place in the tile.

    An entry past the edge repeats the last row or column, and has a spare place of its own.
    """
    with tile.code.loop(C, 0, COUNT, side), tile.code.loop(R, 0, ROWS, side):
        yield [
            (
                tile.place + (r * tile.pitch + c),
                {R: minimum(R + r, ROWS - 1) if r else R, C: minimum(C + c, COUNT - 1) if c else C},
            )
            for r, c in product(range(side), repeat=2)
        ]


def reduce_inner(tile: Tile, reduction: Expr, into: Buffer) -> None:
    code, nest, op = tile.code, tile.nest, reduction.payload.op
    value = _in_lanes(tile, reduction.args[0])
    results = tile.new("float64" if value.is_float else value.dtype)
    with _each_entry(tile):
        code.store(results, tile.place, identity(op, results.dtype))
    # A cheap formula waits for its loads, most of which straddle two cache lines.
    is_cheap = table.inlined([value]) == [value] and tile.sums_in_registers >= 8
    in_squares = (nest.rows > 1) & (nest.columns > 1) if is_cheap else FALSE
    for side, applies in ((2, in_squares), (1, ~in_squares)):
        if applies is not FALSE:
            with code.when(applies):
                _reduce_by_blocks(tile, reduction, value, side, results)
    with _each_entry(tile):
        code.store(into, tile.place, load(results, tile.place))


def _reduce_by_blocks(tile: Tile, reduction: Expr, value: Expr, side: int, results: Buffer) -> None:
    code, lanes, (op, _, length) = tile.code, tile.lanes, reduction.payload
    [hot], start = table.inlined([value]), identity(op, value.dtype)
    # Chunk by chunk, the rows stay in the nearest cache for all columns.
    with code.loop("low", 0, length, _CHUNK * lanes) as low, _each_block(tile, side) as entries:
        high = minimum(low + _CHUNK * lanes, length)
        paired = high - (high - low) % (2 * lanes)
        totals = [[code.variable(name, start, lanes) for name in ("even", "odd")] for _ in entries]
        with hoisting_loop(code, INNER, low, paired, 2 * lanes):
            for (_, indices), (even, odd) in zip(entries, totals, strict=True):
                for total, first in ((even, INNER), (odd, INNER + lanes)):
                    [term] = substituted([hot], indices | {INNER: first})
                    code.assign(total, accumulated(op, total, term))
        with code.loop("rest", paired, high, lanes) as rest:
            for (_, indices), (_, odd) in zip(entries, totals, strict=True):
                [term] = substituted([value], indices)
                term = _last_vector(term, op, rest, length)
                code.assign(odd, apply(op, odd, term))
        for (place, _), (even, odd) in zip(entries, totals, strict=True):
            code.store(
                results, place, cast(across_lanes(op, apply(op, even, odd)), results.dtype), op
            )


def keep_inner(tile: Tile, inner: Expr, writes: Sequence[Write]) -> None:
    code, lanes = tile.code, tile.lanes
    vectors = [write._replace(value=_in_lanes(tile, write.value)).at(IN_TILE) for write in writes]
    whole = inner - inner % lanes
    with _each_entry(tile):
        with hoisting_loop(code, INNER, 0, whole, lanes):
            for buffer, offset, value, op in vectors:
                code.store(buffer, offset, table.inlined([value])[0], op)
        with code.when(whole < inner):
            for buffer, offset, value, op in vectors:
                assert op is not None
                [last] = substituted([offset], {INNER: inner - lanes})
                code.store(buffer, last, _last_vector(value, op, whole, inner), op)
