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
    """`generators` are inputs. `sources` has the one that each output is the next state of."""
    inputs, outputs, *returned = cells
    arguments: Cells = [[None] if n in generators else cell for n, cell in enumerate(inputs)]
    current: dict[int, Any] = dict.fromkeys(generators)
    changed = set(sources.values()) if in_place else ()
    locks: list[Any] = []

    def thunk() -> None:
        is_new = False
        for n in generators:
            generator = inputs[n][0] if n in changed else custom_rng_deepcopy(inputs[n][0])
            if generator is not current[n]:
                address = capsule_address(generator.bit_generator.capsule, b"BitGenerator")
                current[n], arguments[n][0], is_new = generator, np.array(address, "int64"), True
        if is_new:  # A fixed order keeps two functions from waiting for each other's locks.
            locks[:] = sorted({current[n].bit_generator.lock for n in changed}, key=id)
        taken = []
        try:
            for lock in locks:  # NumPy holds it too, while it draws without the GIL.
                lock.acquire()
                taken.append(lock)
            launch(arguments, outputs, *returned)
        finally:
            for lock in taken:
                lock.release()
        for n, source in sources.items():
            outputs[n][0] = current[source]

    return thunk
