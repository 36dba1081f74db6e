"""Looks through transposes, casts, scalings and joins for a matrix that a family knows."""

from dataclasses import replace

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.tensor.basic import Join

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import (
    op_of,
    scalar_op_of,
    scalar_value,
    squeezed,
    unshuffled,
    varying_axes,
)
from pytensor_fastpath.rewrites.analysis.operand import (
    Blocks,
    Dense,
    Operand,
    Recogniser,
    Scaled,
    Use,
)
from pytensor_fastpath.rewrites.framework.factors import Factors, factorise
from pytensor_fastpath.rewrites.framework.remarks import Declined
from pytensor_fastpath.rewrites.framework.rule import Context, Stage
from pytensor_fastpath.rewrites.framework.values import is_data


def describe(matrix: Variable, use: Use, recognise: Recogniser) -> Operand | Declined | None:
    """Describe a variable as the matrix over its two varying axes."""
    source, axes = unshuffled(matrix)
    if len(axes) != 2 or source.dtype.startswith("complex"):
        return None
    operand = (
        recognise(source, use)
        or _cast(source, use, recognise)
        or _scaled(source, use, recognise)
        or _joined(source, use, recognise)
    )
    return operand.T if isinstance(operand, Operand) and axes[0] > axes[1] else operand


def through_product(use: Use, dtype: str, others: Factors) -> Use | None:
    """The `Use` of a matrix that `others` scale in `dtype`, or None if they must stay on it."""
    if dtype == use.dtype or dtype in FLOATS:
        return use
    # The product would wrap in its narrower dtype, unless it is just one factor or zero.
    return replace(use, binary_only=True) if len(others) <= 1 else None


def _cast(matrix: Variable, use: Use, recognise: Recogniser) -> Operand | Declined | None:
    if not isinstance(scalar_op_of(matrix), ps.Cast):
        return None
    [source] = matrix.owner.inputs
    if np.can_cast(source.dtype, matrix.dtype):
        return describe(source, use, recognise)
    return describe(source, replace(use, binary_only=True), recognise)


def _scaled(matrix: Variable, use: Use, recognise: Recogniser) -> Operand | Declined | None:
    axes = varying_axes(matrix)
    for base, others in factorise(matrix).splits():
        others = others.where(lambda factor: scalar_value(factor) != 1)
        if base is matrix or any(len(varying_axes(factor)) > 1 for factor in others):
            return None
        inner_use = through_product(use, matrix.dtype, others)
        if inner_use is None or (others and (use.binary_only or use.skips_zeros)):
            return None
        operand = describe(base, inner_use, recognise)
        if not (isinstance(operand, Operand) and others):
            return operand
        rows = others.where(lambda factor: axes[0] in varying_axes(factor))
        columns = others.where(lambda factor: axes[0] not in varying_axes(factor))
        scaled = Scaled(
            operand,
            rows.map(squeezed),
            columns.map(squeezed),
            awaits_gradient=use.context.stage is Stage.MODEL,
        )
        return None if _can_wait(scaled, use.context) else scaled
    return None


def _can_wait(scaled: Scaled, context: Context) -> bool:
    """Whether the product is better rewritten later, together with its gradient.

    Scales that hold parameters cannot wait, as their gradient would need the whole matrix.
    """
    if not scaled.awaits_gradient or not any(map(scaled.scales_sums, (0, 1))):
        return False
    return all(context.walked(is_data, x) for x in scaled.rows * scaled.columns)


def _joined(matrix: Variable, use: Use, recognise: Recogniser) -> Operand | Declined | None:
    if not isinstance(op_of(matrix), Join) or matrix.ndim != 2:
        return None
    axis, parts = compat.join_parts(matrix.owner)
    if axis is None or use.binary_only or use.skips_zeros or use.dtype not in FLOATS:
        return None
    parts = parts if axis == 1 else [part.T for part in parts]
    operands = [describe(part, use, recognise) for part in parts]
    if not any(isinstance(block, Operand) for block in operands):
        return next(filter(None, operands), None)
    widths = [part.type.shape[1] for part in parts]
    if widths.count(None) > 1 or 0 in widths:
        return Declined(
            "the widths of the joined blocks are not known at compile time",
            "fix them with pt.specify_shape, or multiply block by block",
        )
    if any(part.type.shape[0] == 1 for part in parts):
        return None
    blocks = [
        b if isinstance(b, Operand) else Dense(p) for b, p in zip(operands, parts, strict=True)
    ]
    return Blocks(blocks, widths) if axis == 1 else Blocks(blocks, widths).T
