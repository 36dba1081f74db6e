"""Translates kernels that are written in a subset of Python (docs/internals/compiler.md).

The translation runs the function on expressions. It inlines every call, and takes only the live
side of a branch whose condition it knows.
"""

import ast
import builtins
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    INDEX,
    TRUE,
    Buffer,
    Expr,
    constant,
    select,
    variable,
)
from pytensor_fastpath.compiler.ir.kernels import Kernel, Signature, argument
from pytensor_fastpath.compiler.ir.statements import (
    Block,
    Builder,
    Error,
    Exit,
    For,
    If,
    Leave,
    Routine,
    Statement,
)
from pytensor_fastpath.compiler.ir.strided import StridedArray
from pytensor_fastpath.compiler.schedule.lanes import vector_loop
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.subset import language
from pytensor_fastpath.compiler.subset.operands import (
    binary,
    converted,
    indexed,
    merged,
    promoted,
    truth,
)

_MOST_UNROLLED = 8


def traced_kernel(
    function: Callable[..., Any], params: Mapping[str, Any], signature: Signature, machine: Machine
) -> Kernel:
    arguments = [argument(f"x{n}", *type_, True) for n, type_ in enumerate(signature.arguments)]
    arrays = [StridedArray(x.buffer, constant(0), x.lengths, x.strides or ()) for x in arguments]
    tracer = Tracer(params, machine, signature)
    tracer.call(function, arrays)
    return Kernel(arguments, (), tracer.code.body, is_handwritten=True)


def traced_routine(function: Callable[..., Any], machine: Machine) -> Routine:
    """A C function whose parameters and result are 64-bit words."""
    parameters = [variable(name) for name in inspect.signature(function).parameters]
    tracer = Tracer({}, machine, Signature((), ()))
    tracer.code.add(Exit(converted(tracer.call(function, parameters), INDEX)))
    return Routine(parameters, tracer.code.body, is_handwritten=True)


@cache
def _definitions(module: ModuleType) -> dict[str, ast.FunctionDef]:
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    return {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}


@cache
def _assigned_names(statement: ast.stmt) -> set[str]:
    targets = (
        node.targets[0] if isinstance(node, ast.Assign) else node.target
        for node in ast.walk(statement)
        if isinstance(node, ast.Assign | ast.AugAssign)
    )
    return {target.id for target in targets if isinstance(target, ast.Name)}


def _is_assigned(name: str, statements: Sequence[ast.stmt]) -> bool:
    return any(name in _assigned_names(statement) for statement in statements)


@dataclass
class _Frame:
    function: FunctionType
    names: ChainMap[str, Any]  # the innermost block's first
    block: Block
    returns: list[tuple[Any, list[Statement]]] = field(default_factory=list)
    loops: list[tuple[Block, Block]] = field(default_factory=list)  # for `break` and `continue`


