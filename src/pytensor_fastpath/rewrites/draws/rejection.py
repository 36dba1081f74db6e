"""Speeds up the loop in which PyMC draws a truncated variable until all entries are in bounds."""

from contextlib import suppress

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.exceptions import NotScalarConstantError
from pytensor.tensor.random import basic as laws
from pytensor.tensor.subtensor import IncSubtensor

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.masks import READS, mask_of
from pytensor_fastpath.graphs.patterns import op_of
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, rule

# Valid parameters for which a draw takes next to no time.
_IDLE_PARAMETERS = {
    laws.PoissonRV: (0,),
    laws.BinomialRV: (0, 0),
    laws.NegBinomialRV: (1, 1),
    laws.GammaRV: (0, 1),
}


@rule("draws", tracks=[Scan], stages=[Stage.BEFORE_SCANS])
def redraw_rejected(node: Apply, context: Context) -> Outcome:
    """scan(poisson(rate)[rejected]) -> scan(poisson(where(rejected, rate, 0))[rejected])"""
    op, changed = node.op, []
    has_draw = any(type(step.op) in _IDLE_PARAMETERS for step in op.fgraph.apply_nodes)
    if context.backend is Backend.JAX or not (op.info.as_while and has_draw):
        return None

    def rewrite(body: FunctionGraph) -> None:
        MergeOptimizer().rewrite(body)  # the next generator may come from a copy of the draw
        # An impossible parameter must still raise, so the first step has to draw with all of them.
        states = zip(op.inner_sitsot(body.inputs), op.outer_sitsot(node.inputs), strict=True)
        masks = [state for state, buffer in states if _starts_true(buffer)]
        varying = set(body.inputs) - set(op.inner_non_seqs(body.inputs))
        for draw in [step for step in body.toposort() if type(step.op) in _IDLE_PARAMETERS]:
            generator, size, *parameters = draw.inputs
            mask = _mask_over(draw.outputs[1], body)
            if mask in masks and varying.isdisjoint(ancestors(parameters)):
                pairs = zip(parameters, _IDLE_PARAMETERS[type(draw.op)], strict=True)
                masked = [pt.switch(mask, x, pt.constant(idle, dtype=x.dtype)) for x, idle in pairs]
                new = draw.op.make_node(generator, size, *masked)
                body.replace_all(zip(draw.outputs, new.outputs, strict=True))
                changed.append(draw)

    new_op = compat.with_rewritten_body(op, rewrite)
    message = "a rejection loop spends no time on the entries that it has accepted"
    return Fired(new_op.make_node(*node.inputs).outputs, message) if changed else None


def _mask_over(drawn: Variable, body: FunctionGraph) -> Variable | None:
    """The mask over all axes through which alone a draw is read."""
    readers = body.clients[drawn]
    mask = mask_of(readers[0][0], READS) if len(readers) == 1 and readers[0][1] == 0 else None
    is_whole = mask is not None and mask.flags.type.broadcastable == drawn.type.broadcastable
    return mask.flags if mask and is_whole else None


def _starts_true(buffer: Variable) -> bool:
    if isinstance(op_of(buffer), IncSubtensor) and buffer.owner.op.set_instead_of_inc:
        with suppress(NotScalarConstantError):
            return bool(pt.get_underlying_scalar_constant_value(buffer.owner.inputs[1]))
    return False
