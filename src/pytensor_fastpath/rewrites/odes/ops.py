"""The Op that solves an initial value problem, and its translation."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from scipy.integrate import odeint

from pytensor_fastpath.compat import CompatibleOp
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.graph_programs import GraphProgram
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.kernels import Signature
from pytensor_fastpath.compiler.ir.lengths import LONG
from pytensor_fastpath.compiler.runtime.programs import specialise
from pytensor_fastpath.compiler.runtime.python_calls import PythonProgram
from pytensor_fastpath.link.launching import launcher
from pytensor_fastpath.rewrites.odes import kernels

_SCALAR, _VECTOR, _MATRIX = (("float64", ndim) for ndim in range(3))


class Integrate(CompatibleOp):
    """Inputs: the state at the first time, and parameters. Gives the state at each later time.

    The system maps the state, the time and the parameters to the slope.
    """

    def __init__(self, system: Subgraph, times: np.ndarray[Any, Any]) -> None:
        self.system, self.times = system, times

    def __getstate__(self) -> dict[str, Any]:
        return {"system": self.system, "times": self.times}

    def make_node(self, start: Variable, parameters: Variable) -> Apply:
        shape = len(self.times) - 1, *start.type.shape
        return Apply(self, [start, parameters], [pt.tensor(dtype="float64", shape=shape)])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [node.outputs[0].type.shape]

    @cached_property
    def slope(self) -> GraphProgram:
        program = GraphProgram(self.system, Signature((_VECTOR, _SCALAR, _VECTOR), (_VECTOR,)))
        program.allows_foreign_nodes = True
        return program

    @cached_property
    def other_solver(self) -> PythonProgram:
        return PythonProgram(self._by_scipy, Signature((_VECTOR, _VECTOR), (_MATRIX,)))

    def _by_scipy(self, start: Any, parameters: Any) -> list[Any]:
        launch, cells = launcher(self.slope), [[None]]

        def slope(state: Any, time: float) -> Any:
            launch([[state], [time], [parameters]], cells)
            return cells[0][0]

        return [np.ascontiguousarray(odeint(slope, start, self.times)[1:])]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][:] = self._by_scipy(*inputs)


@translates(Integrate)
def _integrate(node: Apply, op: Integrate, start: v.Value, parameters: v.Value) -> list[v.Value]:
    programs = [v.constant(x.address, "int64") for x in (op.slope, op.other_solver)]
    shape = node.outputs[0].type.shape
    source = specialise(kernels.integrate, states=shape[1] if shape[1] < LONG else None)
    return v.call(
        source, [*programs, v.constant(op.times), start, parameters], [(shape, "float64")]
    )
