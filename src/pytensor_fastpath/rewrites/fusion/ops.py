"""The Op that stands for a region."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from math import prod
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable

from pytensor_fastpath.compiler.codegen.native import NativeKernel, compiled
from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.ir.program import Leniency, Program
from pytensor_fastpath.compiler.ir.statements import Kernel, Version
from pytensor_fastpath.compiler.schedule import flat
from pytensor_fastpath.compiler.schedule.arrays import with_strides
from pytensor_fastpath.compiler.schedule.formula import BufferView
from pytensor_fastpath.compiler.schedule.lowering import Lowering
from pytensor_fastpath.compiler.schedule.machine import Machine
from pytensor_fastpath.compiler.schedule.tainting import Tainting
from pytensor_fastpath.link.op import LoopOp


class FusedLoops(LoopOp):
    """Runs a program, and returns the results of the instructions that `results` numbers.

    It is made after the last gradient is taken, and has none.
    """

    __props__ = ("program", "results", "leniency")
    leniency: Leniency | None = None

    def __init__(
        self, program: Program, results: tuple[int, ...], absorbed: Sequence[type] = ()
    ) -> None:
        self.program, self.results = program, results
        # The Op of each node that it stands for. By name, so that pickles need no such class.
        self.absorbed = tuple(f"{kind.__module__}.{kind.__name__}" for kind in absorbed)

    def __str__(self) -> str:
        return f"FusedLoops{{{len(self.absorbed)} nodes}}"

    def with_leniency(self, leniency: Leniency) -> "FusedLoops":
        op = copy(self)
        op.leniency = leniency
        return op

    def make_node(self, *inputs: Variable) -> Apply:
        suspects, deferred, _ = self.leniency or Leniency()
        taken = [(x.dtype, len(x.shape)) for x in self.program if x.name == "input"]
        if taken + [("bool", 0) for _ in suspects] != [(x.type.dtype, x.type.ndim) for x in inputs]:
            raise TypeError(f"{self} was made for inputs of other dtypes or axes")
        results = map(self.program.__getitem__, self.results)
        outputs = [pt.tensor(dtype=x.dtype, shape=x.shape) for x in results]
        return Apply(self, inputs, outputs + [pt.scalar(dtype="bool") for _ in deferred])

    def output_shapes(self, node: Apply, shapes: Sequence[Sequence[Variable]]) -> list[Any]:
        return [x.type.shape for x in node.outputs]

    def cache_key(self, node: Apply) -> str:
        thresholds = costs.LEAST_READ_IN_PLACE, costs.WORK_TO_HIDE_A_COPY
        return repr((self.program, self.results, self.leniency, thresholds))

    def get_params(self, node: Apply) -> NativeKernel:
        kinds = [x.option[0] for x in self.program if x.name == "require"]
        return compiled(self.cache_key(node), self._version, kinds)

    def kernel(self, node: Apply, machine: Machine) -> Kernel:
        return self._version(machine)

    def _version(self, machine: Machine, version: Version | None = None) -> Kernel:
        is_tainted = (version and version.tracks_bad_indices) or (
            self.leniency and self.leniency.is_expected
        )
        lowering = (Tainting if is_tainted else Lowering)(
            self.program, self.leniency, version or Version()
        )
        kernel = flat.schedule(lowering.formula_of(self.results), machine)
        return kernel if version else self._declining_dear_copies(kernel)

    def _declining_dear_copies(self, kernel: Kernel) -> Kernel:
        """An argument that is not in C order is copied, or else gets a version for its strides."""
        arguments = list(kernel.arguments)
        for n, shape in enumerate(x.shape for x in self.program if x.name == "input"):
            size = prod(shape)
            if size >= costs.LEAST_READ_IN_PLACE and kernel.work < size * costs.WORK_TO_HIDE_A_COPY:
                in_c_order = BufferView.of(arguments[n].buffer, shape).strides
                arguments[n] = with_strides(arguments[n], shape, in_c_order)
        return replace(kernel, arguments=arguments)
