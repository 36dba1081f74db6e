"""Factors, solves and determinants: spelled out for a small matrix, and else calls of LAPACK."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs, small_matrices
from pytensor_fastpath.compiler.frontend.dispatch import (
    batches_as_declared,
    translates,
)
from pytensor_fastpath.compiler.frontend.stacks import call_on_stacks, swapped
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_at_most, require_supported, same
from pytensor_fastpath.compiler.ir.lengths import Length
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise
from pytensor_fastpath.compiler.library import bands
from pytensor_fastpath.compiler.library import factorisations as kernels
from pytensor_fastpath.compiler.runtime.programs import specialise
from pytensor_fastpath.dtypes import FLOATS

# How much shorter than the main diagonal each one is, in the factors of a tridiagonal matrix.
_MISSING_ENTRIES = 1, 0, 1, 2


def floats(x: Value, node: Apply) -> Value:
    """`x` in the dtype of the node's first result of floats."""
    dtypes = [output.dtype for output in node.outputs if output.dtype in FLOATS]
    require_supported(dtypes, "it factorises integers")
    return v.cast(x, dtypes[0])


def square_floats(a: Value, node: Apply) -> Value:
    n = same(*a.shape[-2:])
    return floats(v.reshape(a, (*a.shape[:-2], n, n)), node)


def _is_small(x: Value, most: int) -> bool:
    return type(n := x.shape[-1]) is int and 0 < n <= most


def row_against_column(comparison: str, *shape: Length) -> Value:
    """Compares each entry's row with its column. A single length stands for a square matrix."""
    return v.compare(comparison, v.reshape(v.arange(shape[0]), (shape[0], 1)), v.arange(shape[-1]))


def triangle(x: Value, comparison: str) -> Value:
    """The entries whose row compares so with their column, and zeros elsewhere."""
    return v.select(row_against_column(comparison, *x.shape[-2:]), x, 0)


def _diagonal(a: Value, offset: int = 0) -> Value:
    """A diagonal of each square matrix in a stack."""
    n = a.shape[-1]
    rows, columns = (v.arange(n - abs(offset), max(k, 0)) for k in (-offset, offset))
    source = v.transpose(a, [a.ndim - 2, a.ndim - 1, *range(a.ndim - 2)])
    return v.transpose(v.gather(source, [rows, columns]), [*range(1, a.ndim - 1), 0])


def _cholesky_factor(a: Value, is_lower: bool) -> Value:
    if _is_small(a, costs.LARGEST_FACTOR):
        return small_matrices.cholesky(a, is_lower)
    source = specialise(kernels.cholesky, is_lower=is_lower)
    return call_on_stacks(source, 2, [a], (a.shape[-2:], a.dtype))[0]


def _lu(
    a: Value, is_inverse: bool = False, may_be_singular: bool = False
) -> tuple[Value, Value, Value]:
    """The factors or the inverse, the pivots, and whether the matrix is singular."""
    source = specialise(kernels.lu, is_inverse=is_inverse, may_be_singular=may_be_singular)
    results = (a.shape[-2:], a.dtype), (a.shape[-1:], "int32"), ((), "bool")
    factors, pivots, is_singular = call_on_stacks(source, 2, [a], *results)
    return factors if is_inverse else swapped(factors), pivots, is_singular


def _permutation(pivots: Value, is_inverse: bool) -> Value:
    if _is_small(pivots, costs.LARGEST_LU):
        return small_matrices.permutation(pivots, is_inverse)
    source = specialise(kernels.permutation, is_inverse=is_inverse)
    return call_on_stacks(source, 1, [pivots], (pivots.shape[-1:], "int64"))[0]


