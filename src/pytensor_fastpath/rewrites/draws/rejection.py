"""Rewrites the loop in which PyMC draws a truncated variable until all entries are in bounds."""

from collections.abc import Sequence
from contextlib import suppress

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.exceptions import NotScalarConstantError
from pytensor.tensor.random import basic as laws
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor

from pytensor_fastpath import compat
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
    """scan(x[rejected].set(draw[rejected])) -> scan(where(rejected, draw, x))"""
    op = node.op
    if context.backend is Backend.JAX or not op.info.as_while:
        return None
    if not any(map(_redrawn, ancestors(op.inner_outputs))):
        return None

    def rewrite(body: FunctionGraph) -> None:
        MergeOptimizer().rewrite(body)  # the next generator may come from a copy of the draw
        states = zip(op.inner_sitsot(body.inputs), op.outer_sitsot(node.inputs), strict=True)
        full_at_first = [state for state, buffer in states if _starts_true(buffer)]
        for updated in [x for step in body.toposort() for x in step.outputs]:
            if not (match := _redrawn(updated)):
                continue
            old, drawn, mask = match
            # An impossible parameter must still raise, so the first step has to draw every entry.
            may_idle = mask in full_at_first and _is_only_read_by(updated, drawn, body)
            body.replace(updated, pt.switch(mask, drawn, old))
            if may_idle and type(op_of(drawn)) in _IDLE_PARAMETERS:
                _idle_unless(mask, drawn.owner, op.inner_non_seqs(body.inputs), body)

    outputs = compat.with_rewritten_body(op, rewrite).make_node(*node.inputs).outputs
    return Fired(outputs, "a loop that redraws rejected entries keeps the sizes of its arrays")


def _redrawn(x: Variable) -> tuple[Variable, Variable, Variable] | None:
    """The old array, the draw and the mask of `old[mask].set(draw[mask])`."""
    if type(op_of(x)) is not AdvancedIncSubtensor or not x.owner.op.set_instead_of_inc:
        return None
    (old, part), index = x.owner.inputs[:2], compat.indices_of(x.owner)
    if type(op_of(part)) is not AdvancedSubtensor or compat.indices_of(part.owner) != index:
        return None
    drawn, mask = part.owner.inputs[0], index[0]
    is_mask = len(index) == 1 and getattr(mask, "dtype", None) == "bool"
    if not is_mask:
        return None
    is_alike = len({y.type.broadcastable for y in (old, drawn, mask)}) == 1
    return (old, drawn, mask) if is_alike and old.dtype == drawn.dtype else None


def _starts_true(buffer: Variable) -> bool:
    if isinstance(op_of(buffer), IncSubtensor) and buffer.owner.op.set_instead_of_inc:
        with suppress(NotScalarConstantError):
            return bool(pt.get_underlying_scalar_constant_value(buffer.owner.inputs[1]))
    return False


def _is_only_read_by(updated: Variable, drawn: Variable, body: FunctionGraph) -> bool:
    return len(body.clients[drawn]) == len(body.clients[updated.owner.inputs[1]]) == 1


def _idle_unless(
    mask: Variable, draw: Apply, invariants: Sequence[Variable], body: FunctionGraph
) -> None:
    """Gives the entries that are already accepted parameters that are quick to draw from."""
    generator, size, *parameters = draw.inputs
    if set(ancestors(parameters)).isdisjoint(set(body.inputs) - set(invariants)):
        pairs = zip(parameters, _IDLE_PARAMETERS[type(draw.op)], strict=True)
        masked = [pt.switch(mask, x, pt.constant(idle, dtype=x.dtype)) for x, idle in pairs]
        new = draw.op.make_node(generator, size, *masked)
        body.replace_all(zip(draw.outputs, new.outputs, strict=True))
