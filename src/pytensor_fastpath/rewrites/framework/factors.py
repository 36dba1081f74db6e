"""Flattens nested products, quotients and selections into a list of factors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import isfinite

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Alloc

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of, scalar_value, varying_axes

# Flattening repeats shared subexpressions, which could otherwise take exponential time.
_MAX_DEPTH = 6


@dataclass(frozen=True)
class Factors:
    """The product of `above` over the product of `below`."""

    above: tuple[Variable, ...] = ()
    below: tuple[Variable, ...] = ()

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.above + self.below)

    def __len__(self) -> int:
        return len(self.above) + len(self.below)

    def __mul__(self, other: "Factors") -> "Factors":
        return Factors(self.above + other.above, self.below + other.below)

    def map(self, change: Callable[[Variable], Variable]) -> "Factors":
        return Factors(tuple(map(change, self.above)), tuple(map(change, self.below)))

    def where(self, keep: Callable[[Variable], bool]) -> "Factors":
        return Factors(tuple(filter(keep, self.above)), tuple(filter(keep, self.below)))

    def times(self, x: Variable) -> Variable:
        for factor in self.above:
            x = x * factor.astype(x.dtype)
        for factor in self.below:
            x = x / factor.astype(x.dtype)
        return x

    def without(self, factor: Variable) -> "Factors":
        """The product without one occurrence of a factor of the numerator."""
        n = self.above.index(factor)
        return replace(self, above=self.above[:n] + self.above[n + 1 :])

    def splits(self) -> Iterator[tuple[Variable, "Factors"]]:
        """Yields each factor that varies along two axes, with the product of the others."""
        for factor in self.above:
            if len(varying_axes(factor)) == 2:
                yield factor, self.without(factor)


def factorise(x: Variable, depth: int = _MAX_DEPTH) -> Factors:
    """Factors whose product, in `x`'s dtype and broadcast to its shape, is `x`."""
    if isinstance(op_of(x), Alloc):
        return factorise(pt.atleast_Nd(x.owner.inputs[0], n=x.ndim), depth)
    op = scalar_op_of(x)
    if op is None or depth == 0:
        return Factors((x,))

    def inner(operand: Variable) -> Factors:
        # A narrower integer product wraps at its own width, so it stays whole.
        cannot_wrap = operand.dtype == x.dtype or operand.dtype in FLOATS
        return factorise(operand, depth - 1) if cannot_wrap else Factors((operand,))

    match op, x.owner.inputs:
        case ps.Mul(), [first, *others]:
            factors = inner(first)
            for operand in others:
                factors *= inner(operand)
            return factors
        case ps.TrueDiv(), [numerator, denominator]:
            return inner(numerator) * Factors(below=(denominator,))
        case ps.Neg(), [operand] if not x.dtype.startswith("uint"):
            return inner(operand) * Factors((pt.constant(-1, dtype="int8"),))
        case ps.Second(), [_, value]:  # how a gradient broadcasts
            return inner(value)
        case ps.Switch(), _ if selection := as_selection(x):
            mask, value = selection
            if (number := scalar_value(value)) is not None and isfinite(abs(number)):
                return Factors((mask, value))
    return Factors((x,))


def as_selection(x: Variable) -> tuple[Variable, Variable] | None:
    """The mask and the value of `where(mask, value, 0)`."""
    if isinstance(scalar_op_of(x), ps.Switch):
        mask, value, otherwise = x.owner.inputs
        if mask.dtype == "bool" and scalar_value(otherwise) == 0:
            return mask, value
    return None
