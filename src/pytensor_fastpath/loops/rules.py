"""Scans of independent steps are vectorised, and other summed scans carry a total."""

from pytensor.graph.basic import Apply
from pytensor.scan.op import Scan
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.loops.accumulating import accumulated
from pytensor_fastpath.loops.mapping import Mapping
from pytensor_fastpath.loops.sequences import Counter
from pytensor_fastpath.loops.steps import Steps, read_steps, sums_of
from pytensor_fastpath.loops.vectorise import NotVectorisable
from pytensor_fastpath.patterns import static_slice
from pytensor_fastpath.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rule import Context, Stage, rule


@rule("loops", tracks=[Scan], stages=[Stage.FIRST])
def vectorise_scan(node: Apply, context: Context) -> Outcome:
    """scan(f, xs).sum(0) -> f(xs).sum(0), on all steps at once or on chunks of them"""
    counter = context.memo.setdefault(Counter, Counter({}))
    steps = read_steps(node, counter)
    if isinstance(steps, Declined):
        return steps
    if _needs_few_steps(steps, context):
        return Declined("only some of the steps are used")
    try:
        mapping = Mapping(steps, context.fgraph.clients, counter)
    except NotVectorisable as refusal:
        return Declined(f"the steps cannot run at once, as {refusal}")
    new = mapping.replacements()
    message = "independent steps run " + ("in chunks" if mapping.in_chunks else "all at once")
    return Fired(list(new.values()), message, list(steps.sequences.values()), replaces=list(new))


def _needs_few_steps(steps: Steps, context: Context) -> bool:
    """Stock stops such a scan after the last step that is read."""
    uses = [sums_of(out, context.fgraph.clients) for out in steps.maps]
    readers = [client for sums, others in uses for client in sums + others]

    def reads_few(client: Apply) -> bool:
        if not isinstance(client.op, Subtensor):
            return False
        bounds = static_slice(compat.indices_of(client)[0])
        return bounds is None or bounds.stop is not None

    return not steps.totals and bool(readers) and all(map(reads_few, readers))


@rule("loops", tracks=[Scan], stages=[Stage.FIRST])
def accumulate_scan(node: Apply, context: Context) -> Outcome:
    """scan(f, xs).sum(0) -> the last value of scan(total + f(x)), if the steps must run in turn"""
    info = node.op.info
    if info.as_while or info.mit_sot_in_slices or info.mit_mot_in_slices:
        return None
    if not (new := accumulated(node, context.fgraph.clients)):
        return None
    return Fired(
        list(new.values()), "a running total replaces the stored steps", replaces=list(new)
    )


RULES = [vectorise_scan, accumulate_scan]
