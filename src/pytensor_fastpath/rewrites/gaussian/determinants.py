"""Checks that a graph takes nothing from a Cholesky factor but its determinant and that gradient.

A sparse factor reorders the rows. That changes the factor's diagonal, but not those two results.
"""

from typing import Any

import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.basic import Alloc, ExtractDiag
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Prod, Sum
from pytensor.tensor.math import Any as AnyTrue
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from pytensor_fastpath.graphs.patterns import (
    is_zeros,
    op_of,
    scalar_op_of,
    scalar_value,
    varying_axes,
)
from pytensor_fastpath.rewrites.framework.rule import Context
from pytensor_fastpath.rewrites.gaussian.cotangents import views
from pytensor_fastpath.rewrites.gaussian.entries import NotApplicable
from pytensor_fastpath.rewrites.gaussian.ops import FactorPullback

# The form of a vector is k if it is `scalar * diagonal ** k`, or else one of these two.
_LOGARITHM, _FLAG = "a multiple of the logarithm of such a power", "the same flag in every entry"
_NEEDS_MORE = "more than its determinant is taken from the factor"


def readers(upper: Variable, context: Context) -> tuple[list[Variable], list[Apply]]:
    """The factor's diagonals, and its pullbacks, whose cotangents must be `scalar / diagonal`."""
    diagonals, pullbacks = [], []
    for view in views(upper, context):
        for node in context.clients(view):
            if isinstance(node.op, ExtractDiag) and node.op.offset == 0 and view.ndim == 2:
                diagonals.append(node.outputs[0])
            elif isinstance(node.op, FactorPullback) and _takes_diagonal_alone(node):
                pullbacks.append(node)
            elif not isinstance(node.op, DimShuffle | Shape | Shape_i):
                raise NotApplicable(_NEEDS_MORE)
    forms: dict[Variable, Any] = dict.fromkeys(diagonals, 1)
    for node in context.fgraph.toposort():
        is_reader = any(x in forms for x in node.inputs) and node not in pullbacks
        if is_reader and not _ignores_row_order(node, forms.get(node.inputs[0])):
            forms[node.outputs[0]] = _form(node, forms)
    if any(forms.get(node.inputs[1]) != -1 for node in pullbacks):
        raise NotApplicable(_NEEDS_MORE)
    if any(x in forms for x in context.fgraph.outputs):
        raise NotApplicable(_NEEDS_MORE)
    return diagonals, pullbacks


def _takes_diagonal_alone(pullback: Apply) -> bool:
    return len(pullback.inputs) == 4 and pullback.inputs[2].type.shape[0] == 0


def _ignores_row_order(node: Apply, form: Any) -> bool:
    reduction_types = {_LOGARITHM: Sum, _FLAG: All | AnyTrue}.get(form, Prod)
    is_total = isinstance(node.op, reduction_types) and not varying_axes(node.outputs[0])
    return is_total or isinstance(node.op, Shape | Shape_i)


def _is_uniform(x: Variable) -> bool:
    source = x.owner.inputs[0] if isinstance(op_of(x), Alloc) else x
    data = getattr(source, "data", None)
    return not varying_axes(source) or (data is not None and (data == data.flat[0]).all())


def _form(node: Apply, forms: dict[Variable, Any]) -> Any:
    op, out = scalar_op_of(node.outputs[0]), node.outputs[0]
    inputs: list[Any] = [forms.get(x, 0 if _is_uniform(x) else None) for x in node.inputs]
    first, *rest = inputs
    if None in inputs or len(node.outputs) > 1 or len(varying_axes(out)) > 1:
        raise NotApplicable(_NEEDS_MORE)
    if isinstance(node.op, DimShuffle | SpecifyShape):
        return first
    is_scaled_log = sorted(inputs, key=bool) == [*[0] * len(rest), _LOGARITHM]
    if isinstance(op, ps.Mul | ps.Neg) and is_scaled_log:
        return _LOGARITHM
    if all(isinstance(x, int) for x in inputs):
        term_forms = {x for x, y in zip(inputs, node.inputs, strict=True) if not is_zeros(y)}
        if isinstance(op, ps.Mul | ps.Neg | ps.Abs):
            return sum(inputs)
        if isinstance(op, ps.TrueDiv):
            return first - rest[0]
        if isinstance(op, ps.Reciprocal | ps.Sqr):
            return first * (2 if isinstance(op, ps.Sqr) else -1)
        if isinstance(op, ps.Pow) and scalar_value(node.inputs[1]) in (-1, 2):
            return first * int(scalar_value(node.inputs[1]))
        if isinstance(op, ps.Add | ps.Sub) and len(term_forms) == 1:
            return term_forms.pop()
        if isinstance(op, ps.Log):
            return _LOGARITHM
        if isinstance(op, ps.IsNan) or (isinstance(op, ps.GT | ps.LE) and is_zeros(node.inputs[1])):
            return _FLAG
    raise NotApplicable(_NEEDS_MORE)
