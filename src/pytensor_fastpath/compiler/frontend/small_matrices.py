"""Factors and solves of small matrices, spelled out a column at a time.

As in stock, all entries are NaN where LAPACK reports a failure.
"""

from functools import reduce
from math import nan

import numpy as np

from pytensor_fastpath.compiler.frontend.stacks import swapped
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise


def _row(x: Value, n: int) -> Value:
    return v.take_along(x, -2, n, n + 1)


def _rows(x: Value) -> list[Value]:
    return [_row(x, n) for n in range(x.shape[-2])]


def _column(x: Value, n: int) -> Value:
    return v.take_along(x, -1, n, n + 1)


def _less_product(x: Value, a: Value, b: Value) -> Value:
    return v.sub(x, v.mul(a, b))


def _any(conditions: list[Value]) -> Value:
    return reduce(lambda a, b: elementwise("or", a, b), conditions, v.constant(False))


def _unless(failures: list[Value], x: Value) -> Value:
    return v.select(_any(failures), nan, x)


def cholesky(a: Value, is_lower: bool) -> Value:
    source, columns, failures = a if is_lower else swapped(a), list[Value](), []
    for n in range(size := a.shape[-1]):
        column = _column(source, n)
        for earlier in columns:
            column = _less_product(column, earlier, _row(earlier, n))
        failures.append(v.compare("le", pivot := _row(column, n), 0))
        root, rows = elementwise("sqrt", pivot), np.arange(size)[:, None]
        below = v.select(v.constant(rows > n), v.div(column, root), 0)
        columns.append(v.select(v.constant(rows == n), root, below))
    factor = _unless(failures, v.join(columns, -1))
    return factor if is_lower else swapped(factor)


def _substituted(a: Value, rows: list[Value], is_lower: bool, is_unit: bool) -> list[Value]:
    solved: dict[int, Value] = {}
    for n in range(len(rows))[:: 1 if is_lower else -1]:
        coefficients, row = _row(a, n), rows[n]
        for k, earlier in solved.items():
            row = _less_product(row, _column(coefficients, k), earlier)
        solved[n] = row if is_unit else v.div(row, _column(coefficients, n))
    shape = v.common_shape(_column(_row(a, 0), 0).shape, rows[0].shape)
    return [v.broadcast(solved[n], shape) for n in sorted(solved)]


def solve_triangular(a: Value, b: Value, is_lower: bool, has_unit_diagonal: bool) -> Value:
    diagonal = [] if has_unit_diagonal else [_column(row, n) for n, row in enumerate(_rows(a))]
    solved = _substituted(a, _rows(b), is_lower, has_unit_diagonal)
    return _unless([v.compare("eq", x, 0) for x in diagonal], v.join(solved, -2))


def cholesky_solve(lower: Value, b: Value) -> Value:
    halfway = _substituted(lower, _rows(b), True, False)
    return v.join(_substituted(swapped(lower), halfway, False, False), -2)


def permutation(pivots: Value, is_inverse: bool) -> Value:
    """Where each row ends up, or its inverse: the same swaps in the two orders."""
    places = v.constant(np.arange(size := pivots.shape[-1]))
    for k in range(size)[:: -1 if is_inverse else 1]:
        pivot = v.cast(_column(pivots, k), "int64")
        others = v.select(v.compare("eq", places, pivot), k, places)
        places = v.select(v.compare("eq", places, k), pivot, others)
    return places


def _swap(rows: list[Value], k: int, pivot: Value) -> None:
    first = rows[k]
    for n in range(k + 1, len(rows)):
        is_chosen = v.compare("eq", pivot, n)
        rows[k] = v.select(is_chosen, rows[n], rows[k])
        rows[n] = v.select(is_chosen, first, rows[n])


class Elimination:
    """LU with partial pivoting."""

    def __init__(self, a: Value) -> None:
        self.rows = _rows(a)
        self.pivots: list[Value] = []  # the row that row k was swapped with, as in LAPACK
        self.diagonal: list[Value] = []
        columns = np.arange(a.shape[-1])
        for k in range(len(self.rows)):
            self.pivots.append(self._pivot(k))
            _swap(self.rows, k, self.pivots[k])
            self.diagonal.append(_column(self.rows[k], k))
            for n, row in list(enumerate(self.rows))[k + 1 :]:
                ratio = v.div(_column(row, k), self.diagonal[k])
                kept = v.select(v.constant(columns == k), ratio, row)
                reduced = _less_product(row, ratio, self.rows[k])
                self.rows[n] = v.select(v.constant(columns > k), reduced, kept)
        self.is_singular = _any([v.compare("eq", x, 0) for x in self.diagonal])

    def _pivot(self, k: int) -> Value:
        largest, *others = (elementwise("abs", _column(row, k)) for row in self.rows[k:])
        pivot = v.constant(k, "int32")
        for n, size in enumerate(others, k + 1):
            is_larger = v.compare("lt", largest, size)
            pivot = v.select(is_larger, n, pivot)
            largest = v.select(is_larger, size, largest)
        return v.broadcast(pivot, largest.shape)

    def solve(self, b: Value) -> Value:
        rows, factors = _rows(b), v.join(self.rows, -2)
        for k, pivot in enumerate(self.pivots):
            _swap(rows, k, pivot)
        solved = _substituted(factors, _substituted(factors, rows, True, True), False, False)
        return _unless([self.is_singular], v.join(solved, -2))

    def factors(self) -> Value:
        return _unless([self.is_singular], v.join(self.rows, -2))

    def signed_diagonal(self) -> list[Value]:
        """U's diagonal, negated at each row swap, so that its product is the determinant."""
        return [
            v.select(v.compare("eq", pivot, k), x, v.neg(x))
            for k, (pivot, x) in enumerate(zip(self.pivots, self.diagonal, strict=True))
        ]
