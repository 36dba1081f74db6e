"""The Op that makes one pass over all pairs, and its differentiable kind."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compiler.ir.kernels import Kernel, Signature
from pytensor_fastpath.compiler.programs import KernelSource
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.pairwise import algebra, evaluate, lowering, terms
from pytensor_fastpath.rewrites.pairwise.layout import Layout
from pytensor_fastpath.rewrites.pairwise.terms import PACKED, PAIR, RUNS, Kind, Leaf, Target, Term

_POLYNOMIAL: dict[str, Callable[..., Variable]] = {
    Kind.ADD: pt.add,
    Kind.SUB: pt.sub,
    Kind.MUL: pt.mul,
    Kind.SQR: pt.sqr,
}


class PairMap(NativeOp):
    """Computes the targets of a formula (see `terms`) in the precision `dtype`.

    The inputs are the leaves, with their axes in the order i, j, k. If anything is packed, a table
    of each row's first and last-plus-one column follows.
    """

    __props__ = ("formula", "dtype")

    def __init__(self, formula: tuple[Any, ...], dtype: str) -> None:
        self.formula, self.dtype = formula, dtype

    def __str__(self) -> str:
        targets = (f"{kind} to {kept or 'scalar'}" for _, kept, kind, *_ in self.formula[1])
        return f"{type(self).__name__}{{{', '.join(targets)}}}"

    def layout(self, inputs: Sequence[Variable]) -> Layout:
        return _layout(
            self.formula,
            self.dtype,
            tuple(x.type.shape for x in inputs),
            tuple(map(list(inputs).index, inputs)),
        )

    def make_node(self, *inputs: Variable) -> Apply:
        layout = self.layout(inputs)
        static = [x.type.shape for x in inputs]
        packed = [int(np.diff(inputs[-1].data).sum())] if RUNS in layout.axes else []
        shapes = layout.output_shapes(static, *packed)
        outputs = [
            pt.tensor(dtype=s.dtype, shape=n) for s, n in zip(layout.targets, shapes, strict=True)
        ]
        return Apply(self, inputs, outputs)

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return self.layout(node.inputs).output_shapes(shapes, self._packed_length(node))

    def _packed_length(self, node: Apply) -> int | None:
        outputs = zip(node.outputs, self.layout(node.inputs).targets, strict=True)
        return next((x.type.shape[0] for x, target in outputs if target.kept == PACKED), None)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        with np.errstate(all="ignore"):
            results = evaluate.by_numpy(self.layout(node.inputs), inputs)
        for output, result in zip(outputs, results, strict=True):
            output[0] = result

    def source(self, node: Apply) -> KernelSource:
        layout, packed = self.layout(node.inputs), self._packed_length(node)

        def build(signature: Signature, machine: Machine) -> Kernel:
            return lowering.lower(layout, [d for d, _ in signature.arguments], packed, machine)

        key = self.formula, self.dtype, layout.shapes, layout.twins, packed, lowering.limits()
        return KernelSource(key, build)


@cache
def _layout(
    formula: tuple[Any, ...], dtype: str, shapes: tuple[Any, ...], twins: tuple[int, ...]
) -> Layout:
    return Layout(terms.decode(formula), dtype, shapes, twins)


class PairPolynomial(PairMap):
    """One polynomial of the leaves, summed over the axes that are not kept.

    Its derivatives are of the same kind. Each leaf is an input of its own, used in one direction.
    """

    @property
    def gufunc_signature(self) -> str:
        [target] = terms.decode(self.formula)
        found = sorted(term.payload for term in terms.leaves([target.term]))
        return (
            ",".join(f"({','.join(part.axes)})" for part in found) + f"->({','.join(target.kept)})"
        )

    def polynomial(self, inputs: Sequence[Variable]) -> tuple[Term, list[Term], str]:
        """The summand, its leaves in the order of `inputs`, and the kept axes."""
        layout = self.layout(inputs)
        [target] = layout.targets
        parts = [terms.leaf(Slot(x), axes) for x, axes in zip(inputs, layout.axes, strict=True)]
        summand = target.term.args[0] if target.term.op is Kind.FEATURE_SUM else target.term
        bound = terms.substituted(
            summand, lambda t: parts[t.payload.source] if t.op is Kind.LEAF else None
        )
        return bound, parts, target.kept

    def decompose(self, *inputs: Variable) -> list[Variable]:
        layout = self.layout(inputs)
        # A length of one must match the others, not broadcast against them.
        shapes = (
            [layout.length(layout.shapes, a, layout.summands[0]) for a in axes]
            for axes in layout.axes
        )
        summand, _, kept = self.polynomial(list(map(pt.specify_shape, inputs, shapes)))
        values: dict[Term, Variable] = {}
        for term in terms.walk([summand]):
            if term.op is Kind.LEAF:
                values[term] = arranged(
                    term.payload._replace(source=term.payload.source.variable), "ijk"
                )
            elif term.op is Kind.CONSTANT:
                values[term] = pt.constant(term.value, dtype=self.dtype)
            else:
                values[term] = _POLYNOMIAL[term.op](*(values[arg] for arg in term.args))
        summed = [place for place, axis in enumerate("ijk") if axis not in kept]
        return [values[summand].sum(summed).astype(layout.targets[0].dtype)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        summand, parts, kept = self.polynomial(inputs)
        weight = terms.leaf(Slot(cotangents[0]), kept)
        return [
            _polynomial_sum(
                algebra.derivative(summand, part), weight, part.payload.axes, parts, self.dtype
            )
            for part in parts
        ]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        summand, parts, kept = self.polynomial(inputs)
        changes = [
            _polynomial_sum(
                algebra.derivative(summand, part),
                terms.leaf(Slot(t), part.payload.axes),
                kept,
                parts,
                self.dtype,
            )
            for part, t in zip(parts, tangents, strict=True)
            if not isinstance(t.type, DisconnectedType)
        ]
        return [sum(changes[1:], changes[0]) if changes else DisconnectedType()()]


class Slot:
    """A leaf's source that equals no other, even for the same variable."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable


