"""Factors and solves of small matrices, spelled out a column at a time.

As in stock, all entries are NaN where LAPACK reports a failure.
"""

from functools import reduce
from math import nan

import numpy as np

from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    same,
)
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise


def _swapped(x: Value) -> Value:
    return v.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _row(x: Value, n: int) -> Value:
    return v.take_along(x, -2, n, n + 1)


def _column(x: Value, n: int) -> Value:
    return v.take_along(x, -1, n, n + 1)


def _less_product(x: Value, a: Value, b: Value) -> Value:
    return elementwise("sub", x, elementwise("mul", a, b))


def _any(conditions: list[Value]) -> Value:
    return reduce(lambda a, b: elementwise("or", a, b), conditions, v.constant(False))


def _unless(failures: list[Value], x: Value) -> Value:
    return elementwise("select", _any(failures), nan, x)


def cholesky(a: Value, is_lower: bool) -> Value:
    source, columns, failures = a if is_lower else _swapped(a), list[Value](), []
    for n in range(size := a.shape[-1]):
        column = _column(source, n)
        for earlier in columns:
            column = _less_product(column, earlier, _row(earlier, n))
        failures.append(v.compare("le", pivot := _row(column, n), 0))
        is_below = v.constant(np.arange(size)[:, None] >= n)
        columns.append(
            elementwise(
                "select", is_below, elementwise("div", column, elementwise("sqrt", pivot)), 0
            )
        )
    factor = _unless(failures, v.join(columns, -1))
    return factor if is_lower else _swapped(factor)


def solve_triangular(a: Value, b: Value, is_lower: bool, has_unit_diagonal: bool) -> Value:
    b = v.reshape(b, (*b.shape[:-2], same(a.shape[-1], b.shape[-2]), b.shape[-1]))
    solved: dict[int, Value] = {}
    failures = []
    for n in range(a.shape[-1])[:: 1 if is_lower else -1]:
        coefficients, row = _row(a, n), _row(b, n)
        for k, earlier in solved.items():
            row = _less_product(row, _column(coefficients, k), earlier)
        if not has_unit_diagonal:
            failures.append(v.compare("eq", pivot := _column(coefficients, n), 0))
            row = elementwise("div", row, pivot)
        solved[n] = row
    shape = (*v.common_shape(a.shape[:-2], b.shape[:-2]), 1, b.shape[-1])
    return _unless(failures, v.join([v.broadcast(solved[n], shape) for n in sorted(solved)], -2))


def cholesky_solve(factor: Value, b: Value, is_lower: bool) -> Value:
    lower = factor if is_lower else _swapped(factor)
    return solve_triangular(_swapped(lower), solve_triangular(lower, b, True, False), False, False)


class Elimination:
    """LU with partial pivoting. Columns beyond the square are right-hand sides."""

    def __init__(self, a: Value) -> None:
        self.rows = [_row(a, n) for n in range(a.shape[-2])]
        self.pivots: list[Value] = []  # the row that each was swapped with, as LAPACK gives them
        self.diagonal: list[Value] = []
        columns = np.arange(a.shape[-1])
        for k in range(len(self.rows)):
            self._swap_into(k)
            self.diagonal.append(_column(self.rows[k], k))
            for n, row in list(enumerate(self.rows))[k + 1 :]:
                ratio = elementwise("div", _column(row, k), self.diagonal[k])
                kept = elementwise("select", v.constant(columns == k), ratio, row)
                reduced = _less_product(row, ratio, self.rows[k])
                self.rows[n] = elementwise("select", v.constant(columns > k), reduced, kept)
        self.is_singular = _any([v.compare("eq", x, 0) for x in self.diagonal])

    def _swap_into(self, k: int) -> None:
        first = chosen = self.rows[k]
        pivot, below = v.constant(k, "int32"), range(k + 1, len(self.rows))
        for n in below:
            sizes = (elementwise("abs", _column(row, k)) for row in (chosen, self.rows[n]))
            is_larger = v.compare("lt", *sizes)
            pivot = elementwise("select", is_larger, n, pivot)
            chosen = elementwise("select", is_larger, self.rows[n], chosen)
        for n in below:
            self.rows[n] = elementwise("select", v.compare("eq", pivot, n), first, self.rows[n])
        self.rows[k] = chosen
        self.pivots.append(v.broadcast(pivot, _column(chosen, k).shape))

    def factors(self) -> Value:
        return _unless([self.is_singular], v.join(self.rows, -2))

    def signed_diagonal(self) -> list[Value]:
        """Their product is the determinant, unless the matrix is singular."""
        return [
            elementwise("select", v.compare("eq", pivot, k), x, elementwise("neg", x))
            for k, (pivot, x) in enumerate(zip(self.pivots, self.diagonal, strict=True))
        ]


def solve(a: Value, b: Value) -> tuple[Value, Value]:
    """The solution, and whether `a` is singular."""
    a, b = v.align_ranks([a, b])
    batch, size = v.common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    found = Elimination(v.join([v.broadcast(x, batch + x.shape[-2:]) for x in (a, b)], -1))
    rows = v.join(found.rows, -2)
    upper, sides = v.take_along(rows, -1, 0, size), v.take_along(rows, -1, size, None)
    return solve_triangular(upper, sides, False, False), found.is_singular
