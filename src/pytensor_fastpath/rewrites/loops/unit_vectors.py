"""The gradient of `losses[i]` starts from a unit vector, of which only one row needs computing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import IncSubtensor

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import is_zeros, op_of, shape_of, substitute
from pytensor_fastpath.rewrites.analysis.spellings import is_dot


@dataclass(frozen=True)
class OneRow:
    """An array of zeros but for the place `label` along `axis`."""

    axis: int
    label: Variable
    values: Variable  # of length one along the axis
    is_checked: bool = False  # whether `values` raises for a label out of range

    def pick(self, x: Variable, axis: int) -> Variable:
        return pt.specify_broadcastable(compat.take(x, self.label[None], axis), axis)


def without_unit_vectors(outputs: list[Variable], rows: Sequence[Variable]) -> list[Variable]:
    """A step's graph, in which sums and products over a unit vector read only its nonzero row."""
    varying = set(rows)
    one_rows: dict[Variable, OneRow] = {}
    new: dict[Variable, Variable] = {}
    for node in toposort(outputs, blockers=rows):
        if varying.isdisjoint(node.inputs):
            continue
        varying.update(node.outputs)
        out = node.outputs[0]
        has_row = any(x in one_rows for x in node.inputs)
        result = _through(node, one_rows) if has_row else _written(node, varying)
        if isinstance(result, OneRow):
            one_rows[out] = result
        elif result is not None:
            new[out] = pt.specify_shape(result.astype(out.dtype), out.type.shape)
    return substitute(outputs, new)


def _written(node: Apply, varying: set[Variable]) -> OneRow | None:
    if not isinstance(node.op, IncSubtensor) or not is_zeros(base := node.inputs[0]):
        return None
    index = compat.indices_of(node)
    axes = [axis for axis, x in enumerate(index) if isinstance(x, Variable) and x in varying]
    if len(axes) != 1 or base.type.shape[axis := axes[0]] == 1:
        return None
    label, lengths = index[axis], shape_of(base)
    label = label.owner.inputs[0] if isinstance(op_of(label), ScalarFromTensor) else label
    index[axis], lengths[axis] = 0, 1
    values = pt.zeros(lengths, base.dtype)[tuple(index)].set(node.inputs[1])
    return OneRow(axis, pt.as_tensor(label), values)


def _through(node: Apply, one_rows: dict[Variable, OneRow]) -> OneRow | Variable | None:
    """The node's result: as one row, or whole if the node sums that row's axis away."""
    op, place = node.op, next(n for n, x in enumerate(node.inputs) if x in one_rows)
    row = one_rows[node.inputs[place]]
    if isinstance(op, Elemwise):
        return _elementwise(node, row, one_rows)
    if isinstance(op, DimShuffle) and row.axis in op.new_order:
        axis = op.new_order.index(row.axis)
        return replace(row, axis=axis, values=row.values.dimshuffle(op.new_order))
    if isinstance(op, Sum):
        axes = range(row.values.ndim) if op.axis is None else op.axis
        if row.axis in axes:
            return op(row.values) if row.is_checked else None
        return replace(row, axis=row.axis - sum(a < row.axis for a in axes), values=op(row.values))
    if is_dot(node) and all(x.ndim == 2 for x in node.inputs):
        other = node.inputs[1 - place]
        if row.axis == place:
            return replace(row, values=other @ row.values if place else row.values @ other)
        return row.values * row.pick(other, place) if other.type.shape[place] != 1 else None
    is_scatter = isinstance(op, (*compat.INDEX_WRITES, *compat.LABEL_WRITES))
    return _scattered(node, row) if is_scatter and place == 1 else None


def _elementwise(node: Apply, row: OneRow, one_rows: dict[Variable, OneRow]) -> OneRow | None:
    op = node.op.scalar_op
    aligned = {
        x: one_rows[x].values
        for x in node.inputs
        if x in one_rows and (one_rows[x].axis, one_rows[x].label) == (row.axis, row.label)
    }
    if isinstance(op, ps.Add | ps.Sub | ps.Neg | ps.Cast | ps.Identity):
        terms = node.inputs
    elif isinstance(op, ps.Switch | ps.Second):
        terms = node.inputs[1:]
    elif isinstance(op, ps.TrueDiv):
        terms = node.inputs[:1]
    elif isinstance(op, ps.Mul):
        terms = []
    else:
        return None
    if not all(x in aligned or is_zeros(x) for x in terms):
        return None
    picked = {
        x: row.pick(x, row.axis)
        for x in node.inputs
        if x not in aligned and x.type.shape[row.axis] != 1
    }
    values = node.op(*((aligned | picked).get(x, x) for x in node.inputs))
    is_read = bool(picked) and isinstance(op, ps.Mul | ps.TrueDiv)
    return replace(row, values=values, is_checked=row.is_checked or is_read)


def _scattered(node: Apply, row: OneRow) -> Variable | None:
    """The gradient of `levels[groups]` takes one group's share."""
    op, (base, amounts, *index) = node.op, node.inputs
    if op.set_instead_of_inc or getattr(op, "ignore_duplicates", False):
        return None
    if not isinstance(op, compat.LABEL_WRITES):
        index = compat.indices_of(node)
    groups = index[0]
    is_labels = isinstance(groups, Variable) and groups.ndim == 1 and "int" in groups.dtype
    if len(index) > 1 or not is_labels or row.axis != 0 or amounts.ndim != base.ndim:
        return None
    return base[groups[row.label]].inc(row.values[0])
