"""Finds the degree of the steps over rows, as polynomials in their data."""

from collections.abc import Sequence

import pytensor.scalar as ps
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, Join, Split
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import (
    is_from_pytensor,
    scalar_op_of,
    scalar_value,
)
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd
from pytensor_fastpath.rewrites.likelihoods.rows import Data, DataSet, Step, union

_LINEAR_IN_FIRST = (DimShuffle, Sum, Split, Alloc, SpecifyShape, CheckAndRaise, Subtensor)


def _monomials(step: Step) -> list[list[int]]:
    """The node as a sum of products of input positions. It is not polynomial in those left out."""
    node, places = step.node, list(step.roles)
    op, scalar_op = getattr(node.op, "core_op", node.op), scalar_op_of(node.outputs[0])
    # Means in float32 would be rounded, and integers may wrap.
    if node.outputs[0].dtype != "float64":
        return []
    if isinstance(scalar_op, ps.Add | ps.Sub | ps.Neg) or isinstance(op, Join):
        return [[place] for place in places]
    if isinstance(scalar_op, ps.Mul) or isinstance(op, Dot):
        return [places]
    is_square = isinstance(scalar_op, ps.Pow) and scalar_value(node.inputs[1]) == 2
    if is_square or isinstance(scalar_op, ps.Sqr):
        return [[0, 0]]
    if isinstance(scalar_op, ps.Switch):
        return [[1], [2]]
    if isinstance(scalar_op, ps.TrueDiv | ps.Cast):
        return [[0]]
    if isinstance(op, (*_LINEAR_IN_FIRST, *compat.INDEX_READS)):
        return [[0]]
    if isinstance(op, CumOp):
        return [[0]] if op.mode == "add" else []
    if isinstance(op, Gather | ScatterAdd):
        return [[0, 3]]
    if isinstance(op, compat.INDEX_WRITES):
        return [[0], [1]]
    solves = is_from_pytensor(op) and hasattr(op, "b_ndim")
    return [[1]] if solves and len(places) == 2 else []


class Polynomials:
    """Reads steps, in topological order, as polynomials whose coefficients may depend on data."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._terms: dict[Step, list[list[Step | Data]]] = {}
        self.nonlinear: DataSet = 0  # the data in which some step is not a polynomial
        self.unscaled: DataSet = 0  # the data that some step reads other than as a factor
        views: set[Step] = set()  # the steps that only transpose data
        for step in steps:
            monomials, operands = _monomials(step), step.operands
            self._terms[step] = [[operands[n] for n in term if n in operands] for term in monomials]
            places = {place for term in monomials for place in term}
            self.nonlinear |= union(x for place, x in operands.items() if place not in places)
            summands = (x for place, x in operands.items() if [place] in monomials)
            data = union(x for x in summands if isinstance(x, Data) or x in views)
            if data and isinstance(step.node.op, DimShuffle):
                views.add(step)
            else:
                self.unscaled |= data

    def of_degree(self, least: int, variables: DataSet) -> DataSet:
        """The variables that take part in a product of at least that degree in them."""
        degrees: dict[Step | Data, int] = {}
        factors = 0

        def degree(x: Step | Data) -> int:
            return degrees.get(x, 1) if x.data & variables else 0

        for step, terms in self._terms.items():
            degrees[step] = 0
            for term in terms:
                degrees[step] = max(degrees[step], total := min(sum(map(degree, term)), least))
                if total == least and sum(degree(x) > 0 for x in term) > 1:
                    factors |= union(term) & variables
        return factors
