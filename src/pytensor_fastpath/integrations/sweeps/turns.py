"""Updates the entries in turn, in one native loop, where many of them meet in the same terms.

An entry is visited once, so its proposal and the change in its own terms are known beforehand. A
turn evaluates only shared terms. The loop carries what they read: the result of a matrix product
or a sum, which an entry changes by a few columns, and else the entries themselves.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, walk
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.type import DenseTensorType
from scipy import sparse

from pytensor_fastpath import compat
from pytensor_fastpath.graphs.patterns import along, op_of, scalar_op_of, substitute
from pytensor_fastpath.graphs.walks import walked
from pytensor_fastpath.integrations.sweeps.colours import Coloured, Compile, is_accepted
from pytensor_fastpath.integrations.sweeps.dependence import (
    MOST_PAIRS,
    Array,
    Dependence,
    Matrix,
    is_product,
    widths,
)
from pytensor_fastpath.integrations.sweeps.known import Unknown
from pytensor_fastpath.link.linker import is_linked_natively
from pytensor_fastpath.rewrites.framework.values import is_data

# A carried sum within this many roundings of zero is zero, as it would be if it were summed afresh.
_ROUNDINGS = 256
# An element that is read through a table costs about as much as this many in a row.
_GATHER_COST = 8


class _Carried(NamedTuple):
    moved: Callable[[Variable, Variable], Variable]  # its value after this entry's proposal
    is_valid: Variable  # whether that holds for these proposals


def _is_sparse(by_entry: Matrix) -> bool:
    """Whether to read just each entry's own columns, for which a table is padded to the most."""
    most = widths(by_entry).max()
    return bool(most * _GATHER_COST <= by_entry.shape[1] and most * by_entry.shape[0] <= MOST_PAIRS)


def _listed(by_entry: Matrix, entry: Variable) -> tuple[Array, Variable]:
    """Each row's columns, padded with zeros, and which of them are real in this entry's row."""
    counts = widths(by_entry)
    is_real = np.arange(max(counts.max(), 1)) < counts[:, None]
    columns = np.zeros(is_real.shape, int)
    columns[is_real] = by_entry.indices
    return columns, pt.arange(is_real.shape[1]) < pt.constant(counts)[entry]


def _is_exponential(x: Variable, dependence: Dependence) -> bool:
    is_power = isinstance(scalar_op_of(x), ps.Exp | ps.Exp2 | ps.Pow)
    return is_power and dependence.reaches(x.owner.inputs[-1])


def _spans_many_orders(x: Variable, dependence: Dependence, dtype: str) -> bool:
    """Whether it is data in which a typical number would lose half its digits to the largest."""
    is_array = isinstance(x, Constant | SharedVariable) and isinstance(x.type, DenseTensorType)
    if not (is_array and x.ndim and dtype != "int64"):
        return False
    sizes = abs(dependence.known.value(x).astype(float))
    sizes = sizes[(sizes > 0) & (sizes < np.inf)]
    return bool(sizes.size and np.median(sizes) < sizes.max() * np.finfo(dtype).eps ** 0.5)


def _least(sizes: Variable, axis: int | None = None) -> Variable:
    return pt.where(pt.eq(sizes, 0), np.inf, sizes).min(axis, keepdims=axis is not None)


def _term_spread(node: Apply, side: int, sizes: Variable, dependence: Dependence) -> Variable:
    """The ratio of a sum's largest term to its least one that is not zero, given its operand's.

    A column of data counts by its median, as some of its numbers are tiny by chance.
    """
    most = least = sizes
    if is_product(node):
        factor, axis = node.inputs[1 - side], 1 - side
        if walked(is_data, factor):
            data = np.ma.masked_equal(abs(dependence.known.value(factor).astype(float)), 0)
            high, low = (f(data, axis, keepdims=True).filled(0) for f in (np.ma.max, np.ma.median))
        else:
            weights = abs(factor.astype(sizes.dtype))
            high, low = weights.max(axis, keepdims=True), _least(weights, axis)
        most, least = sizes * high.T, pt.where(pt.eq(sizes, 0), 0, sizes * low.T)
    return most.max() / _least(least)


