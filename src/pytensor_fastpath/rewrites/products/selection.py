"""Variable selection: a dense constant matrix whose columns are switched on by indicators."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.costs import is_worth_fusing
from pytensor_fastpath.dtypes import FLOATS, INTEGERS
from pytensor_fastpath.graphs.patterns import (
    op_of,
    scalar_op_of,
    scalar_value,
    squeezed,
    unshuffled,
    varying_axes,
)
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use
from pytensor_fastpath.rewrites.analysis.spellings import is_dot, rewrite_product
from pytensor_fastpath.rewrites.framework.factors import factorise
from pytensor_fastpath.rewrites.framework.remarks import Declined, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context
from pytensor_fastpath.rewrites.products import costs
from pytensor_fastpath.rewrites.products.ops import SelectedDot

# How far from a product its indicators are looked for.
_MAX_DEPTH = 4
_REARRANGEMENTS = (*compat.INDEX_READS, Reshape, SpecifyShape)


@dataclass(frozen=True)
class Selected(Operand):
    """Computes only the entries that `selector` keeps. With none, it skips the vector's zeros."""

    values: Any
    selector: list[Variable]  # of one vector, or empty
    context: Context

    @property
    def summary(self) -> str:
        return "has columns that indicators switch off, so they are skipped"

    @property
    def stored_bytes(self) -> int:
        return 2 * int(self.values.nbytes)

    def times(self, x: Variable, axis: int) -> Variable:
        analysed = self.context.analysed  # so that a product and its gradient share their arrays
        matrix = analysed(np.asarray, self.values.T if self.selector else self.values, x.dtype)
        # The copy is flat, or PyTensor would merge it with an equal constant of another layout.
        arrays = matrix, analysed(np.ravel, matrix.T)
        return SelectedDot()(x, *map(pt.constant, arrays), *map(squeezed, self.selector))

    def transposed_times(self, x: Variable, axis: int) -> Variable:
        return replace(self, values=self.values.T).times(x, axis)


def _factors(x: Variable) -> list[Variable]:
    """Arrays that broadcast against `x`, which is zero wherever one of them is."""
    factors = list(factorise(x).above)
    for test, then, otherwise in (y.owner.inputs for y in tuple(factors) if _is_switch(y)):
        if scalar_value(otherwise) == 0 or scalar_value(then) == 0:
            factors.append(test if scalar_value(otherwise) == 0 else pt.eq(test, 0))
    return factors


def _is_switch(x: Variable) -> bool:
    return isinstance(scalar_op_of(x), ps.Switch)


def _is_discrete(x: Variable) -> bool:
    """Whether it holds integers or booleans, or is one operation on such, as `1.0 - used` is."""
    sources = x.owner.inputs if scalar_op_of(x) and x.dtype in FLOATS else [x]
    return all(y.dtype in ("bool", *INTEGERS) or isinstance(y, Constant) for y in sources)


def _indicators(x: Variable, depth: int = _MAX_DEPTH) -> list[Variable]:
    """The discrete vectors that may change, and whose zeros are zeros of the vector `x`."""
    source, axes = unshuffled(x)
    if len(axes) != 1 or isinstance(source, Constant):
        return []
    if _is_discrete(source):
        return [source]
    parts = dict.fromkeys(_factors(source) if depth else ())
    return [y for part in parts if part is not source for y in _indicators(part, depth - 1)]


def _may_be_switched_off(x: Variable, depth: int = _MAX_DEPTH) -> bool:
    """Whether indicators reach some entries, as beside an intercept. A wrong yes is harmless."""
    source, _ = unshuffled(x)
    if isinstance(op := op_of(source), Join):
        parts = compat.join_parts(source.owner)[1]
    else:
        parts = source.owner.inputs[:1] if isinstance(op, _REARRANGEMENTS) else []
    return bool(_indicators(x)) or any(depth and _may_be_switched_off(y, depth - 1) for y in parts)


def _in_every_reader(x: Variable, context: Context, depth: int = _MAX_DEPTH) -> list[Variable]:
    """The indicators that switch off an entry of the vector `x`, whatever reads it."""
    by_reader = []
    for reader in context.clients(x):
        op = getattr(reader.op, "scalar_op", reader.op)
        if isinstance(op, ps.Switch) and x not in reader.inputs[::2]:
            scales = reader.inputs[:1]
        elif isinstance(op, ps.Switch) and x not in reader.inputs[:2]:
            scales = [pt.eq(reader.inputs[0], 0)]
        elif isinstance(op, ps.Mul | ps.Neg | DimShuffle | SpecifyShape):
            scales = [y for y in reader.inputs if y is not x]
        else:
            return []
        if len(varying_axes(out := reader.outputs[0])) != 1:
            return []
        later = _in_every_reader(out, context, depth - 1) if depth else []
        by_reader.append([y for scale in scales for y in _indicators(scale)] + later)
    first, *others = by_reader or [[]]
    return [y for y in first if all(y in found for found in others)]


def _parts(node: Apply) -> Iterator[tuple[Variable, list[bool]]]:
    """Yields each factor of a product, and which of its varying axes are summed."""
    if isinstance(node.op, OpFromGraph):  # an einsum is only inlined, so its axes do not matter
        yield from ((x, [True]) for x in node.inputs)
        return
    ndim = node.inputs[0].ndim
    summed = [node.op.axis] if isinstance(node.op, Sum) else [[ndim - 1], [ndim - 2]]
    for operand, axes in zip(node.inputs, summed, strict=True):
        source, places = unshuffled(operand)
        place_of = dict(zip(varying_axes(source), places, strict=True))
        for factor in _factors(source):
            yield factor, [place_of.get(axis) in axes for axis in varying_axes(factor)]


def _is_finite(values: Any) -> bool:
    return bool(np.isfinite(values).all())


def selected_product(node: Apply, context: Context) -> Outcome:
    is_sum = isinstance(node.op, Sum) and len(varying_axes(node.inputs[0])) == 2
    is_product = is_sum or is_dot(node) or isinstance(node.op, OpFromGraph)
    is_dense = all(isinstance(x.type, DenseTensorType) for x in (*node.outputs, *node.inputs))
    if context.backend is Backend.JAX or not (is_product and is_dense):
        return None
    if not (vectors := [x for x in node.outputs if len(varying_axes(x)) == 1]):
        return None
    parts = list(_parts(node))
    selectors = [y for x, is_summed in parts if is_summed == [False] for y in _indicators(x)]
    selectors += _in_every_reader(vectors[0], context)
    summed = (x for x, is_summed in parts if is_summed == [True])
    if not (selectors or any(map(_may_be_switched_off, summed))):
        return None
    # A block of a joined matrix would need its own part of the selector.
    whole = [unshuffled(x)[0] for x, _ in parts]

    def recognise(matrix: Variable, use: Use) -> Operand | Declined | None:
        if not isinstance(matrix, Constant) or matrix not in whole:
            return None
        rows, columns = (values := matrix.data.squeeze()).shape
        if use.dtype not in FLOATS or use.skips_zeros or is_worth_fusing(rows, columns, 1):
            return None
        if values.size > costs.MAX_SELECTED:
            return Declined("the matrix is too large to keep a copy of it by columns")
        if not context.analysed(_is_finite, values):
            return Declined("the matrix is not finite, so a column that is switched off may count")
        return Selected(values, selectors[:1], context)

    return rewrite_product(node, context, recognise)
