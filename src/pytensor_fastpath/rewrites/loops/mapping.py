"""Replaces a scan of independent steps by its vectorised body, whole or in chunks."""

from collections.abc import Iterable, Sequence
from functools import reduce
from math import prod

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import ancestors, toposort, truncated_graph_inputs
from pytensor.scan.op import Scan

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import wide_dtype
from pytensor_fastpath.graphs.patterns import scalar_op_of, scalar_value, substitute
from pytensor_fastpath.graphs.stabilising import stabilised, with_constants_merged
from pytensor_fastpath.rewrites.loops import costs
from pytensor_fastpath.rewrites.loops.body import NotVectorisable, ScanBody, read_body
from pytensor_fastpath.rewrites.loops.ops import Chunked, Stepwise
from pytensor_fastpath.rewrites.loops.padding import with_ranges_padded
from pytensor_fastpath.rewrites.loops.sequences import Counter
from pytensor_fastpath.rewrites.loops.totals import Totals
from pytensor_fastpath.rewrites.loops.unit_vectors import without_unit_vectors
from pytensor_fastpath.rewrites.loops.uses import Clients, Uses, absorb, feeds_a_log, uses_of_trace
from pytensor_fastpath.rewrites.loops.vectorise import StepBatch


class Mapping:
    """The replacements for one scan's outputs and for the nodes that reduce them."""

    def __init__(self, scan: Apply, clients: Clients, counter: Counter) -> None:
        self.steps = steps = read_body(scan, counter)
        self.counter = counter
        self.uses = absorb(steps.maps, scan, clients)
        self.uses |= {out: uses_of_trace(out, clients) for out in steps.totals}
        if any(u.in_part and (x in steps.totals or not u.reduced) for x, u in self.uses.items()):
            raise NotVectorisable("only some of the steps are used")
        self.as_written = _without_inner_scans(steps)
        self.values = _simplified(self.as_written, steps)
        # Stock stabilises `log(sum(exp(x)))` only whole, so for these outputs the steps give x.
        self.exponents = {
            out
            for out in steps.maps
            if isinstance(scalar_op_of(self.values[out]), ps.Exp)
            and any(feeds_a_log(total, clients) for total in self.uses[out].reduced)
        }
        for out in self.exponents:
            self.values[out] = self.values[out].owner.inputs[0]
            self.uses[out] = Uses([], self.uses[out].reduced + self.uses[out].others)
        self.whole = StepBatch(steps.sequences, steps.count.variable())
        self.whole.add(list(self.values.values()))
        self.summed = list({self.values[x]: 0 for x, uses in self.uses.items() if uses.reduced})
        self.stacked = list({self.values[x]: 0 for x, uses in self.uses.items() if uses.others})
        self._totals = Totals(self.whole)
        self._at_once = self._results(self._totals)

    @property
    def copied(self) -> list[Variable]:
        """Lookups that vectorising copies. A write excuses them: it costs stock a whole table."""
        return [] if self._totals.written else self.whole.copied

    def _results(self, totals: Totals) -> list[Variable]:
        return [*map(totals.of, self.summed), *map(totals.batch.stacked, self.stacked)]

    def _temporaries(self) -> list[Variable]:
        """The arrays with a row for each step that are neither views nor results."""
        stacks, sources = self._at_once[len(self.summed) :], list(self.steps.sequences.values())
        needed = set(ancestors([*self._totals.built, *stacks], blockers=sources))
        needed -= {*sources, *stacks}
        made = dict.fromkeys(x for x in self.whole.varying.values() if x in needed)
        return [x for x in made if x.owner and not x.owner.op.view_map]

    @property
    def fits(self) -> bool:
        """Whether all steps can run at once, as is known at compile time."""
        shapes = [x.type.shape[1:] for x in self._temporaries()]
        if any(None in shape for shape in shapes):
            return False
        size, (unknown, count) = max(map(prod, shapes), default=0), self.steps.count
        return size <= costs.SMALL_STEP or (unknown is None and size * count <= costs.CHUNK_ENTRIES)

    def _in_chunks(self, max_copied: int | None) -> list[Variable]:
        """With `max_copied`, steps that turn out to copy more than that run one at a time."""
        sequences, n_sums = list(self.steps.sequences.values()), len(self.summed)
        step = pt.maximum(costs.CHUNK_ENTRIES // _largest_row(self._temporaries()), 1)
        rows = [pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape[1:])) for x in sequences]
        batch = StepBatch(dict(zip(self.steps.sequences, rows, strict=True)), rows[0].shape[0])
        batch.add([*self.summed, *self.stacked])
        vectorised = self._results(Totals(batch))
        if max_copied is None:
            results = _looped(Chunked, step, rows, vectorised, n_sums, sequences)
        else:
            count = sequences[0].shape[0]
            singly = ((_largest_row(self.copied) > max_copied) & (count > 0)).astype("int64")
            rest = [x[: count * (1 - singly)] for x in sequences]
            others = _looped(Chunked, step, rows, vectorised, n_sums, rest)
            results = _looped(
                Stepwise, singly, rows, self._first_step(rows), n_sums, sequences, others
            )
        return [x.squeeze(0) if n < n_sums else x for n, x in enumerate(results)]

    def _first_step(self, rows: list[Variable]) -> list[Variable]:
        first_rows = {row: x[0] for row, x in zip(self.steps.sequences, rows, strict=True)}
        values = substitute([*self.summed, *self.stacked], first_rows)
        return [
            x.astype(wide_dtype(x.dtype))
            if n < len(self.summed)
            else pt.alloc(x, rows[0].shape[0], *x.shape)
            for n, x in enumerate(values)
        ]

    def replacements(self, max_copied: int | None = None) -> dict[Variable, Variable]:
        """The replacements, late variables first. Unread outputs get one too, for their shapes."""
        steps, results = self.steps, self._at_once if self.fits else self._in_chunks(max_copied)
        sums = dict(zip(self.summed, results, strict=False))
        stacks = dict(zip(self.stacked, results[len(sums) :], strict=True))
        reductions: dict[Variable, Variable] = {}
        arrays: dict[Variable, Variable] = {}
        for out, value in reversed(self.values.items()):
            stack = stacks[value] if value in stacks else self.whole.stacked(value)
            stack = stack[::-1] if steps.backwards else stack
            if out in steps.maps:
                arrays[out] = with_type_of(out, pt.exp(stack) if out in self.exponents else stack)
                self.counter.stacks[arrays[out]] = steps.count
                if not steps.backwards:
                    self.counter.recipes[arrays[out]] = self.as_written[out], steps.sequences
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


