"""Turns a connected region of formulas into as few passes over the pairs as its order allows."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.basic import Eye

from pytensor_fastpath.dtypes import FLOATS
from pytensor_fastpath.graphs.patterns import op_of
from pytensor_fastpath.ops.rerun import rerun_unless_finite
from pytensor_fastpath.rewrites.pairwise import algebra, costs
from pytensor_fastpath.rewrites.pairwise.factored import as_matrix_product
from pytensor_fastpath.rewrites.pairwise.formulas import PairAnalysis
from pytensor_fastpath.rewrites.pairwise.graphs import arranged
from pytensor_fastpath.rewrites.pairwise.operands import PairFormula, merged, size_of, spanning
from pytensor_fastpath.rewrites.pairwise.ops import fuse
from pytensor_fastpath.rewrites.pairwise.values import (
    CONDITIONS,
    OVER_FEATURES,
    PACKED,
    PAIR,
    PairValue,
    Target,
    as_number,
    feature_leaves,
    leaf,
    leaves,
    substituted,
    swapped,
    transposed,
    walk,
    where,
)


@dataclass(frozen=True)
class LiveOut:
    """A variable that the rest of the graph needs, and how a pass gives it."""

    variable: Variable
    formula: PairFormula  # its term is that of the target, and its roles are those of the variable
    kept: str  # the axes that the target keeps. The graph sums over any that the variable lacks.
    reduction: str = "sum"
    needs_pairs: bool = False
    factors: tuple[algebra.Factor, ...] = ()  # applied after the sum
    unfactored: "LiveOut | None" = None  # the same result with those factors inside the sum
    level: int = 1  # how many passes run before it is known, its own included

    @property
    def is_stored(self) -> bool:
        return self.kept in ("ij", PACKED)

    @property
    def T(self) -> "LiveOut":
        kept = "".join(sorted(swapped(self.kept)))
        factors = tuple((transposed(factor), divides) for factor, divides in self.factors)
        return replace(self, formula=self.formula.T, kept=kept, factors=factors)


@dataclass
class Pass:
    live_outs: list[LiveOut]

    @property
    def terms(self) -> list[PairValue]:
        return walk(live_out.formula.term for live_out in self.live_outs)

    @property
    def runs(self) -> Variable | None:
        return next((e.formula.runs for e in self.live_outs if e.formula.runs is not None), None)


class PairRegion:
    """The formulas that are connected to `start`, and all that the graph needs of them."""

    def __init__(self, pairs: PairAnalysis, start: Variable) -> None:
        self.pairs = pairs
        self.members = _connected(pairs, start)
        self.formulas = [pairs.formulas[x] for x in self.members if x in pairs.formulas]
        self.hides_pairs = False  # whether a mask hides pairs that may give stock a NaN
        self.levels: dict[Variable, int] = {}
        self.live_outs: list[LiveOut] = []
        places = [pairs.places[x.owner] for x in self.members]
        for node in pairs.order[min(places) : max(places) + 1]:
            before = max((self._level(x) for x in node.inputs), default=0)
            self.levels.update(dict.fromkeys(node.outputs, before))
            if node.outputs and (needed := self._live_out(node.outputs[0])):
                self.live_outs.append(needed)
                late = (self._latest(factor) for factor, _ in needed.factors)
                self.levels[needed.variable] = max([needed.level, *late])
        roots = algebra.without_roots([live_out.formula.term for live_out in self.live_outs])
        self.live_outs = [
            replace(e, formula=replace(e.formula, term=t))
            for e, t in zip(self.live_outs, roots, strict=True)
        ]
        self.terms = walk(roots)

    @property
    def dtype(self) -> str:
        """The loop's dtype: float32 if nothing is float64 and all integers fit it exactly."""
        sources = [term.leaf.source for term in self.terms if term.leaf]
        inputs = [x for member in self.members for x in member.owner.inputs]
        wide = {x.dtype for x in (*self.members, *inputs) if hasattr(x, "dtype")} & {"float64"}
        whole = [x for x in sources if x.dtype in ("int32", "int64", "uint32", "uint64")]
        small = all(isinstance(x, Constant) and abs(x.data).max(initial=0) < 2**24 for x in whole)
        bounded = all(max(map(abs, formula.range or (0,))) < 2**24 for formula in self.formulas)
        return "float32" if not wide and small and bounded else "float64"

    def _level(self, x: Variable) -> int:
        if x not in self.levels:  # it precedes the region, or was made for a formula
            is_new = x.owner is not None and x.owner not in self.pairs.places
            self.levels[x] = max(map(self._level, x.owner.inputs), default=0) if is_new else 0
        return self.levels[x]

    def _latest(self, term: PairValue) -> int:
        return max((self._level(part.leaf.source) for part in leaves([term])), default=0)

    def _live_out(self, x: Variable) -> LiveOut | None:
        if x not in self.members:
            return None
        if reduction := self.pairs.reductions.get(x):
            formula = reduction.formula
            live_out = LiveOut(
                x, formula, "".join(sorted(formula.axes)), reduction.kind, reduction.needs_pairs
            )
            if reduction.kind == "sum":
                factored = self._with_factors_outside(live_out)
                if _may_shrink(factored.factors):
                    factored = replace(factored, unfactored=self._with_masks_hidden(live_out))
                live_out = factored
        elif self.pairs.stored(x) and not isinstance(op_of(x), Eye):
            formula = self.pairs.formulas[x]
            live_out = LiveOut(x, formula, "".join(sorted(formula.axes)))
        else:
            return None
        return self._with_masks_hidden(live_out)

    def _with_masks_hidden(self, out: LiveOut) -> LiveOut:
        formula, term = out.formula, as_number(out.formula.term)
        if out.kept == PACKED:
            term = where(self.pairs.mask(formula), term)
        term = spanning(term, formula, "ijk" if "k" in out.kept else "ij")
        if "k" in out.kept:
            term = algebra.by_coefficients(term)
        hidden = algebra.hide_masked(term, self._is_structural)
        self.hides_pairs |= hidden is not term or algebra.OFF_DIAGONAL in walk([term])
        return replace(out, formula=replace(formula, term=hidden), level=self._latest(hidden) + 1)

    def _is_structural(self, condition: PairValue) -> bool:
        """Whether a condition is a mask. One on varying floats is not, as it would hide a NaN."""
        sources = (part.leaf.source for part in leaves([condition]))
        return all(x.dtype not in FLOATS or self.pairs.will_fold(x) for x in sources)

    def _with_factors_outside(self, result: LiveOut) -> LiveOut:
        """Moves factors out of a sum. One that an earlier sum gives then needs no second pass."""
        term = as_number(result.formula.term)

        def pulled(kept: str, lateness: int) -> LiveOut:
            def movable(part: PairValue) -> bool:
                if part.value is not None:  # rows and columns then share their coefficients
                    return "k" in kept and 2**-20 < abs(part.value or 0) < 2**20
                # In the loop, these might overflow before they meet a coefficient of zero.
                if "k" in kept and algebra.is_part_of_inverse(part):
                    return part.axes <= set(kept)
                return part.leaf and part.axes <= set(kept) and self._latest(part) > lateness

            factors, rest = algebra.pull(term, movable)
            formula = replace(result.formula, term=rest)
            return replace(
                result, formula=formula, kept=kept, factors=factors, level=self._latest(rest)
            )

        latest = self._latest(term)
        sides = [""] if PAIR & set(result.kept) else ["", "i", "j"]
        options = [pulled(result.kept, latest)]
        options += [pulled(side + result.kept, 0) for side in sides if latest]
        return min(options, key=lambda option: option.level)

    @property
    def touches_matrices(self) -> bool:
        reads = any(term.leaf and term.axes == PAIR for term in self.terms)
        return reads or any(live_out.is_stored for live_out in self.live_outs)

    @property
    def skips_pairs(self) -> bool:
        """Whether all results are masked, and by no stored matrix."""
        roots = [live_out.formula.term for live_out in self.live_outs]
        return not self.touches_matrices and all(map(algebra.guards(roots).get, roots))

    def replacements(self, is_native: bool) -> dict[Variable, Variable]:
        """The new variables, late ones first, as they read earlier ones that are replaced next."""
        keeps_small = is_native and self.touches_matrices
        dtype, passes = self.dtype, _passes(self.live_outs)
        saved: dict[PairValue, PairValue] = {}
        if any(live_out.is_stored for live_out in self.live_outs):
            products = {term: as_matrix_product(term, dtype) for term in self.terms}
            for term, product in products.items():
                if product is not None:
                    _remember(saved, term, product)
        results: dict[Variable, Variable] = {}
        for n, current in enumerate(passes):
            later = [p for p in passes[n:] if p.live_outs[0].level > current.live_outs[0].level]
            kept = [t for t in _worth_keeping(current, later, dtype, keeps_small) if t not in saved]
            targets = [_target(live_out) for live_out in current.live_outs] + [
                Target(t, "ij", dtype=dtype) for t in kept
            ]
            targets = [
                target._replace(term=substituted(target.term, saved.get)) for target in targets
            ]
            lengths = merged(*(live_out.formula.lengths for live_out in current.live_outs))
            outputs = fuse(targets, dtype, lengths, current.runs)
            for live_out, output in zip(current.live_outs, outputs, strict=False):
                results[live_out.variable] = _guarded(live_out, _finished(live_out, output), dtype)
            for term, output in zip(kept, outputs[len(current.live_outs) :], strict=True):
                _remember(saved, term, output)
        order = sorted((live_out.variable for live_out in self.live_outs), key=self._level)
        return {x: results[x] for x in reversed(order)}


