"""Works out small arrays of integers, such as shapes and bounds, during a translation."""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.guards import (
    UNKNOWN,
    Traced,
    Unsupported,
    require_at_most,
    require_supported,
)
from pytensor_fastpath.compiler.ir.lengths import Length
from pytensor_fastpath.compiler.ir.tensors import Value, postorder

# The limits of an argument that may hold sizes. The widths of a padding have two axes.
MOST_ENTRIES, MOST_AXES = 16, 2
REASON = "a size or a bound is computed from an array"
_NAMED_ALIKE = ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge", "eq")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _NAMED_ALIKE},
    **{"neq": operator.ne, "floor_divide": operator.floordiv, "remainder": operator.mod},
    **{"maximum": max, "minimum": min, "sqr": lambda x: x * x, "cast": lambda x: x},
    "sign": lambda x: int(x > 0) - int(x < 0),
    "select": lambda condition, a, b: a if condition else b,
    "clip": lambda x, low, high: low if x < low else min(x, high),
}
_ON_BOOLEANS: dict[str, Callable[..., Any]] = {"and": min, "or": max, "not": operator.not_}


def _applied(name: Any, dtype: str, *operands: Length) -> Length:
    functions = _FUNCTIONS | _ON_BOOLEANS if dtype == "bool" else _FUNCTIONS
    require_supported(name in functions, REASON)
    if any(n is UNKNOWN for n in operands):
        return UNKNOWN
    if name in ("floor_divide", "remainder"):
        require_at_most(1, abs(operands[1]))
    is_folded = len(operands) > 1 and name not in ("select", "clip")
    value = reduce(functions[name], operands) if is_folded else functions[name](*operands)
    if dtype == "bool":
        return int(bool(value))
    if dtype != "int64":  # the kernel would wrap around
        require_at_most(np.iinfo(dtype).min, value)
        require_at_most(value, min(np.iinfo(dtype).max, 2**63 - 1))
    return value


def require_small(x: Value) -> None:
    is_known = x.dtype[:1] in ("i", "u", "b") and all(isinstance(n, int) for n in x.shape)
    require_supported(is_known and x.size <= MOST_ENTRIES, REASON)


def _evaluated(x: Value) -> Any:
    require_small(x)
    first, *rest = [*map(static_ints, x.args)] or [None]
    match x.op:
        case o.KnownArray(data):
            return data.astype("int64")
        case o.Ramp(start, steps):
            return [start + n * steps[0] for n in range(x.size)] if steps else start
        case o.Map(function):
            return np.frompyfunc(partial(_applied, function, x.dtype), len(x.args), 1)(first, *rest)
        case o.IsStrict():  # where only the stricter backend raises, PyTensor interprets the call
            return 1
        case o.Reshape():
            return first
        case o.Broadcast():
            return np.broadcast_to(first, x.shape)
        case o.Concatenate(axis):
            return np.concatenate([first, *rest], axis)
        case o.Slice(starts, steps):
            ends = first[tuple(map(slice, starts, [None] * x.ndim, steps))]
            return ends[tuple(map(slice, x.shape))]
        case o.UpdateSlice(starts, steps, None):
            ends = first[(*map(slice, starts, [None] * x.ndim, steps), ...)]
            ends[(*map(slice, rest[0].shape), ...)] = rest[0]
            return first
        case o.Take() if all(index.data is not None for index in x.args[1:]):
            return first[tuple(index.data for index in x.args[1:])]
        case o.Reduce(combine) if x.size == 1:
            return reduce(partial(_applied, combine, x.dtype), first.flat)
        case o.Require():
            for holds in rest[0].flat:
                require_at_most(1, holds)
            return first
    require_supported(False, REASON)


def static_ints(x: Value) -> Any:
    """The entries of a small integer value, as an object array of ints and `Traced`."""
    if x.entries is None:
        x.entries = cache(partial(_evaluated, x))
    return np.array(x.entries(), object).reshape(x.shape)


def static_int(x: Value | int | None) -> Length:
    if not isinstance(x, Value):
        return int(x) if isinstance(x, np.integer) else x
    [n] = static_ints(x).flat
    return n if isinstance(n, Traced) else int(n)


def is_from_shapes(x: Value) -> bool:
    """Whether `x` is an integer that depends on shapes and constants alone."""
    plain = o.KnownArray, o.Ramp, o.Map, o.Reshape, o.Slice, o.Concatenate
    with suppress(Unsupported):
        return all(isinstance(y.op, plain) for y in postorder([x])) and static_int(x) is not None
    return False
