"""Sums of sparse matrices, whose weights may be parameters, as operands."""

from dataclasses import dataclass, replace

import pytensor.scalar as ps
from pytensor.graph.basic import Variable

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import scalar_op_of, varying_axes
from pytensor_fastpath.rewrites.analysis.describe import describe
from pytensor_fastpath.rewrites.analysis.one_hot import as_one_hot
from pytensor_fastpath.rewrites.analysis.operand import Derived, Operand, Summed, Use
from pytensor_fastpath.rewrites.framework.remarks import Declined
from pytensor_fastpath.rewrites.products.constant import as_sparse_constant
from pytensor_fastpath.rewrites.products.filled import as_filled

# Expanding repeats shared subexpressions, which could otherwise take exponential time.
_MAX_TERMS = 32


@dataclass(frozen=True)
class Negated(Derived):
    def times(self, x: Variable, axis: int) -> Variable:
        return -self.base.times(x, axis)

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return Negated(self.base.T).times(x, axis)


def as_sparse_sum(matrix: Variable, use: Use) -> Operand | Declined | None:
    budget = _MAX_TERMS

    def as_term(x: Variable, use: Use) -> Operand | Declined | None:
        nonlocal budget
        if operand := as_one_hot(x, use) or as_filled(x, use):
            return operand
        if x.owner is None:
            # Wait for a backend, which has prices, and for stock to combine the constants.
            return None if use.context.backend is None else as_sparse_constant(x, use)
        budget -= len(x.owner.inputs)
        return as_sum(x, use) if budget >= 0 else None

    def as_sum(x: Variable, use: Use) -> Operand | Declined | None:
        op = scalar_op_of(x)
        if not isinstance(op, ps.Add | ps.Sub) or use.binary_only or use.skips_zeros:
            return None
        if x.dtype == "bool" or "uint" in x.dtype + use.dtype:
            return None
        if any(varying_axes(y) != varying_axes(x) for y in x.owner.inputs):
            return None
        if x.dtype not in (*FLOATS, use.dtype):
            use = replace(use, binary_only=True)  # a few ones cannot wrap
        terms: list[Operand] = []
        for operand in x.owner.inputs:
            if not isinstance(term := describe(operand, use, as_term), Operand):
                return term
            if terms and isinstance(op, ps.Sub):
                term = Negated(term)
            terms.append(term)
        return Summed(terms)

    return as_filled(matrix, use) or as_sum(matrix, use)
