"""Reads a scan as independent steps."""

from dataclasses import dataclass, field

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import Assert
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import (
    declared_shape,
    has_own_rewrites,
    is_zeros,
    op_of,
    scalar_op_of,
    substitute,
)
from pytensor_fastpath.graphs.walks import Walk, walked
from pytensor_fastpath.rewrites.loops import sequences
from pytensor_fastpath.rewrites.loops.sequences import Count, Counter

# The dtypes of running totals. A narrower integer may wrap, and adding booleans is no sum.
_TOTALS = (*FLOATS, "int64", "complex64", "complex128")
_is_long_enough = Assert("a sequence has fewer rows than the scan has steps")
_RECURRENT = "a step depends on the one before, other than by adding to a total"


class NotVectorisable(Exception):
    """Says why the steps of a scan cannot run at once."""


@dataclass
class ScanBody:
    """A scan's body, on the rows of its sequences and on variables from outside it."""

    count: Count
    sequences: dict[Variable, Variable]  # keyed by the body's variable for one row
    backwards: bool  # the scan reads the sequences from their last rows to their first
    maps: dict[Variable, Variable] = field(default_factory=dict)  # by output: one step's value
    # By output: what one step adds to a running total, and the total's start.
    totals: dict[Variable, tuple[Variable, Variable]] = field(default_factory=dict)
    constants: dict[Variable, Variable] = field(default_factory=dict)  # by output: the repeated row


def read_body(node: Apply, counter: Counter) -> ScanBody:
    op, info = node.op, node.op.info
    if info.as_while:
        raise NotVectorisable("the scan may stop early")
    if info.mit_sot_in_slices or any(taps != (0, 1) for taps in info.mit_mot_in_slices):
        raise NotVectorisable("a step reads several earlier steps")
    if op.inner_untraced_sit_sot(op.inner_inputs):
        raise NotVectorisable("the steps draw random numbers, or update a shared variable")
    if has_own_rewrites(op.mode):
        raise NotVectorisable("the scan has a mode of its own")
    if op.truncate_gradient != -1:
        raise NotVectorisable("the scan's gradient is truncated")
    if any(0 in declared_shape(x) for x in op.inner_inputs):
        raise NotVectorisable("the steps are empty")  # stock cannot batch their products
    inputs, outputs = compat.fresh_body(op)
    outside = dict(zip(op.inner_non_seqs(inputs), op.outer_non_seqs(node.inputs), strict=True))
    steps = ScanBody(counter.count(node.inputs[0]), {}, False)
    if any(counter.count(length) != steps.count for length in op.outer_nitsot(node.inputs)):
        raise NotVectorisable("a result may have more or fewer rows than there are steps")
    carries, values = op.inner_sitsot(inputs), op.inner_nitsot_outs(outputs)
    added = list(map(_increment, op.inner_sitsot_outs(outputs), carries))
    if None in added or not _read_cotangents(node, inputs, outputs, counter, steps, outside):
        raise NotVectorisable(_RECURRENT)
    used = set(ancestors([*added, *values]))
    if used & {*carries, *op.inner_mitmot(inputs)[1::2]}:
        raise NotVectorisable(_RECURRENT)
    rows: dict[Variable, tuple[Variable, bool]] = {}
    for row, sequence in zip(op.inner_seqs(inputs), op.outer_seqs(node.inputs), strict=True):
        if row in used and (repeated := sequences.repeated_row(sequence)) is not None:
            outside[row] = repeated
        elif row in used:
            source, flipped = counter.rows(_cut(sequence, steps.count, counter))
            if source in counter.recipes:
                value, sources = counter.recipes[source]
                copies = {old: old.type() for old in sources}
                [outside[row]] = substitute([value], copies)
                rows |= {copies[old]: (x, flipped) for old, x in sources.items()}
            else:
                rows[row] = source, flipped
    steps.backwards = bool(rows) and all(flipped for _, flipped in rows.values())
    for row, (source, flipped) in rows.items():
        steps.sequences[row] = source[::-1] if flipped != steps.backwards else source
    bindings = {old: old.type.filter_variable(new) for old, new in outside.items() if old in used}
    bound = substitute([*added, *values], bindings)
    starts = map(sequences.first_row, op.outer_sitsot(node.inputs))
    steps.totals = dict(
        zip(op.outer_sitsot_outs(node.outputs), zip(bound, starts, strict=False), strict=True)
    )
    steps.maps = dict(zip(op.outer_nitsot_outs(node.outputs), bound[len(added) :], strict=True))
    return steps


def _cut(sequence: Variable, count: Count, counter: Counter) -> Variable:
    if counter.length(sequence) == count:
        return sequence
    n = count.variable()  # a sequence that is too short must still raise
    if count.unknown is None:  # JAX needs a constant bound to stay a constant
        # PyTensor 2.38 would merge two slices into one whose bounds are computed.
        rows = sequence if _ends_by(sequence, count, counter) else sequence[:n]
        return pt.specify_shape(rows, (n, *[None] * (sequence.ndim - 1)))
    # Stock would move a `specify_shape` to one operand of a formula, and then not stabilise it.
    return sequence[: _is_long_enough(n, sequence.shape[0] >= n)]


def _ends_by(sequence: Variable, count: Count, counter: Counter) -> bool:
    """Whether the sequence is `x[:count]`."""
    index = sequences.first_index(sequence) if isinstance(op_of(sequence), Subtensor) else None
    if not isinstance(index, slice) or index.stop is None:
        return False
    return index.start is index.step is None and counter.count(index.stop) == count


def _increment(new: Variable, old: Variable) -> Variable | None:
    """`x`, if `new` is `old + x`."""
    return walked(_added, new, old)


def _added(new: Variable, old: Variable) -> Walk[Variable | None]:
    if new is old:
        return None
    if isinstance(new.owner and new.owner.op, SpecifyShape):
        return (yield new.owner.inputs[0], old)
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
        if (inner := (yield term, old)) is not None:
            return pt.add(inner, *others)
    return None


def _read_cotangents(
    node: Apply,
    inputs: list[Variable],
    outputs: list[Variable],
    counter: Counter,
    steps: ScanBody,
    outside: dict[Variable, Variable],
) -> bool:
    """The gradient of a running total's last value hands that cotangent to every step."""
    op = node.op
    taps, buffers = op.inner_mitmot(inputs), op.outer_mitmot(node.inputs)
    for n, (new, buffer) in enumerate(zip(op.inner_mitmot_outs(outputs), buffers, strict=True)):
        source, flipped = counter.rows(buffer)
        cotangent = sequences.only_last_row(source) if flipped or is_zeros(source) else None
        added = _increment(new, taps[2 * n + 1])
        # A total of integers passes no gradient on.
        stays_zero = is_zeros(source) and (
            new is taps[2 * n + 1] or is_zeros(new if added is None else added)
        )
        if cotangent is None or not (added is taps[2 * n] or stays_zero):
            return False
        outside[taps[2 * n]] = steps.constants[op.outer_mitmot_outs(node.outputs)[n]] = cotangent
    return True
