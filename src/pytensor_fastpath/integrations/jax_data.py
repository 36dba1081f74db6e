"""PyMC's JAX samplers make constants of all data, but leave its shapes open and fold it blindly."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.tensor.variable import TensorConstant

from pytensor_fastpath import compat, switch
from pytensor_fastpath.integrations.runs import Run, current
from pytensor_fastpath.integrations.shapes import is_open
from pytensor_fastpath.rewrites.data.fixing import with_fixed_data


def _is_same(a: Any, b: Any) -> bool:
    """Whether two arrays view the same memory. That identifies PyMC's unnamed data constants."""
    same_layout = (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype)
    return same_layout and a.ctypes.data == b.ctypes.data


def _shaped(fgraph: FunctionGraph, run: Run) -> dict[Variable, Variable]:
    """The inputs with their shapes specified. They are matched to the parameters by name."""
    if run.model is None or not switch.is_enabled() or compat.is_inner_graph(fgraph):
        return {}
    parameters = {(x.name, x.type): x for x in run.model.value_vars if is_open(x)}
    matches = {x: parameters.get((x.name, x.type)) for x in fgraph.inputs}
    shapes = {x: run.shapes.get(match) for x, match in matches.items() if match is not None}
    return {x: pt.specify_shape(x, shape) for x, shape in shapes.items() if shape is not None}


class FixConstants(GraphRewriter):
    """Treats PyMC's data constants as the run's fixed data, and gives the parameters shapes."""

    def apply(self, fgraph: FunctionGraph) -> None:
        if (run := current()) is None:
            return
        arrays = [x for x in run.data.values() if x.value.ndim]
        constants = [x for x in fgraph.variables if isinstance(x, TensorConstant)]
        data = {x: fixed for fixed in arrays for x in constants if _is_same(x.data, fixed.value)}
        shaped = _shaped(fgraph, run)
        if not (data or shaped):
            return
        for n, x in enumerate(with_fixed_data(fgraph.outputs, data, shaped) or ()):
            output = fgraph.get_output_client(n)[0]
            fgraph.change_node_input(output, 0, x, reason="fastpath_data", check=False)
