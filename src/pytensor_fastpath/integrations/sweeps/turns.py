"""Updates the entries in turn, in one native loop, where many of them meet in a term.

An entry is visited once, so its proposal and the change in its own terms are known beforehand. The
loop evaluates only the shared terms. It carries what they read: the result of a matrix product or
a sum, which an entry changes by one column, and else the entries themselves.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk
from pytensor.scan.op import Scan
from pytensor.tensor.math import Sum

from pytensor_fastpath.graphs.patterns import op_of, substitute
from pytensor_fastpath.integrations.sweeps.colours import Coloured, Compile, is_accepted
from pytensor_fastpath.integrations.sweeps.dependence import Array, Dependence, is_product, widths
from pytensor_fastpath.integrations.sweeps.known import Unknown
from pytensor_fastpath.link.linker import is_linked_natively

# A carried sum within this many roundings of zero is zero, as it would be if it were summed afresh.
_ROUNDINGS = 256


class _Carried(NamedTuple):
    moved: Callable[[Variable, Variable], Variable]  # its value after this entry's proposal
    is_valid: Variable  # whether that holds for these proposals


def _linear(
    x: Variable, q: Variable, proposal: Variable, dependence: Dependence
) -> _Carried | None:
    """How to update `x`, if it is a sum over an axis in which each entry has one place."""
    node = x.owner
    if not (node and (isinstance(node.op, Sum) or is_product(node))):
        return None
    operand, *more = filter(dependence.reaches, node.inputs)
    is_wide = x.dtype in ("float64", "float32", "int64") and np.can_cast(operand.dtype, x.dtype)
    if more or not (is_wide and operand.ndim and dependence.is_entrywise(operand)):
        return None
    side = node.inputs.index(operand)
    axes = [1 - side] if is_product(node) else getattr(node.op, "axis", None)
    if not (axes := list(range(operand.ndim) if axes is None else axes)):
        return None
    matrix: Any = dependence.of(operand)
    owners = np.full(matrix.shape[0], -1)
    owners[widths(matrix) > 0] = matrix.indices
    owners = np.moveaxis(owners.reshape(dependence.known.shape(operand)), axes[0], 0)
    places, owned = np.zeros(dependence.count, int), np.nonzero(owners >= 0)
    places[owners[owned]] = owned[0]
    if (places[owners[owned]] != owned[0]).any():
        return None
    before, after = (y.astype(x.dtype) for y in (operand, *substitute([operand], {q: proposal})))
    changes = pt.moveaxis(after - before, axes[0], 0)
    magnitude = node.op(*(abs(y.astype(x.dtype)) for y in node.inputs))

    def moved(value: Variable, entry: Variable) -> Variable:
        place = pt.constant(places)[entry]
        change = pt.where(pt.eq(pt.constant(owners)[place], entry), changes[place], 0)
        change = pt.expand_dims(change, axes[0])
        if not is_product(node):
            value = value + change.sum(axes)
        elif side:
            value = value + node.inputs[0][:, place, None] * change
        else:
            value = value + change * node.inputs[1][place]
        if x.dtype != "int64":
            is_noise = abs(value) < magnitude * (_ROUNDINGS * np.finfo(x.dtype).eps)
            value = pt.where(is_noise, 0, value)
        return value.astype(x.dtype)

    return _Carried(moved, pt.all(abs(changes) < np.inf) & pt.all(magnitude < np.inf))


def _carried(
    total: Variable, q: Variable, proposal: Variable, dependence: Dependence
) -> dict[Variable, _Carried]:
    carried = {}

    def with_entry(value: Variable, entry: Variable) -> Variable:
        return pt.where(pt.eq(np.arange(dependence.count), entry), proposal[entry], value)

    def sources(x: Variable) -> list[Variable]:
        if x is q:
            carried[x] = _Carried(with_entry, pt.constant(True))
        elif linear := _linear(x, q, proposal, dependence):
            carried[x] = linear
        return [] if x in carried else list(filter(dependence.reaches, x.owner.inputs))

    list(walk([total], sources))
    return carried


class InTurn:
    def __init__(
        self,
        q: Variable,
        shared: Sequence[Variable],
        own: Coloured,
        dependence: Dependence,
        compile: Compile,
    ) -> None:
        proposal, order = q.type(), pt.tensor(dtype="int64", shape=(dependence.count + 1,))
        own_ratios, log_uniforms = (
            pt.tensor(dtype="float64", shape=order.type.shape) for _ in "ab"
        )
        total = pt.add(0.0, *(x.sum() for x in shared))
        carried = _carried(total, q, proposal, dependence)

        def turn(entry: Any, own_ratio: Any, log_uniform: Any, current: Any, *values: Any) -> Any:
            old = dict(zip(carried, values, strict=True))
            # The first turn moves nothing, and finds the total at the start.
            is_first, entry = entry < 0, pt.maximum(entry, 0)
            new = {x: pt.where(is_first, old[x], carried[x].moved(old[x], entry)) for x in old}
            [proposed] = substitute([total], new)
            ratio = (proposed - current) + own_ratio
            accepts = is_first | is_accepted(ratio, log_uniform)
            pairs = [(proposed, current), *((new[x], old[x]) for x in old)]
            return [ratio, *(y.type.filter_variable(pt.where(accepts, x, y)) for x, y in pairs)]

        ratios, *_ = pytensor.scan(
            turn,
            [order, own_ratios, log_uniforms],
            [None, pt.zeros((), "float64"), *carried],
            return_updates=False,
        )
        is_valid = pt.all([x.is_valid for x in carried.values()])
        self._own = own
        self._loop = compile([proposal, order, own_ratios, log_uniforms], [ratios, is_valid])
        variables = self._loop.maker.fgraph.variables
        if not is_linked_natively(self._loop) or any(isinstance(op_of(x), Scan) for x in variables):
            raise Unknown

    def order(self, rng: np.random.Generator, wanted: Array | None) -> Array:
        return rng.permutation(len(self._own.colours)) if wanted is None else wanted

    def __call__(
        self, q: Array, proposal: Array, log_uniforms: Array, order: Array, others: list[Array]
    ) -> Array:
        ratios = self._own.log_ratios(q, proposal, others)
        # An impossible proposal is rejected whatever the loop finds, and might be a bad index.
        possible = np.where(np.isfinite(ratios), proposal, q)
        turns = np.append(-1, order)
        in_order, is_valid = self._loop(
            q, possible, turns, ratios[turns], log_uniforms[turns], *others
        )
        if not is_valid:
            raise Unknown
        ratios[order] = in_order[1:]
        return ratios
