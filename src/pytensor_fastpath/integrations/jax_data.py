"""PyMC's JAX samplers make constants of all data, but leave its shapes open and fold it blindly."""

from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter

from pytensor_fastpath.integrations.runs import current
from pytensor_fastpath.rewrites.data.fixing import with_fixed_data


class FixConstants(GraphRewriter):
    """Treats those constants as the run's fixed data."""

    def apply(self, fgraph: FunctionGraph) -> None:
        named = {x.name: fixed for x, fixed in run.data.items()} if (run := current()) else {}
        constants = (x for x in fgraph.variables if isinstance(x, Constant) and x.name in named)
        data = {x: named[x.name]._replace(value=x.data) for x in constants}
        if data and (new := with_fixed_data(fgraph.outputs, data)):
            for n, x in enumerate(new):
                output = fgraph.get_output_client(n)[0]
                fgraph.change_node_input(output, 0, x, reason="fastpath_data", check=False)
