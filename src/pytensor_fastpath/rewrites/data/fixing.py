"""Rebuilds a graph on the present values of its data, so that its types hold their shapes."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from pytensor_fastpath.graphs.patterns import op_of, scalar_value
from pytensor_fastpath.rewrites.data.ops import FixedData


class Fixed(NamedTuple):
    """The value of a shared variable for a run."""

    value: np.ndarray[Any, Any]
    is_length: bool  # whether it is a dimension's length, which is compiled in like a shape


def with_fixed_data(
    outputs: Sequence[Variable],
    data: Mapping[Variable, Fixed],
    shaped: Mapping[Variable, Variable] | None = None,
) -> list[Variable] | None:
    """The rebuilt outputs. None if nothing changes, or if stock is to raise on the old graph.

    `shaped` replaces inputs by ones whose types hold their shapes.
    """
    used = (x for node in toposort(outputs) for x in node.inputs if x in data)
    return rebuilt_on(outputs, {x: _stand_in(x, data[x]) for x in used} | dict(shaped or {}))


def rebuilt_on(
    outputs: Sequence[Variable], replacements: dict[Variable, Variable]
) -> list[Variable] | None:
    """The outputs, with their shapes inferred anew from the replacements."""
    if not replacements:
        return None
    for node in toposort(outputs):
        inputs = [replacements.get(x, x) for x in node.inputs]
        try:
            results = _rebuilt(node, inputs)
        except (TypeError, ValueError, IndexError, AssertionError):
            return None  # some lengths disagree, which stock reports at run time
        if _newly_broadcasts(node, inputs, results[0]):
            return None
        for old, result in zip(node.outputs, results, strict=True):
            if result.owner is not None and result is not old:
                result.name, result.tag.trace = old.name, getattr(old.tag, "trace", [])
            replacements[old] = result
    return [replacements.get(x, x) for x in outputs]


def own_data(x: Variable) -> Variable | None:
    """A twin of a constant or of fixed data, on a copy of its array."""
    if isinstance(op := op_of(x), FixedData):
        twin = FixedData(op.value.copy("K"), op.data_name)()
    elif isinstance(x, pt.TensorConstant):
        twin = type(x)(x.type, x.data.copy("K"))
    else:
        return None
    twin.name, twin.tag = x.name, copy(x.tag)
    return twin


def _stand_in(x: Variable, fixed: Fixed) -> Variable:
    tensor = pt.constant(fixed.value) if fixed.is_length else FixedData(fixed.value, x.name)()
    if not hasattr(x.type, "dims"):
        return tensor
    from pytensor.xtensor import as_xtensor  # imported late, since the import warns

    return as_xtensor(tensor, dims=x.type.dims)


def _rebuilt(node: Apply, inputs: list[Variable]) -> list[Variable]:
    if isinstance(node.op, Shape | Shape_i):
        shape = getattr(inputs[0].type, "shape", (None,))
        lengths = shape if isinstance(node.op, Shape) else shape[node.op.i : node.op.i + 1]
        if lengths and None not in lengths:
            return [pt.constant(np.array(lengths, "int64").reshape([-1] * node.outputs[0].ndim))]
    # Shapes are inferred anew even on the old inputs, which PyMC's joining may have given shapes.
    has_unknown_length = any(None in getattr(x.type, "shape", ()) for x in node.outputs)
    if has_unknown_length and not any(isinstance(x.type, RandomType) for x in node.outputs):
        return list(node.op.make_node(*inputs).outputs)
    if inputs == node.inputs:
        return list(node.outputs)
    results = list(node.clone_with_new_inputs(inputs, strict=False).outputs)
    if len(results) == 1 and _is_length_arithmetic(results[0]):
        return [pt.constant(scalar_value(results[0]), dtype=results[0].dtype)]
    return results


def _is_length_arithmetic(x: Variable) -> bool:
    is_integer_scalar = isinstance(x.type, pt.TensorType) and x.ndim == 0 and x.dtype == "int64"
    return is_integer_scalar and scalar_value(x) is not None


def _newly_broadcasts(node: Apply, inputs: list[Variable], result: Variable) -> bool:
    """Whether a length of one would now be stretched. The gradient was not built to sum over it."""
    if not isinstance(node.op, Elemwise | Alloc):
        return False
    return any(
        before is None and after == 1 and length != 1
        for old, new in zip(node.inputs, inputs, strict=True)
        for before, after, length in zip(
            old.type.shape[::-1], new.type.shape[::-1], result.type.shape[::-1], strict=False
        )
    )
