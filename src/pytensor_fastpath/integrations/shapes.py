"""The shapes of a model's parameters. Their types often leave them open, but a run fixes them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from pytensor_fastpath import switch

Shapes = Mapping[Variable, tuple[int, ...]]

_joined_lengths: WeakKeyDictionary[Variable, int] = WeakKeyDictionary()


def _is_open(x: Variable) -> bool:
    return isinstance(x.type, pt.TensorType) and None in x.type.shape


def open_shapes(model: Any) -> Shapes:
    """The present shape of each value variable whose type does not give it."""
    vague = list(filter(_is_open, model.value_vars))
    with suppress(Exception), switch.set_to(False):  # a faulty model, which PyMC will report
        shapes = model.eval_rv_shapes() if vague else {}
        return {x: tuple(map(int, shapes[x.name])) for x in vague}
    return {}


def noting_length(
    join: Callable[..., Any], point: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """PyMC's `join_nonshared_inputs`, whose graphs need not read all of the joined vector."""
    results, joined = join(point, outputs, inputs, *args, **kwargs)
    _joined_lengths[joined] = sum(np.size(point[x.name]) for x in inputs)
    return results, joined


def with_shapes(
    outputs: Sequence[Variable], inputs: Sequence[Any], shapes: Shapes
) -> dict[Variable, Variable]:
    """What stands for each parameter in a graph of PyMC's, be it an input, joined or shared."""
    shared = {f"{x.name}_shared": shape for x, shape in shapes.items()}
    found: dict[Variable, tuple[int, ...]] = {}
    for node in toposort(outputs) if shapes else ():
        for x in filter(_is_open, node.inputs):
            if x in shapes:
                found[x] = shapes[x]
            elif isinstance(x, SharedVariable) and x.name in shared:
                found[x] = shared[x.name]
            elif x in _joined_lengths:
                found[x] = (_joined_lengths[x],)
    return {
        x: x.type.clone(shape=shape)(x.name) if x in inputs else pt.specify_shape(x, shape)
        for x, shape in found.items()
    }
