"""`logsumexp` over risk sets, by running sums that are shifted by a running maximum."""

from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.math import Sum

from pytensor_fastpath import compat
from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import (
    op_of,
    scalar_op_of,
    scalar_value,
    shape_of,
    squeezed,
    uncast,
    varying_axes,
)
from pytensor_fastpath.ops.labels.ops import Gather
from pytensor_fastpath.rewrites.analysis.comparisons import Comparison, comparisons_of, opposite
from pytensor_fastpath.rewrites.cumulative.chain_analysis import find_chains
from pytensor_fastpath.rewrites.cumulative.chains import (
    Chains,
    compared_chains,
    planned_chains,
    previous,
)
from pytensor_fastpath.rewrites.cumulative.ops import LinearRecurrence, RunningMax
from pytensor_fastpath.rewrites.framework.remarks import Declined
from pytensor_fastpath.rewrites.framework.rule import Context


@dataclass(frozen=True)
class Masked:
    """A matrix that holds a vector's `values` in each row, but -inf outside a mask."""

    values: Variable
    mask: Variable  # nonzero at the entries that count, or at the others if `inverted`
    inverted: bool


def reduced_matrix(node: Apply) -> tuple[Variable, int] | None:
    """The matrix and the axis of a `logsumexp`, or of `log(exp(x).sum(axis))`."""
    [x], reduction = node.inputs[:1], node.op
    if not isinstance(reduction, compat.LOGSUMEXP):
        if not isinstance(node.op.scalar_op, ps.Log) or not isinstance(reduction := op_of(x), Sum):
            return None
        if not isinstance(scalar_op_of(powers := x.owner.inputs[0]), ps.Exp):
            return None
        [x] = powers.owner.inputs
    axes = list(reduction.axis or ())
    is_matrix = x.ndim == 2 and varying_axes(x) == (0, 1) and x.dtype in FLOATS
    return (x, axes[0]) if is_matrix and len(axes) == 1 else None


def _vector_along(x: Variable, axis: int) -> Variable | None:
    while (fills := isinstance(scalar_op_of(x), ps.Second)) or isinstance(op_of(x), Alloc):
        x = pt.atleast_2d(x.owner.inputs[fills])
    return squeezed(x) if varying_axes(x) == (axis,) else None


def as_masked(x: Variable, axis: int) -> Masked | None:
    """Matches `where(mask, values, -inf)`, or the values plus a logarithm of the mask."""
    if isinstance(scalar_op_of(x), ps.Switch):
        mask, *branches = x.owner.inputs
        for inverted, (inside, outside) in enumerate((branches, branches[::-1])):
            if scalar_value(outside) == -np.inf and varying_axes(mask) == (0, 1):
                values = _vector_along(inside, axis)
                return None if values is None else Masked(values, mask, bool(inverted))
    if not isinstance(scalar_op_of(x), ps.Add):
        return None
    offsets = [term for term in x.owner.inputs if not set(varying_axes(term)) <= {axis}]
    if len(offsets) != 1 or varying_axes(offset := offsets[0]) != (0, 1):
        return None
    values = _vector_along(pt.add(*(term for term in x.owner.inputs if term is not offset)), axis)
    if values is None:
        return None
    if isinstance(offset, Constant):
        is_mask = ((offset.data == 0) | (offset.data == -np.inf)).all()
        return Masked(values, offset, True) if is_mask else None
    if isinstance(scalar_op_of(offset), ps.Log) and uncast(offset.owner.inputs[0]).dtype == "bool":
        return Masked(values, offset.owner.inputs[0], False)
    if isinstance(scalar_op_of(offset), ps.Switch):
        mask, *branches = offset.owner.inputs
        numbers = list(map(scalar_value, branches))
        if numbers in ([0, -np.inf], [-np.inf, 0]):
            return Masked(values, mask, numbers[0] != 0)
    return None


def chains_of(masked: Masked, axis: int) -> Chains | Declined | None:
    if isinstance(masked.mask, Constant):
        mask = masked.mask.data == 0 if masked.inverted else masked.mask.data != 0
        plan = find_chains(mask if axis else mask.T)
        return None if plan is None else planned_chains(plan, mask.shape[axis])
    comparisons: list[Comparison] | None = comparisons_of(masked.mask)
    if comparisons and masked.inverted:
        comparisons = opposite(comparisons)
    if not comparisons:
        return None
    return compared_chains([comparison if axis else comparison.T for comparison in comparisons])


def log_sums(chains: Chains, values: Variable) -> Variable:
    """Each running sum is of exp(value - the largest so far), so it lies between 1 and a count."""
    x, largest = chains.at_places(values), np.finfo(values.dtype).max
    shifts = pt.clip(RunningMax()(x, chains.decays), -largest, largest)
    decays = pt.switch(chains.decays, pt.exp(previous(shifts) - shifts), 0)
    sums = LinearRecurrence(0)(pt.exp(x - shifts), decays)
    if chains.targets.ndim == 1:
        totals, shift = chains.at_rows(sums), chains.at_rows(shifts)
    else:
        labels, places = chains.targets.T, shape_of(x)[0]
        sums, shifts = (
            Gather(0)(y, labels.ravel(), places).reshape(shape_of(labels)) for y in (sums, shifts)
        )
        shifts = pt.switch(labels < 0, -largest, shifts)
        shift = shifts.max(0)
        totals = (sums * pt.exp(shifts - shift)).sum(0)
    # The switch inside the logarithm keeps an empty row's gradient at zero, not NaN.
    is_empty = pt.eq(totals, 0)
    return pt.switch(is_empty, -np.inf, pt.log(pt.switch(is_empty, 1, totals)) + shift)


def column_sums(
    derivative: Variable, masked: Masked, axis: int, context: Context
) -> list[Variable]:
    """The sums of `derivative` by column of the mask. Empty if anything else reads it."""
    sums, queue = [], [derivative]
    for x in queue:
        for client in context.clients(x):
            out = client.outputs[0] if client.outputs else None
            if isinstance(client.op, Sum) and client.op.axis == (1 - axis,):
                sums.append(out)
            elif out is not None and _masks_again(out, x, masked):
                queue.append(out)
            else:
                return []
    return sums


def _masks_again(out: Variable, x: Variable, masked: Masked) -> bool:
    if not isinstance(scalar_op_of(out), ps.Switch):
        return False
    mask, *branches = out.owner.inputs
    inside, outside = branches[::-1] if masked.inverted else branches
    return mask is masked.mask and inside is x and scalar_value(outside) == 0
