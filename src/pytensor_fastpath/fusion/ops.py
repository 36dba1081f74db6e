"""The Op that stands for a region."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.backends.llvm.op import LoopOp
from pytensor_fastpath.fusion.lowering import lower
from pytensor_fastpath.fusion.program import Program
from pytensor_fastpath.loopir import flat
from pytensor_fastpath.loopir.machine import Machine
from pytensor_fastpath.loopir.statements import Kernel


class FusedLoops(LoopOp):
    """Runs a program, and returns the results of the instructions that `results` numbers.

    It is made after the last gradient is taken, and has none.
    """

    __props__ = ("program", "results")

    def __init__(
        self, program: Program, results: tuple[int, ...], absorbed: Sequence[type] = ()
    ) -> None:
        self.program, self.results = program, results
        # The Op of each node that it stands for. By name, so that pickles need no such class.
        self.absorbed = tuple(f"{kind.__module__}.{kind.__name__}" for kind in absorbed)

    def __str__(self) -> str:
        return f"FusedLoops{{{len(self.absorbed)} nodes}}"

    def make_node(self, *inputs: Variable) -> Apply:
        taken = [x for x in self.program if x.name == "input"]
        if [(x.dtype, len(x.shape)) for x in taken] != [
            (x.type.dtype, x.type.ndim) for x in inputs
        ]:
            raise TypeError(f"{self} was made for inputs of other dtypes or axes")
        results = map(self.program.__getitem__, self.results)
        return Apply(self, inputs, [pt.tensor(dtype=x.dtype, shape=x.shape) for x in results])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [x.type.shape for x in node.outputs]

    def cache_key(self, node: Apply) -> str:
        return repr((self.program, self.results))

    def kernel(self, node: Apply, machine: Machine) -> Kernel:
        return flat.schedule(lower(self.program, self.results), machine)
