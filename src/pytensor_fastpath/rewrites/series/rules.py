"""The Cholesky factor of a Matérn covariance on one input becomes a Kalman filter."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors, applys_between
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.random.basic import MvNormalRV, NormalRV
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type_other import NoneTypeT

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import (
    core_op_of,
    is_whole,
    op_of,
    scalar_value,
    shape_of,
    static_bytes,
    substitute,
    unshuffled,
    varying_axes,
)
from pytensor_fastpath.rewrites.framework import gpu
from pytensor_fastpath.rewrites.framework.remarks import Declined, Fired, Outcome
from pytensor_fastpath.rewrites.framework.rule import Backend, Context, Stage, rule
from pytensor_fastpath.rewrites.framework.values import is_known, value_of
from pytensor_fastpath.rewrites.series import costs
from pytensor_fastpath.rewrites.series.covariances import Series, as_series
from pytensor_fastpath.rewrites.series.formulas import NotASeries
from pytensor_fastpath.rewrites.series.guard import FilterOrDense, lacks_digits
from pytensor_fastpath.rewrites.series.ops import (
    SeriesCovariance,
    SeriesFactor,
    SeriesPullback,
    count_states,
)
from pytensor_fastpath.rewrites.series.uses import (
    FactorUse,
    readers,
    suits_any_order,
    uses_of,
    views,
)

_DENSE = "a covariance on one input is factorised in cubic time, as {}".format
_KERNELS = "Matern52, Matern32, Matern12, Exponential and their sums take linear time"
_UNSORTED = "its factor depends on the order of the times, which are not known to be sorted"
_SORT = "sort the times"


class _KeptDense(dict[Apply, Declined | None]):
    """The nodes that stand in for a placeholder, which must not be matched again, and why."""


def _series(matrix: Variable, context: Context) -> Series | Declined | None:
    shape = matrix.type.shape
    if varying_axes(matrix) != (matrix.ndim - 2, matrix.ndim - 1) or matrix.dtype != "float64":
        return None
    if (n := shape[-1]) is not None and n < 2 * costs.POINTS_PER_STATE:
        return None
    if n is not None and n < costs.MIN_CONSTANT_POINTS and context.will_fold(matrix):
        return None
    try:
        series = as_series(matrix, context)
    except NotASeries as miss:
        return Declined(_DENSE(miss), _KERNELS, [matrix]) if miss.args else None
    if (states := count_states(series.layout)) > costs.MAX_STATES:
        reason = _DENSE(f"its filter would have more than {costs.MAX_STATES} states")
        return Declined(reason, "add up fewer kernels", [matrix])
    if n is None and context.walked(is_known, times := _at_present(series.times)):
        n = len(value_of(times))
    return series if n is None or n >= max(states, 2) * costs.POINTS_PER_STATE else None


def _is_monotone(times: Variable) -> Variable:
    gaps = times[1:] - times[:-1]
    return (gaps >= 0).all() | (gaps <= 0).all()


def _is_sorted(times: Variable, context: Context) -> bool | None:
    """None if the times may change."""
    return bool(value_of(_is_monotone(times))) if context.walked(is_known, times) else None


def _at_present(times: Variable) -> Variable:
    """The times with the present values of their data, which may guide a choice of cost alone."""
    data = (x for x in ancestors([times]) if isinstance(x, SharedVariable))
    return substitute([times], {x: x.type.make_constant(x.get_value()) for x in data})[0]


def _typed(new: Variable, old: Variable) -> Variable:
    return pt.specify_shape(new, old.type.shape)


def _shape_reads(matrix: Variable, times: Variable, context: Context) -> dict[Variable, Variable]:
    """Replaces what reads a matrix for its shape alone, as PyMC does to broadcast a mean."""
    [n], found = shape_of(times), {}
    for view in views(unshuffled(matrix)[0], -1, context):
        lengths = [pt.as_tensor(1 if size == 1 else n, dtype="int64") for size in view.type.shape]
        for node in context.clients(view):
            if isinstance(node.op, Shape):
                found[node.outputs[0]] = pt.stack(lengths)
            elif isinstance(node.op, Shape_i):
                found[node.outputs[0]] = lengths[node.op.i]
            elif isinstance(node.op, Subtensor) and _only_broadcasts(node, context):
                found[node.outputs[0]] = pt.zeros([n], "float64")
    return found


def _only_broadcasts(node: Apply, context: Context) -> bool:
    """Whether the node takes the last column of a matrix, and nothing reads its values."""
    [column], (rows, *rest) = node.outputs, compat.indices_of(node)
    is_column = column.ndim == 1 and is_whole(rows) and list(map(scalar_value, rest)) == [-1]
    return is_column and all(
        isinstance(getattr(reader.op, "scalar_op", None), ps.Second) and position == 0
        for reader, position, _ in readers(views(column, -1, context), context)
    )


def _fired(new: dict[Variable, Variable], context: Context) -> Fired:
    # Later variables go first, so that replacing an earlier one also updates their new graphs.
    nodes = context.fgraph.toposort()[::-1]
    old = [x for node in nodes for x in node.outputs if x in new]
    return Fired([new[x] for x in old], replaces=old)


@rule("series", tracks=[MvNormalRV, OpFromGraph], stages=[Stage.MODEL])
def hold_covariance(node: Apply, context: Context) -> Outcome:
    """MvNormal(mean, K) -> the same with K as one node, of which PyMC can fold no part"""
    if getattr(node.op, "name", None) not in ("multivariate_normal", "multivariate_studentt"):
        return None
    matrix = unshuffled(node.inputs[-1])[0]
    if matrix.ndim != 2 or isinstance(op_of(matrix), SeriesCovariance):
        return None
    if not isinstance(series := _series(matrix, context), Series):
        return None
    held = SeriesCovariance(series.layout)(series.times, series.noise, *series.numbers)
    return _fired({matrix: _typed(held, matrix)}, context)


@rule("series", tracks=[MvNormalRV], stages=[Stage.BEFORE_SCANS])
def series_draws(node: Apply, context: Context) -> Outcome:
    """MvNormal(mean, K) -> mean + normal() @ cholesky(K).T, with no check that reads all of K"""
    generator, size, mean, cov = node.inputs
    if type(node.op) is not MvNormalRV or node.op.inplace or node.op.method != "cholesky":
        return None
    if context.backend is Backend.JAX or not isinstance(series := _series(cov, context), Series):
        return None
    inputs = series.times, series.noise, *series.numbers
    batch = shape_of(mean)[:-1] if isinstance(size.type, NoneTypeT) else list(size)
    shape = (*batch, *shape_of(series.times))
    next_generator, noise = NormalRV(dtype="float64").make_node(generator, shape, 0.0, 1.0).outputs
    deviation = noise @ pt.linalg.cholesky(SeriesCovariance(series.layout)(*inputs)).T
    if not (context.backend is Backend.NUMBA and compat.NUMBA_DRAWS_NAN):
        is_factored = pt.isnan(sum(x.sum() for x in inputs)) | ~pt.isnan(deviation).any()
        check = CheckAndRaise(np.linalg.LinAlgError, "Matrix is not positive definite")
        deviation = check(deviation, is_factored)
    drawn = _typed((mean + deviation).astype(node.outputs[1].dtype), node.outputs[1])
    new = dict(zip(node.outputs, (next_generator, drawn), strict=True))
    return _fired(new | _shape_reads(cov, series.times, context), context)


@rule(
    "series",
    tracks=[Blockwise, compat.Cholesky],
    stages=[Stage.MODEL, Stage.BEFORE_SCANS],
    suits_gpu=True,
)
def series_factor(node: Apply, context: Context) -> Outcome:
    """L = cholesky(K): its diagonal, L @ x and solve(L, x) -> placeholders that need no L"""
    [factor, *_], matrix = node.outputs, node.inputs[0]
    if not isinstance(core_op_of(factor), compat.Cholesky):
        return None
    if node in (kept := context.state(_KeptDense)):
        return kept[node]
    if not isinstance(series := _series(matrix, context), Series):
        return series
    try:
        uses = uses_of(factor, context)
    except NotASeries as miss:
        remedy = "read only its diagonal, its products and its lower solves"
        return Declined(_DENSE(miss), remedy, [matrix])
    is_sorted = _is_sorted(series.times, context)
    sorts = not is_sorted and suits_any_order(uses, context)
    if is_sorted is False and not sorts:
        return Declined(_DENSE(_UNSORTED), _SORT, [matrix])
    order = pt.argsort(series.times, stable=True) if sorts else slice(None)
    inputs = [series.times[order], series.noise[order], *series.numbers]

    def applied(x: Variable, solves: bool) -> list[Variable]:
        op = SeriesFactor(series.layout, solves, is_sorted=bool(is_sorted or sorts))
        x = pt.specify_shape(x.astype("float64"), [*shape_of(series.times), *[None] * (x.ndim - 1)])
        diagonal, result = op(*inputs, x[order])
        return [diagonal, result[pt.argsort(order)] if sorts and not solves else result]

    new, diagonal = {}, None
    for use in uses:
        if use.operand is not None:
            found, new[use.result] = _along_columns(applied, use)
            if diagonal is None and found.owner.inputs[-1].ndim == 1:
                diagonal = None if factor in ancestors([use.operand]) else found
    if diagonal is None:
        diagonal = applied(pt.zeros_like(series.times), solves=True)[0]
    for use in uses:
        if use.operand is None:
            new[use.result] = _typed(pt.atleast_Nd(diagonal, n=use.result.ndim), use.result)
    for x in (factor, matrix):
        new |= _shape_reads(x, series.times, context)
    return _fired(new, context) if new else None


def _along_columns(applied: Callable[..., Any], use: FactorUse) -> tuple[Variable, Variable]:
    """Applies the factor to an operand of any shape, as a vector or as the columns of a matrix."""
    operand = pt.moveaxis(use.operand, use.axis, 0)
    batch = [axis for axis in varying_axes(operand) if axis]
    columns = operand.dimshuffle([0, *batch])
    diagonal, result = applied(columns.flatten(2) if len(batch) > 1 else columns, use.solves)
    result = result.reshape(shape_of(columns)) if len(batch) > 1 else result
    places = {axis: k for k, axis in enumerate([0, *batch])}
    result = result.dimshuffle([places.get(axis, "x") for axis in range(operand.ndim)])
    return diagonal, _typed(pt.moveaxis(result, 0, use.axis), use.result)


@rule("series", tracks=[SeriesFactor, SeriesPullback], stages=[Stage.BEFORE_SCANS], suits_gpu=True)
def kalman_filter(node: Apply, context: Context) -> Outcome:
    """A placeholder for the factor -> the filter, or the dense factor where that will not do"""
    op, inputs = _undifferentiated(node)
    if not isinstance(op, SeriesFactor):
        return None
    times = inputs[0]
    is_sorted = op.is_sorted or _is_sorted(times, context)
    can_check = context.backend is not Backend.JAX and context.runs("fuse_loops")
    if is_guessed := is_sorted is None and can_check:
        is_sorted = _is_sorted(_at_present(times), context)
    is_inexact = None if context.is_on_gpu else lacks_digits(op, inputs)
    if is_inexact is not None and context.walked(is_known, is_inexact):
        # The dense factor of a constant covariance is computed once, so this is settled here.
        is_inexact = True if value_of(is_inexact) else None
    if not is_sorted or is_inexact is True or not _suits_filter(node, context):
        outputs = list(map(_typed, node.op.decompose(*node.inputs), node.outputs))
        miss = Declined(_DENSE(_UNSORTED), _SORT, [times])
        added = applys_between(node.inputs, outputs)
        reason = None if is_sorted or op is not node.op else miss
        context.state(_KeptDense).update(dict.fromkeys(added, reason))
        return Fired(outputs)
    read = tuple(k for k, x in enumerate(node.outputs) if context.clients(x))
    outputs, old = node.op.expand(node.inputs, is_dense=False), [node.outputs[k] for k in read]
    outputs = [_typed(outputs[k], node.outputs[k]) for k in read]
    doubts = [~_is_monotone(times)] if is_guessed else []
    if doubts := doubts + ([] if is_inexact is None else [is_inexact]):
        guard = FilterOrDense(node.op, read)
        outputs = guard.make_node(reduce(or_, doubts), *node.inputs, *outputs).outputs
    if op is not node.op:
        return Fired(outputs, replaces=old)
    states, size = count_states(op.layout), static_bytes(times)
    message = f"a covariance on one input is factorised by a Kalman filter of {states} states"
    return Fired(outputs, message, [times], size and size * size // 8, size and size * states, old)


def _undifferentiated(node: Apply) -> tuple[Op, list[Variable]]:
    """The Op that the node runs or differentiates, and that Op's inputs."""
    op, inputs = node.op, node.inputs
    while isinstance(op, SeriesPullback):
        op, inputs = op.op, inputs[: -len(op.read)]
    return op, inputs


