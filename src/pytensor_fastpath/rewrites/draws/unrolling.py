"""Writes out the steps of a short scan whose draws change in size, such as LKJ's onion method."""

from itertools import islice

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import op_of, scalar_value, substitute
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, rule

# More steps than this take longer to compile one by one than Numba takes for the loop.
MOST_STEPS = 48


@rule("draws", tracks=[Scan], stages=[Stage.CANONICAL])
def unroll_draws(node: Apply, context: Context) -> Outcome:
    """scan(draw(size=step), constant steps) -> each step on its own, with its size known"""
    info, (inputs, outputs) = node.op.info, (node.op.inner_inputs, node.op.inner_outputs)
    if context.backend is Backend.JAX or info.as_while or info.n_mit_mot:
        return None
    draws = [x.owner for x in ancestors(outputs) if isinstance(op_of(x), RandomVariable)]
    if set(ancestors([draw.inputs[1] for draw in draws])).isdisjoint(inputs[: info.n_seqs]):
        return None
    count = scalar_value(node.inputs[0])
    if count is None or not bool(info.n_nit_sot) <= count <= MOST_STEPS:
        return Declined(f"its draws change in size, and it may have over {MOST_STEPS} steps")
    return Fired(_unrolled(node, count), f"{count} steps of draws are written out one by one")


def _unrolled(node: Apply, count: int) -> list[Variable]:
    info, outer_inputs = node.op.info, iter(node.inputs[1:])
    counts = info.n_seqs, len(info.tap_array), info.n_untraced_sit_sot, info.n_nit_sot
    sequences, buffers, untraced, mapped_lengths = (list(islice(outer_inputs, n)) for n in counts)
    (inputs, outputs), non_sequences = compat.fresh_body(node.op), list(outer_inputs)
    states = [
        [buffer[n] for n in range(-min(taps))]
        for buffer, taps in zip(buffers, info.tap_array, strict=True)
    ]
    mapped: list[list[Variable]] = [[] for _ in mapped_lengths]
    for step in range(count):
        pairs = zip(states, info.tap_array, strict=True)
        tapped = [rows[tap] for rows, taps in pairs for tap in taps]
        operands = [*(x[step] for x in sequences), *tapped, *untraced, *non_sequences]
        results = iter(substitute(outputs, dict(zip(inputs, operands, strict=True))))
        for rows in (*states, *mapped):
            rows.append(next(results))
        untraced = list(results)
    # Scan keeps only the latest steps if a buffer is too short for all of them.
    lengths = [*(buffer.shape[0] for buffer in buffers), *mapped_lengths]
    stacks = [pt.stack(rows)[-n:] for rows, n in zip((*states, *mapped), lengths, strict=True)]
    return [*stacks, *untraced]
