"""Lengths as a schedule sees them: numbers, or expressions of symbols whose ranges are known."""

import operator
from collections.abc import Callable, Iterable
from math import inf, prod
from typing import Any, NamedTuple

from pytensor_fastpath.compiler.ir.expressions import INDEX, Expr, Op
from pytensor_fastpath.compiler.ir.traversal import walk

# An int, or an expression that never falls when one of its symbols grows.
Length = Any
Shape = tuple[Length, ...]

# An axis of at least this many entries is long. No kernel is compiled for its exact length.
LONG = 48
# Beside a long axis, one of at most SHORT entries is spelled out entry by entry, in at most COPIES
# copies of the formula. A row's softmax then stays in registers.
SHORT, COPIES = 12, 32


class Symbol(NamedTuple):
    """A number that only the running kernel knows."""

    number: int
    least: float = -inf
    most: float = inf
    typical: int = 0  # for comparing the costs of schedules
    divisor: int = 1  # it is a multiple of this


def symbol(described: Symbol) -> Expr:
    return Expr(Op.VARIABLE, (), INDEX, 1, described)


_BOUNDS: dict[Op, Callable[[Any, Any], Any]] = {
    **{Op.ADD: operator.add, Op.MUL: operator.mul, Op.MAXIMUM: max, Op.MINIMUM: min},
    Op.DIV: lambda a, b: a if a == inf else a // b,
}


def _bound(n: Length, field: str) -> Any:
    if not isinstance(n, Expr):
        return n
    if n.op is Op.VARIABLE:
        return getattr(n.payload, field)
    bounds: dict[Expr, Any] = {}
    for x in walk([n]):
        if x.args:
            bounds[x] = _BOUNDS[x.op](*map(bounds.__getitem__, x.args))
        else:
            bounds[x] = x.value if x.op is Op.CONSTANT else getattr(x.payload, field)
    return bounds[n]


def least(n: Length) -> Any:
    return _bound(n, "least")


def most(n: Length) -> Any:
    return _bound(n, "most")


def typical(n: Length) -> int:
    return _bound(n, "typical")


def is_multiple(n: Length, unit: int) -> bool:
    """Whether the length is known to be a multiple of the unit."""
    if not isinstance(n, Expr):
        return n % unit == 0
    return n.op is Op.VARIABLE and getattr(n.payload, "divisor", 1) % unit == 0


def plain(n: Length) -> Length:
    """An int in place of a constant expression."""
    return n.value if isinstance(n, Expr) and n.op is Op.CONSTANT else n


def size_of(shape: Iterable[Length]) -> Length:
    return plain(prod(shape))


def unrolled_axes(shape: Shape, longest: int = SHORT) -> list[int]:
    axes: list[int] = []
    if any(least(n) >= LONG for n in shape):
        short = (n for n, length in enumerate(shape) if isinstance(length, int))
        for n in sorted(short, key=shape.__getitem__):
            if 1 < shape[n] <= longest and shape[n] * prod(shape[k] for k in axes) <= COPIES:
                axes.append(n)
    return axes


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The broadcast of shapes that are known to be compatible."""
    return tuple(next((n for n in lengths if n != 1), 1) for lengths in zip(*shapes, strict=True))