def _remember(saved: dict[PairValue, PairValue], term: PairValue, matrix: Variable) -> None:
    saved[term] = leaf(matrix, "ij")
    saved.setdefault(transposed(term), leaf(matrix, "ji"))


def _connected(pairs: PairAnalysis, start: Variable) -> dict[Variable, None]:
    members, queue = {start: None}, [start]
    for x in queue:
        clients = (client for client, _ in pairs.fgraph.clients[x])
        users = [client.outputs[0] for client in clients if x in pairs.absorbed.get(client, ())]
        new = dict.fromkeys(y for y in (*pairs.absorbed[x.owner], *users) if y not in members)
        members |= new
        queue += new
    return members


def _pair_terms(terms: Iterable[PairValue]) -> set[PairValue]:
    """The terms that tie a formula to one set of rows and one of columns."""
    return {t for t in terms if t.axes >= PAIR and t.all_axes}


def _passes(live_outs: list[LiveOut]) -> list[Pass]:
    by_level: dict[int, list[Pass]] = defaultdict(list)
    # Packed vectors fix the direction, and stored matrices prefer their own.
    for live_out in sorted(live_outs, key=lambda e: (e.formula.runs is None, not e.is_stored)):
        options = [live_out] if live_out.formula.runs is not None else [live_out, live_out.T]
        if live_out.formula.axes == "ji":
            options.reverse()
        fits = (
            (len(_pair_terms(set(walk([option.formula.term])) & set(other.terms))), other, option)
            for other in by_level[live_out.level]
            for option in options
            if option.formula.runs in (None, other.runs)
        )
        shared, best, option = max(fits, key=lambda fit: fit[0], default=(0, None, live_out))
        if best is not None and shared:
            best.live_outs.append(option)
        else:
            by_level[live_out.level].append(Pass([options[0]]))
    return [_along_longer_side(p) for level in sorted(by_level) for p in by_level[level]]


