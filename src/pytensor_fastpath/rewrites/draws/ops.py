"""A square root of a covariance matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from scipy import linalg

from pytensor_fastpath.compiler.library.factorisations import copy_triangle
from pytensor_fastpath.compiler.runtime.programs import KernelSource, specialise
from pytensor_fastpath.compiler.subset.language import Array, result
from pytensor_fastpath.compiler.subset.lapack import UPPER, VECTORS, potrf, syev
from pytensor_fastpath.link.op import NativeOp

_NOT_SQUARE = "a covariance matrix must be square"
# The entries of workspace that `syev` gets for each row of the matrix.
_WORK = 40


def covariance_root(matrix: Array) -> None:
    n = matrix.shape[0]
    if matrix.shape[1] != n:
        raise ValueError(_NOT_SQUARE)
    out = result(0, (n, n))
    copy_triangle(matrix, True, out)
    if n == 0 or potrf(UPPER, n, out, n) == 0:
        return
    vectors, values = np.empty((n, n), np.float64), np.empty(n, np.float64)
    copy_triangle(matrix, True, vectors)
    failure = syev(
        VECTORS, UPPER, n, vectors, n, values, np.empty(_WORK * n, np.float64), _WORK * n
    )
    for i in range(n):
        for j in range(n):
            out[i, j] = np.nan if failure else vectors[j, i] * np.sqrt(abs(values[j]))


class CovarianceRoot(NativeOp):
    """A root A with `A @ A.T == matrix`: Cholesky's factor, or if that fails, from eigenvectors.

    An eigenvalue that rounding has made negative counts with its magnitude, as in an SVD.
    """

    __props__ = ()
    gufunc_signature = "(n,n)->(n,n)"

    def make_node(self, matrix: Variable) -> Apply:
        matrix = matrix.astype("float64")
        return Apply(self, [matrix], [matrix.type()])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [(shapes[0][0],) * 2]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        [matrix] = inputs
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(_NOT_SQUARE)
        root, failure = (
            linalg.lapack.dpotrf(matrix, lower=True) if matrix.size else (matrix.copy(), 0)
        )
        if failure:
            values, vectors, failure = linalg.lapack.dsyev(matrix, lower=True)
            root = vectors * np.sqrt(abs(values)) * (np.nan if failure else 1)
        outputs[0][0] = root

    def source(self, node: Apply) -> KernelSource:
        return specialise(covariance_root)
