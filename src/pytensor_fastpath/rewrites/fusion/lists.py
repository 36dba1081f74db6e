"""Turns a list of arrays, which no kernel can hold, into one array."""

import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor.basic import Choose

from pytensor_fastpath.graphs.patterns import op_name, op_of
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, rule


@rule("fusion", tracks=[Choose], stages=[Stage.FUSION])
def stacked_choices(node: Apply, context: Context) -> Outcome:
    """choose(i, [a, b]) -> choose(i, stack([a, b])), unless a length is open and may broadcast"""
    index, choices = node.inputs
    if op_name(op_of(choices)) != "MakeList" or None in choices.type.ttype.shape:
        return None
    return Fired([node.op(index, pt.stack(choices.owner.inputs))])
