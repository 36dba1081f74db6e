"""Eigenvalues, SVD, QR and Schur by LAPACK, of stacks of matrices with any strides. None is empty.

Each kernel hands LAPACK the same problem as SciPy does, so that vectors get the same signs. Every
matrix in a result is transposed, as LAPACK stores by columns. All entries of a result are NaN
where LAPACK reports a failure, or where it would have to iterate on an entry that is not finite.
"""

from typing import Any

import numpy as np

from pytensor_fastpath.compiler.library.factorisations import (
    copy_transposed,
    copy_triangle,
    fill_with_nan,
)
from pytensor_fastpath.compiler.library.rotations import by_rotations
from pytensor_fastpath.compiler.library.vectors import all_finite
from pytensor_fastpath.compiler.subset import lapack
from pytensor_fastpath.compiler.subset.language import (
    Array,
    KernelParams,
    clear,
    result,
    swapped,
)
from pytensor_fastpath.compiler.subset.lapack import (
    ALL,
    LOWER,
    NONE,
    PLAIN,
    SOME,
    TRANSPOSED,
    UPPER,
    VECTORS,
)

# The integers of workspace that `gesdd` and `gelsd` need at most, for each singular value.
_SVD_INTEGERS, _LEAST_SQUARES_INTEGERS = 8, 107


class DecompositionParams(KernelParams):
    has_vectors: bool  # eigenvectors, singular vectors or Q
    is_full: bool  # the orthogonal factors are square
    is_lower: bool
    driver: str  # "evr" or "evd", as in SciPy's `eigh`
    has_pivots: bool
    most_unknowns: int  # of a Sylvester equation that is solved as one linear system
    small_shape: tuple[int, int] | None  # of matrices that try rotations first, with any signs


def _eigenproblem(a: Array, b: Any, values: Array, vectors: Array) -> Any:
    """Whether it is solved. LAPACK writes the vectors over its matrix, except in `syevr`."""
    n, is_upper = values.size, not DecompositionParams.is_lower
    job, half = VECTORS if DecompositionParams.has_vectors else NONE, UPPER if is_upper else LOWER
    is_apart = b is None and DecompositionParams.driver == "evr"
    matrix = np.empty((n, n), a.dtype) if is_apart else vectors
    copy_triangle(a.T, is_upper, matrix)
    if not all_finite(matrix):
        return False
    if b is not None:
        other = np.empty((n, n), a.dtype)
        copy_triangle(b.T, is_upper, other)
        return all_finite(other) and lapack.sygvd(1, job, half, n, matrix, n, other, n, values) == 0
    if not is_apart:
        return lapack.syevd(job, half, n, matrix, n, values) == 0
    ends = np.empty(2 * n, np.int32)
    return (
        lapack.syevr(job, ALL, half, n, matrix, n, 0, 0, 1, n, 0, 0, values, vectors, n, ends) == 0
    )


def symmetric_eigen(a: Array, b: Any = None) -> None:
    """The values and perhaps the vectors, from one triangle. With `b`, of `a x = value * b x`."""
    values, has_vectors = result(0, a.shape[:2]), DecompositionParams.has_vectors
    vectors = result(1, a.shape) if has_vectors else np.empty(a[:1].shape, a.dtype)
    is_done = np.zeros(a.shape[0], np.bool_)
    if DecompositionParams.small_shape:
        stack = a if DecompositionParams.is_lower else swapped(a)
        wanted = vectors if has_vectors else None
        by_rotations(stack, DecompositionParams.small_shape, True, values, None, wanted, is_done)
    for m in range(a.shape[0]):
        if is_done[m]:
            continue
        target = vectors[m if has_vectors else 0]
        if not _eigenproblem(a[m], None if b is None else b[m], values[m], target):
            fill_with_nan(values[m])
            fill_with_nan(target)


def svd(a: Array) -> None:
    """The singular values, and perhaps U and the transpose of V."""
    count, m, n = a.shape
    k, has_vectors = min(m, n), DecompositionParams.has_vectors
    columns, rows = (m, n) if DecompositionParams.is_full else (k, k)
    values, matrix = result(0, (count, k)), np.empty((n, m), a.dtype)
    left = result(1, (count, columns, m)) if has_vectors else values
    right = result(2, (count, n, rows)) if has_vectors else values
    job = (ALL if DecompositionParams.is_full else SOME) if has_vectors else NONE
    work = np.empty(_SVD_INTEGERS * k, np.int32)
    is_done, shape = np.zeros(count, np.bool_), DecompositionParams.small_shape
    if shape:
        u, v = (left, swapped(right)) if has_vectors else (None, None)
        if shape[0] >= shape[1]:
            by_rotations(swapped(a), shape[::-1], False, values, u, v, is_done)
        else:
            by_rotations(a, shape, False, values, v, u, is_done)
    for s in range(count):
        if is_done[s]:
            continue
        copy_transposed(a[s], matrix)
        if not all_finite(matrix) or lapack.gesdd(
            job, m, n, matrix, m, values[s], left[s], m, right[s], rows, work
        ):
            fill_with_nan(values[s])
            fill_with_nan(left[s])
            fill_with_nan(right[s])


