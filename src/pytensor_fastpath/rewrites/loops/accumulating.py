"""Gives a scan that must run step by step a running total, in place of its stored steps."""

from dataclasses import replace

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.scan.utils import expand_empty

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import wide_dtype
from pytensor_fastpath.graphs.patterns import shape_of, substitute
from pytensor_fastpath.rewrites.loops.mapping import finished_sum, with_type_of
from pytensor_fastpath.rewrites.loops.sequences import Counter
from pytensor_fastpath.rewrites.loops.uses import Clients, readers, uses_of_map


def first_or_zeros(sequence: Variable) -> Variable:
    """The first row, or zeros if there is none. It serves to infer a step's shape."""
    zeros = pt.zeros([1, *shape_of(sequence)[1:]], sequence.dtype)
    return pt.specify_shape(pt.concatenate([sequence[:1], zeros])[0], sequence.type.shape[1:])


def wide_zeros(step: Variable) -> Variable:
    """Zeros to add the steps to. Shape inference gives their shape without running a step."""
    return pt.zeros(shape_of(step), wide_dtype(step.dtype))


def accumulated(node: Apply, clients: Clients) -> dict[Variable, Variable]:
    """Replacements for all outputs of a scan. Empty unless some output is only summed."""
    op = node.op
    inputs, outputs = compat.fresh_body(op)
    values = dict(
        zip(op.outer_nitsot_outs(node.outputs), op.inner_nitsot_outs(outputs), strict=True)
    )
    known_count = Counter().count(node.inputs[0]).unknown is None
    uses = {out: uses_of_map(readers(out, clients)) for out in values}
    summed = {out: x for out, x in values.items() if uses[out].reduced and not uses[out].others}
    if not summed or (compat.LAST_STATE_NEEDS_A_STEP and not known_count):
        return {}
    first_inputs = [
        *map(first_or_zeros, op.outer_seqs(node.inputs)),
        *(buffer[0] for buffer in op.outer_sitsot(node.inputs)),
        *op.outer_untraced_sit_sot(node.inputs),
        *op.outer_non_seqs(node.inputs),
    ]
    steps = substitute(list(summed.values()), dict(zip(inputs, first_inputs, strict=True)))
    zeros = [
        with_type_of(x.astype(wide_dtype(x.dtype)), wide_zeros(step))
        for x, step in zip(summed.values(), steps, strict=True)
    ]
    totals = [x.type() for x in zeros]
    sums = [
        with_type_of(total, total + x) for total, x in zip(totals, summed.values(), strict=True)
    ]
    carried = len(op.info.sit_sot_in_slices)
    place = op.info.n_seqs + carried
    new_op = Scan(
        [*inputs[:place], *totals, *inputs[place:]],
        [*outputs[:carried], *sums, *outputs[carried:]],
        replace(op.info, sit_sot_in_slices=op.info.sit_sot_in_slices + ((-1,),) * len(sums)),
        mode=op.mode,
        name=op.name,
        allow_gc=op.allow_gc,
    )
    buffers = [expand_empty(x[None], node.inputs[0]) for x in zeros]  # stock trims them to one row
    results = new_op(
        *node.inputs[: 1 + place], *buffers, *node.inputs[1 + place :], return_list=True
    )
    traces = [results.pop(carried) for _ in sums]
    reductions: dict[Variable, Variable] = {}
    kept = dict(zip(node.outputs, results, strict=True))
    for out, trace, start in zip(summed, traces, zeros, strict=True):
        reductions |= {n.outputs[0]: finished_sum(n, trace[-1]) for n in uses[out].reduced}
        count = op.outer_nitsot(node.inputs)[list(values).index(out)]
        kept[out] = pt.zeros((count, *start.shape), out.dtype)  # only its shape is read
    return {old: with_type_of(old, new) for old, new in (reductions | kept).items()}
