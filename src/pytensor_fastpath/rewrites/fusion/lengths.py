"""Prepares for fusion the Ops whose lengths depend on values, such as masks and `unique`."""

from collections.abc import Iterator
from functools import partial
from math import prod

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import ARange, Nonzero
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import Repeat, Unique

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.frontend.scalars import is_maths_function
from pytensor_fastpath.compiler.frontend.translation import dtype_of
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.masks import (
    READS,
    WRITES,
    IndexMask,
    as_choice,
    formula_of,
    is_open_mask,
)
from pytensor_fastpath.graphs.patterns import scalar_op_of, scalar_value, shape_of
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired
from pytensor_fastpath.rewrites.framework.rule import Context, Stage, graph_rule
from pytensor_fastpath.rewrites.fusion import costs
from pytensor_fastpath.rewrites.fusion.places import RepeatedEntries, TruePlaces
from pytensor_fastpath.rewrites.fusion.regions import size

_mask_fits = CheckAndRaise(IndexError, "boolean index did not match indexed array")
_range_ends = CheckAndRaise(ValueError, "arange needs finite bounds, and a step that is not zero")


def _if_known_to_fit(context: Context, x: Variable, mask: IndexMask) -> Variable | None:
    shapes = getattr(context.fgraph, "shape_feature", None)
    for n, length in enumerate(mask.flags.type.shape):
        is_declared = length is not None and length == x.type.shape[mask.axis + n]
        if not (is_declared or (shapes and shapes.same_shape(x, mask.flags, mask.axis + n, n))):
            return None
    return x


def _choice(node: Apply, context: Context) -> list[Variable] | None:
    """A choice computes the hidden entries too, which shows only in a large array."""
    if (new := as_choice(node, partial(_if_known_to_fit, context))) is None:
        return None
    if isinstance(node.op, CAReduce):
        return [new] if size(new.owner.inputs[0]) < costs.LARGE else None
    is_dear = any(is_maths_function(scalar_op_of(x)) for x in formula_of(node.inputs[1]))
    return None if is_dear and size(new) >= costs.LARGE else [new]


def _places(x: Variable) -> list[Variable]:
    places = TruePlaces()(x if x.dtype == "bool" else pt.neq(x, 0))
    return [places] if x.ndim == 1 else list(pt.unravel_index(places, pt.maximum(x.shape, 1)))


def _by_places(node: Apply) -> list[Variable] | None:
    """x[mask] -> x.ravel()[flatnonzero(mask)], with NumPy's check of the mask's shape"""
    x, entries = node.inputs[0], compat.indices_of(node)
    is_plain = all(isinstance(entry, slice | pt.TensorVariable) for entry in entries)
    if not is_plain or not any(map(is_open_mask, entries)):
        return None
    indices: list[Variable | slice] = []
    for axis, entry in enumerate(entries):
        if isinstance(entry, slice) or entry.dtype != "bool":
            indices.append(entry)
            continue
        if not entry.ndim:
            return None
        fits = (pt.eq(entry.shape[n], x.shape[axis + n]) for n in range(entry.ndim))
        indices.append(TruePlaces()(_mask_fits(entry, *fits)))
        if entry.ndim > 1:
            lengths = shape_of(x)
            lengths[axis : axis + entry.ndim] = [prod(lengths[axis : axis + entry.ndim])]
            x = x.reshape(lengths)
    if isinstance(node.op, READS):
        return [x[tuple(indices)]]
    # Values of length 1 always broadcast under a mask, but not under a lone vector of indices.
    part = x[None][:, indices[0]] if len(indices) == 1 else x[tuple(indices)]
    new = pt.inc_subtensor(part, node.inputs[1], set_instead_of_inc=node.op.set_instead_of_inc)
    return [new.reshape(shape_of(node.inputs[0]))]


