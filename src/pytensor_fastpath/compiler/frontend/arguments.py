"""A call's arguments in the tensor IR. Each length or stride that is relied on becomes a guard."""

from collections.abc import Sequence
from math import prod
from operator import mul
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.frontend import costs
from pytensor_fastpath.compiler.ir import integers
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir.expressions import cast, load
from pytensor_fastpath.compiler.ir.guards import Guards, Traced, as_length, fixed, hint, same
from pytensor_fastpath.compiler.ir.kernels import Argument
from pytensor_fastpath.compiler.ir.lengths import LONG
from pytensor_fastpath.compiler.ir.tensors import Value


def _traced_shape(formal: Argument, x: Any, declared: Sequence[Any], guards: Guards) -> list[Any]:
    """An argument's lengths. A long one stays out of the code, even if its type fixes it."""
    lengths = [Traced(n, now, guards, 0) for n, now in zip(formal.lengths, x.shape, strict=True)]
    for n, known in zip(lengths, declared, strict=True):
        if known is None and guards.range_of(n).least >= LONG and n >= LONG:
            n.least = LONG
    pairs = zip(lengths, declared, strict=True)
    return [as_length(n) if known is None else same(n, known) for n, known in pairs]


def traced_argument(number: int, formal: Argument, x: Any, type_: Any, guards: Guards) -> Value:
    shape = _traced_shape(formal, x, getattr(type_, "shape", ()), guards)
    steps = zip(formal.strides or (), x.strides, strict=True)
    strides: Any = [Traced(stride, actual // x.itemsize, guards) for stride, actual in steps]
    is_small = x.ndim <= integers.MOST_AXES and x.size <= integers.MOST_ENTRIES
    may_be_a_shape = is_small and x.dtype.kind in "iub"
    order: Any = None
    if may_be_a_shape:  # read it in place, as guards run before arguments are copied
        order = tuple(range(x.ndim))
    elif guards.is_special and x.size >= costs.LEAST_READ_IN_PLACE:
        order, strides = _in_place(shape, strides)
    value = Value(o.Input(number, order, tuple(strides) if order else ()), (), shape, x.dtype.name)
    if may_be_a_shape:
        offsets = (sum(map(mul, n, (s.expr for s in strides))) for n in np.ndindex(x.shape))
        places = (load(formal.buffer, offset) for offset in offsets)
        entries = [
            Traced(cast(at, "int64"), int(n), guards) for at, n in zip(places, x.flat, strict=True)
        ]
        value.entries = lambda: entries
    return value


def _in_place(shape: Sequence[Any], strides: Sequence[Traced]) -> tuple[Any, Sequence[Any]]:
    """The order of the axes in memory, and the strides unless the array is dense."""
    varying = [n for n, length in enumerate(shape) if length != 1]
    ordered = sorted(varying, key=lambda n: -abs(hint(strides[n])))
    order = tuple(ordered[varying.index(n)] if n in varying else n for n in range(len(shape)))
    dense = {n: prod(shape[k] for k in ordered[place + 1 :]) for place, n in enumerate(ordered)}
    if all(hint(strides[n]) == hint(dense[n]) for n in varying):
        for n in varying:
            same(strides[n], dense[n])
        return order, ()
    effective = [s if n in varying else 0 for n, s in enumerate(strides)]
    return order, [fixed(s) if abs(s) <= integers.MOST_ENTRIES else s for s in effective]
