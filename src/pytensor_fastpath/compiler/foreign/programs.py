"""Foreign nodes as a program, which native code can call from any thread."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar import ScalarType

from pytensor_fastpath.compiler.foreign import clocks
from pytensor_fastpath.compiler.foreign.nodes import has_numba_form, inputs_of, stock_thunk
from pytensor_fastpath.compiler.ir.kernels import Signature
from pytensor_fastpath.compiler.runtime.programs import Arrays, Version
from pytensor_fastpath.compiler.runtime.python_calls import PythonProgram

_KEY = "uint64", 0


class KeptOperand(PythonProgram):
    """Copies an array to Python once for all the steps of a loop, and gives the copy's key."""

    def __init__(self, dtype: str, ndim: int) -> None:
        super().__init__(self._keep, Signature(((dtype, ndim),), (_KEY,)))
        self.copies: dict[int, Any] = {}  # the latest of each thread

    def _keep(self, array: Any) -> Arrays:
        self.copies[key := threading.get_ident()] = array
        return [np.array(key, "uint64")]


class ForeignProgram(PythonProgram):
    """Takes the arrays that are the nodes' `inputs_of`, but only a key for each `kept` one.

    Native code calls a node many times, and may not hold the GIL. So on Numba, nodes that have a
    form for it are compiled at once. If that code raises, Python repeats the call for the error.
    """

    def __init__(
        self,
        nodes: Sequence[Apply],
        outputs: Sequence[Variable],
        is_numba: bool,
        shapes: Sequence[Sequence[int]] | None = None,
        kept: Mapping[int, KeptOperand] | None = None,
    ) -> None:
        self.nodes, self.inputs, self.outputs = nodes, inputs_of(nodes), outputs
        self._kept = kept or {}
        arguments, results = (
            [(x.type.dtype, x.type.ndim) for x in side] for side in (self.inputs, outputs)
        )
        arguments = [_KEY if n in self._kept else x for n, x in enumerate(arguments)]
        super().__init__(self.perform, Signature(tuple(arguments), tuple(results)), shapes)
        self._is_numba, self._per_thread = is_numba, threading.local()
        self._scalars = [n for n, x in enumerate(self.inputs) if isinstance(x.type, ScalarType)]

    def version_for(self, arguments: Arrays, takes_fortran_order: bool) -> Version:
        may_compile = self._is_numba and not self.versions and not self._kept
        if may_compile and all(map(has_numba_form, self.nodes)):
            numba_calls = import_module("pytensor_fastpath.compiler.foreign.numba_calls")
            with suppress(numba_calls.NumbaError):  # Python may yet run them
                self._numba_code = numba_calls.c_function(self.nodes, self.outputs)
                return self.version_calling(self._numba_code.address)
        return super().version_for(arguments, takes_fortran_order)

    def _new_thunks(self) -> tuple[Any, ...]:
        made = (x for node in self.nodes for x in node.outputs)
        cells: dict[Variable, list[Any]] = {x: [None] for x in (*self.inputs, *made)}
        thunks = [(node, stock_thunk(node, cells, not self._is_numba)) for node in self.nodes]
        results = [(cells[x], np.dtype(x.type.dtype), x.type.ndim) for x in self.outputs]
        self._per_thread.parts = list(cells.values()), thunks, results
        return self._per_thread.parts

    def perform(self, *arrays: Any) -> Arrays:
        """Each thread has its own cells, as a node may release the GIL."""
        cells, thunks, outputs = getattr(self._per_thread, "parts", None) or self._new_thunks()
        for cell, array in zip(cells, arrays):  # noqa: B905 (a keyword is slow)
            cell[0] = array
        for n in self._scalars:
            cells[n][0] = arrays[n][()]
        for n in self._kept:
            cells[n][0] = self._kept[n].copies[arrays[n].item()]
        for node, thunk in thunks:
            clocks.timed(node, thunk) if clocks.running else thunk()
        results = []
        for cell, dtype, ndim in outputs:
            if cell[0] is None or (result := np.asarray(cell[0], dtype, "C")).ndim != ndim:
                raise TypeError(f"{self.nodes[-1].op} must give an array with {ndim} axes")
            results.append(result)
        return results


def shape_check(program: ForeignProgram, shapes: Sequence[Sequence[int]]) -> PythonProgram:
    """Runs the program and gives `[True]`. If a result has another shape, the call is refused."""

    def check(*operands: Any) -> Arrays:
        fits = [x.shape for x in program.perform(*operands)] == list(shapes)
        return [np.ones(int(fits), "bool")]

    return PythonProgram(check, program.signature._replace(results=(("bool", 1),)), [(1,)])
