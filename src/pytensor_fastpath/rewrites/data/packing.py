"""Takes the data's values out of the code, so that other data of the same shapes shares it.

Numba's cache is keyed by a graph's constants. C's is not, and JAX has none.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.link.numba.linker import NumbaLinker
from pytensor.tensor.basic import Split
from pytensor.tensor.shape import Reshape

from pytensor_fastpath import compat
from pytensor_fastpath.blocks import fingerprint
from pytensor_fastpath.graphs.patterns import op_of
from pytensor_fastpath.rewrites.data.ops import FixedData, Unpack, packed

_POOL_NAME = "fastpath_data"

# The constants that a graph held before its data became constants too.
_LITERALS: WeakKeyDictionary[FunctionGraph, set[Any]] = WeakKeyDictionary()


def new_pool(number: int = 0) -> Variable:
    return pytensor.shared(np.zeros(0, "int64"), name=f"{_POOL_NAME}_{number}")


def is_pool(x: Variable) -> bool:
    return (x.name or "").startswith(_POOL_NAME)


def _arrays(fgraph: FunctionGraph) -> list[Variable]:
    return [x for x in fgraph.clients if isinstance(x, pt.TensorConstant) and x.data.size > 1]


def remember_literals(fgraph: FunctionGraph) -> None:
    _LITERALS[fgraph] = {fingerprint(x.data) for x in _arrays(fgraph)}


def _is_a_shape(x: Variable, fgraph: FunctionGraph) -> bool:
    return any(isinstance(node.op, Reshape | Split) and n for node, n in fgraph.clients[x])


class Pack(GraphRewriter):
    """Runs after the in-place rewrites, and before Numba's fusion of indices reads constants."""

    def apply(self, fgraph: FunctionGraph) -> None:
        if (literals := _LITERALS.pop(fgraph, None)) is None:
            return
        inputs = dict.fromkeys(x for node in fgraph.toposort() for x in node.inputs)
        values = {
            x: x.owner.op.value
            for x in (*inputs, *fgraph.outputs)
            if isinstance(op_of(x), FixedData)
        }
        if not isinstance(compat.active_mode(fgraph).linker, NumbaLinker):
            constants = [(x, pt.TensorConstant(x.type, value)) for x, value in values.items()]
            return fgraph.replace_all(constants, reason="fastpath_pack_data")
        arrays = set(_arrays(fgraph))
        values |= {
            x: x.data
            for x in inputs
            if x in arrays and not _is_a_shape(x, fgraph) and fingerprint(x.data) not in literals
        }
        if values:
            [pool] = [x for x in fgraph.inputs if is_pool(x)]
            fgraph.replace_all(list(_from_pool(values, pool).items()), reason="fastpath_pack_data")


def _from_pool(values: dict[Variable, Any], pool: Variable) -> dict[Variable, Variable]:
    """A matrix and its transpose are stored once, in their order in memory."""
    stored: dict[Any, Any] = {}
    places = {}
    for x, value in values.items():
        by_columns = value.flags.f_contiguous and not value.flags.c_contiguous
        array = value.T if by_columns else value
        stored.setdefault(key := fingerprint(array), array)
        places[x] = key, by_columns
    pool.set_value(packed(list(stored.values())), borrow=True)
    types = [pt.TensorType(array.dtype.name, array.shape) for array in stored.values()]
    views = dict(zip(stored, Unpack(types)(pool, return_list=True), strict=True))
    return {
        x: views[key].T if by_columns else views[key] for x, (key, by_columns) in places.items()
    }