def _at_once(node: Apply, context: Context) -> list[Variable] | None:
    """Where nothing else needs a mask's places, one pass packs the entries of a given vector."""
    x, [mask, *others] = node.inputs[0], compat.indices_of(node)
    is_lone = not others and is_open_mask(mask) and len(context.fgraph.clients[mask]) == 1
    return [TruePlaces()(mask, x)] if is_lone and x.ndim == 1 and x.owner is None else None


def _unique(op: Unique, x: Variable) -> list[Variable]:
    """As in NumPy, all NaN count as one value."""
    order = pt.argsort(x, kind="stable" if op.return_index else None)
    ordered = x[order] if op.return_index or op.return_inverse else pt.sort(x)
    is_new = pt.neq(ordered[1:], ordered[:-1]) & pt.eq(ordered[:-1], ordered[:-1])
    is_first = pt.concatenate([pt.ones_like(ordered[:1], "bool"), is_new])
    [firsts] = _places(is_first)
    results = [ordered[firsts]]
    if op.return_index:
        results.append(order[firsts])
    if op.return_inverse:
        results.append(pt.zeros_like(order)[order].set(is_first.astype("int64").cumsum() - 1))
    if op.return_counts:
        results.append(pt.concatenate([firsts, x.shape])[1:] - firsts)
    return results


def _repeated(op: Repeat, x: Variable, counts: Variable) -> list[Variable]:
    if x.ndim == 1:
        return [RepeatedEntries()(x, counts)]
    return [compat.take(x, RepeatedEntries()(pt.arange(x.shape[op.axis]), counts), op.axis)]


def _has_fractions(node: Apply) -> bool:
    bounds = (scalar_value(x) for x in node.inputs if x.dtype in FLOATS)
    return node.op.dtype in FLOATS and any(x is None or x % 1 for x in bounds)


def _float_range(dtype: str, *bounds: Variable) -> list[Variable]:
    """The count and the step are rounded as in NumPy."""
    start, stop, step = (x.astype("float64") for x in bounds)
    count = pt.ceil((stop - start) / step)
    count = _range_ends(count, abs(count) < 2.0**62).astype("int64")
    first, second = start.astype(dtype), (start + step).astype(dtype)
    return [first + pt.arange(count).astype(dtype) * (second - first)]


def _translatable(node: Apply) -> list[Variable] | None:
    op, x = node.op, node.inputs[0]
    if isinstance(op, ARange):
        return _float_range(op.dtype, *node.inputs) if _has_fractions(node) else None
    if isinstance(op, Nonzero):
        return _places(x)
    if isinstance(op, Unique):
        return _unique(op, x.ravel()) if op.axis is None or x.ndim == 1 else None
    if isinstance(op, Repeat):
        return None if isinstance(node.inputs[1], Constant) else _repeated(op, *node.inputs)
    return _by_places(node)


@graph_rule("fusion", Stage.FUSION)
def lengths_from_values(context: Context) -> Iterator[tuple[Variable, Fired | Declined]]:
    """x[m].set(f(y[m])) -> where(m, f(y), x); other masks, unique and repeat -> a native nonzero"""
    if not context.is_native or not context.runs("fuse_loops"):
        return
    steps = (
        ((CAReduce, *WRITES), partial(_choice, context=context)),
        (READS, partial(_at_once, context=context)),
        ((ARange, Nonzero, Unique, Repeat, *READS, *WRITES), _translatable),
    )
    for op_types, rewritten in steps:
        if not any(map(_has_open_length, context.fgraph.apply_nodes)):
            return
        for node in context.fgraph.toposort():
            is_candidate = isinstance(node.op, op_types) and node in context.fgraph.apply_nodes
            if is_candidate and dtype_of(node.inputs[0]) and (new := rewritten(node)):
                yield node.outputs[0], Fired(new, replaces=node.outputs)


def _has_open_length(node: Apply) -> bool:
    is_masked = isinstance(node.op, READS + WRITES) and any(map(is_open_mask, node.inputs[1:]))
    return is_masked or isinstance(node.op, ARange | Nonzero | Unique | Repeat)
