"""Pads an `arange` whose length differs from step to step, as in a sum over each row's own cases.

The range gets the length of the longest, and each reduction over it masks the extra entries.
"""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import Alloc, ARange
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import (
    along,
    is_from_pytensor,
    op_name,
    op_of,
    scalar_value,
    substitute,
)
from pytensor_fastpath.graphs.walks import walked
from pytensor_fastpath.rewrites.framework.values import is_known, value_of
from pytensor_fastpath.rewrites.loops import costs
from pytensor_fastpath.rewrites.loops.body import NotVectorisable, ScanBody
from pytensor_fastpath.rewrites.loops.sequences import measured
from pytensor_fastpath.rewrites.loops.vectorise import StepBatch

# For each of stock's Ops that combines entries along axes, an entry that changes nothing.
_NEUTRAL = {"Sum": 0, "Prod": 1, "Min": np.inf}
_NEUTRAL |= dict.fromkeys(("Max", "LogSumExp", "Softmax", "LogSoftmax"), -np.inf)


class _Range(NamedTuple):
    count: Variable  # its length in one step
    longest: int


class _Padded(NamedTuple):
    axis: int
    range: _Range


def with_ranges_padded(values: list[Variable], steps: ScanBody) -> list[Variable]:
    padding = _Padding(steps)
    padding.add(values)
    if any(x in padding.padded for x in values):
        raise NotVectorisable("a shape differs from step to step")
    return [padding.new.get(x, x) for x in values]


class _Padding:
    def __init__(self, steps: ScanBody) -> None:
        self.steps = steps
        self.new = {row: row for row in steps.sequences}  # for each variable that varies by step
        self.padded: dict[Variable, _Padded] = {}
        self._ranges: dict[bytes, _Range] = {}  # by their lengths in all steps

    def add(self, outputs: list[Variable]) -> None:
        for node in toposort(outputs, blockers=list(self.new)):
            if any(x in self.new for x in node.inputs):
                self.new.update(zip(node.outputs, self._results(node), strict=True))

    def _results(self, node: Apply) -> list[Variable]:
        op, inputs = node.op, [self.new.get(x, x) for x in node.inputs]
        if isinstance(op, ARange):
            return [self._padded_range(node, inputs)]
        sources = {self.padded[x] for x in node.inputs if x in self.padded}
        if isinstance(op, Alloc):  # a gradient spreads a cotangent over the range
            added = node.outputs[0].ndim - inputs[0].ndim
            sources = {_Padded(axis + added, spanned) for axis, spanned in sources}
            for axis, length in enumerate(node.inputs[1:]):
                array, source_axis = measured(length) or (None, None)
                if array in self.padded and self.padded[array].axis == source_axis:
                    sources.add(source := _Padded(axis, self.padded[array].range))
                    inputs[1 + axis] = pt.constant(source.range.longest)
        if not sources:
            return node.outputs if inputs == node.inputs else op.make_node(*inputs).outputs
        if isinstance(op, OpFromGraph) and type(op).__name__ not in _NEUTRAL:
            return self._inlined(node)
        [(axis, spanned), *others] = sources
        if isinstance(op, Shape | Shape_i):
            lengths = [spanned.count if n == axis else x for n, x in enumerate(inputs[0].shape)]
            return [lengths[op.i] if isinstance(op, Shape_i) else pt.stack(lengths)]
        if others or not self._keeps_entries_apart(node, axis):
            inputs, kept_axis = _masked(node, inputs[0], axis, spanned)
        else:
            kept_axis = op.new_order.index(axis) if isinstance(op, DimShuffle) else axis
        if kept_axis is not None:
            self.padded |= dict.fromkeys(node.outputs, _Padded(kept_axis, spanned))
        return op.make_node(*inputs).outputs

    def _keeps_entries_apart(self, node: Apply, axis: int) -> bool:
        if isinstance(node.op, DimShuffle):
            return axis in node.op.new_order
        if isinstance(node.op, Alloc):
            array, _ = measured(node.inputs[1 + axis]) or (None, None)
            is_single = pt.atleast_Nd(node.inputs[0], n=node.outputs[0].ndim).type.shape[axis] == 1
            return array in self.padded and (is_single or node.inputs[0] in self.padded)
        fits = (x in self.padded or x.type.shape[axis] == 1 for x in node.inputs)
        return isinstance(node.op, Elemwise) and all(fits)

    def _inlined(self, node: Apply) -> list[Variable]:
        inputs, body = compat.fresh_body(node.op)
        self.add(results := substitute(body, dict(zip(inputs, node.inputs, strict=True))))
        pairs = zip(node.outputs, results, strict=True)
        self.padded |= {out: self.padded[x] for out, x in pairs if x in self.padded}
        return [self.new.get(x, x) for x in results]

    def _padded_range(self, node: Apply, inputs: list[Variable]) -> Variable:
        (start, stop, step), [out] = inputs, node.outputs
        count = pt.ceil(stop.astype("float64") - start)
        batch = StepBatch(self.steps.sequences, self.steps.count.variable())
        batch.add([count])
        if count not in batch.varying:  # it reads only the shapes of the rows
            return node.op(*inputs)
        counts = _with_constant_shapes(batch.stacked(count))
        if scalar_value(step) != 1 or not walked(is_known, counts):
            raise NotVectorisable("a range differs between steps, by more than fixed data says")
        lengths = value_of(counts)
        if not (lengths.size and lengths.min() >= 1):
            raise NotVectorisable("a range is empty in some step")
        if not lengths.max() / (lengths.mean() + costs.ENTRIES_PER_STEP) <= costs.MOST_PADDING:
            raise NotVectorisable("the lengths of a range differ too much between steps")
        spanned = _Range(count.astype("int64"), int(lengths.max()))
        self.padded[out] = _Padded(0, self._ranges.setdefault(lengths.tobytes(), spanned))
        # The extra entries repeat the last, so that they raise no error of their own.
        places = pt.minimum(np.arange(spanned.longest), spanned.count - 1)
        return (start + places).astype(out.dtype)


def _with_constant_shapes(x: Variable) -> Variable:
    """A scan cuts its sequences to the shortest, so that data reads the shapes of parameters."""
    shapes = {y: y.owner.inputs[0].type.shape for y in ancestors([x]) if type(op_of(y)) is Shape}
    static = {y: pt.constant(np.array(s, "int64")) for y, s in shapes.items() if None not in s}
    return substitute([x], static)[0]


def _masked(
    node: Apply, x: Variable, axis: int, spanned: _Range
) -> tuple[list[Variable], int | None]:
    """The input for a reduction or a softmax, and where its result has the padded axis."""
    op = node.op
    name = type(op).__name__ if is_from_pytensor(op) else None
    if name not in _NEUTRAL or x.dtype not in FLOATS:
        raise NotVectorisable(f"{op_name(op)} reads a range whose length differs between steps")
    axes = range(x.ndim) if op.axis is None else [n % x.ndim for n in np.atleast_1d(op.axis)]
    if axis in axes:
        is_inside = along(pt.lt(np.arange(spanned.longest), spanned.count), axis, x.ndim)
        x = pt.where(is_inside, x, np.array(_NEUTRAL[name], x.dtype))
    if node.outputs[0].ndim == x.ndim:
        return [x], axis
    return [x], None if axis in axes else axis - sum(n < axis for n in axes)