def _called(
    kernel: Callable[..., None], a: Value, b: Value, *order: Value, **options: Any
) -> Value:
    """The right-hand sides that share a matrix are the columns of one solve."""
    rank = a.ndim - 2
    shared = [k for k in range(rank) if a.shape[k] == 1 and b.shape[k] != 1]
    batch = [k for k in range(rank) if k not in shared]
    # Where the kernel has the choice, the solution lies in memory as `b` does.
    options.setdefault(
        "is_by_columns", bool(shared) or b.shape[-1] == 1 or isinstance(b.op, o.Transpose)
    )
    axes = [*batch, *shared, *([rank + 1, rank] if options["is_by_columns"] else [rank, rank + 1])]
    b = v.transpose(b, axes)
    core = b.shape[len(batch) :]
    b = v.reshape(b, (*b.shape[: len(batch)], prod(core[:-1]), core[-1]))
    a, *rest = (v.reshape(x, (*(x.shape[k] for k in batch), *x.shape[-2:])) for x in (a, *order))
    [x] = call_on_stacks(specialise(kernel, **options), 2, [a, b, *rest], (b.shape[-2:], a.dtype))
    return v.transpose(v.reshape(x, x.shape[:-2] + core), v.inverse(axes))


def _by_triangle(a: Value, b: Value, **options: bool) -> Value:
    if _is_small(a, costs.LARGEST_FACTOR):
        return small_matrices.solve_triangular(a, b, **options)
    return _called(kernels.solve, a, b, kind="triangle", **options)


def _by_cholesky(factor: Value, b: Value, is_lower: bool) -> Value:
    lower = factor if is_lower else swapped(factor)
    if _is_small(factor, costs.LARGEST_FACTOR):
        return small_matrices.cholesky_solve(lower, b)
    return _called(kernels.solve, lower, b, kind="cholesky", is_lower=True, has_unit_diagonal=False)


def _by_lu(a: Value, b: Value) -> Value:
    if _is_small(a, costs.LARGEST_LU):
        return small_matrices.Elimination(a).solve(b)
    factors, pivots, _ = _lu(a)
    order = v.reshape(_permutation(pivots, True), (*a.shape[:-2], 1, a.shape[-1]))
    return _called(
        kernels.solve, factors, b, order, kind="lu", is_lower=True, has_unit_diagonal=True
    )


def _by_symmetry(a: Value, b: Value, is_lower: bool) -> Value:
    if not _is_small(a, costs.LARGEST_LU):
        return _called(kernels.solve_symmetric, a, b, is_lower=is_lower, is_by_columns=True)
    in_triangle = row_against_column("ge" if is_lower else "le", a.shape[-1])
    return _by_lu(v.select(in_triangle, a, swapped(a)), b)


def _as_rows(diagonals: Sequence[Value]) -> Value:
    """The diagonals of a tridiagonal matrix or of its factors, padded to the main one's length."""
    batch, n = v.common_shape(*(x.shape[:-1] for x in diagonals)), diagonals[1].shape[-1]
    rows = []
    for x, missing in zip(diagonals, _MISSING_ENTRIES, strict=False):
        length = same(x.shape[-1], max(n - missing, 0))
        padded = [v.broadcast(x, (*batch, length)), v.zeros((*batch, n - length), x.dtype)]
        rows.append(v.reshape(v.join(padded, -1), (*batch, 1, n)))
    return v.join(rows, -2)


def _by_three_diagonals(a: Value, b: Value) -> Value:
    if a.shape[-1] < 2:
        return _by_lu(a, b)
    diagonals = _as_rows([_diagonal(a, offset) for offset in (-1, 0, 1)])
    return _called(bands.solve_tridiagonal, diagonals, b, is_by_columns=True)


@translates(*compat.linalg_ops("Cholesky"), is_batched=True)
def _cholesky(node: Apply, op: Any, a: Value) -> Value:
    return _cholesky_factor(square_floats(a, node), op.lower)


def _on_columns(solve: Callable[[Value], Value], b: Value, b_ndim: int, rows: Length) -> Value:
    """A right-hand side that is a vector is solved as a matrix of one column."""
    core = same(rows, b.shape[-b_ndim]), 1 if b_ndim == 1 else b.shape[-1]
    x = solve(v.reshape(b, (*b.shape[:-b_ndim], *core)))
    return v.reshape(x, x.shape[:-1]) if b_ndim == 1 else x


