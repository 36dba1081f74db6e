"""Stock's nodes, and those of `primitives`, as array operations."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import ScalarOp
from pytensor.tensor import basic, special
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.cumulative.ops import RunningSum
from pytensor_fastpath.dtypes import FLOATS, wide_dtype
from pytensor_fastpath.fusion import limits, small_matrices, subscripts
from pytensor_fastpath.fusion import values as v
from pytensor_fastpath.fusion.scalars import apply_scalar, associative
from pytensor_fastpath.fusion.values import Value, elementwise, need
from pytensor_fastpath.primitives.labels.ops import Gather, ScatterAdd, WrapLabels
from pytensor_fastpath.rewriting.patterns import op_name

Translation = Callable[..., Value | list[Value]]
_TRANSLATIONS: dict[type, Translation] = {}


def _translates(*kinds: type) -> Callable[[Translation], Translation]:
    def register(function: Translation) -> Translation:
        _TRANSLATIONS.update(dict.fromkeys(kinds, function))
        return function

    return register


def translate(node: Apply, value_of: subscripts.Lookup) -> list[Value]:
    """A subclass of a stock Op may mean something else, so only a few are taken for their base."""
    if type(node.op) in (Subtensor, *compat.INDEX_READS):
        return subscripts.read(node, value_of)
    if type(node.op) in (*compat.INDEX_WRITES, *compat.LABEL_WRITES):
        return subscripts.write(node, value_of)
    op = node.op.core_op if type(node.op) is Blockwise else node.op
    is_stock = type(op).__module__.startswith("pytensor.")
    kinds = type(op).__mro__ if is_stock or isinstance(op, CheckAndRaise) else [type(op)]
    kind = next((kind for kind in kinds if kind in _TRANSLATIONS), None)
    if kind is None or (op is not node.op and kind not in _BATCHED):
        raise v.Unsupported(f"it holds {op_name(node.op)}")
    found = _TRANSLATIONS[kind](node, op, *map(value_of, node.inputs))
    return found if isinstance(found, list) else [found]


def _broadcast_as_declared(node: Apply, args: Sequence[Value], lengths: Sequence[int]) -> None:
    """Stock raises where a length of 1 would have to broadcast, though its type left it open."""
    for x, value in zip(node.inputs, args, strict=False):
        declared = getattr(x.type, "broadcastable", ())
        trios = zip(value.shape[::-1], lengths[::-1], declared[::-1], strict=False)
        need(all(own == length or is_single for own, length, is_single in trios))


@_translates(Elemwise, ScalarOp)
def _elemwise(node: Apply, op: Any, *args: Value) -> list[Value]:
    lengths = elementwise("add", *args).shape
    _broadcast_as_declared(node, args, lengths)
    results = apply_scalar(getattr(op, "scalar_op", op), args, [x.type.dtype for x in node.outputs])
    return [v.broadcast(x, lengths) for x in results]


@_translates(DimShuffle)
def _dimshuffle(node: Apply, op: Any, x: Value) -> Value:
    kept = [n for n in op.new_order if n != "x"]
    order = [*kept, *(n for n in range(x.ndim) if n not in kept)]
    long = [n for n in order if x.shape[n] != 1]
    lengths = [1 if n == "x" else x.shape[n] for n in op.new_order]
    return v.reshape(x if long == sorted(long) else v.transpose(x, order), lengths)


def _axes(axis: Any, x: Value) -> list[int]:
    return (
        list(range(x.ndim)) if axis is None else [n % x.ndim for n in np.atleast_1d(axis).tolist()]
    )


@_translates(CAReduce)
def _reduction(node: Apply, op: Any, x: Value) -> Value:
    axes, dtype = _axes(op.axis, x), node.outputs[0].dtype
    wide = getattr(op, "acc_dtype", None) or dtype
    name = associative(op.scalar_op, wide)
    total = v.reduce(name, v.cast(x, wide), axes)
    return v.reshape(v.cast(total, dtype), [n for k, n in enumerate(x.shape) if k not in axes])


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return v.cast(v.reduce("add", v.cast(x, "float64"), axes), x.dtype)


@_translates(*compat.PLAIN_SOFTMAXES)
def _softmax(node: Apply, op: Any, x: Value) -> Value:
    axes = _axes(op.axis, x)
    shifted = elementwise("sub", x, v.reduce("maximum", x, axes))
    total = _sum(grown := elementwise("exp", shifted), axes)
    if isinstance(op, special.Softmax):
        return elementwise("div", grown, total)
    return elementwise("sub", shifted, elementwise("log", total))


@_translates(*compat.SOFTMAX_GRADIENT)
def _softmax_gradient(node: Apply, op: Any, g: Value, p: Value) -> Value:
    need(g.shape == p.shape and g.dtype == p.dtype)
    weighted = elementwise("mul", g, p)
    return elementwise("sub", weighted, elementwise("mul", _sum(weighted, _axes(op.axis, p)), p))


@_translates(basic.ScalarFromTensor, basic.TensorFromScalar, ViewOp, DeepCopyOp)
def _same(node: Apply, op: Any, x: Value) -> Value:
    return x


@_translates(SpecifyShape)
def _specify_shape(node: Apply, op: Any, x: Value, *lengths: Value | None) -> Value:
    need(all(v.whole_number(n) in (None, own) for n, own in zip(lengths, x.shape, strict=True)))
    return x


@_translates(Shape, Shape_i)
def _shape(node: Apply, op: Any, x: Value) -> Value:
    return v.known(x.shape[op.i] if hasattr(op, "i") else x.shape, "int64")


@_translates(Reshape)
def _reshape(node: Apply, op: Any, x: Value, lengths: Value) -> Value:
    need(lengths.known is not None, "a size is unknown")
    given = lengths.known.ravel().tolist()
    need(0 not in given and given.count(-1) <= 1 and min(given, default=1) >= -1)
    return v.reshape(x, [x.size // -prod(given) if n == -1 else n for n in given])


@_translates(basic.Alloc)
def _alloc(node: Apply, op: Any, x: Value, *lengths: Value) -> Value:
    need(min(given := list(map(v.whole_number, lengths)), default=0) >= 0)
    _broadcast_as_declared(node, [x], given)
    return v.broadcast(x, given)


@_translates(basic.AllocEmpty)
def _alloc_empty(node: Apply, op: Any, *lengths: Value) -> Value:
    need(min(given := list(map(v.whole_number, lengths)), default=0) >= 0)
    return v.zeros(given, op.dtype)


@_translates(basic.MakeVector)
def _make_vector(node: Apply, op: Any, *entries: Value) -> Value:
    need(entries)
    return v.join([v.reshape(v.cast(x, op.dtype), (1,)) for x in entries], 0)


@_translates(basic.Join)
def _join(node: Apply, op: Any, *args: Value) -> Value:
    axis, parts = compat.join_parts(node)
    need(axis is not None, "an axis is unknown")
    return v.join([v.cast(x, node.outputs[0].dtype) for x in args[-len(parts) :]], axis or 0)


@_translates(basic.Split)
def _split(node: Apply, op: Any, x: Value, *rest: Value) -> list[Value]:
    axis, sizes = v.whole_number(rest[0]) if len(rest) > 1 else op.axis, rest[-1].known
    need(sizes is not None, "a size is unknown")
    need(sizes.shape == (len(node.outputs),) and sizes.min() >= 0 and sizes.sum() == x.shape[axis])
    ends = np.cumsum(sizes).tolist()
    return [v.take_along(x, axis, *pair) for pair in zip([0, *ends], ends, strict=False)]


@_translates(basic.ExtractDiag)
def _diagonal(node: Apply, op: Any, x: Value) -> Value:
    pair = [op.axis1, op.axis2]
    starts = max(-op.offset, 0), max(op.offset, 0)
    count = min(x.shape[axis] - start for axis, start in zip(pair, starts, strict=True))
    source = v.transpose(x, [*pair, *(n for n in range(x.ndim) if n not in pair)])
    taken = v.gather(source, [v.known(np.arange(count) + start) for start in starts])
    return v.transpose(taken, [*range(1, taken.ndim), 0])


@_translates(basic.AllocDiag)
def _diagonal_matrix(node: Apply, op: Any, x: Value) -> Value:
    need((op.axis1, op.axis2, op.offset) == (0, 1, 0) and op.inner_inputs[0].ndim == 1)
    places = np.arange(x.shape[-1])
    is_diagonal = v.compare("eq", v.known(places[:, None]), v.known(places))
    return elementwise("select", is_diagonal, v.reshape(x, (*x.shape, 1)), 0)


@_translates(CheckAndRaise)
def _check(node: Apply, op: Any, x: Value, *conditions: Value) -> Value:
    for holds in conditions:
        x = v.require(x, v.cast(holds, "bool"), op.exc_type, op.msg)
    return x


@_translates(Dot)
def _dot(node: Apply, op: Any, a: Value, b: Value) -> Value:
    need(
        (dtype := node.outputs[0].dtype) in FLOATS and min(a.ndim, b.ndim) >= 2,
        "it multiplies integers",
    )
    _batches_as_declared(node, a, b)
    need(
        limits.beats_blas(a.shape[-2], a.shape[-1], b.shape[-1]), "it holds a large matrix product"
    )
    return v.product(v.cast(a, dtype), v.cast(b, dtype))


def _batches_as_declared(node: Apply, *args: Value) -> None:
    for axis in range(node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0):
        pairs = zip(args, node.inputs, strict=True)
        need(len({x.shape[axis] for x, given in pairs if given.type.shape[axis] != 1}) <= 1)


@_translates(CumOp)
def _cumulative(node: Apply, op: Any, x: Value) -> Value:
    need(x.dtype == node.outputs[0].dtype != "bool" and op.axis is not None, "it counts booleans")
    return _running(op.mode, x, op.axis % x.ndim, False)


@_translates(RunningSum)
def _running_sum(node: Apply, op: Any, x: Value) -> Value:
    return v.cast(_running("add", v.cast(x, wide_dtype(x.dtype)), op.axis, op.reverse), x.dtype)


def _running(name: str, x: Value, axis: int, is_reversed: bool) -> Value:
    need(x.size <= limits.LARGE or x.size == x.shape[axis], "it holds a large running sum")
    return v.running(name, x, axis, is_reversed)


@_translates(WrapLabels)
def _wrap_labels(node: Apply, op: Any, labels: Value, size: Value) -> Value:
    return v.cast(v.within(labels, v.whole_number(size)), "int64")


def _layers(
    labels: Value, size: int, weights: Sequence[Value], ndim: int
) -> list[tuple[Value, Callable[[Value], Value]]]:
    """For each column of labels: valid indices, and what weighs a row or leaves it out."""
    need(
        labels.dtype != "uint64"
        and size > 0
        and prod(labels.shape[1:]) <= limits.MOST_LABELS_IN_A_ROW,
        "it holds a wide sparse product",
    )
    rows = labels.shape[0]
    found: list[tuple[Value, Callable[[Value], Value]]] = []
    for n in range(prod(labels.shape[1:])):
        own, *weight = (
            v.reshape(v.take_along(x, 1, n, n + 1) if x.ndim > 1 else x, (rows,))
            for x in (labels, *weights)
        )
        if own.known is None:
            own = v.cast(own, "int64")
            is_valid = elementwise("and", v.compare("le", 0, own), v.compare("lt", own, size))
            index = elementwise("select", is_valid, own, 0)
        else:
            is_valid = v.known((own.known >= 0) & (own.known < size))
            index = v.known(np.where(is_valid.known, own.known, 0), "int64")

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


@_translates(Gather, ScatterAdd)
def _label_product(
    node: Apply, op: Any, x: Value, labels: Value, size: Value, *weights: Value
) -> Value:
    count, order = v.whole_number(size), [op.axis, *(n for n in range(x.ndim) if n != op.axis)]
    need(
        x.dtype in FLOATS
        and x.shape[op.axis] == (count if isinstance(op, Gather) else labels.shape[0])
    )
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


def _small_square(a: Value, node: Apply) -> Value:
    need(a.shape[-1] == a.shape[-2] <= limits.LARGEST_FACTOR, "it holds a large matrix")
    return v.cast(a, node.outputs[0].dtype)


@_translates(*compat.NAN_CHOLESKY)
def _cholesky(node: Apply, op: Any, a: Value) -> Value:
    return small_matrices.cholesky(_small_square(a, node), op.lower)


@_translates(*compat.NAN_SOLVE_TRIANGULAR)
def _solve_triangular(node: Apply, op: Any, a: Value, b: Value) -> Value:
    _batches_as_declared(node, a, b)
    a = _small_square(a, node)
    columns = v.cast(v.reshape(b, (*b.shape, 1)) if op.b_ndim == 1 else b, a.dtype)
    x = small_matrices.solve_triangular(a, columns, op.lower, op.unit_diagonal)
    return v.reshape(x, x.shape[:-1]) if op.b_ndim == 1 else x


# Those that take any number of leading axes.
_BATCHED = (Dot, basic.AllocDiag, *compat.NAN_CHOLESKY, *compat.NAN_SOLVE_TRIANGULAR)
