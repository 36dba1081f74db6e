"""The Op that makes one pass over all pairs, and its differentiable subclass."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.frontend.translation import translated
from pytensor_fastpath.compiler.ir.guards import require_supported, same
from pytensor_fastpath.compiler.ir.kernels import Kernel, Signature
from pytensor_fastpath.compiler.ir.lengths import SHORT
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.runtime.programs import KernelSource
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.graphs.patterns import shape_of
from pytensor_fastpath.link.op import NativeOp
from pytensor_fastpath.rewrites.pairwise import algebra, evaluate, lowering
from pytensor_fastpath.rewrites.pairwise.graphs import arranged, as_graph, from_graph
from pytensor_fastpath.rewrites.pairwise.layout import Layout
from pytensor_fastpath.rewrites.pairwise.values import (
    ADD,
    FEATURE_SUM,
    PACKED,
    PAIR,
    RUNS,
    PairValue,
    Target,
    leaf,
    leaves,
    substituted,
    times,
)
from pytensor_fastpath.stored import pairs as stored


class PairMap(NativeOp):
    """Computes the targets of a formula (see `values`) in the precision `dtype`.

    The inputs are the leaves, with their axes in the order i, j, k. If anything is packed, a table
    of each row's first and last-plus-one column follows.
    """

    __props__ = ("targets", "dtype")

    def __init__(self, targets: Sequence[Target], dtype: str) -> None:
        self.targets, self.dtype = tuple(targets), dtype

    def __str__(self) -> str:
        targets = (f"{x.reduction} to {x.kept or 'scalar'}" for x in self.targets)
        return f"{type(self).__name__}{{{', '.join(targets)}}}"

    @property
    def input_axes(self) -> list[str]:
        return [axes for _, axes, _ in sorted(x.leaf for x in leaves(x.term for x in self.targets))]

    def __getstate__(self) -> dict[str, Any]:
        shapes = ([None] * len(axes.replace(PACKED, "ij")) for axes in self.input_axes)
        inputs = [pt.tensor(dtype=self.dtype, shape=shape) for shape in shapes]
        lengths = {axis: pt.lscalar() for axis in "ij"}
        summands = as_graph([x.term for x in self.targets], inputs, lengths.__getitem__, self.dtype)
        return {
            "summands": Subgraph.between([*inputs, *lengths.values()], summands),
            "axes": self.input_axes,
            "results": [tuple(target[1:]) for target in self.targets],
            "dtype": self.dtype,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "formula" in state:
            steps, results = state["formula"]
            values = stored.values_of(steps, PairValue, leaf)
            targets = [Target(values[place], *rest) for place, *rest in results]
        else:
            inputs, summands = state["summands"].graph()
            read = {inputs[n]: leaf(n, axes) for n, axes in enumerate(state["axes"])}
            pairs = zip(from_graph(summands, read), state["results"], strict=True)
            targets = [Target(term, *rest) for term, rest in pairs]
        self.targets, self.dtype = tuple(targets), state["dtype"]

    def layout(self, inputs: Sequence[Variable]) -> Layout:
        shapes, twins = (x.type.shape for x in inputs), map(list(inputs).index, inputs)
        return _layout(self.targets, self.dtype, tuple(shapes), tuple(twins))

    def spelled_out(self, inputs: Sequence[Variable]) -> list[Variable]:
        """The outputs in terms of stock's Ops, which build every pair. Nothing may be packed."""
        layout = self.layout(inputs)

        def length(axis: str) -> Any:
            return layout.length(list(map(shape_of, inputs)), axis)

        summands = as_graph([x.term for x in self.targets], inputs, length, self.dtype)
        outputs = []
        for target, x in zip(self.targets, summands, strict=True):
            summed = [place for place, axis in enumerate("ijk") if axis not in target.kept]
            x = x if target.is_stored else x.astype("float64")
            outputs.append(getattr(x, target.reduction)(summed).astype(target.dtype))
        return outputs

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

        key = layout.text, self.dtype, layout.shapes, layout.twins, packed, lowering.limits()
        return KernelSource(key, build)


_layout = cache(Layout)


@translates(PairMap)
def _without_tiles(node: Apply, op: PairMap, *args: Value) -> list[Value]:
    """Joins the fused kernel's loops if rows or columns are few. Otherwise the Op's kernel runs."""
    layout = op.layout(node.inputs)
    require_supported(set("".join(layout.axes)) == set("ij"), "it has features or runs")
    for _, places in layout.agreements():
        for n, axis in places:
            same(args[n].shape[axis], args[places[0][0]].shape[places[0][1]])
    lengths = [layout.length([x.shape for x in args], axis) for axis in "ij"]
    is_short = any(type(n) is int and n <= SHORT for n in lengths)
    require_supported(is_short and all(n > 0 for n in lengths), "it gains from tiles")
    inputs = [pt.tensor(dtype=x.dtype, shape=[None] * x.ndim) for x in args]
    return translated(inputs, op.spelled_out(inputs), args)