def _largest_row(arrays: Iterable[Variable]) -> Variable:
    """The most entries in a row of any array. Shape inference finds it without the arrays."""
    sizes = (pt.prod(x.shape[1:]) for x in arrays if x.ndim > 1)
    return reduce(pt.maximum, sizes, pt.constant(1, dtype="int64"))


def _looped(
    op_class: type[Chunked],
    step: Variable,
    rows: list[Variable],
    outputs: list[Variable],
    n_sums: int,
    sequences: list[Variable],
    others: Sequence[Variable] = (),
) -> list[Variable]:
    # Numba adds to an array in place only if it has an axis.
    outputs = [x[None] if n < n_sums else x for n, x in enumerate(outputs)]
    read = _from_outside(outputs, rows)
    literals = _literals(read)
    outside = {x: x.type() for x in read if x not in literals}
    inputs = [step.type(), *rows, *outside.values(), *(x.type() for x in others)]
    body = substitute(outputs, outside | literals)
    op = op_class(inputs, body, len(rows), n_sums, on_unused_input="ignore")
    return op(step, *sequences, *outside, *others, return_list=True)


def _from_outside(outputs: list[Variable], rows: list[Variable]) -> list[Variable]:
    """What the graph reads that does not depend on the rows, constants aside."""
    inputs = truncated_graph_inputs(outputs, rows)
    return [x for x in inputs if x not in rows and not isinstance(x, Constant)]


def _literals(variables: Iterable[Variable]) -> dict[Variable, Variable]:
    """Constants for the variables that are plain numbers: stock matches the 1 in `log(1 + x)`."""
    numbers = {x: scalar_value(x) for x in variables if isinstance(x.type, pt.TensorType)}
    return {
        x: pt.constant(np.full(x.type.shape, number, x.dtype), dtype=x.dtype)
        for x, number in numbers.items()
        if number is not None
    }


def _inlined(outputs: list[Variable], rows: list[Variable]) -> list[Variable]:
    """Opens each plain `OpFromGraph` in a step, such as stock makes for the gradient of another."""
    for node in toposort(outputs, blockers=_from_outside(outputs, rows)):
        if type(node.op) is OpFromGraph:
            inputs, body = compat.fresh_body(node.op)
            results = substitute(body, dict(zip(inputs, node.inputs, strict=True)))
            typed = {x: with_type_of(x, y) for x, y in zip(node.outputs, results, strict=True)}
            return _inlined(substitute(outputs, typed), rows)
    return outputs


def _simplified(values: dict[Variable, Variable], steps: ScanBody) -> dict[Variable, Variable]:
    """The body after stock's stabilisation, whose patterns lookups and batch axes would hide."""
    rows = list(steps.sequences)
    outputs = _inlined(list(values.values()), rows)
    read = _from_outside(outputs, rows)
    literals = _literals(read)
    inputs = [*rows, *(x for x in read if x not in literals)]
    outputs = with_constants_merged(substitute(outputs, literals), inputs)
    outputs = without_unit_vectors(stabilised(outputs, inputs), rows)
    return dict(zip(values, with_ranges_padded(outputs, steps), strict=True))


def _without_inner_scans(steps: ScanBody) -> dict[Variable, Variable]:
    """One step's value for each output. Scans within it run whole, so their steps must be small."""
    values = steps.maps | {out: share for out, (share, _) in steps.totals.items()}
    outputs, rows = list(values.values()), list(steps.sequences)
    outside = _from_outside(outputs, rows)
    if not rows or not any(isinstance(n.op, Scan) for n in toposort(outputs, blockers=outside)):
        return values
    copies = {x: x.type() for x in (*rows, *outside)}
    body = FunctionGraph(list(copies.values()), substitute(outputs, copies), clone=False)
    counter = Counter()
    for node in body.toposort():
        if isinstance(node.op, Scan) and node in body.apply_nodes:
            if not (inner := Mapping(node, body.clients, counter)).fits:
                raise NotVectorisable("a step holds a scan whose own steps may be large")
            body.replace_all(inner.replacements().items(), import_missing=True)
    new = substitute(body.outputs, {copy: x for x, copy in copies.items()})
    return dict(zip(values, new, strict=True))
