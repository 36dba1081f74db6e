"""Computes a costly term once for each distinct value of its data, and looks it up by row."""

from collections.abc import Iterator

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import scalar_op_of, varying_axes
from pytensor_fastpath.rewrites.framework.remarks import Fired
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, graph_rule
from pytensor_fastpath.rewrites.likelihoods import costs
from pytensor_fastpath.rewrites.likelihoods.groups import RowGroups, padded, padded_length
from pytensor_fastpath.rewrites.likelihoods.regions import fired_with
from pytensor_fastpath.rewrites.likelihoods.rows import (
    Rows,
    Step,
    clients,
    countable_reduction,
    has_long_constants,
    rebuilt,
    union,
    unneeded,
)


# This runs after `specialize`, whose stabilising rewrites would not see through a look-up.
@graph_rule("likelihoods", Stage.BEFORE_FUSION)
def tabulate_terms(context: Context) -> Iterator[tuple[Variable, Fired]]:
    """f(sigma[group]) -> f(sigma)[group], and gammaln(y + a) -> gammaln(values + a)[labels]"""
    fgraph = context.fgraph
    if not has_long_constants(fgraph):
        return
    tried: set[tuple[Variable, ...]] = set()
    while outcome := next(_tables(fgraph, tried), None):
        yield outcome


def _is_costly(step: Step) -> bool:
    return costs.of_function(scalar_op_of(step.node.outputs[0])) > costs.of_function(None)


def _tables(
    fgraph: FunctionGraph, tried: set[tuple[Variable, ...]]
) -> Iterator[tuple[Variable, Fired]]:
    for rows in _elementwise_steps(fgraph):
        # The largest set of data goes first, since its table may hold the other sets' terms too.
        candidates = dict.fromkeys(step.data for step in rows.steps if _is_costly(step))
        for data in sorted(filter(None, candidates), key=int.bit_count, reverse=True):
            constants = tuple(item.constant for item in rows.members(data))
            if constants not in tried and (groups := rows.groups(data)):
                tried.add(constants)
                if outcome := _tabulated(rows, groups, fgraph):
                    yield outcome


def _elementwise_steps(fgraph: FunctionGraph) -> list[Rows]:
    """For each long vector's length: the elementwise steps and their reductions, in order."""
    by_length: dict[int, Rows] = {}
    for node in fgraph.toposort():
        if reduction := countable_reduction(node):
            if reduction.length in by_length:
                by_length[reduction.length].reducing(node, reduction)
        elif scalar_op_of(x := node.outputs[0]) and len(axes := varying_axes(x)) == 1:
            length = x.type.shape[axes[0]] or 0
            if length >= max(costs.MIN_ROWS, 2):
                by_length.setdefault(length, Rows(length)).mapping(node, axes[0])
    return list(by_length.values())


def _tabulated(
    rows: Rows, groups: RowGroups, fgraph: FunctionGraph
) -> tuple[Variable, Fired] | None:
    data = union(x for x in rows.members(union(rows.steps)) if groups.agree_on(x.table))
    constant_in_groups = [step for step in rows.steps if step.data and not step.data & ~data]
    costly = [step for step in constant_in_groups if _is_costly(step)]
    from_costly: dict[object, Step] = {}
    for step in constant_in_groups:
        if _is_costly(step) or any(x in from_costly for x in step.operands.values()):
            from_costly[step] = step
    # What follows a costly step joins the table, unless that takes more look-ups than it saves.
    options = [_outermost(steps, fgraph) for steps in (list(from_costly.values()), costly)]
    share = padded_length(len(groups.first)) / rows.length
    gain, roots = max(((_gain(x, rows, share, fgraph), x) for x in options), key=lambda x: x[0])
    if gain <= 0:
        return None
    row_numbers, weights = padded(groups.counts)
    built = rebuilt(rows.needed_by(roots), lambda x: x.table[groups.first[row_numbers]], weights)
    labels = pt.constant(groups.labels.astype(np.int32))
    replacements = {
        old: x if step.axis is None else compat.take(x, labels, step.axis)
        for step in roots
        for old, x in zip(step.node.outputs, built[step], strict=True)
    }
    message = (
        f"a term takes {len(groups.first):,} distinct values in {rows.length:,} rows, "
        "and is computed once for each"
    )
    return fired_with(replacements, rows, union(roots), len(weights), message)


def _outermost(steps: list[Step], fgraph: FunctionGraph) -> list[Step]:
    """The steps whose results the rest of the graph reads."""
    inside = {step.node for step in steps}
    return [s for s in steps if s.reduction or not inside.issuperset(clients(s, fgraph))]


def _gain(roots: list[Step], rows: Rows, share: float, fgraph: FunctionGraph) -> float:
    """The work saved per row by tabulating `roots`, if the table has this `share` of the rows."""
    steps = rows.needed_by(roots)
    lookups = sum(len(step.node.outputs) * step.width for step in roots if not step.reduction)
    if lookups * share * rows.length > costs.MAX_TABLE_ENTRIES:
        return 0
    saved = sum(step.work for step in unneeded(steps, roots, fgraph))
    return saved - costs.LOOKUP * lookups - costs.SAVING * share * sum(step.work for step in steps)
