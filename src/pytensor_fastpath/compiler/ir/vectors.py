"""Builds vectors from scalars and from each other, and takes them apart."""

from collections.abc import Iterable, Sequence

from pytensor_fastpath.compiler.ir.expressions import INDEX, Expr, Op, apply, constant


def pack(scalars: Sequence[Expr]) -> Expr:
    if len(scalars) == 1:
        return scalars[0]
    return Expr(Op.PACK, tuple(scalars), scalars[0].dtype, len(scalars))


def splat(x: Expr, lanes: int) -> Expr:
    return x if x.lanes == lanes else pack([x] * lanes)


def lane_numbers(lanes: int, dtype: str = INDEX) -> Expr:
    return pack([constant(n, dtype) for n in range(lanes)])


def shuffle(vectors: Sequence[Expr], numbers: Iterable[int]) -> Expr:
    numbers = tuple(numbers)
    return Expr(Op.SHUFFLE, tuple(vectors), vectors[0].dtype, len(numbers), numbers)


def lane(x: Expr, number: int) -> Expr:
    if x.op is Op.PACK:
        return x.args[number]
    return x if x.lanes == 1 else shuffle([x], [number])


def across_lanes(op: Op, x: Expr) -> Expr:
    while (half := x.lanes // 2) > 0:
        x = apply(op, shuffle([x], range(half)), shuffle([x], range(half, 2 * half)))
    return x
