"""Keeps `f(x)` equal to `f(c)` at `x == c`, where `c` is a constant such as a bound.

Stock folds `f(c)` with SciPy, and a kernel computes `f(x)` with its own maths functions, perhaps
an ulp apart. Under a logarithm, a root or a comparison, that ulp decides the whole result.
"""

from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable, equal_computations
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import SpecifyShape

from pytensor_fastpath.compiler.frontend.scalars import is_maths_function
from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of, substitute
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, rule
from pytensor_fastpath.rewrites.framework.values import is_known, value_of

_SENSITIVE = (
    *(ps.Log, ps.Log2, ps.Log10, ps.Log1p, ps.Log1mexp, ps.Sqrt, ps.Sign),
    *(ps.LT, ps.LE, ps.GT, ps.GE, ps.EQ, ps.NEQ),
)
# Two formulas are compared up to this many nodes, which keeps the rule's time linear.
_MOST_NODES = 200


def _entries_of(x: Variable) -> Variable:
    """The variable whose entries `x` merely broadcasts or checks."""
    while True:
        op = op_of(x)
        if isinstance(scalar_op_of(x), ps.Second):
            x = x.owner.inputs[1]
        elif isinstance(op, CheckAndRaise | Alloc | SpecifyShape) or (
            isinstance(op, DimShuffle) and op.is_left_expand_dims
        ):
            x = x.owner.inputs[0]
        else:
            return x


def _differences(a: Variable, b: Variable, context: Context) -> list[tuple[Variable, ...]] | None:
    """The pairs (operand of `a`, constant of `b`) in which the two formulas differ.

    None if they differ in any other way, or hold no maths function.
    """
    pairs, differences, has_function = [(a, b)], [], False
    for x, y in (map(_entries_of, pair) for pair in pairs):
        if x is y or (context.will_fold(x) and equal_computations([x], [y])):
            continue
        is_alike = isinstance(op_of(x), Elemwise) and scalar_op_of(x) == scalar_op_of(y)
        is_alike = is_alike and x.dtype == y.dtype
        if is_alike and len(x.owner.inputs) == len(y.owner.inputs) and len(pairs) < _MOST_NODES:
            has_function |= is_maths_function(scalar_op_of(x))
            pairs += [p for p in zip(x.owner.inputs, y.owner.inputs, strict=True) if p not in pairs]
        elif context.will_fold(y) and context.walked(is_known, y) and not context.will_fold(x):
            differences.append((x, y))
        else:
            return None
    return list(dict.fromkeys(differences)) if has_function else None


def _is_at(x: Variable, bound: Variable) -> Variable:
    """A formula may tell -0.0 from 0.0, as their reciprocals do."""
    values = np.asarray(value_of(bound), "float64")
    if values.all():
        return pt.eq(x, bound)
    with np.errstate(all="ignore"):
        return pt.eq(x, bound) & pt.eq(1 / x.astype("float64"), 1 / values)


@rule("fusion", tracks=[Elemwise], stages=[Stage.BEFORE_FOLDING])
def exact_at_bounds(node: Apply, context: Context) -> Outcome:
    """log(f(x) - f(c)) -> where(x == c, log(f(c) - f(c)), log(f(x) - f(c)))"""
    if not context.is_native:
        return None
    if not isinstance(node.op.scalar_op, _SENSITIVE) or hasattr(node.tag, "fastpath_is_exact"):
        return None
    out = x = node.outputs[0]
    while isinstance(op_of(x), Elemwise):  # down to the node in which the two formulas meet
        operands = x.owner.inputs
        for a, b in (operands, operands[::-1]) if len(operands) == 2 else ():
            if differences := _differences(a, b, context):
                at_bound = reduce(pt.and_, (_is_at(*pair) for pair in differences))
                usual, exact = node.clone(), substitute([out], {a: b})[0]
                usual.tag.fastpath_is_exact = exact.owner.tag.fastpath_is_exact = True
                return Fired([pt.switch(at_bound, exact.astype(out.dtype), usual.outputs[0])])
        varying = [y for y in operands if not context.will_fold(_entries_of(y))]
        if len(varying) != 1:
            return None
        [x] = varying
    return None
