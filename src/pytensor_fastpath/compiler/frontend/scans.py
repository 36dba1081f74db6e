"""A scan as a loop that carries each tap of each state as a value of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import leave_to_stock_if
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    require_at_most,
    require_supported,
    same,
    same_shape,
)
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.lengths import Length
from pytensor_fastpath.compiler.ir.tensors import Span, Value
from pytensor_fastpath.graphs.patterns import scalar_value

KEEPS_ITS_STEPS = "it ends on a condition, and keeps its steps"


class Steps:
    """Builds a loop. It is nested in any other loop that one of its operands comes from."""

    def __init__(self, count: Length, operands: Sequence[Value]) -> None:
        self.start = Value(o.LoopStart(), operands, (count,), "")
        [self.count] = self.start.shape
        self.updates: dict[Value, Value] = {}

    def row(self, sequence: Value, first: int = 0) -> Value:
        require_at_most(first + self.count, sequence.shape[0])
        rows = v.take(sequence, Span(first, 1, self.count))
        return Value(o.LoopRow(), (self.start, rows), sequence.shape[1:], sequence.dtype)

    def carry(self, initial: Value) -> Value:
        return Value(o.LoopState(), (self.start, initial), initial.shape, initial.dtype)

    def window(self, buffer: Value, depth: int) -> list[Value]:
        require_supported(0 < depth <= costs.MOST_TAPS, "it looks many steps back")
        require_at_most(depth, buffer.shape[0])
        rows = (v.take(buffer, Span(n, 1, 1)) for n in range(depth))
        return [self.carry(v.reshape(row, buffer.shape[1:])) for row in rows]

    def update(self, state: Value, value: Value) -> None:
        self.updates[state] = _like(state, value)

    def end(self, carried: Mapping[Value, Value], until: Value | None = None) -> Value:
        """With `until`, the first state says whether the loop stops after a step."""
        if until is not None:
            stops = self.carry(v.constant(False))
            # Unlike an "or", this remembers that an earlier step's answer came from a bad index.
            carried = {stops: v.elementwise("xor", stops, v.cast(until, "bool")), **carried}
        pairs = (x for pair in carried.items() for x in pair)
        return Value(o.LoopEnd(until is not None), (self.start, *pairs), (), "")


def history(end: Value, value: Value, steps: Length) -> Value:
    """The value in each of the last steps."""
    return Value(o.History(), (end, value), (steps, *value.shape), value.dtype)


def total(end: Value, terms: Sequence[Value]) -> Value:
    """The sum of the terms over all steps."""
    return Value(o.StepTotal(), (end, *terms), terms[0].shape, terms[0].dtype)


def _like(state: Value, value: Value) -> Value:
    same_shape(value.shape, state.shape)
    return v.cast(value, state.dtype)


def _summands(x: Value) -> list[Value]:
    is_sum = x.op == o.Map("add") and all(
        (arg.shape, arg.dtype) == (x.shape, x.dtype) for arg in x.args
    )
    return [term for arg in x.args for term in _summands(arg)] if is_sum else [x]


def _changes_little(state: Value, after: Value) -> bool:
    changed = 0
    while isinstance(after.op, o.Scatter | o.UpdateSlice):
        after, changed = after.args[0], changed + after.args[1].size
    return after is state and changed > 0 and state.size > changed * costs.MOST_COPIED_PER_CHANGE


def _reads_last(client: Apply) -> bool:
    """Whether the client reads just the last row. For C, stock's buffer has one unread row more."""
    if not isinstance(client.op, Subtensor):
        return False
    first = next(iter(compat.indices_of(client)), None)
    return isinstance(first, Variable) and scalar_value(first) == -1


def _taken(values: Iterator[Value], count: int) -> list[Value]:
    return list(islice(values, count))