class Tracer:
    def __init__(self, params: Mapping[str, Any], machine: Machine, signature: Signature) -> None:
        self.params, self.machine, self.signature = params, machine, signature
        self.code = Builder()
        self._frames: list[_Frame] = []
        self._mutable: set[Any] = set()  # the payloads of the variables that are assigned again
        self._is_in_lanes = False

    def call(self, function: Any, arguments: Sequence[Any]) -> Any:
        if (primitive := language.PRIMITIVES.get(function)) is not None:
            return primitive(self, *arguments)
        if isinstance(function, np.dtype) or function in np.sctypeDict.values():
            return converted(*arguments, np.dtype(function).name)  # type: ignore[call-arg]
        if not isinstance(function, FunctionType):
            return function(*arguments)
        body = _definitions(inspect.getmodule(function))[function.__name__].body
        bound = inspect.signature(function).bind(*arguments)
        bound.apply_defaults()
        with self.code.block() as block:
            self._frames.append(frame := _Frame(function, ChainMap(), block))
            for name, value in bound.arguments.items():
                self._bind(name, value, body)
            self._statements(body)
            self._frames.pop()
        return merged(*zip(*frame.returns, strict=True)) if frame.returns else None

    def _frozen(self, x: Any) -> Any:
        """The value as it is now, whatever is stored or assigned later."""
        if isinstance(x, tuple):
            return tuple(map(self._frozen, x))
        if isinstance(x, StridedArray):
            shape = self._frozen(x.shape)
            if x.is_contiguous is TRUE:
                return StridedArray(x.buffer, self._frozen(x.offset), x.shape, x.strides).reshape(
                    shape
                )
            return StridedArray(x.buffer, self._frozen(x.offset), shape, self._frozen(x.strides))
        sources = x.sources if isinstance(x, Expr) else ()
        may_change = any(isinstance(s, Buffer) or s in self._mutable for s in sources)
        return self.code.variable("value", x) if may_change else x

    def _bind(self, name: str, value: Any, later: Sequence[ast.stmt]) -> None:
        names = self._frames[-1].names
        if isinstance(old := names.get(name), Expr) and old.payload in self._mutable:
            self.code.assign(old, converted(value, old.dtype))
        elif isinstance(value, Expr | int | float) and _is_assigned(name, later):
            names[name] = self.code.variable(name, promoted([value])[0])
            self._mutable.add(names[name].payload)
        elif name in names.parents:
            raise NotImplementedError(f"an inner block can assign to {name} only if it is a number")
        else:
            names[name] = self._frozen(value)

    @contextmanager
    def _inner_block(self) -> Iterator[_Frame]:
        frame = self._frames[-1]
        frame.names = frame.names.new_child()
        yield frame
        frame.names = frame.names.parents

    def _statements(self, body: Sequence[ast.stmt]) -> None:
        """Translates statements, up to the first that leaves the block."""
        todo = list(body)
        while todo:
            node = todo.pop(0)
            if isinstance(node, ast.If):
                if (condition := truth(self._value(node.test))).value is not None:
                    todo[:0] = node.body if condition.value else node.orelse
                    continue
                for side, opening in (
                    (node.body, self.code.when(condition)),
                    (node.orelse, self.code.otherwise()),
                ):
                    with opening, self._inner_block():
                        self._statements(side)
            elif isinstance(node, ast.Return | ast.Raise | ast.Break | ast.Continue):
                return self._jump(node)
            else:
                self._statement(node, todo)

    def _jump(self, node: ast.stmt) -> None:
        frame = self._frames[-1]
        match node:
            case ast.Return(value):
                result, handing_on = value and self._frozen(self._value(value)), Block()
                if len(frame.names.maps) > 1 or frame.returns:
                    self.code.add(handing_on, Leave(frame.block))
                frame.returns.append((result, handing_on.body))
            case ast.Raise(ast.Call(error, [message])):
                self.code.add(Exit(Error(self._value(error), self._value(message))))
            case _:
                whole, step = frame.loops[-1]
                self.code.add(Leave(step if isinstance(node, ast.Continue) else whole))

    def _statement(self, node: ast.stmt, later: Sequence[ast.stmt]) -> None:
        match node:
            case ast.Assign([target], value):
                self._assign(target, self._value(value), later)
            case ast.AugAssign(target, op, value):
                term = self._value(value)
                self._assign(target, binary(op, self._value(target), term), later)
            case ast.For(ast.Name(name), ast.Call(ast.Name(over), bounds), body, []):
                with self.code.block() as whole:
                    self._for(name, over != "range", list(map(self._value, bounds)), body, whole)
            case ast.While(test, body, []):
                with self.code.block() as whole, self.code.repeat_while(TRUE):
                    with self.code.when(~truth(self._value(test))):
                        self.code.add(Leave(whole))
                    self._step(body, whole, {})
            case ast.Expr(value):
                self._value(value)
            case _:
                raise NotImplementedError(f"not in the kernel language: {ast.unparse(node)}")

    def _assign(self, target: ast.expr, value: Any, later: Sequence[ast.stmt]) -> None:
        match target:
            case ast.Name(name):
                self._bind(name, value, later)
            case ast.Tuple(parts):
                for part, item in zip(parts, self._frozen(value), strict=True):
                    self._assign(part, item, later)
            case ast.Subscript(array, index):
                entry = indexed(self._value(array), self._value(index))
                self.code.store(entry.buffer, entry.offset, value)

    def _step(self, body: Sequence[ast.stmt], whole: Block, names: dict[str, Any]) -> None:
        with self.code.block() as step, self._inner_block() as frame:
            frame.names.update(names)
            frame.loops.append((whole, step))
            self._statements(body)
            frame.loops.pop()

    def _for(
        self, name: str, is_simd: bool, bounds: list[Any], body: Sequence[ast.stmt], whole: Block
    ) -> None:
        padded = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1]
        start, stop, step = (self._frozen(converted(x, INDEX)) for x in padded[:3])
        if None not in (known := [start.value, stop.value, step.value]):
            most = 1 if is_simd else _MOST_UNROLLED
            if len(steps := range(*known)) <= most or self._is_in_lanes:
                for number in steps:
                    self._step(body, whole, {name: number})
                return
        index = value = variable(name)
        if step.value is not None and step.value < 0:  # the IR's loops count upwards
            start, stop, step, value = -start, -stop, -step, -index
        was_in_lanes, self._is_in_lanes = self._is_in_lanes, is_simd
        with self.code.into([]) as steps_body:
            self._step(body, whole, {name: value})
        self._is_in_lanes, loop = was_in_lanes, For(index, start, stop, step, steps_body)
        if is_simd:
            vector_loop(self.code, loop, self.machine)
        else:
            self.code.add(loop)

    def _value(self, node: ast.expr | None) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name):
                frame = self._frames[-1]
                return ChainMap(frame.names, frame.function.__globals__, vars(builtins))[name]
            case ast.Tuple(items):
                return tuple(map(self._value, items))
            case ast.Slice(lower, upper, step):
                return slice(*map(self._value, (lower, upper, step)))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return binary(op, self._value(left), self._value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return ~truth(self._value(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand)
            case ast.BoolOp(op, [first, *rest]):
                others = rest[0] if len(rest) == 1 else ast.BoolOp(op, rest)
                decided = ast.Constant(isinstance(op, ast.Or))
                return self._either(
                    first, *((decided, others) if decided.value else (others, decided))
                )
            case ast.IfExp(test, body, otherwise):
                return self._either(test, body, otherwise)
            case ast.Attribute(owner, name):
                base = self._value(owner)
                is_params = isinstance(base, type) and issubclass(base, language.KernelParams)
                return self.params[name] if is_params else getattr(base, name)
            case ast.Subscript(array, index):
                base, place = self._value(array), self._value(index)
                if not isinstance(base, StridedArray):
                    return base[place]
                return part if (part := indexed(base, place)).ndim else part.item()
            case ast.Call(function, arguments, []):
                return self.call(self._value(function), list(map(self._value, arguments)))
        raise NotImplementedError(f"not in the kernel language: {ast.unparse(node)}")

    def _either(self, test: ast.expr, *sides: ast.expr) -> Any:
        """Outside a vector loop, memory is read only on the side that is taken."""
        if (condition := truth(self._value(test))).value is not None:
            return self._value(sides[0] if condition.value else sides[1])
        values, branches = [], list[list[Statement]]()
        for side in sides:
            with self.code.into([]) as branch:
                values.append(self._value(side))
            branches.append(branch)
        are_numbers = all(isinstance(x, Expr | int | float) for x in values)
        sources = (s for x in values for s in getattr(x, "sources", ()))
        is_pure = not any(branches) and not any(isinstance(s, Buffer) for s in sources)
        if are_numbers and (is_pure or self._is_in_lanes):
            self.code.add(*branches[0], *branches[1])
            a, b = promoted(values)
            return select(condition, a, b)
        result = merged(values, branches)
        self.code.add(If(condition, *branches))
        return result
