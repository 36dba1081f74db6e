"""Runs PyTensor's own nodes in Python, and says where and when compiling them would pay.

That is decided by the graph, its sizes and the number of calls, never by a clock, so that a seed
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

# Compiling a node takes several times as long as interpreting it this often,
_CALLS_PER_NODE = 20_000
# and this many entries of its inputs count as one more call.
_ENTRIES_PER_CALL = 2_000
# Python loops over the entries of some formulas, and over the members of some batches.
_MOST_PYTHON_STEPS = 16


def _plain(node: Apply) -> Apply:
    """Without the wrapper that tells Numba the shapes of its results."""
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
    """Any form for Numba was registered after its module was imported."""
    numba = sys.modules.get("pytensor.link.numba.dispatch.basic")
    tables = (numba.numba_funcify, numba.numba_funcify_and_cache_key) if numba else ()
    is_known = any(table.dispatch(type(op)) is not table.dispatch(object) for table in tables)
    return is_known or isinstance(op, COp) or type(op).__module__.startswith("pytensor.")


def can_interpret(node: Apply) -> bool:
    """Whether Python loses no more than some microseconds on it."""
    op = (node := _plain(node)).op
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
    op = _plain(node).op
    return not isinstance(op, NativeOp) and _has_compiled_form(op)


def budget(nodes: Sequence[Apply]) -> float:
    """Numba draws some distributions in another way, so a function keeps to one way."""
    if any(isinstance(_plain(node).op, RandomVariable) for node in nodes):
        return inf
    return _CALLS_PER_NODE * (1 + sum(map(gains_from_compiling, nodes)))


def cost(thunk: Any) -> float:
    """Of the call that it has just made."""
    entries = 0 if thunk.is_view else sum(getattr(x, "size", 0) for [x] in thunk.inputs)
    return 1 + entries / _ENTRIES_PER_CALL


def thunk_of(node: Apply, cells: dict[Any, list[Any]]) -> Callable[[], Any]:
    """No other thread may use the cells, since a long kernel releases the GIL."""
    inputs, outputs = ([cells[x] for x in side] for side in (node.inputs, node.outputs))
    if isinstance(node.op, NativeOp):
        thunk: Any = node.op.thunk(node, inputs, outputs, [])
    else:
        plain = _plain(node).clone()  # as an Op may leave a local function in a node's tag
        storage = {x: cells.get(x) or [x.data] for x in plain.inputs}
        storage |= zip(plain.outputs, outputs, strict=True)
        thunk = plain.op.make_thunk(plain, storage, {x: [True] for x in storage}, [], impl="py")
        thunk.is_view = bool(plain.op.view_map)
    thunk.inputs, thunk.outputs = inputs, outputs
    return thunk
