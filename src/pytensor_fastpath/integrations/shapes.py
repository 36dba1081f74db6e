"""The shapes of a model's parameters. Their types often leave them open, but a run fixes them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import graph_inputs

Shapes = Mapping[Variable, tuple[int, ...]]


def is_open(x: Variable) -> bool:
    return isinstance(x.type, pt.TensorType) and None in x.type.shape


def open_shapes(model: Any) -> Shapes:
    """The present shape of each value variable whose type does not give it."""
    open_vars = list(filter(is_open, model.value_vars))
    with suppress(Exception):  # a faulty model, which PyMC will report
        shapes = model.eval_rv_shapes() if open_vars else {}
        return {x: tuple(map(int, shapes[x.name])) for x in open_vars}
    return {}


def with_shapes(
    outputs: Sequence[Variable],
    inputs: Sequence[Any],
    parameters: Sequence[Variable],
    shapes: Callable[[], Shapes],
) -> dict[Variable, Variable]:
    """A variable of static shape for each parameter in a PyMC graph, whether input or shared.

    Finding the shapes takes a compile, so `shapes` is called only if a parameter needs one.
    """
    shared = {f"{x.name}_shared": x for x in parameters}
    candidates = {
        x: shared.get(x.name) if isinstance(x, SharedVariable) else x
        for x in filter(is_open, graph_inputs(outputs))
    }
    known = {x: shapes().get(source) for x, source in candidates.items() if source in parameters}
    return {
        x: x.type.clone(shape=shape)(x.name) if x in inputs else pt.specify_shape(x, shape)
        for x, shape in known.items()
        if shape is not None
    }
