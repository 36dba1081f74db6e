"""Reads a covariance as a formula of constant matrices, and its gradient as sums of such formulas.

Each matrix of the graph gets a compressed form, with one entry for each label (see `labelling`).
The labels are known only once every constant has been met, so the constants enter as placeholders.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import Alloc, AllocDiag, ExtractDiag
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from pytensor_fastpath import compat
from pytensor_fastpath.blocks import Array
from pytensor_fastpath.graphs.patterns import (
    is_zeros,
    op_name,
    op_of,
    scalar_op_of,
    scalar_value,
    squeezed,
    varying_axes,
)
from pytensor_fastpath.graphs.walks import Walk, walked
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.framework.values import is_known, value_of
from pytensor_fastpath.rewrites.gaussian import costs

# What each axis of a variable is: "i" for the covariance's rows, "j" for its columns, "k" for
# features, or None if it broadcasts. A compressed form's axes are features, if any, then labels.
Roles = tuple[str | None, ...]
# A matrix that is linear in the gradient, as compressed terms: of the gradient, of its transpose.
GradientParts = dict[Roles, Variable]

_DISCONTINUOUS = (
    *(ps.LogicalComparison, ps.Sign, ps.Floor, ps.Ceil, ps.Trunc, ps.IntDiv, ps.Mod),
    *(ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.Cast),
)


class NotApplicable(Exception):
    """A Gaussian rule does not apply to the graph. The message says why."""


def _operand_roles(x: Variable, roles: Roles) -> Roles:
    """The roles of an operand, which may broadcast, or lack leading axes."""
    trailing = roles[len(roles) - x.ndim :]
    return tuple(None if n == 1 else role for role, n in zip(trailing, x.type.shape, strict=True))


def _has_pairs(roles: Roles) -> bool:
    return "i" in roles or "j" in roles


class Entries:
    """Compresses the variables that an n-by-n matrix is made from to `[rows, columns]`."""

    def __init__(self, n: int, context: Context, rows: Array, columns: Array) -> None:
        self.n, self.context, self.rows, self.columns = n, context, rows, columns
        self.constants: dict[Variable, Array] = {}  # each placeholder's values at [rows, columns]
        self.is_continuous = True  # whether nearly equal distances give nearly equal entries
        self._known: dict[Any, Variable] = {}

    def of(self, x: Variable, roles: Roles) -> Variable:
        return walked(self._compressed, x, _operand_roles(x, roles), known=self._known)

    def keys(self) -> Iterator[Array]:
        for values in self.constants.values():
            yield from np.atleast_2d(values)

    def placeholder(self, values: Array) -> Variable:
        for x, existing in self.constants.items():
            if existing.dtype == values.dtype and np.array_equal(existing, values):
                return x
        x = pt.tensor(dtype=values.dtype.name, shape=(*values.shape[:-1], None))
        self.constants[x] = values
        return x

    def on_diagonal(self, values: Variable) -> Variable:
        return pt.switch(self.placeholder(self.rows == self.columns), values, 0)

    def diagonal_places(self) -> Variable:
        return self.placeholder(np.where(self.rows == self.columns, self.rows, 0))

    def indices(self, node: Apply) -> list[Variable]:
        """The index arrays of `table[a[:, None], b]`, or of its gradient. They must be known."""
        index = compat.indices_of(node)
        indexes_every_axis = len(index) == node.inputs[0].ndim
        if not indexes_every_axis or not all(getattr(i, "dtype", "bool") != "bool" for i in index):
            raise NotApplicable("it is indexed by a slice or a mask")
        if not all(self.context.walked(is_known, i) for i in index):
            raise NotApplicable("it is indexed by labels that may change")
        return index

    def _compressed(self, x: Variable, roles: Roles) -> Walk[Variable]:
        if not _has_pairs(roles):
            return squeezed(x)[:, None] if "k" in roles else squeezed(x)
        if self.context.walked(is_known, x):
            return self._constant(x, roles)
        op, inputs = op_of(x), x.owner.inputs if x.owner else []
        if isinstance(op, Elemwise) and len(x.owner.outputs) == 1:
            self.is_continuous &= not _may_jump(x)
            operands = []
            for operand in inputs:
                operands.append((yield operand, _operand_roles(operand, roles)))
            return op(*operands)
        if isinstance(op, DimShuffle):
            places = dict(zip(op.new_order, roles, strict=True))
            return (yield inputs[0], tuple(map(places.get, range(inputs[0].ndim))))
        if isinstance(op, Alloc | SpecifyShape) and None not in inputs[0].type.shape:
            return with_feature_axis((yield inputs[0], _operand_roles(inputs[0], roles)), x, roles)
        if isinstance(op, Sum) and "k" not in roles and op.axis and len(op.axis) == 1:
            wider = _operand_roles(inputs[0], (*roles[: op.axis[0]], "k", *roles[op.axis[0] :]))
            summand = yield inputs[0], wider
            return (summand.sum(0) if "k" in wider else summand).astype(x.dtype)
        if isinstance(op, AllocDiag) and op.offset == 0 and sorted(roles, key=str) == ["i", "j"]:
            return self._diagonal(inputs[0])
        if isinstance(op, compat.INDEX_READS) and "k" not in roles:
            index = []
            for labels in self.indices(x.owner):
                index.append((yield labels, _operand_roles(labels, roles)))
            return inputs[0][tuple(index)]
        raise NotApplicable(f"it is made by {op_name(op)}" if op else "its points may change")

    def _constant(self, x: Variable, roles: Roles) -> Variable:
        if None in x.type.shape or np.prod(x.type.shape) >= costs.MAX_SORTED:
            raise NotApplicable("its constants are too large to compare")
        order = [roles.index(role) for role in "kij" if role in roles]
        values = np.moveaxis(value_of(x), order, range(len(order)))
        values = values.reshape(values.shape[: len(order)])
        places = [p for role, p in (("i", self.rows), ("j", self.columns)) if role in roles]
        return self.placeholder(values[(..., *places)])

    def _diagonal(self, vector: Variable) -> Variable:
        source = vector.owner.inputs[0] if isinstance(op_of(vector), Alloc) else vector
        if not varying_axes(source):
            return self.on_diagonal(squeezed(source))
        return self.on_diagonal(pt.specify_shape(vector, self.n)[self.diagonal_places()])


def with_feature_axis(entries: Variable, x: Variable, roles: Roles) -> Variable:
    """Repeats compressed entries for each feature, where `x` has broadcast to a feature axis."""
    if "k" not in roles or entries.ndim == 2:
        return entries
    if (features := x.type.shape[roles.index("k")]) is None:
        raise NotApplicable("the number of its features is unknown")
    return entries * pt.ones((features, 1), entries.dtype)


def _may_jump(x: Variable) -> bool:
    """Whether an elementwise result may jump, as its operands move by a rounding error."""
    op = scalar_op_of(x)
    if isinstance(op, ps.Cast) and x.dtype.startswith("float"):
        return False
    if isinstance(op, ps.GE | ps.LT) and scalar_value(x.owner.inputs[1]) == 0:
        return not _is_nonnegative(x.owner.inputs[0])  # stock's guard in `sqrt(x) ** 2`
    return isinstance(op, _DISCONTINUOUS)


def _is_nonnegative(x: Variable) -> bool:
    """Whether the form of `x` shows that it is not negative."""
    op = scalar_op_of(x)
    if isinstance(op, ps.Add):
        return all(map(_is_nonnegative, x.owner.inputs))
    least = scalar_value(x.owner.inputs[1] if isinstance(op, ps.Clip) else x)
    return isinstance(op, ps.Sqr | ps.Abs) or (least is not None and least >= 0)


class GradientSums:
    """Follows the gradient of a covariance to the sums over its entries that the graph takes."""

    def __init__(self, entries: Entries) -> None:
        self.entries, self.context = entries, entries.context
        self.parts: dict[Variable, GradientParts] = {}
        self.results: dict[Variable, Variable] = {}

    def follow(self, gradients: dict[Variable, Variable]) -> None:
        """Fills `results`. `gradients` maps each transposed gradient to its sums by label."""
        self.parts = {x: {("j", "i"): sums} for x, sums in gradients.items()}
        is_continuous = self.entries.is_continuous
        for node in self.context.fgraph.toposort():
            if any(x in self.parts for x in node.inputs):
                self._follow_node(node)
        # A gradient may jump at a kink in the kernel, but is as right on one side as on the other.
        self.entries.is_continuous = is_continuous
        if any(x in self.parts for x in self.context.fgraph.outputs):
            raise NotApplicable("the output is its whole gradient")

    def _follow_node(self, node: Apply) -> None:
        op, first, out = node.op, node.inputs[0], node.outputs[0]
        if len(node.outputs) > 1:
            parts = None
        elif isinstance(op, Elemwise):
            parts = self._elemwise(node)
        elif isinstance(op, DimShuffle):
            parts = {
                tuple(None if axis == "x" else roles[axis] for axis in op.new_order): sums
                for roles, sums in self.parts[first].items()
            }
        elif isinstance(op, Alloc | SpecifyShape) and first in self.parts:
            parts = {}
            for roles, sums in self.parts[first].items():
                wider = self._broadcast(roles, out)
                parts[wider] = with_feature_axis(sums, out, wider)
        elif isinstance(op, Sum):
            parts = self._summed(node)
        elif result := self._diagonal(node) or self._scattered(node):
            self.results |= dict(result)
            return
        else:
            parts = None
        if parts is None:
            raise NotApplicable(f"{op_name(op)} needs its whole gradient")
        if any(map(_has_pairs, parts)):
            if not all(map(_has_pairs, parts)):
                raise NotApplicable("its gradient is summed by rows")
            self.parts[out] = parts
        else:
            totals = [
                sums.sum(-1).dimshuffle([0 if role else "x" for role in roles])
                for roles, sums in parts.items()
            ]
            self.results[out] = sum(totals[1:], totals[0]).astype(out.dtype)

    def _broadcast(self, roles: Roles, out: Variable) -> Roles:
        roles = (None,) * (out.ndim - len(roles)) + roles
        new_axes = [axis for axis in varying_axes(out) if roles[axis] is None]
        if len(new_axes) > ({"i", "j"} == set(filter(None, roles))):
            raise NotApplicable("its gradient is broadcast")
        return tuple("k" if axis in new_axes else role for axis, role in enumerate(roles))

    def _elemwise(self, node: Apply) -> GradientParts | None:
        op, [out] = node.op.scalar_op, node.outputs
        gradient_inputs = [n for n, x in enumerate(node.inputs) if x in self.parts]
        if isinstance(op, ps.Add | ps.Sub | ps.Switch):
            # The Op is applied to each summand or branch in turn, with zeros for the others.
            terms = range(isinstance(op, ps.Switch), len(node.inputs))
            fits = gradient_inputs[0] in terms and all(
                n in gradient_inputs or is_zeros(node.inputs[n]) for n in terms
            )
        else:
            terms = range(0)
            linear_input = {ps.Mul: gradient_inputs[0], ps.Neg: 0, ps.TrueDiv: 0, ps.Second: 1}
            fits = gradient_inputs == [linear_input.get(type(op))]
        if not fits or out.dtype != "float64":
            return None
        parts: GradientParts = {}
        for place in gradient_inputs:
            for input_roles, sums in self.parts[node.inputs[place]].items():
                roles = self._broadcast(input_roles, out)
                operands = [
                    sums if n == place else 0 if n in terms else self.entries.of(x, roles)
                    for n, x in enumerate(node.inputs)
                ]
                part = sums if isinstance(op, ps.Add) else node.op(*operands)
                _add_part(parts, roles, with_feature_axis(part, out, roles))
        return parts

    def _summed(self, node: Apply) -> GradientParts:
        parts: GradientParts = {}
        for roles, sums in self.parts[node.inputs[0]].items():
            axes = range(len(roles)) if node.op.axis is None else node.op.axis
            kept = tuple(role for axis, role in enumerate(roles) if axis not in axes)
            _add_part(parts, kept, sums.sum(0) if "k" in roles and "k" not in kept else sums)
        return parts

    def _matrix_parts(self, x: Variable) -> GradientParts:
        parts = self.parts.get(x, {})
        return parts if all(sorted(roles, key=str) == ["i", "j"] for roles in parts) else {}

    def _diagonal(self, node: Apply) -> list[tuple[Variable, Variable]]:
        parts = self._matrix_parts(node.inputs[-1])
        if not parts or not takes_diagonal(node):
            return []
        [out], entries = node.outputs, self.entries
        sums = entries.on_diagonal(pt.add(*parts.values(), 0))
        clients = self.context.clients(out)
        if all(isinstance(client.op, Sum) and client.outputs[0].ndim == 0 for client in clients):
            return [(client.outputs[0], sums.sum()) for client in clients]
        return [(out, pt.zeros(entries.n, "float64")[entries.diagonal_places()].inc(sums))]

    def _scattered(self, node: Apply) -> list[tuple[Variable, Variable]]:
        op = node.op
        if (
            not isinstance(op, AdvancedIncSubtensor)
            or op.set_instead_of_inc
            or op.ignore_duplicates
        ):
            return []
        table, values = node.inputs[:2]
        if table in self.parts or values not in self.parts:
            return []
        index = self.entries.indices(node)
        selected = table[tuple(index)].type.broadcastable
        for roles, sums in self.parts[values].items():
            if "k" in roles or selected != values.type.broadcastable:
                return []
            table = table[tuple(self.entries.of(labels, roles) for labels in index)].inc(sums)
        return [(node.outputs[0], table)]


def _add_part(parts: GradientParts, roles: Roles, sums: Variable) -> None:
    parts[roles] = parts[roles] + sums if roles in parts else sums


def takes_diagonal(node: Apply) -> bool:
    if isinstance(node.op, ExtractDiag):
        return node.op.offset == 0
    if not isinstance(node.op, OpFromGraph) or len(node.inputs) != 3:
        return False
    source = node.inputs[1].owner
    is_diagonal = source is not None and isinstance(source.op, AllocDiag) and source.op.offset == 0
    return is_diagonal and compat.is_gradient_of(node, source)
