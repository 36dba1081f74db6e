"""Hands NumPy's random generators to a program, which takes the address of each one's state."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.tensor.random.utils import custom_rng_deepcopy

from pytensor_fastpath.compiler.codegen.symbols import capsule_address

Cells = list[list[Any]]


def drawing(
    launch: Callable[[Cells, Cells], None],
    inputs: Cells,
    outputs: Cells,
    generators: Sequence[int],
    sources: dict[int, int],
    in_place: bool,
) -> Callable[[], None]:
    """`generators` are inputs. `sources` has the one that each output is the next state of."""
    given: Cells = [[None] if n in generators else cell for n, cell in enumerate(inputs)]
    known: dict[int, Any] = dict.fromkeys(generators)
    kept = set(sources.values()) if in_place else ()

    def thunk() -> None:
        for n in generators:
            generator = inputs[n][0] if n in kept else custom_rng_deepcopy(inputs[n][0])
            if generator is not known[n]:
                address = capsule_address(generator.bit_generator.capsule, b"BitGenerator")
                known[n], given[n][0] = generator, np.array(address, "int64")
        launch(given, outputs)
        for n, source in sources.items():
            outputs[n][0] = known[source]

    return thunk
