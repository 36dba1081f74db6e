"""Matrices that may change between calls, of which only the dtype is known."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import TypeCastingOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.variable import TensorConstant

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of, squeezed, static_bytes
from pytensor_fastpath.rewrites.analysis import costs as linear_costs
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use
from pytensor_fastpath.rewrites.framework.remarks import Declined
from pytensor_fastpath.rewrites.framework.rule import Backend
from pytensor_fastpath.rewrites.products import costs
from pytensor_fastpath.rewrites.products.analysis import background_share
from pytensor_fastpath.rewrites.products.constant import as_sparse_constant
from pytensor_fastpath.rewrites.products.ops import MaskDot

_MIN_SPARSITY_TO_REPORT = 0.85


@dataclass(frozen=True)
class Mask(Operand):
    mask: Variable

    @property
    def summary(self) -> str:
        return "is boolean, so it is read in place and not converted to floats"

    @property
    def stored_bytes(self) -> int | None:
        return static_bytes(self.mask)

    def times(self, x: Variable, axis: int) -> Variable:
        return pt.moveaxis(MaskDot(x.ndim - 1)(pt.moveaxis(x, axis, -1), self.mask), -1, axis)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return Mask(self.mask.T).times(x, axis)


def as_mask(matrix: Variable, use: Use) -> Operand | Declined | None:
    # Stock fuses a computed mask with its cast or its sum.
    if isinstance(matrix, Constant) or scalar_op_of(matrix) is not None:
        return None
    if matrix.dtype != "bool" or use.context.backend is Backend.JAX or use.dtype not in FLOATS:
        return _missed_structure(matrix, use)
    if use.vectors is None or use.vectors > costs.MASK_MAX_VECTORS:
        return Declined(
            "the boolean matrix may multiply many vectors at once, where BLAS repays the cast",
            f"if they are at most {costs.MASK_MAX_VECTORS}, declare the operand's shape",
        )
    return Mask(squeezed(matrix))


def _missed_structure(matrix: Variable, use: Use) -> Declined | None:
    """A remark for `explain` alone, if the present values would be rewritten as a constant."""
    while isinstance(op_of(matrix), TypeCastingOp):  # as from the named dimensions of `pm.dims`
        [matrix] = matrix.owner.inputs
    if not isinstance(matrix, SharedVariable):
        return None
    present = matrix.container.value  # `get_value` would keep the graph from being reused
    values = np.squeeze(present)
    if values.ndim != 2 or values.size < linear_costs.TINY_MATRIX:
        return None
    if background_share(values, zero=False) < _MIN_SPARSITY_TO_REPORT:
        return None
    if not isinstance(as_sparse_constant(TensorConstant(matrix.type, present), use), Operand):
        return None
    name = f"matrix {matrix.name!r}" if matrix.name else "matrix"
    return Declined(
        f"the {name} is pm.Data or a shared variable, so it may change",
        "make it a plain array, or index by its labels. If it is a pm.Data, sampling fixes it, "
        "and so does fastpath.freeze(model)",
    )
