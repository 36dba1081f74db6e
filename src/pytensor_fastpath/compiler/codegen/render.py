"""Spells a kernel as an LLVM module with one entry point, `i32 (ptr words)`.

The words are, for each argument, its address, lengths and strides in bytes, and then the address of
each result. The last word says whether the caller takes results in Fortran order, and the kernel
replaces it by a bit for each result that is. It returns 0, `INTERRUPTED`, or one more than the
place of an error in its list.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np

from pytensor_fastpath.compiler.codegen.values import RARELY, Module, Values, in_memory, type_of
from pytensor_fastpath.compiler.codegen.versions import StrideWord
from pytensor_fastpath.compiler.ir.expressions import Buffer, Expr, Op, cast
from pytensor_fastpath.compiler.ir.statements import (
    OUT_OF_BOUNDS,
    Allocate,
    Argument,
    Assign,
    CheckSignals,
    Declining,
    Error,
    Fail,
    For,
    Free,
    If,
    Kernel,
    Let,
    Parallel,
    ReleaseGil,
    Statement,
    Store,
    While,
    expressions_of,
    nested,
    written_by,
)
from pytensor_fastpath.compiler.ir.traversal import walk

INTERRUPTED = -1  # Python's exception is already set
_NO_MEMORY = Error(MemoryError, "a kernel could not allocate its scratch memory")
# The most bytes of one buffer on the stack, and of all those of a function.
_STACK_BUFFER, _STACK_FRAME = 2**12, 2**16

# Those of runtime.ll and of the C library.
_RUNTIME = {
    "fastpath_allocate": ("ptr", "ptr", "i64", "i1"),
    "fastpath_contiguous": ("ptr", "ptr", "i64", "i64", "ptr"),
    "fastpath_in_parallel": ("i32", "ptr", "ptr", "i64"),
    "fastpath_dispatch": ("i32", "ptr", "i32", "ptr"),
    "fastpath_release_gil": ("void", "ptr"),
    "fastpath_regain_gil": ("void", "ptr"),
    "fastpath_check_signals": ("i32",),
    "llvm.memset.p0.i64": ("void", "ptr", "i8", "i64", "i1"),
    "free": ("void", "ptr"),
}


class Rendered(NamedTuple):
    text: str
    errors: tuple[Error, ...]
    routines: dict[str, int]  # the foreign ones, with their number of operands
    # If it declines some calls: the strides that it compares, and the place of the last word.
    checks: tuple[list[StrideWord], int] | None


def runtime(long_bytes: int) -> str:
    """What every kernel may call, where a C `long` has this size."""
    text = Path(__file__).with_name("runtime.ll").read_text()
    return Template(text).substitute(ulong=f"i{8 * long_bytes}")


def render(kernel: Kernel, name: str) -> Rendered:
    # Another version may raise for an index, and all must number their errors alike.
    module, errors = Module(), [_NO_MEMORY, OUT_OF_BOUNDS]
    function = _Function(module, errors)
    *firsts, words = accumulate((1 + 2 * len(x.lengths) for x in kernel.arguments), initial=0)
    strides = [
        word
        for n, argument in enumerate(kernel.arguments)
        for word in function.check_strides(argument, n, firsts[n])
    ]
    for argument, first in zip(kernel.arguments, firsts, strict=True):
        function.take(argument, first)
    for n, result in enumerate(kernel.results):
        function.point(result.buffer, function.emit(f"load ptr, ptr {function.word(words + n)}"))
    function.block(kernel.body)
    last = words + len(kernel.results)
    orders = sum(result.is_fortran << n for n, result in enumerate(kernel.results))
    function.lines.append(f"store i64 {orders}, ptr {function.word(last)}")
    function.finish(f"i32 @{name}(ptr %words)", name)
    checks = (strides, last) if function.declines else None
    return Rendered(module.text(), tuple(errors), module.routines, checks)


class _Function(Values):
    def __init__(self, module: Module, errors: list[Error], is_step: bool = False) -> None:
        super().__init__(module)
        self.errors, self.is_step = errors, is_step
        self.status = self.slot("status", "i32")
        self.owners: dict[Any, str] = {}  # the slots of what must be given back at the end
        self.stack, self.declines = 0, False

    def runtime(self, name: str, *arguments: object) -> str:
        result, *kinds = _RUNTIME[name]
        self.module.declare(name, result, kinds)
        typed = ", ".join(f"{kind} {a}" for kind, a in zip(kinds, arguments, strict=True))
        if result != "void":
            return self.emit(f"call {result} @{name}({typed})")
        self.lines.append(f"call void @{name}({typed})")
        return ""

    def word(self, number: int) -> str:
        return self.emit(f"getelementptr i64, ptr %words, i64 {number}")

    def point(self, buffer: Buffer, address: str) -> None:
        self.lines.append(f"store ptr {address}, ptr {self.slot(buffer, 'ptr')}")

    def assign(self, target: Expr, value: str) -> None:
        kind = type_of(target.dtype, target.lanes)
        self.lines.append(f"store {kind} {value}, ptr {self.slot(target.payload, kind)}")
        self.forget(target.payload)

    def owner(self, key: Any) -> str:
        if key not in self.owners:
            self.owners[key] = self.slot((key, "owner"), "ptr")
            self.entry.append(f"store ptr null, ptr {self.owners[key]}")
        return self.owners[key]

    def leave_if(self, flag: str, status: object) -> None:
        self.lines.append(f"store i32 {status}, ptr {self.status}")
        self.lines.append(f"br i1 {flag}, label %exit, label %{(on := self.fresh('on'))}, {RARELY}")
        self.start(on)

    def decline_if(self, flag: str, reason: Declining) -> None:
        self.declines = True
        self.leave_if(flag, reason.value)

    def check_strides(self, argument: Argument, number: int, first: int) -> list[StrideWord]:
        size, found = np.dtype(argument.buffer.dtype).itemsize, []
        for axis, stride in enumerate(argument.strides or ()):
            if stride.value is not None:
                place = first + 1 + len(argument.lengths) + axis
                given = self.emit(f"load i64, ptr {self.word(place)}")
                differs = self.emit(f"icmp ne i64 {given}, {stride.value * size}")
                self.decline_if(differs, Declining.LAYOUT)
                found.append(StrideWord(place, number, axis, size))
        return found

    def take(self, argument: Argument, first: int) -> None:
        buffer, lengths, strides = argument
        size = np.dtype(buffer.dtype).itemsize
        for n, x in enumerate((*lengths, *(strides or ()))):
            if x.value is None:
                word = self.emit(f"load i64, ptr {self.word(first + 1 + n)}")
                self.assign(x, word if n < len(lengths) else self.emit(f"sdiv i64 {word}, {size}"))
        if strides is not None or not lengths:
            return self.point(buffer, self.emit(f"load ptr, ptr {self.word(first)}"))
        described = self.word(first), len(lengths), size, self.owner(buffer)
        self._point_or_fail(buffer, self.runtime("fastpath_contiguous", *described))

    def _point_or_fail(self, buffer: Buffer, address: str) -> None:
        self.leave_if(self.emit(f"icmp eq ptr {address}, null"), 1 + self.errors.index(_NO_MEMORY))
        self.point(buffer, address)

    def finish(self, header: str, name: str) -> None:
        self.lines += [f"store i32 0, ptr {self.status}", "br label %exit"]
        self.start("exit")
        for key, owner in self.owners.items():
            release = "fastpath_regain_gil" if key is ReleaseGil else "free"
            self.runtime(release, self.emit(f"load ptr, ptr {owner}"))
        status = self.emit(f"load i32, ptr {self.status}")
        if self.declines:
            versions = f"@{name}.versions"
            self.module.definitions[versions] = f"{versions} = global [2 x i64] zeroinitializer"
            declined = self.emit(f"icmp slt i32 {status}, {INTERRUPTED}")
            self.lines.append(f"br i1 {declined}, label %dispatch, label %return, {RARELY}")
            self.start("dispatch")
            answer = self.runtime("fastpath_dispatch", versions, status, "%words")
            self.lines.append(f"ret i32 {answer}")
            self.start("return")
        self.lines.append(f"ret i32 {status}")
        self.define(header, name)

    def block(self, body: Iterable[Statement]) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case Let(value):
                self.value(value)
            case Assign(target, value):
                self.assign(target, self.value(value, target.lanes))
            case Store(buffer, offset, value):
                stored = cast(value, in_memory(buffer.dtype))
                name, place = self.value(stored), self.address(buffer, self.value(offset))
                kind = type_of(stored.dtype, stored.lanes)
                self.lines.append(f"store {kind} {name}, ptr {place}, align 1")
                self.forget(buffer)
            case For(index, start, stop, step, body):
                self.assign(index, self.value(start))
                self.value(stop)
                self._loop(index < stop, [*body, Assign(index, index + step)])
            case While(condition, body):
                self._loop(condition, body)
            case If(condition, body, otherwise):
                self._choice(condition, body, otherwise)
            case Parallel():
                self._parallel(statement)
            case Allocate(buffer, size, is_zeroed):
                self._allocate(buffer, size, is_zeroed)
            case Free(buffer) if owner := self.owners.get(buffer):
                self.runtime("free", self.emit(f"load ptr, ptr {owner}"))
                self.lines.append(f"store ptr null, ptr {owner}")
            case Fail(Declining() as reason):
                self.decline_if("true", reason)
            case Fail(Error() as error):
                self.errors += [error] * (error not in self.errors)
                self.leave_if("true", 1 + self.errors.index(error))
            case ReleaseGil():
                self.runtime("fastpath_release_gil", self.owner(ReleaseGil))
            case CheckSignals():
                self._pass_on(self.runtime("fastpath_check_signals"))
                if self.is_step:  # only the main thread hears of Ctrl-C
                    outcome = self.emit("load atomic i32, ptr %outcome monotonic, align 4")
                    self.leave_if(self.emit(f"icmp eq i32 {outcome}, {INTERRUPTED}"), INTERRUPTED)

    def _pass_on(self, status: str) -> None:
        self.leave_if(self.emit(f"icmp ne i32 {status}, 0"), status)

    def _forget_writes(self, body: Sequence[Statement]) -> None:
        for statement in nested(body):
            for source in written_by(statement):
                self.forget(source)

    def _loop(self, condition: Expr, body: Sequence[Statement]) -> None:
        inside, after = self.fresh("loop"), self.fresh("after")
        self.lines.append(f"br i1 {self.value(condition)}, label %{inside}, label %{after}")
        self._forget_writes(body)
        self.start(inside)
        with self.scope():
            self.block(body)
            self.lines.append(f"br i1 {self.value(condition)}, label %{inside}, label %{after}")
        self.start(after)

    def _choice(self, condition: Expr, *sides: Sequence[Statement]) -> None:
        *labels, after = self.fresh("then"), self.fresh("else"), self.fresh("after")
        self.lines.append(f"br i1 {self.value(condition)}, label %{labels[0]}, label %{labels[1]}")
        for label, side in zip(labels, sides, strict=True):
            self.start(label)
            with self.scope():
                self.block(side)
            self.lines.append(f"br label %{after}")
        self.start(after)

    def _allocate(self, buffer: Buffer, size: Expr, is_zeroed: bool) -> None:
        total = size * np.dtype(buffer.dtype).itemsize
        room = min(_STACK_BUFFER, _STACK_FRAME - self.stack)
        if total.value is not None and total.value <= room:
            self.stack += total.value
            memory, element = self.fresh(), type_of(in_memory(buffer.dtype))
            alignment = 64 if total.value >= 64 else 8
            self.entry.append(f"{memory} = alloca [{size.value} x {element}], align {alignment}")
            self.point(buffer, memory)
            if is_zeroed:
                self.runtime("llvm.memset.p0.i64", memory, 0, total.value, "false")
        else:
            arguments = self.owner(buffer), self.value(total), int(is_zeroed)
            self._point_or_fail(buffer, self.runtime("fastpath_allocate", *arguments))
        self.forget(buffer)

    def _parallel(self, loop: Parallel) -> None:
        """The body becomes a function, which is handed all that it reads from outside."""
        statements = list(nested(loop.body))
        used = walk(x for statement in statements for x in expressions_of(statement))
        kinds = {x.payload: type_of(x.dtype, x.lanes) for x in used if x.op is Op.VARIABLE}
        kinds |= {x.payload[0]: "ptr" for x in used if x.op is Op.LOAD}
        kinds |= {s.buffer: "ptr" for s in statements if isinstance(s, Store)}
        shared = {key: kind for key, kind in kinds.items() if key in self.slots}
        layout = f"{{{', '.join(shared.values())}}}"
        frame, step = self.slot(object(), layout), _Function(self.module, self.errors, True)
        for n, (key, kind) in enumerate(shared.items()):
            value = self.emit(f"load {kind}, ptr {self.slots[key]}")
            place = self.emit(f"getelementptr {layout}, ptr {frame}, i32 0, i32 {n}")
            self.lines.append(f"store {kind} {value}, ptr {place}")
            place = step.emit(f"getelementptr {layout}, ptr %frame, i32 0, i32 {n}")
            value = step.emit(f"load {kind}, ptr {place}")
            step.lines.append(f"store {kind} {value}, ptr {step.slot(key, kind)}")
        step.assign(loop.index, "%index")
        step.block(loop.body)
        name = f"step.{len(self.module.definitions)}"
        step.finish(f"internal i32 @{name}(ptr %frame, i64 %index, ptr %outcome)", name)
        self._pass_on(
            self.runtime("fastpath_in_parallel", f"@{name}", frame, self.value(loop.stop))
        )
        self._forget_writes(loop.body)
