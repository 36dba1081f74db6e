"""What enters a formula from outside: vectors, stored matrices, and constants with a structure."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from hashlib import sha256
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import Alloc, ARange
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Shape_i

from pytensor_fastpath.compiler.ir.operations import Map
from pytensor_fastpath.graphs.patterns import op_of, scalar_op_of, scalar_value, varying_axes
from pytensor_fastpath.graphs.walks import Walk, each, walked
from pytensor_fastpath.rewrites.analysis.runs import find_runs
from pytensor_fastpath.rewrites.pairwise import analysis, differences, scalars
from pytensor_fastpath.rewrites.pairwise.algebra import OFF_DIAGONAL
from pytensor_fastpath.rewrites.pairwise.values import (
    ABS,
    ADD,
    AND,
    COLUMN,
    LE,
    LT,
    ONE,
    OVER_FEATURES,
    PACKED,
    SUB,
    ZERO,
    PairValue,
    as_condition,
    as_number,
    constant,
    leaf,
    leaves,
    negation,
    swapped,
    times,
    transposed,
    walk,
    where,
)

Roles = tuple[str | None, ...]
Lengths = dict[str, Any]  # by role: a number, or a scalar variable


@dataclass(frozen=True)
class PairFormula:
    """A variable as a formula. Each axis has a role: i, j, k, PACKED, or None if it broadcasts."""

    term: PairValue
    roles: Roles
    lengths: Lengths = field(default_factory=dict)
    range: scalars.Range | None = None  # bounds on the values, if they are integers
    runs: Variable | None = None  # the pairs that a packed axis or leaf lists

    @property
    def axes(self) -> str:
        return "".join(filter(None, self.roles))

    @property
    def T(self) -> "PairFormula":
        roles = tuple(role and swapped(role) for role in self.roles)
        lengths = {swapped(role): n for role, n in self.lengths.items()}
        return replace(self, term=transposed(self.term), roles=roles, lengths=lengths)


def spanning(term: PairValue, formula: PairFormula, roles: Iterable[str]) -> PairValue:
    """`term`, plus zeros along any of the roles that no leaf gives the length of."""
    spanned = {
        axis
        for part in walk([term], lambda part: part.op in OVER_FEATURES)
        if part.leaf
        for axis in part.leaf.axes
    }
    spanned |= {axis for part in leaves([term]) for axis in part.leaf.axes if axis != "k"}
    for role in roles:
        if role not in spanned:
            term = PairValue(ADD, term, leaf(pt.zeros((formula.lengths[role],), "float32"), role))
    return term


def size_of(formula: PairFormula, roles: str) -> int | None:
    lengths = [formula.lengths.get(role) for role in roles]
    return prod(lengths) if all(isinstance(n, int) for n in lengths) else None  # type: ignore[arg-type]


def merged(*all_lengths: Lengths) -> Lengths:
    lengths: Lengths = {}
    for role, n in (item for some in all_lengths for item in some.items()):
        if role not in lengths or (isinstance(n, int) and not isinstance(lengths[role], int)):
            lengths[role] = n
    return lengths


def lengths_of(x: Variable, roles: Roles) -> Lengths:
    def length(axis: int) -> Any:
        if (known := x.type.shape[axis]) is not None:
            return known
        if isinstance(op_of(x), Alloc):
            return x.owner.inputs[1 + axis]
        return Shape_i(axis)(x)

    return {role: length(axis) for axis, role in enumerate(roles) if role and role != PACKED}


def core(x: Variable, roles: Roles) -> tuple[Variable, Roles, Lengths]:
    """`x` before any transposes and broadcasts, the roles of its axes, and the lengths passed."""
    lengths: Lengths = {}
    while True:
        roles = tuple(None if n == 1 else r for r, n in zip(roles, x.type.shape, strict=True))
        if isinstance(op := op_of(x), DimShuffle):
            place = dict(zip(op.new_order, roles, strict=True))
            x = x.owner.inputs[0]
            roles = tuple(place.get(axis) for axis in range(x.ndim))
            continue
        lengths = merged(lengths_of(x, roles), lengths)
        if not isinstance(op, Alloc):
            return x, roles, lengths
        x = x.owner.inputs[0]
        roles = roles[len(roles) - x.ndim :]


def spanned_axes(x: Variable) -> frozenset[int]:
    """The axes along which the values of `x` can differ."""
    _, roles, _ = core(x, tuple(chr(48 + axis) for axis in range(x.ndim)))
    return frozenset(ord(role) - 48 for role in roles if role)


class Operands:
    """Makes the formulas of variables that are not themselves formulas."""

    def __init__(self, recovers_points: bool) -> None:
        self._recovers_points = recovers_points
        self._constants: dict[Any, Variable] = {}
        self._structures: dict[tuple[Variable, str], PairValue | None] = {}
        self._squeezed: dict[Variable, Variable] = {}
        self._features: dict[Any, PairValue] = {}

    def formula(self, x: Variable, roles: Roles) -> PairFormula | None:
        source, source_roles, lengths = core(x, roles)
        axes = "".join(filter(None, source_roles))
        if isinstance(source, Constant):
            term = self._constant(source, axes)
        elif not axes and (value := scalar_value(source)) is not None:
            term = constant(np.asarray(value, source.dtype))  # stock leaves x**2 * x**2 a 2 + 2
        else:
            term = leaf(self._squeeze(source), axes) if len(axes) < 3 else None
        if term is None:
            return None
        return PairFormula(
            as_condition(term) if x.dtype == "bool" else term, roles, lengths, _range(source)
        )

    def interned(self, data: Any) -> Variable:
        """One constant for all equal arrays, as folding leaves a copy for each transpose of one."""
        data = np.ascontiguousarray(data)
        key = (data.shape, data.dtype, sha256(data).digest())
        if key not in self._constants:
            self._constants[key] = pt.constant(data)
        return self._constants[key]

    def runs_mask(self, runs: Any) -> PairValue:
        starts, stops = (leaf(self.interned(column.astype("int32")), "i") for column in runs.T)
        return PairValue(AND, PairValue(LE, starts, COLUMN), PairValue(LT, COLUMN, stops))

    def at_feature(self, term: PairValue, feature: int, count: int) -> PairValue:
        """The term for one of its `count` features."""
        return walked(self._at_feature, term, feature, count, known=self._features)

    def _at_feature(self, term: PairValue, feature: int, count: int) -> Walk[PairValue]:
        if "k" not in term.axes:
            return term
        if term.leaf is None:
            return term.rebuilt((yield from each(term.args, feature, count)))
        x, axes, _ = term.leaf
        index = (slice(None),) * axes.index("k") + (feature,)
        if isinstance(x, Constant):
            return self._structure(x.data[index], axes.replace("k", ""))  # type: ignore[return-value]
        if x.type.shape[axes.index("k")] is None:
            x = pt.specify_shape(x, [count if axis == "k" else None for axis in axes])
        return leaf(x[index], axes.replace("k", ""))

    def _squeeze(self, x: Variable) -> Variable:
        if x not in self._squeezed:
            axes = varying_axes(x)
            self._squeezed[x] = x if len(axes) == x.ndim else x.dimshuffle(axes)
        return self._squeezed[x]

    def _constant(self, x: Constant, axes: str) -> PairValue | None:
        if (x, axes) not in self._structures:
            self._structures[x, axes] = self._structure(np.asarray(x.data).squeeze(), axes)
        return self._structures[x, axes]

    def _structure(self, data: Any, axes: str) -> PairValue | None:
        if not axes:
            return constant(data)
        if not {"i", "j"} <= set(axes) or data.size == 0:
            return leaf(self.interned(data), axes) if len(axes) < 3 else None
        data = data.transpose([axes.index(role) for role in sorted(axes)])
        if data.ndim == 3:
            return self._gaps(data) or (self._differences(data) if self._recovers_points else None)
        if term := self._mask(data) or self._gaps(data):
            return term
        return leaf(self.interned(data), "ij", has_zeros=0 in (analysis.two_values(data) or ()))

    def _mask(self, matrix: Any) -> PairValue | None:
        if (values := analysis.two_values(matrix)) is None:
            return None
        low, high = (constant(value + 0) for value in values)  # a folded mask may hold -0.0
        if low is high:
            return low
        orders = (low, high), (high, low)
        for inside, outside in orders if high.value == 0 else reversed(orders):
            if (mask := self._region(matrix == inside.value)) is None:
                continue
            if inside is ZERO:
                mask, inside, outside = negation(mask), outside, inside
            return (
                as_number(mask)
                if (inside, outside) == (ONE, ZERO)
                else where(mask, inside, outside)
            )
        return None

    def _region(self, mask: Any) -> PairValue | None:
        if mask.diagonal().all() and np.count_nonzero(mask) == min(mask.shape):
            return negation(OFF_DIAGONAL)
        if (runs := find_runs(mask)) is not None:
            return self.runs_mask(runs)
        runs = find_runs(mask.T)
        return None if runs is None else transposed(self.runs_mask(runs))

    def _gaps(self, data: Any) -> PairValue | None:
        per_layer = []
        for layer in [data] if data.ndim == 2 else np.moveaxis(data, 2, 0):
            if (gaps := analysis.find_gaps(layer)) is None:
                return None
            per_layer.append(gaps)
        rows, columns, absolute = zip(*per_layer, strict=True)
        if len(set(absolute)) > 1:
            return None
        k = "k" if data.ndim == 3 else ""
        a, b = (self.interned(np.stack(side, -1) if k else side[0]) for side in (rows, columns))
        difference = PairValue(SUB, leaf(a, f"i{k}"), leaf(b, f"j{k}"))
        return PairValue(ABS, difference) if absolute[0] else difference

    def _differences(self, data: Any) -> PairValue | None:
        # A gradient negates the constant, and a Gaussian halves it. Both are exact.
        # An array and its negation get the same points, so a loop subtracts them only once.
        sign = np.copysign(1.0, data.flat[(data != 0).argmax()])
        for factor in (sign, sign / 2):
            if recovered := differences.find_points(data, factor):
                break
        else:
            return None
        points, function = recovered
        parts = list(map(leaf, map(self.interned, points), ("ik", "jk") * 2))
        difference = PairValue(ADD, PairValue(SUB, *parts[:2]), PairValue(SUB, *parts[2:]))
        term = PairValue(Map(function), difference) if function else difference
        return term if factor == 1 else times(constant(factor), term)


def _range(x: Variable) -> scalars.Range | None:
    limits = scalars.dtype_range(x.dtype)
    if limits is None:
        return None
    if isinstance(x, Constant) and x.data.size:
        return int(x.data.min()), int(x.data.max())
    return (max(limits[0], -(2**40)), min(limits[1], 2**40)) if walked(_counts, x) else limits


def _counts(x: Variable) -> Walk[bool]:
    """Whether `x` is made of lengths and small constants, as the indices in `tril` are."""
    if isinstance(x, Constant):
        return bool(np.abs(np.asarray(x.data, float)).max(initial=0) < 2**31)
    op = op_of(x)
    if isinstance(op, ARange | DimShuffle) or isinstance(
        scalar_op_of(x), ps.Add | ps.Sub | ps.Cast
    ):
        return all((yield from each(x.owner.inputs)))
    return isinstance(op, Shape_i)
