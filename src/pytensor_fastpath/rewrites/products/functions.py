"""Gather and scatter-add for direct use."""

from typing import Any

import pytensor.tensor as pt
from numpy.lib.array_utils import normalize_axis_index
from pytensor.graph.basic import Variable

from pytensor_fastpath.dtypes import FLOATS, INTEGERS, require_numbers
from pytensor_fastpath.ops.labels.ops import Gather, ScatterAdd, WrapLabels


def gather(x: Any, labels: Any, axis: int = 0) -> Variable:
    """`x[labels]` along `axis`, with checked labels and a fast, accurate gradient.

    `labels` is a vector of integers. A negative one counts from the end, and one out of range
    raises `IndexError`. JAX cannot raise: it gives NaN for that entry, or for integers, clamps it.
    """
    x, labels, axis = _checked(x, labels, axis)
    size = x.shape[axis] if x.type.shape[axis] is None else x.type.shape[axis]
    strict = x.dtype in FLOATS
    return Gather(axis, strict=strict)(x, WrapLabels(clamps=not strict)(labels, size), size)


def scatter_add(x: Any, labels: Any, size: Any, axis: int = 0) -> Variable:
    """Sums of `x` by label along `axis`: entry j of `size` adds up all whose label is j.

    `labels` is a vector of integers, as long as that axis. A negative one counts from the end, and
    one out of range raises `IndexError`. JAX cannot raise: it gives NaN for all sums, or for
    integers, drops the term. The result has the dtype of `x`.
    """
    x, labels, axis = _checked(x, labels, axis)
    size = pt.as_tensor(size)
    if size.ndim != 0 or size.dtype not in INTEGERS:
        raise TypeError(f"size must be an integer scalar, not {size.type}")
    lengths = x.type.shape[axis], labels.type.shape[0]
    if None not in lengths and lengths[0] != lengths[1]:
        raise ValueError(f"x has {lengths[0]} entries along axis {axis}, for {lengths[1]} labels")
    labels = WrapLabels(clamps=False)(labels, size)
    return ScatterAdd(axis, strict=x.dtype in FLOATS)(x, labels, size)


def _checked(x: Any, labels: Any, axis: int) -> tuple[Variable, Variable, int]:
    x, labels = pt.as_tensor(x), pt.as_tensor(labels)
    require_numbers(x)
    if labels.ndim != 1 or labels.dtype not in INTEGERS:
        raise TypeError(f"labels must be a vector of integers, not {labels.type}")
    return x, labels, normalize_axis_index(axis, x.ndim)
