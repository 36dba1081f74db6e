"""A scan that ends on a condition runs once to count its steps, and again to keep them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import foreign_calls
from pytensor_fastpath.compiler.frontend.dispatch import trial
from pytensor_fastpath.compiler.frontend.scans import KEEPS_ITS_STEPS
from pytensor_fastpath.compiler.frontend.subgraph import Subgraph
from pytensor_fastpath.compiler.frontend.translation import translated
from pytensor_fastpath.compiler.ir.guards import Unsupported
from pytensor_fastpath.compiler.ir.tensors import postorder
from pytensor_fastpath.rewrites.fusion import costs
from pytensor_fastpath.rewrites.fusion.ops import CountSteps
from pytensor_fastpath.rewrites.fusion.regions import Partition, size


def is_worth_counting(node: Apply, partition: Partition) -> bool:
    if partition.refusals[node] != KEEPS_ITS_STEPS:
        return False
    body = list(ancestors(compat.fresh_body(node.op)[1]))
    is_random = not all(isinstance(x.type, pt.TensorType) for x in (*node.inputs, *node.outputs))
    if is_random or any(x.owner and size(x) > costs.MOST_RECOUNTED for x in body):
        return False
    try:
        with trial(partition.is_lazy):
            operands = list(map(partition.operand, _counter_inputs(node)))
            count = translated(*_counter(node).graph(), operands)
    except Unsupported:
        return False
    return not foreign_calls.calls_in(postorder(count))  # such a node should not run twice


def _new_scan(op: Scan, inputs: list[Variable], outputs: list[Variable], **changes: Any) -> Scan:
    return Scan(inputs, outputs, replace(op.info, **changes), mode=op.mode, name=op.name)


def _operand_bounds(op: Scan) -> tuple[int, int, int]:
    """Where a scan's buffers begin and end among its operands, and where untraced states end."""
    first = 1 + op.info.n_seqs
    return first, (end := first + len(op.info.tap_array)), end + op.info.n_untraced_sit_sot


def _counter_inputs(node: Apply) -> list[Variable]:
    """The operands, with just the first rows of each buffer."""
    operands = list(node.inputs)
    for n, taps in enumerate(node.op.info.tap_array, _operand_bounds(node.op)[0]):
        shape = (depth := -min(taps)), *operands[n].type.shape[1:]
        operands[n] = pt.specify_shape(operands[n][:depth], shape)
    return operands


def _counter(node: Apply) -> Subgraph:
    op, info, place = node.op, node.op.info, _operand_bounds(node.op)[2]
    (inputs, outputs), steps = compat.fresh_body(op), pt.lscalar()
    inputs.insert(len(inputs) - info.n_non_seqs, steps)
    outputs.insert(-1, steps + 1)
    scan = _new_scan(op, inputs, outputs, n_untraced_sit_sot=info.n_untraced_sit_sot + 1)
    outer = [x.type() for x in _counter_inputs(node)]
    added = map(pt.constant, np.array([0, *[1] * info.n_nit_sot], "int64"))
    results = scan(*outer[:place], *added, *outer[place + info.n_nit_sot :], return_list=True)
    return Subgraph.between(outer, results[-1:])


def with_counted_steps(node: Apply) -> list[Variable]:
    op, operands, (first, _, place) = node.op, list(node.inputs), _operand_bounds(node.op)
    operands[0] = count = CountSteps(_counter(node))(*_counter_inputs(node))
    for n, taps in enumerate(op.info.tap_array, first):
        operands[n] = operands[n][: count - min(taps)]
    for n in range(place, place + op.info.n_nit_sot):
        operands[n] = pt.minimum(operands[n], count)
    inputs, outputs = compat.fresh_body(op)
    return _new_scan(op, inputs, outputs[:-1], as_while=False)(*operands, return_list=True)
