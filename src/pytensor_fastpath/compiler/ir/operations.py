"""The tensor IR: the array operations to which all of PyTensor's Ops are translated.

A program is a graph of `Value`s. Each is one array, made by an operation from other values:

    exp(x).sum()    a = Input(0)                    float64[n]
                    b = Map("exp")(a)               float64[n]
                    c = Reduce("add", axes=(0,))(b) float64[1]
                    d = Reshape()(c)                float64[]

A value says what its entries are, and not whether they are ever stored. The schedule decides that.

The number of axes is always known. A length is an int, or stands for one that differs from call to
call: a `Traced` during the translation (`guards.py`), and a symbol afterwards (`lengths.py`).

Each class below is an operation. Its docstring gives its meaning, its fields are its attributes,
and `fits` says which operands, shape and dtype it may have. To make values, call the functions in
`tensors.py`, which work out shapes and simplify. `schedule/lowering.py` turns values into loops.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, Self

from pytensor_fastpath.compiler.ir.guards import as_length
from pytensor_fastpath.compiler.ir.iterations import Final
from pytensor_fastpath.compiler.ir.lengths import Length, Shape, broadcast_shapes

# One of `elementwise.ASSOCIATIVE`. With None, a new entry replaces the old one.
Combine = str | None


class Value:
    __slots__ = ("args", "dtype", "entries", "op", "shape")

    def __init__(
        self, op: "Operation", args: Sequence["Value"], shape: Sequence[Length], dtype: str
    ) -> None:
        self.op, self.args, self.dtype = op, tuple(args), dtype
        self.shape: Shape = tuple(map(as_length, shape))
        self.entries: Callable[[], Any] | None = None  # see `integers.py`

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Length:
        return prod(self.shape)

    @property
    def data(self) -> Any:
        """Its entries, if it is a constant."""
        return self.op.data if type(self.op) is KnownArray else None


def verify(values: Sequence[Value]) -> None:
    """Raises for the first value that does not fit its operation. No length may be `Traced`."""
    for x in values:
        if not x.op.fits(x, *x.args):
            operands = [(arg.dtype, arg.shape) for arg in x.args]
            raise TypeError(f"{x.op} of {operands} cannot give {x.dtype}{x.shape}")


def _is_like(x: Value, other: Value) -> bool:
    return (x.shape, x.dtype) == (other.shape, other.dtype)


def _spreads_to(shape: Shape, x: Value) -> bool:
    return x.ndim == len(shape) and all(m in (1, n) for m, n in zip(x.shape, shape, strict=True))


def _indexed_shape(x: Value, indices: Sequence[Value]) -> Shape | None:
    if any(index.dtype != "int64" for index in indices):
        return None
    return broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :]


@dataclass(frozen=True)
class Operation:
    lengths: ClassVar[tuple[str, ...]] = ()  # the fields that hold a length, or a tuple of them
    is_unique: ClassVar[bool] = False  # never merged with an equal value, as each needs its memory

    def fits(self, *values: Any, **unused: Any) -> bool:
        """Whether a value and its operands suit this operation. By default it takes no operands."""
        return len(values) == 1

    def with_lengths(self, change: Callable[[Length], Any]) -> Self:
        fields = {name: getattr(self, name) for name in self.lengths}
        changed: Any = {
            name: tuple(map(change, x)) if isinstance(x, tuple) else change(x)
            for name, x in fields.items()
        }
        return replace(self, **changed) if changed else self


# Operations without operands


@dataclass(frozen=True)
class Input(Operation):
    """The kernel's argument of this number. Without an `order`, it is read as a copy in C order.

    With one, it is read where it lies: by its `strides`, or else as dense in that order of axes.
    """

    number: int
    order: tuple[int, ...] | None = None
    strides: tuple[Length, ...] = ()
    lengths = ("strides",)


@dataclass(frozen=True)
class Placeholder(Operation):
    """An array that a rule reasons about before any call. No kernel holds one."""

    source: Any = None


@dataclass(frozen=True, eq=False)
class KnownArray(Operation):
    """A NumPy array. `program.py` replaces it by a literal, a ramp or a part of the block."""

    data: Any


class ArrayInMemory(KnownArray):
    """A NumPy array that a call reads, so it stays in memory even if a literal could replace it."""


@dataclass(frozen=True)
class Literal(Operation):
    """One number at every index, written into the code. As text, NaN equals itself."""

    text: str

    def number(self, dtype: str) -> float | int:
        if dtype == "bool":
            return self.text == "True"
        return float(self.text) if dtype[0] == "f" else int(self.text)


@dataclass(frozen=True)
class Ramp(Operation):
    """`first`, plus each index times the step of its axis."""

    first: Length
    steps: tuple[Length, ...]
    lengths = ("first", "steps")

    def fits(self, x: Value) -> bool:
        return (x.ndim, x.dtype) == (len(self.steps), "int64")


@dataclass(frozen=True)
class IsStrict(Operation):
    """True in a kernel for stock's C backend, and false in one for Numba, which checks less."""


