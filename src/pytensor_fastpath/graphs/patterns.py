"""Small questions about graphs that the rules of every family ask."""

from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import Output
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.exceptions import NotScalarConstantError
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.shape import Shape, Shape_i

from pytensor_fastpath.graphs.walks import Walk, holds_for_all

REVERSED = slice(None, None, -1)
_USUAL_TAGS = {"fast_run", "fast_compile", "py_only", "numba", "jax", "fastpath_forced"}


def op_of(x: Variable) -> Any:
    return x.owner.op if x.owner is not None else None


def core_op_of(x: Variable) -> Any:
    """The Op, or the one that a `Blockwise` applies."""
    return getattr(op := op_of(x), "core_op", op)


def wrapped_function(op: Any) -> Any:
    """The user's function, if `wrap_py` has made the Op of one."""
    return getattr(op, "_FromFunctionOp__fn", None)


def op_name(op: Any) -> str:
    """The name by which a message to the user calls the Op."""
    if function := wrapped_function(op := getattr(op, "core_op", op)):
        return getattr(function, "__name__", type(function).__name__)
    return "the output" if isinstance(op, Output) else type(getattr(op, "scalar_op", op)).__name__


def is_ours(op: Any) -> bool:
    return type(getattr(op, "core_op", op)).__module__.startswith("pytensor_fastpath.")


def is_from_pytensor(op: Any) -> bool:
    """Whether PyTensor defines the Op's class. A subclass of it may mean something else."""
    return type(op).__module__.startswith("pytensor.")


def is_generator(x: Variable) -> bool:
    return isinstance(x.type, RandomGeneratorType)


def declared_shape(x: Variable) -> tuple[int | None, ...]:
    """The shape in the variable's type, or () if it is no array."""
    return getattr(x.type, "shape", ())


def scalar_op_of(x: Variable) -> Any:
    """The scalar Op, if `x` is the result of an elementwise one."""
    op = op_of(x)
    return op.scalar_op if isinstance(op, Elemwise) else None


def scalar_value(x: Variable | int | None) -> Any:
    """The number that a constant of one element holds, or None."""
    if not isinstance(x, Variable):
        return x
    if any(length != 1 for length in declared_shape(x)):
        return None
    try:
        return np.asarray(pt.get_underlying_scalar_constant_value(x)).item()
    except NotScalarConstantError:
        return None


def operands_of(x: Variable, op_types: Any) -> list[Variable]:
    """The leaves of a tree of elementwise Ops of these scalar types, each variable once."""
    variables = walk(
        [x],
        lambda y: y.owner.inputs[::-1] if isinstance(scalar_op_of(y), op_types) else None,
        bfs=False,
    )
    return [y for y in variables if not isinstance(scalar_op_of(y), op_types)]


def uncast(x: Variable) -> Variable:
    """`x` before any casts. A cast keeps zeros and ones, but may change other values."""
    while isinstance(scalar_op_of(x), ps.Cast):
        x = x.owner.inputs[0]
    return x


def is_zeros(x: Variable) -> bool:
    while (is_fill := isinstance(scalar_op_of(x), ps.Second)) or isinstance(op_of(x), Alloc):
        x = x.owner.inputs[is_fill]
    return not x.data.any() if isinstance(x, Constant) else scalar_value(x) == 0


def folds(x: Variable) -> Walk[bool]:
    """Whether constant folding will find the value of `x`."""
    if x.owner is None or getattr(x.owner.op, "hides_constants", False):
        return isinstance(x, Constant)
    if isinstance(x.owner.op, Shape | Shape_i):
        return None not in x.owner.inputs[0].type.shape
    return (yield from holds_for_all(x.owner.inputs))


def is_whole(index: Any) -> bool:
    """Whether an index is `:`."""
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def static_slice(index: Any) -> slice | None:
    """An index as a slice of plain numbers, if it is a slice with constant bounds."""
    if not isinstance(index, slice):
        return None
    bounds = (index.start, index.stop, index.step)
    if any(bound is not None and scalar_value(bound) is None for bound in bounds):
        return None
    return slice(*map(scalar_value, bounds))


def varying_axes(x: Variable) -> tuple[int, ...]:
    """The axes along which `x` does not broadcast."""
    return tuple(axis for axis, length in enumerate(x.type.shape) if length != 1)


def unshuffled(x: Variable) -> tuple[Variable, tuple[int, ...]]:
    """`x` before any transposes and new axes, and where each of its varying axes went."""
    axes = varying_axes(x)
    source_axes = axes
    while isinstance(op := op_of(x), DimShuffle):
        x, source_axes = x.owner.inputs[0], tuple(op.new_order[a] for a in source_axes)
    return x, tuple(axis for _, axis in sorted(zip(source_axes, axes, strict=True)))


def squeezed(x: Variable) -> Variable:
    """`x` without the axes along which it broadcasts."""
    if len(axes := varying_axes(x)) == x.ndim:
        return x
    if isinstance(x, Constant):
        return pt.constant(x.data.squeeze())
    source, places = unshuffled(x)
    if source.ndim == len(axes) and places == axes:
        return source
    return x.dimshuffle(axes)


def along(vector: Variable, axis: int, ndim: int) -> Variable:
    """A vector or scalar, made to broadcast along every axis but one."""
    if vector.ndim == 0 or ndim == 1:
        return vector
    return vector.dimshuffle([0 if d == axis else "x" for d in range(ndim)])


def shape_of(x: Variable) -> list[Any]:
    """The lengths of the axes, as plain numbers where they are known."""
    return [x.shape[axis] if n is None else n for axis, n in enumerate(x.type.shape)]


def static_bytes(x: Variable) -> int | None:
    if None in x.type.shape:
        return None
    return prod(x.type.shape) * np.dtype(x.dtype).itemsize


def has_own_rewrites(mode: Any) -> bool:
    """Whether the mode of an inner graph asks for something that inlining the graph would lose."""
    if not isinstance(mode, Mode):
        return False
    query = mode.provided_optimizer
    if type(mode) is not Mode or not isinstance(query, RewriteDatabaseQuery):
        return True
    opts_out = any(tag.startswith("fastpath") for tag in query.exclude)
    return opts_out or bool(query.extra_rewrites) or not set(query.include) <= _USUAL_TAGS


def substitute(outputs: list[Variable], replacements: dict[Variable, Variable]) -> list[Variable]:
    """A copy of the graph with variables replaced, even if one is an ancestor of another."""
    new = dict(replacements)
    for node in toposort(outputs, blockers=list(replacements)):
        if any(x in new for x in node.inputs):
            copy = node.clone_with_new_inputs([new.get(x, x) for x in node.inputs], strict=False)
            pairs = zip(node.outputs, copy.outputs, strict=True)
            new.update((old, x) for old, x in pairs if old not in replacements)
    return [new.get(x, x) for x in outputs]
