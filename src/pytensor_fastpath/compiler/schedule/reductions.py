"""Reductions, matrix products, and running sums."""

from collections.abc import Sequence

from pytensor_fastpath.compiler.ir.expressions import (
    Expr,
    Op,
    accumulated,
    apply,
    cast,
    constant,
    identity,
    variable,
)
from pytensor_fastpath.compiler.ir.lengths import (
    COPIES,
    LONG,
    SHORT,
    broadcast_shapes,
    most,
    size_of,
    typical,
    unrolled_axes,
)
from pytensor_fastpath.compiler.schedule.arrays import (
    ZERO,
    Array,
    broadcast,
    derived,
    elementwise,
    full,
    in_memory,
    stores,
)
from pytensor_fastpath.compiler.schedule.formula import BufferView, Index, Phases, nests
from pytensor_fastpath.compiler.schedule.indexing import reshaped, transposed
from pytensor_fastpath.compiler.schedule.recurrences import Loop


def reduced(x: Array, op: Op, axes: Sequence[int], unrolled: Sequence[int] | None = None) -> Array:
    """Reduces `x` by `op`. The reduced axes are kept, with length 1."""
    axes = [n for n in axes if x.shape[n] != 1]
    shape = tuple(1 if n in axes else length for n, length in enumerate(x.shape))
    if unrolled is None:
        unrolled = axes if most(x.size) <= 3 else unrolled_axes(x.shape)
    inlined = [n for n in axes if n in unrolled]

    def entry(index: Index) -> Expr:
        places = nests(
            tuple(length if n in inlined else 1 for n, length in enumerate(x.shape)), inlined
        )
        first, *rest = [
            x.at(tuple(k[n] if n in inlined else i for n, i in enumerate(index))) for k, _ in places
        ]
        for term in rest:
            first = accumulated(op, first, term)
        return first

    partial = tuple(1 if n in inlined else length for n, length in enumerate(x.shape))
    terms = derived([x], partial, x.dtype, entry) if inlined else x
    if terms.shape == shape:
        return terms
    start = full(x.formula, shape, identity(op, x.dtype))
    is_zeroed = start.first.value == 0

    def write(window: BufferView) -> Phases:
        def place(index: Index) -> Index:
            return tuple(ZERO if n in axes else i for n, i in enumerate(index))

        return [
            *([] if is_zeroed else [stores(window, start)]),
            stores(window, terms, place, op, unrolled),
        ]

    result = in_memory([x], shape, x.dtype, write, is_zeroed)
    is_check = x.dtype == "bool" and size_of(shape) == 1 and typical(x.size) >= LONG
    may_guess = x.formula.outer is None and x.formula.may_run_twice
    return _guessed(result, start.first) if is_check and may_guess else result


def _guessed(flag: Array, guess: Expr) -> Array:
    """A model's checks nearly always pass, so its gradient need not wait for a loop of checks."""
    stand_in = variable("guess", "bool")
    flag.formula.speculated_checks.append((stand_in, guess, flag.first))
    return full(flag.formula, flag.shape, stand_in)


def product(a: Array, b: Array) -> Array:
    """The product of two matrices, or of two stacks of them with equally many axes."""
    *batch, rows, inner = a.shape
    columns = b.shape[-1]
    shape = (*broadcast_shapes(tuple(batch), b.shape[:-2]), rows, inner, columns)
    # Beside one long axis, a row of a design matrix is worth unrolling though it is not short.
    is_thin = sum(n != 1 for n in shape) == 2
    unrolled = unrolled_axes(shape, COPIES if is_thin else SHORT)

    def operand(x: Array, place: int) -> Array:
        x = reshaped(x, (*x.shape[:place], 1, *x.shape[place:]))
        grown = {n for n, length in enumerate(shape) if x.shape[n] != length}
        return (
            derived([x], shape, x.dtype, x.at)
            if grown <= set(unrolled)
            else broadcast(x.reused(), shape)
        )

    wide = "float64" if a.dtype == "float32" and most(inner) > COPIES else a.dtype
    left, right = operand(a, len(a.shape)), operand(b, len(b.shape) - 2)
    terms = elementwise(lambda x, y: cast(x, wide) * cast(y, wide), wide, left, right)
    sums = reshaped(reduced(terms, Op.ADD, [len(shape) - 2], unrolled), (*shape[:-2], columns))
    return sums if wide == a.dtype else elementwise(lambda x: cast(x, a.dtype), a.dtype, sums)


def running(x: Array, op: Op, along: int) -> Array:
    """Running sums or products."""
    if most(x.shape[along]) > SHORT:
        return _running_by_steps(x, op, along)
    source = x if along in unrolled_axes(x.shape) else x.reused()

    def entry(index: Index) -> Expr | None:
        if (k := index[along].value) is None:
            return None
        before = (*index[:along], constant(k - 1), *index[along + 1 :])
        return apply(op, result.at(before), source.at(index)) if k else source.at(index)

    def write(window: BufferView) -> Phases:
        return [stores(window, result, unrolled=[along, *unrolled_axes(x.shape)])]

    result = Array(x.formula, x.shape, x.dtype, entry, write, sources=[source])
    return result


def _running_by_steps(x: Array, op: Op, along: int) -> Array:
    order = [along, *(n for n in range(len(x.shape)) if n != along)]
    loop = Loop(x.formula, x.shape[along])
    term = loop.row(transposed(x, order))
    before = loop.carry(full(x.formula, term.shape, identity(op, x.dtype)))
    loop.update(before, total := elementwise(lambda a, b: apply(op, a, b), x.dtype, before, term))
    return transposed(loop.collect(total, loop.count), [order.index(n) for n in range(len(order))])
