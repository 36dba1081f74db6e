"""Reads a graph: which variables are formulas over pairs, and which nodes reduce them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.basic import Alloc, Eye
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import All, Dot, Max, Min, Sum
from pytensor.tensor.math import Any as AnyOf
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, Subtensor

from pytensor_fastpath import compat
from pytensor_fastpath.compiler.ir import readings
from pytensor_fastpath.compiler.ir.operations import Map
from pytensor_fastpath.dtypes import FLOATS, NUMBERS
from pytensor_fastpath.graphs.patterns import is_whole, is_zeros, scalar_value, varying_axes
from pytensor_fastpath.graphs.walks import Walk, each, walked
from pytensor_fastpath.rewrites.framework.rule import Backend, Context
from pytensor_fastpath.rewrites.pairwise import analysis, costs, scalars
from pytensor_fastpath.rewrites.pairwise.algebra import feature_sum
from pytensor_fastpath.rewrites.pairwise.operands import (
    Operands,
    PairFormula,
    Roles,
    merged,
    size_of,
    spanned_axes,
    spanning,
)
from pytensor_fastpath.rewrites.pairwise.values import (
    ADD,
    COLUMN,
    EQ,
    FEATURE_MAX,
    OVER_FEATURES,
    PACKED,
    ROW,
    SINGLE,
    SUB,
    PairValue,
    as_number,
    constant,
    has_features,
    leaf,
    times,
    where,
)

_DTYPES = (*NUMBERS, "bool")
# Formulas are cut at this depth. A deeper one would compile more slowly than in stock.
_MAX_DEPTH = 100
_REDUCTIONS = {Sum: "sum", Max: "max", AnyOf: "max", Min: "min", All: "min"}


@dataclass(frozen=True)
class PairReduction:
    """A variable as a formula reduced over the roles that it lacks."""

    formula: PairFormula  # with the roles of the result
    kind: str
    needs_pairs: bool = False


class PairAnalysis:
    """All formulas over pairs in one graph."""

    def __init__(self, context: Context, operands: Operands, packs: bool) -> None:
        self.packs = packs  # whether to read a triangle's indices as a mask
        self.fgraph, self.will_fold, self.operands = context.fgraph, context.will_fold, operands
        self._is_for_jax = context.backend is Backend.JAX
        self.order = self.fgraph.toposort()
        self.places = {node: n for n, node in enumerate(self.order)}
        self._constant_terms: dict[Any, bool] = {}
        self.needed_whole: dict[Variable, Apply] = {}  # arrays of three axes, and what needs each
        self.judged: set[Variable] = set()
        self._used: list[Variable] = []  # the formulas that the node being read takes in
        self._literal: set[Variable] = set()
        again = self._read()
        self.candidates = self.formulas  # before any array of three axes turned out to be needed
        while again:
            again = self._read()

    def stored(self, x: Variable) -> list[Apply]:
        """The clients that need a formula's values as an array."""
        return [
            client for client, _ in self.fgraph.clients[x] if x not in self.absorbed.get(client, ())
        ]

    def _read(self) -> bool:
        """Reads all nodes. Returns whether to do so again, as a 3-axis array is needed whole."""
        self.formulas: dict[Variable, PairFormula] = {}
        self.reductions: dict[Variable, PairReduction] = {}
        self.absorbed: dict[Apply, list[Variable]] = {}  # the inputs that a node reads as formulas
        for node in self.order:
            if len(node.outputs) != 1 or getattr(node.outputs[0], "dtype", None) not in _DTYPES:
                continue
            [out], self._used = node.outputs, []
            lifted = None if out in self._literal else self._lift(node)
            if isinstance(lifted, PairFormula) and lifted.term.depth > _MAX_DEPTH:
                continue
            if isinstance(lifted, PairFormula):
                self.formulas[out] = self._rounded(lifted, out)
            elif lifted:
                self.reductions[out] = lifted
            if lifted:
                self.absorbed[node] = self._used
        needed = [
            x for x, formula in self.formulas.items() if len(formula.axes) == 3 and self.stored(x)
        ]
        self.needed_whole |= {x: self.stored(x)[0] for x in needed if not self._literal}
        for x in needed:
            if x in self._literal:
                continue
            self._literal.add(x)
            needed += [
                y
                for y in x.owner.inputs
                if len(varying_axes(y)) == 3 and y in self.formulas and y not in self._literal
            ]
        return bool(needed)

    def _lift(self, node: Apply) -> PairFormula | PairReduction | None:
        op = node.op
        if isinstance(op, Elemwise):
            return self._elemwise(node)
        if isinstance(op, Dot):
            return self._dot(node)
        if isinstance(op, Eye):
            return self._eye(node)
        if isinstance(op, AdvancedIncSubtensor):
            return self._scattered(node)
        if not node.inputs or (formula := self.formulas.get(node.inputs[0])) is None:
            return None
        self._used.append(node.inputs[0])
        if isinstance(op, DimShuffle):
            return replace(
                formula, roles=tuple(None if d == "x" else formula.roles[d] for d in op.new_order)
            )
        if isinstance(op, SpecifyShape | Alloc):
            return self._shaped(node, formula)
        if isinstance(op, Subtensor):
            return self._one_feature(node, formula)
        if isinstance(op, compat.INDEX_READS):
            return self._indexed(node, formula)
        return self._reduced(node, formula) if type(op) in _REDUCTIONS else None

    def _rounded(self, formula: PairFormula, x: Variable) -> PairFormula:
        """Among float64 values, a float32 one must be rounded before it is compared."""
        if x.dtype != "float32" or formula.term.op == SINGLE:
            return formula
        if any(_compares(client, self.fgraph) for client, _ in self.fgraph.clients[x]):
            return replace(formula, term=PairValue(SINGLE, formula.term))
        return formula

    def _elemwise(self, node: Apply) -> PairFormula | None:
        op, [out] = node.op.scalar_op, node.outputs
        if not all(x.dtype in _DTYPES for x in node.inputs):
            return None
        roles = self._roles(node)
        if roles is None or (args := self._operands(node.inputs, roles)) is None:
            return None
        terms, ranges = [arg.term for arg in args], [arg.range for arg in args]
        bounds = None if out.dtype in FLOATS else scalars.whole_range(op, ranges, out.dtype)
        if out.dtype not in FLOATS and bounds is None:
            return self._wide_integers(op, args, roles)
        if (term := scalars.as_term(op, terms, out.dtype)) is None:
            return None
        function = term.op.function if isinstance(term.op, Map) else "cast"
        if self._is_for_jax and function not in ("cast", *readings.in_jax()):
            return None
        formula = _combined(term, roles, args, bounds)
        if not set(formula.axes) <= {PACKED, *formula.lengths}:
            return None  # an operand has since turned out to have length one
        return None if self._is_better_folded(formula) else formula

    def _roles(self, node: Apply) -> Roles | None:
        axes = varying_axes(node.outputs[0])
        formulas = [self.formulas[x] for x in node.inputs if x in self.formulas]
        if not formulas and len(axes) not in (2, 3):
            return None
        spans = [spanned_axes(x) for x in node.inputs]
        main = max(formulas, key=_precedence, default=None)
        matrices = {span for span in spans if len(span) == 2}
        # A difference of two sets of points, of which one is itself an outer product, starts anew.
        anew = len(axes) == 3 and len(matrices) > 1 and max(map(len, spans)) < 3
        if main and not (
            anew and isinstance(node.op.scalar_op, ps.Sub) and _precedence(main) < (False, 2, True)
        ):
            extra = [axis for axis in axes if main.roles[axis] is None]
            if len(extra) > (1 if len(main.axes) == 2 else 0):  # a matrix may gain features
                return None
            return tuple("k" if axis in extra else role for axis, role in enumerate(main.roles))
        whole = [x for x, span in zip(node.inputs, spans, strict=True) if len(span) == len(axes)]
        if not all(isinstance(x, Constant) for x in whole) and not _is_large_tanh(node):
            return None
        feature: frozenset[int] = frozenset()
        if len(axes) == 3:
            folded = max(map(len, spans)) == 3
            if not folded and len(matrices) != 2:
                return None
            feature = frozenset(axes[-1:]) if folded else frozenset.intersection(*matrices)
        elif not any(spans):
            return None
        sides = iter("ij")
        return tuple(
            ("k" if d in feature else next(sides)) if d in axes else None
            for d in range(node.outputs[0].ndim)
        )

    def _operands(self, inputs: Iterable[Variable], roles: Roles) -> list[PairFormula] | None:
        args: list[PairFormula] = []
        inputs = list(inputs)
        runs = _first_runs(self.formulas[x] for x in inputs if x in self.formulas)
        for x in inputs:
            wanted = tuple(None if n == 1 else r for r, n in zip(roles, x.type.shape, strict=True))
            formula = self.formulas.get(x)
            if formula and formula.roles != wanted and formula.runs is None:
                formula = formula.T
            if formula and formula.roles == wanted and formula.runs in (None, runs):
                self._used.append(x)
            elif (formula := self.operands.formula(x, wanted)) is None:
                return None
            args.append(formula)
        return args

    def _wide_integers(self, op: Any, args: list[PairFormula], roles: Roles) -> PairFormula | None:
        """Compare 64-bit integers by their halves, which floats hold exactly."""
        if not isinstance(op, ps.LogicalComparison) or any(a.term.leaf is None for a in args):
            return None
        sources = [arg.term.leaf for arg in args]
        if any(source.dtype != "int64" for source, *_ in sources):
            return None
        high = PairValue(SUB, *(leaf((x // 2**32) * 2.0**32, axes) for x, axes, _ in sources))
        low = PairValue(SUB, *(leaf(x % 2**32, axes) for x, axes, _ in sources))
        term = scalars.as_term(op, [PairValue(ADD, high, low), constant(0)], "bool")
        return None if term is None else _combined(term, roles, args, (0, 1))

    def _is_better_folded(self, formula: PairFormula) -> bool:
        """Whether the formula is an expensive constant that is small enough to store."""
        if formula.term.op not in (*costs.LIBRARY_CALLS, *costs.VECTOR_CALLS, *OVER_FEATURES):
            return False
        size = size_of(formula, "".join(formula.lengths))
        is_constant = walked(_is_constant, formula.term, known=self._constant_terms)
        return is_constant and size is not None and size < costs.HUGE

    def _reduced(self, node: Apply, formula: PairFormula) -> PairFormula | PairReduction | None:
        [x], [out], how = node.inputs, node.outputs, _REDUCTIONS[type(node.op)]
        axes = range(x.ndim) if node.op.axis is None else node.op.axis
        roles = tuple(role for axis, role in enumerate(formula.roles) if axis not in axes)
        removed, term = {formula.roles[axis] for axis in axes}, as_number(formula.term)
        if out.dtype not in FLOATS and formula.range != (0, 1):
            return None
        if how == "sum" and out.dtype not in (*FLOATS, "int64", "uint64"):
            return None
        needs_pairs = isinstance(node.op, Max | Min) and not getattr(node.op, "initial", False)
        result = replace(formula, roles=roles)
        if "k" in removed:
            term = spanning(term, formula, "k")
            if how != "sum" and not (needs_pairs and how == "max"):
                return None
            term = feature_sum(term) if how == "sum" else PairValue(FEATURE_MAX, term)
            result = replace(result, term=term)
            if self._is_better_folded(result):
                return None
            counts = (
                (0, size_of(formula, "k") or 2**40)
                if formula.range and how == "sum"
                else formula.range
            )
            lengths = {role: n for role, n in formula.lengths.items() if role != "k"}
            result = replace(result, range=None if out.dtype in FLOATS else counts, lengths=lengths)
        if not removed & {"i", "j", PACKED}:
            return result
        if how != "sum" and "k" in roles:
            return None
        if PACKED in removed:
            term = where(
                self.mask(formula), term, constant({"sum": 0, "max": "-inf", "min": "inf"}[how])
            )
        return PairReduction(replace(result, term=term), how, needs_pairs)

    def _dot(self, node: Apply) -> PairFormula | PairReduction | None:
        a, b = node.inputs
        if not {a.dtype, b.dtype} <= set(_DTYPES) or node.outputs[0].dtype not in FLOATS:
            return None
        for matrix, vector, inner in ((a, b, 1), (b, a, 0)):
            formula = self.formulas.get(matrix)
            if formula and len(formula.axes) == 2 and vector.type.shape[inner] == 1:
                summed, kept = formula.roles[inner], formula.roles[1 - inner]
                other = self.operands.formula(vector, (summed, None) if inner else (None, summed))
                assert other is not None
                self._used.append(matrix)
                term = times(as_number(formula.term), as_number(other.term))
                roles = (kept, None) if inner else (None, kept)
                return PairReduction(_combined(term, roles, [formula, other], None), "sum")
        is_matrix = varying_axes(node.outputs[0]) == (0, 1)
        is_outer = is_matrix and a.type.shape[1] == b.type.shape[0] == 1
        if not is_outer or (args := self._operands(node.inputs, ("i", "j"))) is None:
            return None
        return _combined(times(*(as_number(arg.term) for arg in args)), ("i", "j"), args, None)

    def _eye(self, node: Apply) -> PairFormula | None:
        offset = scalar_value(node.inputs[2])
        if offset is None or len(varying_axes(out := node.outputs[0])) < 2:
            return None
        mask = PairValue(EQ, PairValue(ADD, ROW, constant(offset)) if offset else ROW, COLUMN)
        static = [scalar_value(n) for n in node.inputs[:2]]
        lengths = {
            r: x if n is None else n for r, n, x in zip("ij", static, node.inputs, strict=False)
        }
        term = mask if out.dtype == "bool" else as_number(mask)
        return PairFormula(term, ("i", "j"), lengths, None if out.dtype in FLOATS else (0, 1))

    def _shaped(self, node: Apply, formula: PairFormula) -> PairFormula | None:
        [out] = node.outputs
        roles = (None,) * (out.ndim - len(formula.roles)) + formula.roles
        extra = [axis for axis in varying_axes(out) if roles[axis] is None]
        if len(extra) > (1 if len(formula.axes) == 2 else 0) or PACKED in roles:
            return None
        roles = tuple("k" if axis in extra else role for axis, role in enumerate(roles))
        static = {r: n for r, n in zip(roles, out.type.shape, strict=True) if r and n is not None}
        if 1 in static.values():
            return None
        added = {"k": node.inputs[1 + extra[0]]} if extra else {}
        return replace(formula, roles=roles, lengths=merged(formula.lengths, static, added))

    def _one_feature(self, node: Apply, formula: PairFormula) -> PairFormula | None:
        """differences[:, :, 0]"""
        picks = [(a, x) for a, x in enumerate(compat.indices_of(node)) if not is_whole(x)]
        count = size_of(formula, "k")
        if len(picks) != 1 or len(formula.axes) != 3 or count is None:
            return None
        [(axis, index)] = picks
        feature = None if isinstance(index, slice) else scalar_value(index)
        if formula.roles[axis] != "k" or feature is None or not -count <= feature < count:
            return None
        return replace(
            formula,
            term=self.operands.at_feature(formula.term, feature % count, count),
            roles=formula.roles[:axis] + formula.roles[axis + 1 :],
            lengths={role: n for role, n in formula.lengths.items() if role != "k"},
        )

    def _runs(self, node: Apply, shape: tuple[Any, ...]) -> Variable | None:
        """The runs that a node's constant index lists, as those of a triangle."""
        index = compat.indices_of(node)
        is_matrix = len(shape) == 2 and all(isinstance(n, int) and n > 1 for n in shape)
        is_known = all(isinstance(x, Constant) and hasattr(x, "dtype") for x in index)
        if not (self.packs and is_matrix and is_known):
            return None
        runs = analysis.runs_of_index([x.data for x in index], shape)
        return None if runs is None else self.operands.interned(runs)

    def mask(self, formula: PairFormula) -> PairValue:
        assert formula.runs is not None
        return self.operands.runs_mask(np.asarray(formula.runs.data))

    def _indexed(self, node: Apply, formula: PairFormula) -> PairFormula | None:
        """matrix[triu_indices(n, 1)]"""
        if formula.roles == ("j", "i") and formula.runs is None:
            formula = formula.T
        if formula.roles != ("i", "j"):
            return None
        runs = self._runs(node, (formula.lengths["i"], formula.lengths["j"]))
        if runs is None or formula.runs not in (None, runs):
            return None
        return replace(formula, roles=(PACKED,), runs=runs)

    def _scattered(self, node: Apply) -> PairFormula | None:
        """matrix[triu_indices(n, 1)].inc(values), the gradient of the above"""
        base, values = node.inputs[:2]
        if values.ndim != 1 or values.dtype != base.dtype or base.dtype not in FLOATS:
            return None
        if not (base in self.formulas or is_zeros(base)):
            return None
        if (runs := self._runs(node, base.type.shape)) is None:
            return None
        formula = self.formulas.get(values)
        if formula is not None and formula.runs is runs:
            self._used.append(values)
        elif (formula := self.operands.formula(values, (PACKED,))) is None:
            return None
        bases = self._operands([base], ("i", "j"))
        if bases is None or bases[0].runs not in (None, runs):
            return None
        old, mask = bases[0].term, self.mask(replace(formula, runs=runs))
        if node.op.set_instead_of_inc or old.value == 0:
            term = where(mask, formula.term, old)
        else:
            term = PairValue(ADD, old, where(mask, formula.term))
        return PairFormula(term, ("i", "j"), bases[0].lengths, None, runs)


def _is_constant(term: PairValue) -> Walk[bool]:
    if term.leaf:
        return isinstance(term.leaf.source, Constant)
    return all((yield from each(term.args)))


def _is_large_tanh(node: Apply) -> bool:
    """The C library's `tanh` is so slow that even a plain matrix gains from a pass of its own."""
    [out] = node.outputs
    is_tanh = isinstance(node.op.scalar_op, ps.Tanh) and len(varying_axes(out)) == 2
    return is_tanh and None not in out.type.shape and prod(out.type.shape) >= costs.MIN_TANH


def _precedence(formula: PairFormula) -> tuple[bool, int, bool]:
    """A sort key: an elementwise result takes the roles of its operand that ranks highest."""
    return formula.runs is not None, len(formula.axes), has_features(formula.term)


def _combined(
    term: PairValue, roles: Roles, args: list[PairFormula], bounds: scalars.Range | None
) -> PairFormula:
    runs = _first_runs(args)
    return PairFormula(term, roles, merged(*(arg.lengths for arg in args)), bounds, runs)


def _compares(client: Apply, fgraph: FunctionGraph) -> bool:
    if isinstance(client.op, DimShuffle):
        return any(_compares(later, fgraph) for later, _ in fgraph.clients[client.outputs[0]])
    if isinstance(client.op, CAReduce):
        return not isinstance(client.op, Sum)
    return isinstance(getattr(client.op, "scalar_op", None), ps.LogicalComparison | ps.Cast)


def _first_runs(formulas: Iterable[PairFormula]) -> Variable | None:
    return next((formula.runs for formula in formulas if formula.runs is not None), None)
