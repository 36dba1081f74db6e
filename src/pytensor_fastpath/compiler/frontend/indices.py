"""Operations that choose by an index, or convert indices."""

from functools import reduce
from math import prod
from typing import Any

from pytensor.graph.basic import Apply
from pytensor.tensor.basic import Choose, PermuteRowElements
from pytensor.tensor.extra_ops import RavelMultiIndex, UnravelIndex

from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import require_at_most, require_supported, same
from pytensor_fastpath.compiler.ir.integers import static_ints
from pytensor_fastpath.compiler.ir.lengths import Length, Shape
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise


def index_within(index: Value, length: Length, mode: str, message: str) -> Value:
    """An index below `length`, by one of NumPy's modes: wrap, clip or raise."""
    require_supported(index.dtype != "uint64", "it is indexed by uint64")
    require_at_most(1, length)
    index = v.cast(index, "int64")
    if mode == "wrap":
        return elementwise("remainder", index, length)
    clipped = elementwise("clip", index, 0, length - 1)
    if mode == "clip":
        return clipped
    return v.require(clipped, v.all_true(v.compare("eq", clipped, index)), ValueError, message)


def grid(shape: Shape) -> list[Value]:
    """The indices along each axis, in shapes that broadcast to this one."""
    return [v.reshape(v.arange(n), (n, *[1] * len(shape[k + 1 :]))) for k, n in enumerate(shape)]


@translates(Choose)
def _choose(node: Apply, op: Any, index: Value, choices: Value) -> Value:
    require_at_most(1, choices.ndim)
    index = index_within(index, choices.shape[0], op.mode, "invalid entry in choice array")
    return v.gather(choices, [index, *grid(choices.shape[1:])])


@translates(PermuteRowElements)
def _permute(node: Apply, op: Any, x: Value, order: Value) -> Value:
    for n, m, *declared in zip(
        x.shape, order.shape, *(y.type.shape for y in node.inputs), strict=True
    ):
        if 1 not in declared:
            same(n, m)
    order = v.normalize_indices(order, same(x.shape[-1], order.shape[-1]), is_strict=True)
    shape = v.common_shape(x.shape, order.shape)
    indices = [*grid(shape)[:-1], order]
    if op.inverse:
        return v.scatter(v.zeros(shape, x.dtype), indices, x, None)
    return v.gather(v.broadcast(x, shape), indices)


def _lengths_and_steps(shape: Value, count: int, order: str) -> list[tuple[Length, Length]]:
    same(shape.size, count)
    lengths = static_ints(v.reshape(shape, [count])).tolist()
    require_at_most(1, count)
    require_at_most(prod(map(abs, lengths)), 2**63 - 1)
    steps = (prod(lengths[k + 1 :] if order == "C" else lengths[:k]) for k in range(count))
    return list(zip(lengths, steps, strict=True))


@translates(RavelMultiIndex)
def _ravel(node: Apply, op: Any, *args: Value) -> Value:
    *indices, shape = args
    axes = _lengths_and_steps(shape, len(indices), op.order)
    terms = (
        v.mul(index_within(index, n, op.mode, "invalid entry in coordinates array"), step)
        for index, (n, step) in zip(indices, axes, strict=True)
    )
    return reduce(v.add, terms)


@translates(UnravelIndex)
def _unravel(node: Apply, op: Any, index: Value, shape: Value) -> list[Value]:
    axes = _lengths_and_steps(shape, len(node.outputs), op.order)
    for n, _ in axes:
        require_at_most(0 if v.is_empty(index) else 1, n)
    if v.is_empty(index):
        return [v.cast(index, "int64")] * len(axes)
    size = prod(n for n, _ in axes)
    rest, parts = index_within(index, size, "raise", "an index is out of bounds for this shape"), []
    for _, step in axes if op.order == "C" else axes[::-1]:
        parts.append(elementwise("floor_divide", rest, step))
        rest = v.sub(rest, v.mul(parts[-1], step))
    return parts if op.order == "C" else parts[::-1]
