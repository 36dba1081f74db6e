"""Merges the copies of a draw that stock's rewrites leave in a scan's step."""

from pytensor.graph.basic import Apply
from pytensor.graph.rewriting.basic import MergeOptimizer
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from pytensor_fastpath import compat
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, rule


def _repeats_a_generator(op: Scan) -> bool:
    operands = (x for node in op.fgraph.apply_nodes for x in node.inputs)
    generators = [x for x in operands if isinstance(x.type, RandomType)]
    return len(set(generators)) < len(generators)


@rule("draws", tracks=[Scan], stages=[Stage.BEFORE_FUSION])
def merge_draws(node: Apply, context: Context) -> Outcome:
    """scan(one draw for the value, its copy for the next generator) -> scan(one draw)"""
    if context.backend is Backend.JAX or not _repeats_a_generator(node.op):
        return None
    op = compat.with_rewritten_body(node.op, MergeOptimizer().rewrite)
    return None if _repeats_a_generator(op) else Fired(op.make_node(*node.inputs).outputs)
