"""Has stock run a subgraph, for the calls that no kernel serves."""

import threading
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode

from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.library import draws
from pytensor_fastpath.compiler.runtime.programs import Arrays

_MOST_INTERPRETED_CALLS = 2000
_NOT_COMPILED = (
    "pytensor-fastpath failed to compile a kernel ({!r}), so that part runs more slowly."
    " Please report this. To avoid it, set PYTENSOR_FLAGS=optimizer_excluding=fastpath_fusion."
)


def report_fault(fault: Exception) -> None:
    """Warns of a fault in the compiler, or raises it where PyTensor would raise a rewrite's."""
    if pytensor.config.on_opt_error == "raise":
        raise fault
    warnings.warn(_NOT_COMPILED.format(fault), RuntimeWarning, stacklevel=2)


class Fallback:
    """Interprets the subgraph at first. After many calls, stock's backend compiles it."""

    def __init__(self, subgraph: Subgraph, is_numba: bool) -> None:
        self._subgraph, self._linker = subgraph, "numba" if is_numba else "cvm"
        self._calls_until_compile = _MOST_INTERPRETED_CALLS
        self._turn = threading.RLock()

    def stop_interpreting(self) -> None:
        self._calls_until_compile = 0

    @cached_property
    def _interpreter(self) -> Callable[..., list[Any]]:
        return self._subgraph.interpreter(may_overwrite=True)

    @cached_property
    def _compiled(self) -> Callable[..., list[Any]]:
        mode = Mode(self._linker, "fast_run").excluding("fastpath")
        return self._subgraph.function(mode, True)

    def __call__(self, arguments: Arrays) -> list[Any]:
        """Takes and gives arrays as a kernel does, with a number in the place of a generator."""
        inputs = [np.array(x) for x in arguments[: len(self._subgraph.inputs)]]
        for n in self._subgraph.generators:
            inputs[n] = draws.generator_seeded_from(int(inputs[n]))
        with self._turn, np.errstate(all="ignore"):
            function = self._interpreter if self._calls_until_compile > 0 else self._compiled
            outputs = function(*inputs)
            self._calls_until_compile -= 1
        return [0 if isinstance(x, np.random.Generator) else x for x in outputs]
