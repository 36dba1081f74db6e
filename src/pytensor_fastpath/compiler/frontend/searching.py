"""Operations that find places in an array, or repeat its entries."""

from math import prod
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor.extra_ops import Repeat, SearchsortedOp
from pytensor.tensor.math import Argmax

from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.frontend.dispatch import translates
from pytensor_fastpath.compiler.frontend.indices import index_within
from pytensor_fastpath.compiler.frontend.stacks import call_on_stacks, numpy_routine
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.elementwise import associative
from pytensor_fastpath.compiler.ir.guards import require_at_most, require_supported, same
from pytensor_fastpath.compiler.ir.tensors import Value, elementwise
from pytensor_fastpath.compiler.library.searching import argmax_rows, search_sorted
from pytensor_fastpath.compiler.runtime.programs import specialise


def _is_all_in_c_order(x: Value) -> bool:
    """Whether no array that `x` is computed from is transposed, or lies so in memory."""
    values = v.postorder([x])
    orders = [y.op.order or () for y in values if isinstance(y.op, o.Input | o.Transpose)]
    are_sorted = all(list(order) == sorted(order) for order in orders)
    return are_sorted and all(y.data is None or y.data.flags.c_contiguous for y in values)


@translates(Argmax)
def _argmax(node: Apply, op: Any, x: Value) -> Value:
    """The first NaN, or else the first of the largest entries."""
    axes = [n for n in range(x.ndim) if op.axis is None or n in op.axis]
    require_at_most(1, count := prod(x.shape[n] for n in axes))
    kept = [n for n in range(x.ndim) if n not in axes]
    shape = [x.shape[n] for n in kept]
    # Down the columns, NumPy's routine would first need a transposed copy.
    is_by_columns = x.ndim - 1 in kept and x.shape[-1] > 1 and _is_all_in_c_order(x)
    if count > costs.LONGEST_ARGMAX and not is_by_columns:
        source = specialise(argmax_rows, routine=numpy_routine("argmax", x.dtype))
        rows = v.reshape(v.transpose(x, kept + axes), (*shape, count))
        return call_on_stacks(source, 1, [rows], ((), "int64"))[0]
    largest = v.reduce(associative("maximum", x.dtype).value, x, axes)
    is_best = elementwise("or", v.compare("eq", x, largest), v.compare("neq", x, x))
    places = v.reshape(v.arange(count), [n if k in axes else 1 for k, n in enumerate(x.shape)])
    first = v.reduce("minimum", v.select(is_best, places, v.constant(count)), axes)
    return v.reshape(first, shape)


@translates(SearchsortedOp)
def _search_sorted(node: Apply, op: Any, table: Value, keys: Value, *sorter: Value) -> Value:
    if sorter:
        same(sorter[0].size, table.size)
        order = index_within(sorter[0], max(table.size, 1), "raise", "Sorter index out of range.")
        table = v.gather(table, [order])
    require_supported("uint64" not in (table.dtype, keys.dtype), "it searches among uint64")
    if v.is_empty(table) or v.is_empty(keys):
        return v.zeros(keys.shape, "int64")
    source = specialise(search_sorted, is_left=op.side == "left")
    [places] = v.call(source, [table, v.reshape(keys, [keys.size])], [((keys.size,), "int64")])
    return v.reshape(places, keys.shape)


@translates(Repeat)
def _repeat(node: Apply, op: Any, x: Value, repeats: Value) -> Value:
    """One count for all entries never comes here: stock spells that as a broadcast."""
    require_supported(repeats.data is not None, "a size or a bound is unknown")
    require_at_most(0, repeats.data.min(initial=0))
    places = np.repeat(np.arange(same(x.shape[op.axis], repeats.size)), repeats.data)
    order = [op.axis, *(n for n in range(x.ndim) if n != op.axis)]
    return v.transpose(v.gather(v.transpose(x, order), [v.constant(places)]), v.inverse(order))
