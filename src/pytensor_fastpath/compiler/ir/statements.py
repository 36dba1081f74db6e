"""A scheduled kernel: statements that map directly to LLVM instructions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from pytensor_fastpath.compiler.ir.expressions import (
    INDEX,
    Buffer,
    Expr,
    Op,
    Operand,
    apply,
    as_expr,
    cast,
    equal,
    load,
    variable,
)


class Error(NamedTuple):
    kind: type[Exception]
    message: str


OUT_OF_BOUNDS = Error(IndexError, "index out of bounds")
NO_MEMORY = Error(MemoryError, "a kernel could not allocate its memory")


class Status(IntEnum):
    """How a kernel may end, other than with its results or with one of its errors."""

    RAISED = -1  # Python's exception is set, as after Ctrl-C
    DECLINED = -2  # the call needs another version
    BAD_INDEX = -3  # it needs the version that finds out whether the index changes a result
    REFUSED = -4  # no kernel serves such a call, so Python computes its results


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
class Point:
    """From here on, the buffer starts at this address.

    For checks of bounds, it lies within another buffer, or between two addresses.
    """

    buffer: Buffer
    address: Expr
    within: Buffer | tuple[Expr, Expr] | None = None


@dataclass(frozen=True)
class Call:
    """Calls a C function, by its name or its address. The function may read any buffer."""

    routine: str | Expr
    arguments: tuple[Expr, ...]
    result: Expr | None  # a variable
    writes: Sequence[Buffer] = ()


@dataclass(frozen=True, eq=False)
class Block:
    body: list["Statement"] = field(default_factory=list)


@dataclass(frozen=True)
class Leave:
    """Jumps to the end of an enclosing block, as `break`, `continue` and `return` do."""

    block: Block


@dataclass(frozen=True)
class Exit:
    """Ends the routine, with this as its result."""

    status: Error | Status | Expr


@dataclass(frozen=True)
class Prefetch:
    """Asks the CPU to cache what lies `ahead` bytes after an address, which may be anywhere."""

    address: Expr
    ahead: int


@dataclass(frozen=True)
class ReleaseGil:
    """Releases the GIL until the kernel ends."""


@dataclass(frozen=True)
class CheckSignals:
    """Ends the kernel after Ctrl-C."""


Statement = (Let | Assign | Store | For | Parallel | If | While | Block | Leave | Exit) | (
    Allocate | Free | Point | Call | Prefetch | ReleaseGil | CheckSignals
)


class Routine(NamedTuple):
    """A C function of 64-bit words. It returns 0, unless it ends by an `Exit`."""

    parameters: Sequence[Expr]
    body: Sequence[Statement]
    is_handwritten: bool = False  # no schedule has optimised it, and its buffers may overlap


def nested(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from nested(getattr(statement, "body", ()))
        yield from nested(getattr(statement, "otherwise", ()))


def expressions_of(statement: Statement) -> list[Expr]:
    fields = (*vars(statement).values(), *getattr(statement, "arguments", ()))
    return [x for x in fields if isinstance(x, Expr)]


def written_by(statement: Statement) -> Sequence[Any]:
    """The variables and buffers that a statement writes, as `Expr.sources` names them."""
    match statement:
        case Assign(target) | For(target) | Parallel(target):
            return [target.payload]
        case Store(buffer) | Allocate(buffer) | Point(buffer):
            return [buffer]
        case Call(_, _, result, writes):
            return writes if result is None else [result.payload, *writes]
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
        self.add(Allocate(buffer := Buffer(name, dtype, size), as_expr(size), is_zeroed))
        return buffer

    def words(self, values: Sequence[Operand], dtype: str = INDEX) -> Buffer:
        """The values side by side in memory, as for a call."""
        buffer = self.allocate("words", dtype, len(values))
        for n, value in enumerate(values):
            self.store(buffer, n, value)
        return buffer

    def call(
        self,
        routine: str | Expr,
        *arguments: Operand,
        returns: str | None = INDEX,
        writes: Sequence[Buffer] = (),
    ) -> Any:
        result = variable("returned", returns) if returns else None
        self.add(Call(routine, tuple(map(as_expr, arguments)), result, writes))
        return result

    def require(self, condition: Expr, status: Error | Status | Expr) -> None:
        with self.when(~condition):
            self.add(Exit(status))

    def pass_on(self, status: Expr) -> None:
        """Ends the routine with the status of a call, if that call has failed."""
        self.require(equal(status, 0), status)

    @contextmanager
    def into(self, body: list[Statement]) -> Iterator[list[Statement]]:
        outer, self.body = self.body, body
        yield body
        self.body = outer

    @contextmanager
    def block(self) -> Iterator[Block]:
        block = Block()
        with self.into(block.body):
            yield block
        is_left = any(isinstance(s, Leave) and s.block is block for s in nested(block.body))
        self.add(*([block] if is_left else block.body))

    @contextmanager
    def loop(
        self, index: Expr | str, start: Operand, stop: Operand, step: Operand = 1
    ) -> Iterator[Expr]:
        counter = variable(index) if isinstance(index, str) else index
        with self.into([]) as body:
            yield counter
        self.add(For(counter, as_expr(start), as_expr(stop), as_expr(step), body))

    @contextmanager
    def parallel(self, name: str, stop: Operand) -> Iterator[Expr]:
        with self.into([]) as body:
            yield (index := variable(name))
        self.add(Parallel(index, as_expr(stop), body))

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self.into([]) as body:
            yield
        self.add(While(condition, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.into([]) as body:
            yield
        if condition.value is None:
            self.add(If(condition, body))
        elif condition.value:
            self.add(*body)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The else branch of the preceding `when`, whose condition must not be a constant."""
        last = self.body[-1]
        assert isinstance(last, If)
        with self.into(last.otherwise):
            yield
