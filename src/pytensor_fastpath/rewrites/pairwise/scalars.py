"""Applies PyTensor's scalar Ops to formulas, in the few forms that the algebra knows."""

from collections.abc import Sequence
from functools import partial, reduce
from math import inf
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt

from pytensor_fastpath.compiler.frontend.scalars import name_of, require_function
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.elementwise import ASSOCIATIVE
from pytensor_fastpath.compiler.ir.guards import Unsupported
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.rewrites.pairwise.values import (
    ABS,
    DIV,
    EQ,
    LE,
    LT,
    NEQ,
    NUMBER,
    ONE,
    PAIR,
    POW,
    SQR,
    SQRT,
    SUB,
    PairValue,
    as_condition,
    as_number,
    constant,
    leaf,
    negation,
    times,
    where,
)

# Whole numbers are computed as floats, so they must stay below this.
EXACT = 2.0**53
_MAX_POWER = 64

Range = tuple[float, float]


def _power(base: PairValue, exponent: PairValue) -> PairValue:
    """As stock does, this multiplies out whole powers, and takes a plain root for 1/2."""
    p = exponent.value
    if p is None or not abs(p) <= _MAX_POWER or (p % 1 and abs(p) != 0.5):
        return PairValue(POW, base, exponent)
    if p % 1:
        root = PairValue(SQRT, base)
        return root if p > 0 else PairValue(DIV, ONE, root)
    if p < 0:
        return _power(PairValue(DIV, ONE, base), constant(-p))
    if p <= 1:
        return base if p else ONE
    square = PairValue(SQR, _power(base, constant(p // 2)))
    return times(square, base) if p % 2 else square


def _divided(a: PairValue, b: PairValue) -> PairValue:
    if "k" not in a.axes | b.axes or b.args or b.axes >= PAIR or not a.axes >= PAIR:
        return PairValue(DIV, a, b)
    # A division for each pair and feature would take ten times as long as all else.
    if b.leaf:
        # The inverse of a subnormal divisor would overflow, so a power of two is kept apart.
        source, axes, _ = b.leaf
        divisor, single = source.astype("float64"), source.dtype == "float32"
        is_tiny = (abs(divisor) < np.finfo("float32" if single else "float64").tiny).any()
        lift = pt.switch(is_tiny, np.float64(2.0 ** (32 if single else 64)), 1)
        inverse = 1 / (divisor * lift)
        inverse.tag.fastpath_divides = lift.tag.fastpath_divides = True
        return times(times(a, leaf(inverse, axes)), leaf(lift, ""))
    return times(a, constant(1 / b.value)) if b.value else PairValue(DIV, a, b)


def _difference(a: PairValue, b: PairValue) -> PairValue:
    if a is ONE and b.op == NUMBER:
        return as_number(negation(b.args[0]))
    return PairValue(SUB, a, b)


def _clipped(x: PairValue, low: PairValue, high: PairValue) -> PairValue:
    return where(PairValue(LT, x, low), low, where(PairValue(LT, high, x), high, x))


# The functions that are spelled with others. Any other in the compiler's table stays as it is.
_SPELLINGS: dict[str, Any] = {
    "cast": lambda *args: args[-1],
    "mul": lambda *args: reduce(times, args),
    "sub": _difference,
    "div": _divided,
    "pow": _power,
    "reciprocal": lambda x: PairValue(DIV, ONE, x),
    "gt": lambda a, b: PairValue(LT, b, a),
    "ge": lambda a, b: PairValue(LE, b, a),
    "isnan": lambda x: PairValue(NEQ, x, x),
    "isinf": lambda x: PairValue(EQ, PairValue(ABS, x), constant(inf)),
    "select": lambda condition, a, b: where(as_condition(condition), a, b),
    "clip": _clipped,
}


def as_term(op: Any, args: Sequence[PairValue], dtype: str) -> PairValue | None:
    """The scalar Op applied to terms, or None if the compiler has no such function of floats."""
    try:
        name = name_of(op)
        if dtype == "bool" and name in (*ASSOCIATIVE, "not", "cast"):
            return _of_conditions(name, [as_condition(x) for x in args])
        require_function(name, ("float64",) * len(args), "float64")
    except Unsupported:
        return None
    numbers = [as_number(x) for x in args]
    if name in _SPELLINGS:
        return _SPELLINGS[name](*numbers)
    function = partial(PairValue, o.Map(name))
    return reduce(function, numbers) if name in ASSOCIATIVE else function(*numbers)


def _of_conditions(name: str, args: Sequence[PairValue]) -> PairValue:
    if name in ASSOCIATIVE:
        return reduce(partial(PairValue, o.Map(ASSOCIATIVE[name])), args)
    return negation(args[0]) if name == "not" else args[-1]


def dtype_range(dtype: str) -> Range | None:
    """The least and the largest value of a dtype, or None for floats."""
    if dtype in FLOATS:
        return None
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def is_exact(bounds: Range | None) -> bool:
    return bounds is None or max(map(abs, bounds)) <= EXACT


def whole_range(op: Any, ranges: Sequence[Range | None], dtype: str) -> Range | None:
    """Bounds on an integer or boolean result, if floats compute it exactly, without wrapping."""
    if dtype == "bool":
        compares = isinstance(op, ps.LogicalComparison)
        return None if compares and not any(map(is_exact, ranges)) else (0, 1)
    operands = ranges[1:] if isinstance(op, ps.Switch | ps.Second) else ranges
    if len(bounds := [r for r in operands if r is not None]) < len(operands):
        return None
    low: float
    high: float
    largest = [max(map(abs, r)) for r in bounds]
    if isinstance(op, ps.Add):
        low, high = map(sum, zip(*bounds, strict=True))
    elif isinstance(op, ps.Sub):
        low, high = bounds[0][0] - bounds[1][1], bounds[0][1] - bounds[1][0]
    elif isinstance(op, ps.Mul | ps.Sqr | ps.Neg | ps.Abs):
        high = np.prod([*largest, *largest] if isinstance(op, ps.Sqr) else largest, dtype=float)
        signed = isinstance(op, ps.Neg) or any(r[0] < 0 for r in bounds)
        low = -high if signed and not isinstance(op, ps.Sqr | ps.Abs) else 0
    elif isinstance(op, ps.Cast | ps.Identity | ps.Switch | ps.Second | ps.Maximum | ps.Minimum):
        low, high = min(r[0] for r in bounds), max(r[1] for r in bounds)
    else:
        return None
    limits = np.iinfo(dtype)
    return (
        (low, high) if limits.min <= low and high <= limits.max and is_exact((low, high)) else None
    )
