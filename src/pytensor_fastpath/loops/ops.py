"""The Op that runs a vectorised body on a chunk of steps at a time."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.exceptions import ShapeError

# The entries that a chunk's largest array may hold. A few such arrays fit in the last cache.
CHUNK_ENTRIES = 2**19


class Chunked(OpFromGraph):
    """Means just what its graph does on all steps at once, but takes them in chunks.

    Inputs: the steps in a chunk, `n_sequences` arrays with a row for each step, then the rest.
    Outputs: `n_sums` sums over the steps, then arrays with a row for each.
    """

    def __init__(
        self,
        inputs: list[Variable],
        outputs: list[Variable],
        n_sequences: int,
        n_sums: int,
        **kwargs: Any,
    ) -> None:
        self.n_sequences, self.n_sums = n_sequences, n_sums
        super().__init__(inputs, outputs, **kwargs)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self._counts == other._counts  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(super().__hash__())

    @property
    def _counts(self) -> tuple[int, int]:
        return self.n_sequences, self.n_sums

    def infer_shape(self, *arguments: Any) -> NoReturn:
        # On 2.38, stock's version leaks the inner graph's variables into the outer one's shapes.
        raise ShapeError("the shapes are read from the results")

    def chunk(self, inputs: Sequence[Any], start: int, stop: int) -> list[Any]:
        end = 1 + self.n_sequences
        return [inputs[0], *(x[start:stop] for x in inputs[1:end]), *inputs[end:]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        count, step = len(inputs[1]), int(inputs[0])
        results = [np.array(x) for x in self.fn(*self.chunk(inputs, 0, step))]
        for n in range(self.n_sums, len(results)):
            first, results[n] = (
                results[n],
                np.empty((count, *results[n].shape[1:]), results[n].dtype),
            )
            results[n][:step] = first
        for start in range(step, count, step):
            for n, part in enumerate(self.fn(*self.chunk(inputs, start, start + step))):
                if n < self.n_sums:
                    results[n] += part
                else:
                    results[n][start : start + step] = part
        for output, result in zip(outputs, results, strict=True):
            output[0] = result