class PairPolynomial(PairMap):
    """One polynomial of the leaves, summed over the axes that are not kept.

    Its derivatives are such Ops too. Each leaf has an input of its own, read along fixed axes.
    """

    @property
    def gufunc_signature(self) -> str:
        inputs = ",".join(f"({','.join(axes)})" for axes in self.input_axes)
        return f"{inputs}->({','.join(self.targets[0].kept)})"

    def polynomial(self, inputs: Sequence[Variable]) -> tuple[PairValue, list[PairValue], str]:
        """The summand, its leaves in the order of `inputs`, and the kept axes."""
        layout = self.layout(inputs)
        [target] = layout.targets
        parts = [leaf(Slot(x), axes) for x, axes in zip(inputs, layout.axes, strict=True)]
        summand = target.term.args[0] if target.term.op == FEATURE_SUM else target.term
        bound = substituted(summand, lambda t: parts[t.leaf.source] if t.leaf else None)
        return bound, parts, target.kept

    def decompose(self, *inputs: Variable) -> list[Variable]:
        layout = self.layout(inputs)
        # A length of one must match the others, not broadcast against them.
        shapes = (
            [layout.length(layout.shapes, a, layout.summands[0]) for a in axes]
            for axes in layout.axes
        )
        return self.spelled_out(list(map(pt.specify_shape, inputs, shapes)))

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        summand, parts, kept = self.polynomial(inputs)
        weight = leaf(Slot(cotangents[0]), kept)
        return [
            _polynomial_sum(
                algebra.derivative(summand, part), weight, part.leaf.axes, parts, self.dtype
            )
            for part in parts
        ]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Variable]:
        summand, parts, kept = self.polynomial(inputs)
        changes = [
            _polynomial_sum(
                algebra.derivative(summand, part),
                leaf(Slot(t), part.leaf.axes),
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
    slope: PairValue, weight: PairValue, kept: str, parts: list[PairValue], dtype: str
) -> Variable:
    term = times(slope, weight)
    for part in parts:  # a leaf that the derivative lost may be the only one to give a length
        if not part.axes <= term.axes:
            zeros = leaf(Slot(pt.zeros_like(part.leaf.source.variable)), part.leaf.axes)
            term = PairValue(ADD, term, zeros)
    return polynomial_sum(term, kept, dtype)


def polynomial_sum(term: PairValue, kept: str, dtype: str) -> Variable:
    """`term` summed over the axes that are not kept. The sources of its leaves are `Slot`s."""
    term_leaves = leaves([term])
    numbered = {part: leaf(n, part.leaf.axes) for n, part in enumerate(term_leaves)}
    term = substituted(term, numbered.get)
    if "k" not in kept:
        term = PairValue(FEATURE_SUM, term)
    target = Target(term, kept, dtype=dtype if kept == "ij" else "float64")
    inputs = [part.leaf.source.variable.astype(dtype) for part in term_leaves]
    return PairPolynomial([target], dtype)(*inputs).astype(dtype)


def fuse(
    targets: Sequence[Target], dtype: str, lengths: dict[str, Any], runs: Variable | None
) -> list[Variable]:
    """The results of targets whose leaves are variables, from at most one node."""
    ready = {
        s: arranged(s.term.leaf, "ij")
        for s in targets
        if s.kept == "ij" and s.term.leaf and len(s.term.leaf.axes) == 2
    }
    todo = [target for target in dict.fromkeys(targets) if target not in ready]
    inputs: list[Variable] = []
    numbered: dict[PairValue, PairValue] = {}
    for part in leaves(target.term for target in todo):
        axes = "".join(sorted(part.leaf.axes))
        x = arranged(part.leaf, axes)
        static = [
            n if isinstance(n := lengths.get(axis), int) and axis != "k" else None for axis in axes
        ]
        if any(n is not None and n != m for n, m in zip(static, x.type.shape, strict=True)):
            x = pt.specify_shape(x, static)
        numbered[part] = leaf(len(inputs), axes)
        inputs.append(x if part.axes >= PAIR else x.astype(dtype))
    if PACKED in (*(target.kept for target in todo), *(part.leaf.axes for part in numbered)):
        inputs.append(runs)
    if todo:
        formula = [s._replace(term=substituted(s.term, numbered.get)) for s in todo]
        ready |= zip(todo, PairMap(formula, dtype)(*inputs, return_list=True), strict=True)
    return [ready[target] for target in targets]
