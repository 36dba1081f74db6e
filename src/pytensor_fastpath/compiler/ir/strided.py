"""Arrays in memory, as NumPy describes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    TRUE,
    Buffer,
    Expr,
    Operand,
    address,
    as_expr,
    constant,
    equal,
    load,
)
from pytensor_fastpath.compiler.ir.statements import Builder, Point


def dense_strides(lengths: Sequence[Operand]) -> tuple[Expr, ...]:
    return tuple(as_expr(prod(lengths[n + 1 :])) for n in range(len(lengths)))


@dataclass(frozen=True)
class StridedArray:
    """The offset and the strides count entries."""

    buffer: Buffer
    offset: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    @classmethod
    def dense(cls, buffer: Buffer, shape: Sequence[Operand]) -> "StridedArray":
        lengths = tuple(map(as_expr, shape))
        return cls(buffer, constant(0), lengths, dense_strides(lengths))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.buffer.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Expr:
        return as_expr(prod(self.shape))

    @property
    def address(self) -> Expr:
        return address(self.buffer, self.offset)

    @property
    def T(self) -> "StridedArray":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def is_contiguous(self) -> Expr:
        holds = TRUE
        for n, step, dense in zip(self.shape, self.strides, dense_strides(self.shape), strict=True):
            holds &= TRUE if step is dense else equal(step, dense) | equal(n, 1)
        return holds | equal(self.size, 0)

    @property
    def description(self) -> list[Expr]:
        """As a program takes an argument: its address, its lengths, and its strides in bytes."""
        return [self.address, *self.shape, *(s * self.dtype.itemsize for s in self.strides)]

    def item(self) -> Expr:
        return load(self.buffer, self.offset)

    def reshape(self, shape: Operand | Sequence[Operand]) -> "StridedArray":
        if self.is_contiguous is not TRUE:
            raise TypeError("only an array that is known to be contiguous can be reshaped")
        lengths = shape if isinstance(shape, tuple | list) else [shape]
        return replace(self.dense(self.buffer, lengths), offset=self.offset)


def contiguous(code: Builder, x: StridedArray, buffer: Buffer | None = None) -> StridedArray:
    """The same entries in C order, copied only if they must be. `buffer` is pointed at them."""
    holds = x.is_contiguous
    if holds is TRUE and buffer is None:
        return x.reshape(x.shape)
    buffer = buffer or Buffer("contiguous", x.buffer.dtype)
    with code.when(holds):
        code.add(Point(buffer, x.address, x.buffer))
    with code.when(~holds):
        copy, words = code.allocate("copy", buffer.dtype, x.size), code.words(x.description)
        code.call("fastpath_copy", address(copy), address(words), x.ndim, x.dtype.itemsize)
        code.add(Point(buffer, address(copy), copy))
    return StridedArray.dense(buffer, x.shape)
