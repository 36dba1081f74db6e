"""Moves data-specific values out of a translation, so that its machine code serves other data.

Long lengths, offsets, most scalars and the addresses of constant arrays move to the kernel's block.
"""

from collections.abc import Callable, Sequence
from math import inf, isfinite
from typing import Any

import numpy as np

from pytensor_fastpath import blocks
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import storage
from pytensor_fastpath.compiler.ir.expressions import Expr, Op, load
from pytensor_fastpath.compiler.ir.guards import Guards, Traced, hint
from pytensor_fastpath.compiler.ir.kernels import BLOCK
from pytensor_fastpath.compiler.ir.lengths import (
    COPIES,
    LONG,
    Length,
    Symbol,
    symbol,
    unrolled_axes,
)
from pytensor_fastpath.compiler.ir.tensors import Value, inverse, postorder
from pytensor_fastpath.compiler.ir.traversal import rebuilt, serialised, walk

# Contiguous copies of constants by their fingerprints, which the kernels of a graph share.
Held = dict[Any, np.ndarray[Any, Any]]


class Program:
    """`values` are numbered operands first, and their lengths are ints or symbols."""

    def __init__(
        self, roots: Sequence[Value], guards: Guards, held: Held, address_of: Callable[[Value], int]
    ) -> None:
        """`address_of` gives the program that an `Invoke` runs."""
        self.block: list[int] = []
        self.has_effects = False  # with a side effect, such as a draw, a call must not run twice
        self.calls_foreign_code = False  # a foreign node must not see speculated values
        self.bindings: dict[Expr, Expr] = {}  # what each symbol stands for
        self._held, self._address_of = held, address_of
        self._slots: dict[Any, int] = {}
        self._integers: dict[Any, Expr] = {}
        self._values: dict[Any, Value] = {}
        order = postorder(roots)
        self._columns: dict[Any, Value] = {}
        self._in_runs = _labels_in_runs(order)
        self._passed = _passed_to_calls(order)
        self._lengths = self._symbols([n for x in order for n in x.shape], guards)
        new: dict[Value, Value] = {}
        for x in order:
            new[x] = self._general(x, [new[arg] for arg in x.args])
        self.results = [new[x] for x in roots]
        self.values = list(self._values.values())
        self.guards = self._opened(list(guards.conditions))
        self.bindings = dict(
            zip(self.bindings, self._opened([*self.bindings.values()]), strict=True)
        )

    def _opened(self, roots: Sequence[Expr]) -> list[Expr]:
        """The expressions with large constants moved to the block, as those may be lengths."""
        new: dict[Expr, Expr] = {}
        for x in walk(roots, lambda x: x.op is Op.LOAD):
            if x.op is Op.CONSTANT and abs(x.value) >= LONG:
                new[x] = load(BLOCK, self._slot("guard", x.value))
            else:
                new[x] = x if x.op is Op.LOAD else rebuilt(x, [new[arg] for arg in x.args])
        return [new[x] for x in roots]

    @property
    def key(self) -> str:
        numbers = {x: n for n, x in enumerate(self.values)}

        def named(n: Length) -> Any:
            return (n.payload.number,) if isinstance(n, Expr) else n

        steps = [
            (
                x.op.with_lengths(named),
                [numbers[a] for a in x.args],
                [*map(named, x.shape)],
                x.dtype,
            )
            for x in self.values
        ]
        bindings = serialised([*self.bindings, *self.bindings.values(), *self.guards])
        return repr(
            (
                steps,
                [numbers[x] for x in self.results],
                len(self.bindings),
                bindings,
                self.has_effects,
                self.calls_foreign_code,
            )
        )

    def _slot(self, role: str, word: int) -> int:
        if (role, word) not in self._slots:
            self._slots[role, word] = len(self.block)
            self.block.append(word)
        return self._slots[role, word]

    def _bound(self, role: str, n: Length, *described: Any) -> Expr:
        meaning = n.expr if isinstance(n, Traced) else load(BLOCK, self._slot(role, n))
        self.bindings[new := symbol(Symbol(len(self.bindings), *described))] = meaning
        return new

    def _symbols(self, lengths: Sequence[Length], guards: Guards) -> dict[Length, Length]:
        """Lengths that are equal in this call share a symbol. The dict's `==` adds their guard."""
        distinct = dict.fromkeys(sorted(lengths, key=lambda n: isinstance(n, Traced)))
        symbols: dict[Length, Length] = {n: n for n in distinct if isinstance(n, int) and n < LONG}
        ranks = sorted(hint(n) for n in distinct if n not in symbols)
        for n in (n for n in distinct if n not in symbols):
            least, end, typical = guards.range_of(n)
            assert n >= least and (end == inf or n < end)  # these comparisons add the guards
            # The length of a constant is the same in every call that passes the guards.
            has_runs = isinstance(n, int) and any(n in x.data.shape for x in self._in_runs)
            typical += ranks.index(hint(n))
            symbols[n] = self._bound(
                "length", n, least, end - 1, typical, storage.RUN if has_runs else 1
            )
        return symbols

    def _integer(self, n: Length) -> Length:
        if not isinstance(n, Traced) and abs(n) < LONG:
            return n
        if (key := n.expr if isinstance(n, Traced) else n) not in self._integers:
            self._integers[key] = self._bound("integer", n)
        return self._integers[key]

    def _add(
        self, op: o.Operation, args: Sequence[Value], shape: Sequence[Length], dtype: str
    ) -> Value:
        value = Value(op.with_lengths(self._integer), args, [*map(self._lengths.get, shape)], dtype)
        key = value if op.is_unique else (value.op, *args, value.shape, dtype)
        return self._values.setdefault(key, value)

    def _general(self, x: Value, args: Sequence[Value]) -> Value:
        match op := x.op:
            case o.ArrayInMemory(data):
                return self._in_memory(*self._hold(data, x.dtype, []), x.dtype)
            case o.KnownArray(data):
                held = self._constant(data, may_narrow=x not in self._passed)
                if x in self._in_runs:
                    return self._add(o.InRuns(storage.RUN), [held], x.shape, x.dtype)
                return held
            case o.Invoke():
                op = o.Invoke(self._slot("address", self._address_of(x)))
        return self._add(op, args, x.shape, x.dtype)

    def _constant(self, data: Any, may_narrow: bool) -> Value:
        dtype, bits = data.dtype.name, data.view(f"u{data.itemsize}")
        if not data.size or bits.min() == bits.max():
            return self._scalar(data.flat[0] if data.size else data.dtype.type(0), data.shape)
        fits_int32 = dtype == "int64" and data.min() >= -(2**31) and data.max() < 2**31
        if fits_int32 and (steps := _steps(data)):
            return self._add(o.Ramp(int(data.flat[0]), steps), (), data.shape, dtype)
        rows, thin = max(data.shape), unrolled_axes(data.shape, COPIES)
        is_long = rows >= storage.LEAST_NARROWED
        if is_long and may_narrow and rows == data.size:
            column = self._column(data.reshape(rows), dtype)
            return column if data.ndim == 1 else self._add(o.Reshape(), [column], data.shape, dtype)
        held = self._hold(data, "int32" if fits_int32 else dtype, thin)
        whole = self._in_memory(*held, dtype)
        if is_long and len(thin) == 1 and rows * data.shape[thin[0]] == data.size:
            columns = [self._column(x, dtype) for x in held[0].reshape(-1, rows)]
            op = o.InColumns(thin[0], data.shape.index(rows))
            return self._add(op, [whole, *columns], data.shape, dtype)
        return whole

    def _column(self, data: Any, dtype: str) -> Value:
        """A long vector in its fewest bytes. Equal columns of several matrices are read once."""
        key = data.ctypes.data, data.shape, data.strides, data.dtype, dtype
        if key not in self._columns:
            held = self._hold(data, storage.narrowest(data), [])
            self._columns[key] = self._in_memory(*held, dtype)
        return self._columns[key]

    def _scalar(self, scalar: Any, shape: Sequence[int]) -> Value:
        """Only the numbers that simplify a formula go into the code."""
        number, dtype = scalar.item(), scalar.dtype.name
        if isinstance(number, float) and isfinite(number) and abs(number) not in (0, 1):
            word = int(np.float64(number).view("int64"))
        elif isinstance(number, int) and abs(number) >= LONG:
            word = int(scalar.astype("int64"))
        else:
            return self._add(o.Literal(repr(number)), (), shape, dtype)
        return self._add(o.BlockScalar(self._slot("scalar", word)), (), shape, dtype)

    def _hold(self, data: Any, dtype: str, outermost: Sequence[int]) -> tuple[Any, list[int]]:
        """A contiguous copy, and the order of its axes.

        Vectors run along the longest axis of a thin matrix, and else along the memory.
        """
        order = sorted(range(data.ndim), key=lambda n: (n not in outermost, -abs(data.strides[n])))
        key = blocks.fingerprint(data.transpose(order), dtype)
        flipped = data.transpose(order[::-1])  # a matrix and its transpose are held once
        may_be_held = key not in self._held and any(k[0] == flipped.shape for k in self._held)
        if data.ndim == 2 and not outermost and may_be_held:
            other = blocks.fingerprint(flipped, dtype)
            order, key = (order[::-1], other) if other in self._held else (order, key)
        if key not in self._held:
            self._held[key] = np.ascontiguousarray(data.transpose(order), dtype)
        return self._held[key], order

    def _in_memory(self, array: Any, order: list[int], dtype: str) -> Value:
        """The constant of this dtype that a held array stands for."""
        slot = self._slot("address", array.ctypes.data)
        x = self._add(o.BlockArray(slot), (), array.shape, array.dtype.name)
        shape = [array.shape[n] for n in inverse(order)]
        if order != sorted(order):
            x = self._add(o.Transpose(tuple(inverse(order))), [x], shape, x.dtype)
        return x if x.dtype == dtype else self._add(o.Widen(), [x], shape, dtype)


