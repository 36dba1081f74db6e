"""Checks that a graph takes nothing from a Cholesky factor but its determinant and that gradient.

Those are the same for any order of the rows, though the factor's diagonal is not.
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
from pytensor_fastpath.rewrites.gaussian.entries import Irregular
from pytensor_fastpath.rewrites.gaussian.ops import FactorPullback

# A vector's form is k if it is a scalar times the diagonal to the power k, or else one of these.
_LOGARITHM, _FLAG = "a multiple of the logarithm of such a vector", "the same flag in every entry"
_NEEDS_MORE = "more than its determinant is taken from the factor"


def readers(upper: Variable, context: Context) -> tuple[list[Variable], list[Apply]]:
    """The factor's diagonals, and the pullbacks of multiples of their reciprocal."""
    diagonals, pullbacks = [], []
    for view in views(upper, context):
        for node in context.clients(view):
            if isinstance(node.op, ExtractDiag) and node.op.offset == 0 and view.ndim == 2:
                diagonals.append(node.outputs[0])
            elif isinstance(node.op, FactorPullback) and _takes_diagonal_alone(node):
                pullbacks.append(node)
            elif not isinstance(node.op, DimShuffle | Shape | Shape_i):
                raise Irregular(_NEEDS_MORE)
    forms: dict[Variable, Any] = dict.fromkeys(diagonals, 1)
    for node in context.fgraph.toposort():
        is_reader = any(x in forms for x in node.inputs) and node not in pullbacks
        if is_reader and not _is_free_of_order(node, forms.get(node.inputs[0])):
            forms[node.outputs[0]] = _form(node, forms)
    if any(forms.get(node.inputs[1]) != -1 for node in pullbacks):
        raise Irregular(_NEEDS_MORE)
    if any(x in forms for x in context.fgraph.outputs):
        raise Irregular(_NEEDS_MORE)
    return diagonals, pullbacks


def _takes_diagonal_alone(pullback: Apply) -> bool:
    return len(pullback.inputs) == 4 and pullback.inputs[2].type.shape[0] == 0


def _is_free_of_order(node: Apply, form: Any) -> bool:
    kinds = {_LOGARITHM: Sum, _FLAG: All | AnyTrue}.get(form, Prod)
    is_total = isinstance(node.op, kinds) and not varying_axes(node.outputs[0])
    return is_total or isinstance(node.op, Shape | Shape_i)


def _is_uniform(x: Variable) -> bool:
    source = x.owner.inputs[0] if isinstance(op_of(x), Alloc) else x
    data = getattr(source, "data", None)
    return not varying_axes(source) or (data is not None and (data == data.flat[0]).all())


def _form(node: Apply, forms: dict[Variable, Any]) -> Any:
    op, out = scalar_op_of(node.outputs[0]), node.outputs[0]
    own: list[Any] = [forms.get(x, 0 if _is_uniform(x) else None) for x in node.inputs]
    first, *rest = own
    if None in own or len(node.outputs) > 1 or len(varying_axes(out)) > 1:
        raise Irregular(_NEEDS_MORE)
    if isinstance(node.op, DimShuffle | SpecifyShape):
        return first
    if isinstance(op, ps.Mul | ps.Neg) and sorted(own, key=bool) == [*[0] * len(rest), _LOGARITHM]:
        return _LOGARITHM
    if all(isinstance(x, int) for x in own):
        terms = {x for x, y in zip(own, node.inputs, strict=True) if not is_zeros(y)}
        if isinstance(op, ps.Mul | ps.Neg | ps.Abs):
            return sum(own)
        if isinstance(op, ps.TrueDiv):
            return first - rest[0]
        if isinstance(op, ps.Reciprocal | ps.Sqr):
            return first * (2 if isinstance(op, ps.Sqr) else -1)
        if isinstance(op, ps.Pow) and scalar_value(node.inputs[1]) in (-1, 2):
            return first * int(scalar_value(node.inputs[1]))
        if isinstance(op, ps.Add | ps.Sub) and len(terms) == 1:
            return terms.pop()
        if isinstance(op, ps.Log):
            return _LOGARITHM
        if isinstance(op, ps.IsNan) or (isinstance(op, ps.GT | ps.LE) and is_zeros(node.inputs[1])):
            return _FLAG
    raise Irregular(_NEEDS_MORE)