def least_squares(a: Array, b: Array, cutoff: Array) -> None:
    """One problem's solutions, each at the start of a row; its rank; and its singular values."""
    m, n = a.shape
    k, longer, matrix = b.shape[1], max(m, n), np.empty((n, m), a.dtype)
    x, rank, values = clear(result(0, (k, longer))), result(1, 1), result(2, min(m, n))
    work = np.empty(_LEAST_SQUARES_INTEGERS * values.size, np.int32)
    copy_transposed(a, matrix)
    copy_transposed(b, x[:, :m])
    if not all_finite(matrix) or lapack.gelsd(
        m, n, k, matrix, m, x, longer, values, cutoff.item(), rank, work
    ):
        fill_with_nan(x)
        fill_with_nan(values)
        rank[0] = 0


def qr(a: Array) -> None:
    """R with the reflections below its diagonal, then perhaps Q, then perhaps the pivots."""
    count, m, n = a.shape
    k, has_q = min(m, n), DecompositionParams.has_vectors
    columns = m if DecompositionParams.is_full else k
    factors, scales = result(0, (count, n, m)), np.empty(k, a.dtype)
    q = result(1, (count, columns, m)) if has_q else None
    pivots = result(1 + has_q, (count, n)) if DecompositionParams.has_pivots else None
    for s in range(count):
        copy_transposed(a[s], factors[s])
        if pivots is None:
            lapack.geqrf(m, n, factors[s], m, scales)
        else:
            lapack.geqp3(m, n, factors[s], m, clear(pivots[s]), scales)
        if q is not None:
            copy_transposed(factors[s, :k].T, q[s, :k])
            lapack.orgqr(m, columns, k, q[s], m, scales)


def _schur_form(a: Array, form: Array, vectors: Array) -> None:
    n, values = a.shape[0], np.empty((2, a.shape[0]), a.dtype)
    copy_transposed(a, form)
    if not all_finite(form) or lapack.gees(
        VECTORS, NONE, 0, n, form, n, 0, values[0], values[1], vectors, n, 0
    ):
        fill_with_nan(form)
        fill_with_nan(vectors)


def schur(a: Array) -> None:
    """The real Schur form, and its vectors."""
    form, vectors = result(0, a.shape), result(1, a.shape)
    for m in range(a.shape[0]):
        _schur_form(a[m], form[m], vectors[m])


def _as_one_system(a: Array, b: Array, x: Array) -> Any:
    """Solves Sylvester's equation in place, for all entries at once. Says whether that worked."""
    n, m = x.shape
    system, pivots = np.zeros((n, m, n, m), x.dtype), np.empty(x.size, np.int32)
    for j in range(n):
        for i in range(m):
            for k in range(m):
                system[j, k, j, i] += a[i, k]
            for k in range(n):
                system[k, i, j, i] += b[k, j]
    return lapack.gesv(x.size, 1, system, x.size, pivots, x, x.size) == 0 and all_finite(x)


def _is_transpose(a: Array, b: Array) -> Any:
    differences = np.int64(a.size != b.size)
    for i in range(0 if differences else a.shape[0]):
        for j in range(a.shape[0]):
            differences += a[i, j] != b[j, i]
    return differences == 0


def _by_schur_forms(a: Array, b: Array, x: Array) -> None:
    """Bartels and Stewart's method, in place. Lyapunov's equation needs just one Schur form."""
    n, m = x.shape
    left, right = np.empty((2, m, m), x.dtype), np.empty((2, n, n), x.dtype)
    halfway, scale = np.empty((n, m), x.dtype), np.empty(1, x.dtype)
    _schur_form(a, left[0], left[1])
    is_lyapunov = _is_transpose(a, b)
    if not is_lyapunov:
        _schur_form(b, right[0], right[1])
    other, turn = left if is_lyapunov else right, TRANSPOSED if is_lyapunov else PLAIN
    lapack.gemm(TRANSPOSED, PLAIN, m, n, m, 1, left[1], m, x, m, 0, halfway, m)
    lapack.gemm(PLAIN, PLAIN, m, n, n, 1, halfway, m, other[1], n, 0, x, m)
    lapack.trsyl(PLAIN, turn, 1, m, n, left[0], m, other[0], n, x, m, scale)
    lapack.gemm(PLAIN, PLAIN, m, n, m, 1 / scale[0], left[1], m, x, m, 0, halfway, m)
    lapack.gemm(PLAIN, TRANSPOSED, m, n, n, 1, halfway, m, other[1], n, 0, x, m)


def sylvester(a: Array, b: Array, c: Array) -> None:
    """Solves `a x + x b = c`. As in SciPy, a singular equation is perturbed until it is not."""
    count, m, n = c.shape
    x = result(0, (count, n, m))
    for s in range(count):
        copy_transposed(c[s], x[s])
        if x[s].size > DecompositionParams.most_unknowns or not _as_one_system(a[s], b[s], x[s]):
            copy_transposed(c[s], x[s])
            _by_schur_forms(a[s], b[s], x[s])
