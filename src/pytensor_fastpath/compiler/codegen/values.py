"""Renders expressions as LLVM instructions, and reuses each until one of its sources is written."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    COMPARISONS,
    Buffer,
    Expr,
    Op,
    any_lane,
    combined,
    variable,
)
from pytensor_fastpath.compiler.ir.lengths import Symbol
from pytensor_fastpath.compiler.ir.maths import table
from pytensor_fastpath.compiler.ir.traversal import walk

RARELY = "!prof !0"
METADATA = '!0 = !{!"branch_weights", i32 1, i32 1000}'

# Each operation's instruction for floats, for signed integers, and for unsigned ones and booleans.
_INSTRUCTIONS = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUB: ("fsub", "sub", "sub"),
    Op.MUL: ("fmul", "mul", "mul"),
    Op.DIV: ("fdiv", "sdiv", "udiv"),
    Op.REMAINDER: ("frem", "srem", "urem"),
    Op.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    Op.LE: ("fcmp ole", "icmp sle", "icmp ule"),
    Op.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Op.NEQ: ("fcmp une", "icmp ne", "icmp ne"),
    Op.SHIFT_RIGHT: ("", "ashr", "lshr"),
    Op.SHIFT_LEFT: ("", "shl", "shl"),
    **{op: ("", op.value, op.value) for op in (Op.AND, Op.OR, Op.XOR)},
}
_INTRINSICS = {
    **{op: op.value for op in (Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.COPYSIGN, Op.FMA)},
    **{Op.ABS: "fabs", Op.MULADD: "fmuladd"},
}


def _bits(dtype: str) -> int:
    return 1 if dtype == "bool" else 8 * np.dtype(dtype).itemsize


def _type_class(dtype: str) -> int:
    return {"f": 0, "i": 1}.get(dtype[0], 2)


def type_of(dtype: str, lanes: int = 1) -> str:
    element = {"float64": "double", "float32": "float"}.get(dtype) or f"i{_bits(dtype)}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def in_memory(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def _suffix(dtype: str, lanes: int) -> str:
    element = f"{'f' if dtype[0] == 'f' else 'i'}{_bits(dtype)}"
    return element if lanes == 1 else f"v{lanes}{element}"


def _literal(x: Expr) -> str:
    if x.is_float:
        return f"0x{struct.pack('>d', x.value).hex()}"
    return str(int(x.value))


def _split(offset: Expr) -> Sequence[Expr]:
    """Splits an offset into the sum of its terms that hold only symbols, and the rest."""
    terms, fixed, varying = [offset], list[Expr](), list[Expr]()
    for x in terms:
        if x.sources and all(isinstance(source, Symbol) for source in x.sources):
            fixed.append(x)
        elif x.op is Op.ADD:
            terms += x.args
        else:
            varying.append(x)
    return [combined(Op.ADD, side) for side in (fixed, varying)] if fixed and varying else [offset]


class Module:
    """What the functions of one kernel share."""

    def __init__(self, checks_bounds: bool = False) -> None:
        self.checks_bounds = checks_bounds
        self.definitions: dict[str, str] = {}
        self.routines: dict[str, int] = {}  # the foreign routines, with their number of operands

    def text(self) -> str:
        return "\n".join([*self.definitions.values(), METADATA])

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> None:
        self.definitions.setdefault(name, f"declare {result} @{name}({', '.join(parameters)})")

    def outlined(self, x: Expr) -> str:
        """The function that a call of the maths table or of a foreign routine goes to."""
        name = f"{x.op}.{x.payload}.{_suffix(x.dtype, x.lanes)}"
        if name not in self.definitions:
            body, type_ = ValueRenderer(self), type_of(x.dtype, x.lanes)
            args = [variable("x", x.dtype, x.lanes) for _ in x.args]
            names = [body.remember(arg, body.fresh()) for arg in args]
            if x.op is Op.CALL:
                result = body.value(table.inlined([table.form_of(x.payload, args)])[0])
            else:
                result = body.lane_by_lane(x.payload, names, x.lanes)
            body.lines.append(f"ret {type_} {result}")
            parameters = ", ".join(f"{type_} {p}" for p in names)
            body.define(f"internal fastcc {type_} @{name}({parameters})", name)
        return name


class ValueRenderer:
    """The instructions of one function."""

    def __init__(self, module: Module, may_alias: bool = False) -> None:
        self.module, self.may_alias = module, may_alias
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.label = "entry"
        self.slots: dict[Any, str] = {}  # stack slots for variables and buffers' addresses
        self._numbers = count()
        self._known: dict[Expr, str] = {}
        self._readers: dict[Any, list[Expr]] = defaultdict(list)  # what to forget on a write
        self._remembered: list[Expr] = []

    def define(self, header: str, name: str) -> None:
        body = "\n".join([*self.entry, *self.lines])
        # LLVM would spill vectors across cache lines, which can double the time of a loop.
        header = f"define {header} nounwind alignstack(64)"
        self.module.definitions[name] = f"{header} {{\nentry:\n{body}\n}}"

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def emit(self, instruction: str) -> str:
        self.lines.append(f"{(name := self.fresh())} = {instruction}")
        return name

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def slot(self, key: Any, type_: str) -> str:
        if key not in self.slots:
            self.slots[key] = self.fresh("%s")
            self.entry.append(f"{self.slots[key]} = alloca {type_}")
        return self.slots[key]

    def call(self, name: str, result: str, *arguments: tuple[str, object]) -> str:
        """Each argument is a type and a value. A name that starts with % holds an address."""
        if not name.startswith("%"):
            self.module.declare(name, result, [type_ for type_, _ in arguments])
        callee = name if name.startswith("%") else f"@{name}"
        call = f"call {result} {callee}({', '.join(f'{type_} {a}' for type_, a in arguments)})"
        if result != "void":
            return self.emit(call)
        self.lines.append(call)
        return ""

    def address(self, buffer: Buffer, offset: Expr) -> str:
        """What is the same all through the kernel is added first, so that LLVM can hoist it."""
        place, element = (
            self.emit(f"load ptr, ptr {self.slot(buffer, 'ptr')}"),
            type_of(in_memory(buffer.dtype)),
        )
        for part in _split(offset):
            place = self.emit(f"getelementptr {element}, ptr {place}, i64 {self.value(part)}")
        return place

    def bounds(self, buffer: Buffer) -> list[str]:
        """The slots that hold the buffer's lowest address and its end, for checks of bounds."""
        return [self.slot((buffer, side), "i64") for side in ("low", "high")]

    def accessed(self, buffer: Buffer, offset: Expr, lanes: int) -> str:
        place = self.address(buffer, offset)
        if not self.module.checks_bounds:
            return place
        bounds = (("i64", self.emit(f"load i64, ptr {slot}")) for slot in self.bounds(buffer))
        size = lanes * np.dtype(buffer.dtype).itemsize
        return self.call("fastpath_checked", "ptr", ("ptr", place), ("i64", size), *bounds)

    def _region(self, source: Any) -> Any:
        return Buffer if self.may_alias and isinstance(source, Buffer) else source

    def remember(self, x: Expr, name: str) -> str:
        self._known[x] = name
        self._remembered.append(x)
        if x.op is Op.VARIABLE:
            self._readers[x.payload].append(x)
        elif x.op is Op.LOAD or x.op is Op.ADDRESS:
            self._readers[self._region(x.payload[0])].append(x)
        elif x.op is Op.BRANCH:  # whose rare side is not remembered
            for source in x.sources:
                self._readers[self._region(source)].append(x)
        for arg in x.args:
            if arg.sources:
                self._readers[arg].append(x)
        return name

    def forget(self, source: Any) -> None:
        """Drops the remembered values that read `source`, after a write or before a loop's."""
        stale = self._readers.pop(self._region(source), [])
        for x in stale:
            self._known.pop(x, None)
            stale += self._readers.pop(x, ())

    def assign(self, target: Expr, value: str) -> None:
        type_ = type_of(target.dtype, target.lanes)
        self.lines.append(f"store {type_} {value}, ptr {self.slot(target.payload, type_)}")
        self.forget(target.payload)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A block that may not run, so that nothing after it can use its values."""
        start = len(self._remembered)
        yield
        for x in self._remembered[start:]:
            self._known.pop(x, None)
        del self._remembered[start:]

    def value(self, root: Expr, lanes: int | None = None) -> str:
        # The walk stops at a branch, which renders its operands only on the side that needs them.
        for x in walk([root], lambda x: x.op is Op.BRANCH or x in self._known):
            if x not in self._known:
                self.remember(x, self._spell(x))
        return self._widened(root, lanes or root.lanes)

    def _widened(self, x: Expr, lanes: int) -> str:
        name, element = self._known[x], type_of(x.dtype)
        if x.lanes == lanes:
            return name
        if x.op is Op.CONSTANT:
            return f"splat ({element} {name})"
        if (wide := Expr(Op.PACK, (x,) * lanes, x.dtype, lanes)) not in self._known:
            type_ = type_of(x.dtype, lanes)
            one = self.emit(f"insertelement {type_} poison, {element} {name}, i32 0")
            lowest = f"<{lanes} x i32> zeroinitializer"
            self.remember(wide, self.emit(f"shufflevector {type_} {one}, {type_} poison, {lowest}"))
        return self._known[wide]

    def _intrinsic(self, name: str, dtype: str, lanes: int, operands: Sequence[str]) -> str:
        name, type_ = f"llvm.{name}.{_suffix(dtype, lanes)}", type_of(dtype, lanes)
        return self.call(name, type_, *((type_, a) for a in operands))

    def _spell(self, x: Expr) -> str:
        type_ = type_of(x.dtype, x.lanes)
        match x.op:
            case Op.CONSTANT:
                return _literal(x)
            case Op.VARIABLE:
                return self.emit(f"load {type_}, ptr {self.slot(x.payload, type_)}")
            case Op.LOAD:
                stored = type_of(in_memory(x.dtype), x.lanes)
                place = self.accessed(x.payload[0], x.args[0], x.lanes)
                loaded = self.emit(f"load {stored}, ptr {place}, align 1")
                is_flag = x.dtype == "bool"
                return (
                    self.emit(f"icmp ne {stored} {loaded}, zeroinitializer") if is_flag else loaded
                )
            case Op.ADDRESS:
                return self.emit(f"ptrtoint ptr {self.address(x.payload[0], x.args[0])} to i64")
            case Op.BRANCH:
                return self._branch(x)
            case Op.ITERATE:
                return self._iterate(x)
            case Op.PACK:
                return self._pack(x)
            case Op.SHUFFLE:
                return self._shuffle(x)
            case Op.ANY:
                [mask] = x.args
                flags = f"{type_of('bool', mask.lanes)} {self._known[mask]}"
                word = self.emit(f"bitcast {flags} to i{mask.lanes}")
                return self.emit(f"icmp ne i{mask.lanes} {word}, 0")
            case Op.SELECT:
                flag, a, b = x.args[0], *(self._widened(arg, x.lanes) for arg in x.args[1:])
                test = f"{type_of('bool', flag.lanes)} {self._known[flag]}"
                return self.emit(f"select {test}, {type_} {a}, {type_} {b}")
        return self._operation(x, [self._widened(arg, x.lanes) for arg in x.args])

    def _operation(self, x: Expr, operands: list[str]) -> str:
        dtype, a, b = x.args[0].dtype, operands[0], operands[-1]
        type_, flags = type_of(dtype, x.lanes), type_of("bool", x.lanes)
        if x.op in _INSTRUCTIONS:
            assert x.op in COMPARISONS or dtype == x.dtype
            return self.emit(f"{_INSTRUCTIONS[x.op][_type_class(dtype)]} {type_} {a}, {b}")
        match x.op:
            case Op.CALL | Op.FOREIGN:
                arguments = ", ".join(f"{type_} {operand}" for operand in operands)
                return self.emit(f"call fastcc {type_} @{self.module.outlined(x)}({arguments})")
            case Op.CAST:
                return self._cast(a, dtype, x.dtype, x.lanes)
            case Op.BITCAST:
                return self.emit(f"bitcast {type_} {a} to {type_of(x.dtype, x.lanes)}")
            case Op.NOT:
                ones = "-1" if x.lanes == 1 else f"splat ({type_of(dtype)} -1)"
                return self.emit(f"xor {type_} {a}, {ones}")
            case Op.NEG:
                return self.emit(
                    f"fneg {type_} {a}" if x.is_float else f"sub {type_} zeroinitializer, {a}"
                )
            case Op.MAXIMUM | Op.MINIMUM:
                ordered = f"{b}, {a}" if x.op is Op.MAXIMUM else f"{a}, {b}"
                first = self.emit(f"{_INSTRUCTIONS[Op.LT][_type_class(dtype)]} {type_} {ordered}")
                if x.is_float:
                    is_nan = self.emit(f"fcmp uno {type_} {a}, {a}")
                    first = self.emit(f"or {flags} {first}, {is_nan}")
                return self.emit(f"select {flags} {first}, {type_} {a}, {type_} {b}")
            case Op.ABS if not x.is_float:
                negated = self.emit(f"sub {type_} zeroinitializer, {a}")
                return (
                    self._intrinsic("smax", dtype, x.lanes, [a, negated]) if dtype[0] == "i" else a
                )
        return self._intrinsic(_INTRINSICS[x.op], dtype, x.lanes, operands)

    def _cast(self, name: str, old: str, new: str, lanes: int) -> str:
        before, after = type_of(old, lanes), type_of(new, lanes)
        grows = _bits(new) > _bits(old)
        if before == after:
            return name
        if old[0] == "f" and new[0] != "f":
            # Through int64, as C compilers go. Out of range it is some number, but always one.
            wide = "uint64" if new == "uint64" else "int64"
            instruction = f"fpto{'u' if wide == 'uint64' else 's'}i"
            whole = self.emit(f"{instruction} {before} {name} to {type_of(wide, lanes)}")
            return self._cast(self.emit(f"freeze {type_of(wide, lanes)} {whole}"), wide, new, lanes)
        if new[0] == "f":
            instruction = ("fpext" if grows else "fptrunc", "sitofp", "uitofp")[_type_class(old)]
        else:
            instruction = ("sext" if old[0] == "i" else "zext") if grows else "trunc"
        return self.emit(f"{instruction} {before} {name} to {after}")

    def _branch(self, x: Expr) -> str:
        condition, rare, usual = x.args
        otherwise, flag = self.value(usual, x.lanes), self.value(condition)
        before, taken, after = self.label, self.fresh("rare"), self.fresh("after")
        self.lines.append(f"br i1 {flag}, label %{taken}, label %{after}, {RARELY}")
        self.start(taken)
        with self.scope():
            value, taken = self.value(rare, x.lanes), self.label
        self.lines.append(f"br label %{after}")
        self.start(after)
        type_ = type_of(x.dtype, x.lanes)
        return self.emit(f"phi {type_} [{value}, %{taken}], [{otherwise}, %{before}]")

    def _iterate(self, x: Expr) -> str:
        """One run of the loop gives all its results."""
        firsts, nexts = x.payload.iteration.in_lanes(x.args)
        states = {state.payload for state in nexts}
        before, inside, after = self.fresh("before"), self.fresh("step"), self.fresh("after")

        def is_invariant(part: Expr) -> bool:
            return part.sources.isdisjoint(states)

        def advance(values: Iterable[Expr], label: str) -> None:
            names = [self.value(y, state.lanes) for state, y in zip(nexts, values, strict=True)]
            for state, name in zip(nexts, names, strict=True):
                self.assign(state, name)
            goes_on = self.value(any_lane(next(iter(nexts))))
            self.lines.append(f"br i1 {goes_on}, label %{label}, label %{after}")
            for state in states:
                self.forget(state)

        advance(firsts.values(), before)
        with self.scope():
            self.start(before)
            for part in filter(is_invariant, walk(nexts.values(), is_invariant)):
                self.value(part)
            self.lines.append(f"br label %{inside}")
            self.start(inside)
            advance(table.inlined([*nexts.values()], is_invariant), inside)
        self.start(after)
        for final, state in zip(x.payload.iteration.results, nexts, strict=False):
            self.remember(final(*x.args), self.value(state))
        return self._known[x]

    def _pack(self, x: Expr) -> str:
        if len(set(x.args)) == 1:
            return self._widened(x.args[0], x.lanes)
        element, type_ = type_of(x.dtype), type_of(x.dtype, x.lanes)
        entries = [f"{element} {self._known[arg]}" for arg in x.args]
        if all(arg.op is Op.CONSTANT for arg in x.args):
            return f"<{', '.join(entries)}>"
        vector = "poison"
        for n, entry in enumerate(entries):
            vector = self.emit(f"insertelement {type_} {vector}, {entry}, i32 {n}")
        return vector

    def _shuffle(self, x: Expr) -> str:
        type_ = type_of(x.dtype, x.args[0].lanes)
        first, second = (*(self._known[arg] for arg in x.args), "poison")[:2]
        if x.lanes == 1:
            return self.emit(f"extractelement {type_} {first}, i32 {x.payload[0]}")
        numbers = f"<{x.lanes} x i32> <{', '.join(f'i32 {n}' for n in x.payload)}>"
        return self.emit(f"shufflevector {type_} {first}, {type_} {second}, {numbers}")

    def lane_by_lane(self, routine: str, operands: Sequence[str], lanes: int) -> str:
        # Cython's functions take a last flag, whether to skip Python's dispatch.
        flag = ["i32 0"] if routine.startswith("scipy.") else []
        self.module.declare(routine, "double", ["double"] * len(operands) + ["i32"] * len(flag))
        self.module.routines[routine] = len(operands)
        type_, result = type_of("float64", lanes), "poison"
        for n in range(lanes):
            scalars = [
                a if lanes == 1 else self.emit(f"extractelement {type_} {a}, i32 {n}")
                for a in operands
            ]
            arguments = ", ".join([*(f"double {a}" for a in scalars), *flag])
            value = self.emit(f"call double @{routine}({arguments})")
            result = (
                value
                if lanes == 1
                else self.emit(f"insertelement {type_} {result}, double {value}, i32 {n}")
            )
        return result
