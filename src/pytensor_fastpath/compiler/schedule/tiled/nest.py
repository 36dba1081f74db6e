"""What the tiled schedule is given: values at each row and column, and where they go."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pytensor_fastpath.compiler.ir.expressions import Buffer, Expr, Op, variable
from pytensor_fastpath.compiler.ir.kernels import Result
from pytensor_fastpath.compiler.ir.traversal import walk

# The inner axis is that of a matrix product. Each reduction over it has a length of its own.
ROW, COLUMN, INNER = variable("i"), variable("j"), variable("k")
# No machine's vectors have more lanes than this.
MAX_LANES = 16


class Reduction(NamedTuple):
    op: Op
    axis: Expr
    length: Expr


def reduced(op: Op, value: Expr, length: Expr) -> Expr:
    """Reduces the inner axis. The bits are the same in any nest of this shape, even transposed."""
    return Expr(Op.REDUCE, (value,), value.dtype, 1, Reduction(op, INNER, length))


class Output(NamedTuple):
    """The values are stored, or reduced by `op` over the axes that the offset does not use."""

    result: Result
    offset: Expr
    value: Expr
    op: Op | None = None
    inner: Expr | None = None  # the length of the inner axis, if the offset uses it


class Limits(NamedTuple):
    """The thresholds that choose a reduction's loops, and thus the order of its terms."""

    unrolled: int  # an inner axis of at most this known length has no loop
    few_rows: int  # with fewer rows or columns, lanes run along the inner axis,
    long_row: int  # if that is this many times as long

    def is_unrolled(self, inner: Expr) -> bool:
        return inner.value is not None and 0 < inner.value <= self.unrolled

    def has_long_rows(self, rows: Expr, columns: Expr, inner: Expr) -> Expr:
        by_rows, by_columns = (
            (n < self.few_rows) & (self.long_row * n <= inner) for n in (rows, columns)
        )
        return (inner >= MAX_LANES) & (by_rows | by_columns)


def is_operand(x: Expr) -> bool:
    """Whether `x` is packed into scratch memory, where its columns are contiguous."""
    source = x.args[0] if x.op is Op.CAST else x
    return source is COLUMN or (source.op is Op.LOAD and source.varies_with(COLUMN))


def parts_along_inner(values: Iterable[Expr]) -> list[Expr]:
    """The subexpressions, down to packed operands and to invariants of the inner axis."""
    return walk(values, lambda x: is_operand(x) or not x.varies_with(INNER))


@dataclass(frozen=True)
class Nest:
    """No load may vary along all three axes."""

    rows: Expr
    columns: Expr
    outputs: Sequence[Output]
    limits: Limits
    # The buffers that have entries for just one run of each row: its first column, and its end.
    runs: Mapping[Buffer, tuple[Expr, Expr]] = field(default_factory=dict)
    # Conditions that are worth a test, since the value is zero wherever one of them fails.
    guards: Callable[[Expr], Sequence[Expr]] = lambda _: ()
    # All outputs are stored, and have the same bits if row and column are exchanged.
    is_symmetric: bool = False

    @cached_property
    def parts(self) -> list[Expr]:
        return walk((output.value for output in self.outputs), is_operand)

    @cached_property
    def looped_reductions(self) -> list[Expr]:
        reductions = (x for x in self.parts if x.op is Op.REDUCE)
        return [x for x in reductions if not self.limits.is_unrolled(x.payload.length)]

    @cached_property
    def looped_outputs(self) -> list[Output]:
        return [o for o in self.outputs if o.inner is not None and not self.is_unrolled(o.inner)]

    @cached_property
    def inner_lengths(self) -> dict[Expr, Expr]:
        """The length of the inner axis, for each subexpression that varies along it."""
        values = [(x.args[0], x.payload.length) for x in self.parts if x.op is Op.REDUCE]
        values += [(o.value, o.inner) for o in self.outputs if o.inner is not None]
        # A known length wins, as an unrolled reduction needs its operands even with few rows.
        values.sort(key=lambda pair: pair[1].value is not None)
        return {
            x: length
            for value, length in values
            for x in parts_along_inner([value])
            if x.varies_with(INNER)
        }

    def is_unrolled(self, inner: Expr) -> bool:
        return self.limits.is_unrolled(inner)

    def has_long_rows(self, inner: Expr) -> Expr:
        return self.limits.has_long_rows(self.rows, self.columns, inner) & (
            inner > (self.limits.unrolled if inner.value is not None else 0)
        )

    def common_guards(self, values: Sequence[Expr]) -> list[Expr]:
        first, *others = map(self.guards, values)
        return [guard for guard in first if all(guard in guards for guards in others)]
