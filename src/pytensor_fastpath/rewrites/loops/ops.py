"""The Op that runs a vectorised body on a chunk of steps at a time."""

from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from pytensor import config
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.exceptions import ShapeError

from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.scans import Steps, history, total
from pytensor_fastpath.compiler.frontend.translation import inlined
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import as_length
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.tensors import Span, Value


class Chunked(OpFromGraph):
    """Computes what its graph does on all steps at once, but takes the steps in chunks.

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

    def link_mode(self, impl: str | None) -> Any:
        """PyTensor 3 would run the graph's nodes from Python, even in a compiled function."""
        return super().link_mode(impl or ("c" if config.cxx else None))

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        first, *rest = inputs
        sequences, rest = rest[: self.n_sequences], rest[self.n_sequences :]
        count, step, body = len(sequences[0]), int(first), self.fn
        results = [np.array(x) for x in body(first, *(x[:step] for x in sequences), *rest)]
        for n in range(self.n_sums, len(results)):
            part = results[n]
            results[n] = np.empty((count, *part.shape[1:]), part.dtype)
            results[n][:step] = part
        for start in range(step, count, step):
            rows = slice(start, start + step)
            for n, part in enumerate(body(first, *[x[rows] for x in sequences], *rest)):
                if n < self.n_sums:
                    results[n] += part
                else:
                    results[n][rows] = part
        for output, result in zip(outputs, results, strict=True):
            output[0] = result


class Stepwise(Chunked):
    """Takes one step at a time if its first input is 1. If that is 0, it passes on its last inputs.

    Its graph reads the first row alone, so a lookup in it is a view and not a copy.
    """

    @property
    def view_map(self) -> dict[int, list[int]]:
        first = len(self.inner_inputs) - len(self.inner_outputs)
        return {n: [first + n] for n in range(len(self.inner_outputs))}

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        if inputs[0]:
            return super().perform(node, inputs, outputs)
        for output, value in zip(outputs, inputs[-len(outputs) :], strict=True):
            output[0] = value


@translates(Chunked, Stepwise)
def _as_loop(node: Apply, op: Chunked, size: Value, *args: Value) -> list[Value]:
    """A loop over the whole chunks, and then the steps that are left."""
    sequences, rest = args[: op.n_sequences], args[op.n_sequences :]
    step, count = as_length(static_int(size)), sequences[0].shape[0]
    if isinstance(op, Stepwise):
        if step == 0:
            return list(args[-len(node.outputs) :])
        step = 1

    def body(rows: Iterable[Value]) -> list[Value]:
        return inlined(op, [size, *rows, *rest])

    if count <= step:
        return body(sequences)
    loop = Steps(count // step, args)
    whole = loop.count * step
    chunks = (
        v.reshape(v.take(x, Span(0, 1, whole)), (loop.count, step, *x.shape[1:])) for x in sequences
    )
    parts, end = body(map(loop.row, chunks)), loop.end({})
    results = [
        total(end, [x])
        if n < op.n_sums
        else v.reshape(history(end, x, loop.count), (whole, *x.shape[1:]))
        for n, x in enumerate(parts)
    ]
    if count == whole:
        return results
    left = body(v.take(x, Span(whole, 1, as_length(count - whole))) for x in sequences)
    return [
        v.add(x, y) if n < op.n_sums else v.join([x, y], 0)
        for n, (x, y) in enumerate(zip(results, left, strict=True))
    ]
