"""Cholesky factors and triangular solves of small matrices, spelled out a column at a time.

As in stock, all entries are NaN where LAPACK reports a failure.
"""

from functools import reduce
from math import nan

import numpy as np

from pytensor_fastpath.fusion import values as v
from pytensor_fastpath.fusion.values import Value, elementwise


def _swapped(x: Value) -> Value:
    return v.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _row(x: Value, n: int) -> Value:
    return v.take_along(x, -2, n, n + 1)


def _column(x: Value, n: int) -> Value:
    return v.take_along(x, -1, n, n + 1)


def _less_product(x: Value, a: Value, b: Value) -> Value:
    return elementwise("sub", x, elementwise("mul", a, b))


def _unless(failures: list[Value], x: Value) -> Value:
    failed = reduce(lambda a, b: elementwise("or", a, b), failures, v.known(False))
    return elementwise("select", failed, nan, x)


def cholesky(a: Value, is_lower: bool) -> Value:
    source, columns, failures = a if is_lower else _swapped(a), list[Value](), []
    for n in range(size := a.shape[-1]):
        column = _column(source, n)
        for earlier in columns:
            column = _less_product(column, earlier, _row(earlier, n))
        failures.append(v.compare("le", pivot := _row(column, n), 0))
        is_below = v.known(np.arange(size)[:, None] >= n)
        columns.append(
            elementwise(
                "select", is_below, elementwise("div", column, elementwise("sqrt", pivot)), 0
            )
        )
    factor = _unless(failures, v.join(columns, -1))
    return factor if is_lower else _swapped(factor)


def solve_triangular(a: Value, b: Value, is_lower: bool, has_unit_diagonal: bool) -> Value:
    v.need(a.shape[-1] == a.shape[-2] == b.shape[-2])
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
    shape = (*map(max, a.shape[:-2], b.shape[:-2]), 1, b.shape[-1])
    return _unless(failures, v.join([v.broadcast(solved[n], shape) for n in sorted(solved)], -2))