def _has_too_many_series_for_jax(node: Apply, context: Context) -> bool:
    *covariance, operand = _undifferentiated(node)[1]
    points, series = covariance[0].type.shape[0], operand.type.shape[1] if operand.ndim > 1 else 1
    if points is None or series is None or series < costs.JAX_MANY_SERIES:
        return False
    if all(map(context.will_fold, covariance)):
        return points <= costs.MAX_FOLDED
    return points <= min(costs.JAX_MAX_POINTS, costs.JAX_POINTS_PER_SERIES * series)


def _suits_filter(node: Apply, context: Context) -> bool:
    if isinstance(node.op, SeriesPullback) and context.clients(node.outputs[0]):
        return False  # at equal times, the filter has only a one-sided derivative by the times
    is_short = (n := node.inputs[0].type.shape[0]) is not None and n <= costs.MAX_FOLDED
    if is_short and all(context.walked(is_known, x) for x in node.inputs):
        return False
    if context.is_on_gpu:  # where each step is a launch
        dense = node.op.decompose(*(x.type() for x in node.inputs))
        return not gpu.has_room_for(FunctionGraph(outputs=dense, clone=False))
    if context.backend is Backend.JAX:
        return not _has_too_many_series_for_jax(node, context)
    return context.backend is not Backend.PYTHON


RULES = [hold_covariance, series_draws, series_factor, kalman_filter]
