"""Rearranges formulas: masks hide their pairs, and factors leave the loops they do not need."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, reduce

from pytensor_fastpath.rewrites.pairwise.terms import (
    COLUMN,
    CONDITIONS,
    ONE,
    OVER_FEATURES,
    PAIR,
    ROW,
    ZERO,
    Kind,
    Term,
    as_condition,
    constant,
    negation,
    swapped,
    times,
    walk,
    where,
)

OFF_DIAGONAL = Term(Kind.NEQ, ROW, COLUMN)
# A formula that reuses its terms could double each of these at every step.
_MAX_MONOMIALS, _MAX_FACTORS, _MAX_CONTEXTS = 4, 8, 4

Guards = tuple[Term, ...]
Factor = tuple[Term, bool]  # True if it divides


def guards(
    roots: Sequence[Term], is_mask: Callable[[Term], bool] = lambda _: False
) -> dict[Term, Guards]:
    """For every term, the conditions on a pair that must all hold for it not to be masked out.

    Those of a `where` always count, and those that multiply if `is_mask` says so.
    """
    found: dict[Term, Guards] = {}
    for term in walk(roots):
        args = [found[arg] for arg in term.args]
        own: Guards = ()
        if term.op in (Kind.MUL, Kind.AND):
            own = args[0] + args[1]
        elif term.op in CONDITIONS:
            own = (term,)
        elif term.op is Kind.LEAF and term.payload.has_zeros:
            own = (as_condition(term),)
        elif term.op is Kind.NUMBER:
            own = tuple(filter(is_mask, args[0]))
        elif term.op in (Kind.DIV, Kind.NEG, Kind.ABS, Kind.SQR, Kind.SINGLE, Kind.FEATURE_SUM):
            own = args[0]
        elif term.op is Kind.SWITCH and term.args[2].value == 0:
            own = args[0] + args[1]
        elif term.op is Kind.SWITCH and term.args[1].value == 0:
            own = (negation(term.args[0]), *args[2])
        elif term.op in (Kind.ADD, Kind.SUB, Kind.SWITCH):
            own = tuple(guard for guard in args[-1] if guard in args[-2])
        found[term] = tuple(dict.fromkeys(guard for guard in own if guard.axes == PAIR))
    return found


def all_of(conditions: Sequence[Term]) -> Term:
    return reduce(lambda a, b: Term(Kind.AND, a, b), conditions)


def _conjuncts(condition: Term) -> list[Term]:
    return [
        t for t in walk([condition], stop=lambda t: t.op is not Kind.AND) if t.op is not Kind.AND
    ]


def without_roots(roots: Sequence[Term]) -> list[Term]:
    """Where a distance's inverse powers are taken, do without its root if they come out even.

    Each term becomes an even part, times one inverse root at most.
    """
    found = walk(roots)
    inverses = [t.args[0] for t in found if t.op is Kind.SQR and _is_inverse_distance(t.args[0])]
    if not inverses:
        return list(roots)
    inverse = inverses[0]
    distance = inverse.args[1]
    squared = Term(Kind.DIV, ONE, distance.args[0])
    parts: dict[Term, tuple[Term, bool]] = {}

    def whole(term: Term) -> Term:
        even, is_odd = parts[term]
        return times(even, inverse) if is_odd else even

    for term in found:
        args = [parts[arg] for arg in term.args]
        divides = term.op is Kind.DIV and term.args[1] is distance
        if "k" not in term.axes and (divides or term.op in (Kind.MUL, Kind.SQR)):
            (a, a_odd), (b, b_odd) = args[0], (ONE, True) if divides else args[-1]
            parts[term] = times(times(a, b), squared if a_odd and b_odd else ONE), a_odd != b_odd
        elif term.op in (Kind.ADD, Kind.SUB, Kind.NEG) and all(is_odd for _, is_odd in args):
            parts[term] = term.rebuilt(even for even, _ in args), True
        else:
            parts[term] = term.rebuilt(map(whole, term.args)), False
    return list(map(whole, roots))


def _is_inverse_distance(term: Term) -> bool:
    if term.op is not Kind.DIV or term.args[0] is not ONE or term.args[1].op is not Kind.SQRT:
        return False
    total = term.args[1].args[0]
    return total.op is Kind.FEATURE_SUM and total.args[0].op is Kind.SQR  # so never negative


def hide_masked(root: Term, is_mask: Callable[[Term], bool]) -> Term:
    """Make every masked-out value exactly zero, whatever the other factors are there."""
    guards_of = guards([root], is_mask)

    visits: Counter[Term] = Counter()

    @cache
    def hidden(term: Term, known: frozenset[Term]) -> Term:
        if not term.args or term.op in CONDITIONS:
            return term
        visits[term] += 1
        if known and visits[term] > _MAX_CONTEXTS:
            return hidden(term, frozenset())  # which only tests a mask again
        if term.op in (Kind.NUMBER, Kind.SWITCH) and known.issuperset(_conjuncts(term.args[0])):
            return ONE if term.op is Kind.NUMBER else hidden(term.args[1], known)
        multiplies = term.op in (Kind.MUL, Kind.DIV) and "k" not in term.axes
        new = [guard for guard in guards_of[term] if multiplies and guard not in known]
        contexts = [known.union(new)] * len(term.args)
        if term.op is Kind.SWITCH:
            contexts[1] = known.union(guards_of[term.args[0]])
        args = list(map(hidden, term.args, contexts))
        result = times(*args) if term.op is Kind.MUL else term.rebuilt(args)
        return where(all_of(new), result) if new else result

    return hidden(root, frozenset())


def pull(root: Term, movable: Callable[[Term], bool]) -> tuple[tuple[Factor, ...], Term]:
    """The movable leaves and constants that are factors of `root`, and what remains."""

    @cache
    def split(term: Term) -> tuple[tuple[Factor, ...], Term]:
        if not term.args:
            return (((term, False),), ONE) if movable(term) else ((), term)
        outside: tuple[Factor, ...] = ()
        if term.op in (Kind.MUL, Kind.DIV, Kind.ADD, Kind.SUB):
            (first, a), (second, b) = map(split, term.args)
            if term.op is Kind.MUL:
                outside, rest = first + second, times(a, b)
            elif term.op is Kind.DIV:
                outside = first + tuple((factor, not divides) for factor, divides in second)
                rest = a if b is ONE else Term(Kind.DIV, a, b)
            elif Counter(first) == Counter(second):
                outside, rest = first, Term(term.op, a, b)
        elif term.op in (Kind.NEG, Kind.FEATURE_SUM):
            outside, inner = split(term.args[0])
            rest = Term(term.op, inner)
        elif term.op is Kind.SWITCH and term.args[2].value == 0:
            outside, inner = split(term.args[1])
            rest = where(term.args[0], inner)
        varies = term.op is Kind.FEATURE_SUM and any("k" in factor.axes for factor, _ in outside)
        if varies or len(outside) > _MAX_FACTORS:
            return (), term
        return (outside, rest) if outside else ((), term)

    return split(root)


def _monomials(root: Term) -> dict[Term, Term]:
    """`root` as a sum of parts that vary by feature, each times a coefficient that does not."""

    @cache
    def expand(term: Term) -> tuple[tuple[Term, Term], ...]:
        if "k" not in term.axes:
            return ((ONE, term),)
        found = [(term, ONE)]
        if term.op is Kind.NEG:
            found = [(part, Term(Kind.NEG, c)) for part, c in expand(term.args[0])]
        elif term.op is Kind.MUL:
            left, right = map(expand, term.args)
            found = [(times(p, q), times(c, d)) for p, c in left for q, d in right]
        elif term.op is Kind.SQR and _is_lifted(term.args[0]):
            found = [(Term(Kind.SQR, term.args[0].args[0]), Term(Kind.SQR, term.args[0].args[1]))]
        elif term.op is Kind.DIV:
            above, below = expand(term.args[0]), term.args[1]
            if "k" in below.axes:
                found = [(Term(Kind.DIV, part, below), c) for part, c in above]
            else:
                found = [(part, Term(Kind.DIV, c, below)) for part, c in above]
        # A difference of a row and a column stays whole: apart, the two would cancel.
        elif term.op in (Kind.ADD, Kind.SUB) and all(arg.axes == term.axes for arg in term.args):
            left, right = map(expand, term.args)
            found = [
                *left,
                *((p, Term(Kind.NEG, c) if term.op is Kind.SUB else c) for p, c in right),
            ]
        merged: dict[Term, Term] = {}
        for part, c in found:
            merged[part] = Term(Kind.ADD, merged[part], c) if part in merged else c
        plain = len(merged) > 1 and all(c is ONE for c in merged.values())
        return ((term, ONE),) if plain or len(merged) > _MAX_MONOMIALS else tuple(merged.items())

    return dict(expand(root))


def is_part_of_inverse(term: Term) -> bool:
    """Whether it is one of the two factors that `scalars` puts in place of a division."""
    source = term.payload.source if term.op is Kind.LEAF else None
    return hasattr(getattr(source, "tag", None), "fastpath_divides")


def _is_lifted(term: Term) -> bool:
    """Whether it is a quotient times the power of two that is kept apart from it."""
    return term.op is Kind.MUL and is_part_of_inverse(term.args[1]) and not term.args[1].axes


def _is_self_difference(term: Term) -> bool:
    if term.op is not Kind.SUB or any(arg.op is not Kind.LEAF for arg in term.args):
        return False
    a, b = (arg.payload for arg in term.args)
    return a.source == b.source and a.axes == swapped(b.axes) and len(term.args[0].axes & PAIR) == 1


def vanishes_on_diagonal(root: Term) -> bool:
    """Whether `root` has x[i] - x[j] as a factor."""
    found: dict[Term, bool] = {}
    for term in walk([root]):
        inherits = term.op in (Kind.NEG, Kind.ABS, Kind.SQR, Kind.DIV, Kind.SINGLE, *OVER_FEATURES)
        found[term] = (
            _is_self_difference(term)
            or (term.op is Kind.MUL and any(found[arg] for arg in term.args))
            or (inherits and found[term.args[0]])
        )
    return found[root]


def _factored(term: Term) -> list[tuple[Term, Term]]:
    """The monomials. A self-distance's gradient is 0 / 0 on the diagonal, which counts as zero."""
    return [
        (part, where(OFF_DIAGONAL, c) if _divides(c) and vanishes_on_diagonal(part) else c)
        for part, c in _monomials(term).items()
    ]


