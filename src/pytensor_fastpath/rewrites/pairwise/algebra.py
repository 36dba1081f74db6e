"""Rearranges formulas: masks hide their pairs, and factors leave the loops they do not need."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, reduce

from pytensor_fastpath.rewrites.pairwise.values import (
    ABS,
    ADD,
    AND,
    COLUMN,
    CONDITIONS,
    DIV,
    EQ,
    FEATURE_SUM,
    MUL,
    NEG,
    NEQ,
    NUMBER,
    ONE,
    OR,
    OVER_FEATURES,
    PAIR,
    POW,
    ROW,
    SINGLE,
    SQR,
    SQRT,
    SUB,
    SWITCH,
    ZERO,
    PairValue,
    as_condition,
    constant,
    negation,
    swapped,
    times,
    transposed,
    walk,
    where,
)

OFF_DIAGONAL = PairValue(NEQ, ROW, COLUMN)
# Caps on counts that could double at every level of a formula that reuses its terms.
_MAX_MONOMIALS, _MAX_FACTORS, _MAX_CONTEXTS = 4, 8, 4

Guards = tuple[PairValue, ...]
Factor = tuple[PairValue, bool]  # True if it divides


def guards(
    roots: Sequence[PairValue], is_mask: Callable[[PairValue], bool] = lambda _: False
) -> dict[PairValue, Guards]:
    """For every term, the conditions on a pair that must all hold for it not to be masked out.

    The condition of a `where` always counts. One that is a factor counts if `is_mask` says so.
    """
    guards_of: dict[PairValue, Guards] = {}
    for term in walk(roots):
        args = [guards_of[arg] for arg in term.args]
        needed: Guards = ()
        if term.op in (MUL, AND):
            needed = args[0] + args[1]
        elif term.op in CONDITIONS:
            needed = (term,)
        elif term.leaf and term.leaf.has_zeros:
            needed = (as_condition(term),)
        elif term.op == NUMBER:
            needed = tuple(filter(is_mask, args[0]))
        elif term.op in (DIV, NEG, ABS, SQR, SINGLE, FEATURE_SUM):
            needed = args[0]
        elif term.op == SWITCH and term.args[2].value == 0:
            needed = args[0] + args[1]
        elif term.op == SWITCH and term.args[1].value == 0:
            needed = (negation(term.args[0]), *args[2])
        elif term.op in (ADD, SUB, SWITCH):
            needed = tuple(guard for guard in args[-1] if guard in args[-2])
        guards_of[term] = tuple(dict.fromkeys(guard for guard in needed if guard.axes == PAIR))
    return guards_of


def all_of(conditions: Sequence[PairValue]) -> PairValue:
    return reduce(lambda a, b: PairValue(AND, a, b), conditions)


def _conjuncts(condition: PairValue) -> list[PairValue]:
    return [t for t in walk([condition], stop=lambda t: t.op != AND) if t.op != AND]


def without_roots(roots: Sequence[PairValue]) -> list[PairValue]:
    """Computes even inverse powers of a distance from its square, without the root.

    Each term becomes an even part, times one inverse root at most.
    """
    terms = walk(roots)
    inverses = [t.args[0] for t in terms if t.op == SQR and _is_inverse_distance(t.args[0])]
    if not inverses:
        return list(roots)
    inverse = inverses[0]
    distance = inverse.args[1]
    squared = PairValue(DIV, ONE, distance.args[0])
    parts: dict[PairValue, tuple[PairValue, bool]] = {}

    def whole(term: PairValue) -> PairValue:
        even, is_odd = parts[term]
        return times(even, inverse) if is_odd else even

    for term in terms:
        args = [parts[arg] for arg in term.args]
        divides = term.op == DIV and term.args[1] is distance
        if "k" not in term.axes and (divides or term.op in (MUL, SQR)):
            (a, a_odd), (b, b_odd) = args[0], (ONE, True) if divides else args[-1]
            parts[term] = times(times(a, b), squared if a_odd and b_odd else ONE), a_odd != b_odd
        elif term.op in (ADD, SUB, NEG) and all(is_odd for _, is_odd in args):
            parts[term] = term.rebuilt(even for even, _ in args), True
        else:
            parts[term] = term.rebuilt(map(whole, term.args)), False
    return list(map(whole, roots))


def _is_inverse_distance(term: PairValue) -> bool:
    if term.op != DIV or term.args[0] is not ONE or term.args[1].op != SQRT:
        return False
    total = term.args[1].args[0]
    return total.op == FEATURE_SUM and total.args[0].op == SQR  # so never negative


def hide_masked(root: PairValue, is_mask: Callable[[PairValue], bool]) -> PairValue:
    """Make every masked-out value exactly zero, whatever the other factors are there."""
    guards_of = guards([root], is_mask)

    visits: Counter[PairValue] = Counter()

    @cache
    def hidden(term: PairValue, assumed: frozenset[PairValue]) -> PairValue:
        if not term.args or term.op in CONDITIONS:
            return term
        visits[term] += 1
        if assumed and visits[term] > _MAX_CONTEXTS:
            return hidden(term, frozenset())  # this only tests a mask again
        if term.op in (NUMBER, SWITCH) and assumed.issuperset(_conjuncts(term.args[0])):
            return ONE if term.op == NUMBER else hidden(term.args[1], assumed)
        multiplies = term.op in (MUL, DIV) and "k" not in term.axes
        new = [guard for guard in guards_of[term] if multiplies and guard not in assumed]
        contexts = [assumed.union(new)] * len(term.args)
        if term.op == SWITCH:
            contexts[1] = assumed.union(guards_of[term.args[0]])
        args = list(map(hidden, term.args, contexts))
        result = times(*args) if term.op == MUL else term.rebuilt(args)
        return where(all_of(new), result) if new else result

    return hidden(root, frozenset())


def pull(
    root: PairValue, movable: Callable[[PairValue], bool]
) -> tuple[tuple[Factor, ...], PairValue]:
    """The movable leaves and constants that are factors of `root`, and what remains."""

    @cache
    def split(term: PairValue) -> tuple[tuple[Factor, ...], PairValue]:
        if not term.args:
            return (((term, False),), ONE) if movable(term) else ((), term)
        outside: tuple[Factor, ...] = ()
        if term.op in (MUL, DIV, ADD, SUB):
            (first, a), (second, b) = map(split, term.args)
            if term.op == MUL:
                outside, rest = first + second, times(a, b)
            elif term.op == DIV:
                outside = first + tuple((factor, not divides) for factor, divides in second)
                rest = a if b is ONE else PairValue(DIV, a, b)
            elif Counter(first) == Counter(second):
                outside, rest = first, PairValue(term.op, a, b)
        elif term.op in (NEG, FEATURE_SUM):
            outside, inner = split(term.args[0])
            rest = PairValue(term.op, inner)
        elif term.op == SWITCH and term.args[2].value == 0:
            outside, inner = split(term.args[1])
            rest = where(term.args[0], inner)
        varies = term.op == FEATURE_SUM and any("k" in factor.axes for factor, _ in outside)
        if varies or len(outside) > _MAX_FACTORS:
            return (), term
        return (outside, rest) if outside else ((), term)

    return split(root)


def _monomials(root: PairValue) -> dict[PairValue, PairValue]:
    """`root` as a sum of parts that vary by feature, each times a coefficient that does not."""

    @cache
    def expand(term: PairValue) -> tuple[tuple[PairValue, PairValue], ...]:
        if "k" not in term.axes:
            return ((ONE, term),)
        monomials = [(term, ONE)]
        if term.op == NEG:
            monomials = [(part, PairValue(NEG, c)) for part, c in expand(term.args[0])]
        elif term.op == MUL:
            left, right = map(expand, term.args)
            monomials = [(times(p, q), times(c, d)) for p, c in left for q, d in right]
        elif term.op == SQR and _is_lifted(term.args[0]):
            quotient, lift = term.args[0].args
            monomials = [(PairValue(SQR, quotient), PairValue(SQR, lift))]
        elif term.op == DIV:
            above, below = expand(term.args[0]), term.args[1]
            if "k" in below.axes:
                monomials = [(PairValue(DIV, part, below), c) for part, c in above]
            else:
                monomials = [(part, PairValue(DIV, c, below)) for part, c in above]
        # A difference of a row and a column stays whole: apart, the two would cancel.
        elif term.op in (ADD, SUB) and all(arg.axes == term.axes for arg in term.args):
            left, right = map(expand, term.args)
            signed = ((p, PairValue(NEG, c) if term.op == SUB else c) for p, c in right)
            monomials = [*left, *signed]
        merged: dict[PairValue, PairValue] = {}
        for part, c in monomials:
            merged[part] = PairValue(ADD, merged[part], c) if part in merged else c
        plain = len(merged) > 1 and all(c is ONE for c in merged.values())
        return ((term, ONE),) if plain or len(merged) > _MAX_MONOMIALS else tuple(merged.items())

    return dict(expand(root))


def is_part_of_inverse(term: PairValue) -> bool:
    """Whether the term is one of the two factors that `scalars` puts in place of a division."""
    source = term.leaf.source if term.leaf else None
    return hasattr(getattr(source, "tag", None), "fastpath_divides")


def _is_lifted(term: PairValue) -> bool:
    """Whether the term is a quotient times the power of two that `scalars` keeps apart from it."""
    return term.op == MUL and is_part_of_inverse(term.args[1]) and not term.args[1].axes


def _is_self_difference(term: PairValue) -> bool:
    if term.op != SUB or any(arg.leaf is None for arg in term.args):
        return False
    a, b = (arg.leaf for arg in term.args)
    return a.source == b.source and a.axes == swapped(b.axes) and len(term.args[0].axes & PAIR) == 1


def vanishes_on_diagonal(root: PairValue) -> bool:
    """Whether `root` has x[i] - x[j] as a factor."""
    vanishes: dict[PairValue, bool] = {}
    for term in walk([root]):
        inherits = term.op in (NEG, ABS, SQR, DIV, SINGLE, *OVER_FEATURES)
        vanishes[term] = (
            _is_self_difference(term)
            or (term.op == MUL and any(vanishes[arg] for arg in term.args))
            or (inherits and vanishes[term.args[0]])
        )
    return vanishes[root]


def _factored(term: PairValue) -> list[tuple[PairValue, PairValue]]:
    """The monomials. A self-distance's gradient is 0 / 0 on the diagonal, which counts as zero."""
    return [
        (part, where(OFF_DIAGONAL, c) if _divides(c) and vanishes_on_diagonal(part) else c)
        for part, c in _monomials(term).items()
    ]


