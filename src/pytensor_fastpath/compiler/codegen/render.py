"""Renders routines as an LLVM module."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pytensor_fastpath.compiler.codegen.values import (
    RARELY,
    Module,
    ValueRenderer,
    in_memory,
    type_of,
)
from pytensor_fastpath.compiler.ir import statements as st
from pytensor_fastpath.compiler.ir.expressions import Buffer, Expr, Op, cast
from pytensor_fastpath.compiler.ir.lengths import most
from pytensor_fastpath.compiler.ir.statements import Error, Statement, Status
from pytensor_fastpath.compiler.ir.traversal import walk

_STRAY_ACCESS = Error(SystemError, "a kernel read or wrote outside one of its buffers")
# The most bytes of one buffer on the stack, and of all those of a function.
_STACK_BUFFER, _STACK_FRAME = 2**12, 2**17


class Rendered(NamedTuple):
    text: str
    errors: tuple[Error, ...]  # a routine that fails returns 1 + the index of its error
    routines: dict[str, int]  # the foreign routines, with their number of operands


def render(routines: Mapping[str, st.Routine], checks_bounds: bool = False) -> Rendered:
    module, errors = Module(checks_bounds), list[Error]()
    for name, routine in routines.items():
        function = _FunctionRenderer(module, errors, routine.is_handwritten)
        for n, parameter in enumerate(routine.parameters):
            function.assign(parameter, f"%p{n}")
        function.block(routine.body)
        parameters = ", ".join(f"i64 %p{n}" for n in range(len(routine.parameters)))
        function.finish(f"i64 @{name}({parameters})", name)
    return Rendered(module.text(), tuple(errors), module.routines)


def _most_entries(size: Expr) -> float:
    with suppress(AttributeError, KeyError):  # the size is not a `Length`, so it has no bound
        return most(size)
    return float("inf")


class _FunctionRenderer(ValueRenderer):
    def __init__(
        self, module: Module, errors: list[Error], may_alias: bool, is_step: bool = False
    ) -> None:
        super().__init__(module, may_alias)
        self.errors, self.is_step = errors, is_step
        self.status = self.slot("status", "i64")
        self.owners: dict[Any, str] = {}  # slots for heap memory and the GIL, released at exit
        self.ends: dict[st.Block, str] = {}
        self.stack = 0

    def point(self, buffer: Buffer, pointer: str, within: Any = None) -> None:
        """`within` is another buffer, or two addresses."""
        self.lines.append(f"store ptr {pointer}, ptr {self.slot(buffer, 'ptr')}")
        if self.module.checks_bounds:
            if isinstance(within, Buffer):
                within = [self.emit(f"load i64, ptr {slot}") for slot in self.bounds(within)]
            for bound, slot in zip(within or (0, 2**63 - 1), self.bounds(buffer), strict=True):
                self.lines.append(f"store i64 {bound}, ptr {slot}")
        self.forget(buffer)

    def owner(self, key: Any) -> str:
        if key not in self.owners:
            self.owners[key] = self.slot((key, "owner"), "ptr")
            self.entry.append(f"store ptr null, ptr {self.owners[key]}")
        return self.owners[key]

    def _spelled(self, status: Error | Status | Expr) -> object:
        if not isinstance(status, Error):
            return self.value(status) if isinstance(status, Expr) else status.value
        if status not in self.errors:
            self.errors.append(status)
        return 1 + self.errors.index(status)

    def leave_if(self, flag: str, status: object) -> None:
        self.lines.append(f"store i64 {status}, ptr {self.status}")
        self.lines.append(f"br i1 {flag}, label %exit, label %{(on := self.fresh('on'))}, {RARELY}")
        self.start(on)

    def finish(self, header: str, name: str) -> None:
        self.lines += [f"store i64 0, ptr {self.status}", "br label %exit"]
        self.start("exit")
        for key, owner in self.owners.items():
            release = "fastpath_regain_gil" if key is st.ReleaseGil else "free"
            self.call(release, "void", ("ptr", self.emit(f"load ptr, ptr {owner}")))
        status = self.emit(f"load i64, ptr {self.status}")
        if self.module.checks_bounds:
            strayed = self.emit(f"icmp ne i64 {self.call('fastpath_has_strayed', 'i64')}, 0")
            error = self._spelled(_STRAY_ACCESS)
            status = self.emit(f"select i1 {strayed}, i64 {error}, i64 {status}")
        self.lines.append(f"ret i64 {status}")
        self.define(header, name)

    def block(self, body: Iterable[Statement]) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, statement: Statement) -> None:
        match statement:
            case st.Let(value):
                self.value(value)
            case st.Assign(target, value):
                self.assign(target, self.value(value, target.lanes))
            case st.Store(buffer, offset, value):
                stored = cast(value, in_memory(buffer.dtype))
                name, place = self.value(stored), self.accessed(buffer, offset, stored.lanes)
                llvm_type = type_of(stored.dtype, stored.lanes)
                self.lines.append(f"store {llvm_type} {name}, ptr {place}, align 1")
                self.forget(buffer)
            case st.For(index, start, stop, step, body):
                self.assign(index, self.value(start))
                self.value(stop)
                self._loop(index < stop, [*body, st.Assign(index, index + step)])
            case st.While(condition, body):
                self._loop(condition, body)
            case st.If(condition, [st.Exit(status)], []):
                self.leave_if(self.value(condition), self._spelled(status))
            case st.If(condition, body, otherwise):
                self._choice(condition, body, otherwise)
            case st.Block(body):
                end = self.ends[statement] = self.fresh("end")
                self._branch_to(end, body)
                self.start(end)
            case st.Leave(block):
                self.lines.append(f"br label %{self.ends[block]}")
                self.start(self.fresh("unreached"))
            case st.Exit(status):
                self.leave_if("true", self._spelled(status))
            case st.Parallel():
                self._parallel(statement)
            case _:
                self._effect(statement)

    def _effect(self, statement: Statement) -> None:
        match statement:
            case st.Allocate(buffer, size, is_zeroed):
                self._allocate(buffer, size, is_zeroed)
            case st.Free(buffer) if owner := self.owners.get(buffer):
                self.call("free", "void", ("ptr", self.emit(f"load ptr, ptr {owner}")))
                self.lines.append(f"store ptr null, ptr {owner}")
            case st.Point(buffer, address, within):
                if isinstance(within, tuple) and self.module.checks_bounds:
                    within = tuple(map(self.value, within))  # type: ignore[assignment]
                self.point(buffer, self._pointer(address), within)
            case st.Call():
                self._call(statement)
            case st.Prefetch(address, ahead):
                place = self.emit(f"getelementptr i8, ptr {self._pointer(address)}, i64 {ahead}")
                options = ("i32", 0), ("i32", 3), ("i32", 1)  # a read of data, into every cache
                self.call("llvm.prefetch.p0", "void", ("ptr", place), *options)
            case st.ReleaseGil():
                saved = self.call("PyEval_SaveThread", "ptr")
                self.lines.append(f"store ptr {saved}, ptr {self.owner(st.ReleaseGil)}")
            case st.CheckSignals():
                self._pass_on(self.call("fastpath_check_signals", "i64"))
                if self.is_step:  # only the main thread hears of Ctrl-C
                    outcome = self.emit("load atomic i64, ptr %outcome monotonic, align 8")
                    raised = Status.RAISED.value
                    self.leave_if(self.emit(f"icmp eq i64 {outcome}, {raised}"), raised)

    def _pointer(self, address: Expr) -> str:
        if address.op is Op.ADDRESS:
            return self.address(address.payload[0], address.args[0])
        return self.emit(f"inttoptr i64 {self.value(address)} to ptr")

    def _call(self, call: st.Call) -> None:
        routine, result = call.routine, call.result
        if isinstance(routine, str):
            self.module.routines[routine] = len(call.arguments)
        name = routine if isinstance(routine, str) else self._pointer(routine)
        arguments = [(type_of(x.dtype), self.value(x)) for x in call.arguments]
        returned = self.call(name, "void" if result is None else type_of(result.dtype), *arguments)
        if result is not None:
            self.assign(result, returned)
        for buffer in (*call.writes, Buffer):  # the class stands for all buffers that may overlap
            self.forget(buffer)

    def _pass_on(self, status: str) -> None:
        self.leave_if(self.emit(f"icmp ne i64 {status}, 0"), status)

    def _forget_writes(self, body: Sequence[Statement]) -> None:
        for statement in st.nested(body):
            for source in st.written_by(statement):
                self.forget(source)
            if isinstance(statement, st.Call):
                self.forget(Buffer)

    def _loop(self, condition: Expr, body: Sequence[Statement]) -> None:
        inside, after = self.fresh("loop"), self.fresh("after")
        self.lines.append(f"br i1 {self.value(condition)}, label %{inside}, label %{after}")
        self._forget_writes(body)
        self.start(inside)
        with self.scope():
            self.block(body)
            self.lines.append(f"br i1 {self.value(condition)}, label %{inside}, label %{after}")
        self.start(after)

    def _branch_to(self, label: str, body: Sequence[Statement]) -> None:
        with self.scope():
            self.block(body)
        self.lines.append(f"br label %{label}")

    def _choice(self, condition: Expr, *sides: Sequence[Statement]) -> None:
        *labels, after = self.fresh("then"), self.fresh("else"), self.fresh("after")
        self.lines.append(f"br i1 {self.value(condition)}, label %{labels[0]}, label %{labels[1]}")
        for label, side in zip(labels, sides, strict=True):
            self.start(label)
            self._branch_to(after, side)
        self.start(after)

    def _allocate(self, buffer: Buffer, size: Expr, is_zeroed: bool) -> None:
        itemsize = np.dtype(buffer.dtype).itemsize
        total, entries = self.value(size * itemsize), _most_entries(size)
        if entries * itemsize <= min(_STACK_BUFFER, _STACK_FRAME - self.stack):
            self.stack += int(entries) * itemsize
            memory, element = self.fresh(), type_of(in_memory(buffer.dtype))
            alignment = 64 if entries * itemsize >= 64 else 8
            self.entry.append(f"{memory} = alloca [{entries} x {element}], align {alignment}")
            # Without this marker, LLVM 22 merges vector stores that fill the array backwards into
            # invalid code, and aborts the process.
            self.module.declare("llvm.lifetime.start.p0", "void", ["i64", "ptr"])
            self.entry.append(f"call void @llvm.lifetime.start.p0(i64 -1, ptr {memory})")
            if is_zeroed:
                zeros = ("i8", 0), ("i64", total), ("i1", "false")
                self.call("llvm.memset.p0.i64", "void", ("ptr", memory), *zeros)
        else:
            request = ("ptr", self.owner(buffer)), ("i64", total), ("i1", int(is_zeroed))
            memory = self.call("fastpath_allocate", "ptr", *request)
            self.leave_if(self.emit(f"icmp eq ptr {memory}, null"), self._spelled(st.NO_MEMORY))
        within = None
        if self.module.checks_bounds:
            low = self.emit(f"ptrtoint ptr {memory} to i64")
            within = low, self.emit(f"add i64 {low}, {total}")
        self.point(buffer, memory, within)

    def _parallel(self, loop: st.Parallel) -> None:
        """The body becomes a function, which is handed all that it reads from outside."""
        statements = list(st.nested(loop.body))
        used = walk(x for statement in statements for x in st.expressions_of(statement))
        buffers = [x.payload[0] for x in used if x.op in (Op.LOAD, Op.ADDRESS)]
        buffers += [s.buffer for s in statements if isinstance(s, st.Store)]
        types = {x.payload: type_of(x.dtype, x.lanes) for x in used if x.op is Op.VARIABLE}
        types |= dict.fromkeys(buffers, "ptr")
        types |= {(buffer, side): "i64" for buffer in buffers for side in ("low", "high")}
        shared = {key: llvm_type for key, llvm_type in types.items() if key in self.slots}
        layout = f"{{{', '.join(shared.values())}}}"
        frame = self.slot(object(), layout)
        step = _FunctionRenderer(self.module, self.errors, self.may_alias, is_step=True)
        for n, (key, llvm_type) in enumerate(shared.items()):
            value = self.emit(f"load {llvm_type}, ptr {self.slots[key]}")
            place = self.emit(f"getelementptr {layout}, ptr {frame}, i32 0, i32 {n}")
            self.lines.append(f"store {llvm_type} {value}, ptr {place}")
            place = step.emit(f"getelementptr {layout}, ptr %frame, i32 0, i32 {n}")
            value = step.emit(f"load {llvm_type}, ptr {place}")
            step.lines.append(f"store {llvm_type} {value}, ptr {step.slot(key, llvm_type)}")
        step.assign(loop.index, "%index")
        step.block(loop.body)
        name = f"step.{len(self.module.definitions)}"
        step.finish(f"internal i64 @{name}(ptr %frame, i64 %index, ptr %outcome)", name)
        job = ("ptr", f"@{name}"), ("ptr", frame), ("i64", self.value(loop.stop))
        self._pass_on(self.call("fastpath_in_parallel", "i64", *job))
        self._forget_writes(loop.body)
