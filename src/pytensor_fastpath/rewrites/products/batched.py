"""Products with the one-hot of a matrix or tensor of labels, such as a batch of token ids."""

from dataclasses import replace

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import (
    op_of,
    scalar_op_of,
    scalar_value,
    unshuffled,
    varying_axes,
)
from pytensor_fastpath.rewrites.analysis.one_hot import Encoding, OneHot, as_encoding
from pytensor_fastpath.rewrites.analysis.operand import Operand, Use
from pytensor_fastpath.rewrites.analysis.spellings import is_dot


def _batched_encoding(x: Variable) -> Encoding | None:
    """`x` as an encoding, through casts and transposes, if every axis varies."""
    source, axes = unshuffled(x)
    if x.ndim < 3 or len(axes) != x.ndim or source.ndim != x.ndim:
        return None
    if isinstance(scalar_op_of(source), ps.Cast):
        encoding = _batched_encoding(source.owner.inputs[0])
    else:
        encoding = as_encoding(source)
    if encoding is None:
        return None
    places = [place for axis, place in enumerate(axes) if axis != encoding.axis]
    labels = encoding.one_hot.labels.transpose([places.index(place) for place in sorted(places)])
    return Encoding(replace(encoding.one_hot, labels=labels), axes[encoding.axis])


def _flattened(one_hot: OneHot) -> OneHot:
    return replace(one_hot, labels=one_hot.labels.ravel())


def as_reshaped_one_hot(matrix: Variable, use: Use) -> Operand | None:
    """one_hot.reshape((-1, k)), which `dot` and `tensordot` make of a batch"""
    if not isinstance(op_of(matrix), Reshape) or matrix.ndim != 2:
        return None
    source = matrix.owner.inputs[0]
    encoding = _batched_encoding(source)
    if encoding is None or encoding.axis != source.ndim - 1:
        return None
    width = source.type.shape[-1]
    if width is None or _last_length(matrix) != width:
        return None
    return _flattened(encoding.one_hot)


def _last_length(reshaped: Variable) -> int | None:
    if reshaped.type.shape[-1] is not None:
        return int(reshaped.type.shape[-1])
    shape = reshaped.owner.inputs[1]
    return scalar_value(shape[-1])


def batched_gather(node: Apply) -> tuple[Variable, OneHot, Variable] | None:
    """one_hot(labels) @ table, with one table for the whole batch"""
    if not is_dot(node):
        return None
    encoded, table = node.inputs
    encoding, dtype = _batched_encoding(encoded), node.outputs[0].dtype
    if encoding is None or encoding.axis != encoded.ndim - 1 or dtype not in FLOATS:
        return None
    if any(axis < table.ndim - 2 for axis in varying_axes(table)):
        return None
    core = table.dimshuffle(table.ndim - 2, table.ndim - 1).astype(dtype)
    rows = _flattened(encoding.one_hot).times(core, 0)
    return rows.reshape((*encoding.one_hot.labels.shape, core.shape[1])), encoding.one_hot, encoded


def batched_scatter(node: Apply) -> tuple[Variable, OneHot, Variable] | None:
    """(one_hot(labels).mT @ x).sum(batch axes): the gradient of `batched_gather`"""
    product = node.inputs[0]
    if not isinstance(node.op, Sum) or product.owner is None or not is_dot(product.owner):
        return None
    encoded, x = product.owner.inputs
    encoding, dtype, batch = _batched_encoding(encoded), node.outputs[0].dtype, product.ndim - 2
    if encoding is None or encoding.axis != batch or dtype not in FLOATS:
        return None
    summed = range(product.ndim) if node.op.axis is None else node.op.axis
    if not set(range(batch)) <= set(summed) or not set(range(batch)) <= set(varying_axes(x)):
        return None
    labels = encoding.one_hot.labels
    x = pt.specify_shape(x.astype(dtype), (*labels.shape, None))
    sums = _flattened(encoding.one_hot).transposed_times(pt.join_dims(x, 0, batch + 1), 0)
    return sums.sum([axis - batch for axis in summed if axis >= batch]), encoding.one_hot, encoded
