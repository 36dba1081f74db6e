"""Walks, rebuilds and analyses expressions."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pytensor_fastpath.compiler.ir.expressions import (
    Expr,
    Op,
    any_lane,
    apply,
    branch,
    cast,
    constant,
    select,
    widest,
)


def rebuilt(x: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other operands, which may have other lanes."""
    if all(map(operator.is_, args, x.args)):
        return x
    match x.op:
        case Op.LOAD | Op.ADDRESS | Op.PACK | Op.SHUFFLE:
            return Expr(x.op, tuple(args), x.dtype, x.lanes, x.payload)
        case Op.CALL | Op.FOREIGN | Op.ITERATE | Op.BITCAST:
            return Expr(x.op, tuple(args), x.dtype, widest(args), x.payload)
        case Op.CAST:
            return cast(args[0], x.dtype)
        case Op.SELECT:
            return select(*args)  # type: ignore[arg-type]
        case Op.BRANCH:
            return branch(*args)
        case Op.ANY:
            return any_lane(*args)
    return apply(x.op, *args)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Every expression once, operands first, but not the operands of those where `stop` holds."""
    seen: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        x, is_ready = stack.pop()
        if x in seen:
            continue
        if is_ready or not x.args or stop(x):
            seen[x] = None
        else:
            stack.append((x, True))
            stack += [(arg, False) for arg in reversed(x.args)]
    return list(seen)


def substituted(roots: Sequence[Expr], replacements: dict[Expr, Expr]) -> list[Expr]:
    replaced = frozenset().union(*(x.sources for x in replacements))
    new = dict(replacements)
    for x in walk(roots, lambda x: x in replacements or x.sources.isdisjoint(replaced)):
        if x not in new:
            new[x] = rebuilt(x, [new.get(arg, arg) for arg in x.args])
    return [new[root] for root in roots]


def stride(offset: Expr, index: Expr) -> Expr | None:
    """How much the offset grows with each step of the index, or None if that varies."""
    if not offset.varies_with(index) or offset is index:
        return constant(int(offset is index))
    if offset.op not in (Op.ADD, Op.SUB, Op.NEG, Op.MUL):
        return None
    steps: list[Any] = [stride(arg, index) for arg in offset.args]
    if any(step is None for step in steps):
        return None
    if offset.op is not Op.MUL:
        return apply(offset.op, *steps)
    a, b = offset.args
    return None if a.varies_with(index) and b.varies_with(index) else steps[0] * b + steps[1] * a


def step_of(offset: Expr, index: Expr) -> int | None:
    """The stride, if it is a known number."""
    step = stride(offset, index)
    return None if step is None else step.value


def serialised(roots: Sequence[Expr]) -> str:
    """Text that tells these expressions from others whose variables and buffers are named alike."""
    numbers = {x: n for n, x in enumerate(walk(roots))}

    def payload(x: Expr) -> object:
        return x.payload[0].name if x.op in (Op.LOAD, Op.ADDRESS) else x.payload

    steps = [(x.op.value, [numbers[arg] for arg in x.args], x.dtype, payload(x)) for x in numbers]
    return repr((steps, [numbers[root] for root in roots]))
