"""Loops whose steps hand values on to the next."""

from collections.abc import Callable, Sequence

from pytensor_fastpath.compiler.ir.expressions import TRUE, Buffer, Expr, Op, maximum
from pytensor_fastpath.compiler.ir.lengths import (
    Length,
    Shape,
    size_of,
)
from pytensor_fastpath.compiler.schedule.arrays import Array, stores, view
from pytensor_fastpath.compiler.schedule.formula import (
    BufferView,
    Definition,
    Formula,
    Index,
    Recurrence,
)


class Loop:
    """Builds a recurrence. `row` and `carry` give a step's arrays; `collect` and `last` end it."""

    def __init__(self, outer: Formula, count: Length, condition: Expr = TRUE) -> None:
        self.outer, self.count = outer, count
        self.inner = Formula(outer)
        self._recurrence = Recurrence(count, self.inner, condition)
        self._carried: dict[Array, BufferView] = {}

    def enter(self, x: Array) -> Array:
        return Array(self.inner, x.shape, x.dtype, x.at, sources=[x], is_view=x.is_view).shallow()

    def row(self, sequence: Array) -> Array:
        """In step t, row t of the sequence."""
        source, place = sequence.reused(), self._recurrence.step
        return Array(
            self.inner,
            source.shape[1:],
            source.dtype,
            lambda i: source.at((place, *i)),
            is_view=True,
        )

    def carry(self, initial: Array) -> Array:
        """A new state: `initial` in the first step, and then what the step before gave `update`."""
        window = BufferView.of(Buffer("state", initial.dtype, initial.size), initial.shape, False)
        self.outer.definitions[window.buffer] = Definition(
            lambda: [stores(window, initial), [self._recurrence]]
        )
        self._carried[state := view(self.inner, window, initial.shape)] = window
        return state

    def update(self, state: Array, value: Array) -> None:
        copy = Array(self.inner, value.shape, value.dtype, value.at).stored()
        self._recurrence.commits += stores(self._carried[state], copy)

    def stop_once(self, state: Array) -> None:
        self._recurrence.until = state.first

    def last(self, state: Array) -> Array:
        return view(self.outer, self._carried[state], state.shape)

    def collect(self, value: Array, kept: Length) -> Array:
        """The value in each of the last `kept` steps."""
        shape, step = (kept, *value.shape), self._recurrence.step
        window = BufferView.of(Buffer("history", value.dtype, size_of(shape)), shape, False)
        row = step if kept == self.count else maximum(step - (self.count - kept), 0)

        def place(index: Index) -> Index:
            return row, *index

        self.outer.definitions[window.buffer] = Definition(lambda: [[self._recurrence]])
        self.inner.effects += stores(window, value, place)
        return view(self.outer, window, shape)

    def total(self, shape: Shape, terms: Sequence[tuple[Array, Callable[[Index], Index]]]) -> Array:
        """The sum over all steps of some arrays, each with the places that its entries go to."""
        window = BufferView.of(Buffer("total", terms[0][0].dtype, size_of(shape)), shape, False)
        self.outer.definitions[window.buffer] = Definition(lambda: [[self._recurrence]], True)
        for values, place in terms:
            self.inner.effects += stores(window, values, place, Op.ADD)
        return view(self.outer, window, shape)