def _labels_in_runs(values: Sequence[Value]) -> set[Value]:
    """The constant indices that consist of runs of equal entries."""
    indices = [i for x in values if isinstance(x.op, o.Take) for i in x.args[1:]]
    indices += [i for x in values if isinstance(x.op, o.Scatter) for i in x.args[2:]]
    sources = dict.fromkeys(map(o.viewed, indices))
    return {x for x in sources if x.data is not None and storage.is_in_runs(x.data)}


def _passed_to_calls(values: Sequence[Value]) -> set[Value]:
    """The arrays that a call reads where they lie, and so in their own dtype."""
    views = o.Transpose | o.Reshape | o.Broadcast | o.Slice | o.InLoop | o.LoopRow
    calls = (x for x in values if isinstance(x.op, o.Invoke))
    return {o.viewed(x, views) for call in calls for x in call.args}


def _steps(data: Any) -> tuple[int, ...] | None:
    """The step between neighbouring integers along each axis, or None unless it is constant."""
    steps = []
    for axis in range(data.ndim):
        lines = np.moveaxis(data, axis, 0)
        steps.append(step := int(lines[1].flat[0] - lines[0].flat[0]) if len(lines) > 1 else 0)
        parts = blocks.row_blocks(len(lines) - 1, lines[0].size)
        if not all((lines[1:][rows] - lines[rows] == step).all() for rows in parts):
            return None
    return tuple(steps)
