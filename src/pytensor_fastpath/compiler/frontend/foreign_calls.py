"""A foreign node within a loop, a branch or an inner graph, as a call in the middle of a kernel.

The kernel needs the shapes of the node's results beforehand. They come from the results' types,
from the Op's `infer_shape`, or else from a probe, which runs the node once on this call's values.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.exceptions import ShapeError

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.foreign.nodes import has_numba_form, inputs_of, is_stock
from pytensor_fastpath.compiler.foreign.programs import KeptOperand
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import UNKNOWN, Unsupported, fixed, hint, require_at_most
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.lengths import Shape
from pytensor_fastpath.compiler.ir.tensors import Span, Value
from pytensor_fastpath.graphs.patterns import (
    declared_shape,
    is_generator,
    is_ours,
)
from pytensor_fastpath.scopes import set_within

# Takes a node and the values of its `inputs_of`, and gives the shapes of its results.
Probe = Callable[[Apply, Sequence[Value]], Sequence[Shape]]
# From this many entries, the copy of an operand costs as much as the rest of a call of Python.
_LEAST_KEPT = 2**11


class ForeignCall(NamedTuple):
    """The callee of an `Invoke`. If a result turns out to have another shape, the kernel ends."""

    node: Apply
    shapes: Sequence[Shape]
    kept: Mapping[int, KeptOperand]  # by the operand's number
    is_probed: bool
    only_checks: bool = False  # it gives `[True]` in place of the node's results


def calls_in(values: Sequence[Value]) -> list[ForeignCall]:
    """The foreign calls among the values, which must include their operands."""
    callees = (x.op.callee for x in values if isinstance(x.op, o.Invoke))
    return [callee for callee in callees if isinstance(callee, ForeignCall)]


def _unknown_shapes(node: Apply, args: Sequence[Value]) -> list[Shape]:
    """Stands in for a probe before there is a call, as in a trial."""
    return [tuple(n or UNKNOWN for n in declared_shape(x)) for x in node.outputs]


_probe: ContextVar[Probe | None] = ContextVar("fastpath_probe", default=_unknown_shapes)


@contextmanager
def probing(probe: Probe | None) -> Iterator[None]:
    """With None, no node may run for its shapes, as in a branch that is perhaps not taken."""
    with set_within(_probe, probe):
        yield


def can_call(node: Apply) -> bool:
    """An Op that holds others is not called whole: its own foreign nodes are."""
    holds_others = isinstance(node.op, HasInnerGraph | Blockwise | compat.IfElse)
    is_random = any(map(is_generator, node.inputs))
    return not (holds_others or is_random or node.op.destroy_map or is_ours(node.op))


def called(
    node: Apply, args: Sequence[Value], translated: Callable[..., list[Value]]
) -> list[Value] | None:
    """`args` are the values of the node's `inputs_of`. None if values decide a result's shape."""
    shapes: Sequence[Shape] | None = [declared_shape(x) for x in node.outputs]
    if any(None in shape for shape in shapes or ()):
        try:
            shapes = _inferred_shapes(node, args, translated)
        except Unsupported:
            return None
    is_probed = shapes is None
    if shapes is None:
        # A stock Op lacks `infer_shape` only where its operands' shapes do not settle it.
        may_probe = not is_stock(node.op) and type(node.op).perform is not Op.perform
        if not (may_probe and (probe := _probe.get())):
            return None
        for length in (n for x in args for n in x.shape):
            fixed(length)
        shapes = probe(node, args)
    shapes = [tuple(map(fixed, shape)) for shape in shapes]
    dtypes = (x.type.dtype for x in node.outputs)
    kept = _kept_operands(node, args)
    args = [
        v.call(kept[n], [x], [((), "uint64")])[0] if n in kept else x for n, x in enumerate(args)
    ]
    callee = ForeignCall(node, shapes, kept, is_probed)
    return v.call(callee, args, list(zip(shapes, dtypes, strict=True)))


def shape_checks(values: Iterable[Value], results: Sequence[Value]) -> list[Value]:
    """A condition for each probed call among the values of which the results read no entry.

    Such a call would be dropped, though the results may rest on the shapes that its probe found.
    """
    calls = dict.fromkeys(x.args[0] for x in values if isinstance(x.op, o.CallResult))
    probed = [(x, callee) for x in calls for callee in calls_in([x]) if callee.is_probed]
    read = {callee.node for callee in calls_in(v.postorder(results))} if probed else set()
    checks = []
    for call, callee in probed:
        if callee.node not in read:
            operands, check = call.args[: -len(callee.shapes)], callee._replace(only_checks=True)
            checks.append(v.reshape(v.call(check, operands, [((1,), "bool")])[0], ()))
    return checks


def _kept_operands(node: Apply, args: Sequence[Value]) -> dict[int, KeptOperand]:
    """The large operands that no step changes. A Numba form needs no copies."""
    if is_stock(node.op) or has_numba_form(node) or not _varying_by_step(args):
        return {}
    return {
        n: KeptOperand(x.dtype, x.ndim)
        for n, x in enumerate(args)
        if hint(x.size) >= _LEAST_KEPT and not _varying_by_step([x])
    }


def _inferred_shapes(
    node: Apply, args: Sequence[Value], translated: Callable[..., list[Value]]
) -> list[Shape] | None:
    given = [tuple(x.shape) if isinstance(x.type, pt.TensorType) else None for x in node.inputs]
    with suppress(AttributeError, NotImplementedError, ShapeError, TypeError):
        inferred = [tuple(shape or ()) for shape in compat.inferred_shapes(node, given)]
        if list(map(len, inferred)) == [x.type.ndim for x in node.outputs]:
            lengths = [pt.as_tensor(n, dtype="int64") for shape in inferred for n in shape]
            numbers = list(map(static_int, translated(inputs_of([node]), lengths, args)))
            for n in numbers:
                require_at_most(0, n)
            return [tuple(numbers.pop(0) for _ in shape) for shape in inferred]
    return None


def _varying_by_step(values: Sequence[Value]) -> set[Value]:
    """The rows and states that the values read, of the loops that they stand in."""
    order = v.postorder(values)
    closed = {x.args[0] for x in order if isinstance(x.op, o.LoopEnd)}
    in_loops = (x for x in order if isinstance(x.op, o.LoopRow | o.LoopState))
    return {x for x in in_loops if x.args[0] not in closed}


def in_first_step(values: Sequence[Value]) -> list[Value]:
    """The values in the first step of each loop that they stand in."""
    varying, new = _varying_by_step(values), dict[Value, Value]()
    for x in v.postorder(values):
        args = [new[arg] for arg in x.args]
        if x not in varying:
            new[x] = Value(x.op, args, x.shape, x.dtype)
        elif isinstance(x.op, o.LoopRow):
            new[x] = v.reshape(v.take(args[1], Span(0, 1, 1)), x.shape)
        else:
            new[x] = args[1]
    return [new[x] for x in values]
