"""Hands NumPy's random generators to a program, which takes the address of each one's state."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.tensor.random.utils import custom_rng_deepcopy

from pytensor_fastpath.compiler.codegen.symbols import capsule_address
from pytensor_fastpath.link.launching import Cells


def drawing(
    launch: Callable[..., Any],
    cells: Sequence[Cells],
    generators: Sequence[int],
    sources: dict[int, int],
    in_place: bool,
) -> Callable[[], None]:
    """A thunk that draws. `generators` lists input positions; `sources` maps outputs to those."""
    inputs, outputs, *returned = cells
    arguments: Cells = [[None] if n in generators else cell for n, cell in enumerate(inputs)]
    current: dict[int, Any] = dict.fromkeys(generators)
    in_place_inputs = set(sources.values()) if in_place else ()
    locks: list[Any] = []

    def thunk() -> None:
        moved = False
        for n in generators:
            generator = inputs[n][0] if n in in_place_inputs else custom_rng_deepcopy(inputs[n][0])
            if generator is not current[n]:
                address = capsule_address(generator.bit_generator.capsule, b"BitGenerator")
                current[n], arguments[n][0], moved = generator, np.array(address, "int64"), True
        if moved:  # A fixed order keeps two functions from waiting for each other's locks.
            locks[:] = sorted({current[n].bit_generator.lock for n in in_place_inputs}, key=id)
        acquired = []
        try:
            for lock in locks:  # NumPy holds this lock too, while it draws without the GIL.
                lock.acquire()
                acquired.append(lock)
            launch(arguments, outputs, *returned)
        finally:
            for lock in acquired:
                lock.release()
        for n, source in sources.items():
            outputs[n][0] = current[source]

    return thunk
