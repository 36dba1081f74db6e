"""Factors, solves and determinants: spelled out for a small matrix, and else calls of LAPACK."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.sort import ArgSortOp

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs, small_matrices
from pytensor_fastpath.compiler.frontend.dispatch import (
    batches_as_declared,
    leave_to_stock_if,
    translates,
)
from pytensor_fastpath.compiler.frontend.stacks import call_on_stacks, swapped
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_supported, same
from pytensor_fastpath.compiler.ir.lengths import Length
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise
from pytensor_fastpath.compiler.library import factorisations as kernels
from pytensor_fastpath.compiler.runtime.programs import specialise
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import core_op_of


def _square(a: Value, node: Apply) -> Value:
    require_supported(node.outputs[0].dtype in FLOATS, "it factorises integers")
    n = same(*a.shape[-2:])
    return v.cast(v.reshape(a, (*a.shape[:-2], n, n)), node.outputs[0].dtype)


def _is_small(x: Value, most: int) -> bool:
    return type(n := x.shape[-1]) is int and 0 < n <= most


def _row_against_column(comparison: str, n: Length) -> Value:
    return v.compare(comparison, v.reshape(v.arange(n), (n, 1)), v.arange(n))


def _cholesky_factor(a: Value, is_lower: bool) -> Value:
    if _is_small(a, costs.LARGEST_FACTOR):
        return small_matrices.cholesky(a, is_lower)
    source = specialise(kernels.cholesky, is_lower=is_lower)
    return call_on_stacks(source, 2, [a], (a.shape[-2:], a.dtype))[0]


def _lu(a: Value, is_inverse: bool = False) -> tuple[Value, Value, Value]:
    """The factors or the inverse, the pivots, and whether the matrix is singular."""
    source = specialise(kernels.lu, is_inverse=is_inverse)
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
    in_triangle = _row_against_column("ge" if is_lower else "le", a.shape[-1])
    return _by_lu(elementwise("select", in_triangle, a, swapped(a)), b)


@translates(*compat.linalg_ops("Cholesky"), is_batched=True)
def _cholesky(node: Apply, op: Any, a: Value) -> Value:
    return _cholesky_factor(_square(a, node), op.lower)


def _solved(
    node: Apply, op: Any, a: Value, b: Value, solve: Callable[[Value, Value], Value]
) -> Value:
    batches_as_declared(node, a, b)
    a = _square(a, node)
    n = same(a.shape[-1], b.shape[-op.b_ndim])
    shape = (*b.shape[: -op.b_ndim], n, 1 if op.b_ndim == 1 else b.shape[-1])
    x = solve(v.reshape(a, (*a.shape[:-2], n, n)), v.cast(v.reshape(b, shape), a.dtype))
    return v.reshape(x, x.shape[:-1]) if op.b_ndim == 1 else x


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
        return _by_lu(a, b) if op.assume_a == "gen" else _by_symmetry(a, b, op.lower)

    is_dense = op.assume_a in ("gen", "pos", "sym", "her")
    require_supported(is_dense, f"it solves a system of the kind {op.assume_a!r}")
    return _solved(node, op, a, b, solve)


@translates(*compat.linalg_ops("MatrixInverse"), is_batched=True)
def _inverse(node: Apply, op: Any, a: Value) -> Value:
    if _is_small(a := _square(a, node), costs.LARGEST_LU):
        lu, identity = small_matrices.Elimination(a), v.constant(np.eye(a.shape[-1]), a.dtype)
        inverse, is_singular = lu.solve(v.with_axes(identity, a.ndim)), lu.is_singular
    else:
        inverse, _, is_singular = _lu(a, is_inverse=True)
    failed = v.reshape(v.reduce("or", is_singular, range(is_singular.ndim)), ())
    return v.require(inverse, elementwise("not", failed), np.linalg.LinAlgError, "Singular matrix")


def _signed_diagonal(a: Value) -> tuple[list[Value], Value]:
    """Arrays whose entries multiply to the determinant of `a`, and whether `a` is singular."""
    if _is_small(a, costs.LARGEST_LU):
        lu = small_matrices.Elimination(a)
        return lu.signed_diagonal(), lu.is_singular
    factors, pivots, is_singular = _lu(a)
    places = v.arange(a.shape[-1])
    source = v.transpose(factors, [a.ndim - 2, a.ndim - 1, *range(a.ndim - 2)])
    diagonal = v.transpose(v.gather(source, [places, places]), [*range(1, a.ndim - 1), 0])
    is_kept = v.compare("eq", pivots, places)
    signed = elementwise("select", is_kept, diagonal, elementwise("neg", diagonal))
    return [v.cast(signed, "float64")], is_singular


@translates(*compat.linalg_ops("Det", "SLogDet"), is_batched=True)
def _determinant(node: Apply, op: Any, a: Value) -> list[Value]:
    pieces, is_singular = _signed_diagonal(a := _square(a, node))

    def combined(name: str, parts: list[Value], if_singular: float) -> Value:
        total = reduce(partial(elementwise, name), parts)
        total = total if total.shape[-1] == 1 else v.reduce(name, total, [total.ndim - 1])
        flags, total = (v.reshape(x, a.shape[:-2]) for x in (is_singular, total))
        return elementwise("select", flags, if_singular, total)

    if len(node.outputs) == 1 and _is_small(a, costs.LARGEST_LU):
        return [combined("mul", pieces, 0)]
    one = v.constant(1, pieces[0].dtype)
    signs = [elementwise("select", v.compare("lt", x, 0), -1, one) for x in pieces]
    logs = [elementwise("log", elementwise("abs", x)) for x in pieces]
    sign, log = combined("mul", signs, 0), combined("add", logs, -np.inf)
    # The determinant comes from logs, as a long product could overflow midway.
    both = [sign, log] if node.outputs[1:] else [elementwise("mul", sign, elementwise("exp", log))]
    return [v.cast(x, a.dtype) for x in both]


@translates(*compat.linalg_ops("LUFactor"), is_batched=True)
def _lu_factor(node: Apply, op: Any, a: Value) -> list[Value]:
    if not _is_small(a := _square(a, node), costs.LARGEST_LU):
        return list(_lu(a)[:2])
    lu = small_matrices.Elimination(a)
    return [lu.factors(), v.reshape(v.join(lu.pivots, -1), a.shape[:-1])]


@translates(*compat.linalg_ops("PivotToPermutations"), is_batched=True)
def _pivots_to_permutation(node: Apply, op: Any, pivots: Value) -> Value:
    require_supported(pivots.dtype[0] in "iu", "its dtypes do not fit")
    return _permutation(v.normalize_indices(pivots, pivots.shape[-1], is_strict=True), op.inverse)


@translates(ArgSortOp, is_batched=True)
def _inverse_permutation(node: Apply, op: Any, x: Value, *axis: Value) -> Value:
    """Translates argsort only for a permutation from pivots, which a scatter inverts."""
    is_pivots = isinstance(core_op_of(node.inputs[0]), compat.linalg_ops("PivotToPermutations"))
    rank = node.op.batch_ndim(node) if op is not node.op else 0
    require_supported(x.ndim == rank + 1 and x.dtype == "int64", "it holds ArgSortOp")
    leave_to_stock_if(lambda: not is_pivots, "it holds ArgSortOp")
    count, n = prod(x.shape[:-1]), x.shape[-1]
    places = v.reshape(x, (count, n))
    if not is_pivots:  # `x` comes from another kernel and may be no permutation, so rank it
        keys, others = v.reshape(x, (count, n, 1)), v.reshape(x, (count, 1, n))
        is_tied = elementwise("and", v.compare("eq", keys, others), _row_against_column("gt", n))
        follows = elementwise("or", v.compare("gt", keys, others), is_tied)
        places = v.reshape(v.reduce("add", v.cast(follows, "int64"), [2]), (count, n))
    indices = v.reshape(v.arange(count), (count, 1)), places
    return v.reshape(v.scatter(v.zeros((count, n), "int64"), indices, v.arange(n), None), x.shape)