def translate(
    node: Apply,
    args: Sequence[Value],
    body: Callable[[Any, Sequence[Value]], list[Value]],
    clients: Mapping[Variable, Sequence[tuple[Apply, int]]],
) -> list[Value]:
    info = node.op.info
    require_supported(None not in args and (count := static_int(args[0])) > 0, "it has no steps")
    is_truncated = info.n_mit_mot and node.op.truncate_gradient != -1
    require_supported(not is_truncated, "it stops before the end of a gradient")
    loop, operands = Steps(count, args), iter(args[1:])
    rows = [loop.row(x) for x in _taken(operands, info.n_seqs)]
    buffers = _taken(operands, len(info.tap_array))
    untraced = [loop.carry(x) for x in _taken(operands, info.n_untraced_sit_sot)]
    kept = [static_int(x) for x in _taken(operands, info.n_nit_sot)]

    if info.as_while:  # a history's length would depend on when the loop stops
        lengths = [*(x.shape[0] for x in buffers), *kept]
        most = [*(1 - min(taps) for taps in info.tap_array), *[1] * len(kept)]
        is_short = (type(n) is int and n <= m for n, m in zip(lengths, most, strict=True))
        require_supported(all(is_short), KEEPS_ITS_STEPS)

    # A window holds a buffer's entries from the earliest tap to the one that the step writes.
    windows, tapped = [], []
    for n, (buffer, taps) in enumerate(zip(buffers, info.tap_array, strict=True)):
        if n < info.n_mit_mot:  # a gradient, which reads and writes several entries in each step
            written = info.mit_mot_out_slices[n]
            require_supported(min(written) >= min(taps), "a gradient writes behind its taps")
            depth = max(*taps, *written) - min(taps)
            window = [*loop.window(buffer, depth), loop.row(buffer, depth)]
        else:
            window = loop.window(buffer, -min(taps))
        windows.append(window)
        tapped += [window[tap - min(taps)] for tap in taps]

    results = iter(body(node.op, [*rows, *tapped, *untraced, *operands]))
    afters = []
    for n, window in enumerate(windows):
        after = list(window)
        for tap in info.mit_mot_out_slices[n] if n < info.n_mit_mot else ():
            after[tap - min(info.tap_array[n])] = next(results)
        if n >= info.n_mit_mot:
            after.append(next(results))
        afters.append(after := [_like(window[0], x) for x in after])
        for state, value in zip(window, after[1:], strict=False):
            loop.update(state, value)
    mapped = _taken(results, len(kept))
    for state in untraced:
        loop.update(state, next(results))
    until = next(results, None)

    # Where a loop stops early, the row that a buffer has to spare is one more state.
    for n, (buffer, window) in enumerate(zip(buffers, windows, strict=True)):
        if until is not None and buffer.shape[0] > len(window):
            loop.update(spare := loop.carry(window[0].args[1]), window[0])
            windows[n], afters[n] = [spare, *window], [spare, *afters[n]]

    # A state that only adds terms up need not be carried, however large it is.
    sums = {}
    for n, (buffer, window, after) in enumerate(zip(buffers, windows, afters, strict=True)):
        readers = clients.get(node.outputs[n])
        is_last = buffer.shape[0] == 1 or (
            buffer.shape[0] == 2 and readers is not None and all(_reads_last(x) for x, _ in readers)
        )
        if n >= info.n_mit_mot and len(window) == 1 and is_last:
            sums[window[0]] = after[-1]
    sums |= {state: loop.updates[state] for state in untraced}
    collected = [
        *mapped,
        *([] if until is None else [until]),
        *(
            after[0 if n < info.n_mit_mot else -1]
            for n, after in enumerate(afters)
            if windows[n][0] not in sums
        ),
    ]
    terms = _plain_sums(loop, sums, collected)
    carried = {state: value for state, value in loop.updates.items() if state not in terms}
    leave_to_stock_if(
        lambda: any(_changes_little(state, carried[state]) for state in sums if state in carried),
        "it changes a few entries of a large state",
    )
    end = loop.end(carried, until)

    def last(state: Value) -> Value:
        if state not in terms:
            return Value(o.LastState(), (end, state), state.shape, state.dtype)
        return v.add(state.args[1], total(end, terms[state]))

    outputs = []
    for n, (buffer, window, after) in enumerate(zip(buffers, windows, afters, strict=True)):
        length, depth = buffer.shape[0], len(after) - 1
        lasts = [v.with_axes(last(state), buffer.ndim) for state in window[:depth]]
        if n < info.n_mit_mot:
            parts = [history(end, after[0], count), *lasts]
            same(length, count + depth)
        elif length == depth:
            parts = lasts
        elif window[0] in sums:
            parts = [v.broadcast(lasts[0], buffer.shape)]
        else:  # a shorter buffer keeps the latest entries, and a longer one ends in zeros
            initial = v.take(buffer, slice(min(max(count + depth - length, 0), depth), depth))
            unused = v.zeros((max(length - count - depth, 0), *buffer.shape[1:]), buffer.dtype)
            parts = [initial, history(end, after[-1], min(count, length)), unused]
        outputs.append(v.join(parts, 0))
    for value, steps in zip(mapped, kept, strict=True):
        require_supported(steps > 0, "it has no steps")
        unused = v.zeros((max(steps - count, 0), *value.shape), value.dtype)
        outputs.append(v.join([history(end, value, min(steps, count)), unused], 0))
    return [*outputs, *map(last, untraced)]


def _plain_sums(
    loop: Steps, candidates: dict[Value, Value], collected: Sequence[Value]
) -> dict[Value, list[Value]]:
    """The states whose next value is themselves plus terms, and that nothing else reads."""
    terms_by_state = {}
    for state, value in candidates.items():
        summands = _summands(value)
        terms = [x for x in summands if x is not state]
        others = [x for other, x in loop.updates.items() if other is not state]
        is_linear = len(terms) == len(summands) - 1 > 0 and state.dtype == "float64"
        if is_linear and state not in v.postorder([*terms, *others, *collected]):
            terms_by_state[state] = terms
    return terms_by_state
