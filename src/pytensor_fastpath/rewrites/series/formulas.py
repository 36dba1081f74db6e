"""Reads the entry (i, j) of a matrix as a polynomial, in symbols such as the lag |t[i] - t[j]|."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp, ViewOp
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import Alloc, AllocDiag, Eye
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import (
    core_op_of,
    is_ours,
    op_name,
    op_of,
    scalar_op_of,
    scalar_value,
    squeezed,
    varying_axes,
)
from pytensor_fastpath.graphs.walks import Walk, each, walked
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.framework.values import value_of
from pytensor_fastpath.rewrites.series.polynomials import (
    ONE,
    Polynomial,
    Product,
    added,
    inverse,
    multiplied,
    negated,
    split,
    symbol,
    times,
)

# For each axis of a variable: 0 if i runs along it, 1 if j does, and None if it has one entry.
Roles = tuple[int | None, ...]

_MOST_TERMS = 200  # a product of sums could expand without bound
_PRODUCTS = (ps.Mul, ps.TrueDiv, ps.Neg, ps.Sqr, ps.Reciprocal)


class NotASeries(Exception):
    """Its message, if it has one, says how a function of distance misses the filter."""


@dataclass(frozen=True)
class Quantity:
    """A scalar, or the entry of a vector at i or at j. Its number fixes the order of factors."""

    number: int
    role: int | None = None


@dataclass(frozen=True)
class OnDiagonal:
    """1 where i == j, and 0 elsewhere."""


@dataclass(frozen=True)
class Lag:
    """|t[i] - t[j]|"""


@dataclass(frozen=True)
class Floored:
    """sqrt((scale * lag) ** 2 + floor), which is how PyMC takes a distance."""

    scale: tuple[Product, float]
    floor: float


@dataclass(frozen=True)
class LagDecay:
    """exp(-rate * distance)"""

    distance: Lag | Floored
    rate: tuple[Product, float]


def _is_scalar(product: Product) -> bool:
    return all(isinstance(name, Quantity) and name.role is None for name, _ in product)


def _at_row(product: Product, exponent: int) -> list[Quantity]:
    return [x for x, n in product if n == exponent and isinstance(x, Quantity) and x.role == 0]


def _has_rows(matrix: Any, points: Any, formula: Callable[..., Any]) -> bool:
    """Whether the matrix is this function of the points' differences, but for their rounding."""
    rounding = 8 * np.finfo(np.float64).eps * abs(formula(np.ptp(points)))
    return all(
        # The second bound keeps lags that are tiny beside the span from being rounded away.
        (abs(row - formula(point - points)) <= np.minimum(rounding, 1e-7 * abs(row))).all()
        for row, point in zip(matrix, points, strict=True)
    )


