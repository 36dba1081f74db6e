"""A region as plain data, which compares, hashes and pickles without recursion."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pytensor_fastpath.compiler.ir.tensors import Value, inverse
from pytensor_fastpath.compiler.schedule.formula import COPIES, Shape, unrolled_axes


class Instruction(NamedTuple):
    """A `Value` whose operands are the numbers of earlier instructions."""

    name: str
    args: tuple[int, ...]
    shape: Shape
    dtype: str
    option: Any = None


Program = tuple[Instruction, ...]


class Leniency(NamedTuple):
    """A program with this raises for a "checked" index only if that can change a result.

    A flag says that an array may depend on a bad index. Flags follow the inputs and the results.
    """

    suspects: tuple[int, ...] = ()  # for each flag that comes in, the input that it speaks of
    deferred: tuple[int, ...] = ()  # the results that get a flag, for a later kernel to judge
    is_expected: bool = False  # every call has a bad index


class ConstantPool:
    """The constants of a graph's kernels. A matrix and its transpose are held once."""

    def __init__(self) -> None:
        self._held: dict[Any, Variable] = {}

    def hold(self, data: Any) -> tuple[Variable, list[int]]:
        """A contiguous constant, and which of the data's axes each of its own is."""
        # Vectors run along the longest axis of a thin matrix, and else along the memory.
        first = unrolled_axes(data.shape, COPIES)
        order = sorted(range(data.ndim), key=lambda n: (n not in first, -abs(data.strides[n])))
        if data.ndim == 2 and not first and self._key(data.transpose(order[::-1])) in self._held:
            order.reverse()
        key = self._key(arranged := np.ascontiguousarray(data.transpose(order)))
        if key not in self._held:
            self._held[key] = pt.TensorConstant(
                pt.TensorType(data.dtype.name, arranged.shape), arranged
            )
        return self._held[key], order

    @staticmethod
    def _key(data: Any) -> Any:
        return data.shape, data.dtype, sha256(np.ascontiguousarray(data)).digest()


def _steps(data: Any) -> tuple[int, ...] | None:
    """By how much whole numbers grow along each axis, if always by the same."""
    if data.dtype != "int64" or abs(data).max() >= 2**31:
        return None
    first = data.flat[0]
    steps = [
        int(data.take(1, n).flat[0] - first) if length > 1 else 0
        for n, length in enumerate(data.shape)
    ]
    grids = np.indices(data.shape, sparse=True)
    return (
        tuple(steps)
        if (data == first + sum(g * s for g, s in zip(grids, steps, strict=True))).all()
        else None
    )


class Encoder:
    """Numbers a region's values. `definition` says what a variable stands for, if anything."""

    def __init__(
        self, definition: Callable[[Variable], Value | None], constants: ConstantPool
    ) -> None:
        self.definition, self.constants = definition, constants
        self.inputs: list[Variable] = []
        self._instructions: dict[Any, tuple[int, Instruction]] = {}
        self._numbers: dict[Value, int] = {}

    @property
    def program(self) -> Program:
        return tuple(instruction for _, instruction in self._instructions.values())

    def numbers(self, roots: Sequence[Value]) -> tuple[int, ...]:
        stack = list(reversed(roots))
        while stack:
            x = stack[-1]
            meant = self.definition(x.option) if x.name == "variable" else None
            if missing := [
                arg for arg in ((meant,) if meant else x.args) if arg not in self._numbers
            ]:
                stack += reversed(missing)
            elif stack.pop() not in self._numbers:
                self._numbers[x] = self._numbers[meant] if meant else self._encode(x)
        return tuple(map(self._numbers.__getitem__, roots))

    def _add(
        self,
        name: str,
        args: Sequence[int],
        shape: Shape,
        dtype: str,
        option: Any = None,
        identity: Any = None,
    ) -> int:
        instruction = Instruction(name, tuple(args), shape, dtype, option)
        return self._instructions.setdefault(
            (instruction, identity), (len(self._instructions), instruction)
        )[0]

    def _input(self, x: Variable, shape: Shape) -> int:
        self.inputs += [x] * (x not in self.inputs)
        return self._add("input", (), shape, x.type.dtype, self.inputs.index(x))

    def _encode(self, x: Value) -> int:
        if x.name == "variable":
            return self._input(x.option, x.shape)
        if x.data is not None:
            return self._constant(x.data)
        identity = x if x.name in ("loop", "carry") else None  # equal ones go their own ways
        return self._add(
            x.name, [self._numbers[arg] for arg in x.args], x.shape, x.dtype, x.option, identity
        )

    def _constant(self, data: Any) -> int:
        dtype, bits = data.dtype.name, data.view(f"u{data.itemsize}")
        if (bits == bits.flat[0]).all():  # as text, NaN equals itself, and -0.0 differs from 0.0
            return self._add("constant", (), data.shape, dtype, repr(data.flat[0].item()))
        if steps := _steps(data):
            return self._add("ramp", (), data.shape, dtype, (int(data.flat[0]), steps))
        is_narrow = dtype == "int64" and data.min() >= -(2**31) and data.max() < 2**31
        held, order = self.constants.hold(data.astype("int32") if is_narrow else data)
        number = self._input(held, held.type.shape)
        if order != sorted(order):
            number = self._add("transpose", [number], data.shape, held.dtype, tuple(inverse(order)))
        return self._add("widen", [number], data.shape, dtype) if is_narrow else number
