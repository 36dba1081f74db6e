"""PyMC's JAX samplers make constants of all data, but leave its shapes open and fold it blindly."""

from typing import Any

from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.tensor.variable import TensorConstant

from pytensor_fastpath.integrations.runs import current
from pytensor_fastpath.rewrites.data.fixing import with_fixed_data


def _is_same(a: Any, b: Any) -> bool:
    """The constants have no names, but they borrow the data's memory."""
    return (a.shape, a.strides, a.dtype) == (
        b.shape,
        b.strides,
        b.dtype,
    ) and a.ctypes.data == b.ctypes.data


class FixConstants(GraphRewriter):
    """Treats those constants as the run's fixed data."""

    def apply(self, fgraph: FunctionGraph) -> None:
        arrays = [x for x in run.data.values() if x.value.ndim] if (run := current()) else []
        constants = [x for x in fgraph.variables if isinstance(x, TensorConstant)]
        data = {x: fixed for fixed in arrays for x in constants if _is_same(x.data, fixed.value)}
        if data and (new := with_fixed_data(fgraph.outputs, data)):
            for n, x in enumerate(new):
                output = fgraph.get_output_client(n)[0]
                fgraph.change_node_input(output, 0, x, reason="fastpath_data", check=False)
