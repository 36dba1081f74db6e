"""Views, joins, gathers and scatters of arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from pytensor_fastpath.compiler.ir.expressions import (
    INDEX,
    TRUE,
    Buffer,
    Expr,
    Op,
    apply,
    as_expr,
    axis,
    cast,
    combined,
    constant,
    equal,
    select,
)
from pytensor_fastpath.compiler.ir.lengths import (
    Length,
    Shape,
    broadcast_shapes,
    least,
    most,
    typical,
    unrolled_axes,
)
from pytensor_fastpath.compiler.ir.statements import OUT_OF_BOUNDS, Error, Status
from pytensor_fastpath.compiler.ir.tensors import Span
from pytensor_fastpath.compiler.schedule.arrays import (
    ZERO,
    Array,
    broadcast,
    derived,
    elementwise,
    in_memory,
    innermost,
    require,
    stores,
)
from pytensor_fastpath.compiler.schedule.formula import BufferView, Index, Phases


def transposed(x: Array, order: Sequence[int]) -> Array:
    back = [order.index(n) for n in range(len(order))]
    shape = tuple(x.shape[n] for n in order)
    return derived(
        [x], shape, x.dtype, lambda i: x.at(tuple(i[n] for n in back)), is_view=x.is_view
    )


def in_runs(x: Array, length: int) -> Array:
    """Reads the first entry of each run, which `nests.py` then knows to be alike in all lanes."""
    return derived(
        [x], x.shape, x.dtype, lambda index: x.at(tuple(i & -length for i in index)), is_view=True
    )


def in_columns(whole: Array, columns: Sequence[Array], across: int, along: int) -> Array:
    def entry(index: Index) -> Expr:
        number = index[across].value
        is_column = number is not None and 0 <= number < len(columns)
        return columns[number].at((index[along],)) if is_column else whole.at(index)

    return derived([whole, *columns], whole.shape, whole.dtype, entry, is_view=True)


def reshaped(x: Array, shape: Shape) -> Array:
    old, new = ([n for n in lengths if n != 1] for lengths in (x.shape, shape))
    merges = old != new and len(old) > 1
    source = x.stored(is_c_order=True) if merges and not _is_in_c_order(x) else x
    if old != new and not merges:
        source = x.reused()  # else `x` would be recomputed, at indices that no other loop shares
    flat = BufferView.of(Buffer("flat", x.dtype), shape)

    def entry(index: Index) -> Expr:
        if old == new:
            varying = (i for i, n in zip(index, shape, strict=True) if n != 1)
            return source.at(tuple(ZERO if n == 1 else next(varying) for n in x.shape))
        # In C order, the last index that varies may run on past its axis.
        last = max(n for n, length in enumerate(x.shape) if length != 1)
        return source.at(
            tuple(flat.offset(index) if n == last else ZERO for n in range(len(x.shape)))
        )

    return derived([source], shape, x.dtype, entry, is_view=source.is_view)


def _is_in_c_order(x: Array) -> bool:
    probe = tuple(axis(n, k) if n != 1 else ZERO for k, n in enumerate(x.shape))
    if not x.is_view or (entry := x.at(probe)).op is not Op.LOAD:
        return False
    return entry.args[0] is BufferView.of(entry.payload[0], x.shape).offset(probe)


def _placed(spans: Sequence[Span], index: Index) -> Index:
    return tuple(i * taken.step + taken.start for i, taken in zip(index, spans, strict=True))


def _located(spans: Sequence[Span], shape: Shape, index: Index) -> Index | bool | None:
    """Where an index lies in a slice: False if outside, and None if only a running loop knows."""
    position = []
    for taken, length, i in zip(spans, shape, index, strict=True):
        if i.value is not None and isinstance(taken.start, int):
            steps, rest = divmod(i.value - taken.start, taken.step)
            if rest or not 0 <= steps < most(taken.length):
                return False
            if steps < least(taken.length):
                position.append(constant(steps))
        elif taken.length == length:
            position.append(i if taken.step > 0 else length - 1 - i)
    return tuple(position) if len(position) == len(index) else None


def sliced(x: Array, spans: Sequence[Span]) -> Array:
    cut = {n for n, taken in enumerate(spans) if taken != (0, 1, x.shape[n])}
    source = x if cut <= set(unrolled_axes(x.shape)) else x.reused()
    shape = tuple(span.length for span in spans)
    return derived(
        [source], shape, x.dtype, lambda i: source.at(_placed(spans, i)), is_view=source.is_view
    )


def joined(parts: Sequence[Array], along: int, shape: Shape) -> Array:
    starts = accumulate((x.shape[along] for x in parts), initial=0)
    places = [
        [Span(start if n == along else 0, 1, length) for n, length in enumerate(x.shape)]
        for x, start in zip(parts, starts, strict=False)
    ]

    def entry(index: Index) -> Expr | None:
        hits = ((x, _located(spans, shape, index)) for x, spans in zip(parts, places, strict=True))
        return next((x.at(i) for x, i in hits if isinstance(i, tuple)), None)

    def write(window: BufferView) -> Phases:
        pairs = zip(parts, places, strict=True)
        return [[s for x, spans in pairs for s in stores(window, x, partial(_placed, spans))]]

    return derived(parts, shape, parts[0].dtype, entry, write=write)


def is_zeros(x: Array) -> bool:
    return x.is_view and x.at(tuple(axis(n, k) for k, n in enumerate(x.shape))).value == 0


def _under(base: Array, window: BufferView, is_shared: bool) -> Phases:
    """The phases that write `base` to the window, before later phases change parts of it."""
    if is_zeros(base):
        return []
    return [stores(window, base)] if is_shared else base.write(window)


def _starts_at_zero(base: Array, is_shared: bool) -> bool:
    return is_zeros(base) or (base.is_zeroed and not is_shared)


def patched(
    base: Array, spans: Sequence[Span], values: Array, op: Op | None, is_shared: bool
) -> Array:
    """`base` with the values stored in a slice, or combined with it by `op`.

    Unless others read `base` too, it is made in the result's own memory.
    """
    values = broadcast(values, tuple(span.length for span in spans))
    is_shared |= base.formula is not innermost([base, values])

    def entry(index: Index) -> Expr | None:
        place = _located(spans, base.shape, index)
        if not isinstance(place, tuple):
            return None if place is None else base.at(index)
        if op is None or is_zeros(base):
            return values.at(place)
        return apply(op, base.at(index), values.at(place))

    def write(window: BufferView) -> Phases:
        earlier = _under(base, window, is_shared)
        updates = stores(window, values, partial(_placed, spans), op)
        commutes = op and earlier and all(getattr(task, "op", None) is op for task in earlier[-1])
        return [*earlier[:-1], [*earlier[-1], *updates]] if commutes else [*earlier, updates]

    is_zeroed = _starts_at_zero(base, is_shared)
    return derived([base, values], base.shape, base.dtype, entry, write=write, is_zeroed=is_zeroed)


def _wrapped(i: Expr, length: Length) -> Expr:
    wide = cast(i, INDEX)
    return wide if i.dtype[0] == "u" else select(i < 0, wide + length, wide)


def _is_valid(i: Expr, length: Length) -> Expr:
    return cast(_wrapped(i, length), "uint64") < cast(as_expr(length), "uint64")


def is_out_of_range(indices: Array, length: Length) -> Array:
    return elementwise(lambda i: ~_is_valid(i, length), "bool", indices)


def clamped(indices: Array, length: Length) -> Array:
    """Indices as NumPy reads them. A bad index is replaced by 0."""
    valid = elementwise(
        lambda i: select(_is_valid(i, length), _wrapped(i, length), 0), INDEX, indices
    )
    return valid.reused()


def checked(indices: Array, length: Length, error: Error | Status = OUT_OF_BOUNDS) -> Array:
    """As `clamped`, but a bad index fails the kernel at its end."""
    require(elementwise(partial(_is_valid, length=length), "bool", indices), error)
    return clamped(indices, length)


def _alike(indices: Sequence[Array]) -> list[Array]:
    shape = broadcast_shapes(*(i.shape for i in indices))
    return [broadcast(i, shape) for i in indices]


def _counts_rows(indices: Sequence[Array], x: Array) -> int | None:
    """The axis of `x` that one of the indices simply counts through, as `x[arange(n), y]` has."""
    for n, i in enumerate(indices):
        rows = axis(x.shape[n])
        if i.shape == (x.shape[n],) and i.is_view and cast(i.at((rows,)), INDEX) is rows:
            return n
    return None


def placing(indices: Sequence[Array]) -> Callable[[Index], Index]:
    """The function that maps an index into `x[*indices]` to the index into `x`."""
    alike, rank = _alike(indices), len(indices[0].shape)
    return lambda index: (*(cast(i.at(index[:rank]), INDEX) for i in alike), *index[rank:])


def gathered(x: Array, indices: Sequence[Array]) -> Array:
    """`x[*indices]`, for indices that are known to be within its first axes."""
    indices = _alike(indices)
    rank, rows = len(indices[0].shape), _counts_rows(indices, x)
    shape = indices[0].shape + x.shape[len(indices) :]
    chooses = len(indices) == 2 and rows is not None and 1 - rows in unrolled_axes(x.shape)
    repeats_rows = typical(indices[0].size) > typical(x.shape[0])
    x.is_indexed_by_rows |= len(indices) < len(x.shape) and repeats_rows
    source = x if chooses else x.reused()

    def entry(index: Index) -> Expr:
        place = list(placing(indices)(index[:rank]))
        if source.is_view or rows is None or not chooses:
            return source.at((*place, *index[rank:]))
        chosen, value = indices[1 - rows].at(index[:rank]), None
        for k in range(x.shape[1 - rows]):
            place[1 - rows] = constant(k)
            option = x.at((*place, *index[rank:]))
            value = option if value is None else select(equal(chosen, k), option, value)
        assert value is not None
        return value

    is_view = source.is_view and indices[0].size == 1
    return derived([source, *indices], shape, x.dtype, entry, is_view=is_view)


def scattered(base: Array, indices: Sequence[Array], values: Array, op: Op | None) -> Array:
    """`base` with the values stored at, or added to, `[*indices]`. The last store wins."""
    indices = _alike(indices)
    rank, rows = len(indices[0].shape), _counts_rows(indices, base)
    values = broadcast(values, indices[0].shape + base.shape[len(indices) :])
    sources = [base, values, *indices]

    if rows is not None and len(indices) <= 2:
        if len(indices) == 2 and 1 - rows not in unrolled_axes(base.shape):
            values, indices = values.reused(), [i.reused() for i in indices]

        def entry(index: Index) -> Expr:
            row = (index[rows],)
            others = (n for n in range(len(indices)) if n != rows)
            hits = [equal(indices[n].at(row), cast(index[n], indices[n].dtype)) for n in others]
            old, new = base.at(index), values.at(row + index[len(indices) :])
            new = new if op is None or old.value == 0 else apply(op, old, new)
            return select(combined(Op.AND, [TRUE, *hits]), new, old)

        return derived(sources, base.shape, base.dtype, entry)

    place = placing(indices)
    if op is None:
        # The indices have one axis at most, so the stores run in their order.
        assert rank <= 1
        unrolled = [n for n in unrolled_axes(values.shape) if n >= rank]

        def write(window: BufferView) -> Phases:
            return [*_under(base, window, True), stores(window, values, place, None, unrolled)]

        return in_memory(sources, base.shape, base.dtype, write, is_zeros(base))

    # Add into fresh zeros, so that the scatter can share a loop without waiting for `base`.
    wide = "float64" if base.dtype == "float32" else base.dtype
    terms = elementwise(lambda value: cast(value, wide), wide, values)
    sums = in_memory(
        sources, base.shape, wide, lambda window: [stores(window, terms, place, op)], True
    )
    sums.is_indexed_by_rows = len(indices) < len(base.shape)
    if wide == base.dtype and is_zeros(base):
        return sums
    return elementwise(
        lambda old, new: cast(apply(op, cast(old, wide), new), base.dtype), base.dtype, base, sums
    )
