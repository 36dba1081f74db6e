"""Gives a scan that must run step by step a running total, in place of its stored steps."""

from dataclasses import replace

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import graph_replace
from pytensor.scan.op import Scan
from pytensor.scan.utils import expand_empty

from pytensor_fastpath import compat
from pytensor_fastpath.loops.mapping import finished_sum, with_type_of
from pytensor_fastpath.loops.steps import Clients, sums_of
from pytensor_fastpath.patterns import shape_of


def wide_zeros(step: Variable) -> Variable:
    """Zeros to add the steps to. Shape inference gives their shape without running a step."""
    dtype = {"f": "float64", "c": "complex128", "u": "uint64"}.get(step.dtype[0], "int64")
    return pt.zeros(shape_of(step), dtype)


def accumulated(node: Apply, clients: Clients) -> dict[Variable, Variable]:
    """Replacements for the outputs that are only summed, and for all others. Empty if none is."""
    op, count = node.op, node.inputs[0]
    inputs, outputs = compat.fresh_body(op)
    stacks = dict(
        zip(op.outer_nitsot_outs(node.outputs), op.inner_nitsot_outs(outputs), strict=True)
    )
    uses = {out: sums_of(out, clients) for out in stacks}
    summed = [out for out, (sums, others) in uses.items() if sums and not others]
    if not summed:
        return {}
    first = [
        *(x[0] for x in op.outer_seqs(node.inputs) + op.outer_sitsot(node.inputs)),
        *op.outer_untraced_sit_sot(node.inputs),
        *op.outer_non_seqs(node.inputs),
    ]
    given = {old: old.type.filter_variable(new) for old, new in zip(inputs, first, strict=True)}
    zeros = [
        wide_zeros(x) for x in graph_replace([stacks[out] for out in summed], given, strict=False)
    ]
    zeros = [
        pt.specify_shape(x, stacks[out].type.shape) for x, out in zip(zeros, summed, strict=True)
    ]
    totals = [x.type() for x in zeros]
    sums = [
        with_type_of(total, total + stacks[out]) for total, out in zip(totals, summed, strict=True)
    ]
    n_seqs, n_carried = op.info.n_seqs, len(op.info.sit_sot_in_slices)
    place = n_seqs + n_carried
    new_op = Scan(
        [*inputs[:place], *totals, *inputs[place:]],
        [*outputs[:n_carried], *sums, *outputs[n_carried:]],
        replace(op.info, sit_sot_in_slices=op.info.sit_sot_in_slices + ((-1,),) * len(sums)),
        mode=op.mode,
        name=op.name,
        allow_gc=op.allow_gc,
    )
    buffers = [expand_empty(x[None], count) for x in zeros]
    results = new_op(
        *node.inputs[: 1 + place], *buffers, *node.inputs[1 + place :], return_list=True
    )
    traces = results[n_carried : n_carried + len(sums)]
    kept = dict(
        zip(node.outputs, results[:n_carried] + results[n_carried + len(sums) :], strict=True)
    )
    new = {}
    for out, trace, start in zip(summed, traces, zeros, strict=True):
        new |= {client.outputs[0]: finished_sum(client, trace[-1]) for client in uses[out][0]}
        kept[out] = pt.zeros((count, *start.shape), out.dtype)  # only its shape is read
    return {old: with_type_of(old, value) for old, value in (new | kept).items()}