def _along_longer_side(current: Pass) -> Pass:
    lengths = merged(*(live_out.formula.lengths for live_out in current.live_outs))
    rows, columns = lengths["i"], lengths["j"]
    if current.runs is not None or not isinstance(columns, int) or columns >= costs.SHORT_SIDE:
        return current
    turns = not isinstance(rows, int) or rows > columns
    return Pass([live_out.T for live_out in current.live_outs]) if turns else current


def _worth_keeping(
    current: Pass, later: list[Pass], dtype: str, keeps_small: bool
) -> list[PairValue]:
    """The expensive matrices of this pass that a later one would compute again."""
    size = size_of(current.live_outs[0].formula, "ij")
    stored = {
        target.term
        for target in map(_target, current.live_outs)
        if (target.kept, target.reduction, target.dtype) == ("ij", "sum", dtype)
    }

    # A matrix in the cache is read faster than any formula with an `exp` or a `log` is computed.
    with_calls: set[PairValue] = set()
    for term in current.terms if keeps_small and (size or costs.HUGE) <= costs.CACHED_PAIRS else ():
        if (term.op in costs.VECTOR_CALLS and term.axes == PAIR) or with_calls.intersection(
            term.args
        ):
            with_calls.add(term)

    def is_expensive(term: PairValue) -> bool:
        if term in with_calls and term.op not in CONDITIONS:
            return True
        if term.op in costs.LIBRARY_CALLS:
            return size is None or size < costs.HUGE
        if term.op not in OVER_FEATURES:
            return False
        sources = (part.leaf for part in feature_leaves(term.args[0]))
        lengths = [source.type.shape[axes.index("k")] for source, axes, _ in sources]
        many = not any(n is not None and n <= costs.UNROLLED_FEATURES for n in lengths)
        return many and (term in stored or (size is not None and size <= costs.KEPT_PAIRS))

    expensive = [term for term in current.terms if term.axes == PAIR and is_expensive(term)]
    either_way = {*expensive, *map(transposed, expensive)}
    again = set(walk((e.formula.term for p in later for e in p.live_outs), either_way.__contains__))
    return [term for term in expensive if term in again or transposed(term) in again]