@dataclass(frozen=True)
class BlockScalar(Operation):
    """One number at every index, which stands in this word of the kernel's block."""

    slot: int


@dataclass(frozen=True)
class BlockArray(Operation):
    """The array in C order whose address stands in this word of the kernel's block."""

    slot: int


# Formulas and views


@dataclass(frozen=True)
class Map(Operation):
    """A function of `elementwise.py` at each index. Axes of length 1 broadcast."""

    function: str | Final

    def fits(self, x: Value, *args: Value) -> bool:
        return bool(args) and all(_spreads_to(x.shape, arg) for arg in args)


@dataclass(frozen=True)
class Widen(Operation):
    """Numbers that are stored in fewer bits. Unlike a cast, it counts as a view."""

    def fits(self, x: Value, narrow: Value) -> bool:
        return x.shape == narrow.shape and x.dtype != narrow.dtype


@dataclass(frozen=True)
class InRuns(Operation):
    """Its operand, which consists of runs of `length` equal entries along its one long axis."""

    length: int

    def fits(self, x: Value, source: Value) -> bool:
        return _is_like(x, source) and sum(n != 1 for n in x.shape) == 1


@dataclass(frozen=True)
class InColumns(Operation):
    """A thin matrix. The other operands are its columns again, as vectors that are quicker to read.

    `axis` counts the columns, and `along` the rows.
    """

    axis: int
    along: int

    def fits(self, x: Value, whole: Value, *columns: Value) -> bool:
        expected = [((x.shape[self.along],), x.dtype)] * x.shape[self.axis]
        return _is_like(x, whole) and [(y.shape, y.dtype) for y in columns] == expected


@dataclass(frozen=True)
class Transpose(Operation):
    order: tuple[int, ...]

    def fits(self, x: Value, source: Value) -> bool:
        return (x.shape, x.dtype) == (tuple(source.shape[n] for n in self.order), source.dtype)


@dataclass(frozen=True)
class Reshape(Operation):
    """The same entries, in C order."""

    def fits(self, x: Value, source: Value) -> bool:
        return x.dtype == source.dtype


@dataclass(frozen=True)
class Broadcast(Operation):
    """The first operand, repeated along its axes of length 1. Others are there for their checks."""

    def fits(self, x: Value, source: Value, *checked: Value) -> bool:
        return x.dtype == source.dtype and _spreads_to(x.shape, source)


@dataclass(frozen=True)
class Slice(Operation):
    """Along each axis, as many entries as the result has, from a start and by a step."""

    starts: tuple[Length, ...]
    steps: tuple[int, ...]
    lengths = ("starts",)

    def fits(self, x: Value, source: Value) -> bool:
        return x.dtype == source.dtype and x.ndim == source.ndim == len(self.starts)


@dataclass(frozen=True)
class UpdateSlice(Operation):
    """The first operand, with the second set or combined into a slice of its own shape."""

    starts: tuple[Length, ...]
    steps: tuple[int, ...]
    combine: Combine
    lengths = ("starts",)

    def fits(self, x: Value, base: Value, part: Value) -> bool:
        return _is_like(x, base) and x.ndim == part.ndim == len(self.starts)


@dataclass(frozen=True)
class Concatenate(Operation):
    axis: int

    def fits(self, x: Value, *parts: Value) -> bool:
        others = {(y.dtype, *y.shape[: self.axis], *y.shape[self.axis + 1 :]) for y in (x, *parts)}
        return bool(parts) and len(others) == 1


# Indexing and checks


@dataclass(frozen=True)
class CheckIndices(Operation):
    """Indices into an axis of this length, with negative ones counted from its end.

    One that is out of range raises. On Numba it does so only if it changes a result, unless the
    check `is_strict`.
    """

    length: Length
    is_strict: bool = False
    is_known_bad: bool = False
    lengths = ("length",)

    def fits(self, x: Value, indices: Value) -> bool:
        return (x.shape, x.dtype) == (indices.shape, "int64")


@dataclass(frozen=True)
class Take(Operation):
    """`source[*indices]`, for indices that are within range."""

    def fits(self, x: Value, source: Value, *indices: Value) -> bool:
        return (x.shape, x.dtype) == (_indexed_shape(source, indices), source.dtype)


@dataclass(frozen=True)
class Scatter(Operation):
    """`base`, with the values set or combined into `base[*indices]`. The last to be set wins."""

    combine: Combine

    def fits(self, x: Value, base: Value, values: Value, *indices: Value) -> bool:
        return _is_like(x, base) and values.shape == _indexed_shape(base, indices)


