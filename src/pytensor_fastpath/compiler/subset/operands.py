"""What the operators of the Python subset mean, on numbers, expressions and arrays."""

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    INDEX,
    Buffer,
    Expr,
    as_expr,
    cast,
    differs,
    equal,
    select,
    variable,
)
from pytensor_fastpath.compiler.ir.statements import Assign, Point, Statement
from pytensor_fastpath.compiler.ir.strided import StridedArray, dense_strides

_ARITHMETIC: dict[Any, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Pow: operator.pow},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
}
_OTHERS: dict[Any, Any] = {
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{
        ast.Eq: operator.eq,
        ast.NotEq: operator.ne,
        ast.Is: operator.is_,
        ast.IsNot: operator.is_not,
    },
    ast.In: lambda a, b: a in b,
}


def _fits(number: Any, dtype: str) -> bool:
    if dtype == "bool" or isinstance(number, float):
        return dtype[0] == "f" or isinstance(number, bool)
    return dtype[0] == "f" or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def converted(x: Any, dtype: str) -> Expr:
    return cast(as_expr(x, dtype), dtype)


def promoted(operands: Sequence[Any], is_arithmetic: bool = False) -> list[Expr]:
    """The operands in one dtype. Integer arithmetic has 64 bits, and a literal adapts if it can."""
    numbers = [x for x in operands if not isinstance(x, Expr)]
    dtypes = {x.dtype for x in operands if isinstance(x, Expr)}
    dtype = min(dtypes or {np.result_type(*numbers).name})
    is_kept = len(dtypes) <= 1 and all(_fits(x, dtype) for x in numbers)
    if not is_kept or (is_arithmetic and dtype[0] != "f"):
        has_float = any(d[0] == "f" for d in dtypes) or any(type(x) is float for x in numbers)
        dtype = "float64" if has_float else "uint64" if "uint64" in dtypes else INDEX
    return [converted(x, dtype) for x in operands]


def binary(op: ast.AST, a: Any, b: Any) -> Any:
    function: Callable[..., Any] = (_ARITHMETIC | _OTHERS)[type(op)]
    if isinstance(op, ast.Is | ast.IsNot) or not (isinstance(a, Expr) or isinstance(b, Expr)):
        return function(a, b)
    function = {operator.eq: equal, operator.ne: differs}.get(function, function)
    return function(*promoted([a, b], type(op) in _ARITHMETIC))


def truth(x: Any) -> Expr:
    return converted(x if isinstance(x, Expr) else bool(x), "bool")


def indexed(x: StridedArray, index: Any) -> StridedArray:
    """`x[index]`, with no check or wrap-around. A slice has bounds, or else a step of 1 or -1."""
    offset, shape, strides = x.offset, [], []
    entries = index if isinstance(index, tuple) else (index,)
    for n, (length, stride) in enumerate(zip(x.shape, x.strides, strict=True)):
        entry = entries[n] if n < len(entries) else slice(None)
        if not isinstance(entry, slice):
            offset += converted(entry, INDEX) * stride
            continue
        start = converted(0 if entry.start is None else entry.start, INDEX)
        step = converted(1 if entry.step is None else entry.step, INDEX)
        offset += select(step < 0, length - 1, start) * stride
        shape.append((length if entry.stop is None else converted(entry.stop, INDEX)) - start)
        strides.append(stride * step)
    return StridedArray(x.buffer, offset, tuple(shape), tuple(strides))


def merged(values: Sequence[Any], branches: Sequence[list[Statement]]) -> Any:
    """The value of whichever branch has run. Appends to each branch an assignment of its value."""
    first = values[0]
    if all(x is first for x in values):
        return first
    if isinstance(first, tuple):
        return tuple(merged(parts, branches) for parts in zip(*values, strict=True))
    if isinstance(first, StridedArray):
        buffer, shape = (
            Buffer("merged", first.buffer.dtype),
            merged([x.shape for x in values], branches),
        )
        for x, branch in zip(values, branches, strict=True):
            branch.append(Point(buffer, x.address, x.buffer))
        array = StridedArray.dense(buffer, shape)
        if all(x.strides == dense_strides(x.shape) for x in values):
            return array
        return replace(array, strides=merged([x.strides for x in values], branches))
    scalars = promoted(values)
    target = variable("merged", scalars[0].dtype)
    for x, branch in zip(scalars, branches, strict=True):
        branch.append(Assign(target, x))
    return target