def _solved(
    node: Apply, op: Any, a: Value, b: Value, solve: Callable[[Value, Value], Value]
) -> Value:
    batches_as_declared(node, a, b)
    a = square_floats(a, node)
    n = same(a.shape[-1], b.shape[-op.b_ndim])
    a = v.reshape(a, (*a.shape[:-2], n, n))
    return _on_columns(partial(solve, a), floats(b, node), op.b_ndim, n)


@translates(*compat.linalg_ops("SolveTriangular"), is_batched=True)
def _solve_triangular(node: Apply, op: Any, a: Value, b: Value) -> Value:
    options = {"is_lower": op.lower, "has_unit_diagonal": op.unit_diagonal}
    return _solved(node, op, a, b, partial(_by_triangle, **options))


@translates(*compat.linalg_ops("CholeskySolve"), is_batched=True)
def _cholesky_solve(node: Apply, op: Any, factor: Value, b: Value) -> Value:
    return _solved(node, op, factor, b, partial(_by_cholesky, is_lower=op.lower))


@translates(*compat.linalg_ops("Solve"), is_batched=True)
def _solve(node: Apply, op: Any, a: Value, b: Value) -> Value:
    def solve(a: Value, b: Value) -> Value:
        if op.assume_a == "pos":
            return _by_cholesky(_cholesky_factor(a, op.lower), b, op.lower)
        if op.assume_a in ("sym", "her"):
            return _by_symmetry(a, b, op.lower)
        if op.assume_a == "tridiagonal":
            return _by_three_diagonals(a, b)
        if op.assume_a == "banded" and not _is_small(a, costs.LARGEST_LU):
            return _called(bands.solve_banded, a, b, is_by_columns=True)
        return _by_lu(a, b)

    return _solved(node, op, a, b, solve)


@translates(*compat.linalg_ops("LUFactorTridiagonal"), is_batched=True)
def _tridiagonal_factors(node: Apply, op: Any, *diagonals: Value) -> list[Value]:
    batches_as_declared(node, *diagonals)
    rows = _as_rows([floats(x, node) for x in diagonals])
    batch, n = rows.shape[:-2], rows.shape[-1]
    results = ((4, n), rows.dtype), ((n,), "int32")
    factors, pivots = call_on_stacks(specialise(bands.factor_tridiagonal), 2, [rows], *results)
    padded = (v.reshape(v.take_along(factors, -2, k, k + 1), (*batch, n)) for k in range(4))
    pairs = zip(padded, _MISSING_ENTRIES, strict=True)
    return [*(v.take_along(x, -1, 0, n - missing) for x, missing in pairs), pivots]


@translates(*compat.linalg_ops("SolveLUFactorTridiagonal"), is_batched=True)
def _solve_by_tridiagonal_factors(node: Apply, op: Any, *operands: Value) -> Value:
    batches_as_declared(node, *operands)
    *diagonals, pivots, b = operands
    rows = _as_rows([floats(x, node) for x in diagonals])
    batch = v.common_shape(rows.shape[:-2], pivots.shape[:-1])
    n = same(rows.shape[-1], pivots.shape[-1])
    swaps = v.broadcast(v.reshape(pivots, (*pivots.shape[:-1], 1, n)), (*batch, 1, n))

    def solve(columns: Value) -> Value:
        options = {"is_transposed": op.transposed, "is_by_columns": True}
        factors = v.broadcast(rows, (*batch, 4, n))
        return _called(bands.solve_factored_tridiagonal, factors, columns, swaps, **options)

    return _on_columns(solve, floats(b, node), op.b_ndim, n)


@translates(*compat.linalg_ops("MatrixInverse"), is_batched=True)
def _inverse(node: Apply, op: Any, a: Value) -> Value:
    if _is_small(a := square_floats(a, node), costs.LARGEST_LU):
        lu, identity = small_matrices.Elimination(a), v.constant(np.eye(a.shape[-1]), a.dtype)
        inverse, is_singular = lu.solve(v.with_axes(identity, a.ndim)), lu.is_singular
    else:
        inverse, _, is_singular = _lu(a, is_inverse=True)
    failed = v.reshape(v.reduce("or", is_singular, range(is_singular.ndim)), ())
    return v.require(inverse, elementwise("not", failed), np.linalg.LinAlgError, "Singular matrix")


