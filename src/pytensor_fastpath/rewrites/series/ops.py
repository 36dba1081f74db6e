"""Placeholders for a covariance in time, for its factor, and for their gradients.

They keep PyMC's rewrites from folding an n x n array. The compile, which knows the backend and the
data, replaces each by the filter or by the dense form.
"""

from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compat import CompatibleOp
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.graphs.patterns import substitute
from pytensor_fastpath.rewrites.series.filters import KernelTerm, dense_covariance, filtered

# For each term, the number of its coefficients, and whether it has a sharpness.
Layout = tuple[tuple[int, bool], ...]


def count_states(layout: Layout) -> int:
    return sum(size for size, _ in layout)


def flattened(terms: Sequence[KernelTerm]) -> tuple[Layout, list[Variable]]:
    layout = tuple((len(term.coefficients), term.sharpness is not None) for term in terms)
    numbers = (x for coefficients, *others in terms for x in (*coefficients, *others))
    return layout, [x for x in numbers if x is not None]


def terms_of(layout: Layout, numbers: Sequence[Variable]) -> list[KernelTerm]:
    rest = iter(numbers)
    return [
        KernelTerm(list(islice(rest, size)), *islice(rest, 2 + is_sharp))
        for size, is_sharp in layout
    ]


class SeriesOp(CompatibleOp):
    """Its first inputs are the times and the variances of the noise."""

    is_placeholder = True

    def expand(self, inputs: Sequence[Variable], is_dense: bool) -> list[Variable]:
        raise NotImplementedError

    def decompose(self, *inputs: Variable) -> list[Variable]:
        return self.expand(inputs, is_dense=True)

    def do_constant_folding(self, fgraph: Any, node: Apply) -> bool:
        return False

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        function = _interpreted(self, len(outputs), *(x.type for x in node.inputs))
        for cell, value in zip(outputs, function(*inputs), strict=True):
            cell[0] = value

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        read = [k for k, g in enumerate(cotangents) if not isinstance(g.type, DisconnectedType)]
        return SeriesPullback(self, tuple(read))(*inputs, *(cotangents[k] for k in read))


def dense_graph(
    op: SeriesOp, types: Sequence[Any], read: Sequence[int]
) -> tuple[list[Variable], list[Variable]]:
    """Inputs of these types, and those of the dense form's outputs that are `read`."""
    outputs = op.decompose(*(inputs := [kind() for kind in types]))
    return inputs, [outputs[k] for k in read]


@cache
def _interpreted(op: SeriesOp, count: int, *types: Any) -> Any:
    return Subgraph.between(*dense_graph(op, types, range(count))).interpreter()


class SeriesCovariance(SeriesOp):
    """(times, noise, *the terms' numbers) -> the matrix"""

    __props__ = ("layout",)

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [pt.tensor(dtype="float64", shape=inputs[0].type.shape * 2)])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [(*shapes[0], *shapes[0])]

    def expand(self, inputs: Sequence[Variable], is_dense: bool) -> list[Variable]:
        times, noise, *numbers = inputs
        return [dense_covariance(times, noise, terms_of(self.layout, numbers))]


class SeriesFactor(SeriesOp):
    """(times, noise, *the terms' numbers, x) -> the factor's diagonal, and its product or solve"""

    __props__ = ("layout", "solves", "is_sorted")

    def __init__(self, layout: Layout, solves: bool, is_sorted: bool) -> None:
        self.layout, self.solves, self.is_sorted = layout, solves, is_sorted

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [inputs[0].type(), inputs[-1].type()])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [shapes[0], shapes[-1]]

    def expand(self, inputs: Sequence[Variable], is_dense: bool) -> list[Variable]:
        times, noise, *numbers, operand = inputs
        terms = terms_of(self.layout, numbers)
        if not is_dense:
            return filtered(times, noise, terms, operand, self.solves)
        factor = pt.linalg.cholesky(dense_covariance(times, noise, terms))
        if self.solves:
            return [factor.diagonal(), pt.linalg.solve_triangular(factor, operand, lower=True)]
        return [factor.diagonal(), pt.dot(factor, operand)]


class SeriesPullback(SeriesOp):
    """(*an Op's inputs, *the cotangents of the outputs that are `read`) -> the inputs' gradients"""

    __props__ = ("op", "read")

    def __init__(self, op: SeriesOp, read: tuple[int, ...]) -> None:
        self.op, self.read = op, read

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [x.type() for x in inputs[: -len(self.read)]])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return list(shapes[: -len(self.read)])

    def expand(self, inputs: Sequence[Variable], is_dense: bool) -> list[Variable]:
        # Fresh variables, since one input may be computed from another.
        fresh = [x.type() for x in inputs]
        primals, cotangents = fresh[: -len(self.read)], fresh[-len(self.read) :]
        outputs = self.op.expand(primals, is_dense)
        # Copies, since a known gradient would override what one output passes to another.
        known = {outputs[k].copy(): g for k, g in zip(self.read, cotangents, strict=True)}
        gradients = pytensor.grad(None, primals, known_grads=known, disconnected_inputs="ignore")
        return substitute(gradients, dict(zip(fresh, inputs, strict=True)))
