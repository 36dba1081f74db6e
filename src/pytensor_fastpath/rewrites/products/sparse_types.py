"""Products with a matrix of `pytensor.sparse`, as Ops that a kernel can call."""

import sys
from collections.abc import Iterator

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import op_of
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, graph_rule
from pytensor_fastpath.rewrites.products.ops import SparseDot, VariableSparseDot


def _is_dense(x: Variable) -> bool:
    return not hasattr(x.type, "format")


def _product(node: Apply) -> Variable | None:
    from pytensor import sparse

    [out], (left, right) = node.outputs, node.inputs
    if _is_dense(left) == _is_dense(right) or out.dtype not in FLOATS:
        return None
    # x @ A applies the transpose of A along the last axis of x.
    is_transposed = _is_dense(left)
    matrix, x, axis = (right, left, left.ndim - 1) if is_transposed else (left, right, 0)
    x = x.astype(out.dtype)
    while isinstance(op_of(matrix), sparse.Transpose):
        matrix, is_transposed = matrix.owner.inputs[0], not is_transposed
    if matrix.type.format not in ("csr", "csc"):
        return None
    if isinstance(matrix, Constant):
        try:
            (data := matrix.data.copy()).check_format()
        except ValueError:
            return None
        return SparseDot(axis).apply(data.T if is_transposed else data, x)
    values, labels, starts, shape = sparse.csm_properties(matrix)
    is_csr = matrix.type.format == "csr"
    op = VariableSparseDot(axis, by_columns=is_csr == is_transposed)
    return op(x, starts, labels, shape[int(is_csr)].astype("int64"), values.astype(out.dtype))


@graph_rule("products", Stage.BEFORE_BLAS)
def sparse_matrix_product(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """sparse.dot(A, x) -> a sparse loop within the kernel"""
    sparse = sys.modules.get("pytensor.sparse.math")  # no graph holds its Ops before its import
    if sparse is None or not context.is_native:
        return
    for node in context.fgraph.toposort():
        is_product = type(node.op) in (sparse.Dot, sparse.StructuredDot)
        if is_product and (new := _product(node)) is not None:
            yield node.outputs[0], Fired([pt.specify_shape(new, node.outputs[0].type.shape)])
