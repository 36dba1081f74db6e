"""On a GPU, indexing by labels takes the JAX forms that keep atomic adds from colliding."""

from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS, INTEGERS
from pytensor_fastpath.graphs.masks import READS, WRITES
from pytensor_fastpath.graphs.patterns import is_whole, shape_of
from pytensor_fastpath.ops.labels.collisions import copies_on_gpu
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd, WrapLabels
from pytensor_fastpath.rewrites.framework.remarks import Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, rule


def _labels_of(node: Apply) -> tuple[int, Variable] | None:
    """The axis and the labels, if one vector of integers is the whole index."""
    indices: list[Any] = compat.indices_of(node)
    axes = [n for n, x in enumerate(indices) if not is_whole(x)]
    labels = indices[axes[0]] if len(axes) == 1 else None
    is_vector = isinstance(labels, pt.TensorVariable) and labels.ndim == 1
    return (axes[0], labels) if is_vector and labels.dtype in INTEGERS else None  # type: ignore[union-attr]


@rule("products", [*READS, *WRITES], [Stage.BEFORE_BLAS], suits_gpu=True)
def spread_collisions(node: Apply, context: Context) -> Outcome:
    """x[labels], with many rows to a label -> a gather whose transpose adds into copies of x"""
    x, is_write = node.inputs[0], isinstance(node.op, WRITES)
    if not context.is_on_gpu or x.dtype not in FLOATS or not (index := _labels_of(node)):
        return None
    axis, labels = index
    rows, slots = labels.type.shape[0], x.type.shape[axis]
    # Where a length is open, the JAX form decides, as it knows the lengths when it is traced.
    if slots == 0 or (rows is not None and copies_on_gpu(rows, slots or 1, slots or 1) == 1):
        return None
    if is_write and not (slots and _adds_whole_rows(node, axis)):
        return None
    if slots and isinstance(labels, Constant) and not _are_within(labels.data, slots):
        return None  # folding the labels would raise, where stock's JAX form does not
    size = shape_of(x)[axis]
    wrapped = WrapLabels(clamps=not is_write)(labels, size)
    message = "many rows share each label, so their sums go into several copies of the result"
    if is_write:
        return Fired([x + ScatterAdd(axis)(node.inputs[1], wrapped, size)], message)
    return Fired([Gather(axis)(x, wrapped, size)], message)


def _adds_whole_rows(node: Apply, axis: int) -> bool:
    """Whether the write adds terms that need no broadcast and no cast."""
    x, terms = node.inputs[:2]
    is_sum = not (node.op.set_instead_of_inc or getattr(node.op, "ignore_duplicates", False))
    single = [is_one and n != axis for n, is_one in enumerate(x.type.broadcastable)]
    return is_sum and (terms.dtype, list(terms.type.broadcastable)) == (x.dtype, single)


def _are_within(labels: Any, slots: int) -> bool:
    return -slots <= int(labels.min()) and int(labels.max()) < slots
