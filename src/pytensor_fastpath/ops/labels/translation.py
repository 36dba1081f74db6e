"""The gathers and scatters by label in the tensor IR, so that they join their neighbours' loops."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import (
    require_supported,
    same,
)
from pytensor_fastpath.compiler.ir.integers import static_int
from pytensor_fastpath.compiler.ir.lengths import Length
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd, WrapLabels


@translates(WrapLabels)
def _wrap_labels(node: Apply, op: Any, labels: Value, size: Value) -> Value:
    return v.cast(v.normalize_indices(labels, static_int(size)), "int64")


def _layers(
    labels: Value, size: Length, weights: Sequence[Value], ndim: int
) -> list[tuple[Value, Callable[[Value], Value]]]:
    """For each column of labels: valid indices, and what weighs a row or leaves it out."""
    require_supported(
        labels.dtype != "uint64"
        and size > 0
        and prod(labels.shape[1:]) <= costs.MOST_LABELS_IN_A_ROW,
        "it holds a wide sparse product",
    )
    rows = labels.shape[0]
    found: list[tuple[Value, Callable[[Value], Value]]] = []
    for n in range(prod(labels.shape[1:])):
        own, *weight = (
            v.reshape(v.take_along(x, 1, n, n + 1) if x.ndim > 1 else x, (rows,))
            for x in (labels, *weights)
        )
        if own.data is None or not isinstance(size, int):
            own = v.cast(own, "int64")
            is_valid = elementwise("and", v.compare("le", 0, own), v.compare("lt", own, size))
            index = elementwise("select", is_valid, own, 0)
        else:
            is_valid = v.constant((own.data >= 0) & (own.data < size))
            index = v.constant(np.where(is_valid.data, own.data, 0), "int64")

        def weighed(x: Value, is_valid: Value = is_valid, weight: list[Value] = weight) -> Value:
            column = (rows, *[1] * (ndim - 1))
            x = (
                elementwise("mul", x, v.cast(v.reshape(weight[0], column), x.dtype))
                if weight
                else x
            )
            return elementwise("select", v.reshape(is_valid, column), x, 0)

        found.append((index, weighed))
    return found


@translates(Gather, ScatterAdd)
def _label_product(
    node: Apply, op: Any, x: Value, labels: Value, size: Value, *weights: Value
) -> Value:
    count, order = static_int(size), [op.axis, *(n for n in range(x.ndim) if n != op.axis)]
    require_supported(x.dtype in FLOATS, "it sums integers")
    same(x.shape[op.axis], count if isinstance(op, Gather) else labels.shape[0])
    source, layers = (
        v.transpose(v.cast(x, "float64"), order),
        _layers(labels, count, weights, x.ndim),
    )
    if isinstance(op, Gather):
        total, *terms = [weighed(v.gather(source, [index])) for index, weighed in layers]
        for term in terms:
            total = elementwise("add", total, term)
    else:
        total = v.zeros((count, *source.shape[1:]), "float64")
        for index, weighed in layers:
            total = v.scatter(total, [index], weighed(source), "add")
    return v.transpose(v.cast(total, x.dtype), v.inverse(order))