def _divides(term: PairValue) -> bool:
    divisors = (t.args[1 if t.op == DIV else 0] for t in walk([term]) if t.op in (DIV, POW))
    return any(divisor.axes == PAIR for divisor in divisors)


def by_coefficients(term: PairValue) -> PairValue:
    """The same value, with as little work as possible left to do for each feature."""
    products = (times(c, part) for part, c in _factored(term))
    return reduce(lambda a, b: PairValue(ADD, a, b), products)


def feature_sum(term: PairValue) -> PairValue:
    match _factored(term):
        case [(part, coefficient)]:
            total = PairValue(FEATURE_SUM, part)
            if coefficient.op == MUL and not coefficient.axes >= PAIR:
                # Multiply one factor at a time, as those of an inverse may overflow together.
                return reduce(times, coefficient.args, total)
            return times(coefficient, total)
    return PairValue(FEATURE_SUM, by_coefficients(term))


def is_symmetric(root: PairValue) -> bool:
    """Whether exchanging i and j gives the same bits."""
    numbers: dict[object, int] = {}

    @cache
    def number(term: PairValue, swap: bool) -> int:
        name: object = term.op
        args, commutes = term.args, term.op in (ADD, MUL, EQ, NEQ, AND, OR)
        if term.leaf:
            name = term.leaf.source, swapped(term.leaf.axes) if swap else term.leaf.axes
        elif not args and swap:
            name = transposed(term).op
        elif term.op in (SQR, ABS) and args[0].op == SUB:
            name, args, commutes = (term.op, SUB), args[0].args, True
        parts = [number(arg, swap) for arg in args]
        key = name, *(sorted(parts) if commutes else parts)
        return numbers.setdefault(key, len(numbers))

    return number(root, False) == number(root, True)


def derivative(root: PairValue, by: PairValue) -> PairValue:
    """The derivative of a polynomial with respect to one of its leaves."""

    def product(a: PairValue, b: PairValue) -> PairValue:
        return ZERO if ZERO in (a, b) else times(a, b)

    def total(a: PairValue, b: PairValue) -> PairValue:
        return b if a is ZERO else a if b is ZERO else PairValue(ADD, a, b)

    slope_of: dict[PairValue, PairValue] = {}
    for term in walk([root]):
        slopes = [slope_of[arg] for arg in term.args]
        if term.op == ADD:
            slope = total(*slopes)
        elif term.op == SUB:
            slope = total(slopes[0], product(constant(-1), slopes[1]))
        elif term.op == MUL:
            slope = total(product(slopes[0], term.args[1]), product(term.args[0], slopes[1]))
        elif term.op == SQR:
            slope = product(product(constant(2), slopes[0]), term.args[0])
        else:
            slope = ONE if term is by else ZERO
        slope_of[term] = slope
    return slope_of[root]
