"""A kernel as text, for people."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from pytensor_fastpath.compiler.ir import statements as st
from pytensor_fastpath.compiler.ir.expressions import Axis, Buffer, Expr, Op
from pytensor_fastpath.compiler.ir.kernels import Kernel
from pytensor_fastpath.compiler.ir.lengths import Symbol
from pytensor_fastpath.compiler.ir.traversal import walk

_INFIX = {
    **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.REMAINDER: "%"},
    **{Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NEQ: "!="},
    **{Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHIFT_LEFT: "<<", Op.SHIFT_RIGHT: ">>"},
}
_LONGEST = 60  # characters of an expression that has no name


def show(kernel: Kernel) -> str:
    printer = _Printer(kernel)
    arguments, results = (
        ", ".join(
            f"{printer.name(x.buffer)}: {x.buffer.dtype}[{printer.list(x.lengths)}]" for x in arrays
        )
        for arrays in (kernel.arguments, kernel.results)
    )
    return "\n".join(
        [f"kernel({arguments}) -> ({results})", *printer.block([*kernel.prologue, *kernel.body])]
    )


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        roots = [x for statement in st.nested(kernel.body) for x in st.expressions_of(statement)]
        self.uses = Counter([*roots, *(arg for x in walk(roots) for arg in x.args)])
        self.names: dict[Any, str] = {}
        self.taken: Counter[str] = Counter()
        self.texts: dict[Expr, str] = {}
        self.definitions: list[str] = []

    def name(self, key: Any, stem: str | None = None) -> str:
        if key not in self.names:
            if stem is None:
                stems = {Axis: "i", Symbol: "n"}
                stem = stems.get(type(key)) or (key.name if isinstance(key, Buffer) else key.text)
            self.names[key] = f"{stem}_{self.taken[stem]}" if self.taken[stem] else stem
            self.taken[stem] += 1
        return self.names[key]

    def list(self, values: Iterable[Expr]) -> str:
        return ", ".join(map(self.text, values))

    def entry(self, buffer: Buffer, offset: Expr, lanes: int) -> str:
        return f"{self.name(buffer)}[{self.text(offset)}{f' :+{lanes}' if lanes > 1 else ''}]"

    def text(self, root: Expr, is_named: bool = False) -> str:
        for x in walk([root], self.texts.__contains__):
            if x not in self.texts:
                text = self.texts[x] = self._spell(x)
                if x.args and (
                    self.uses[x] > 1 or len(text) > _LONGEST or (is_named and x is root)
                ):
                    self.texts[x] = self.name(x, "v")
                    self.definitions.append(f"{self.texts[x]} = {text}")
        return self.texts[root]

    def _spell(self, x: Expr) -> str:
        if not x.args:
            return repr(x.value) if x.op is Op.CONSTANT else self.name(x.payload)
        if x.op is Op.LOAD:
            return self.entry(x.payload[0], x.args[0], x.lanes)
        if x.op is Op.ADDRESS:
            return f"&{self.entry(x.payload[0], x.args[0], 1)}"
        if x.op in _INFIX:
            texts = map(self.text, x.args)
            return f" {_INFIX[x.op]} ".join(
                f"({t})" if " " in t and t[-1] != "]" else t for t in texts
            )
        lanes = str(list(x.payload)) if x.op is Op.SHUFFLE else ""
        return f"{x.payload if isinstance(x.payload, str) else x.op}({self.list(x.args)}){lanes}"

    def block(self, body: Iterable[st.Statement]) -> Iterator[str]:
        outer = dict(self.texts)
        for statement in body:
            line = self._line(statement)
            lines, self.definitions = self.definitions + ([line] if line else []), []
            written = {source for s in st.nested([statement]) for source in st.written_by(s)}
            self.texts = {x: t for x, t in self.texts.items() if x.sources.isdisjoint(written)}
            outer = {x: t for x, t in outer.items() if x.sources.isdisjoint(written)}
            lines += self.block(getattr(statement, "body", ()))
            if otherwise := getattr(statement, "otherwise", ()):
                lines += ["else:", *self.block(otherwise)]
            yield from (f"  {line}" for line in lines)
        self.texts = outer

    def _line(self, statement: st.Statement) -> str:
        match statement:
            case st.Let(value):
                self.text(value, is_named=True)
                return ""
            case st.Assign(target, value):
                return f"{self.text(target)} = {self.text(value)}"
            case st.Store(buffer, offset, value):
                return f"{self.entry(buffer, offset, value.lanes)} = {self.text(value)}"
            case st.For(index, start, stop, step):
                return f"for {self.text(index)} in range({self.list([start, stop, step])}):"
            case st.Parallel(index, stop):
                return f"for {self.text(index)} in range({self.text(stop)}), in parallel:"
            case st.If(condition) | st.While(condition):
                return f"{type(statement).__name__.lower()} {self.text(condition)}:"
            case st.Allocate(buffer, size, is_zeroed):
                how = "zeros" if is_zeroed else "empty"
                return f"{self.name(buffer)} = {how}({self.text(size)}, {buffer.dtype})"
            case st.Free(buffer):
                return f"del {self.name(buffer)}"
            case st.Point(buffer, place):
                return f"{self.name(buffer)} = memory_at({self.text(place)})"
            case st.Call(routine, arguments, result):
                name = routine if isinstance(routine, str) else self.text(routine)
                left = "" if result is None else f"{self.text(result)} = "
                return f"{left}{name}({self.list(arguments)})"
            case st.Block():
                return f"{self.name(statement, 'block')}:"
            case st.Leave(block):
                return f"leave {self.name(block)}"
            case st.Exit(st.Error() as error):
                return f"raise {error.kind.__name__}({error.message!r})"
            case st.Exit(st.Status() as status):
                return f"return {status.name}"
            case st.Prefetch(address, ahead):
                return f"prefetch({self.text(address)} + {ahead})"
            case st.Exit(Expr() as value):
                return f"return {self.text(value)}"
        return "release_gil()" if isinstance(statement, st.ReleaseGil) else "check_signals()"
