"""The gathers and scatters by label in the tensor IR, alone or in the loops of their neighbours."""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_at_most, same
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.lengths import Length
from pytensor_fastpath.compiler.ir.tensors import Value
from pytensor_fastpath.dtypes import wide_dtype
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd, WrapLabels


class _Layer(NamedTuple):
    """One column of the labels, which gives each row of their matrix one entry or none."""

    indices: Value  # the labels, with 0 in place of any that is out of range
    is_valid: Value
    weights: Value | None

    def terms(self, x: Value) -> Value:
        """Each row of `x` times its weight, in the dtype of sums. An invalid label gives zero."""
        column, x = (*self.indices.shape, *[1] * (x.ndim - 1)), v.cast(x, wide_dtype(x.dtype))
        if self.weights is not None:
            x = v.mul(x, v.cast(v.reshape(self.weights, column), x.dtype))
        return v.select(v.reshape(self.is_valid, column), x, 0)


def _layers(labels: Value, size: Length, weights: Sequence[Value]) -> Iterator[_Layer]:
    def column_of(x: Value, n: int) -> Value:
        return v.reshape(v.take_along(x, 1, n, n + 1) if x.ndim > 1 else x, x.shape[:1])

    for n in range(prod(labels.shape[1:])):
        column = column_of(labels, n)
        if column.data is None or not isinstance(size, int):
            column = v.cast(column, "int64")
            # As an unsigned number a negative label is too large, so one comparison is enough.
            is_valid = v.compare("lt", v.cast(column, "uint64"), size)
            indices = v.select(is_valid, column, 0)
        else:
            is_valid = v.constant((column.data >= 0) & (column.data < size))
            indices = v.constant(np.where(is_valid.data, column.data, 0), "int64")
        yield _Layer(indices, is_valid, column_of(weights[0], n) if weights else None)


@translates(WrapLabels)
def _wrap_labels(node: Apply, op: WrapLabels, labels: Value, size: Value) -> Value:
    return v.cast(v.normalize_indices(labels, static_int(size)), "int64")


@translates(Gather, ScatterAdd)
def _label_product(
    node: Apply, op: Gather | ScatterAdd, x: Value, labels: Value, size: Value, *weights: Value
) -> Value:
    count, is_gather = static_int(size) if op.size is None else op.size, isinstance(op, Gather)
    require_at_most(0, count)
    same(x.shape[op.axis], count if is_gather else labels.shape[0])
    order = [op.axis, *(n for n in range(x.ndim) if n != op.axis)]
    rows = v.transpose(x, order)
    total = v.zeros((labels.shape[0] if is_gather else count, *rows.shape[1:]), wide_dtype(x.dtype))
    layers = list(_layers(labels, count, weights)) if count > 0 else []
    if is_gather and layers:
        terms = (layer.terms(v.gather(rows, [layer.indices])) for layer in layers)
        total = reduce(v.add, terms)
    else:
        for layer in layers:
            total = v.scatter(total, [layer.indices], layer.terms(rows), "add")
    return v.transpose(v.cast(total, x.dtype), v.inverse(order))
