"""The one table of scalar operations. Each has PyTensor's meaning, on operands of any dtypes."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

import numpy as np

from pytensor_fastpath.compiler.ir.expressions import (
    FALSE,
    Expr,
    Op,
    apply,
    bitcast,
    cast,
    combined,
    differs,
    equal,
    select,
)
from pytensor_fastpath.compiler.ir.guards import require_supported
from pytensor_fastpath.compiler.ir.iterations import Final
from pytensor_fastpath.compiler.ir.maths import table

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "neq")
# The associative operations, each with the logical one that it becomes on booleans.
ASSOCIATIVE = {
    **{"add": "or", "mul": "and", "maximum": "or", "minimum": "and"},
    **{name: name for name in ("and", "or", "xor")},
}
# These take operands in the dtype of the result. An integer divisor must not be 0 or -1.
_ON_NUMBERS: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, Op(name)) for name in ("sub", "neg", "abs")},
    **{name: partial(table.call, name) for name in ("sign", "remainder")},
    "sqr": lambda x: x * x,
    "clip": lambda x, low, high: select(x < low, low, select(high < x, high, x)),
}
_ON_INTEGERS = {"floor_divide": partial(table.call, "floor_divide")}
_ON_FLOATS: dict[str, Callable[..., Expr]] = {
    **{name: partial(table.call, name) for name in table.FUNCTIONS if name not in _ON_INTEGERS},
    **{
        name: partial(apply, Op(name)) for name in ("div", "sqrt", "floor", "ceil", "trunc", "rint")
    },
    "reciprocal": lambda x: 1 / x,
    "to_single": lambda x: cast(cast(x, "float32"), x.dtype),
}


def associative(name: str, dtype: str) -> Op:
    return Op(ASSOCIATIVE[name] if dtype == "bool" else name)


def _compared(name: str, a: Expr, b: Expr) -> Expr:
    common = np.promote_types(a.dtype, b.dtype).name
    require_supported(common[0] != "f" or a.is_float or b.is_float, "it compares int64 with uint64")
    a, b = cast(a, common), cast(b, common)
    return apply(Op(f"l{name[1]}"), b, a) if name[0] == "g" else apply(Op(name), a, b)


def _random_uniform(index: Expr, offset: Expr, mask: Expr) -> Expr:
    """The number at an index of a SplitMix64 stream, as a float between 0 and 1.

    The `mask` scrambles the stream, so that two whose offsets happen to be close do not overlap.
    """
    index, offset, mask = (cast(x, "uint64") for x in (index, offset, mask))
    bits = index * 0x9E3779B97F4A7C15 + offset
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) ^ mask
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    from_one_to_two = bitcast(((bits ^ (bits >> 31)) >> 12) | (0x3FF << 52), "float64")
    return from_one_to_two - (1 - 2.0**-53)


def applied(name: str | Final, operands: Sequence[Expr], dtype: str) -> Expr:
    """Raises `Unsupported` if there is no such operation for these dtypes."""
    if isinstance(name, Final):
        return name(*operands)
    last = operands[-1]
    if name in COMPARISONS:
        return _compared(name, *operands)
    if name in ("isnan", "isinf"):
        test = differs(last, last) if name == "isnan" else equal(abs(last), inf)
        return test if last.is_float else FALSE
    if name == "random_uniform":
        return _random_uniform(*operands)
    if name == "select":
        return select(cast(operands[0], "bool"), cast(operands[1], dtype), cast(last, dtype))
    if name == "pow" and not last.is_float and last.value is None:
        name = "pow_by_squaring"
    args = [cast(x, dtype) for x in operands]
    if name in ASSOCIATIVE:
        return combined(associative(name, dtype), args)
    if name in ("cast", "not"):
        return args[-1] if name == "cast" else ~args[-1]
    functions = (
        {} if dtype == "bool" else _ON_NUMBERS | (_ON_FLOATS if dtype[0] == "f" else _ON_INTEGERS)
    )
    require_supported(name in functions, f"it holds {name} of {dtype}")
    return functions[name](*args)
