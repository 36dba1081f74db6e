"""Splits a log-density into arrays of terms, so that an entry can be judged by its own terms."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.basic import Alloc, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All, Sum

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of
from pytensor_fastpath.integrations.sweeps.dependence import (
    GATHERS,
    SAME_ELEMENTS,
    Dependence,
    is_product,
)
from pytensor_fastpath.integrations.sweeps.known import Unknown


def _is_check(op: Any) -> bool:
    """Whether it is PyMC's check of parameters, which makes a whole array -inf if one is bad."""
    return bool(getattr(op, "can_be_replaced_by_ninf", False))


def _rebuilt(outputs: Sequence[Variable], change: Callable[[Apply], Any]) -> list[Variable]:
    """`change` sees each node on its new inputs, and may return another result for it."""
    new: dict[Variable, Variable] = {}
    for old in toposort(outputs):
        inputs = [new.get(x, x) for x in old.inputs]
        node = old if inputs == old.inputs else old.clone_with_new_inputs(inputs, strict=False)
        result = change(node)
        new.update(zip(old.outputs, node.outputs if result is None else [result], strict=True))
    return [new.get(x, x) for x in outputs]


def checks_resolved(outputs: Sequence[Variable], check_bounds: bool) -> list[Variable]:
    """The graph with PyMC's checks as `pymc.compile` reads them: as -inf, or not at all."""

    def resolve(node: Apply) -> Variable | None:
        if not _is_check(node.op):
            return None
        x, *conditions = node.inputs
        return pt.where(pt.all(conditions), x, -np.inf).astype(x.dtype) if check_bounds else x

    return _rebuilt(outputs, resolve)


def _conditions(xs: Sequence[Variable], dependence: Dependence) -> Iterator[Variable]:
    """The affected arrays that must be true throughout for all of `xs` to be."""
    for x in filter(dependence.reaches, xs):
        if isinstance(op_of(x), MakeVector) and x.dtype == "bool":
            yield from _conditions(x.owner.inputs, dependence)
        elif isinstance(op_of(x), (All, DimShuffle, *SAME_ELEMENTS)):
            yield from _conditions(x.owner.inputs[:1], dependence)
        else:
            yield pt.as_tensor(x).astype("bool")


def split(x: Variable, dependence: Dependence) -> list[Variable]:
    """Arrays whose total changes with the entries as that of `x` does, or else is not finite."""
    if not dependence.reaches(x):
        return []
    try:
        return _split_node(x, dependence)
    except Unknown:
        return [x.astype("float64")]


def _split_node(x: Variable, dependence: Dependence) -> list[Variable]:
    if x.owner is None or x.dtype not in ("float64", "float32", "int64"):  # small integers wrap
        raise Unknown
    op, scalar_op, inputs = x.owner.op, scalar_op_of(x), x.owner.inputs
    size = dependence.known.size

    def parts(operands: Sequence[Variable]) -> list[Variable]:
        return [term for y in operands for term in split(pt.as_tensor(y), dependence)]

    if _is_check(op):
        barriers = (pt.where(y, 0.0, -np.inf) for y in _conditions(inputs[1:], dependence))
        return [*parts(inputs[:1]), *(y.astype("float64") for y in barriers)]
    is_exact = inputs and np.can_cast(inputs[0].dtype, x.dtype)
    if isinstance(op, (Sum, DimShuffle, *SAME_ELEMENTS)) and is_exact:
        return parts(inputs[:1])
    is_copy = isinstance(op, Alloc) or isinstance(scalar_op, ps.Identity | ps.Cast)
    if is_copy and is_exact and size(inputs[0]) == size(x):
        return parts(inputs[:1])
    is_sum = isinstance(scalar_op, ps.Add) and all(size(y) == size(x) for y in inputs)
    if is_sum and (size(x) == 1 or any(_is_check(op_of(y)) for y in inputs)):
        return parts(inputs)
    if size(x) != 1:
        raise Unknown
    if isinstance(scalar_op, ps.Sub | ps.Neg):
        return [*parts(inputs[:-1]), *(-term for term in parts(inputs[-1:]))]
    affected = list(filter(dependence.reaches, inputs))
    is_scaled = isinstance(scalar_op, ps.TrueDiv) and not dependence.reaches(inputs[1])
    if is_scaled or (isinstance(scalar_op, ps.Mul) and len(affected) == 1):
        return [
            op(*(term if y in affected else y.reshape(()) for y in inputs))
            for term in parts(affected)
        ]
    if is_product(x.owner):
        return [inputs[0].astype("float64") * inputs[1].T]
    raise Unknown


class Assuming(NamedTuple):
    """Terms in which no entry can spoil another's. They are right where the assumptions hold."""

    terms: list[Variable]
    assumptions: list[Variable]
    is_sure: list[bool]  # for each term, whether it is at least right when it is not finite


def assuming(terms: Sequence[Variable], dependence: Dependence, may_stray: bool) -> Assuming:
    """Assumes that checks pass and, if proposals may leave the support, that indices are valid."""
    assumptions: list[Variable] = []

    def is_affected_check(node: Apply | None) -> bool:
        return bool(node and _is_check(node.op) and any(map(dependence.reaches, node.inputs[1:])))

    def assume(node: Apply) -> Variable | None:
        if is_affected_check(node):
            assumptions.extend(_conditions(node.inputs[1:], dependence))
            return node.inputs[0]
        if not (may_stray and isinstance(node.op, GATHERS)):
            return None
        table, indices = node.inputs[0], compat.indices_of(node)
        axes = [
            n for n, x in enumerate(indices) if isinstance(x, Variable) and dependence.reaches(x)
        ]
        if not axes or any(getattr(x, "dtype", None) == "bool" for x in indices):
            return None
        for axis in axes:
            index, length = pt.as_tensor(indices[axis]), table.shape[axis]
            assumptions.append((index >= -length) & (index < length))
            indices[axis] = pt.where(assumptions[-1], index, 0)
        return table[tuple(indices)]

    is_sure = [not any(is_affected_check(x.owner) for x in ancestors([term])) for term in terms]
    return Assuming(_rebuilt(terms, assume), assumptions, is_sure)
