"""Eigenvalues, SVD, QR and Schur as calls of LAPACK, and the solves that rest on them."""

from typing import Any

from pytensor.graph.basic import Apply

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import batches_as_declared, omitted, translates
from pytensor_fastpath.compiler.frontend.factorisations import (
    floats,
    row_against_column,
    square_floats,
    triangle,
)
from pytensor_fastpath.compiler.frontend.linear_algebra import matrix_product
from pytensor_fastpath.compiler.frontend.stacks import call_on_stacks, swapped
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_supported, same, same_shape
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise
from pytensor_fastpath.compiler.library import decompositions as kernels
from pytensor_fastpath.compiler.runtime.programs import specialise

# A pseudo-inverse drops the singular values up to this share of the largest, as NumPy's does.
_NEGLIGIBLE = 1e-15


def _as_row(x: Value) -> Value:
    return v.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def _require_entries(a: Value) -> None:
    """The orthogonal factors of an empty matrix need not be empty."""
    require_supported(0 not in a.shape[-2:], "its matrix is empty")


def _eigen(*matrices: Value, is_lower: bool, driver: str, has_vectors: bool = True) -> list[Value]:
    a = matrices[0]
    same(a.shape[-1], matrices[-1].shape[-1])
    options = {"is_lower": is_lower, "driver": driver, "has_vectors": has_vectors}
    results = [(a.shape[-1:], a.dtype), (a.shape[-2:], a.dtype)][: 1 + has_vectors]
    source = specialise(kernels.symmetric_eigen, small_shape=None, **options)
    values, *vectors = call_on_stacks(source, 2, matrices, *results)
    return [values, *map(swapped, vectors)]


@translates(*compat.linalg_ops("Eigh", "Eigvalsh"), is_batched=True)
def _eigh(node: Apply, op: Any, *matrices: Value) -> list[Value]:
    batches_as_declared(node, *matrices)
    is_lower, driver = compat.eigh_options(op)
    squares = (square_floats(x, node) for x in matrices)
    return _eigen(*squares, is_lower=is_lower, driver=driver, has_vectors=len(node.outputs) == 2)


@translates(*compat.linalg_ops("EighGrad"))
def _eigh_gradient(node: Apply, op: Any, *operands: Value) -> Value:
    """PyTensor 3 spells this gradient in plainer Ops."""
    _, values, vectors, d_values, d_vectors = (floats(x, node) for x in operands)
    gaps = v.sub(_as_row(values), swapped(_as_row(values)))
    turns = v.div(matrix_product(swapped(vectors), d_vectors), gaps)
    inner = v.select(row_against_column("eq", values.size), d_values, turns)
    whole = matrix_product(matrix_product(vectors, inner), swapped(vectors))
    near, far = ("ge", "gt") if op.UPLO == "L" else ("le", "lt")
    return v.add(triangle(whole, near), triangle(swapped(whole), far))


def _singular(a: Value, is_full: bool, has_vectors: bool = True) -> list[Value]:
    _require_entries(a)
    k = min(m := a.shape[-2], n := a.shape[-1])
    shapes = [(k,), (m if is_full else k, m), (n, n if is_full else k)][: 3 if has_vectors else 1]
    source = specialise(kernels.svd, is_full=is_full, has_vectors=has_vectors, small_shape=None)
    values, *vectors = call_on_stacks(source, 2, [a], *((shape, a.dtype) for shape in shapes))
    return [swapped(vectors[0]), values, swapped(vectors[1])] if vectors else [values]


@translates(*compat.linalg_ops("SVD"), is_batched=True)
def _svd(node: Apply, op: Any, a: Value) -> list[Value]:
    return _singular(floats(a, node), op.full_matrices, op.compute_uv)


@translates(*compat.linalg_ops("MatrixPinv"), is_batched=True)
def _pseudo_inverse(node: Apply, op: Any, a: Value) -> Value:
    if op.hermitian:
        _require_entries(a)
        values, left = _eigen(square_floats(a, node), is_lower=True, driver="evd")
        right = swapped(left)
    else:
        left, values, right = _singular(floats(a, node), is_full=False)
    sizes = elementwise("abs", values)
    cutoff = v.mul(_NEGLIGIBLE, v.reduce("maximum", sizes, [sizes.ndim - 1]))
    weights = v.select(v.compare("le", sizes, cutoff), 0, v.div(1, values))
    return matrix_product(v.mul(swapped(right), _as_row(weights)), swapped(left))


@translates(*compat.linalg_ops("Lstsq"))
def _least_squares(node: Apply, op: Any, a: Value, b: Value, cutoff: Value) -> list[Value]:
    require_supported((a.ndim, b.ndim, cutoff.ndim) == (2, 2, 0), "it takes other than matrices")
    _require_entries(a)
    _require_entries(b)
    m, n, k = same(a.shape[0], b.shape[0]), a.shape[1], b.shape[1]
    results = ((k, max(m, n)), "float64"), ((1,), "int32"), ((min(m, n),), "float64")
    operands = [floats(x, node) for x in (a, b, cutoff)]
    rows, rank, values = v.call(specialise(kernels.least_squares), operands, results)
    residuals = omitted((k,), "float64")  # how many there are depends on the rank
    return [swapped(v.take_along(rows, 1, 0, n)), residuals, v.reshape(rank, ()), values]


@translates(*compat.linalg_ops("QR"), is_batched=True)
def _qr(node: Apply, op: Any, a: Value) -> list[Value]:
    require_supported(op.mode != "raw", "it gives LAPACK's raw reflections")
    _require_entries(a := floats(a, node))
    (m, n), has_q, is_full = a.shape[-2:], op.mode != "r", op.mode != "economic"
    inner = m if is_full else min(m, n)
    results = [
        ((n, m), a.dtype),
        *[((inner, m), a.dtype)] * has_q,
        *[((n,), "int32")] * op.pivoting,
    ]
    source = specialise(kernels.qr, has_vectors=has_q, is_full=is_full, has_pivots=op.pivoting)
    factors, *others = call_on_stacks(source, 2, [a], *results)
    r = triangle(v.take_along(swapped(factors), -2, 0, inner), "le")
    return [*map(swapped, others[:has_q]), r, *(v.sub(x, 1) for x in others[has_q:])]


@translates(*compat.linalg_ops("Schur"), is_batched=True)
def _schur(node: Apply, op: Any, a: Value) -> list[Value]:
    require_supported(op.sort is None, "it sorts a Schur form")
    a = square_floats(a, node)
    results = [(a.shape[-2:], a.dtype)] * 2
    return list(map(swapped, call_on_stacks(specialise(kernels.schur), 2, [a], *results)))


@translates(*compat.linalg_ops("SolveSylvester", "TRSYL"), is_batched=True)
def _sylvester(node: Apply, op: Any, a: Value, b: Value, c: Value) -> Value:
    batches_as_declared(node, a, b, c)
    operands = a, b, c = square_floats(a, node), square_floats(b, node), floats(c, node)
    m, n = same_shape(c.shape[-2:], (a.shape[-1], b.shape[-1]))
    source = specialise(kernels.sylvester, most_unknowns=costs.MOST_SYLVESTER_UNKNOWNS)
    return swapped(call_on_stacks(source, 2, operands, ((n, m), c.dtype))[0])
