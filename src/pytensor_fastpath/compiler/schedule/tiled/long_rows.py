"""The stages over the inner axis for few long rows, where the lanes run along that axis.

Copying a block of columns pays only if many rows use it, and a tile only if it is full.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pytensor_fastpath.compiler.ir.expressions import (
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


def reduce_inner(tile: Tile, reduction: Expr, into: Buffer) -> None:
    code, lanes, (op, _, length) = tile.code, tile.lanes, reduction.payload
    value = _in_lanes(tile, reduction.args[0])
    [hot], start = table.inlined([value]), identity(op, value.dtype)
    results = tile.new(wide := "float64" if value.is_float else value.dtype)
    with _each_entry(tile):
        code.store(results, tile.place, identity(op, wide))
    # Chunk by chunk, the rows stay in the nearest cache for all columns.
    with code.loop("low", 0, length, _CHUNK * lanes) as low, _each_entry(tile):
        high = minimum(low + _CHUNK * lanes, length)
        paired = high - (high - low) % (2 * lanes)
        even, odd = (code.variable(name, start, lanes) for name in ("even", "odd"))
        with hoisting_loop(code, INNER, low, paired, 2 * lanes):
            code.assign(even, accumulated(op, even, hot))
            code.assign(odd, accumulated(op, odd, *substituted([hot], {INNER: INNER + lanes})))
        with code.loop("rest", paired, high, lanes) as rest:
            code.assign(odd, apply(op, odd, _last_vector(value, op, rest, length)))
        code.store(results, tile.place, cast(across_lanes(op, apply(op, even, odd)), wide), op)
    with _each_entry(tile):
        code.store(into, tile.place, load(results, tile.place))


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