def _target(live_out: LiveOut) -> Target:
    dtype = live_out.variable.dtype if live_out.is_stored else "float64"
    return Target(
        live_out.formula.term, live_out.kept, live_out.reduction, dtype, live_out.needs_pairs
    )


def _may_shrink(factors: Iterable[algebra.Factor]) -> bool:
    """Whether the factors' product may be below 1. A factor that is not constant counts as tiny."""
    sizes = (abs(x.value) ** (-1 if divides else 1) if x.value else 0.0 for x, divides in factors)
    return prod(sizes) < 1


def _guarded(live_out: LiveOut, result: Variable, dtype: str) -> Variable:
    """Reruns the sum with its factors inside if it overflows, as they may shrink its terms."""
    if (plain := live_out.unfactored) is None or result.dtype not in FLOATS:
        return result
    [total] = fuse([_target(plain)], dtype, plain.formula.lengths, plain.formula.runs)
    return rerun_unless_finite(result, _finished(plain, total), total.owner.inputs)


def _finished(live_out: LiveOut, total: Variable) -> Variable:
    """The variable that replaces `live_out.variable`, from its target's result."""
    old, result = live_out.variable, total
    for factor, divides in live_out.factors:
        value = factor.value if factor.value is not None else arranged(factor.leaf, live_out.kept)
        result = result / value if divides else result * value
    if any(factor.leaf for factor, _ in live_out.factors):
        # An infinite factor must not meet the zero of a sum over no pairs at all.
        lengths = [
            n for role, n in live_out.formula.lengths.items() if role in PAIR - set(live_out.kept)
        ]
        if algebra.guards([live_out.formula.term])[live_out.formula.term]:
            result = pt.switch(pt.eq(total, 0), total, result)
        elif not all(isinstance(n, int) and n for n in lengths):
            result = pt.switch(pt.all(pt.stack(lengths)), result, total)
    if live_out.reduction != "sum" and old.dtype not in FLOATS:
        result = result > 0  # over no pairs, the reduction gives an infinity
    remaining = [role for role in live_out.kept if role in live_out.formula.roles]
    if len(remaining) < len(live_out.kept):
        result = result.sum(0)
    order = [remaining.index(role) if role else "x" for role in live_out.formula.roles]
    return result.astype(old.dtype).dimshuffle(order)
