"""The stages of a tile, which hand their values on in scratch memory.

First come the reductions over the inner axis, then the rest of the formula, and last the outputs
that keep the inner axis. An unrolled inner axis needs no stage of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from pytensor_fastpath.compiler.ir.expressions import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    Op,
    accumulated,
    any_lane,
    apply,
    cast,
    combined,
    constant,
    equal,
    identity,
    load,
    maximum,
    minimum,
    select,
)
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.statements import Builder, For, Let
from pytensor_fastpath.compiler.ir.traversal import substituted, walk
from pytensor_fastpath.compiler.ir.vectors import across_lanes, lane_numbers, splat
from pytensor_fastpath.compiler.schedule.hoisting import hoisting_loop, invariants
from pytensor_fastpath.compiler.schedule.lanes import Write
from pytensor_fastpath.compiler.schedule.tiled import long_rows
from pytensor_fastpath.compiler.schedule.tiled.nest import (
    COLUMN,
    INNER,
    ROW,
    Nest,
    Output,
    is_operand,
    parts_along_inner,
)
from pytensor_fastpath.compiler.schedule.tiled.tile import (
    CHUNK,
    COUNT,
    HEIGHT,
    IN_TILE,
    ROWS,
    TOP,
    C,
    R,
    Tile,
)


def emit(tile: Tile, direct: dict[Output, Write]) -> None:
    """`direct` says where an output goes if it does not pass through the tile."""
    code, nest = tile.code, tile.nest
    with code.when(_has_unmasked_entry(tile)):
        for x in nest.looped_reductions:
            _formula(tile, [], _carried(tile, x.args))
            into, long = tile.new(x.dtype), nest.has_long_rows(x.payload.length)
            _either(code, long, long_rows.reduce_inner, _reduce_inner, tile, x, into)
            tile.tiles[x] = into
        looped = nest.looped_outputs
        outputs = [output for output in nest.outputs if output not in looped]
        _formula(tile, outputs, _carried(tile, [output.value for output in looped]))
        for group in _by_operands(looped):
            inner = group[0].inner
            assert inner is not None
            by_lanes = partial(long_rows.keep_inner, writes=[direct[o] for o in group])
            by_columns = partial(_keep_inner, writes=[tile.writes[o] for o in group])
            _either(code, nest.has_long_rows(inner), by_lanes, by_columns, tile, inner)


def _either(
    code: Builder, test: Expr, yes: Callable[..., None], no: Callable[..., None], *args: object
) -> None:
    for condition, stage in ((test, yes), (~test, no)):
        if condition is not FALSE:
            with code.when(condition):
                stage(*args)


def _by_operands(outputs: Sequence[Output]) -> list[list[Output]]:
    groups = defaultdict(list)
    for output in outputs:
        parts = (x for x in parts_along_inner([output.value]) if x.varies_with(INNER))
        loads = frozenset(x for x in parts if x.op is Op.LOAD or is_operand(x))
        groups[output.inner, loads].append(output)
    return list(groups.values())


def _carried(tile: Tile, values: Sequence[Expr]) -> list[Expr]:
    """What a loop over the inner axis would otherwise compute again at each step."""
    parts = (x for x in parts_along_inner(values) if not x.varies_with(INNER))
    return [x for x in parts if x.varies_with(COLUMN) and not (is_operand(x) or x in tile.tiles)]


def _early_guards(nest: Nest) -> list[Expr]:
    """The guards that can be tested first, so that a masked tile skips its inner reductions."""
    if not nest.looped_reductions or any(output.op is not Op.ADD for output in nest.outputs):
        return []
    guards = nest.common_guards([output.value for output in nest.outputs])
    return [guard for guard in guards if set(walk([guard])).isdisjoint(nest.looped_reductions)]


def _has_unmasked_entry(tile: Tile) -> Expr:
    if not (guards := _early_guards(tile.nest)):
        return TRUE
    code = tile.code
    [mask] = substituted(tile.staged([combined(Op.AND, guards)]), IN_TILE)
    is_unmasked = code.variable("unmasked", FALSE)
    with code.loop(R, 0, ROWS), hoisting_loop(code, C, 0, COUNT, tile.lanes):
        code.assign(is_unmasked, is_unmasked | any_lane(mask))
    return is_unmasked


@contextmanager
def _groups_of_rows(tile: Tile) -> Iterator[list[dict[Expr, Expr]]]:
    if tile.sums_in_registers >= HEIGHT:
        yield [tile.row(r) for r in range(HEIGHT)]
    else:
        with tile.code.loop("group", 0, ROWS, tile.sums_in_registers) as first:
            yield [tile.row(first + r) for r in range(tile.sums_in_registers)]


def _reduce_inner(tile: Tile, reduction: Expr, into: Buffer) -> None:
    code, lanes, (op, _, length) = tile.code, tile.lanes, reduction.payload
    [value] = table.inlined(tile.staged(reduction.args))
    write, start = Write(into, tile.place, value), identity(op, value.dtype)

    def chunk(low: Expr, places: Sequence[dict[Expr, Expr]]) -> None:
        totals = {write.at(place): code.variable("total", start, lanes) for place in places}
        with hoisting_loop(code, INNER, low, minimum(low + CHUNK, length)):
            for placed, total in totals.items():
                code.assign(total, accumulated(op, total, placed.value))
        with code.when((length > CHUNK) & (low > 0)):
            for placed, total in totals.items():
                code.assign(total, apply(op, total, load(into, placed.offset, lanes)))
        for placed, total in totals.items():
            code.store(into, placed.offset, total)

    # Two vectors of columns share each load of a row, if the registers can hold all their sums.
    takes_pairs = tile.sums_in_registers >= 2 * HEIGHT
    paired = COUNT - COUNT % (2 * lanes) if takes_pairs else constant(0)
    with code.loop("low", 0, maximum(length, 1), CHUNK) as low:
        if takes_pairs:
            with code.loop(C, 0, paired, 2 * lanes), _groups_of_rows(tile) as rows:
                chunk(low, [row | {C: C + n} for row in rows for n in (0, lanes)])
        with code.loop(C, paired, COUNT, lanes), _groups_of_rows(tile) as rows:
            chunk(low, rows)


def _staged(tile: Tile, writes: Sequence[Write], is_hot: bool = True) -> list[Write]:
    values = tile.staged([write.value for write in writes])
    values = table.inlined(values) if is_hot else values
    return [write._replace(value=value) for write, value in zip(writes, values, strict=True)]


def _formula(tile: Tile, outputs: Sequence[Output], carried: Sequence[Expr]) -> None:
    """Computes the outputs, and the values that later stages need, one row at a time."""
    writes = [tile.writes[output] for output in outputs]
    writes += [Write(tile.new(x.dtype), tile.place, x) for x in carried]
    if not writes:
        return
    may_skip = all(write.op in (None, Op.ADD) for write in writes)
    guards = tile.nest.common_guards([write.value for write in writes]) if may_skip else []
    [mask] = substituted(table.inlined(tile.staged([combined(Op.AND, [TRUE, *guards])])), IN_TILE)
    copies = [1 if output.inner is None else output.inner.value for output in outputs]
    unrolled = [
        write.at({INNER: constant(k), **IN_TILE})
        for write, count in zip(_staged(tile, writes), copies + [1] * len(carried), strict=True)
        for k in range(count)
    ]
    with tile.code.loop(R, 0, ROWS):
        _along_columns(tile, unrolled, mask)
    tile.tiles.update((write.value, write.buffer) for write in writes[len(outputs) :])


def _keep_inner(tile: Tile, inner: Expr, writes: Sequence[Write]) -> None:
    """Writes outputs that keep the inner axis: a full tile's rows together, other rows singly."""
    code, is_full = tile.code, equal(tile.nest.rows % HEIGHT, 0) | equal(ROWS, HEIGHT)
    with code.when(is_full), code.loop(INNER, 0, inner), _groups_of_rows(tile) as rows:
        rows = [{R: row[R], ROW: TOP + row[R]} for row in rows]
        _along_columns(tile, [write.at(row) for write in _staged(tile, writes) for row in rows])
    with code.when(~is_full), code.loop(R, 0, ROWS), code.loop(INNER, 0, inner):
        _along_columns(tile, [write.at(IN_TILE) for write in _staged(tile, writes, False)])


