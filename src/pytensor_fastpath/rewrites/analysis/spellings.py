"""The ways to write a matrix product, each reduced to one operand times one tensor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import isfinite, prod

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type import DenseTensorType

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS, NUMBERS
from pytensor_fastpath.graphs.patterns import (
    along,
    has_own_rewrites,
    scalar_value,
    squeezed,
    static_bytes,
    varying_axes,
)
from pytensor_fastpath.rewrites.analysis.describe import describe, through_product
from pytensor_fastpath.rewrites.analysis.headroom import may_shrink, with_headroom
from pytensor_fastpath.rewrites.analysis.operand import Operand, Recogniser, Use
from pytensor_fastpath.rewrites.framework.factors import Factors, as_selection, factorise
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Context, Stage

PRODUCT_OPS = (Dot, Blockwise, Sum, OpFromGraph)


@dataclass(frozen=True)
class Product:
    """One reading of a node as a product with `matrix`."""

    matrix: Variable
    others: tuple[Variable, ...]
    use: Use
    rebuild: Callable[[Operand], Variable]


def rewrite_product(node: Apply, context: Context, recognise: Recogniser) -> Outcome:
    """Replace a product, however spelled, if `recognise` describes one of its matrices."""
    if isinstance(node.op, OpFromGraph):
        return _inline_einsum(node, context, recognise)
    if context.stage < Stage.CANONICAL and _stock_may_shrink(node, context):
        return None
    declined = None
    for product in _readings(node, context):
        matrix = describe(product.matrix, product.use, recognise)
        if matrix is None:
            continue
        operands = (product.matrix, *product.others)
        if product.use.dtype not in NUMBERS:
            matrix = Declined(f"there is no kernel for {product.use.dtype}")
        if isinstance(matrix, Operand):
            sizes = static_bytes(product.matrix), matrix.stored_bytes
            return Fired(
                [product.rebuild(matrix)], f"the matrix {matrix.summary}", operands, *sizes
            )
        declined = declined or replace(matrix, operands=operands)
    return declined


def is_dot(node: Apply) -> bool:
    return isinstance(node.op.core_op if isinstance(node.op, Blockwise) else node.op, Dot)


def _readings(node: Apply, context: Context) -> Iterator[Product]:
    if all(isinstance(x, Constant) for x in node.inputs):
        return
    if is_dot(node):
        yield from _dot_readings(node, context)
    elif isinstance(node.op, Sum):
        yield from _sum_readings(node, context)


def _stock_may_shrink(node: Apply, context: Context) -> bool:
    """Whether just a slice of the product is used: canonicalize then slices the matrix instead."""
    clients = context.clients(node.outputs[0])
    while len(clients) == 1 and isinstance(clients[0].op, DimShuffle):
        clients = context.clients(clients[0].outputs[0])
    return (
        len(clients) == 1
        and isinstance(clients[0].op, Subtensor)
        and not isinstance(compat.indices_of(clients[0])[0], slice)
    )


def _count(lengths: list[int | None]) -> int | None:
    return None if None in lengths else prod(length or 0 for length in lengths)


def _is_finite_number(x: Variable) -> bool:
    """Whether `x` is a finite, nonzero constant, which cannot turn an empty sum into NaN."""
    return (number := scalar_value(x)) is not None and isfinite(number) and number != 0


def _apply(operand: Operand, x: Variable, axis: int) -> Variable:
    """`operand.times`, with the other axes of length one dropped and then restored."""
    kept = [d for d in range(x.ndim) if d == axis or x.type.shape[d] != 1]
    core = squeezed(x) if x.type.shape[axis] != 1 else x.dimshuffle(kept)
    result = operand.times(core, kept.index(axis))
    return result.dimshuffle([kept.index(d) if d in kept else "x" for d in range(x.ndim)])


def _dot_readings(node: Apply, context: Context) -> Iterator[Product]:
    """matrix @ x and x @ matrix, where only x may have batch axes."""
    [out] = node.outputs
    rows, columns = out.ndim - 2, out.ndim - 1
    # A boolean product is an OR: count, then compare with zero.
    dtype = "int64" if out.dtype == "bool" else out.dtype

    def reading(matrix: Variable, x: Variable, axis: int) -> Product:
        def rebuild(operand: Operand) -> Variable:
            result = _apply(operand if axis == rows else operand.T, x.astype(dtype), axis)
            return pt.neq(result, 0) if out.dtype == "bool" else result

        vectors = _count([n for d, n in enumerate(x.type.shape) if d != axis])
        use = Use(context, dtype, vectors, binary_only=out.dtype == "bool")
        return Product(matrix, (x,), use, rebuild)

    left, right = node.inputs
    for matrix, x, axis in ((left, right, rows), (right, left, columns)):
        if varying_axes(matrix) == (rows, columns):
            yield reading(matrix, x, axis)


def _sum_readings(node: Apply, context: Context) -> Iterator[Product]:
    """(matrix * x).sum(axis) and where(matrix, x, 0).sum(axis), with any further factors."""
    [summand], [out] = node.inputs, node.outputs
    if len(varying_axes(summand)) < 2 or out.dtype == "bool":
        return
    if summand.dtype in FLOATS and out.dtype not in FLOATS:
        return  # each term is truncated before it is added
    selection = as_selection(summand)
    splits = [(selection[0], factorise(selection[1]))] if selection else factorise(summand).splits()
    for matrix, others in splits:
        others = others.map(lambda factor: pt.atleast_Nd(factor, n=summand.ndim))
        axes = varying_axes(matrix)
        covered = {d for x in (matrix, *others) for d in varying_axes(x)}
        if len(axes) != 2 or covered != set(varying_axes(summand)):
            continue
        for inner, outer in (axes[::-1], axes):
            reading = _sum_reading(node, context, matrix, others, inner, outer, bool(selection))
            if reading is not None:
                yield reading
                break


def _sum_reading(
    node: Apply,
    context: Context,
    matrix: Variable,
    others: Factors,
    inner: int,
    outer: int,
    selects: bool,
) -> Product | None:
    """The sum as a product that contracts the matrix's `inner` axis and keeps its `outer` one."""
    [summand], [out] = node.inputs, node.outputs
    summed = range(summand.ndim) if node.op.axis is None else node.op.axis
    inside = others.where(lambda factor: outer not in varying_axes(factor))
    outside = others.where(lambda factor: outer in varying_axes(factor))
    if inner not in summed or any(inner in varying_axes(factor) for factor in outside):
        return None
    if selects and outside:
        return None  # an infinite factor would meet the zero of a row that selects nothing
    vectors = _count(
        [
            length
            for d, length in enumerate(summand.type.shape)
            if d != inner and any(d in varying_axes(factor) for factor in inside)
        ]
    )
    use = Use(context, out.dtype, vectors, skips_zeros=selects)
    if (matrix_use := through_product(use, summand.dtype, others)) is None:
        return None

    def rebuild(operand: Operand) -> Variable:
        operand = operand if outer < inner else operand.T
        has_vector = any(inner in varying_axes(factor) for factor in inside)
        ones = pt.ones((1 if has_vector else matrix.shape[inner],), out.dtype)
        if has_vector or not all(map(_is_finite_number, inside)):
            product = with_headroom(
                lambda x: outside.times(_apply(operand, x, inner).swapaxes(inner, outer)),
                inside.times(along(ones, inner, summand.ndim)),
                operand.adds_up(0) and may_shrink(outside),
            )
        else:
            counts = along(operand.row_sums(ones), outer, summand.ndim)
            product = (inside * outside).times(counts)
        return product.sum(list(summed), dtype=out.dtype)

    named_factors = tuple(factor for factor in others if scalar_value(factor) is None)
    return Product(matrix, named_factors, matrix_use, rebuild)


def _inline_einsum(node: Apply, context: Context, recognise: Recogniser) -> Outcome:
    """Inline an einsum, or its gradient, so that the products inside can be seen."""
    # An einsum's gradient is a plain `OpFromGraph`. In the `MODEL` stage none is inlined,
    # since it may be the user's, with a custom gradient that is yet to be taken.
    plain = type(node.op) is OpFromGraph and context.stage is not Stage.MODEL
    if not (plain or isinstance(node.op, Einsum)) or has_own_rewrites(node.op.kwargs.get("mode")):
        return None
    if not any(is_dot(inner) for inner in node.op.fgraph.toposort()):
        return None
    use = Use(context, getattr(node.outputs[0], "dtype", "float64"), vectors=1)
    declined = None
    for x in node.inputs:
        matrix = describe(x, use, recognise) if isinstance(x.type, DenseTensorType) else None
        if isinstance(matrix, Operand):
            return Fired(compat.inline_ofg_node(node))
        declined = declined or (matrix and replace(matrix, operands=[x]))
    return declined
