"""A loop over scalar arithmetic, which becomes a `scan` once it has been differentiated.

A `scan` of small matrices runs five times as long, and one with a node for each scalar takes ten
times as long to differentiate and rewrite. So a step is one elementwise Op on a packed state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any

import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import Elemwise

from pytensor_fastpath.compat import CompatibleOp

Group = Sequence[Variable]


def scalars(count: int) -> list[Variable]:
    return [ps.float64() for _ in range(count)]


@dataclass(frozen=True, eq=False)
class ScalarStep:
    """A graph of scalars. The first group of its inputs and of its outputs is the state."""

    inputs: Sequence[Group]
    outputs: Sequence[Group]

    @cached_property
    def op(self) -> Elemwise:
        outputs = [ps.identity(x) for x in chain(*self.outputs)]
        return Elemwise(ps.Composite(list(chain(*self.inputs)), outputs))


def _with_distinct_operands(outputs: list[Variable]) -> list[Variable]:
    """Stock's gradient of a scalar product is wrong if two of its factors are the same variable."""
    new: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        operands: list[Variable] = []
        for x in (new.get(x, x) for x in node.inputs):
            operands.append(ps.identity(x) if x in operands else x)
        new[node.out] = node.op(*operands)
    return [new.get(x, x) for x in outputs]


@cache
def _backwards(step: ScalarStep, is_read: tuple[bool, ...]) -> ScalarStep:
    """Carries the state's cotangent. It takes the step's inputs, then the results' cotangents."""
    carried = scalars(len(step.inputs[0]))
    results = [group for group, read in zip(step.outputs, is_read, strict=True) if read]
    cotangents = [scalars(len(group)) for group in results]
    # The first result of a loop is the state before each step.
    results[: is_read[0]] = step.inputs[: is_read[0]]
    outputs = [ps.identity(x) for x in _with_distinct_operands([*chain(step.outputs[0], *results)])]
    known = dict(zip(outputs, chain(carried, *cotangents), strict=True))
    inputs = list(chain(*step.inputs))
    found = pytensor.grad(
        None, inputs, known_grads=known, disconnected_inputs="ignore", return_disconnected="none"
    )
    gradients = iter(ps.constant(0, dtype="float64") if g is None else g for g in found)
    groups = [[next(gradients) for _ in group] for group in step.inputs]
    return ScalarStep([carried, *step.inputs, *cotangents], groups)


class _Recurrence(CompatibleOp):
    """Runs a step from a state of zeros. Each array holds a group: (steps, scalars, *batch).

    An argument may broadcast along the batch, and any but the first along the steps. The results
    are the state before each step, and the step's other outputs.
    """

    __props__ = ("step",)
    is_placeholder = True

    def __init__(self, step: ScalarStep) -> None:
        self.step = step

    def make_node(self, *arguments: Variable) -> Apply:
        shapes = [x.type.shape for x in arguments]
        batch = [1 if set(sizes) == {1} else None for sizes in zip(*shapes, strict=True)][2:]
        outputs = [(shapes[0][0], len(group), *batch) for group in self.step.outputs]
        return Apply(self, arguments, [pt.tensor(dtype="float64", shape=s) for s in outputs])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        raise NotImplementedError("the compile that makes this Op also replaces it")

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        is_read = tuple(not isinstance(g.type, DisconnectedType) for g in cotangents)
        read = [g for g in cotangents if not isinstance(g.type, DisconnectedType)]
        arguments = (x if x.type.shape[0] == 1 else x[::-1] for x in (outputs[0], *inputs, *read))
        _, *gradients = _Recurrence(_backwards(self.step, is_read))(*arguments)
        sums = []
        for x, gradient in zip(inputs, gradients, strict=True):
            axes = [a for a, n in enumerate(x.type.shape) if n == 1 != gradient.type.shape[a]]
            total = gradient.sum(axes, keepdims=True) if axes else gradient
            sums.append(total if 0 in axes else total[::-1])
        return sums

    def decompose(self, *arguments: Variable) -> list[Variable]:
        sequences = [x for x in arguments if x is arguments[0] or x.type.shape[0] != 1]
        widths = [len(group) for group in self.step.inputs]

        def advance(*rows: Variable) -> list[Variable]:
            current = dict(zip(sequences, rows, strict=False))
            groups = [rows[-1], *(current[x] if x in current else x[0] for x in arguments)]
            flat = [x[k] for x, width in zip(groups, widths, strict=True) for k in range(width)]
            results = iter(self.step.op(*flat, return_list=True))
            state, *others = (pt.stack([next(results) for _ in g]) for g in self.step.outputs)
            return [state, rows[-1], *others]

        batch = (
            pt.broadcast_shape(*(x[:0, :0] for x in arguments))[2:] if arguments[0].ndim > 2 else ()
        )
        starts = [pt.zeros((widths[0], *batch), "float64"), *[None] * len(self.step.outputs)]
        return pytensor.scan(advance, sequences, starts, return_updates=False)[1:]


def recurrence(step: ScalarStep, *arguments: Variable) -> list[Variable]:
    """The step's outputs beside its state, for each row of the arguments."""
    return _Recurrence(step)(*arguments)[1:]
