"""Replaces a scan of independent steps by its vectorised body, whole or in chunks."""

from functools import reduce
from math import prod

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, toposort, truncated_graph_inputs
from pytensor.scan.op import Scan

from pytensor_fastpath import compat
from pytensor_fastpath.loops.ops import CHUNK_ENTRIES, Chunked
from pytensor_fastpath.loops.sequences import Counter
from pytensor_fastpath.loops.steps import NotVectorisable, Steps, read_steps, rebound
from pytensor_fastpath.loops.totals import Totals
from pytensor_fastpath.loops.uses import Clients, absorb, uses_of_trace
from pytensor_fastpath.loops.vectorise import Batch

# Steps whose arrays are no larger than this take about as much memory as their sequences do.
_SMALL_STEP = 8


class Mapping:
    """The replacements for one scan's outputs and for the nodes that reduce them."""

    def __init__(self, scan: Apply, clients: Clients, counter: Counter) -> None:
        self.steps = steps = read_steps(scan, counter)
        self.counter = counter
        self.uses = absorb(steps.maps, scan, clients)
        self.uses |= {out: uses_of_trace(out, clients) for out in steps.totals}
        if any(u.in_part and (x in steps.totals or not u.reduced) for x, u in self.uses.items()):
            raise NotVectorisable("only some of the steps are used")
        self.values = _without_inner_scans(steps)
        self.whole = Batch(steps.sequences, steps.count.variable())
        self.whole.add(list(self.values.values()))
        self.summed = list({self.values[x]: 0 for x, uses in self.uses.items() if uses.reduced})
        self.stacked = list({self.values[x]: 0 for x, uses in self.uses.items() if uses.others})
        self._totals = Totals(self.whole)
        self._at_once = self._results(self._totals)

    def _results(self, totals: Totals) -> list[Variable]:
        return [*map(totals.of, self.summed), *map(totals.batch.stacked, self.stacked)]

    def _temporaries(self) -> list[Variable]:
        """The arrays with a row for each step that are neither views nor results."""
        stacks, sources = self._at_once[len(self.summed) :], list(self.steps.sequences.values())
        needed = set(ancestors([*self._totals.built, *stacks], blockers=sources)) - {
            *sources,
            *stacks,
        }
        made = dict.fromkeys(x for x in self.whole.varying.values() if x in needed)
        return [x for x in made if x.owner and not x.owner.op.view_map]

    @property
    def fits(self) -> bool:
        """Whether all steps can run at once, as is known at compile time."""
        shapes = [x.type.shape[1:] for x in self._temporaries()]
        if any(None in shape for shape in shapes):
            return False
        size, (unknown, count) = max(map(prod, shapes), default=0), self.steps.count
        return size <= _SMALL_STEP or (unknown is None and size * count <= CHUNK_ENTRIES)

    def _in_chunks(self) -> list[Variable]:
        # Shape inference finds these sizes without computing the arrays.
        sizes = [pt.prod(x.shape[1:]) for x in self._temporaries() if x.ndim > 1]
        step = pt.maximum(CHUNK_ENTRIES // pt.maximum(reduce(pt.maximum, sizes), 1), 1)
        sequences, n_sums = self.steps.sequences, len(self.summed)
        rows = [
            pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape[1:])) for x in sequences.values()
        ]
        batch = Batch(dict(zip(sequences, rows, strict=True)), rows[0].shape[0])
        batch.add([*self.summed, *self.stacked])
        # Numba adds to an array in place only if it has an axis.
        outputs = [x[None] if n < n_sums else x for n, x in enumerate(self._results(Totals(batch)))]
        outside = {x: x.type() for x in _from_outside(outputs, rows)}
        inputs = [step.type(), *rows, *outside.values()]
        op = Chunked(inputs, rebound(outputs, outside), len(rows), n_sums, on_unused_input="ignore")
        results = op(step, *sequences.values(), *outside, return_list=True)
        return [x.squeeze(0) if n < n_sums else x for n, x in enumerate(results)]

    def replacements(self) -> dict[Variable, Variable]:
        """Late variables first. Those that nothing reads are left for their shapes."""
        steps, results = self.steps, self._at_once if self.fits else self._in_chunks()
        sums = dict(zip(self.summed, results, strict=False))
        stacks = dict(zip(self.stacked, results[len(sums) :], strict=True))
        reductions: dict[Variable, Variable] = {}
        arrays: dict[Variable, Variable] = {}
        for out, value in reversed(self.values.items()):
            stack = stacks[value] if value in stacks else self.whole.stacked(value)
            stack = stack[::-1] if steps.backwards else stack
            if out in steps.maps:
                arrays[out] = with_type_of(out, stack)
                self.counter.stacks[arrays[out]] = steps.count
                if not steps.backwards:
                    self.counter.recipes[arrays[out]] = value, steps.sequences
                reductions |= {
                    n.outputs[0]: finished_sum(n, sums[value]) for n in self.uses[out].reduced
                }
                continue
            start = steps.totals[out][1]
            trace = pt.concatenate([start[None], pt.second(start, stack)]).cumsum(0)
            arrays[out] = with_type_of(out, trace.astype(out.dtype))
            self.counter.stacks[arrays[out]] = steps.count.plus(1)
            for node in self.uses[out].reduced:
                last, rest = (start + sums[value]).astype(out.dtype), compat.indices_of(node)[1:]
                reductions[node.outputs[0]] = last[tuple(rest)] if rest else last
        for out, row in steps.constants.items():
            arrays[out] = pt.alloc(row, steps.count.plus(1).variable(), *row.shape)
        return {old: with_type_of(old, new) for old, new in (reductions | arrays).items()}


def with_type_of(old: Variable, new: Variable) -> Variable:
    return new if old.type.is_super(new.type) else pt.specify_shape(new, old.type.shape)


def finished_sum(client: Apply, total: Variable) -> Variable:
    """What a `Sum` of the stacked steps gives, from the sum over the steps."""
    axes = None if client.op.axis is None else [axis - 1 for axis in client.op.axis if axis]
    return total.sum(axes).astype(client.outputs[0].dtype)


def _from_outside(outputs: list[Variable], rows: list[Variable]) -> list[Variable]:
    """What the graph reads that does not depend on the rows, constants aside."""
    given = truncated_graph_inputs(outputs, rows)
    return [x for x in given if x not in rows and not isinstance(x, Constant)]


def _without_inner_scans(steps: Steps) -> dict[Variable, Variable]:
    """One step's value for each output. Scans within it run whole, so their steps must be small."""
    values = steps.maps | {out: share for out, (share, _) in steps.totals.items()}
    outputs, rows = list(values.values()), list(steps.sequences)
    outside = _from_outside(outputs, rows)
    if not rows or not any(isinstance(n.op, Scan) for n in toposort(outputs, blockers=outside)):
        return values
    given = {x: x.type() for x in (*rows, *outside)}
    body = FunctionGraph(list(given.values()), rebound(outputs, given), clone=False)
    counter = Counter()
    for node in body.toposort():
        if isinstance(node.op, Scan) and node in body.apply_nodes:
            if not (inner := Mapping(node, body.clients, counter)).fits:
                raise NotVectorisable("a step holds a scan whose own steps may be large")
            body.replace_all(inner.replacements().items(), import_missing=True)
    new = rebound(body.outputs, {copy: x for x, copy in given.items()})
    return dict(zip(values, new, strict=True))