def _linear(
    x: Variable, q: Variable, proposal: Variable, dependence: Dependence
) -> _Carried | None:
    """How to update `x`, if it is a sum over an axis in which each entry has few places."""
    node = x.owner
    if not (node and (isinstance(node.op, Sum) or is_product(node))):
        return None
    operand, *more = filter(dependence.reaches, node.inputs)
    is_wide = x.dtype in ("float64", "float32", "int64") and np.can_cast(operand.dtype, x.dtype)
    if more or not (is_wide and operand.ndim and dependence.is_entrywise(operand)):
        return None
    # A sum of exponentials may lose all its digits with one term, and stock stabilises its log.
    if any(_is_exponential(y, dependence) for y in ancestors([operand])):
        return None
    if any(_spans_many_orders(y, dependence, x.dtype) for y in ancestors(node.inputs)):
        return None
    side = node.inputs.index(operand)
    axes = [1 - side] if is_product(node) else getattr(node.op, "axis", None)
    if not (axes := list(range(operand.ndim) if axes is None else axes)):
        return None
    matrix: Any = dependence.of(operand)
    owners = np.full(matrix.shape[0], -1)
    owners[widths(matrix) > 0] = matrix.indices
    owners = np.moveaxis(owners.reshape(dependence.known.shape(operand)), axes[0], 0)
    owned = np.nonzero(owners >= 0)
    links = np.ones(len(owned[0]), bool), (owners[owned], owned[0])
    if not _is_sparse(by_entry := sparse.csr_array(links, (dependence.count, len(owners)))):
        return None
    before, after = (y.astype(x.dtype) for y in (operand, *substitute([operand], {q: proposal})))
    changes = pt.moveaxis(after - before, axes[0], 0)

    def summed(sizes: Variable) -> Variable:
        return node.op(*(sizes if y is operand else abs(y.astype(x.dtype)) for y in node.inputs))

    magnitude = summed(abs(before))
    is_valid = pt.all(abs(changes) < np.inf) & pt.all(magnitude < np.inf)
    if x.dtype != "int64":
        # Half the digits are safe if all terms are of like size, or if enough of each sum remains.
        most = np.finfo(x.dtype).eps ** -0.5
        spread = _term_spread(node, side, abs(pt.stack([before, after])), dependence)
        remaining = summed(pt.minimum(abs(before), abs(after)))
        is_valid &= (spread < most) | pt.all(magnitude <= most * remaining)

    def moved(value: Variable, entry: Variable) -> Variable:
        table, is_real = _listed(by_entry, entry)
        places = pt.constant(table)[entry]
        is_own = pt.eq(pt.constant(owners)[places], entry) & along(is_real, 0, operand.ndim)
        change = pt.moveaxis(pt.where(is_own, changes[places], 0), 0, axes[0])
        if not is_product(node):
            value = value + change.sum(axes)
        elif side:
            value = value + (node.inputs[0][:, places][..., None] * change).sum(1)
        else:
            value = value + (change[..., None] * node.inputs[1][places]).sum(1)
        if x.dtype != "int64":
            is_noise = abs(value) < magnitude * (_ROUNDINGS * np.finfo(x.dtype).eps)
            value = pt.where(is_noise, 0, value)
        return value.astype(x.dtype)

    return _Carried(moved, is_valid)


def _touched(term: Variable, entry: Variable, dependence: Dependence) -> Variable:
    """Those elements of a term that the entry touches, computed without the others."""
    matrix: Any = dependence.of(term)
    table, is_real = _listed(matrix.T.tocsr(), entry)
    places = [pt.constant(x)[entry] for x in np.unravel_index(table, dependence.known.shape(term))]

    @cache
    def taken(x: Variable, axes: tuple[int | None, ...]) -> Variable:
        """`axes` says which of the term's axes each of its own runs along."""
        op, shape = op_of(x), dependence.known.shape(x)
        if dependence.reaches(x) and x.owner and len(x.owner.outputs) == 1:
            first = x.owner.inputs[0]
            if isinstance(op, Elemwise):
                return op(*(taken(y, axes) for y in x.owner.inputs))
            if isinstance(op, DimShuffle):
                sources = dict(zip(op.new_order, axes, strict=True))
                return taken(first, tuple(map(sources.get, range(first.ndim))))
            if isinstance(op, compat.INDEX_READS):
                indices = compat.indices_of(x.owner)
                are_labels = all(getattr(y, "dtype", "bool") != "bool" for y in indices)
                if are_labels and len(indices) == first.ndim:
                    return first[tuple(taken(y, axes[x.ndim - y.ndim :]) for y in indices)]
        pairs = zip(axes, shape, strict=True)
        return x[tuple(0 if axis is None or n == 1 else places[axis] for axis, n in pairs)]

    return pt.where(is_real, taken(term, tuple(range(term.ndim))), 0)


def _carried(
    terms: Sequence[Variable], q: Variable, proposal: Variable, dependence: Dependence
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

    list(walk(terms, sources))
    return carried


class InTurn:
    """`own` judges the terms that read one entry each, and the loop adds the `shared` ones."""

    def __init__(
        self,
        q: Variable,
        shared: Sequence[Variable],
        own: Coloured,
        dependence: Dependence,
        compile: Compile,
    ) -> None:
        proposal, order = q.type(), pt.tensor(dtype="int64", shape=(dependence.count + 1,))
        reals = order.type.clone(dtype="float64")
        own_ratios, log_uniforms = reals(), reals()
        matrices: dict[Variable, Any] = {x: dependence.of(x) for x in shared}
        local = [x for x in shared if matrices[x] is not None and _is_sparse(matrices[x].T.tocsr())]
        total = sum((x.sum() for x in shared if x not in local), pt.zeros((), "float64"))
        carried = _carried(shared, q, proposal, dependence)

        def turn(entry: Any, own_ratio: Any, log_uniform: Any, current: Any, *values: Any) -> Any:
            old = dict(zip(carried, values, strict=True))
            # The first turn moves nothing, and finds the total at the start.
            is_first, entry = entry < 0, pt.maximum(entry, 0)
            new = {x: pt.where(is_first, old[x], carried[x].moved(old[x], entry)) for x in old}
            touched = [_touched(x, entry, dependence) for x in local]
            proposed, *after = substitute([total, *touched], new)
            changes = (x - y for x, y in zip(after, substitute(touched, old), strict=True))
            ratio = sum((x.sum() for x in changes), (proposed - current) + own_ratio)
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
            q, possible, turns, np.append(0, ratios[order]), log_uniforms[turns], *others
        )
        if not (is_valid and np.isfinite(in_order[0])):
            raise Unknown
        ratios[order] = in_order[1:]
        return ratios
