"""Expands a matrix into a sum of products, the form that the gradient of a formula takes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import product
from math import prod

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import (
    is_zeros,
    op_of,
    scalar_op_of,
    squeezed,
    uncast,
    varying_axes,
)
from pytensor_fastpath.rewrites.framework.factors import Factors

# Expanding repeats shared subexpressions, which could otherwise take exponential time.
_MAX_TERMS, _MAX_DEPTH = 12, 16


@dataclass(frozen=True)
class Summand:
    """The product of `factors`, but zero unless all of `where` hold and none of `unless` does."""

    factors: Factors = field(default_factory=Factors)
    where: tuple[Variable, ...] = ()
    unless: tuple[Variable, ...] = ()

    def __mul__(self, other: "Summand") -> "Summand":
        masks = self.where + other.where, self.unless + other.unless
        return Summand(self.factors * other.factors, *masks)

    def map(self, change: Callable[[Variable], Variable]) -> "Summand":
        masks = (tuple(map(change, masks)) for masks in (self.where, self.unless))
        return Summand(self.factors.map(change), *masks)

    def along(self, *axes: int) -> "Summand":
        """The factors and masks that vary along exactly these axes, with the other axes dropped."""

        def keep(x: Variable) -> bool:
            return varying_axes(x) == axes

        masks = (tuple(filter(keep, masks)) for masks in (self.where, self.unless))
        return Summand(self.factors.where(keep), *masks).map(squeezed)

    @property
    def variables(self) -> tuple[Variable, ...]:
        return (*self.factors, *self.where, *self.unless)

    def times(self, x: Variable) -> Variable:
        x = self.factors.times(x)
        for mask in self.where:
            x = pt.switch(mask, x, pt.zeros((), x.dtype))
        for mask in self.unless:
            x = pt.switch(mask, pt.zeros((), x.dtype), x)
        return x


def is_matrix(x: Variable) -> bool:
    return len(varying_axes(x)) == 2


def terms_of(
    matrix: Variable, stays_whole: Callable[[Variable], bool] = lambda x: False
) -> list[Summand]:
    """Terms that add up to a variable of two axes. A zero factor hides even an infinite one."""

    @cache
    def expand(x: Variable, depth: int) -> list[Summand]:
        if is_zeros(x):
            return []
        terms = None
        if depth and x.owner and x.dtype in FLOATS and not (is_matrix(x) and stays_whole(x)):
            terms = _expanded(x, lambda y: expand(y, depth - 1))
        is_expanded = terms is not None and len(terms) <= (_MAX_TERMS if is_matrix(x) else 0)
        return terms or [] if is_expanded else [Summand(Factors((x,)))]

    return expand(matrix, _MAX_DEPTH)


def _expanded(x: Variable, expand: Callable[[Variable], list[Summand]]) -> list[Summand] | None:
    op, inputs = op_of(x), x.owner.inputs
    minus = Summand(Factors((pt.constant(-1, dtype="int8"),)))
    if isinstance(op, Alloc):
        return expand(pt.atleast_2d(inputs[0]))
    if isinstance(op, DimShuffle) and tuple(op.new_order) == (1, 0):
        return [term.map(lambda y: y.T) for term in expand(inputs[0])]
    match scalar_op_of(x):
        case ps.Mul():
            parts = list(map(expand, inputs))
            if prod(map(len, parts)) <= _MAX_TERMS:
                return [reduce(Summand.__mul__, terms) for terms in product(*parts)]
        case ps.TrueDiv():
            return [term * _reciprocal(inputs[1], expand) for term in expand(inputs[0])]
        case ps.Neg():
            return [term * minus for term in expand(inputs[0])]
        case ps.Second():
            return expand(inputs[1])
        case ps.Switch():
            inside, outside = Summand(where=(inputs[0],)), Summand(unless=(inputs[0],))
            terms = [term * inside for term in expand(inputs[1])]
            return terms + [term * outside for term in expand(inputs[2])]
        case ps.Add() | ps.Sub() as scalar_op:
            operands = [y for y in inputs if expand(y)]
            if len(operands) < 2 or all(map(_is_rounded_matrix, operands)):
                sign = minus if isinstance(scalar_op, ps.Sub) else Summand()
                return expand(inputs[0]) + [t * sign for y in inputs[1:] for t in expand(y)]
    return None


def _reciprocal(x: Variable, expand: Callable[[Variable], list[Summand]]) -> Summand:
    match expand(x):
        case [Summand(factors, (), ())]:
            return Summand(Factors(factors.below, factors.above))
    return Summand(Factors(below=(x,)))


def _is_rounded_matrix(x: Variable) -> bool:
    """Whether a sum may be split at `x`. Splitting an exact difference would lose digits."""
    return is_matrix(x) and uncast(x).dtype in FLOATS and not isinstance(x, Constant)
