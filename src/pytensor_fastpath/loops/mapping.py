"""Replaces a scan of independent steps by its vectorised body, whole or in chunks."""

from functools import reduce
from math import prod

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, toposort, truncated_graph_inputs
from pytensor.scan.op import Scan

from pytensor_fastpath.loops.ops import CHUNK_ENTRIES, Chunked
from pytensor_fastpath.loops.sequences import Counter
from pytensor_fastpath.loops.steps import Clients, Steps, lasts_of, read_steps, sums_of
from pytensor_fastpath.loops.vectorise import Batch, NotVectorisable
from pytensor_fastpath.remarks import Declined

# Steps whose arrays are no larger than this take about as much memory as their sequences do.
_SMALL_STEP = 8


class Mapping:
    """The replacements for one scan's outputs and for the nodes that reduce them."""

    def __init__(
        self, steps: Steps, clients: Clients, counter: Counter, chunks: bool = True
    ) -> None:
        self.steps, self.counter = steps, counter
        _vectorise_inner_scans(steps)
        self.whole = Batch(steps.sequences, steps.count.variable())
        self.values = [*steps.maps.values(), *(share for share, _ in steps.totals.values())]
        self.whole.add(self.values)
        self.sums = {out: sums_of(out, clients) for out in steps.maps}
        self.lasts = {out: lasts_of(out, clients) for out in steps.totals}
        summed = [steps.maps[out] for out, (sums, _) in self.sums.items() if sums]
        summed += [steps.totals[out][0] for out, (lasts, _) in self.lasts.items() if lasts]
        stacked = [steps.maps[out] for out, (_, others) in self.sums.items() if others]
        self.summed, self.stacked = list(dict.fromkeys(summed)), list(dict.fromkeys(stacked))
        results = self._results(self.whole)
        self.in_chunks = chunks and not self._fits()
        results = self._chunked() if self.in_chunks else results
        self.totals = dict(zip(self.summed, results, strict=False))
        self.stacks = dict(zip(self.stacked, results[len(self.summed) :], strict=True))

    def _results(self, batch: Batch) -> list[Variable]:
        return [*map(batch.total, self.summed), *map(batch.stacked, self.stacked)]

    def _temporaries(self) -> list[Variable]:
        """The arrays with a row for each step that are neither views nor results."""
        stacks = [self.whole.stacked(x) for x in self.stacked]
        sources = list(self.steps.sequences.values())
        needed = set(ancestors([*self.whole.built, *stacks], blockers=sources))
        made = [
            x for x in self.whole.varying.values() if x in needed and x not in (*sources, *stacks)
        ]
        return [x for x in dict.fromkeys(made) if x.owner and not x.owner.op.view_map]

    def _fits(self) -> bool:
        shapes = [x.type.shape[1:] for x in self._temporaries()]
        if any(None in shape for shape in shapes):
            return False
        size, count = max(map(prod, shapes), default=0), self.steps.count
        return size <= _SMALL_STEP or (
            count.unknown is None and size * count.known <= CHUNK_ENTRIES
        )

    def _chunked(self) -> list[Variable]:
        # Shape inference finds these sizes without computing the arrays.
        sizes = [pt.prod(x.shape[1:]) for x in self._temporaries() if x.ndim > 1]
        step = pt.maximum(
            CHUNK_ENTRIES // reduce(pt.maximum, sizes, pt.constant(1, dtype="int64")), 1
        )
        rows = {
            row: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape[1:]))
            for row, x in self.steps.sequences.items()
        }
        batch = Batch(rows, next(iter(rows.values())).shape[0])
        batch.add([*self.summed, *self.stacked])
        # Numba adds to an array in place only if it has an axis.
        outputs = [
            x[None] if n < len(self.summed) else x for n, x in enumerate(self._results(batch))
        ]
        given = truncated_graph_inputs(outputs, list(rows.values()))
        outside = [x for x in given if x not in rows.values() and not isinstance(x, Constant)]
        stand_ins = [x.type() for x in outside]
        body = _rebound(outputs, dict(zip(outside, stand_ins, strict=True)))
        op = Chunked(
            [step.type(), *rows.values(), *stand_ins],
            body,
            len(rows),
            len(self.summed),
            on_unused_input="ignore",
        )
        results = op(step, *self.steps.sequences.values(), *outside, return_list=True)
        return [x.squeeze(0) if n < len(self.summed) else x for n, x in enumerate(results)]

    def _stack(self, x: Variable) -> Variable:
        stack = self.stacks[x] if x in self.stacks else self.whole.stacked(x)
        return stack[::-1] if self.steps.backwards else stack

    def replacements(self) -> dict[Variable, Variable]:
        """Reductions first. The outputs themselves are then mostly needed for their shapes."""
        steps, new, outputs = self.steps, {}, {}
        for out, value in steps.maps.items():
            for client in self.sums[out][0]:
                new[client.outputs[0]] = finished_sum(client, self.totals[value])
            outputs[out] = self._stack(value), steps.count
        for out, (share, start) in steps.totals.items():
            for last in self.lasts[out][0]:
                new[last] = (start + self.totals[share]).astype(last.dtype)
            shares = pt.second(start, self._stack(share))
            trace = pt.concatenate([start[None], shares]).cumsum(0).astype(out.dtype)
            outputs[out] = trace, steps.count.plus(1)
        for out, row in steps.constants.items():
            count = steps.count.plus(1)
            outputs[out] = pt.alloc(row, count.variable(), *row.shape), count
        for out, (value, count) in outputs.items():
            new[out] = with_type_of(out, value)
            self.counter.stacks[new[out]] = count
        return {old: with_type_of(old, value) for old, value in new.items()}


