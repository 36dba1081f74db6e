"""Arrays whose entries are expressions. An array is stored in memory only if it must be."""

from collections.abc import Callable, Sequence
from typing import Any

from pytensor_fastpath.compiler.ir.expressions import (
    Buffer,
    Expr,
    Op,
    as_expr,
    constant,
    load,
)
from pytensor_fastpath.compiler.ir.kernels import Result
from pytensor_fastpath.compiler.ir.lengths import (
    Length,
    Shape,
    broadcast_shapes,
    size_of,
    unrolled_axes,
)
from pytensor_fastpath.compiler.ir.statements import Error, Status
from pytensor_fastpath.compiler.ir.strided import StridedArray
from pytensor_fastpath.compiler.schedule.formula import (
    BufferView,
    Definition,
    Formula,
    Index,
    Phases,
    Update,
    nests,
)

# A longer chain of arrays goes through memory, which keeps Python's stack shallow.
_DEEPEST = 60
ZERO = constant(0)


class Array:
    """`entry` gives the expression at an index, or None to have the array read from memory.

    `write` fills that memory. By default it stores every entry.
    """

    def __init__(
        self,
        formula: Formula,
        shape: Shape,
        dtype: str,
        entry: Callable[[Index], Expr | None] = lambda index: None,
        write: Callable[[BufferView], Phases] | None = None,
        *,
        sources: Sequence["Array"] = (),
        is_view: bool = False,  # an entry costs no more than a load
        is_zeroed: bool = False,  # `write` starts from zeros
    ) -> None:
        self.formula, self.shape, self.dtype = formula, shape, dtype
        self.is_view, self.is_zeroed = is_view, is_zeroed
        self.depth: int = 1 + max((x.depth for x in sources), default=0)
        self.write = write or (lambda window: [stores(window, self)])
        self.is_indexed_by_rows = False  # whole rows are gathered, so C order is best
        self._entry = entry
        self._entries: dict[Index, Expr] = {}
        self._stored: dict[Shape, Array] = {}  # by their strides

    @property
    def size(self) -> Length:
        return size_of(self.shape)

    def at(self, index: Index) -> Expr:
        """The expression for one entry. The index along an axis of length 1 is ignored."""
        index = tuple(ZERO if n == 1 else i for i, n in zip(index, self.shape, strict=True))
        if index not in self._entries:
            entry = self._entry(index)
            self._entries[index] = self.stored().at(index) if entry is None else entry
        return self._entries[index]

    @property
    def first(self) -> Expr:
        return self.at((ZERO,) * len(self.shape))

    def stored(self, is_c_order: bool = False) -> "Array":
        buffer = Buffer("t", self.dtype, self.size)
        is_free = not (is_c_order or self.is_indexed_by_rows)
        window = BufferView.of(buffer, self.shape, not is_free)
        order = self.formula.nesting[0].orders.get(self.shape)
        if is_free and order and not unrolled_axes(self.shape):
            window = BufferView.in_order(buffer, self.shape, order)
        if not self._stored or (is_c_order and window.strides not in self._stored):
            self.store_in(window)
        return self._stored.get(window.strides) or next(iter(self._stored.values()))

    def store_in(self, window: BufferView) -> None:
        source = next(iter(self._stored.values()), self)
        definition = Definition(lambda: source.write(window), source.is_zeroed)
        self.formula.definitions[window.buffer] = definition
        self._stored.setdefault(window.strides, view(self.formula, window, self.shape))

    def reused(self) -> "Array":
        """The same array, for a reader that takes an entry many times."""
        return self if self.is_view or self.size == 1 else self.stored()

    def shallow(self) -> "Array":
        if self.depth < _DEEPEST:
            return self
        if self.size != 1:
            return self.stored()
        entry = self.first
        return Array(self.formula, self.shape, self.dtype, lambda index: entry)


def innermost(arrays: Sequence[Array]) -> Formula:
    """The most deeply nested of the arrays' formulas, so that loop invariants stay outside."""
    return max((x.formula for x in arrays), key=lambda formula: len(formula.nesting))


def derived(
    sources: Sequence[Array],
    shape: Shape,
    dtype: str,
    entry: Callable[[Index], Expr | None],
    **options: Any,
) -> Array:
    return Array(innermost(sources), shape, dtype, entry, sources=sources, **options).shallow()


def in_memory(
    sources: Sequence[Array],
    shape: Shape,
    dtype: str,
    write: Callable[[BufferView], Phases],
    is_zeroed: bool = False,
) -> Array:
    """An array that has no formula for a single entry."""
    return Array(innermost(sources), shape, dtype, write=write, is_zeroed=is_zeroed)


def view(formula: Formula, window: BufferView, shape: Shape) -> Array:
    buffer = window.buffer
    return Array(
        formula, shape, buffer.dtype, lambda i: load(buffer, window.offset(i)), is_view=True
    )


def stores(
    window: BufferView,
    values: Array,
    place: Callable[[Index], Index] = lambda index: index,
    op: Op | None = None,
    unrolled: Sequence[int] | None = None,
) -> list[Update]:
    return [
        Update(window.buffer, window.offset(place(index)), values.at(index), axes, op)
        for index, axes in nests(values.shape, unrolled)
    ]


def add_output(
    formula: Formula, x: Array, may_reorder: bool = False, place: StridedArray | None = None
) -> None:
    """Makes `x` the kernel's next result. With `may_reorder`, it may be in Fortran order.

    `place` is a buffer that holds just its entries, in C order, and may become the result's.
    """
    lengths = tuple(map(as_expr, x.shape))
    if place is not None and all(place.buffer is not y.buffer for y in formula.results):
        return formula.results.append(Result(place.buffer, lengths))
    buffer = Buffer(f"y{len(formula.results)}", x.dtype, x.size)
    order = [n for n in formula.orders.get(x.shape, ()) if x.shape[n] != 1]
    is_fortran = may_reorder and bool(order) and order == sorted(order, reverse=True)
    formula.results.append(Result(buffer, lengths, is_fortran))
    axes = sorted(range(len(x.shape)), reverse=is_fortran)
    x.store_in(BufferView.in_order(buffer, x.shape, axes))


def full(formula: Formula, shape: Shape, value: Expr) -> Array:
    return Array(formula, shape, value.dtype, lambda index: value, is_view=True)


def broadcast(x: Array, shape: Shape) -> Array:
    if x.shape == shape:
        return x
    grown = {n for n, length in enumerate(shape) if x.shape[n] != length}
    source = x if grown <= set(unrolled_axes(shape)) else x.reused()
    return derived([source], shape, x.dtype, source.at, is_view=source.is_view or x.size == 1)


def elementwise(function: Callable[..., Expr], dtype: str, *operands: Array) -> Array:
    shape = broadcast_shapes(*(x.shape for x in operands))
    alike = [broadcast(x, shape) for x in operands]
    return derived(alike, shape, dtype, lambda index: function(*[x.at(index) for x in alike]))


def require(holds: Array, error: Error | Status) -> None:
    """The kernel raises the error at its end, unless every entry is true."""
    flag = holds.formula.nesting[0].errors.setdefault(error, Buffer("failed", "bool", 1))
    for index, axes in nests(holds.shape):
        if holds.at(index).value is not True:
            holds.formula.effects.append(Update(flag, ZERO, ~holds.at(index), axes, Op.OR))
