"""Finds the shapes of a foreign node's results, by running a kernel just up to that node."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.foreign.programs import ForeignProgram
from pytensor_fastpath.compiler.frontend.foreign_calls import calls_in, in_first_step
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_supported
from pytensor_fastpath.compiler.ir.lengths import Shape
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.compiler.runtime.programs import Arrays, NativeProgram
from pytensor_fastpath.compiler.runtime.python_calls import PythonProgram


class ProbeFailed(Exception):
    """A foreign node has raised, or its operands have, where it was run for its shapes."""


class Prober:
    """Probes the foreign nodes of one translation, on the arguments of the call that caused it.

    `generators` are the positions of the arguments that are random generators. `program_for`
    compiles a program that takes those arguments and computes the given value.
    """

    def __init__(
        self,
        arguments: Arrays,
        generators: Sequence[int],
        is_numba: bool,
        program_for: Callable[[Value], NativeProgram],
    ) -> None:
        self._arguments, self._generators = arguments, generators
        self._is_numba, self._program_for = is_numba, program_for
        self._probed: set[Apply] = set()

    def __call__(self, node: Apply, args: Sequence[Value]) -> list[Shape]:
        foreign, shapes = ForeignProgram([node], node.outputs, self._is_numba), list[Shape]()
        self._probed.add(node)

        def note_shapes(*operands: Any) -> Arrays:
            shapes[:] = [x.shape for x in foreign.perform(*operands)]
            return [np.array(True)]

        noting = PythonProgram(note_shapes, foreign.signature._replace(results=(("bool", 0),)))
        [is_done] = v.call(noting, in_first_step(args), [((), "bool")])
        self._run(self._program_for(is_done))
        # A kernel skips a call with an empty result, and would miss that a later one has entries.
        require_supported(all(map(prod, shapes)), "a foreign node gives an empty array")
        return shapes

    def _run(self, program: NativeProgram) -> None:
        # Other generators stand in for the call's own, whose draws must not be used up.
        spares = {n: np.random.default_rng(0).bit_generator for n in self._generators}
        arguments = [
            np.array(spares[n].ctypes.bit_generator.value) if n in spares else x
            for n, x in enumerate(self._arguments)
        ]
        try:
            program.run(arguments, [np.array(False)])
        except Exception as error:
            raise ProbeFailed from error

    def require_confirmed(self, results: Sequence[Value]) -> None:
        """The kernel must call each probed node, or it would not notice when its shapes change."""
        if self._probed:
            called = {call.node for call in calls_in(v.postorder(results))}
            require_supported(self._probed <= called, "no call would confirm the shapes of a probe")
