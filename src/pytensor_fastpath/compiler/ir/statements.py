"""A scheduled kernel: statements that a renderer only has to spell."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from pytensor_fastpath.compiler.ir.expressions import (
    Buffer,
    Expr,
    Op,
    Operand,
    apply,
    as_expr,
    cast,
    load,
    variable,
)


class Error(NamedTuple):
    kind: type[Exception]
    message: str


OUT_OF_BOUNDS = Error(IndexError, "index out of bounds")


class Declining(IntEnum):
    """Why a kernel hands a call to another version of itself. The value is its status."""

    LAYOUT = -2
    BAD_INDEX = -3


class Version(NamedTuple):
    """How a kernel differs from its first version. It copies what it has no strides for."""

    strides: tuple[tuple[int, int, int], ...] = ()  # an argument, an axis, and the stride
    may_reorder_results: bool = False
    tracks_bad_indices: bool = False


@dataclass(frozen=True)
class Let:
    """Computes the value here, for all that follows in this block."""

    value: Expr


@dataclass(frozen=True)
class Assign:
    variable: Expr
    value: Expr


@dataclass(frozen=True)
class Store:
    """A vector goes to neighbouring entries."""

    buffer: Buffer
    offset: Expr
    value: Expr


@dataclass(frozen=True)
class For:
    index: Expr
    start: Expr
    stop: Expr
    step: Expr
    body: Sequence["Statement"]


@dataclass(frozen=True)
class Parallel:
    """A loop whose steps may run on several threads. Each has its own variables and allocations."""

    index: Expr
    stop: Expr
    body: Sequence["Statement"]


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Sequence["Statement"]
    otherwise: list["Statement"] = field(default_factory=list)


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Sequence["Statement"]


@dataclass(frozen=True)
class Allocate:
    """Scratch memory that starts at a cache line. It lasts until `Free`, or the kernel's end."""

    buffer: Buffer
    size: Expr
    is_zeroed: bool = False


@dataclass(frozen=True)
class Free:
    buffer: Buffer


@dataclass(frozen=True)
class Fail:
    error: Error | Declining


@dataclass(frozen=True)
class ReleaseGil:
    """Until the kernel ends."""


@dataclass(frozen=True)
class CheckSignals:
    """Ends the kernel after Ctrl-C."""


Statement = (
    (Let | Assign | Store | For | Parallel | If | While | Allocate | Free | Fail)
    | ReleaseGil
    | CheckSignals
)


class Argument(NamedTuple):
    """An array that the caller hands in. Its lengths and strides are variables of the kernel.

    A stride may also be a constant. The kernel then declines a call with any other.
    """

    buffer: Buffer
    lengths: tuple[Expr, ...]
    strides: tuple[Expr, ...] | None  # in entries. With None, the kernel sees a C-contiguous array.


def argument(name: str, dtype: str, ndim: int, is_strided: bool = False) -> Argument:
    lengths, strides = (
        tuple(variable(f"{name}.{what}{n}") for n in range(ndim)) for what in ("length", "stride")
    )
    return Argument(Buffer(name, dtype), lengths, strides if is_strided else None)


class Result(NamedTuple):
    """A contiguous array that the caller allocates. A length is a constant or an argument's."""

    buffer: Buffer
    lengths: tuple[Expr, ...]
    is_fortran: bool = False


@dataclass(frozen=True)
class Kernel:
    arguments: Sequence[Argument]
    results: Sequence[Result]
    body: Sequence[Statement]
    work: int = 0  # in vector instructions, if known


def nested(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from nested(getattr(statement, "body", ()))
        yield from nested(getattr(statement, "otherwise", ()))


def expressions_of(statement: Statement) -> list[Expr]:
    return [x for x in vars(statement).values() if isinstance(x, Expr)]


def written_by(statement: Statement) -> Sequence[Any]:
    """As `Expr.sources` names them."""
    match statement:
        case Assign(target) | For(target) | Parallel(target):
            return [target.payload]
        case Store(buffer) | Allocate(buffer):
            return [buffer]
    return ()


class Builder:
    """Collects statements. A `with` block is the body of a loop or of a condition."""

    def __init__(self) -> None:
        self.body: list[Statement] = []

    def add(self, *statements: Statement) -> None:
        self.body += statements

    def let(self, values: Iterable[Expr]) -> None:
        self.add(*map(Let, values))

    def assign(self, target: Expr, value: Operand) -> None:
        self.add(Assign(target, as_expr(value, target.dtype)))

    def variable(self, name: str, value: Operand, lanes: int | None = None) -> Expr:
        value = as_expr(value)
        self.assign(target := variable(name, value.dtype, lanes or value.lanes), value)
        return target

    def store(self, buffer: Buffer, offset: Operand, value: Operand, op: Op | None = None) -> None:
        """With `op`, combine the value with what is there."""
        value = cast(as_expr(value, buffer.dtype), buffer.dtype)
        if op is not None:
            value = apply(op, load(buffer, offset, value.lanes), value)
        self.add(Store(buffer, as_expr(offset), value))

    def allocate(self, name: str, dtype: str, size: Operand, is_zeroed: bool = False) -> Buffer:
        size = as_expr(size)
        self.add(Allocate(buffer := Buffer(name, dtype, size.value), size, is_zeroed))
        return buffer

    def require(self, condition: Expr, error: Error | Declining) -> None:
        with self.when(~condition):
            self.add(Fail(error))

    @contextmanager
    def _into(self, body: list[Statement]) -> Iterator[list[Statement]]:
        outer, self.body = self.body, body
        yield body
        self.body = outer

    @contextmanager
    def loop(
        self, index: Expr | str, start: Operand, stop: Operand, step: Operand = 1
    ) -> Iterator[Expr]:
        counter = variable(index) if isinstance(index, str) else index
        with self._into([]) as body:
            yield counter
        self.add(For(counter, as_expr(start), as_expr(stop), as_expr(step), body))

    @contextmanager
    def parallel(self, name: str, stop: Operand) -> Iterator[Expr]:
        with self._into([]) as body:
            yield (index := variable(name))
        self.add(Parallel(index, as_expr(stop), body))

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self._into([]) as body:
            yield
        self.add(While(condition, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._into([]) as body:
            yield
        if condition.value is None:
            self.add(If(condition, body))
        elif condition.value:
            self.add(*body)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when` whose condition is no constant."""
        last = self.body[-1]
        assert isinstance(last, If)
        with self._into(last.otherwise):
            yield
