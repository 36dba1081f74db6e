"""PyTensor's scalar Ops as terms."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.rewrites.pairwise.terms import (
    ONE,
    PAIR,
    ZERO,
    Kind,
    Term,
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


def _power(base: Term, exponent: Term) -> Term:
    """As stock does, this multiplies out whole powers, and takes a plain root for 1/2."""
    p = exponent.value
    if p is None or not abs(p) <= _MAX_POWER or (p % 1 and abs(p) != 0.5):
        return Term(Kind.POW, base, exponent)
    if p % 1:
        root = Term(Kind.SQRT, base)
        return root if p > 0 else Term(Kind.DIV, ONE, root)
    if p < 0:
        return _power(Term(Kind.DIV, ONE, base), constant(-p))
    if p <= 1:
        return base if p else ONE
    square = Term(Kind.SQR, _power(base, constant(p // 2)))
    return times(square, base) if p % 2 else square


def _divided(a: Term, b: Term) -> Term:
    if "k" not in a.axes | b.axes or b.args or b.axes >= PAIR or not a.axes >= PAIR:
        return Term(Kind.DIV, a, b)
    # A division for each pair and feature would take ten times as long as all else.
    if b.op is Kind.LEAF:
        # The inverse of a subnormal divisor would overflow, so a power of two is kept apart.
        source, axes, _ = b.payload
        divisor, single = source.astype("float64"), source.dtype == "float32"
        is_tiny = (abs(divisor) < np.finfo("float32" if single else "float64").tiny).any()
        lift = pt.switch(is_tiny, np.float64(2.0 ** (32 if single else 64)), 1)
        inverse = 1 / (divisor * lift)
        inverse.tag.fastpath_divides = lift.tag.fastpath_divides = True
        return times(times(a, leaf(inverse, axes)), leaf(lift, ""))
    return times(a, constant(1 / b.value)) if b.value else Term(Kind.DIV, a, b)


def _difference(a: Term, b: Term) -> Term:
    if a is ONE and b.op is Kind.NUMBER:
        return as_number(negation(b.args[0]))
    return Term(Kind.SUB, a, b)


def _sign(x: Term) -> Term:
    return where(Term(Kind.LT, ZERO, x), ONE, where(Term(Kind.LT, x, ZERO), constant(-1), x))


def _modulo(a: Term, b: Term) -> Term:
    rest = Term(Kind("fmod"), a, b)
    differs = Term(Kind.XOR, Term(Kind.LT, rest, ZERO), Term(Kind.LT, b, ZERO))
    return where(Term(Kind.AND, differs, as_condition(rest)), Term(Kind.ADD, rest, b), rest)


def _rounded_away(x: Term) -> Term:
    whole = Term(Kind.TRUNC, x)
    rounds_up = Term(Kind.LE, constant(0.5), Term(Kind.ABS, Term(Kind.SUB, x, whole)))
    return where(rounds_up, Term(Kind.ADD, whole, _sign(x)), whole)


def _named(name: str) -> Callable[..., Term]:
    return partial(Term, Kind(name))


def _chained(pair: Callable[[Term, Term], Term]) -> Callable[..., Term]:
    return lambda *args: reduce(pair, args)


_SAME_NAME = (
    *(ps.Neg, ps.Abs, ps.Sqr, ps.Sqrt, ps.Exp, ps.Log, ps.Log1p, ps.Softplus),
    *(ps.Sin, ps.Cos, ps.Tan, ps.Sinh, ps.Cosh, ps.Tanh, ps.Erf, ps.Erfc),
    *(ps.Exp2, ps.Expm1, ps.Log2, ps.Log10, ps.Floor, ps.Ceil, ps.Trunc),
    *(ps.LT, ps.LE, ps.EQ, ps.NEQ),
)
_INVERSES = (ps.ArcSin, ps.ArcCos, ps.ArcTan, ps.ArcSinh, ps.ArcCosh, ps.ArcTanh, ps.ArcTan2)
_ON_NUMBERS: dict[type, Callable[..., Term]] = {
    **{op: _named(op.__name__.lower()) for op in _SAME_NAME},
    **{op: _named(op.__name__.lower().replace("arc", "a")) for op in _INVERSES},
    **dict.fromkeys((ps.Identity, ps.Real, ps.Conj, ps.Cast), lambda x: x),
    ps.Add: _chained(_named(Kind.ADD)),
    ps.Mul: _chained(times),
    ps.Maximum: _chained(_named(Kind.MAXIMUM)),
    ps.Minimum: _chained(_named(Kind.MINIMUM)),
    ps.Sub: _difference,
    ps.TrueDiv: _divided,
    ps.Pow: _power,
    ps.Mod: _modulo,
    ps.Sign: _sign,
    ps.Gamma: _named("tgamma"),
    ps.GammaLn: _named("lgamma"),
    ps.RoundHalfToEven: _named(Kind.RINT),
    ps.RoundHalfAwayFromZero: _rounded_away,
    ps.Reciprocal: lambda x: Term(Kind.DIV, ONE, x),
    ps.Sigmoid: _named("sigmoid"),
    ps.GT: lambda a, b: Term(Kind.LT, b, a),
    ps.GE: lambda a, b: Term(Kind.LE, b, a),
    ps.IsNan: lambda x: Term(Kind.NEQ, x, x),
    ps.IsInf: lambda x: Term(Kind.EQ, Term(Kind.ABS, x), constant(inf)),
    ps.Second: lambda _, x: x,
    ps.Switch: lambda c, a, b: where(as_condition(c), a, b),
    ps.Clip: lambda x, low, high: where(
        Term(Kind.LT, x, low), low, where(Term(Kind.LT, high, x), high, x)
    ),
}
_ON_CONDITIONS: dict[type, Callable[..., Term]] = {
    **dict.fromkeys((ps.AND, ps.Mul, ps.Minimum), _chained(_named(Kind.AND))),
    **dict.fromkeys((ps.OR, ps.Add, ps.Maximum), _chained(_named(Kind.OR))),
    ps.XOR: _named(Kind.XOR),
    ps.Invert: negation,
    ps.Cast: lambda x: x,
}


def as_term(op: Any, args: Sequence[Term], dtype: str) -> Term | None:
    if dtype == "bool" and type(op) in _ON_CONDITIONS:
        return _ON_CONDITIONS[type(op)](*map(as_condition, args))
    build = _ON_NUMBERS.get(type(op))
    return None if build is None else build(*map(as_number, args))


def dtype_range(dtype: str) -> Range | None:
    """None for floats."""
    if dtype in FLOATS:
        return None
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def is_exact(known: Range | None) -> bool:
    return known is None or max(map(abs, known)) <= EXACT


def whole_range(op: Any, ranges: Sequence[Range | None], dtype: str) -> Range | None:
    """Bounds on an integer or boolean result, if floats compute it exactly, without wrapping."""
    if dtype == "bool":
        compares = isinstance(op, ps.LogicalComparison)
        return None if compares and not any(map(is_exact, ranges)) else (0, 1)
    known = [r for r in ranges[isinstance(op, ps.Switch | ps.Second) :] if r is not None]
    if len(known) < len(ranges) - isinstance(op, ps.Switch | ps.Second):
        return None
    low: float
    high: float
    largest = [max(map(abs, r)) for r in known]
    if isinstance(op, ps.Add):
        low, high = map(sum, zip(*known, strict=True))
    elif isinstance(op, ps.Sub):
        low, high = known[0][0] - known[1][1], known[0][1] - known[1][0]
    elif isinstance(op, ps.Mul | ps.Sqr | ps.Neg | ps.Abs):
        high = np.prod(largest * (2 if isinstance(op, ps.Sqr) else 1), dtype=float)
        signed = isinstance(op, ps.Neg) or any(r[0] < 0 for r in known)
        low = -high if signed and not isinstance(op, ps.Sqr | ps.Abs) else 0
    elif isinstance(op, ps.Cast | ps.Identity | ps.Switch | ps.Second | ps.Maximum | ps.Minimum):
        low, high = min(r[0] for r in known), max(r[1] for r in known)
    else:
        return None
    limits = np.iinfo(dtype)
    return (
        (low, high) if limits.min <= low and high <= limits.max and is_exact((low, high)) else None
    )