def _divides(term: Term) -> bool:
    return any(
        t.op in (Kind.DIV, Kind.POW) and t.args[-1 * (t.op is Kind.DIV)].axes == PAIR
        for t in walk([term])
    )


def by_coefficients(term: Term) -> Term:
    """The same value, with as little work as possible left to do for each feature."""
    products = (times(c, part) for part, c in _factored(term))
    return reduce(lambda a, b: Term(Kind.ADD, a, b), products)


def feature_sum(term: Term) -> Term:
    match _factored(term):
        case [(part, coefficient)]:
            total = Term(Kind.FEATURE_SUM, part)
            if coefficient.op is Kind.MUL and not coefficient.axes >= PAIR:
                # One by one, as the factors of an inverse may overflow together.
                return reduce(times, coefficient.args, total)
            return times(coefficient, total)
    return Term(Kind.FEATURE_SUM, by_coefficients(term))


def is_symmetric(root: Term) -> bool:
    """Whether exchanging i and j gives the same bits."""
    numbers: dict[object, int] = {}

    @cache
    def number(term: Term, swap: bool) -> int:
        payload, op, args = term.payload, term.op, term.args
        commutes = op in (Kind.ADD, Kind.MUL, Kind.EQ, Kind.NEQ, Kind.AND, Kind.OR)
        if op is Kind.LEAF:
            payload = payload.source, swapped(payload.axes) if swap else payload.axes
        elif op is Kind.INDEX and swap:
            payload = swapped(payload)
        elif op in (Kind.SQR, Kind.ABS) and args[0].op is Kind.SUB:
            payload, args, commutes = Kind.SUB, args[0].args, True
        parts = [number(arg, swap) for arg in args]
        key = op, payload, *(sorted(parts) if commutes else parts)
        return numbers.setdefault(key, len(numbers))

    return number(root, False) == number(root, True)


def derivative(root: Term, by: Term) -> Term:
    """Of a polynomial, by one of its leaves."""

    def product(a: Term, b: Term) -> Term:
        return ZERO if ZERO in (a, b) else times(a, b)

    def total(a: Term, b: Term) -> Term:
        return b if a is ZERO else a if b is ZERO else Term(Kind.ADD, a, b)

    found: dict[Term, Term] = {}
    for term in walk([root]):
        slopes = [found[arg] for arg in term.args]
        match term.op, term.args:
            case Kind.ADD, _:
                slope = total(*slopes)
            case Kind.SUB, _:
                slope = total(slopes[0], product(constant(-1), slopes[1]))
            case Kind.MUL, (a, b):
                slope = total(product(slopes[0], b), product(a, slopes[1]))
            case Kind.SQR, (a,):
                slope = product(product(constant(2), slopes[0]), a)
            case _:
                slope = ONE if term is by else ZERO
        found[term] = slope
    return found[root]
