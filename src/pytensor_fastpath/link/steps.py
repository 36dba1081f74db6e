"""The steps of a function that is more than one program.

A foreign node runs in Python at first, unless that is slow. Once the function has run for long,
stock's backend compiles the foreign nodes alone. The choice depends on the graph, its sizes and the
number of calls, never on a clock, so that a seed gives the same draws on every run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from math import inf
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.link.utils import gc_helper
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath.compiler.foreign import nodes as foreign
from pytensor_fastpath.compiler.foreign.nodes import CellsByVariable
from pytensor_fastpath.link.launching import Cells
from pytensor_fastpath.link.op import NativeOp

# Compiling a node takes several times as long as interpreting it this many times.
_CALLS_PER_NODE = 20_000
# This many entries of a node's inputs cost as much as one more call.
_ENTRIES_PER_CALL = 2_000


class LinkedStep(NamedTuple):
    position: int  # of its first node, which errors name
    thunk: Callable[[], Any]
    freed: Cells  # no later step reads these
    charged: Cells | None  # the inputs that count towards its `cost`, if compiling it may pay


def _may_gain(node: Apply) -> bool:
    return not isinstance(node.op, NativeOp) and foreign.may_gain_from_compiling(node)


def budget(nodes: Sequence[Apply]) -> float:
    """The total `cost` from which a run counts as long. Never with a draw, which Numba changes."""
    if any(map(foreign.is_draw, nodes)):
        return inf
    return _CALLS_PER_NODE * (1 + sum(map(_may_gain, nodes)))


def cost(inputs: Cells) -> float:
    """What a node's last call cost, in units of one cheap Python call."""
    return 1 + sum(getattr(x, "size", 0) for [x] in inputs) / _ENTRIES_PER_CALL


def thunk_of(node: Apply, cells: CellsByVariable) -> Callable[[], Any]:
    """The node's thunk. No other thread may use its cells, as a long kernel releases the GIL."""
    inputs, outputs = ([cells[x] for x in side] for side in (node.inputs, node.outputs))
    if isinstance(node.op, NativeOp):
        thunk: Any = node.op.thunk(node, inputs, outputs, [])
    elif foreign.is_slow_in_python(node):  # a step never runs this thunk, which is dear to make
        thunk = partial(_run_in_python, node, cells)
    else:
        thunk = foreign.stock_thunk(node, cells, may_use_c=False)
    thunk.inputs, thunk.outputs = inputs, outputs  # PyTensor's error messages describe these
    return thunk


def _run_in_python(node: Apply, cells: CellsByVariable) -> None:
    foreign.stock_thunk(node, cells, may_use_c=False)()


def steps_of(
    nodes: Sequence[Apply],
    thunks: Sequence[Any],
    cells: CellsByVariable,
    outputs: Sequence[Variable],
    is_numba: bool,
    is_long_run: bool,
) -> list[LinkedStep]:
    computed, last_reader = gc_helper(nodes)
    positions = {node: n for n, node in enumerate(nodes)}

    def is_dead_after(x: Variable, last: Apply) -> bool:
        return x not in outputs and positions[last_reader.get(x, last)] <= positions[last]

    def step(group: Sequence[Apply], thunk: Any, charged: Cells | None = None) -> LinkedStep:
        used = dict.fromkeys(x for node in group for x in (*node.inputs, *node.outputs))
        freed = [cells[x] for x in used if x in computed and is_dead_after(x, group[-1])]
        return LinkedStep(positions[group[0]], thunk, freed, charged)

    def is_compiled(node: Apply) -> bool:
        return _may_gain(node) and (is_long_run or foreign.is_slow_in_python(node))

    def is_for_numba(node: Apply) -> bool:
        return is_numba and is_compiled(node) and foreign.has_numba_form(node)

    def alone(node: Apply) -> LinkedStep:
        if is_compiled(node):
            return step([node], foreign.stock_thunk(node, cells, may_use_c=not is_numba))
        thunk = thunks[positions[node]]
        read = [] if node.op.view_map else thunk.inputs
        return step([node], thunk, read if _may_gain(node) else None)

    def together(group: Sequence[Apply]) -> LinkedStep:
        kept = [x for node in group for x in node.outputs if not is_dead_after(x, group[-1])]
        return step(group, _numba_thunk(group, kept, cells))

    steps: list[LinkedStep] = []
    for is_group, members in groupby(nodes, is_for_numba):
        group = list(members)
        steps += [together(group)] if is_group else map(alone, group)
    return steps


def _numba_thunk(
    nodes: Sequence[Apply], outputs: Sequence[Variable], cells: CellsByVariable
) -> Callable[[], None]:
    function, inputs = foreign.numba_function(nodes, outputs), foreign.inputs_of(nodes)
    arguments, results = ([cells[x] for x in side] for side in (inputs, outputs))
    # A node that ran in Python may have left a number or a list in the place of an array.
    loose = [
        (cells[x], x.type.dtype)
        for x in inputs
        if isinstance(x.type, DenseTensorType) and x.owner and not isinstance(x.owner.op, NativeOp)
    ]

    def thunk() -> None:
        for cell, dtype in loose:
            cell[0] = np.asarray(cell[0], dtype)
        for cell, value in zip(results, function(*[cell[0] for cell in arguments])):  # noqa: B905
            cell[0] = value

    return thunk
