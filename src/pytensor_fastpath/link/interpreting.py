"""Runs PyTensor's own nodes in Python, and says where and when compiling them would pay.

The choice depends on the graph, its sizes and the number of calls, never on a clock, so that a seed
gives the same draws on every run.
"""

import sys
from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.link.c.op import COp
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.random.op import RandomVariable

from pytensor_fastpath import compat
from pytensor_fastpath.link.op import NativeOp

# Compiling a node takes several times as long as interpreting it this many times.
_CALLS_PER_NODE = 20_000
# This many entries of a node's inputs cost as much as one more call.
_ENTRIES_PER_CALL = 2_000
# The most entries of an Elemwise, or members of a Blockwise, that Python may loop over.
_MOST_PYTHON_STEPS = 16


def _unwrapped(node: Apply) -> Apply:
    """The node without the wrapper Op that tells Numba the shapes of its results."""
    if not isinstance(node.op, compat.WITH_CORE_SHAPE):
        return node
    [inner] = node.op.fgraph.apply_nodes
    outer = dict(zip(node.op.fgraph.inputs, node.inputs, strict=True))
    return Apply(
        inner.op, [outer.get(x, x) for x in inner.inputs], [x.type() for x in node.outputs]
    )


def _is_short(shape: Sequence[int | None]) -> bool:
    return prod(n or inf for n in shape) <= _MOST_PYTHON_STEPS


def _has_compiled_form(op: Op) -> bool:
    """Whether the Op has code for Numba or C. It has none for Numba until that is imported."""
    numba = sys.modules.get("pytensor.link.numba.dispatch.basic")
    tables = (numba.numba_funcify, numba.numba_funcify_and_cache_key) if numba else ()
    in_numba = any(table.dispatch(type(op)) is not table.dispatch(object) for table in tables)
    return in_numba or isinstance(op, COp) or type(op).__module__.startswith("pytensor.")


def can_interpret(node: Apply) -> bool:
    """Whether running the node in Python wastes at most some microseconds a call."""
    op = (node := _unwrapped(node)).op
    if isinstance(op, NativeOp | RandomVariable):
        return True
    if isinstance(getattr(op, "core_op", op), HasInnerGraph | compat.IfElse):
        return False
    if isinstance(op, Elemwise | CAReduce):
        is_ufunc = getattr(op.scalar_op, "nfunc_spec", None) is not None
        is_cheap = not isinstance(op.scalar_op, HasInnerGraph)
        return is_ufunc or (is_cheap and all(_is_short(x.type.shape) for x in node.inputs))
    if isinstance(op, Blockwise) and not _is_short(
        node.outputs[0].type.shape[: op.batch_ndim(node)]
    ):
        return False
    core = getattr(op, "core_op", op)
    is_stock = type(core).__module__.startswith("pytensor.")
    return type(core).perform is not Op.perform and (is_stock or not _has_compiled_form(core))


def gains_from_compiling(node: Apply) -> bool:
    op = _unwrapped(node).op
    return not isinstance(op, NativeOp) and _has_compiled_form(op)


def budget(nodes: Sequence[Apply]) -> float:
    """The `cost` at which to switch to stock's linker. Never with draws, which Numba changes."""
    if any(isinstance(_unwrapped(node).op, RandomVariable) for node in nodes):
        return inf
    return _CALLS_PER_NODE * (1 + sum(map(gains_from_compiling, nodes)))


def cost(thunk: Any) -> float:
    """What this thunk's last call cost, in units of one cheap Python call."""
    entries = 0 if thunk.is_view else sum(getattr(x, "size", 0) for [x] in thunk.inputs)
    return 1 + entries / _ENTRIES_PER_CALL


def thunk_of(node: Apply, cells: dict[Any, list[Any]]) -> Callable[[], Any]:
    """The node's thunk. No other thread may use its cells, as a long kernel releases the GIL."""
    inputs, outputs = ([cells[x] for x in side] for side in (node.inputs, node.outputs))
    if isinstance(node.op, NativeOp):
        thunk: Any = node.op.thunk(node, inputs, outputs, [])
    else:
        copy = _unwrapped(node).clone()  # as an Op may leave a local function in a node's tag
        storage = {x: cells.get(x) or [x.data] for x in copy.inputs}
        storage |= zip(copy.outputs, outputs, strict=True)
        thunk = copy.op.make_thunk(copy, storage, {x: [True] for x in storage}, [], impl="py")
        thunk.is_view = bool(copy.op.view_map)
    thunk.inputs, thunk.outputs = inputs, outputs
    return thunk
