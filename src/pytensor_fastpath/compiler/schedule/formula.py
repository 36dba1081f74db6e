"""What a kernel computes, before any schedule: buffers, and the updates that fill them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from pytensor_fastpath.compiler.ir.expressions import Buffer, Expr, Op, axis, constant, variable
from pytensor_fastpath.compiler.ir.kernels import Argument, Result
from pytensor_fastpath.compiler.ir.lengths import Length, Shape, most, size_of, unrolled_axes
from pytensor_fastpath.compiler.ir.statements import Error, Statement, Status
from pytensor_fastpath.compiler.ir.strided import StridedArray

Index = tuple[Expr, ...]


def length(index: Expr) -> Length:
    return index.payload.length


@dataclass(eq=False)
class Update:
    """At each point of the axes, the value is stored, or combined by `op` with what is there."""

    buffer: Buffer
    offset: Expr
    value: Expr
    axes: Index
    op: Op | None = None


@dataclass(eq=False)
class Recurrence:
    """Steps in order. Each runs its formula, and only then commits the values that it carries."""

    count: Length
    formula: "Formula"
    condition: Expr  # no step runs unless it is true
    step: Expr = field(default_factory=lambda: variable("step"))
    commits: list[Update] = field(default_factory=list)
    until: Expr | None = None  # no step follows one that has made it true


@dataclass(eq=False)
class Invocation:
    """A call of the program at an address."""

    program: Expr
    arguments: Sequence[StridedArray]
    results: Sequence[StridedArray]


Task = Update | Recurrence | Invocation
# A buffer's phases run in order. The tasks of one phase may run in any.
Phases = list[Sequence[Task]]


class Definition(NamedTuple):
    phases: Callable[[], Phases]  # called only if the buffer is read
    is_zeroed: bool = False


@dataclass(eq=False)
class Formula:
    outer: "Formula | None" = None  # the enclosing formula, for the step of a recurrence
    arguments: list[Argument] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    definitions: dict[Buffer, Definition] = field(default_factory=dict)
    effects: list[Update] = field(default_factory=list)  # these run even if nothing reads them
    errors: dict[Error | Status, Buffer] = field(default_factory=dict)  # a flag for each error
    may_run_twice: bool = True  # a wrongly speculated check reruns the formula
    prologue: list[Statement] = field(default_factory=list)
    # For each check: the variable for its guessed outcome, the first guess, the true outcome.
    speculated_checks: list[tuple[Expr, Expr, Expr]] = field(default_factory=list)
    # By shape: the axes of an argument that is not in C order, outermost first.
    orders: dict[Shape, Sequence[int]] = field(default_factory=dict)

    @property
    def nesting(self) -> list["Formula"]:
        """The enclosing formulas, from the outermost down to this one."""
        return [*(self.outer.nesting if self.outer else ()), self]


def nests(shape: Shape, unrolled: Sequence[int] | None = None) -> list[tuple[Index, Index]]:
    """The loop nests that cover a shape: an index into it, and the axes that this runs over."""
    unrolled = unrolled_axes(shape) if unrolled is None else unrolled
    axes: dict[int, Expr] = {}
    for n, count in enumerate(shape):
        if most(count) > 1 and n not in unrolled:
            axes[n] = axis(count, sum(shape[k] == count for k in axes))
    choices = ([axes[n]] if n in axes else map(constant, range(k)) for n, k in enumerate(shape))
    return [(index, tuple(axes.values())) for index in product(*choices)]


class BufferView(NamedTuple):
    """Where an array's entries lie in a buffer."""

    buffer: Buffer
    strides: Shape

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape, is_c_order: bool = True) -> "BufferView":
        """If the order is free, the unrolled axes go first, so that vectors run along the rest."""
        first = () if is_c_order else unrolled_axes(shape)
        return cls.in_order(buffer, shape, sorted(range(len(shape)), key=lambda n: n not in first))

    @classmethod
    def in_order(cls, buffer: Buffer, shape: Shape, order: Sequence[int]) -> "BufferView":
        later = (order[order.index(n) + 1 :] for n in range(len(shape)))
        return cls(buffer, tuple(size_of(shape[k] for k in axes) for axes in later))

    def offset(self, index: Index) -> Expr:
        return sum((i * s for i, s in zip(index, self.strides, strict=True)), constant(0))