def _polynomial_sum(
    slope: Term, weight: Term, kept: str, parts: list[Term], dtype: str
) -> Variable:
    term = terms.times(slope, weight)
    for part in parts:  # a leaf that the derivative lost may be the only one to give a length
        if not part.axes <= term.axes:
            zeros = terms.leaf(Slot(pt.zeros_like(part.payload.source.variable)), part.payload.axes)
            term = Term(Kind.ADD, term, zeros)
    return polynomial_sum(term, kept, dtype)


def polynomial_sum(term: Term, kept: str, dtype: str) -> Variable:
    """The sources of the leaves are `Slot`s."""
    found = terms.leaves([term])
    numbered = {part: terms.leaf(n, part.payload.axes) for n, part in enumerate(found)}
    term = terms.substituted(term, numbered.get)
    if "k" not in kept:
        term = Term(Kind.FEATURE_SUM, term)
    target = Target(term, kept, dtype=dtype if kept == "ij" else "float64")
    inputs = [part.payload.source.variable.astype(dtype) for part in found]
    return PairPolynomial(terms.encode([target]), dtype)(*inputs).astype(dtype)


def arranged(found: Leaf, axes: str) -> Variable:
    """A leaf's variable over `axes`, broadcasting along those that it lacks."""
    order = [found.axes.index(axis) if axis in found.axes else "x" for axis in axes]
    return found.source if found.axes == axes else found.source.dimshuffle(order)


def fuse(
    targets: Sequence[Target], dtype: str, lengths: dict[str, Any], runs: Variable | None
) -> list[Variable]:
    """The results of targets whose leaves are variables, from at most one node."""
    ready = {
        s: arranged(s.term.payload, "ij")
        for s in targets
        if s.kept == "ij" and s.term.op is Kind.LEAF and len(s.term.payload.axes) == 2
    }
    todo = [target for target in dict.fromkeys(targets) if target not in ready]
    inputs: list[Variable] = []
    numbered: dict[Term, Term] = {}
    for part in terms.leaves(target.term for target in todo):
        axes = "".join(sorted(part.payload.axes))
        x = arranged(part.payload, axes)
        known = [
            n if isinstance(n := lengths.get(axis), int) and axis != "k" else None for axis in axes
        ]
        if any(n is not None and n != own for n, own in zip(known, x.type.shape, strict=True)):
            x = pt.specify_shape(x, known)
        numbered[part] = terms.leaf(len(inputs), axes)
        inputs.append(x if part.axes >= PAIR else x.astype(dtype))
    if PACKED in (*(target.kept for target in todo), *(part.payload.axes for part in numbered)):
        inputs.append(runs)
    if todo:
        formula = terms.encode(
            [s._replace(term=terms.substituted(s.term, numbered.get)) for s in todo]
        )
        ready |= zip(todo, PairMap(formula, dtype)(*inputs, return_list=True), strict=True)
    return [ready[target] for target in targets]
