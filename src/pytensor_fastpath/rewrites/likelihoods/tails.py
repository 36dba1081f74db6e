"""The upper tail of a distribution whose `logcdf` was itself computed from the upper tail.

PyMC censors on the right by `log1mexp(logcdf)`, and many a `logcdf` is `log1mexp(x)`.
"""

from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable, equal_computations
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import Elemwise

from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of, scalar_value
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, rule


@rule("likelihoods", tracks=[Elemwise], stages=[Stage.CANONICAL])
def double_complement(node: Apply, context: Context) -> Outcome:
    """log1mexp(log1mexp(x)) -> x, through parameter checks; and its derivative -> 1"""
    [out] = node.outputs
    new, message = None, None
    if isinstance(node.op.scalar_op, ps.Log1mexp):
        if (x := _complemented(node.inputs[0])) is not None:
            new = _guarded_like(node.inputs[0], pt.switch(x > 0, _like(x, np.nan), x))
            message = "log1mexp of log1mexp cancels, so the upper tail is taken directly"
    elif isinstance(node.op.scalar_op, ps.Mul):
        new = _without_inverse_slopes(node.inputs)
    if new is None or not out.type.is_super(new.type):
        return None
    return Fired([new], message, [out])


def _like(x: Variable, number: float) -> Variable:
    return pt.constant(np.array(number, x.dtype))


def _guarded_position(x: Variable) -> int | None:
    """If `x` is a guard (a check, or a switch against -inf), the position of the guarded input."""
    if isinstance(op_of(x), CheckAndRaise):
        return 0
    if isinstance(scalar_op_of(x), ps.Switch):
        others = {1: x.owner.inputs[2], 2: x.owner.inputs[1]}
        return next((n for n, other in others.items() if scalar_value(other) == -np.inf), None)
    return None


def _complemented(y: Variable) -> Variable | None:
    """`x`, if `y` is `log1mexp(x)` behind any guards."""
    while (place := _guarded_position(y)) is not None:
        y = y.owner.inputs[place]
    is_match = isinstance(scalar_op_of(y), ps.Log1mexp) and y.owner.inputs[0].dtype == y.dtype
    return y.owner.inputs[0] if is_match else None


def _guarded_like(y: Variable, value: Variable) -> Variable:
    """`value` behind the guards of `y`. At -inf, both `log1mexp` and its slope are zero."""
    guards = []
    while (place := _guarded_position(y)) is not None:
        guards.append((y.owner, place))
        y = y.owner.inputs[place]
    for guard, place in reversed(guards):
        inputs = list(guard.inputs)
        inputs[place] = value
        if place:
            inputs[3 - place] = _like(value, 0)
        value = guard.op(*inputs)
    return value


def _operands(x: Variable, scalar_type: type) -> list[Variable]:
    return x.owner.inputs if isinstance(scalar_op_of(x), scalar_type) else []


def _slope_argument(slope: Variable) -> Variable | None:
    """`-x`, if this is stock's derivative of `log1mexp(x)`: `-1 / expm1(-x)`, or else -inf."""
    match _operands(slope, ps.Switch):
        case [test, infinity, ratio] if _operands(test, ps.IsInf) == [ratio]:
            terms = _operands(ratio, ps.TrueDiv)
            if terms and (scalar_value(infinity), scalar_value(terms[0])) == (-np.inf, -1):
                return next(iter(_operands(terms[1], ps.Expm1)), None)
    return None


def _factors(x: Variable) -> tuple[Any, list[Variable]]:
    """The product of the constants, into which stock folds a sign, and the other factors."""
    factors = _operands(x, ps.Mul) or [x]
    scale = prod((f.data.astype("float64") for f in factors if isinstance(f, Constant)), start=1)
    return scale, [f for f in factors if not isinstance(f, Constant)]


def _are_opposite(a: Variable, b: Variable) -> bool:
    (scale, factors), (other_scale, others) = _factors(a), _factors(b)
    is_opposite = len(factors) == len(others) and np.all(scale == -other_scale)
    return bool(is_opposite and equal_computations(factors, others))


def _without_inverse_slopes(factors: list[Variable]) -> Variable | None:
    slopes = {n: x for n, f in enumerate(factors) if (x := _slope_argument(f)) is not None}
    for outer, negated in slopes.items():
        scale, rest = _factors(negated)
        if np.any(scale != -1) or len(rest) != 1 or (x := _complemented(y := rest[0])) is None:
            continue
        for inner in slopes:
            if _are_opposite(slopes[inner], x):
                one = _guarded_like(y, pt.switch(x > 0, _like(x, np.nan), _like(x, 1)))
                return pt.mul(one, *(f for n, f in enumerate(factors) if n not in (outer, inner)))
    return None