def with_type_of(old: Variable, new: Variable) -> Variable:
    if old.type.is_super(new.type):
        return new
    return pt.specify_shape(new, old.type.shape)


def finished_sum(client: Apply, total: Variable) -> Variable:
    """What a `Sum` of the stacked steps gives, from the sum over the steps."""
    axes = None if client.op.axis is None else [axis - 1 for axis in client.op.axis if axis]
    return total.sum(axes).astype(client.outputs[0].dtype)


def _vectorise_inner_scans(steps: Steps) -> None:
    """Scans within a step go first. They run whole, so their steps must be small."""
    values = [*steps.maps.values(), *(share for share, _ in steps.totals.values())]
    rows = list(steps.sequences)
    outside = [
        x
        for x in truncated_graph_inputs(values, rows)
        if x not in rows and not isinstance(x, Constant)
    ]
    if not rows or not any(
        isinstance(node.op, Scan) for node in toposort(values, blockers=outside)
    ):
        return
    inputs = [x.type() for x in (*rows, *outside)]
    given = dict(zip((*rows, *outside), inputs, strict=True))
    body = FunctionGraph(inputs, _rebound(values, given), clone=False)
    counter = Counter({})
    for node in body.toposort():
        if not isinstance(node.op, Scan) or node not in body.apply_nodes:
            continue
        if isinstance(inner := read_steps(node, counter), Declined):
            raise NotVectorisable("they hold a scan that cannot")
        mapping = Mapping(inner, body.clients, counter, chunks=False)
        if not mapping._fits():
            raise NotVectorisable("they hold a scan whose own steps may be large")
        body.replace_all(mapping.replacements().items(), import_missing=True)
    new = _rebound(body.outputs, {new: old for old, new in given.items()})
    steps.maps = dict(zip(steps.maps, new, strict=False))
    starts = [start for _, start in steps.totals.values()]
    steps.totals = dict(
        zip(steps.totals, zip(new[len(steps.maps) :], starts, strict=True), strict=True)
    )


def _rebound(outputs: list[Variable], given: dict[Variable, Variable]) -> list[Variable]:
    """The graph on other inputs, of which one may well be an ancestor of another."""
    new = dict(given)
    for node in toposort(outputs, blockers=list(given)):
        copy = node.clone_with_new_inputs([new.get(x, x) for x in node.inputs], strict=False)
        new.update(
            (old, x) for old, x in zip(node.outputs, copy.outputs, strict=True) if old not in given
        )
    return [new.get(x, x) for x in outputs]