class Formulas:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.values: list[Variable] = []
        self.times: Variable | None = None
        self.lengths: list[Variable] = []  # which must equal the number of times
        self.known: dict[Any, Polynomial] = {}

    def of(self, matrix: Variable) -> Polynomial:
        return walked(self._entry, matrix, (*[None] * (matrix.ndim - 2), 0, 1), known=self.known)

    def built(self, polynomial: Polynomial) -> Variable:
        """The graph of a polynomial in `Quantity`s, with i equal to j."""
        terms = []
        for product, weight in polynomial.items():
            term = pt.constant(np.float64(weight))
            for number, n in sorted((name.number, n) for name, n in product):  # type: ignore[attr-defined]
                x = self.values[number] if abs(n) == 1 else self.values[number] ** abs(n)
                term = term * x if n > 0 else term / x
            terms.append(term)
        return sum(terms[1:], terms[0]) if terms else pt.constant(np.float64(0))

    def _value(self, x: Variable, role: int | None = None) -> Polynomial:
        if x.dtype.startswith("complex"):
            raise NotASeries
        if role is None and self.context.will_fold(x):
            return {ONE: float(np.asarray(value_of(x)).item())}
        x = squeezed(x).astype("float64")
        same = (k for k, other in enumerate(self.values) if compat.is_same_graph(x, other))
        if (number := next(same, len(self.values))) == len(self.values):
            self.values.append(x)
        return {symbol(Quantity(number, role)): 1.0}

    def _entry(self, x: Variable, roles: Roles) -> Walk[Polynomial]:
        roles = tuple(None if n == 1 else r for n, r in zip(x.type.shape, roles, strict=True))
        used = [role for role in roles if role is not None]
        op, scalar_op = op_of(x), scalar_op_of(x)
        if not used and self.context.will_fold(x):
            return self._value(x)
        if isinstance(op, DimShuffle):
            [source] = x.owner.inputs
            places = dict(zip(op.new_order, roles, strict=True))
            return (yield source, tuple(map(places.get, range(source.ndim))))
        if type(op) is ViewOp:
            return (yield x.owner.inputs[0], roles)
        is_spelled = is_ours(op) and hasattr(op, "decompose") and not hasattr(op, "is_placeholder")
        if is_spelled and (len(used) == 2 or isinstance(op, TypeCastingOp)):
            return (yield op.decompose(*x.owner.inputs)[x.index], roles)
        is_reshaped = isinstance(op, Reshape) and self.context.will_fold(x.owner.inputs[1])
        if used and x.dtype == "float64" and (is_reshaped or isinstance(op, Sum)):
            source, rest = x.owner.inputs[0], iter(used)
            if len(varying_axes(source)) == len(used) and (len(used) == 1 or not is_reshaped):
                return (
                    yield source, tuple(None if n == 1 else next(rest) for n in source.type.shape)
                )
        if len(used) == 2:
            return (yield from self._matrix_entry(x, roles))
        if x.dtype == "float64" and isinstance(scalar_op, _PRODUCTS):
            operands = yield from each(x.owner.inputs, roles)
            if all(0 not in operand.values() for operand in operands):
                return self._applied(x, operands)
        return self._value(x, *used)

    def _matrix_entry(self, x: Variable, roles: Roles) -> Walk[Polynomial]:
        if isinstance(x, Constant):
            return self._constant(x.data.squeeze(), roles.index(0) > roles.index(1))
        op, inputs = op_of(x), x.owner.inputs if x.owner else []
        if isinstance(op, Eye) and scalar_value(inputs[2]) == 0:
            self.lengths += inputs[:2]
            return {symbol(OnDiagonal()): 1.0}
        if x.dtype not in ("float64", "int64", "int32"):
            raise NotASeries
        if isinstance(op, AllocDiag) and op.offset == 0 and x.ndim == 2:
            return multiplied({symbol(OnDiagonal()): 1.0}, self._value(inputs[0], 0))
        if isinstance(op, Alloc | SpecifyShape):
            lengths = (n for n, role in zip(inputs[1:], roles, strict=True) if role is not None)
            self.lengths += [n for n in lengths if hasattr(n.type, "dtype")]
            return (yield inputs[0], roles[x.ndim - inputs[0].ndim :])
        is_product = isinstance(core_op_of(x), Dot) and all(y.ndim == x.ndim for y in inputs)
        if is_product and inputs[0].type.shape[-1] == inputs[1].type.shape[-2] == 1:
            return multiplied(*(yield from each(inputs, roles)))
        if scalar_op_of(x) is None or len(x.owner.outputs) > 1:
            raise NotASeries
        if isinstance(scalar_op_of(x), ps.Switch) and isinstance(scalar_op_of(inputs[0]), ps.GE):
            # Stock writes sqrt(x)**2 as x where x >= 0.
            tested, bound = yield from each(inputs[0].owner.inputs, roles)
            if bound == {ONE: 0} and self._is_square(tested):
                return (yield inputs[1], roles)
        operands = yield from each(inputs, roles)
        if math.prod(map(len, operands)) > _MOST_TERMS:
            raise NotASeries
        return self._with_squared_lags(self._applied(x, operands))

    def _applied(self, x: Variable, operands: list[Polynomial]) -> Polynomial:
        first, last = operands[0], operands[-1]
        match scalar_op_of(x):
            case ps.Add():
                return added(*operands)
            case ps.Sub():
                return added(first, negated(last))
            case ps.Neg():
                return negated(first)
            case ps.Cast() | ps.Identity() if x.dtype == "float64":
                return first
            case ps.Mul():
                return multiplied(*operands)
            case ps.Sqr():
                return multiplied(first, first)
            case ps.Pow() if last in ({ONE: 2}, {ONE: 3}):
                return multiplied(*[first] * int(last[ONE]))
            case ps.TrueDiv() | ps.Reciprocal() if len(last) == 1:
                [(product, weight)] = last.items()
                if weight and not split(product, Quantity)[1]:
                    return multiplied(*operands[:-1], {inverse(product): 1 / weight})
            case ps.Clip() if operands[1:] == [{ONE: 0}, {ONE: np.inf}] and self._is_square(first):
                return first
            case ps.Abs() if self._is_square(first):
                return first
            case ps.Abs() if found := self._absolute(first):
                return found
            case ps.Sqrt() if found := self._root(first):
                return found
            case ps.Pow() if last == {ONE: 0.5} and (found := self._root(first)):
                return found
            case ps.Exp():
                return multiplied(*(self._exponential(*term) for term in first.items()))
        names = {name for operand in operands for product in operand for name, _ in product}
        roles = {getattr(name, "role", None) for name in names}
        if {0, 1} <= roles or any(isinstance(name, Lag | Floored) for name in names):
            raise NotASeries(f"its kernel applies {op_name(op_of(x))} to the distance")
        raise NotASeries

    def _lag(self, points: Variable, exponent: int = 1) -> Product:
        if self.times is not None and not compat.is_same_graph(self.times, points):
            raise NotASeries("its kernels have different inputs")
        self.times = points
        return symbol(Lag(), exponent)

    def _with_squared_lags(self, polynomial: Polynomial) -> Polynomial:
        """t[i]**2 - 2 t[i] t[j] + t[j]**2 -> lag**2"""
        for product, weight in polynomial.items():
            for left in _at_row(product, 2):
                rest, right = times(product, symbol(left, -2)), Quantity(left.number, 1)
                cross, square = (
                    times(rest, symbol(left), symbol(right)),
                    times(rest, symbol(right, 2)),
                )
                if polynomial.get(square) == weight and polynomial.get(cross) == -2 * weight:
                    others = {
                        p: w for p, w in polynomial.items() if p not in (product, cross, square)
                    }
                    lags = {times(rest, self._lag(self.values[left.number], 2)): weight}
                    return self._with_squared_lags(added(others, lags))
        return polynomial

    def _is_square(self, polynomial: Polynomial) -> bool:
        return all(w > 0 and all(n % 2 == 0 for _, n in p) for p, w in polynomial.items())

    def _magnitude(self, product: Product, weight: float) -> Polynomial:
        size = self._value(abs(self.built({product: 1.0}))) if product else {ONE: 1.0}
        return multiplied(size, {ONE: abs(weight)})

    def _absolute(self, polynomial: Polynomial) -> Polynomial | None:
        for product, weight in polynomial.items():
            for name in _at_row(product, 1):
                scale = product - symbol(name)
                other = times(scale, symbol(Quantity(name.number, 1)))
                if _is_scalar(scale) and polynomial == {product: weight, other: -weight}:
                    lag = {self._lag(self.values[name.number]): 1.0}
                    return multiplied(self._magnitude(scale, weight), lag)
        return None

    def _root(self, polynomial: Polynomial) -> Polynomial | None:
        squares = {product: weight for product, weight in polynomial.items() if product}
        if len(squares) != 1:
            return None
        [(product, weight)], floor = squares.items(), polynomial.get(ONE, 0.0)
        lags, factors = split(product, Lag)
        if lags != symbol(Lag(), 2) or not _is_scalar(factors) or not weight > 0 <= floor:
            return None
        if self._is_square({factors: weight}):
            scale = self._magnitude(frozenset((x, n // 2) for x, n in factors), math.sqrt(weight))
        else:
            scale = self._value(pt.sqrt(self.built({factors: weight})))
        if floor:
            return {symbol(Floored(next(iter(scale.items())), floor)): 1.0}
        return multiplied(scale, {symbol(Lag()): 1.0})

    def _exponential(self, product: Product, weight: float) -> Polynomial:
        distances, rate = split(product, (Lag, Floored))
        if not _is_scalar(rate):
            raise NotASeries
        if not distances:
            return self._value(pt.exp(self.built({rate: weight})))
        (distance, power), *others = distances
        if power != 1 or others:
            raise NotASeries("its kernel is the exponential of a power of the distance")
        assert isinstance(distance, Lag | Floored)
        return {symbol(LagDecay(distance, (rate, -weight))): 1.0}

    def _constant(self, matrix: np.ndarray[Any, Any], is_transposed: bool) -> Polynomial:
        """A diagonal matrix, or the differences or lags that NumPy has made of some times."""
        matrix, diagonal = matrix.T if is_transposed else matrix, matrix.diagonal()
        if matrix.shape[0] != matrix.shape[1] or matrix.dtype.kind == "c":
            raise NotASeries
        self.lengths.append(pt.constant(np.int64(len(matrix))))
        if np.count_nonzero(matrix) == np.count_nonzero(diagonal):
            return multiplied({symbol(OnDiagonal()): 1.0}, self._value(pt.constant(diagonal), 0))
        if diagonal.any() or not np.isfinite(matrix[0]).all():
            raise NotASeries
        if _has_rows(matrix, points := matrix[:, 0].astype("float64"), lambda d: d):
            column = pt.constant(points)
            return added(self._value(column, 0), negated(self._value(column, 1)))
        end = np.argmax(abs(matrix[0]))  # the times are measured from the first or the last
        for power in (1, 2):
            points = abs(matrix[:, end].astype("float64")) ** (1 / power)
            if isinstance(self.times, Constant) and len(self.times.data) == len(matrix):
                points = self.times.data
            if span := np.ptp(points):
                weight = float(matrix[points.argmin(), points.argmax()] / span**power)
                if _has_rows(matrix, points, lambda d, w=weight, n=power: w * abs(d) ** n):
                    return {self._lag(pt.constant(points), power): weight}
        raise NotASeries
