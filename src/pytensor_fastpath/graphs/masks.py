"""Turns writes and sums under a mask into `where`, so that no length depends on the mask."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.shape import Shape
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import (
    is_from_pytensor,
    is_whole,
    op_of,
    substitute,
)

READS, WRITES = compat.INDEX_READS, (AdvancedIncSubtensor, *compat.LABEL_WRITES)
_IDENTITIES = {ps.Add: 0, ps.Mul: 1, ps.AND: 1, ps.OR: 0}


class IndexMask(NamedTuple):
    """An index whose nonzero `flags` select entries from `axis` on."""

    flags: Variable
    axis: int

    def equals(self, other: "IndexMask | None") -> bool:
        """Equal masks may be different variables, as stock has not yet merged a scan's step."""
        if other is None or other.axis != self.axis:
            return False
        return compat.is_same_graph(self.flags, other.flags)


# Gives an array if it is as long as a mask along the mask's axes, and else None.
Fitter = Callable[[Variable, IndexMask], Variable | None]


def is_open_mask(index: object) -> bool:
    """Whether an index is an array of booleans whose values are not known yet."""
    is_mask = isinstance(index, pt.TensorVariable) and index.dtype == "bool" and index.ndim > 0
    return is_mask and not isinstance(index, Constant)


def mask_of(node: Apply | None, op_types: tuple[type, ...]) -> IndexMask | None:
    """The mask of `x[:, mask]` or `x[:, *mask.nonzero()]`, unless it is a constant."""
    if node is None or type(node.op) not in op_types:
        return None
    indices = compat.indices_of(node)
    axis = next((n for n, index in enumerate(indices) if not is_whole(index)), 0)
    while is_whole(indices[-1]) and len(indices) > axis + 1:
        indices.pop()
    first, *others = indices = indices[axis:]
    if not all(isinstance(index, pt.TensorVariable) for index in indices):
        return None
    if isinstance(op_of(first), Nonzero) and indices == first.owner.outputs:
        return IndexMask(first.owner.inputs[0], axis)
    return IndexMask(first, axis) if is_open_mask(first) and not others else None


def _is_formula(x: Variable) -> bool:
    """Whether it is elementwise, and can neither raise nor loop for entries that a mask hides."""
    if not isinstance(op := op_of(x), Elemwise) or hasattr(op.scalar_op, "fgraph"):
        return False
    if not is_from_pytensor(op.scalar_op):
        return False
    return x.dtype[0] == "f" or not isinstance(op.scalar_op, ps.IntDiv | ps.Mod | ps.Pow)


def formula_of(x: Variable) -> list[Variable]:
    """The variables of the elementwise formula that ends in `x`, with its operands."""
    return list(walk([x], lambda y: y.owner.inputs if _is_formula(y) else None))


def _unmasked(x: Variable, mask: IndexMask, ndim: int, fitted: Fitter) -> Variable | None:
    """A formula of entries under the mask, for all entries. With those, it has `ndim` axes."""
    operands: dict[Variable, Variable] = {}
    for y in (y for y in formula_of(x) if not _is_formula(y)):
        aligned = pt.atleast_Nd(y, n=ndim)
        if aligned.type.shape[mask.axis] == 1:
            whole = pt.expand_dims(
                aligned, tuple(range(mask.axis, mask.axis + mask.flags.ndim - 1))
            )
        elif y.ndim == ndim and mask.equals(mask_of(y.owner, READS)):
            whole = fitted(y.owner.inputs[0], mask)
        else:
            whole = None
        if whole is None:
            return None
        operands[y] = whole
    for node in toposort([x], blockers=list(operands)):
        results = node.op.make_node(*(operands[y] for y in node.inputs)).outputs
        operands.update(zip(node.outputs, results, strict=True))
    return operands[x]


def _where(mask: IndexMask, chosen: Variable, other: Variable) -> Variable:
    later_axes = chosen.ndim - mask.axis - mask.flags.ndim
    return pt.switch(pt.shape_padright(mask.flags, later_axes), chosen, other)


def _written(node: Apply, fitted: Fitter) -> Variable | None:
    if (mask := mask_of(node, WRITES)) is None or (base := fitted(node.inputs[0], mask)) is None:
        return None
    x, y = node.inputs[:2]
    values = _unmasked(y, mask, x.ndim - mask.flags.ndim + 1, fitted)
    if values is None or ps.upcast(x.dtype, y.dtype) != x.dtype or x.dtype == "bool":
        return None
    # Along the other axes, a write broadcasts by the lengths in a call, and a choice by the types.
    for axis, (n, m) in enumerate(zip(base.type.shape, values.type.shape, strict=True)):
        if not (0 <= axis - mask.axis < mask.flags.ndim or m == 1 or (m == n and n is not None)):
            return None
    return _where(mask, values if node.op.set_instead_of_inc else base + values, base)


def _mask_in(x: Variable) -> IndexMask | None:
    return next(filter(None, (mask_of(y.owner, READS) for y in formula_of(x))), None)


def _reduced(node: Apply, fitted: Fitter) -> Variable | None:
    [x], combine = node.inputs, type(node.op.scalar_op)
    if combine not in _IDENTITIES or (combine is ps.AND and x.dtype != "bool"):
        return None
    axes = range(x.ndim) if node.op.axis is None else node.op.axis
    if (mask := _mask_in(x)) is None or mask.axis not in axes:
        return None
    if (terms := _unmasked(x, mask, x.ndim, fitted)) is None:
        return None
    added = mask.flags.ndim - 1
    axes = [
        *(n + added * (n > mask.axis) for n in axes),
        *range(mask.axis + 1, mask.axis + 1 + added),
    ]
    identity = pt.constant(_IDENTITIES[combine], dtype=x.dtype)
    return node.op.clone(axis=tuple(sorted(axes)))(_where(mask, terms, identity))


def as_choice(node: Apply, fitted: Fitter) -> Variable | None:
    """x[m].set(f(y[m])) -> where(m, f(y), x), and f(y[m]).sum() -> where(m, f(y), 0).sum()"""
    return _reduced(node, fitted) if isinstance(node.op, CAReduce) else _written(node, fitted)


def _specified(x: Variable, mask: IndexMask) -> Variable | None:
    pairs = zip(x.type.shape[mask.axis :], mask.flags.type.shape, strict=False)
    if any(None not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    later_axes = x.ndim - mask.axis - mask.flags.ndim
    return pt.specify_shape(x, [*[None] * mask.axis, *mask.flags.shape, *[None] * later_axes])


def _counted(node: Apply, fitted: Fitter) -> Variable | None:
    """f(y[m]).shape -> [count_nonzero(m)], as a mean needs it"""
    [x] = node.inputs
    if (mask := _mask_in(x)) is None or (whole := _unmasked(x, mask, x.ndim, fitted)) is None:
        return None
    lengths = list(whole.shape)
    lengths[mask.axis : mask.axis + mask.flags.ndim] = [pt.neq(mask.flags, 0).sum(dtype="int64")]
    return pt.stack(lengths)


def with_choices(outputs: Sequence[Variable]) -> list[Variable]:
    """The graph with `as_choice` applied. It fails a shape check where a mask does not fit."""
    outputs = list(outputs)
    for node in toposort(outputs):
        rewritten = _counted if isinstance(node.op, Shape) else as_choice
        if (new := rewritten(node, _specified)) is not None:
            [old] = node.outputs
            return with_choices(substitute(outputs, {old: pt.specify_shape(new, old.type.shape)}))
    return outputs