def _along_columns(tile: Tile, writes: Sequence[Write], mask: Expr = TRUE) -> None:
    """The loop in lanes over a block. It skips the vectors in which the mask leaves nothing."""
    code, lanes = tile.code, tile.lanes
    totals: list[tuple[Write, Op, Expr]] = []
    by_place = defaultdict(list)
    for write in writes:
        if write.op is None or write.offset.varies_with(C):
            by_place[write.buffer, write.offset, write.op].append(write.value)
        else:
            start = identity(write.op, write.value.dtype)
            totals.append((write, write.op, code.variable("total", start, lanes)))
    values = [Let(x) for x in (mask, *(write.value for write in writes))]
    code.let(invariants(For(C, constant(0), COUNT, constant(lanes), values)))
    # The last step is undone in the lanes past the last column. Masking every step would take a
    # tenth of the time.
    has_spare_lanes = (tile.nest.columns % lanes > 0) & constant(bool(totals), "bool")
    is_short = FALSE if has_spare_lanes is FALSE else C + lanes > COUNT
    saved = {total: tile.vector(total.dtype) for *_, total in totals if is_short is not FALSE}
    with code.loop(C, 0, COUNT, lanes):
        with code.when(is_short):
            for total, buffer in saved.items():
                code.store(buffer, C % lanes, total)  # offset 0, hidden so that LLVM spills
        with code.when(any_lane(mask)):
            for write, op, total in totals:
                code.assign(total, accumulated(op, total, write.value))
            for (buffer, offset, combine), terms in by_place.items():
                if combine is not None:
                    terms = [
                        reduce(partial(accumulated, combine), terms, load(buffer, offset, lanes))
                    ]
                code.store(buffer, offset, splat(terms[0], lanes))
        if mask.value is None:
            with code.otherwise():
                for buffer, offset, _ in (place for place in by_place if place[2] is None):
                    code.store(buffer, offset, splat(constant(0, buffer.dtype), lanes))
    with code.when(has_spare_lanes & (COUNT % lanes > 0)):
        is_real = lane_numbers(lanes, "int32") < cast(COUNT % lanes, "int32")
        for total, buffer in saved.items():
            code.assign(total, select(is_real, total, load(buffer, 0, lanes)))
    for write, op, total in totals:
        code.store(write.buffer, write.offset, across_lanes(op, total), op)
