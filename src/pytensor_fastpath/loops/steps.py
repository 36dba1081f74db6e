"""Reads a scan as independent steps, and finds out how each of its results is used."""

from dataclasses import dataclass, field

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.loops import sequences
from pytensor_fastpath.loops.sequences import Count, Counter, first_index
from pytensor_fastpath.patterns import FLOATS, is_zeros, scalar_op_of, scalar_value, static_slice
from pytensor_fastpath.remarks import Declined

# A narrower total of integers may wrap, and one of booleans is no sum.
_TOTALS = (*FLOATS, "int64", "complex64", "complex128")


@dataclass
class Steps:
    """A scan's body, on the rows of its sequences and on variables from outside it."""

    count: Count
    sequences: dict[Variable, Variable]  # by the variable for one row
    backwards: bool  # the scan goes from their last rows to their first
    maps: dict[Variable, Variable] = field(default_factory=dict)  # by output: one step's value
    # By output: one step's share of a running total, and its start.
    totals: dict[Variable, tuple[Variable, Variable]] = field(default_factory=dict)
    constants: dict[Variable, Variable] = field(default_factory=dict)  # by output: its every row


def read_steps(node: Apply, counter: Counter) -> Steps | Declined:
    op, info = node.op, node.op.info
    if info.as_while:
        return Declined("the scan may stop early")
    if info.mit_sot_in_slices or any(taps != (0, 1) for taps in info.mit_mot_in_slices):
        return Declined("a step reads several earlier steps")
    if op.inner_untraced_sit_sot(op.inner_inputs):
        return Declined("the steps draw random numbers, or update a shared variable")
    inputs, outputs = compat.fresh_body(op)
    outside = dict(zip(op.inner_non_seqs(inputs), op.outer_non_seqs(node.inputs), strict=True))
    steps = Steps(counter.count(node.inputs[0]), {}, False)
    carries = op.inner_sitsot(inputs)
    shares = [
        _share(new, old) for new, old in zip(op.inner_sitsot_outs(outputs), carries, strict=True)
    ]
    values = op.inner_nitsot_outs(outputs)
    if not _read_cotangents(node, inputs, outputs, counter, steps, outside) or any(
        x is None for x in shares
    ):
        return Declined("a step depends on the one before, other than by adding to a total")
    used = set(ancestors([*shares, *values]))
    if used & {*carries, *op.inner_mitmot(inputs)[1::2]}:
        return Declined("a step depends on the one before, other than by adding to a total")
    rows = {}
    for row, sequence in zip(op.inner_seqs(inputs), op.outer_seqs(node.inputs), strict=True):
        if row in used and (repeated := sequences.repeated_row(sequence)) is not None:
            outside[row] = repeated
        elif row in used:
            rows[row] = counter.rows(_cut(sequence, steps.count, counter))
    steps.backwards = bool(rows) and all(flipped for _, flipped in rows.values())
    for row, (source, flipped) in rows.items():
        steps.sequences[row] = source[::-1] if flipped != steps.backwards else source
    known = {old: old.type.filter_variable(new) for old, new in outside.items() if old in used}
    bound = graph_replace([*shares, *values], known) if known else [*shares, *values]
    starts = map(sequences.first_row, op.outer_sitsot(node.inputs))
    steps.totals = dict(
        zip(op.outer_sitsot_outs(node.outputs), zip(bound, starts, strict=False), strict=True)
    )
    steps.maps = dict(zip(op.outer_nitsot_outs(node.outputs), bound[len(shares) :], strict=True))
    return steps


def _cut(sequence: Variable, count: Count, counter: Counter) -> Variable:
    if counter.length(sequence) == count:
        return sequence
    n = count.variable()  # a sequence that is too short must still raise
    return pt.specify_shape(sequence[:n], (n, *[None] * (sequence.ndim - 1)))


def _share(new: Variable, old: Variable) -> Variable | None:
    """`x`, if `new` is `old + x`."""
    if new is old:
        return None
    if isinstance(new.owner and new.owner.op, SpecifyShape):
        return _share(new.owner.inputs[0], old)
    op = scalar_op_of(new)
    if not isinstance(op, ps.Add | ps.Sub) or new.dtype != old.dtype or new.dtype not in _TOTALS:
        return None
    terms = [x.astype(new.dtype) for x in new.owner.inputs]
    if isinstance(op, ps.Sub):
        terms[1] = -terms[1]
    for n, term in enumerate(terms):
        others = terms[:n] + terms[n + 1 :]
        if term is old:
            return pt.add(*others) if len(others) > 1 else others[0]
        if (inner := _share(term, old)) is not None:
            return pt.add(inner, *others)
    return None


def _read_cotangents(
    node: Apply,
    inputs: list[Variable],
    outputs: list[Variable],
    counter: Counter,
    steps: Steps,
    outside: dict[Variable, Variable],
) -> bool:
    """The gradient of a running total's last value hands that cotangent to every step."""
    op = node.op
    taps, buffers = op.inner_mitmot(inputs), op.outer_mitmot(node.inputs)
    for n, (new, buffer) in enumerate(zip(op.inner_mitmot_outs(outputs), buffers, strict=True)):
        source, flipped = counter.rows(buffer)
        cotangent = sequences.only_last_row(source) if flipped or is_zeros(source) else None
        if cotangent is None or _share(new, taps[2 * n + 1]) is not taps[2 * n]:
            return False
        outside[taps[2 * n]] = steps.constants[op.outer_mitmot_outs(node.outputs)[n]] = cotangent
    return True


Clients = dict[Variable, list[tuple[Apply, int]]]


def _reads_only_shape(client: Apply, place: int, clients: Clients) -> bool:
    if isinstance(client.op, Shape | Shape_i):
        return True
    if isinstance(getattr(client.op, "scalar_op", None), ps.Second):
        return place == 0
    is_view = isinstance(client.op, Subtensor | DimShuffle | SpecifyShape) and place == 0
    return is_view and all(_reads_only_shape(*use, clients) for use in clients[client.outputs[0]])


def sums_of(stack: Variable, clients: Clients) -> tuple[list[Apply], list[Apply]]:
    """The clients that sum over the steps, and the others that read the values."""
    readers = [use[0] for use in clients[stack] if not _reads_only_shape(*use, clients)]
    sums = [c for c in readers if isinstance(c.op, Sum) and (c.op.axis is None or 0 in c.op.axis)]
    return sums, [client for client in readers if client not in sums]


def lasts_of(trace: Variable, clients: Clients) -> tuple[list[Variable], bool]:
    """The variables that are a trace's last row, and whether anything reads the others."""
    lasts, reads_more = [], False
    for client, place in clients[trace]:
        index = first_index(client.outputs[0]) if isinstance(client.op, Subtensor) else None
        if static_slice(index) == slice(1, None):
            found, more = lasts_of(client.outputs[0], clients)
            lasts, reads_more = lasts + found, reads_more or more
        elif isinstance(index, Variable | int) and scalar_value(index) == -1:
            lasts.append(client.outputs[0])
        elif not _reads_only_shape(client, place, clients):
            reads_more = True
    return lasts, reads_more
