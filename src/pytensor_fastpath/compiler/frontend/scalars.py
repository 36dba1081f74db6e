"""Stock's scalar Ops as array operations."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply
from pytensor.scalar import math as special

from pytensor_fastpath.compiler.ir.maths.table import FUNCTIONS
from pytensor_fastpath.compiler.ir.tensors import (
    Value,
    cast,
    compare,
    constant,
    elementwise,
    require_supported,
)

# By the name of stock's class, where the maths table or the IR has another.
_RENAMED = {
    **{f"Arc{name}": f"a{name.lower()}" for name in ("Sin", "Cos", "Tan", "Tan2")},
    **{f"Arc{name}": f"a{name.lower()}" for name in ("Sinh", "Cosh", "Tanh")},
    **{"GammaLn": "lgamma", "Gamma": "tgamma", "Psi": "digamma", "NdtriExp": "ndtri_exp"},
    **{"TrueDiv": "div", "RoundHalfToEven": "rint", "RoundHalfAwayFromZero": "round_away"},
}
_FOR_FLOATS = {*FUNCTIONS, "div", "sqrt", "floor", "ceil", "trunc", "rint"}
# On numbers and on booleans.
_ASSOCIATIVE = {
    ps.Add: ("add", "or"),
    ps.Mul: ("mul", "and"),
    ps.Maximum: ("maximum", "or"),
    ps.Minimum: ("minimum", "and"),
    ps.AND: ("and", "and"),
    ps.OR: ("or", "or"),
    ps.XOR: ("xor", "xor"),
}
_COMPARISONS = {ps.LT: "lt", ps.LE: "le", ps.EQ: "eq", ps.NEQ: "neq", ps.GT: "lt", ps.GE: "le"}


def associative(op: Any, dtype: str) -> str:
    require_supported(type(op) in _ASSOCIATIVE, f"it holds {type(op).__name__}")
    return _ASSOCIATIVE[type(op)][dtype == "bool"]


def _select(condition: Value, a: Any, b: Any) -> Value:
    return elementwise("select", cast(condition, "bool"), a, b)


def _clip(x: Value, low: Value, high: Value) -> Value:
    return _select(compare("lt", x, low), low, _select(compare("lt", high, x), high, x))


# With operands in the dtype of the result.
_ON_NUMBERS: dict[type, Callable[..., Value]] = {
    **{op: partial(elementwise, op.__name__.lower()) for op in (ps.Sub, ps.Neg, ps.Abs, ps.Sign)},
    ps.Sqr: lambda x: elementwise("mul", x, x),
    ps.Reciprocal: lambda x: elementwise("div", 1, x),
    ps.Clip: _clip,
}


def _division(op: Any, a: Value, b: Value) -> Value:
    """Stock raises on a whole number divided by zero."""
    is_float = a.dtype[0] == "f"
    is_safe = isinstance(op, ps.Mod) if is_float else b.data is not None and b.data.min() > 0
    require_supported(is_safe, "it divides whole numbers")
    return elementwise("remainder" if isinstance(op, ps.Mod) else "floor_divide", a, b)


def _comparison(op: Any, a: Value, b: Value) -> Value:
    common = np.promote_types(a.dtype, b.dtype).name
    require_supported(
        common[0] != "f" or "f" in (a.dtype[0], b.dtype[0]), "it compares int64 with uint64"
    )
    a, b = (b, a) if isinstance(op, ps.GT | ps.GE) else (a, b)
    return compare(_COMPARISONS[type(op)], cast(a, common), cast(b, common))


def apply_scalar(op: Any, args: Sequence[Value], dtypes: Sequence[str]) -> list[Value]:
    if not isinstance(op, ps.Composite):
        require_supported(len(dtypes) == 1, "it holds an iteration")
        return [_one(op, args, dtypes[0])]
    values = dict(zip(op.fgraph.inputs, args, strict=True))
    node: Apply
    for node in op.fgraph.toposort():
        operands = [values.get(x) or constant(x.data, x.dtype) for x in node.inputs]
        results = apply_scalar(node.op, operands, [x.dtype for x in node.outputs])
        values.update(zip(node.outputs, results, strict=True))
    return [values.get(x) or constant(x.data, x.dtype) for x in op.fgraph.outputs]


def _one(op: Any, args: Sequence[Value], dtype: str) -> Value:
    kind, x = type(op), args[-1]
    if kind in (ps.Identity, ps.Cast, ps.Second):
        return cast(x, dtype)
    if kind in _COMPARISONS:
        return _comparison(op, *args)
    if kind in (ps.IsNan, ps.IsInf) and x.dtype[0] != "f":
        return constant(False)
    if kind is ps.IsNan:
        return compare("neq", x, x)
    if kind is ps.IsInf:
        return compare("eq", elementwise("abs", x), inf)
    if kind is ps.Switch:
        return _select(args[0], cast(args[1], dtype), cast(args[2], dtype))
    args = [cast(arg, dtype) for arg in args]
    is_integer_power = kind is ps.Pow and dtype[0] == "f" and x.dtype[0] != "f"
    if is_integer_power and (x.data is None or x.size > 1):
        return elementwise("pow_by_squaring", *args)
    if kind in _ASSOCIATIVE:
        return reduce(partial(elementwise, associative(op, dtype)), args)
    if kind is ps.Invert:
        return elementwise("not", *args)
    if kind in _ON_NUMBERS and dtype != "bool":
        return _ON_NUMBERS[kind](*args)
    if kind in (ps.Mod, ps.IntDiv):
        return _division(op, *args)
    name = _RENAMED.get(kind.__name__, kind.__name__.lower())
    is_stock = kind.__module__ in (ps.Add.__module__, special.__name__)
    require_supported(
        is_stock and name in _FOR_FLOATS and dtype[0] == "f", f"it holds {kind.__name__}"
    )
    return elementwise(name, *args)
