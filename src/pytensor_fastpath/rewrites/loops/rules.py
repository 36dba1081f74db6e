"""Scans of independent steps are vectorised, and other summed scans carry a total."""

from dataclasses import dataclass, field
from math import prod

from pytensor.graph.basic import Apply
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan

from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, rule
from pytensor_fastpath.rewrites.loops import costs
from pytensor_fastpath.rewrites.loops.accumulating import accumulated
from pytensor_fastpath.rewrites.loops.body import NotVectorisable
from pytensor_fastpath.rewrites.loops.mapping import Mapping
from pytensor_fastpath.rewrites.loops.sequences import Counter
from pytensor_fastpath.rewrites.loops.uses import feeds_a_log_erfc_gradient


@dataclass
class _Scans:
    """What each of the two rules has learnt about scans, for the other to read."""

    accumulating: set[Apply] = field(default_factory=set)
    not_vectorisable: dict[Apply, str] = field(default_factory=dict)


@rule("loops", tracks=[Scan], stages=[Stage.BEFORE_SCANS], suits_gpu=True)
def vectorise_scan(node: Apply, context: Context) -> Outcome:
    """scan(f, xs).sum(0) -> f(xs).sum(0), on all steps at once or on chunks of them"""
    if node in context.state(_Scans).accumulating:
        return None
    try:
        # Stock stabilises that gradient only while it cannot simplify the square of the argument.
        if feeds_a_log_erfc_gradient(node, context.fgraph.clients):
            raise NotVectorisable("the gradient of log(erfc) of its result would not be stabilised")
        mapping = Mapping(node, context.fgraph.clients, context.state(Counter))
        is_static = mapping.fits and mapping.steps.count.unknown is None
        if context.backend is Backend.JAX and not is_static and (op := mapping.whole.needs_lengths):
            raise NotVectorisable(f"on JAX, {op} needs the number of steps at compile time")
        limit = costs.max_copied(context.backend)
        shapes = [x.type.shape[1:] for x in mapping.copied]
        if any(None not in shape and prod(shape) > limit for shape in shapes):
            raise NotVectorisable("each step picks a large array, which need not be copied")
    except NotVectorisable as refusal:
        context.state(_Scans).not_vectorisable[node] = str(refusal)
        return Declined(str(refusal))
    is_open = context.backend is not Backend.JAX and any(None in shape for shape in shapes)
    new = mapping.replacements(limit if is_open else None)
    message = "independent steps run " + ("all at once" if mapping.fits else "in chunks")
    operands = list(mapping.steps.sequences.values())
    return Fired(list(new.values()), message, operands, replaces=list(new))


@rule("loops", tracks=[Scan], stages=[Stage.BEFORE_SCANS])
def accumulate_scan(node: Apply, context: Context) -> Outcome:
    """scan(f, xs).sum(0) -> the last value of scan(total + f(x)), if the steps must run in turn"""
    info = node.op.info
    if info.as_while or info.mit_sot_in_slices or info.mit_mot_in_slices:
        return None
    if not (new := accumulated(node, context.fgraph.clients)):
        return None
    rebuilt = (x.owner for x in ancestors(new.values(), node.inputs) if x not in node.inputs)
    context.state(_Scans).accumulating.update(rebuilt)
    message = "a running total replaces the stored steps"
    if reason := context.state(_Scans).not_vectorisable.get(node):
        message += f", which still run in turn: {reason}"
    return Fired(list(new.values()), message, replaces=list(new))


RULES = [vectorise_scan, accumulate_scan]
