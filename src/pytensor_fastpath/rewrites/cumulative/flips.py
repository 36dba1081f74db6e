"""Finds flips, and undoes them through the Ops that canonicalize moves them past."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import (
    REVERSED,
    is_whole,
    is_zeros,
    scalar_op_of,
    static_slice,
)
from pytensor_fastpath.ops.running_sum import RunningSum
from pytensor_fastpath.rewrites.framework.rule import Context

# Stock's backends disagree on whether narrower sums wrap, so those sums are not rewritten.
_DTYPES = (*FLOATS, "int64")
_MAX_DEPTH = 12


def running_sum_of(node: Apply) -> RunningSum | None:
    """The node's Op as a `RunningSum`, if it is one or is a stock cumsum that it can replace."""
    if isinstance(node.op, CumOp) and node.op.mode == "add" and node.inputs[0].dtype in _DTYPES:
        return RunningSum(node.op.axis)
    return node.op if isinstance(node.op, RunningSum) else None


def flip(x: Variable, axis: int) -> Variable:
    return x[(slice(None),) * axis + (REVERSED,)]


def reversing_slice(node: Apply, axis: int) -> tuple[Variable, list[slice]] | None:
    """If the node is `source[index]` and steps backwards along `axis`: the source and the index.

    The gradient of a flip, `zeros[::-1].inc(source)`, counts too.
    """
    if not isinstance(node.op, Subtensor | IncSubtensor):
        return None
    index = compat.indices_of(node)
    if len(index) <= axis or not all(isinstance(entry, slice) for entry in index):
        return None
    if (bounds := static_slice(index[axis])) is None or bounds.step != -1:
        return None
    index[axis] = bounds
    if isinstance(node.op, Subtensor):
        return node.inputs[0], index
    target, source = node.inputs[:2]
    fills = all(is_whole(entry) or static_slice(entry) == REVERSED for entry in index)
    fits = (source.dtype, source.type.broadcastable) == (target.dtype, target.type.broadcastable)
    return (source, index) if fills and fits and is_zeros(target) else None


def sliced(x: Variable, index: list[slice], axis: int, entries: range | None) -> Variable:
    """`x[index]`, but forwards along `axis`: over `entries`, or the whole axis if None."""
    index = list(index)
    whole = entries is None or len(entries) == x.type.shape[axis]
    index[axis] = slice(None) if whole or entries is None else slice(entries.start, entries.stop)
    return x if all(map(is_whole, index)) else x[tuple(index)]


def mirrored(x: Variable, axis: int, context: Context, depth: int = _MAX_DEPTH) -> Variable | None:
    """`x` flipped along `axis`, if that takes no flip at run time and repeats no work."""
    if x.type.shape[axis] == 1:
        return x
    if isinstance(x, Constant):
        return pt.constant(np.flip(x.data, axis).copy())
    if (node := x.owner) is None or depth == 0:
        return None
    if reversal := reversing_slice(node, axis):
        source, index = reversal
        if index[axis] == REVERSED:
            return sliced(source, index, axis, None)
        length = source.type.shape[axis]
        entries = None if length is None else range(length)[index[axis]][::-1]
        return sliced(source, index, axis, entries) if entries else None
    if isinstance(node.op, Alloc):
        value = pt.atleast_Nd(node.inputs[0], n=x.ndim)
        return x if value.type.shape[axis] == 1 else None
    if isinstance(node.op, DimShuffle):
        inner = mirrored(node.inputs[0], node.op.new_order[axis], context, depth - 1)
        return None if inner is None else node.op(inner)
    if len(node.outputs) > 1 or len(set(context.clients(x))) > 1:
        return None
    return _mirrored_result(node, axis, context, depth - 1)


def _mirrored_result(node: Apply, axis: int, context: Context, depth: int) -> Variable | None:
    op = node.op
    if (summing := running_sum_of(node)) is not None:
        op = RunningSum(summing.axis, summing.reverse ^ (summing.axis == axis))
    elif isinstance(op, CAReduce) and op.axis is not None:
        axis = [d for d in range(node.inputs[0].ndim) if d not in op.axis][axis]
    elif not isinstance(op, Elemwise):
        return None
    mirrors = {x: mirrored(x, axis, context, depth) for x in dict.fromkeys(node.inputs)}
    inputs = [mirrors[x] for x in node.inputs]
    if isinstance(scalar_op_of(node.outputs[0]), ps.Second):
        inputs[0] = node.inputs[0]  # `second` reads only the shape of its first input
    return None if any(x is None for x in inputs) else op(*inputs)
