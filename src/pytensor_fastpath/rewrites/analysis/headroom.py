"""Keeps a sum from overflowing when the factor that shrinks its terms is applied after it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, vars_between

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.subgraph import boundary
from pytensor_fastpath.graphs.patterns import scalar_value, substitute, unshuffled
from pytensor_fastpath.rewrites.framework.factors import Factors

# Scaled down by this, as many of the largest floats can be added. More would underflow small ones.
_HEADROOM = {"float64": 2.0**32, "float32": 2.0**24}


def may_shrink(factors: Factors) -> bool:
    def sizes(x: Variable) -> np.ndarray:
        source, _ = unshuffled(x)
        values = source.data if isinstance(source, Constant) else scalar_value(x)
        return np.abs(np.asarray(np.nan if values is None else values, "float64"))

    grows = [sizes(x) >= 1 for x in factors.above] + [sizes(x) <= 1 for x in factors.below]
    return not all(each.all() for each in grows)


def _is_near_overflow(x: Variable, down: np.ndarray) -> Variable:
    limit = np.finfo(x.dtype).max * down
    if not any(isinstance(y, pt.TensorConstant) and y.data.size > 1 for y in ancestors([x])):
        return (abs(x) > limit).any()
    # `x` holds data, whose rows the likelihood rules can collapse in a sum but not in `any`. The
    # limit is lower, so that large terms that cancel still exceed it by their rounding errors.
    return ~(abs(x.sum()) < limit * down)


def with_headroom(
    linear: Callable[[Variable], Variable], x: Variable, is_needed: bool = True
) -> Variable:
    """`linear(x)`. If `x` is near overflow, it is scaled down by a power of two on the way."""
    if not is_needed or x.dtype not in _HEADROOM:
        return linear(x)
    down = np.asarray(1 / _HEADROOM[x.dtype], x.dtype)
    is_large = _is_near_overflow(x, down)
    # Stock would regroup plain products, and move this factor back out of a sum.
    result = linear(pt.switch(is_large, x * down, x))
    return result / pt.switch(is_large, down, np.ones_like(down))


def with_headroom_in_gradient(out: Variable, operands: Sequence[Variable]) -> Variable:
    """`out`, with a gradient in the operands that scales down a cotangent near overflow."""
    inside = {x for x in vars_between(operands, [out]) if x not in operands}
    inside = {x for x in inside if not set(operands).isdisjoint(ancestors([x], operands))}
    arguments = boundary([out], inside.__contains__)
    inputs = [x.type() for x in arguments]
    [body] = substitute([out], dict(zip(arguments, inputs, strict=True)))

    def pullback(
        values: Sequence[Variable], _: object, cotangents: Sequence[Variable]
    ) -> list[Any]:
        [y] = substitute([body], dict(zip(inputs, values, strict=True)))

        def slope(x: Variable, g: Variable) -> Variable:
            options = {"disconnected_inputs": "ignore", "return_disconnected": "disconnected"}
            return pt.grad(None, x, known_grads={y: g}, **options)

        def gradient(x: Variable) -> Variable:
            is_connected = not isinstance(slope(x, cotangents[0]).type, DisconnectedType)
            return with_headroom(partial(slope, x), cotangents[0], is_connected)

        return list(map(gradient, values))

    return compat.with_pullback(inputs, [body], pullback)(*arguments)