@dataclass(frozen=True)
class Require(Operation):
    """The first operand. The kernel raises at its end unless all of the second is true."""

    error: type[Exception]
    message: str

    def fits(self, x: Value, source: Value, holds: Value) -> bool:
        return _is_like(x, source) and holds.dtype == "bool"


# Reductions


@dataclass(frozen=True)
class Reduce(Operation):
    """The entries along some axes, combined in any order. Those axes stay, with length 1."""

    combine: str
    axes: tuple[int, ...]

    def fits(self, x: Value, terms: Value) -> bool:
        shape = tuple(1 if n in self.axes else length for n, length in enumerate(terms.shape))
        return (x.shape, x.dtype) == (shape, terms.dtype)


@dataclass(frozen=True)
class Accumulate(Operation):
    """Running sums or products along an axis."""

    combine: str
    axis: int

    def fits(self, x: Value, terms: Value) -> bool:
        return _is_like(x, terms)


@dataclass(frozen=True)
class MatMul(Operation):
    """A product of stacks of matrices, in loops that its neighbours may share."""

    def fits(self, x: Value, a: Value, b: Value) -> bool:
        shape = *broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
        return x.shape == shape and a.shape[-1] == b.shape[-2] and x.dtype == a.dtype == b.dtype


# Calls of other kernels


@dataclass(frozen=True)
class Invoke(Operation):
    """Runs a kernel on its operands, which end in a `ResultMemory` for each result. It is no array.

    `callee` is a `KernelSource` or a `ForeignCall`, and after `program.py` the slot of that
    program's address.
    """

    callee: Any

    def fits(self, x: Value, *args: Value) -> bool:
        return isinstance(args[-1].op, ResultMemory)


@dataclass(frozen=True)
class ResultMemory(Operation):
    """The memory for one result of a call."""

    is_unique = True


@dataclass(frozen=True)
class CallResult(Operation):
    """The array that a call has written to a `ResultMemory`."""

    def fits(self, x: Value, call: Value, memory: Value) -> bool:
        return _is_like(x, memory) and memory in call.args


# Loops. Whatever depends on a loop's start, and not on its end, is computed in every step.


@dataclass(frozen=True)
class LoopStart(Operation):
    """Opens a loop, nested in its operands' loops. Its shape is just the number of steps.

    If it `is_conditional`, it runs only if its first operand is true. A branch is such a loop, of
    one step. The results of a loop that has not run are arbitrary.
    """

    is_conditional: bool = False
    is_unique = True

    def fits(self, x: Value, *outer: Value) -> bool:
        return x.ndim == 1


@dataclass(frozen=True)
class InLoop(Operation):
    """A value from outside a loop. What is computed from this one is computed within the loop."""

    def fits(self, x: Value, start: Value, source: Value) -> bool:
        return isinstance(start.op, LoopStart) and _is_like(x, source)


@dataclass(frozen=True)
class LoopRow(Operation):
    """In step t, the row t of a sequence."""

    def fits(self, x: Value, start: Value, rows: Value) -> bool:
        return ((*start.shape, *x.shape), x.dtype) == (rows.shape, rows.dtype)


@dataclass(frozen=True)
class LoopState(Operation):
    """`initial` in the first step, and then what the step before has handed on."""

    is_unique = True

    def fits(self, x: Value, start: Value, initial: Value) -> bool:
        return isinstance(start.op, LoopStart) and _is_like(x, initial)


@dataclass(frozen=True)
class LoopEnd(Operation):
    """Closes a loop. Its operands are the `LoopStart`, then each state with its next value.

    With `may_stop`, no step follows one that has made the first state true.
    """

    may_stop: bool = False

    def fits(self, x: Value, start: Value, *pairs: Value) -> bool:
        states = zip(pairs[::2], pairs[1::2], strict=True)
        return all(state.args[0] is start and _is_like(state, after) for state, after in states)


@dataclass(frozen=True)
class LastState(Operation):
    """A state after the last step."""

    def fits(self, x: Value, end: Value, state: Value) -> bool:
        return _is_like(x, state) and state in end.args


@dataclass(frozen=True)
class History(Operation):
    """A value in each of the last steps, as many as the result has rows."""

    def fits(self, x: Value, end: Value, value: Value) -> bool:
        return isinstance(end.op, LoopEnd) and (x.shape[1:], x.dtype) == (value.shape, value.dtype)


@dataclass(frozen=True)
class StepTotal(Operation):
    """The sum of some terms over all steps."""

    def fits(self, x: Value, end: Value, *terms: Value) -> bool:
        return isinstance(end.op, LoopEnd) and all(_is_like(x, term) for term in terms)


def viewed(x: Value, views: Any = Transpose | Reshape | Broadcast) -> Value:
    """The array that `x` merely views in another way."""
    while isinstance(x.op, views):
        x = x.args[0 if isinstance(x.op, Broadcast) else -1]
    return x