@translates(*compat.linalg_ops("TensorInv"))
def _tensor_inverse(node: Apply, op: Any, a: Value) -> Value:
    require_at_most(1, op.ind)
    first, last = a.shape[: op.ind], a.shape[op.ind :]
    return v.reshape(_inverse(node, op, v.reshape(a, (prod(first), prod(last)))), last + first)


def _signed_diagonal(a: Value) -> tuple[list[Value], Value]:
    """Arrays whose entries multiply to the determinant of `a`, and whether `a` is singular."""
    if _is_small(a, costs.LARGEST_LU):
        lu = small_matrices.Elimination(a)
        return lu.signed_diagonal(), lu.is_singular
    factors, pivots, is_singular = _lu(a)
    diagonal, is_kept = _diagonal(factors), v.compare("eq", pivots, v.arange(a.shape[-1]))
    signed = v.select(is_kept, diagonal, v.neg(diagonal))
    return [v.cast(signed, "float64")], is_singular


@translates(*compat.linalg_ops("Det", "SLogDet"), is_batched=True)
def _determinant(node: Apply, op: Any, a: Value) -> list[Value]:
    pieces, is_singular = _signed_diagonal(a := square_floats(a, node))

    def combined(name: str, parts: list[Value], if_singular: float) -> Value:
        total = reduce(partial(elementwise, name), parts)
        total = total if total.shape[-1] == 1 else v.reduce(name, total, [total.ndim - 1])
        flags, total = (v.reshape(x, a.shape[:-2]) for x in (is_singular, total))
        return v.select(flags, if_singular, total)

    if len(node.outputs) == 1 and _is_small(a, costs.LARGEST_LU):
        return [combined("mul", pieces, 0)]
    one = v.constant(1, pieces[0].dtype)
    signs = [v.select(v.compare("lt", x, 0), -1, one) for x in pieces]
    logs = [elementwise("log", elementwise("abs", x)) for x in pieces]
    sign, log = combined("mul", signs, 0), combined("add", logs, -np.inf)
    # The determinant comes from logs, as a long product could overflow midway.
    both = [sign, log] if node.outputs[1:] else [v.mul(sign, elementwise("exp", log))]
    return [v.cast(x, a.dtype) for x in both]


@translates(*compat.linalg_ops("LUFactor"), is_batched=True)
def _lu_factor(node: Apply, op: Any, a: Value) -> list[Value]:
    if not _is_small(a := square_floats(a, node), costs.LARGEST_LU):
        return list(_lu(a)[:2])
    lu = small_matrices.Elimination(a)
    return [lu.factors(), v.reshape(v.join(lu.pivots, -1), a.shape[:-1])]


@translates(*compat.linalg_ops("LU"), is_batched=True)
def _lu_apart(node: Apply, op: Any, a: Value) -> list[Value]:
    factors, pivots, _ = _lu(a := square_floats(a, node), may_be_singular=True)
    rows, n = _permutation(pivots, is_inverse=False), a.shape[-1]
    lower = v.select(row_against_column("eq", n), 1, triangle(factors, "gt"))
    upper = triangle(factors, "le")
    if op.permute_l:
        count = prod(a.shape[:-2])
        members = v.reshape(v.arange(count), (count, 1)), v.reshape(rows, (count, n))
        return [v.reshape(v.gather(v.reshape(lower, (count, n, n)), members), a.shape), upper]
    matrix = v.compare("eq", v.reshape(rows, (*rows.shape, 1)), v.arange(n))
    return [v.cast(rows if op.p_indices else matrix, node.outputs[0].dtype), lower, upper]


@translates(*compat.linalg_ops("PivotToPermutations"), is_batched=True)
def _pivots_to_permutation(node: Apply, op: Any, pivots: Value) -> Value:
    require_supported(pivots.dtype[0] in "iu", "its dtypes do not fit")
    return _permutation(v.normalize_indices(pivots, pivots.shape[-1], is_strict=True), op.inverse)
